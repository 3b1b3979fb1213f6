"""What a search asks of the engine, and what it gets back."""

from array import array
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm_prism.decoding.kv_cache import KVCache
from vllm_prism.decoding.logit_edits import LogitEdit


@dataclass(slots=True)
class Row:
    """One sequence's part of a forward pass.

    Attributes:
        tokens: The tokens at `positions`.
        positions: The positions to compute, ascending.
        length: How many positions are attended to. Those that are not computed come from the KV cache.
        reads: The positions whose predictions are wanted, ascending.
        shift: Each of those is read this far to its left, at one of `positions`.
        num_sampled: Tokens are sampled at this many leading `reads`, once for each of `seeds`.
        step: With a seed and a position, this fixes a sample.
        cache: The KV cache that the row leaves; None if nothing is kept.
        parent: The earlier one that `cache` starts as a fork of; None if it starts empty.
        external: The row is for the external verifier, in its vocabulary.
        edits: What to change in the logits of its reads.
        reply_start: The position after its prompt, from which some models count their attention blocks.
    """

    tokens: array
    positions: array
    length: int
    reads: array
    shift: int = 0
    num_sampled: int = 0
    seeds: Sequence[int] = ()
    step: int = 0
    cache: KVCache | None = None
    parent: KVCache | None = None
    external: bool = False
    edits: Sequence[LogitEdit] = ()
    reply_start: int = 0

    @classmethod
    def whole(cls, tokens: Sequence[int], read: int, external: bool = False, reply_start: int = 0) -> "Row":
        """A sequence that is computed in full, kept nowhere, and read at one position."""
        positions = array("i", range(len(tokens)))
        return cls(
            array("i", tokens),
            positions,
            len(tokens),
            array("i", [read]),
            external=external,
            reply_start=reply_start,
        )


class Ranking(NamedTuple):
    """The likeliest tokens at a position, and the rank of the one that was sampled there, from 1."""

    tokens: Sequence[float]
    logprobs: Sequence[float]
    rank: float


class Prediction(NamedTuple):
    """A row's result, with an entry for each read. Probabilities are before temperature and filters.

    Attributes:
        margins: The top probability less the runner-up's, if the commit rule needs them.
        yes_probabilities: Of Yes against No, in a verifier's row.
        sampled_tokens: These have an entry for each seed of each sampled read.
        ranks: Of those tokens, if the request wants log-probabilities.
        likeliest: With `ranks`, each sampled read's likeliest tokens, and their log-probabilities.
    """

    top_tokens: Sequence[float] = ()
    top_probabilities: Sequence[float] = ()
    entropies: Sequence[float] = ()
    margins: Sequence[float] = ()
    yes_probabilities: Sequence[float] = ()
    sampled_tokens: Sequence[float] = ()
    sampled_probabilities: Sequence[float] = ()
    num_seeds: int = 1
    ranks: Sequence[float] = ()
    likeliest: Sequence[tuple[Sequence[float], Sequence[float]]] = ()

    @property
    def num_sampled(self) -> int:
        return len(self.sampled_tokens) // self.num_seeds

    def samples(self, seed_index: int) -> tuple[Sequence[float], Sequence[float]]:
        """One seed's token at each sampled read, and that token's probability."""
        own = slice(seed_index, None, self.num_seeds)
        return self.sampled_tokens[own], self.sampled_probabilities[own]

    def ranking(self, read: int, seed_index: int) -> Ranking:
        return Ranking(*self.likeliest[read], self.ranks[read * self.num_seeds + seed_index])

    def greedy_for(self, seed_index: int) -> "Prediction":
        """With the likeliest tokens in place of one seed's samples."""
        own, num_sampled = slice(seed_index, None, self.num_seeds), self.num_sampled
        tokens, probabilities = list(self.sampled_tokens), list(self.sampled_probabilities)
        tokens[own], probabilities[own] = self.top_tokens[:num_sampled], self.top_probabilities[:num_sampled]
        if ranks := list(self.ranks):
            ranks[own] = [1] * num_sampled
        return self._replace(sampled_tokens=tokens, sampled_probabilities=probabilities, ranks=ranks)


# Work that would hold up the engine's step. It is called on another thread.
type Deferred = Callable[[], Any]


# A computation in rounds. Each yields rows and is sent their predictions, or yields work that ends later
# and is sent its result.
type Rounds[Result] = Generator[list[Row] | Deferred | Future[Any], Any, Result]
