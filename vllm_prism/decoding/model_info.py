"""All that a search knows of the model that runs it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm_prism.config.conventions import Conventions
from vllm_prism.decoding.vocabulary import Vocabulary

if TYPE_CHECKING:
    from vllm_prism.verifiers.judges.base import Judge
    from vllm_prism.verifiers.reward import RewardModelInfo


@dataclass(frozen=True)
class ModelInfo:
    """`max_length` is that of the longest row. `external` is the operator's verifier, if any."""

    vocabulary: Vocabulary
    conventions: Conventions
    max_length: int
    external: "ModelInfo | RewardModelInfo | Judge | None" = None
    num_logits: int = 0
