"""Runs a step's rows through the model. It keeps no request state."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank, get_tp_group
from vllm.distributed.utils import all_reduce_int
from vllm.logger import init_logger
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
from vllm.utils.mem_utils import DeviceMemoryProfiler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheLayerConfig

from vllm_prism.compute.kernel_attention import select_kernels
from vllm_prism.compute.pages import PAGE_SIZE, PageMemory, pages_for
from vllm_prism.compute.sampler import TorchSampler
from vllm_prism.compute.sampler_kernel import KernelSampler
from vllm_prism.compute.verdict import VerdictHead
from vllm_prism.engine.batch import Batch, RowStyle
from vllm_prism.engine.compilation import MAX_GRAPH_TOKENS, padded_sizes
from vllm_prism.engine.deployment import describe_model, operator_options
from vllm_prism.engine.external_verifier import ExternalVerifier
from vllm_prism.engine.messages import Forward, PrismRunnerOutput, PrismSchedulerOutput
from vllm_prism.engine.paths import ExecutionPath, KernelPath, TorchPath
from vllm_prism.engine.probe import PathsDiffer, compare_paths
from vllm_prism.engine.synthetic import largest_forward, masks_forward
from vllm_prism.search.rows import NUM_STATISTICS, YES, Prediction, Row

logger = init_logger(f"vllm.{__name__}")


class PrismModelRunner:
    """The model, its pages and the path that runs them.

    Attributes:
        path: What forwards run on: the fastest that this device has, or `plain_path` if that failed at start-up.
    """

    # vLLM's worker reads these of any runner.
    is_pooling_model = False
    intermediate_tensors = pp_handler = None
    path: ExecutionPath

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        self.vllm_config = vllm_config
        self.device = device
        self._model_config = model_config = vllm_config.model_config
        self._description = describe_model(vllm_config)
        self._num_kv_heads = model_config.get_num_kv_heads(vllm_config.parallel_config)
        self._dtype = cast(torch.dtype, model_config.dtype)
        self._budget = vllm_config.scheduler_config.max_num_batched_tokens
        self._is_warm = False
        self._jit_kernels = JitWarmupRegistry(vllm_config)
        self._verifier: ExternalVerifier | None = None
        self._verdict_head: VerdictHead | None = None
        self._memory: PageMemory | None = None

    def load_model(self, *, weights_allocation_context: AbstractContextManager[Any], **unused: Any) -> None:
        config, vocabulary = self.vllm_config, self._description.vocabulary
        with weights_allocation_context, DeviceMemoryProfiler(self.device) as profiler:
            with self._jit_kernels.activate():
                self.model: Any = get_model_loader(config.load_config).load_model(config, self._model_config)
            # The engine reads only the first rank's output.
            name, external = operator_options(config).verifier_model, self._description.external
            if name and external and get_tensor_model_parallel_rank() == 0:
                self._verifier = ExternalVerifier(name, external, config, self.device)
        self.model_memory_usage = profiler.consumed_memory
        # A vocabulary without Yes or No still denoises; requests to verify with it are refused.
        if vocabulary.yes_ids and vocabulary.no_ids:
            identity = torch.eye(self._model_config.get_hidden_size(), dtype=self._dtype, device=self.device)
            with torch.inference_mode():
                self._verdict_head = VerdictHead(
                    self.model.compute_logits, identity, vocabulary.yes_ids, vocabulary.no_ids
                )
        size = self._model_config.get_vocab_size()
        self._sampler_arguments = size, vocabulary.undrawable_ids(size), self.device
        self.plain_path = TorchPath(
            config, self.model, TorchSampler(*self._sampler_arguments), is_compiled=False
        )
        self.path = self._fast_path()

    def _fast_path(self) -> ExecutionPath:
        config = self.vllm_config
        if self.device.type != "cpu":
            sampler = KernelSampler(*self._sampler_arguments)
            return KernelPath(config, self.model, sampler, select_kernels(config), self.device)
        if config.compilation_config.mode:
            return TorchPath(config, self.model, self.plain_path.sampler)
        return self.plain_path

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
        return self._run_on(self.path, forward, memory)

    def _run_on(self, path: ExecutionPath, forward: Forward, memory: PageMemory) -> torch.Tensor:
        hidden = path.hidden_states(forward, memory)
        results = path.sampler(self.model.compute_logits, hidden, forward.draws)
        if forward.draws.wants_verdict and self._verdict_head is not None:
            num_reads = len(forward.layout.reads)
            results[YES : num_reads * NUM_STATISTICS : NUM_STATISTICS] = self._verdict_head(hidden)[
                :num_reads
            ]
        return results

    @torch.inference_mode()
    def profile_run(self, **unused: Any) -> None:
        """The step that needs most memory, on each path that may come to serve. This also compiles the model."""
        self._try_fast_path(lambda: self.dummy_run(self._budget))
        # A stated size of the KV cache needs no measuring.
        if not self.vllm_config.cache_config.kv_cache_memory_bytes:
            self.dummy_run(self._budget, self.plain_path)
        if self._verifier is not None:
            self._verifier.profile_run()

    @torch.inference_mode()
    def profile_cudagraph_memory(self) -> int:
        """Capture the graphs, and see what they take. Only the full ones hold pages, and are captured again."""
        torch.accelerator.empty_cache()
        before, _ = torch.accelerator.get_memory_info()
        self._try_fast_path(self._warm_up_and_capture)
        torch.accelerator.empty_cache()
        return max(0, before - torch.accelerator.get_memory_info()[0])

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Leave nothing to compile or capture while requests wait, and check the result."""
        self._try_fast_path(self._warm_up_and_capture)
        self._try_fast_path(self._probe)
        self.dummy_run(PAGE_SIZE)

    def dummy_run(self, num_tokens: int, path: ExecutionPath | None = None) -> None:
        """Run `num_tokens` tokens in scratch space. The pool's pages are left alone."""
        forward = largest_forward(self._description, num_tokens)
        self._run_on(path or self.path, forward, self._memory or self._allocate(num_pages=1)).cpu()

    def _warm_up_and_capture(self) -> None:
        if not isinstance(self.path, KernelPath):
            return
        memory = self._memory or self._allocate(num_pages=1)
        if self.vllm_config.kernel_config.enable_jit_warmup and not self._is_warm:
            self._jit_kernels.warmup()
            # Between them, these sizes launch each variant of each kernel.
            for size in padded_sizes(min(self._budget, MAX_GRAPH_TOKENS)):
                self.run(masks_forward(self._description, size), memory).cpu()
            self._is_warm = True
        self.path.capture(masks_forward(self._description, 1), memory)

    def _probe(self) -> None:
        assert self._memory is not None
        compare_paths(
            self.path,
            self.plain_path,
            self.vllm_config,
            self._description,
            self._memory,
            self.model.compute_logits,
        )

    def _try_fast_path(self, work: Callable[[], None]) -> None:
        """If `work` fails on any rank, all go on with the plain path."""
        if self.path is self.plain_path:
            return
        has_failed = False
        try:
            work()
        except Exception as error:
            has_failed = True
            logger.warning(
                "The fast path failed its start-up check, so this engine serves with the plain one, which is "
                "several times slower. --enforce-eager or --attention-backend TRITON_ATTN may avoid the "
                "fault, which was: %s",
                error,
                exc_info=not isinstance(error, PathsDiffer),
            )
        if all_reduce_int(get_tp_group().cpu_group, int(has_failed), torch.distributed.ReduceOp.MAX):
            self.path = self.plain_path

    @torch.inference_mode()
    def verify(
        self, prompts: list[tuple[list[int], int]], external: bool, block_length: int
    ) -> list[float | None]:
        """The probability of Yes at a position of each prompt; None where it is not a number."""
        if external and self._verifier is None:
            return []
        rows = [Row.whole(tokens, read, external) for tokens, read in prompts]
        causal_block = self._description.conventions.attention_block(block_length)
        predictions = self._run_in_scratch(rows, RowStyle(causal_block=causal_block))
        return [None if prediction is None else prediction.statistics[YES] for prediction in predictions]

    def _run_in_scratch(self, rows: list[Row], style: RowStyle) -> list[Prediction | None]:
        """Rows that belong to no search, in as many forwards as the token budget calls for."""
        memory = self._memory
        assert memory is not None
        predictions: dict[int, Prediction | None] = {}
        while len(predictions) < len(rows):
            batch = Batch[int](self._budget)
            for index in range(len(predictions), len(rows)):
                if not batch.reserve(rows[index]):
                    break
                batch.add(rows[index], None, style, index)
            predictions.update(batch.unpack(self._execute(batch.pack(), batch.external_prompts(), memory)))
        return [predictions[index] for index in range(len(rows))]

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
        vars(self).pop("path", None)

    # The worker calls these too, but there is no draft model, encoder, or table sized by the context.
    def get_draft_model(self) -> None: ...
    def reset_mm_cache(self) -> None: ...
    def reset_encoder_cache(self) -> None: ...
    def update_max_model_len(self, max_model_len: int) -> None: ...
