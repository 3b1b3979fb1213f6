"""Where a search's blocks lie, and which positions each cache mode recomputes."""

from array import array
from collections.abc import Sequence

from vllm_prism.config.conventions import Conventions
from vllm_prism.config.settings import Settings

# In a layout, a position that is to be filled.
HOLE = -1


class Canvas:
    """The geometry that all trajectories of one search share. Positions count from the prompt's start.

    A *block* is what is being filled. Under block-causal attention it lies inside one *attention block*.
    If logits are shifted too, an attention block's first position is a block of its own, since it is
    predicted from the finished attention block before it.

    Args:
        layout: For a template or a suffix, all that follows the prompt: fixed tokens, and `HOLE`s.
    """

    def __init__(
        self, prompt_length: int, settings: Settings, family: Conventions, layout: Sequence[int] = ()
    ) -> None:
        self.layout = layout
        self.first_hole = prompt_length + (layout.index(HOLE) if layout else 0)
        self.answer_start = prompt_length
        self.answer_end = prompt_length + settings.max_tokens
        self.block_length = settings.block_length
        self.shift = family.shift
        self.block_causal = family.block_causal
        self.attention_block = family.attention_block(settings.block_length)
        self._mode = settings.cache
        self.spreads_commits = family.spreads_commits
        self.aligns_to_reply = family.aligns_to_reply
        # A boundary between attention blocks.
        self.attention_origin = prompt_length if family.aligns_to_reply else 0
        self.length = max(self.answer_end, prompt_length + len(layout))
        if not family.aligns_to_reply:
            self.length = self.attention_end(self.length)
        self._horizon = self.length if settings.horizon == -1 else settings.horizon
        self._positions = array("i", range(self.length))

        self.keeps_pages = self.block_causal or self._mode != "exact"
        # Block-causal attention makes reuse exact as long as the whole attention block is recomputed.
        self.is_exact = self._mode == "exact" or (self.block_causal and self._mode == "adaptive")
        # A refresh need not recompute these leading positions, unless it moves the horizon.
        self.num_frozen = 0
        if self.block_causal or self._mode == "shared":
            self.num_frozen = self.attention_start(prompt_length - self.shift)
        # Keys carry their positions, so pages can hold the answer first and the prompt last. Answer blocks
        # then line up with pages, and a prompt of any length needs no padding to be shared.
        self.first_slot_position = 0 if self.block_causal else prompt_length - self.shift

    def holes(self, offsets: Sequence[int]) -> Sequence[int]:
        """Those of these positions in the answer that are not fixed."""
        if not (layout := self.layout):
            return offsets
        return [offset for offset in offsets if offset >= len(layout) or layout[offset] == HOLE]

    def after_holes(self, count: int) -> int:
        """The position that follows the first `count` holes, or all if there are fewer."""
        if not self.layout:
            return self.answer_start + count
        return self.answer_start + self.holes(range(len(self.layout)))[:count][-1] + 1

    def attention_start(self, position: int) -> int:
        """The start of the attention block that holds `position`; `position` itself if there are none."""
        if not self.block_causal:
            return position
        return max(0, position - (position - self.attention_origin) % self.attention_block)

    def attention_end(self, position: int) -> int:
        """The next boundary between attention blocks, from `position` on; itself if there are none."""
        if not self.block_causal:
            return position
        return position + (self.attention_origin - position) % self.attention_block

    def block_at(self, position: int) -> tuple[int, int]:
        """The start and end of the block that holds `position`."""
        if not self.block_causal:
            start = position - (position - self.answer_start) % self.block_length
            return start, min(start + self.block_length, self.answer_end)
        origin = self.attention_start(position)
        if position < origin + self.shift:
            return origin, origin + self.shift
        start = position - (position - origin) % self.block_length
        return max(start, origin + self.shift), min(
            start + self.block_length, origin + self.attention_block, self.length
        )

    def attended(self, block: tuple[int, int]) -> int:
        """How many positions a step in `block` attends to."""
        if self.block_causal:
            return min(self.attention_end(block[1] - self.shift), self.length)
        return min(block[1] + self._horizon, self.length)

    @property
    def first_length(self) -> int:
        """How many positions the first step attends to."""
        return self.attended(self.block_at(self.first_hole))

    def predicted(self, block: tuple[int, int]) -> int:
        """The end of the positions that a refresh in `block` predicts."""
        return max(block[1], self.attended(block))

    def refreshed(self, block: tuple[int, int], num_reusable: int) -> array:
        """What a refresh recomputes, when it may keep the first `num_reusable` positions."""
        needed = self.attention_start(block[0] - self.shift) if self.block_causal else self.num_frozen
        return self._positions[min(num_reusable, needed) : self.attended(block)]

    def unfrozen(self, length: int) -> array:
        return self._positions[self.num_frozen : length]

    def stepped(self, block: tuple[int, int], masked: array, changed: list[int]) -> array:
        """What an ordinary, cached step recomputes."""
        if self._mode != "shared":
            return self._positions[block[0] - self.shift : block[1]]
        wanted = {*masked, *changed, *(position - self.shift for position in masked)}
        # The first position of an attention block is predicted without being attended to.
        wanted.discard(self.attended(block))
        return array("i", sorted(wanted))
