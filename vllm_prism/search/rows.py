"""What a search asks of the model, and what it gets back."""

from array import array
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar


@dataclass(slots=True)
class Row:
    """One forward pass over some positions of one sequence.

    Attributes:
        tokens: The tokens at `positions`.
        positions: The positions to recompute, ascending.
        length: How many positions are attended to; those not recomputed come from the cache.
        reads: The positions whose predictions are wanted, ascending.
        shift: Each of those is read this far to its left, at one of `positions`.
        num_drawn: Tokens are drawn at this many leading `reads`, once for each of `seeds`.
        step: With a seed and a position, this fixes a draw.
        sequence: Names the cache that the row writes; None if nothing is kept.
        parent: The earlier sequence that `sequence` starts as a fork of; None if it starts empty.
        external: The row is for the external verifier, in its vocabulary.
    """

    tokens: array
    positions: array
    length: int
    reads: array
    shift: int = 0
    num_drawn: int = 0
    seeds: Sequence[int] = ()
    step: int = 0
    sequence: int | None = None
    parent: int | None = None
    external: bool = False

    @classmethod
    def whole(cls, tokens: Sequence[int], read: int, external: bool = False) -> "Row":
        """A sequence that is computed in full, kept nowhere, and read at one position."""
        positions = array("i", range(len(tokens)))
        return cls(array("i", tokens), positions, len(tokens), array("i", [read]), external=external)


# The statistics of a read. Probabilities are those of the untempered, unfiltered softmax.
# BEST: the likeliest token that may be drawn. TOP: its probability. MARGIN: how far that is above the
# runner-up's, if `commit_by` asks for it. YES: the probability of Yes against No, in a verifier's row.
BEST, TOP, ENTROPY, MARGIN, YES = range(NUM_STATISTICS := 5)


class Prediction(NamedTuple):
    """A row's result, in two flat arrays, since the search looks at few of its numbers.

    Attributes:
        statistics: Read by read, its statistics.
        draws: Read by read and then seed by seed, a drawn token and its probability.
    """

    statistics: array
    draws: array

    def each(self, statistic: int, num_reads: int | None = None) -> array:
        """One statistic of all reads, or of the first few."""
        return self.statistics[statistic : num_reads and num_reads * NUM_STATISTICS : NUM_STATISTICS]

    def drawn(self, member: int, num_seeds: int) -> array:
        """The tokens of one seed."""
        return self.draws[2 * member :: 2 * num_seeds]

    def drawn_probability(self, member: int, num_seeds: int) -> array:
        return self.draws[2 * member + 1 :: 2 * num_seeds]


_Result = TypeVar("_Result")

# Work that needs the model: it yields rounds of rows, and is sent each round's predictions.
Rounds: TypeAlias = Generator[list[Row], list[Prediction], _Result]
