from collections.abc import Sequence

from vllm_prism.decoding.commit.base import CommitRule
from vllm_prism.decoding.rows import Prediction


class WidestMargin(CommitRule):
    """By the gap between the top two probabilities, as in Dream's `topk_margin`."""

    uses_samples = False

    def priorities(self, prediction: Prediction, seed_index: int) -> Sequence[float]:
        return prediction.margins
