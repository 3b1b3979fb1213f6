"""Fast-dLLM v2: Qwen2's network with block-causal attention, still predicting one position ahead."""

from typing import Any, ClassVar

from vllm_prism.config.conventions import Conventions
from vllm_prism.models.family import FamilyConfig


class FastDLLMConfig(FamilyConfig):
    model_type = "Fast_dLLM_Qwen"
    architecture = "Fast_dLLM_QwenForCausalLM"
    end_of_turn = "<|im_end|>"
    mask_spelling = "|<MASK>|"
    required: ClassVar = {"hidden_act": ("silu",), "use_sliding_window": (False,)}
    absent: ClassVar = {
        "bd_size": 32,
        "rope_theta": 10000.0,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }

    @property
    def conventions(self) -> Conventions:  # type: ignore[override]
        # `block_length` is the publisher's sub-block.
        defaults = {"cache": "exact", "block_length": 8}
        return Conventions(shift=1, block_causal=True, trained_block=self.bd_size, defaults=defaults)

    def standard_fields(self, options: dict[str, Any]) -> dict[str, Any]:
        if not (isinstance(size := options["bd_size"], int) and size >= 1):
            raise ValueError(f"bd_size must be a whole number, at least 1, got {size!r}.")
        return {"use_qkv_bias": True, "sliding_window": None}
