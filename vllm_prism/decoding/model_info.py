"""All that a search knows of the model that runs it."""

from dataclasses import dataclass

from vllm_prism.config.conventions import Conventions
from vllm_prism.decoding.vocabulary import Vocabulary


@dataclass(frozen=True)
class ModelInfo:
    """`max_length` is that of the longest row. `external` is the operator's verifier model, if any."""

    vocabulary: Vocabulary
    conventions: Conventions
    max_length: int
    external: "ModelInfo | None" = None
