"""LLaDA-MoE: a mixture of experts under Qwen3's names, decoded as LLaDA is."""

from typing import Any, ClassVar

from vllm_prism.config.conventions import Conventions
from vllm_prism.models.family import FamilyConfig
from vllm_prism.models.routing import Routing


class LLaDAMoEConfig(FamilyConfig):
    model_type = "llada"
    architecture = "LLaDAMoEModel"
    conventions = Conventions()
    end_of_turn = "<|role_end|>"
    required: ClassVar = {
        "hidden_act": ("silu",),
        "attention_bias": (False,),
        "clip_qkv": (None,),
        "moe_router_enable_expert_bias": (False, None),
        "moe_router_score_function": ("softmax", None),
        "shared_expert_intermediate_size": (None, 0),
    }
    absent: ClassVar = {"rms_norm_eps": 1e-5, "tie_word_embeddings": False}

    @property
    def routing(self) -> Routing:
        # The publisher's code neither renormalises nor scales, whatever its config says.
        return Routing([index for index, has_experts in enumerate(self.moe_layer_freq) if has_experts], False)

    def standard_fields(self, options: dict[str, Any]) -> dict[str, Any]:
        return {
            "intermediate_size": options["dense_intermediate_size"],
            "moe_intermediate_size": options["expert_intermediate_size"],
            "use_qk_norm": bool(options.get("qk_layernorm")),
        }
