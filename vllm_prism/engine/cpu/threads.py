"""numba's kernels run on the OpenMP threads that torch has."""

import ctypes
import os

import numba
import torch


def share_torchs_threads() -> None:
    """Call before the first kernel, in the thread that will launch them."""
    count = torch.get_num_threads()
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    # As numba starts, it sizes the pool to the machine, and lets parallel regions nest. Nested, torch's own
    # attention is tens of times as slow.
    torch.set_num_threads(count)
    if limit_nesting := getattr(ctypes.CDLL(None), "omp_set_max_active_levels", None):
        limit_nesting(1)
    # OpenMP no longer works in a forked child, so any engine that this process starts later must be spawned.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
