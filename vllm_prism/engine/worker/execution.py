"""Runs forwards on the fastest path that proves right on this machine."""

from collections.abc import Callable
from typing import Any, cast

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.distributed.utils import all_reduce_int
from vllm.logger import init_logger
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry

from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.engine.attention.kernel_attention import select_kernels
from vllm_prism.engine.attention.pages import PageMemory
from vllm_prism.engine.compilation import MAX_GRAPH_TOKENS, padded_sizes
from vllm_prism.engine.messages import Forward
from vllm_prism.engine.sample.editing import EditedHead
from vllm_prism.engine.sample.kernel_sampler import KernelSampler
from vllm_prism.engine.sample.output import SamplerOutput
from vllm_prism.engine.sample.ranking import TokenRanker
from vllm_prism.engine.sample.sampler import TorchSampler
from vllm_prism.engine.sample.verdict import VerdictHead
from vllm_prism.engine.worker.paths import ExecutionPath, KernelPath, TorchPath
from vllm_prism.engine.worker.probe import PathsDiffer, compare_paths
from vllm_prism.engine.worker.synthetic import largest_forward, masks_forward
from vllm_prism.models.feed_forward import forget_unfinished_forward

logger = init_logger(f"vllm.{__name__}")


class Execution:
    """Start-up calls `profile`, `prepare` and `probe`. If the fast path fails in any, the plain one serves.

    Args:
        jit_kernels: Those that the model's layers asked for while they were built.
    """

    def __init__(
        self,
        vllm_config: VllmConfig,
        model: Any,
        model_info: ModelInfo,
        jit_kernels: JitWarmupRegistry,
        device: torch.device,
    ) -> None:
        self._vllm_config = vllm_config
        self._model = model
        self._model_info = model_info
        self._jit_kernels = jit_kernels
        self._device = device
        self._budget = vllm_config.scheduler_config.max_num_batched_tokens
        self._needs_warming = vllm_config.kernel_config.enable_jit_warmup
        self._verdict_head: VerdictHead | None = None
        self.read_verdict_head()
        size = model_info.num_logits
        self._sampler_arguments = size, model_info.vocabulary.banned_ids(size), device
        self._ranker = TokenRanker(*self._sampler_arguments)
        self.plain_path = TorchPath(
            vllm_config, model, TorchSampler(*self._sampler_arguments), is_compiled=False
        )
        self.path = self._fast_path()

    @property
    def is_fast(self) -> bool:
        return self.path is not self.plain_path

    def run(self, forward: Forward, memory: PageMemory, path: ExecutionPath | None = None) -> torch.Tensor:
        """A `Sampler`'s results, with the verdicts filled in, and then any `TokenRanker`'s."""
        path = path or self.path
        try:
            hidden = path.hidden_states(forward, memory)
        except BaseException:
            forget_unfinished_forward(self._model)
            raise
        head, edited = self._model.compute_logits, None
        if forward.sampling.edits:
            edited = EditedHead(head, forward.sampling.edits, self._model_info.num_logits, self._device)
        results = path.sampler(edited.in_order() if edited else head, hidden, forward.sampling)
        if forward.sampling.wants_verdict and self._verdict_head is not None:
            num_reads = len(forward.layout.reads)
            verdicts = self._verdict_head(hidden)[:num_reads]
            SamplerOutput.of(results, num_reads).yes_probabilities.copy_(verdicts)
        if forward.sampling.ranked_reads is not None:
            tokens = SamplerOutput.of(results, len(forward.layout.reads)).sampled_tokens
            logits_at = edited.at if edited else lambda hidden, reads: head(hidden)
            return torch.cat([results, *self._ranker(logits_at, hidden, tokens, forward.sampling)])
        return results

    def profile(self, memory: PageMemory, num_tokens: int) -> None:
        """Run the hungriest step of this size on each path that may come to serve. This also compiles."""
        forward = largest_forward(self._model_info, num_tokens)
        self._try_fast_path(lambda: self.run(forward, memory).cpu())
        # A stated size of the KV cache needs no measuring.
        if not self._vllm_config.cache_config.kv_cache_memory_bytes:
            self.run(forward, memory, self.plain_path).cpu()

    def prepare(self, memory: PageMemory) -> None:
        """Leave nothing to compile or capture while requests wait. Call again if the pages move."""
        self._try_fast_path(lambda: self._warm_up_and_capture(memory))

    def probe(self, memory: PageMemory) -> None:
        arguments = self._vllm_config, self._model_info, memory, self._model.compute_logits
        self._try_fast_path(lambda: compare_paths(self.path, self.plain_path, *arguments))

    def _fast_path(self) -> ExecutionPath:
        config = self._vllm_config
        if self._device.type != "cpu":
            sampler = KernelSampler(*self._sampler_arguments)
            return KernelPath(config, self._model, sampler, select_kernels(config), self._device)
        if config.compilation_config.mode:
            return TorchPath(config, self._model, self.plain_path.sampler)
        return self.plain_path

    @torch.inference_mode()
    def read_verdict_head(self) -> None:
        """Call again when the weights change."""
        vocabulary, config = self._model_info.vocabulary, self._vllm_config.model_config
        # A vocabulary without Yes or No still denoises; requests to verify with it are refused.
        if not vocabulary.has_yes_and_no:
            return
        identity = torch.eye(
            config.get_hidden_size(), dtype=cast(torch.dtype, config.dtype), device=self._device
        )
        self._verdict_head = VerdictHead(
            self._model.compute_logits, identity, vocabulary.yes_ids, vocabulary.no_ids
        )

    def _warm_up_and_capture(self, memory: PageMemory) -> None:
        if not isinstance(self.path, KernelPath):
            return
        if self._needs_warming:
            self._jit_kernels.warmup()
            # Between them, these sizes launch each variant of each kernel.
            for size in padded_sizes(min(self._budget, MAX_GRAPH_TOKENS)):
                self.run(masks_forward(self._model_info, size), memory).cpu()
            self._needs_warming = False
        self.path.capture(masks_forward(self._model_info, 1), memory)

    def _try_fast_path(self, work: Callable[[], object]) -> None:
        """If `work` fails on any rank, all go on with the plain path."""
        if not self.is_fast:
            return
        has_worked = True
        try:
            work()
        except Exception as error:
            has_worked = False
            forget_unfinished_forward(self._model)
            # As an error, since our commands hide vLLM's warnings.
            logger.error(
                "The fast path failed its start-up check, so this engine serves with the plain one, which is "
                "several times slower. --enforce-eager or --attention-backend TRITON_ATTN may avoid the "
                "fault, which was: %s",
                error,
                exc_info=not isinstance(error, PathsDiffer),
            )
        if not all_reduce_int(get_tp_group().cpu_group, int(has_worked)):
            self.path = self.plain_path
