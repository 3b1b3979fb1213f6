"""Attention as one operation that the compiler leaves whole, and that piecewise CUDA graphs break at."""

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import direct_register_custom_op


@eager_break_during_capture
def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, output: torch.Tensor, layer: int
) -> None:
    # The runner puts the forward's `Attention` here.
    get_forward_context().attn_metadata(layer, query, key, value, output)  # type: ignore[operator]


def _trace(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, output: torch.Tensor, layer: int
) -> None:
    """While compiling, there is nothing to compute."""


direct_register_custom_op("prism_attention", _attend, mutates_args=["output"], fake_impl=_trace)


def attend(layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    output = torch.empty(query.shape, dtype=query.dtype, device=query.device)
    torch.ops.vllm.prism_attention(query, key, value, output, layer)
    return output
