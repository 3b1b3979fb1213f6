"""dllm-hub's small models: Qwen's networks, retrained as bidirectional (mdlm) or block-causal (bd3lm)."""

from typing import Any, ClassVar

from vllm_prism.config.conventions import Conventions
from vllm_prism.models.family import FamilyConfig

_KINDS = {
    "mdlm": Conventions(spreads_commits=True),
    "bd3lm": Conventions(
        block_causal=True, aligns_to_reply=True, spreads_commits=True, defaults={"cache": "exact"}
    ),
}


class A2DQwen3Config(FamilyConfig):
    model_type = "a2d-qwen3"
    architecture = "A2DQwen3LMHeadModel"
    end_of_turn = "<|im_end|>"
    also_ends = ("<|endoftext|>",)
    chat_defaults: ClassVar = {"enable_thinking": False}
    required: ClassVar = {"hidden_act": ("silu",), "use_sliding_window": (False,), "attention_bias": (False,)}
    absent: ClassVar = {"head_dim": 128, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}

    @property
    def conventions(self) -> Conventions:  # type: ignore[override]
        return _KINDS[self.diffusion_type]

    def standard_fields(self, options: dict[str, Any]) -> dict[str, Any]:
        return {"use_qk_norm": True, "sliding_window": None}

    def read_name(self, name: str) -> None:
        """The two kinds have the same config. The last part of a path that names either decides."""
        by_part = ([kind for kind in _KINDS if kind in part] for part in reversed(name.lower().split("/")))
        named = next(filter(None, by_part), [])
        self.diffusion_type: Any = getattr(self, "diffusion_type", named[0] if len(named) == 1 else None)
        if self.diffusion_type not in (None, *_KINDS):
            raise ValueError(f"diffusion_type must be mdlm or bd3lm, not {self.diffusion_type!r}.")
        if self.diffusion_type is None:
            raise ValueError(
                f"Nothing says whether {name} is an mdlm or a bd3lm, and as the wrong one it writes rubbish. "
                """Say which, as in --hf-overrides '{"diffusion_type": "mdlm"}'."""
            )


class A2DQwen2Config(A2DQwen3Config):
    model_type = "a2d-qwen2"
    architecture = "A2DQwen2LMHeadModel"
    chat_defaults: ClassVar = {}
    absent: ClassVar = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False}

    def standard_fields(self, options: dict[str, Any]) -> dict[str, Any]:
        return {"use_qkv_bias": True, "sliding_window": None}
