from collections.abc import Sequence

from vllm_prism.decoding.commit.base import CommitRule
from vllm_prism.decoding.rows import Prediction


class SampledProbability(CommitRule):
    """By the sampled token's probability, as in LLaDA's `low_confidence`."""

    uses_margins = False

    def priorities(self, prediction: Prediction, seed_index: int) -> Sequence[float]:
        return prediction.samples(seed_index)[1]

    confidences = priorities
