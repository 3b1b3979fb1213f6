"""SDAR and TraDo: Qwen3's network, dense or with experts, with block-causal attention."""

from typing import Any, ClassVar

from vllm_prism.config.conventions import Conventions
from vllm_prism.models.family import FamilyConfig
from vllm_prism.models.routing import Routing


class SDARConfig(FamilyConfig):
    model_type = "sdar"
    architecture = "SDARForCausalLM"
    end_of_turn = "<|im_end|>"
    mask_spelling = "<|MASK|>"
    needs_no_trust = True
    required: ClassVar = {"hidden_act": ("silu",), "use_sliding_window": (False,), "attention_bias": (False,)}
    absent: ClassVar = {"block_size": 4, "head_dim": 128, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}

    @property
    def conventions(self) -> Conventions:  # type: ignore[override]
        defaults = {"cache": "exact", "block_length": self.block_size, "commit_threshold": 0.9}
        return Conventions(block_causal=True, defaults=defaults)

    def standard_fields(self, options: dict[str, Any]) -> dict[str, Any]:
        return {"use_qk_norm": True, "sliding_window": None}


class SDARMoeConfig(SDARConfig):
    model_type = "sdar_moe"
    architecture = "SDARMoeForCausalLM"
    absent: ClassVar = SDARConfig.absent | {
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "norm_topk_prob": False,
    }

    @property
    def routing(self) -> Routing:
        sparse = range(self.decoder_sparse_step - 1, self.num_hidden_layers, self.decoder_sparse_step)
        return Routing(set(sparse).difference(self.mlp_only_layers or ()), self.norm_topk_prob)
