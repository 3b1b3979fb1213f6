"""vLLM's Triton attention, whose launch is worked out once for all the layers of a forward."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from vllm.v1.attention.ops.triton_unified_attention import kernel_unified_attention, unified_attention

_UNUSED = {"window_size": (-1, -1), "softcap": 0, "q_descale": None, "k_descale": None, "v_descale": None}


class TritonAttention:
    """Called as `flash_attn_varlen_func` is. One instance serves one model."""

    def __init__(self) -> None:
        self._planned_for: object = None

    def __call__(self, **arguments: Any) -> None:
        query, output, table = arguments["q"], arguments["out"], arguments["block_table"]
        sizes = query.shape, query.stride(), output.stride(), table.shape, arguments["max_seqlen_q"]
        if sizes != self._planned_for:
            self._launch = _Launch(arguments)
            self._planned_for = sizes
        self._launch.kernel(
            query_ptr=query,
            key_cache_ptr=arguments["k"],
            value_cache_ptr=arguments["v"],
            output_ptr=output,
            query_start_len_ptr=arguments["cu_seqlens_q"],
            seq_lens_ptr=arguments["seqused_k"],
            rswa_prefix_lens_ptr=arguments["seqused_k"],
            block_tables_ptr=table,
            **self._launch.constants,
        )


class _Launch:
    """What `unified_attention` would launch, less its tensors, whose memory must not be held."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        # vLLM has no way to ask, so a copy of its function finds this object in the kernel's place.
        names = unified_attention.__globals__ | {"kernel_unified_attention": self}
        copy = FunctionType(unified_attention.__code__, names, argdefs=unified_attention.__defaults__)
        copy(**arguments, **_UNUSED)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        self.kernel = kernel_unified_attention[grid]
        return self._keep_constants

    def _keep_constants(self, **arguments: Any) -> None:
        self.constants = {name: own for name, own in arguments.items() if not isinstance(own, torch.Tensor)}
