"""Runs a step's rows through the model. It keeps no request state."""

import copy
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, cast

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
from vllm.utils.mem_utils import DeviceMemoryProfiler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheLayerConfig

from vllm_prism.decoding.rows import Row
from vllm_prism.engine.attention.pages import PAGE_SIZE, PageMemory, pages_for
from vllm_prism.engine.deployment import describe_model
from vllm_prism.engine.forward_builder import ForwardBuilder, RowOptions
from vllm_prism.engine.messages import Forward, PrismRunnerOutput, PrismSchedulerOutput
from vllm_prism.engine.worker.execution import Execution
from vllm_prism.engine.worker.synthetic import masks_forward
from vllm_prism.engine.worker.verifier_model import VerifierModel, load_verifier
from vllm_prism.models.adapter import Weights
from vllm_prism.models.checkpoint import check_files


class PrismModelRunner:
    # vLLM's worker reads these of any runner.
    is_pooling_model = False
    intermediate_tensors = pp_handler = None

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        self.vllm_config = vllm_config
        self.device = device
        self._model_config = model_config = vllm_config.model_config
        self._model_info = describe_model(vllm_config)
        self._num_kv_heads = model_config.get_num_kv_heads(vllm_config.parallel_config)
        self._dtype = cast(torch.dtype, model_config.dtype)
        self._budget = vllm_config.scheduler_config.max_num_batched_tokens
        self._verifier: VerifierModel | None = None
        self._memory: PageMemory | None = None
        # A CPU's worker packs the weights, and undoes that within this.
        self.weights_in_the_open: Callable[[], AbstractContextManager[None]] = nullcontext

    def load_model(self, *, weights_allocation_context: AbstractContextManager[Any], **unused: Any) -> None:
        config, jit_kernels = self.vllm_config, JitWarmupRegistry(self.vllm_config)
        with weights_allocation_context, DeviceMemoryProfiler(self.device) as profiler:
            with jit_kernels.activate():
                self.model: Any = get_model_loader(config.load_config).load_model(config, self._model_config)
            # The engine reads only the first rank's output.
            if get_tensor_model_parallel_rank() == 0:
                self._verifier = load_verifier(self._model_info.external, config, self.device)
        self.model_memory_usage = profiler.consumed_memory
        self.execution = Execution(config, self.model, self._model_info, jit_kernels, self.device)

    def reload_weights(
        self,
        weights_iterator: Weights | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        """As in vLLM. New weights that don't fit are refused, and leave the model as it was."""
        if not is_checkpoint_format:
            raise ValueError("vllm-prism reloads weights only in the checkpoint's format.")
        config = self.vllm_config
        if weights_iterator is None:
            source = copy.copy(self._model_config)
            if weights_path is not None:
                if not Path(weights_path).is_dir() and not re.fullmatch(r"\w[\w.-]*/[\w.-]+", weights_path):
                    raise ValueError(
                        f"weights_path is neither a folder nor a name on the hub: {weights_path}"
                    )
                source.model, source.model_weights, source.revision = weights_path, "", None
            check_files(source.model, source.revision)
            stored = get_model_loader(config.load_config).get_all_weights(source, self.model)
            self.model.check_update(stored)
        else:
            weights_iterator = list(weights_iterator)
            self.model.check_update(weights_iterator)
        with self.weights_in_the_open():
            reload_weights(config, self.model, weights_iterator, weights_path, is_checkpoint_format)
        self.execution.read_verdict_head()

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
        return self.execution.run(forward, memory)

    @torch.inference_mode()
    def profile_run(self, num_tokens: int | None = None, **unused: Any) -> None:
        size = min(num_tokens or self._budget, self._budget)
        self.execution.profile(self._memory or self._allocate(num_pages=1), size)
        if self._verifier is not None:
            self._verifier.profile_run()

    @torch.inference_mode()
    def profile_cudagraph_memory(self) -> int:
        """Capture the graphs before there is a pool, and see what they take."""
        torch.accelerator.empty_cache()
        before, _ = torch.accelerator.get_memory_info()
        self.execution.prepare(self._allocate(num_pages=1))
        torch.accelerator.empty_cache()
        return max(0, before - torch.accelerator.get_memory_info()[0])

    @torch.inference_mode()
    def warm_up(self) -> None:
        assert self._memory is not None
        self.execution.prepare(self._memory)
        self.execution.probe(self._memory)
        self.dummy_run()

    def dummy_run(self) -> None:
        """Run a few tokens in scratch space. The pool's pages are left alone."""
        assert self._memory is not None
        self.run(masks_forward(self._model_info, PAGE_SIZE), self._memory).cpu()

    @torch.inference_mode()
    def verify(
        self, plain_rows: list[tuple[list[int], int, bool, int]], block_length: int
    ) -> list[float | None]:
        """The probability of Yes for each, as the arguments of `Row.whole`; None where it is not a number."""
        rows = [Row.whole(*arguments) for arguments in plain_rows]
        if self._verifier is None and any(row.external for row in rows):
            return []
        assert self._memory is not None
        family = self._model_info.conventions
        options = RowOptions(
            attention_block=family.attention_block(block_length), aligns_to_reply=family.aligns_to_reply
        )
        scores: dict[int, float | None] = {}
        while len(scores) < len(rows):
            builder = ForwardBuilder[int](self._budget)
            for index in range(len(scores), len(rows)):
                if not builder.reserve(rows[index]):
                    break
                builder.add(rows[index], None, options, index)
            output = self._execute(builder.pack(), builder.external_prompts(), self._memory)
            for index, prediction in builder.unpack(output):
                scores[index] = prediction.yes_probabilities[0] if prediction else None
        return [scores[index] for index in range(len(rows))]

    def _allocate(self, num_pages: int) -> PageMemory:
        return PageMemory(
            num_layers=self._model_config.hf_config.num_hidden_layers,
            num_pages=num_pages,
            num_scratch_pages=pages_for(self._budget),
            num_heads=self._num_kv_heads,
            head_size=self._model_config.get_head_size(),
            dtype=self._dtype,
            device=self.device,
        )

    def get_model(self) -> torch.nn.Module:
        return self.model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def shutdown(self) -> None:
        self._memory = self._verifier = None
        # Its graphs hold the memory of their activations.
        vars(self).pop("execution", None)

    # The worker calls these too, but there is no draft model, encoder, or table sized by the context.
    def get_draft_model(self) -> None: ...
    def reset_mm_cache(self) -> None: ...
    def reset_encoder_cache(self) -> None: ...
    def update_max_model_len(self, max_model_len: int) -> None: ...
