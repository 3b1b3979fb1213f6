"""Which matrix products this processor has."""

import functools

import torch


@functools.cache
def has_products(dtype: torch.dtype) -> bool:
    """Without a oneDNN kernel, a 16-bit product is several times slower than widening its factors."""
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_fp16_supported()
