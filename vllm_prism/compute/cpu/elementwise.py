"""A layer's norm, rotation and gate, each in one pass over its tokens."""

import numpy as np
import torch
from numba import prange
from numpy import float32

from vllm_prism.compute.cpu.floats import LOG2_E, Tokens, as_array, exp2, kernel, narrow, widen


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, epsilon: float, residual: torch.Tensor | None = None
) -> torch.Tensor:
    """Over the last dimension. With a `residual`, x is added to that in place and the sum is normed."""
    output = x.new_empty(x.shape)
    source = Tokens.of(x if residual is None else residual)
    addend = as_array(x[:0] if residual is None else x).reshape(-1)
    _rms_norm(*source, addend, as_array(weight), epsilon, as_array(output).reshape(len(x), -1, len(weight)))
    return output


def rotate_(x: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor, head_size: int) -> None:
    """NeoX-style rotary embedding of [token, channel], in place."""
    _rotate(*Tokens.of(x), x.shape[1], head_size, positions.numpy(), as_array(cos_sin))


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    output = x.new_empty(len(x), x.shape[1] // 2)
    _silu_and_mul(as_array(x), as_array(output))
    return output


@kernel
def _rms_norm(
    source: np.ndarray,
    stride: int,
    addend: np.ndarray,
    weight: np.ndarray,
    epsilon: float,
    output: np.ndarray,
) -> None:
    num_tokens, num_heads, size = output.shape
    for token in prange(num_tokens):
        for head in range(num_heads):
            x, normed = source[token * stride + head * size :], output[token, head]
            if len(addend):
                added = addend[(token * num_heads + head) * size :]
                for channel in range(size):
                    x[channel] = narrow(widen(x[channel]) + widen(added[channel]), x)
            squares = float32(0)
            for channel in range(size):
                squares += widen(x[channel]) * widen(x[channel])
            scale = float32(1) / np.sqrt(squares / float32(size) + float32(epsilon))
            for channel in range(size):
                normed[channel] = narrow(widen(x[channel]) * scale * widen(weight[channel]), normed)


@kernel
def _rotate(
    x: np.ndarray, stride: int, width: int, head_size: int, positions: np.ndarray, cos_sin: np.ndarray
) -> None:
    half = cos_sin.shape[1] // 2
    for token in prange(len(positions)):
        cos, sin = cos_sin[positions[token], :half], cos_sin[positions[token], half:]
        for start in range(token * stride, token * stride + width, head_size):
            first, second = x[start : start + half], x[start + half : start + 2 * half]
            for channel in range(half):
                a, b = widen(first[channel]), widen(second[channel])
                first[channel] = narrow(a * widen(cos[channel]) - b * widen(sin[channel]), x)
                second[channel] = narrow(b * widen(cos[channel]) + a * widen(sin[channel]), x)


@kernel
def _silu_and_mul(x: np.ndarray, output: np.ndarray) -> None:
    num_tokens, width = output.shape
    for token in prange(num_tokens):
        gates, ups, gated = x[token, :width], x[token, width:], output[token]
        for channel in range(width):
            gate = widen(gates[channel])
            gated[channel] = narrow(gate * widen(ups[channel]) / (float32(1) + exp2(-LOG2_E * gate)), gated)
