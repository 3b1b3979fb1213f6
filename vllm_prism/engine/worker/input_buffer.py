"""A forward's arrays on their way to the device."""

import functools
import math

import numpy as np
import torch
from vllm.utils.math_utils import round_up
from vllm.utils.torch_utils import async_tensor_h2d

# Triton and Inductor compile for pointers with this alignment.
_ALIGNMENT = 16
_DTYPES = {np.dtype(np.int32): torch.int32, np.dtype(np.int64): torch.int64}

_Signature = tuple[tuple[tuple[int, ...], np.dtype], ...]


class InputBuffer:
    """Sends arrays in one pinned copy. Where one lands depends only on the shapes of those before it."""

    def __init__(self, num_bytes: int, device: torch.device) -> None:
        self._memory = torch.zeros(num_bytes, dtype=torch.uint8, device=device)
        self._places = functools.lru_cache(maxsize=4096)(self._find_places)

    def upload(self, *arrays: np.ndarray) -> list[torch.Tensor]:
        """The arrays on the device, until the next call."""
        starts, target, tensors = self._places(tuple([(array.shape, array.dtype) for array in arrays]))
        packed = np.empty(len(target), np.uint8)
        for start, array in zip(starts, arrays, strict=True):
            packed[start : start + array.nbytes] = array.ravel().view(np.uint8)
        async_tensor_h2d(packed, out=target)
        return tensors

    def _find_places(self, signature: _Signature) -> tuple[list[int], torch.Tensor, list[torch.Tensor]]:
        starts, tensors, end = [], [], 0
        for shape, dtype in signature:
            start = round_up(end, _ALIGNMENT)
            end = start + math.prod(shape) * dtype.itemsize
            starts.append(start)
            tensors.append(self._memory[start:end].view(_DTYPES[dtype]).view(shape))
        return starts, self._memory[:end], tensors
