"""Which of a block's masks a step fills."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Sequence

from vllm_prism.decoding.rows import Prediction


class CommitRule(ABC):
    # A rule that does not read the samples may clear this, and is then asked once for all of a row's seeds.
    uses_samples = True
    # A rule that does not read the margins may clear this, to spare the sampler from computing them.
    uses_margins = True

    @abstractmethod
    def priorities(self, prediction: Prediction, seed_index: int) -> Sequence[float]:
        """One for each mask. The highest commit first."""

    def confidences(self, prediction: Prediction, seed_index: int) -> Sequence[float]:
        """One for each mask, to compare with `commit_threshold`."""
        return prediction.top_probabilities

    def choose(
        self, prediction: Prediction, seed_index: int, quota: int, threshold: float, masks: Sequence[int]
    ) -> list[int]:
        """Of these reads, the `quota` of highest priority, ties going left, and any above `threshold`."""
        chosen = heapq.nlargest(quota, masks, key=self.priorities(prediction, seed_index).__getitem__)
        if threshold < 1:
            confidences = self.confidences(prediction, seed_index)
            chosen += [index for index in masks if confidences[index] > threshold]
        return sorted(set(chosen))

    def run_length(self, prediction: Prediction, seed_index: int, quota: int, threshold: float) -> int:
        """How many masks commit if they must from the left: the `quota`, and those next that are sure."""
        length, confidences = min(quota, prediction.num_sampled), self.confidences(prediction, seed_index)
        while threshold < 1 and length < prediction.num_sampled and confidences[length] > threshold:
            length += 1
        return length
