"""A request's changes to its logits: `logit_bias`, `allowed_token_ids` and `min_tokens`."""

from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np


class Bias(NamedTuple):
    """`common` is added to all logits, and `values` to those of `tokens` in its place."""

    tokens: np.ndarray
    values: np.ndarray
    common: float


class LogitEdit(NamedTuple):
    """For a row's reads from `start` to `stop`: a bias, or a bit for each token that is allowed."""

    start: int
    stop: int
    change: Bias | np.ndarray


def bitmask(vocab_size: int, tokens: Collection[int], are_allowed: bool) -> np.ndarray:
    """In the grammar libraries' layout: 32 tokens an integer, from the lowest bit."""
    is_allowed = np.full(vocab_size + -vocab_size % 32, not are_allowed)
    is_allowed[list(tokens)] = are_allowed
    return np.packbits(is_allowed, bitorder="little").view(np.int32)


class LogitRules:
    """`are_any` is whether there is anything to edit."""

    def __init__(
        self,
        vocab_size: int,
        logit_bias: Mapping[int, float] | None,
        allowed_token_ids: Collection[int] | None,
        end_ids: Collection[int],
        min_tokens: int,
    ) -> None:
        self._everywhere: list[Bias | np.ndarray] = []
        if logit_bias:
            # The most favoured keep their logits, which a large bias would round coarsely in 16 bits.
            most, values = max(0, *logit_bias.values()), np.array(list(logit_bias.values()), np.float32)
            self._everywhere.append(Bias(np.array(list(logit_bias)), values - most, -most))
        if allowed_token_ids:
            self._everywhere.append(bitmask(vocab_size, allowed_token_ids, are_allowed=True))
        self._min_tokens = min_tokens
        self._no_end = bitmask(vocab_size, end_ids, are_allowed=False) if min_tokens else None
        self.are_any = bool(self._everywhere or min_tokens)

    def edits(self, reads: Sequence[int], answer_start: int) -> list[LogitEdit]:
        edits = [LogitEdit(0, len(reads), change) for change in self._everywhere]
        if self._no_end is not None and (num_early := bisect_left(reads, answer_start + self._min_tokens)):
            edits.append(LogitEdit(0, num_early, self._no_end))
        return edits
