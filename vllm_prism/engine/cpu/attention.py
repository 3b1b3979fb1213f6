"""Runs the numba attention kernel, which is for bfloat16 only."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numba import config
from numba.core.codegen import get_host_cpu_features

from vllm_prism.engine.attention.torch_attention import Attend, TorchAttention
from vllm_prism.engine.cpu.attention_kernel import attend, workspace

# numba's own parallel loops would resize torch's OpenMP pool. These threads start only when they are needed.
_threads = functools.cache(functools.partial(ThreadPoolExecutor, thread_name_prefix="prism-attention"))


class NumbaAttention(TorchAttention):
    @staticmethod
    @functools.cache
    def is_supported() -> bool:
        features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
        return "+avx512bf16" in features.split(",") and not config.DISABLE_JIT

    def _plan(self, query_lengths: np.ndarray, visible: np.ndarray | None) -> Attend:
        if visible is None:
            visible = self._key_lengths.repeat(query_lengths)
        # The kernel would be compiled again for each type of integer.
        rows = [array.astype(np.int64) for array in (self._key_slots, query_lengths, visible)]
        _, _, num_heads, head_size = self._memory.keys[0].shape
        num_threads = torch.get_num_threads()
        workspaces = [workspace(head_size, self._key_slots.shape[1]) for _ in range(num_threads)]

        def run(memory: torch.Tensor, query: torch.Tensor, output: torch.Tensor) -> None:
            arrays = (
                query.contiguous().view(torch.uint32).unflatten(1, (num_heads, -1)).numpy(),
                memory.view(torch.uint32).view(-1, num_heads, 2, head_size // 2).numpy(),
                output.view(torch.uint16).unflatten(1, (num_heads, -1)).numpy(),
            )

            def run_share(thread: int) -> None:
                attend(*arrays, *rows, workspaces[thread], thread, num_threads)

            others = _threads(num_threads).map(run_share, range(1, num_threads))
            run_share(0)
            list(others)

        return run
