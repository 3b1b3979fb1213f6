"""Where a search's blocks lie, and which positions each cache mode recomputes."""

from array import array

from vllm_prism.search.family import Conventions
from vllm_prism.search.settings import Settings


class Canvas:
    """The geometry that all trajectories of one search share. Positions count from the prompt's start."""

    def __init__(self, prompt_length: int, settings: Settings, family: Conventions) -> None:
        self.answer_start = prompt_length
        self.answer_end = prompt_length + settings.max_tokens
        self.block_length = settings.block_length
        self.shift = family.shift
        self.block_causal = family.block_causal
        self._mode = settings.cache
        self._first_block = prompt_length - (prompt_length % self.block_length if self.block_causal else 0)
        self.length = self.answer_end
        if self.block_causal:
            self.length += -self.answer_end % self.block_length
        self._positions = array("i", range(self.length))

        self.keeps_pages = self.block_causal or self._mode != "exact"
        # Block-causal attention makes reuse exact as long as the whole current block is recomputed.
        self.is_exact = self._mode == "exact" or (self.block_causal and self._mode == "adaptive")
        # After a search's first row, no row recomputes a position before this one.
        self.frozen = self._first_block - self.shift if self.block_causal or self._mode == "shared" else 0
        # Attention ignores key order, so pages hold the answer first and the prompt last. Answer blocks
        # then line up with pages, and a prompt of any length needs no padding to be shared.
        self.first_paged = 0 if self.block_causal else prompt_length - self.shift

    def block_at(self, position: int) -> tuple[int, int]:
        """The start and end of the block that holds `position`."""
        start = position - (position - self._first_block) % self.block_length
        return start, min(start + self.block_length, self.length)

    def attended(self, block: tuple[int, int]) -> int:
        """How many positions a step in `block` attends to."""
        return block[1] if self.block_causal else self.length

    def refreshed(self, block: tuple[int, int], num_valid: int) -> array:
        """What a refresh recomputes, when it may keep the first `num_valid` positions."""
        start = min(num_valid, block[0] if self.block_causal else self.frozen)
        return self._positions[start : self.attended(block)]

    def stepped(self, block: tuple[int, int], masked: array, changed: list[int]) -> array:
        """What an ordinary, cached step recomputes."""
        if self._mode != "shared":
            return self._positions[block[0] - self.shift : block[1]]
        return array("i", sorted({*masked, *changed, *(position - self.shift for position in masked)}))
