"""The keys and values that a row leaves behind, and how to compute them again if they are dropped."""

from array import array
from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class KVCache:
    """A name for them, under which the engine holds their pages for as long as it has room.

    Computing `tokens` at `positions` gives them again: on top of `basis`, if there is one; or else on top of
    any cache with the same `origin`, if there is one; or else from nothing.

    Attributes:
        length: How many positions it holds.
        origin: The cache in which its frozen positions were computed, if that is another.
    """

    tokens: array
    positions: array
    length: int
    basis: "KVCache | None" = None
    origin: "KVCache | None" = None

    @classmethod
    def of_prefix(cls, tokens: array) -> "KVCache":
        return cls(tokens, array("i", range(len(tokens))), len(tokens))
