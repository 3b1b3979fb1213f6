from collections.abc import Sequence

from vllm_prism.decoding.commit.base import CommitRule
from vllm_prism.decoding.rows import Prediction


class TopProbability(CommitRule):
    """By the likeliest token's probability, as in PRISM."""

    uses_samples = uses_margins = False

    def priorities(self, prediction: Prediction, seed_index: int) -> Sequence[float]:
        return prediction.top_probabilities
