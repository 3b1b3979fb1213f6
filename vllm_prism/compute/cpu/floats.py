"""What a numba kernel needs to read and write torch's floats, in loops that vectorise.

numba has no 16-bit floats, so a kernel sees bfloat16 as uint16 and float16 as int16, and computes in float32.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba.extending import overload
from numpy import float32, int16, int32, uint16, uint32

LOG2_E = float32(np.log2(np.e))

_CARRIERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
# Part of a kernel. It allocates nothing, and so need not count references to its slices.
subroutine = numba.njit(error_model="numpy", fastmath={"contract"}, _nrt=False)


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile on first use, and keep the result if there is anywhere to write it."""
    # Sums may be reordered, so that they vectorise, but NaN and infinity keep their meaning.
    compiled = numba.njit(parallel=True, error_model="numpy", fastmath={"contract", "reassoc"})(function)
    with suppress(RuntimeError):
        compiled.enable_caching()
    return compiled


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's own memory, for a kernel."""
    return tensor.view(_CARRIERS.get(tensor.dtype, tensor.dtype)).numpy()


class Tokens(NamedTuple):
    """A tensor that is contiguous within each token, such as a slice of a fused projection.

    To numba it would be an array of unknown strides, over which no loop vectorises.
    """

    memory: np.ndarray
    stride: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Tokens":
        stride = tensor.stride(0)
        span = (len(tensor) - 1) * stride + tensor.shape[1:].numel()
        return cls(as_array(tensor.as_strided((span,), (1,))), stride)


def widen(stored: Any) -> float32:
    """An array's element as a float32."""
    raise TypeError("only a kernel can call this")


def narrow(value: float32, array: np.ndarray) -> Any:
    """A float32, rounded to the nearest element of `array`'s type."""
    raise TypeError("only a kernel can call this")


@overload(widen)
def _widen(stored: Any) -> Callable[..., Any]:
    def from_word(stored: Any) -> Any:
        return stored

    def from_bfloat16(stored: Any) -> Any:
        return uint32(uint32(stored) << 16).view(float32)

    def from_float16(stored: Any) -> Any:
        bits = uint32((stored & 0x7FFF) << 13)
        bits = uint32(bits | 0x7F800000) if bits >= 0x7C00 << 13 else bits
        return np.copysign(uint32(bits).view(float32) * float32(2.0**112), float32(stored))

    return {numba.uint16: from_bfloat16, numba.int16: from_float16}.get(stored, from_word)


@overload(narrow)
def _narrow(value: Any, array: Any) -> Callable[..., Any]:
    def to_float32(value: Any, array: Any) -> Any:
        return value

    def to_bfloat16(value: Any, array: Any) -> Any:
        bits = float32(value).view(uint32)
        return uint16(uint32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16)

    def to_float16(value: Any, array: Any) -> Any:
        bits = float32(abs(value) * float32(2.0**-112)).view(uint32)
        size: Any = min(uint32(bits + 0xFFF + (bits >> 13 & 1)) >> 13, 0x7C00) if value == value else 0x7E00
        size = int32(np.rint(abs(value) * float32(2**24))) if abs(value) < 2**-14 else int32(size)
        return int16(size | float32(value).view(int32) >> 16 & 0x8000)

    return {numba.float32: to_float32, numba.uint16: to_bfloat16, numba.int16: to_float16}[array.dtype]


@subroutine
def exp2(x: float32) -> float32:
    """To float32's precision, and 0 or infinity out of its range. numba's own would not vectorise."""
    x = float32(-127) if x < float32(-127) else x
    x = float32(128) if x > float32(128) else x
    whole = np.rint(x)
    x -= whole
    # A minimax polynomial on [-1/2, 1/2], by Horner's rule.
    power = float32(1.5345812e-4) * x + float32(1.3399931e-3)
    power = power * x + float32(9.618489e-3)
    power = power * x + float32(5.5503288e-2)
    power = power * x + float32(2.4022646e-1)
    power = power * x + float32(6.931472e-1)
    # Adding 2 ** 23 leaves a small whole number in the low bits, from where it is shifted into an exponent.
    exponent = uint32(float32(whole + float32(2**23 + 127)).view(uint32) << 23)
    return (power * x + float32(1)) * exponent.view(float32)
