"""vLLM's layers on a CPU. Its portable versions are written for a compiler to fuse, and slow without one."""

import functools
from typing import Any

import torch
from torch import nn
from torch.nn.functional import embedding_bag, linear, silu
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

_TYPICAL_TOKENS = 256


class PackedLinear:
    """A weight laid out once for oneDNN, where this CPU has a oneDNN kernel for its type."""

    def __init__(self, weight: torch.Tensor) -> None:
        onednn = torch.ops.mkldnn
        has_kernel = {
            torch.float32: lambda: True,
            torch.bfloat16: lambda: onednn._is_mkldnn_bf16_supported(),
            torch.float16: lambda: onednn._is_mkldnn_fp16_supported(),
        }
        is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        can_pack = is_x86 and torch.backends.mkldnn.is_available() and has_kernel[weight.dtype]()
        self._weight = onednn._reorder_linear_weight(weight, _TYPICAL_TOKENS) if can_pack else weight

    def __call__(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if not self._weight.is_mkldnn:
            return linear(x, self._weight, bias)
        return torch.ops.mkldnn._linear_pointwise.default(x, self._weight, bias, "none", [], "")

    def apply(self, layer: nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        """As a layer's `quant_method`."""
        return self(x, bias)


class CpuRMSNorm(RMSNorm):
    def forward_oot(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        if residual is not None:
            return self.forward_oot(residual.add_(x)), residual
        wide = x.to(torch.float32, copy=True)
        mean_square = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(x.shape[-1])
        return wide.mul_(mean_square.add_(self.variance_epsilon).rsqrt_()).to(x.dtype).mul_(self.weight)


class CpuSiluAndMul(SiluAndMul):
    def forward_oot(self, x: torch.Tensor) -> torch.Tensor:
        return silu_and_mul(x)


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, dim=-1)
    return silu(gate).mul_(up)


class CpuExperts(UnquantizedFusedMoEMethod):
    """Each expert in turn, on the tokens that were routed to it."""

    @property
    def is_monolithic(self) -> bool:
        return False

    def pack(self, layer: Any) -> None:
        self._gate_ups, self._downs = (
            list(map(PackedLinear, _take(layer, name))) for name in ("w13_weight", "w2_weight")
        )

    def forward_native(  # type: ignore[override]
        self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **unused: Any
    ) -> torch.Tensor:
        experts, order = topk_ids.flatten().sort(stable=True)
        counts = {expert: count for expert, count in enumerate(experts.bincount().tolist()) if count}

        def by_expert(linears: list[PackedLinear], rows: torch.Tensor) -> torch.Tensor:
            parts = zip(counts, rows.split(list(counts.values())), strict=True)
            return torch.cat([linears[expert](own) for expert, own in parts])

        hidden = silu_and_mul(by_expert(self._gate_ups, x.index_select(0, order // topk_ids.shape[1])))
        outputs, places = by_expert(self._downs, hidden), order.argsort().view(topk_ids.shape)
        return embedding_bag(places, outputs, mode="sum", per_sample_weights=topk_weights.to(x.dtype))


@functools.cache
def register_cpu_layers() -> None:
    for layer in (CpuRMSNorm, CpuSiluAndMul, CpuExperts):
        layer.__base__.register_oot(layer)  # type: ignore[union-attr]


def pack_weights(model: nn.Module, is_compiled: bool) -> None:
    """Call once the weights are loaded. The originals are released one by one."""
    for module in model.modules():
        # The compiler can't trace a packed weight, but it sees neither the head nor the experts.
        if isinstance(module, ParallelLMHead) or (isinstance(module, LinearBase) and not is_compiled):
            module.quant_method = PackedLinear(_take(module, "weight"))  # type: ignore[assignment]
        elif hasattr(module, "w13_weight"):
            module.quant_method.pack(module)  # type: ignore[union-attr, operator]


def _take(module: nn.Module, name: str) -> torch.Tensor:
    """A parameter's values, leaving an empty one. An embedding that is tied to it keeps its own."""
    weight = getattr(module, name).data
    setattr(module, name, nn.Parameter(weight.new_empty(0), requires_grad=False))
    return weight
