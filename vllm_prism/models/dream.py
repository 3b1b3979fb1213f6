"""Dream: Qwen2's network with bidirectional attention, still predicting one position ahead."""

from typing import Any, ClassVar

from transformers import Qwen2Tokenizer

from vllm_prism.config.conventions import Conventions
from vllm_prism.config.settings import MAX_BLOCK_LENGTH
from vllm_prism.models.family import FamilyConfig


def _reference(max_tokens: int, task: str) -> dict[str, Any]:
    return {
        "block_length": min(max_tokens, MAX_BLOCK_LENGTH),
        "prune_interval": 20,
        "decay": 1.2,
        "commit_threshold": 0.9,
        "remask_count": 6,
        "remask_pool": 12,
    }


class DreamTokenizer(Qwen2Tokenizer):
    """The checkpoint names a tokenizer that is remote code, and slow. It gives the same ids as Qwen2's."""


class DreamConfig(FamilyConfig):
    model_type = "Dream"
    architecture = "DreamModel"
    conventions = Conventions(shift=1, reference=_reference)
    end_of_turn = "<|im_end|>"
    local_tokenizer = DreamTokenizer
    required: ClassVar = {
        "hidden_act": ("silu",),
        "use_sliding_window": (False,),
        "use_mrope": (False,),
        "block_size": (None,),
    }
    absent: ClassVar = {"rope_theta": 10000.0, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}

    def standard_fields(self, options: dict[str, Any]) -> dict[str, Any]:
        return {"use_qkv_bias": True, "sliding_window": None}
