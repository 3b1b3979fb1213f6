"""A layer's feed-forward part: Llama's, or a mixture of experts."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, GateLinear
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts
from vllm.model_executor.layers.fusion.fused_act_quant import maybe_fused_act_quant
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from vllm.model_executor.layers.quantization import QuantizationConfig
from vllm.platforms import current_platform

from vllm_prism.models.routing import Routing


class GatedMLP(nn.Module):
    """vLLM's `LlamaMLP` would tell a quantization config Llama's names for its projections, not LLaDA's."""

    def __init__(
        self,
        config: Any,
        width: int,
        quant_config: QuantizationConfig | None,
        prefix: str,
        reduce_results: bool = True,
    ) -> None:
        super().__init__()
        self.gate_up_proj = MergedColumnParallelLinear(
            config.hidden_size,
            [width, width],
            bias=False,
            quant_config=quant_config,
            prefix=config.published_name(f"{prefix}.gate_up_proj"),
            return_bias=False,
        )
        self.act_fn = SiluAndMul()
        self.down_proj = RowParallelLinear(
            width,
            config.hidden_size,
            bias=False,
            reduce_results=reduce_results,
            quant_config=quant_config,
            prefix=config.published_name(f"{prefix}.down_proj"),
            return_bias=False,
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.down_proj(maybe_fused_act_quant(self.act_fn, self.gate_up_proj(hidden), self.down_proj))


class MixtureOfExperts(nn.Module):
    """As the config's `routing` describes."""

    def __init__(self, config: Any, quant_config: QuantizationConfig | None, prefix: str) -> None:
        super().__init__()
        routing: Routing = config.routing
        # Publishers route in float32. A GPU gets the same from bfloat16 factors, by summing in float32.
        sums_in_float32 = current_platform.is_cuda_alike() and torch.get_default_dtype() == torch.bfloat16
        self.gate = GateLinear(
            config.hidden_size,
            config.num_experts,
            out_dtype=torch.float32,
            params_dtype=torch.bfloat16 if sums_in_float32 else torch.float32,
            prefix=f"{prefix}.gate",
        )
        # That kernel is compiled for each number of tokens, and is for fewer than our steps hold.
        self.gate.allow_ll_bf16_gemm = False
        rule: dict[str, Any] = {}
        if routing.groups:
            self.gate.expert_bias = nn.Parameter(torch.empty(config.num_experts, dtype=torch.float32))
            rule = {"scoring_func": "sigmoid", "e_score_correction_bias": self.gate.expert_bias}
            rule |= {
                "use_grouped_topk": True,
                "num_expert_group": routing.groups,
                "topk_group": routing.top_groups,
            }
        elif current_platform.device_type == "cpu":
            rule = {"custom_routing_function": _softmax_top_k}
        self.shared_experts = None
        if routing.num_shared:
            width = config.moe_intermediate_size * routing.num_shared
            self.shared_experts = GatedMLP(
                config, width, quant_config, f"{prefix}.shared_experts", reduce_results=False
            )
        self.experts = FusedMoEFactory(
            shared_experts=self.shared_experts,
            num_experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            hidden_size=config.hidden_size,
            intermediate_size=config.moe_intermediate_size,
            renormalize=routing.renormalize,
            routed_scaling_factor=routing.scale,
            router_logits_dtype=torch.float32,
            quant_config=quant_config,
            prefix=f"{prefix}.experts",
            **rule,
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        router_logits, _ = self.gate(hidden)
        return self.experts(hidden_states=hidden, router_logits=router_logits)


def _softmax_top_k(
    gating_output: torch.Tensor, topk: int, renormalize: bool, **unused: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """vLLM has this only as a GPU's kernel."""
    weights, experts = gating_output.softmax(1).topk(topk)
    return weights / weights.sum(1, keepdim=True) if renormalize else weights, experts


def forget_unfinished_forward(model: nn.Module) -> None:
    """vLLM's shared experts refuse to run while they hold an output that nothing came to collect."""
    for module in model.modules():
        if isinstance(module, SharedExperts):
            module._output = [None] * len(module._output)


def feed_forward(config: Any, layer: int, quant_config: QuantizationConfig | None) -> nn.Module:
    prefix = f"model.layers.{layer}.mlp"
    if config.routing and layer in config.routing.layers:
        return MixtureOfExperts(config, quant_config, prefix)
    return GatedMLP(config, config.intermediate_size, quant_config, prefix)
