"""LLaDA2.1's rewriting of committed tokens."""

from array import array
from collections.abc import Sequence

from vllm_prism.decoding.canvas import Canvas
from vllm_prism.decoding.rows import Prediction
from vllm_prism.decoding.state import DecodeState
from vllm_prism.decoding.stopping import StopChecker


class EditingState(DecodeState):
    """Any token of the current block may change, so none of it is settled until the block is left.

    `first_mask` stays at the block's first open position for that long. A block is left once a step that
    began with no masks changes nothing, or after `max_edit_steps` of those.
    """

    def __init__(self, prompt: Sequence[int], canvas: Canvas, mask_id: int, max_edit_steps: int) -> None:
        self._max_edit_steps = max_edit_steps
        super().__init__(prompt, canvas, mask_id)

    @property
    def open_positions(self) -> array:
        return self._open

    def edits(self, prediction: Prediction, seed_index: int, threshold: float) -> list[int]:
        """Indexes into `open_positions` of the tokens that one seed's samples overrule."""
        samples = zip(self._open, *prediction.samples(seed_index), strict=True)
        return [
            index
            for index, (position, token, probability) in enumerate(samples)
            if probability > threshold and self.tokens[position] not in (token, self._mask_id)
        ]

    def commit(self, chosen: list[int], prediction: Prediction, seed_index: int, stops: StopChecker) -> None:
        self._num_edit_steps += not self.masked
        self._write(chosen, prediction, seed_index)
        self.masked = self._masks(*self.block)
        if not self.masked and (not chosen or self._num_edit_steps >= self._max_edit_steps):
            self._move_to_first_mask(stops)

    def remask(self, positions: list[int]) -> None:
        super().remask(positions)
        self._num_edit_steps = 0

    def _enter_block(self, first_mask: int) -> None:
        super()._enter_block(first_mask)
        start = self._canvas.answer_start
        offsets = self._canvas.holes(range(max(0, self.block[0] - start), self.block[1] - start))
        self._open = array("i", [start + offset for offset in offsets])
        self.first_mask, self._num_edit_steps = self._open[0], 0
