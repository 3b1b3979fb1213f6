from collections.abc import Sequence

from vllm_prism.decoding.commit.base import CommitRule
from vllm_prism.decoding.rows import Prediction


class LeastEntropy(CommitRule):
    """By least entropy, as in Dream's `entropy`."""

    uses_samples = uses_margins = False

    def priorities(self, prediction: Prediction, seed_index: int) -> Sequence[float]:
        return [-entropy for entropy in prediction.entropies]
