"""LLaDA2.0 and 2.1: a mixture of experts with block-causal attention."""

from typing import Any, ClassVar

from vllm_prism.config.conventions import Conventions
from vllm_prism.models.family import FamilyConfig
from vllm_prism.models.routing import Routing


def _reference(max_tokens: int, task: str) -> dict[str, Any]:
    count = 6 if task == "code" else 12
    return {"remask_count": count, "remask_pool": 2 * count}


class LLaDA2Config(FamilyConfig):
    model_type = "llada2_moe"
    architecture = "LLaDA2MoeModelLM"
    conventions = Conventions(
        block_causal=True, can_edit=True, defaults={"cache": "exact"}, reference=_reference
    )
    end_of_turn = "<|role_end|>"
    stores_fused_qkv = True
    renames: ClassVar = {
        "embed_tokens": "word_embeddings",
        "self_attn.qkv_proj": "attention.query_key_value",
        "self_attn.q_norm": "attention.query_layernorm",
        "self_attn.k_norm": "attention.key_layernorm",
        "self_attn.o_proj": "attention.dense",
    }
    required: ClassVar = {
        "hidden_act": ("silu",),
        "use_sliding_window": (False,),
        "score_function": ("sigmoid",),
        "norm_topk_prob": (True,),
        "moe_router_enable_expert_bias": (True,),
        "norm_head": (False,),
    }
    absent: ClassVar = {
        "use_qk_norm": True,
        "use_bias": True,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
    }

    @property
    def routing(self) -> Routing:
        layers, groups = (
            range(self.first_k_dense_replace, self.num_hidden_layers),
            (self.n_group, self.topk_group),
        )
        return Routing(
            layers,
            self.num_experts_per_tok > 1,
            *groups,
            self.routed_scaling_factor,
            self.num_shared_experts or 0,
        )

    def standard_fields(self, options: dict[str, Any]) -> dict[str, Any]:
        if marks := [name for name in ("block_size", "expert_capacity") if options.get(name) is not None]:
            raise ValueError(f"LLaDA2.2 is not supported: it routes experts by block ({', '.join(marks)}).")
        # Published configs state a window that the publisher's model never applies.
        return {"sliding_window": None}
