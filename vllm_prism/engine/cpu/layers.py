"""vLLM's layers on a CPU. Its portable versions are written for a compiler to fuse, and slow without one."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.functional import embedding_bag, linear, silu
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from vllm_prism.engine.cpu.products import has_products

_TYPICAL_TOKENS = 256
_MIN_WIDENED_TOKENS = 6
# As much of a weight as stays in the cache, in float32.
_WIDENED_ELEMENTS = 1 << 19


class PackedLinear:
    """A weight laid out once for oneDNN; or, without a kernel for its type, widened as it is used."""

    def __init__(self, weight: torch.Tensor) -> None:
        is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        can_pack = is_x86 and torch.backends.mkldnn.is_available() and has_products(weight.dtype)
        self._widens = is_x86 and not has_products(weight.dtype)
        self._weight = (
            torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_TOKENS) if can_pack else weight
        )

    def __call__(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if self._weight.is_mkldnn:
            return torch.ops.mkldnn._linear_pointwise.default(x, self._weight, bias, "none", [], "")
        if not self._widens or len(x) < _MIN_WIDENED_TOKENS:
            return linear(x, self._weight, bias)
        wide, parts = x.float(), self._weight.split(max(1, _WIDENED_ELEMENTS // x.shape[1]))
        output = torch.cat([linear(wide, part.float()) for part in parts], 1)
        return (output if bias is None else output.add_(bias)).to(x.dtype)

    def dense(self) -> torch.Tensor:
        return self._weight.to_dense()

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
            list(map(PackedLinear, _take(own))) for own in (layer.w13_weight, layer.w2_weight)
        )

    def unpack(self, layer: Any) -> None:
        for weight, linears in ((layer.w13_weight, self._gate_ups), (layer.w2_weight, self._downs)):
            weight.data = torch.stack([linear.dense() for linear in linears])
            linears.clear()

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


class PackedWeights:
    """Packs a loaded model's weights, and releases the originals one by one."""

    def __init__(self, model: Any, is_compiled: bool) -> None:
        self._embedding = model.model.embed_tokens
        # The compiler can't trace a packed weight, but it sees neither the head nor the experts.
        self._linears: dict[Any, Any] = {
            module: module.quant_method
            for module in model.modules()
            if isinstance(module, ParallelLMHead) or (isinstance(module, LinearBase) and not is_compiled)
        }
        self._experts = [module for module in model.modules() if hasattr(module, "w13_weight")]
        self._pack()

    @contextmanager
    def unpacked(self) -> Iterator[None]:
        """Within this, the model is as vLLM built it."""
        for module, method in self._linears.items():
            if not module.weight.numel():
                module.weight.data = module.quant_method.dense()
            module.quant_method = method
        for module in self._experts:
            module.quant_method.unpack(module)
        try:
            yield
        finally:
            self._pack()

    def _pack(self) -> None:
        for module in self._linears:
            is_tied = module.weight is self._embedding.weight
            module.quant_method = PackedLinear(module.weight.data if is_tied else _take(module.weight))
        for module in self._experts:
            module.quant_method.pack(module)


def _take(parameter: nn.Parameter) -> torch.Tensor:
    """Its values, leaving it empty."""
    values, parameter.data = parameter.data, parameter.data.new_empty(0)
    return values
