"""The small matrix product inside the attention kernel, and the form that it needs its factors in."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import overload
from numpy import float32, uint32

from vllm_prism.compute.cpu.floats import subroutine, widen
from vllm_prism.compute.cpu.vectors import load, multiply_add, prefetch, store

ROWS = 8
# At this many bytes a turn of its loop, the products over one page fetch all of the next.
_PREFETCH_STEP = 4 * ROWS


@subroutine
def add_product(
    left: np.ndarray,
    row_step: int,
    depth_step: int,
    right: np.ndarray,
    right_step: int,
    depth: int,
    sums: np.ndarray,
    step: int,
    ahead: int,
) -> int:
    """Add [ROWS, depth] times [depth, LANES] to `sums`, whose rows are `step` apart.

    Meanwhile, memory is fetched from the address `ahead` on. Returns the address that this came to.
    """
    s0, s1, s2, s3 = load(sums, 0), load(sums, step), load(sums, 2 * step), load(sums, 3 * step)
    s4, s5, s6, s7 = load(sums, 4 * step), load(sums, 5 * step), load(sums, 6 * step), load(sums, 7 * step)
    for index in range(depth):
        prefetch(ahead + index * _PREFETCH_STEP)
        vector, at = load(right, index * right_step), index * depth_step
        s0 = multiply_add(left, at, vector, s0)
        s1 = multiply_add(left, at + row_step, vector, s1)
        s2 = multiply_add(left, at + 2 * row_step, vector, s2)
        s3 = multiply_add(left, at + 3 * row_step, vector, s3)
        s4 = multiply_add(left, at + 4 * row_step, vector, s4)
        s5 = multiply_add(left, at + 5 * row_step, vector, s5)
        s6 = multiply_add(left, at + 6 * row_step, vector, s6)
        s7 = multiply_add(left, at + 7 * row_step, vector, s7)
    store(sums, 0, s0), store(sums, step, s1), store(sums, 2 * step, s2), store(sums, 3 * step, s3)
    store(sums, 4 * step, s4), store(sums, 5 * step, s5), store(sums, 6 * step, s6), store(sums, 7 * step, s7)
    return ahead + depth * _PREFETCH_STEP


def as_words(source: np.ndarray, num_rows: int, length: int, spare: np.ndarray) -> tuple[np.ndarray, int]:
    """The first rows of `source`, each of `length`, as words like `spare`'s; and how many rows they make."""
    raise TypeError("only a kernel can call this")


@overload(as_words)
def _as_words(source: Any, num_rows: Any, length: Any, spare: Any) -> Callable[..., Any]:
    def in_place(source: Any, num_rows: Any, length: Any, spare: Any) -> Any:
        return source, num_rows

    def widened(source: Any, num_rows: Any, length: Any, spare: Any) -> Any:
        for index in range(num_rows * length):
            spare[index] = widen(source[index])
        return spare, num_rows

    def paired(source: Any, num_rows: Any, length: Any, spare: Any) -> Any:
        # Of every ROWS rows, the first half is paired with the second. Rows past the last count as zero.
        half, end = ROWS // 2 * length, num_rows * length
        for start in range(0, end, 2 * half):
            lows, highs, words = source[start:], source[start + half :], spare[start // 2 :]
            for index in range(half):
                low, high = _rounded(lows[index]), _rounded(highs[index])
                low, high = low if index < end - start else 0, high if index < end - start - half else 0
                words[index] = low >> 16 | high & 0xFFFF0000
        return spare, -(-num_rows // ROWS) * ROWS // 2

    if source.dtype == spare.dtype:
        return in_place
    return widened if spare.dtype == numba.float32 else paired


@subroutine
def _rounded(stored: Any) -> uint32:
    """Bits whose upper half is the nearest bfloat16."""
    return uint32(float32(widen(stored)).view(uint32) + 0x8000)
