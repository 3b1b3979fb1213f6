"""Runs a step's rows through the model. It keeps no request state."""

from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.mem_utils import DeviceMemoryProfiler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheLayerConfig

from vllm_prism.compute.attention import KernelAttention, PagedAttention
from vllm_prism.compute.logits import LogitReducer
from vllm_prism.compute.pages import PAGE_SIZE, Layout, PageMemory, pages_for, to_device
from vllm_prism.engine.batch import Batch, RowStyle
from vllm_prism.engine.deployment import describe_model, operator_options
from vllm_prism.engine.external_verifier import ExternalVerifier
from vllm_prism.engine.messages import Forward, PrismRunnerOutput, PrismSchedulerOutput
from vllm_prism.search.rows import YES, Prediction, Row

_PROFILED_WIDTH = 16


class PrismModelRunner:
    # vLLM's worker reads these of any runner.
    is_pooling_model = False
    intermediate_tensors = pp_handler = None

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        self.vllm_config = vllm_config
        self.device = device
        self._model_config = model_config = vllm_config.model_config
        self._description = describe_model(vllm_config)
        self._num_kv_heads = model_config.get_num_kv_heads(vllm_config.parallel_config)
        self._dtype = cast(torch.dtype, model_config.dtype)
        self._verifier: ExternalVerifier | None = None
        self._memory: PageMemory | None = None

    def load_model(self, *, weights_allocation_context: AbstractContextManager[Any], **unused: Any) -> None:
        config, vocabulary = self.vllm_config, self._description.vocabulary
        with weights_allocation_context, DeviceMemoryProfiler(self.device) as profiler:
            self.model = get_model_loader(config.load_config).load_model(config, self._model_config)
            # The engine reads only the first rank's output.
            name, external = operator_options(config).verifier_model, self._description.external
            if name and external and get_tensor_model_parallel_rank() == 0:
                self._verifier = ExternalVerifier(name, external, config, self.device)
        self.model_memory_usage = profiler.consumed_memory
        size = self._model_config.get_vocab_size()
        self._reduce = LogitReducer(
            size, vocabulary.undrawable_ids(size), vocabulary.yes_ids, vocabulary.no_ids, self.device
        )

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        config = self._model_config
        spec = AttentionSpec(
            block_size=PAGE_SIZE,
            num_kv_heads=self._num_kv_heads,
            head_size=config.get_head_size(),
            dtype=self._dtype,
        )
        layers = range(config.hf_config.num_hidden_layers)
        return {
            f"model.layers.{layer}.self_attn": FullAttentionManager.layer_config(spec) for layer in layers
        }

    def initialize_kv_cache(
        self, kv_cache_config: KVCacheConfig, kv_cache_allocation_context: AbstractContextManager[Any]
    ) -> None:
        with kv_cache_allocation_context:
            self._memory = self._allocate(kv_cache_config.num_blocks)

    @torch.inference_mode()
    def execute_model(
        self, step: PrismSchedulerOutput, intermediate_tensors: None = None
    ) -> PrismRunnerOutput:
        assert self._memory is not None
        return self._execute(step.forward, step.external_prompts, self._memory)

    def _execute(
        self, forward: Forward | None, external: list[list[int]], memory: PageMemory
    ) -> PrismRunnerOutput:
        output = PrismRunnerOutput(req_ids=[])
        if forward is not None:
            # The step's one wait on the device.
            output.results = self.run(forward, memory).cpu().numpy()
        if external and self._verifier is not None:
            output.external_scores = self._verifier.score(external)
        return output

    def run(self, forward: Forward, memory: PageMemory) -> torch.Tensor:
        tokens, positions = (to_device(ids, self.device) for ids in (forward.tokens, forward.positions))
        with set_forward_context(None, self.vllm_config, num_tokens=len(tokens)):
            hidden = self.model(tokens, positions, self._attention(memory, forward.layout))
        return self._reduce(self.model.compute_logits, hidden, forward.draws)

    @torch.inference_mode()
    def profile_run(self, **unused: Any) -> None:
        """The step that needs most memory: a full budget, every position read and drawn with all filters."""
        budget = self.vllm_config.scheduler_config.max_num_batched_tokens
        self.dummy_run(budget)
        if self._verifier is not None:
            self._verifier.profile_run()

    def dummy_run(self, num_tokens: int) -> None:
        """Run `num_tokens` masks in scratch space. The pool's pages are left alone."""
        description, rows = self._description, []
        longest = description.max_length // PAGE_SIZE * PAGE_SIZE or description.max_length
        for start in range(0, num_tokens, longest):
            row = Row.whole([description.vocabulary.mask_id] * min(longest, num_tokens - start), read=0)
            row.reads, row.num_drawn, row.seeds = row.positions, row.length, range(_PROFILED_WIDTH)
            rows.append(row)
        style = RowStyle(
            top_k=2, top_p=0.5, min_p=0.1, wants_margin=True, causal_block=self._causal(PAGE_SIZE)
        )
        self._run_in_scratch(rows, style)

    @torch.inference_mode()
    def verify(
        self, prompts: list[tuple[list[int], int]], external: bool, block_length: int
    ) -> list[float | None]:
        """The probability of Yes at a position of each prompt; None where it is not a number."""
        if external and self._verifier is None:
            return []
        rows = [Row.whole(tokens, read, external) for tokens, read in prompts]
        predictions = self._run_in_scratch(rows, RowStyle(causal_block=self._causal(block_length)))
        return [None if prediction is None else prediction.statistics[YES] for prediction in predictions]

    def _causal(self, block_length: int) -> int:
        return self._description.conventions.attention_block(block_length)

    def _run_in_scratch(self, rows: list[Row], style: RowStyle) -> list[Prediction | None]:
        """Rows that belong to no search, in as many forwards as the token budget calls for."""
        memory = self._memory or self._allocate(num_pages=0)
        predictions: dict[int, Prediction | None] = {}
        while len(predictions) < len(rows):
            batch = Batch[int](self.vllm_config.scheduler_config.max_num_batched_tokens)
            for index in range(len(predictions), len(rows)):
                if not batch.reserve(rows[index]):
                    break
                batch.add(rows[index], None, style, index)
            predictions.update(batch.unpack(self._execute(batch.pack(), batch.external_prompts(), memory)))
        return [predictions[index] for index in range(len(rows))]

    def _attention(self, memory: PageMemory, layout: Layout) -> PagedAttention:
        if self.device.type == "cpu":
            from vllm_prism.compute.cpu.attention import CpuAttention

            return CpuAttention(memory, layout)
        from vllm.v1.attention.ops.triton_unified_attention import unified_attention

        return KernelAttention(memory, layout, unified_attention)

    def _allocate(self, num_pages: int) -> PageMemory:
        return PageMemory(
            num_layers=self._model_config.hf_config.num_hidden_layers,
            num_pages=num_pages,
            num_scratch_pages=pages_for(self.vllm_config.scheduler_config.max_num_batched_tokens),
            num_heads=self._num_kv_heads,
            head_size=self._model_config.get_head_size(),
            dtype=self._dtype,
            device=self.device,
        )

    def get_model(self) -> torch.nn.Module:
        return self.model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def profile_cudagraph_memory(self) -> int:
        return 0

    def shutdown(self) -> None:
        self._memory = self._verifier = None

    # The worker calls these too, but there is no draft model, encoder, or table sized by the context.
    def get_draft_model(self) -> None: ...
    def reset_mm_cache(self) -> None: ...
    def reset_encoder_cache(self) -> None: ...
    def update_max_model_len(self, max_model_len: int) -> None: ...
