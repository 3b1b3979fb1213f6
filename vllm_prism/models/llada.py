"""LLaDA and LLaDA-1.5: Llama's network under OLMo's names, with bidirectional attention."""

from typing import Any, ClassVar

from vllm_prism.config.conventions import Conventions
from vllm_prism.models.family import FamilyConfig
from vllm_prism.models.llada_moe import LLaDAMoEConfig


class LLaDAConfig(FamilyConfig):
    model_type = "llada"
    architecture = "LLaDAModelLM"
    conventions = Conventions()
    end_of_turn = "<|eot_id|>"
    renames: ClassVar = {
        "model.embed_tokens": "model.transformer.wte",
        "model.norm": "model.transformer.ln_f",
        "lm_head": "model.transformer.ff_out",
        "model.layers": "model.transformer.blocks",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ff_norm",
        "self_attn.o_proj": "attn_out",
        "self_attn.": "",
        "mlp.gate_proj": "ff_proj",
        "mlp.gate_up_proj": "gate_up_proj",
        "mlp.up_proj": "up_proj",
        "mlp.down_proj": "ff_out",
    }
    required: ClassVar = {
        "block_type": ("llama",),
        "activation_type": ("silu",),
        "layer_norm_type": ("rms",),
        "layer_norm_with_affine": (True,),
        "block_group_size": (1,),
        "rope": (True,),
        "alibi": (False,),
        "attention_layer_norm": (False,),
        "input_emb_norm": (False,),
        "scale_logits": (False,),
        "include_bias": (False,),
        "bias_for_layer_norm": (False, None),
        "multi_query_attention": (False, None),
        "clip_qkv": (None,),
    }
    absent: ClassVar = {
        "block_type": "sequential",
        "rope": False,
        "weight_tying": True,
        "rope_theta": 10000.0,
        "rms_norm_eps": 1e-5,
        "mlp_ratio": 4,
        "max_sequence_length": 1024,
    }

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **options: Any) -> Any:  # type: ignore[override]
        """transformers knows one class for a `model_type`, and LLaDA-MoE has the same one."""
        if any(
            name.removeprefix("FSDP").startswith("LLaDAMoE")
            for name in config_dict.get("architectures") or ()
        ):
            return LLaDAMoEConfig.from_dict(
                config_dict | {"architectures": [LLaDAMoEConfig.architecture]}, **options
            )
        return super().from_dict(config_dict, **options)

    def standard_fields(self, options: dict[str, Any]) -> dict[str, Any]:
        return {
            "hidden_size": options["d_model"],
            "num_hidden_layers": options["n_layers"],
            "num_attention_heads": options["n_heads"],
            "num_key_value_heads": options.get("n_kv_heads") or options["n_heads"],
            "intermediate_size": options.get("mlp_hidden_size") or options["mlp_ratio"] * options["d_model"],
            # Resizing the embeddings updates only `vocab_size`.
            "vocab_size": max(options.get("embedding_size") or 0, options["vocab_size"]),
            "max_position_embeddings": options["max_sequence_length"],
            "tie_word_embeddings": options["weight_tying"],
            "use_qkv_bias": bool(options.get("include_qkv_bias")),
        }
