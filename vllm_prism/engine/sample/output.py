"""A step's results are one flat float32 vector, so that they leave the device in one copy.

First come five statistics for each read, and then each sample's token and probability.
"""

from typing import Any, NamedTuple

NUM_STATISTICS = 5


class SamplerOutput(NamedTuple):
    """That vector's columns, which are those of `Prediction`: views of a tensor, or copies of an array."""

    top_tokens: Any
    top_probabilities: Any
    entropies: Any
    margins: Any
    yes_probabilities: Any
    sampled_tokens: Any
    sampled_probabilities: Any

    @classmethod
    def of(cls, results: Any, num_reads: int) -> "SamplerOutput":
        split = NUM_STATISTICS * num_reads
        statistics = [results[column:split:NUM_STATISTICS] for column in range(NUM_STATISTICS)]
        return cls._make([*statistics, results[split::2], results[split + 1 :: 2]])
