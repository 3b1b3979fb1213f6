"""A partly masked answer, and what is known of its cache."""

import math
from array import array
from collections.abc import Iterable
from typing import NamedTuple

from vllm_prism.search.canvas import Canvas
from vllm_prism.search.ending import End, Ending
from vllm_prism.search.rows import BEST, ENTROPY, NUM_STATISTICS, TOP, Prediction

# What is recorded of a token as it is committed: its probability, the top one, and minus the entropy.
_MEASURES = ("sampled", "top", "entropy")


class Forecast(NamedTuple):
    """What a step predicted for a draft's masks, at `positions`, before it committed some."""

    positions: array
    prediction: Prediction
    num_in_block: int

    @property
    def entropy(self) -> float:
        """The mean over the current block's masks."""
        return sum(self.prediction.each(ENTROPY, self.num_in_block)) / self.num_in_block


class Draft:
    """Trajectories share one for as long as they draw alike, so that each step's work is done once.

    Attributes:
        tokens: The whole canvas.
        num_settled: The position of the first mask.
        block: The start and end of the block that holds it.
        masked: That block's masked positions.
        changed: The positions committed since the cache was last written.
        sequence: Names its cache, which other drafts may share.
        num_valid: How many leading positions of that cache a refresh need not recompute.
        in_doubt: Whether its last step was unsure although fresh.
        forecast: Of its last step, if that looked ahead or was traced.
        end: How it ended; None while it is unfinished.
    """

    num_settled: int
    block: tuple[int, int]
    masked: array
    forecast: Forecast

    def __init__(self, tokens: array, canvas: Canvas, mask_id: int) -> None:
        self.tokens = tokens
        self.changed: list[int] = []
        self.sequence: int | None = None
        self.num_valid = 0
        self.in_doubt = False
        self.end: End | None = None
        self._sureness = array("f", [0]) * (3 * (canvas.length - canvas.answer_start))
        self._last_block: tuple[int, int] | None = None
        self._steps_in_last_block = 0
        self._canvas = canvas
        self._mask_id = mask_id
        self._enter_block(canvas.answer_start)

    def copy(self) -> "Draft":
        twin = object.__new__(Draft)
        vars(twin).update(vars(self), tokens=self.tokens[:], _sureness=self._sureness[:])
        return twin

    @property
    def settled(self) -> array:
        """The answer up to its first mask, or its end."""
        start = self._canvas.answer_start
        return self.tokens[start : start + self.end.length if self.end else self.num_settled]

    @property
    def steps_in_block(self) -> int:
        return self._steps_in_last_block if self.block == self._last_block else 0

    @property
    def needs_refresh(self) -> bool:
        # After a fresh step that was still in doubt, a cached one would only be wasted.
        return self.in_doubt or self.block != self._last_block

    def later_masks(self) -> array:
        """The masks after the current block that a step can predict."""
        return self._masks(self.block[1], self._canvas.predicted(self.block))

    def commit(
        self, chosen: list[int], prediction: Prediction, member: int, width: int, ending: Ending
    ) -> None:
        """Fill the `chosen` entries of `masked`, ascending, with the draws of one `member` of a row."""
        statistics, draws = prediction
        tokens, sureness, start = self.tokens, self._sureness, self._canvas.answer_start
        self.masked = masked = self.masked[:]
        self._last_block, self._steps_in_last_block = self.block, self.steps_in_block + 1
        changed: list[int] = []
        self.changed = changed
        for index in chosen:
            position, draw = masked.pop(index - len(changed)), 2 * (index * width + member)
            changed.append(position)
            tokens[position], record = int(draws[draw]), 3 * (position - start)
            sureness[record] = draws[draw + 1]
            sureness[record + 1] = statistics[index * NUM_STATISTICS + TOP]
            sureness[record + 2] = -statistics[index * NUM_STATISTICS + ENTROPY]

        if chosen[0] == 0:
            first_mask = masked[0] if masked else self.block[1]
            while first_mask < len(tokens) and tokens[first_mask] != self._mask_id:
                first_mask += 1
            self.end = ending.find(tokens[start:first_mask], checked=self.num_settled - start)
            self.num_settled = first_mask
            if not masked and not self.end:
                self._enter_block(first_mask)

    def remask(self, positions: list[int]) -> None:
        for position in positions:
            self.tokens[position] = self._mask_id
        self.num_settled = min([self.num_settled, *positions])
        if self.num_settled < self.block[0]:
            self._enter_block(self.num_settled)
        else:
            self.masked = self._masks(self.num_settled, self.block[1])

    def sureness(self, measure: str) -> dict[int, float]:
        """By committed position, ascending."""
        records = enumerate(self._sureness[_MEASURES.index(measure) :: 3], self._canvas.answer_start)
        return {position: value for position, value in records if self.tokens[position] != self._mask_id}

    def guess(self) -> array:
        """The answer as far as its last step saw, with that step's likeliest token at each mask."""
        canvas, tokens, (positions, prediction, _) = self._canvas, self.tokens[:], self.forecast
        for position, token in zip(positions, prediction.each(BEST), strict=True):
            if tokens[position] == self._mask_id:
                tokens[position] = int(token)
        return tokens[canvas.answer_start : canvas.predicted(canvas.block_at(positions[0]))]

    def confidence(self, length: int) -> float:
        """The geometric mean probability of the first `length` tokens of its guess."""
        start, known = self._canvas.answer_start, self.sureness("sampled")
        if not self.end:
            positions, prediction, _ = self.forecast
            known = dict(zip(positions, prediction.each(TOP), strict=True)) | known
        return math.exp(_log_product(known[position] for position in range(start, start + length)) / length)

    def log_probability(self) -> float:
        """Of all the tokens that it has committed."""
        return _log_product(self.sureness("sampled").values())

    def _enter_block(self, first_mask: int) -> None:
        self.num_settled = first_mask
        self.block = self._canvas.block_at(first_mask)
        self.masked = self._masks(first_mask, self.block[1])

    def _masks(self, start: int, end: int) -> array:
        tokens, mask_id = self.tokens, self._mask_id
        return array("i", [position for position in range(start, end) if tokens[position] == mask_id])


def _log_product(probabilities: Iterable[float]) -> float:
    # A very unlikely draw's probability can round to zero.
    return math.fsum(math.log(max(probability, 1e-30)) for probability in probabilities)
