"""The worker on a CPU: only device set-up and memory sizing differ."""

import ctypes
import os
import resource
from contextlib import AbstractContextManager, nullcontext

import psutil
import torch
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from vllm_prism.engine.cpu.layers import PackedWeights, register_cpu_layers
from vllm_prism.engine.cpu.threads import wait_without_spinning
from vllm_prism.engine.worker.worker import PrismWorker

# Unlike a GPU's, this memory is shared with the rest of the machine. Pages are touched only when used.
_DEFAULT_MEMORY_SHARE = 0.5
# The largest step would take a 0.6B model minutes, so start-up runs a small one and estimates the rest.
_PROFILED_TOKENS = 128
# Attention's scores, which are bounded whatever the step.
_SCORES_BYTES = 1 << 28


def _keep_freed_memory() -> None:
    """glibc hands each large activation back to the kernel, and then faults its pages in again."""
    trim_threshold, mmap_threshold, limit = -1, -3, 1 << 28
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 4 * limit)
        mallopt(mmap_threshold, limit)


def _limit_kernel_caches(capacity: int) -> None:
    """oneDNN builds a kernel of about 0.6 MB for each batch size. A dense model's layers all use the same
    few, but each expert has a batch size of its own.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(capacity))


class PrismCpuWorker(PrismWorker):
    def _validate_triton(self) -> None:
        """The CPU path uses no Triton."""

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        _limit_kernel_caches(1024 if self.model_config.is_moe else 64)
        self.parallel_config.disable_custom_all_reduce = True
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            current_platform.dist_backend,
        )
        set_random_seed(self.model_config.seed)
        register_cpu_layers()
        _keep_freed_memory()
        if torch.get_num_threads() > 1:
            wait_without_spinning()
        self._init_workspace_and_model_runner()

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        # vLLM ends loading by going down to one thread, since it expects a GPU to do the work.
        num_threads = torch.get_num_threads()
        super().load_model(load_dummy_weights=load_dummy_weights)
        torch.set_num_threads(num_threads)
        packed = PackedWeights(self.get_model(), is_compiled=bool(self.compilation_config.mode))
        self.model_runner.weights_in_the_open = packed.unpacked
        # OpenMP does not work in a forked child, so later engines of this process must be spawned.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"

    def determine_available_memory(self) -> int:
        if stated := self.cache_config.kv_cache_memory_bytes:
            return stated
        self.model_runner.profile_run(num_tokens=_PROFILED_TOKENS)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 + self._full_step_bytes()
        transient = peak - psutil.Process().memory_info().rss
        memory, num_ranks = psutil.virtual_memory(), self.parallel_config.world_size
        if (share := self.cache_config.gpu_memory_utilization) is None:
            available = _DEFAULT_MEMORY_SHARE * (memory.available / num_ranks - transient)
        else:
            available = min(share * memory.total / num_ranks - peak, memory.available / num_ranks - transient)
        return min(int(available), self.useful_cache_bytes())

    def _full_step_bytes(self) -> int:
        """More than one layer's activations take in the largest step, all in float32."""
        config = self.model_config.hf_config
        num_experts = getattr(config, "num_experts_per_tok", 1)
        width = max(config.intermediate_size, num_experts * getattr(config, "moe_intermediate_size", 0))
        per_token = 4 * (6 * width + (12 + 2 * num_experts) * config.hidden_size)
        return _SCORES_BYTES + per_token * self.scheduler_config.max_num_batched_tokens

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()
