"""Holding trajectories to a grammar.

A grammar reads left to right, so under one a trajectory's committed tokens are always a prefix of its answer.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np


class Matcher(Protocol):
    """A grammar, some way into one answer."""

    def allowed(self) -> np.ndarray:
        """Which tokens may come next, as a `LogitEdit` takes them."""

    def num_accepted(self, tokens: list[int]) -> int:
        """How many of these could follow in turn. It does not move."""

    def advance(self, tokens: list[int]) -> None: ...

    def reset(self) -> None: ...


# Slow the first time, so it is called off the engine's thread.
type MatcherFactory = Callable[[], Matcher]


class Constraint:
    """Matchers can't be copied, so each is kept under the answer that it has read, for whichever needs it.

    Args:
        matchers: One for each trajectory that can be unfinished at once.
    """

    def __init__(self, matchers: Sequence[Matcher]) -> None:
        self._unused = list(matchers)
        # The one used longest ago is first.
        self._by_answer: dict[bytes, Matcher] = {}

    def at(self, answer: array, num_new: int) -> Matcher:
        """The matcher after `answer`, whose last `num_new` tokens came in one step."""
        num_read = len(answer)
        if answer.tobytes() not in self._by_answer:
            num_read = max(0, num_read - num_new)
        matcher = self._by_answer.pop(answer[:num_read].tobytes(), None)
        if matcher is None:
            matcher, num_read = self._spare(), 0
        matcher.advance(answer[num_read:].tolist())
        self._by_answer[answer.tobytes()] = matcher
        return matcher

    def _spare(self) -> Matcher:
        if self._unused:
            return self._unused.pop()
        matcher = self._by_answer.pop(next(iter(self._by_answer)))
        matcher.reset()
        return matcher
