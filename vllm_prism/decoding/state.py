"""A partly masked answer, and what is known of its KV cache."""

import math
from array import array
from collections.abc import Iterable, Sequence

from vllm_prism.decoding.canvas import HOLE, Canvas
from vllm_prism.decoding.kv_cache import KVCache
from vllm_prism.decoding.rows import Prediction, Ranking
from vllm_prism.decoding.stopping import End, StopChecker


class DecodeState:
    """Trajectories share one for as long as they sample the same tokens, so that their work is done once.

    Attributes:
        tokens: The canvas, as far as any of its steps can have seen.
        first_mask: The position of the first mask.
        block: The start and end of the block that holds it.
        masked: That block's masked positions.
        changed: The positions committed since the KV cache was last written.
        cache: Its KV cache, which other states may share.
        num_reusable: How many leading positions of that cache a refresh need not recompute.
        num_unconfident: How many of its last steps were refreshes, and still below `refresh_below`.
        must_refresh: Whether a cached step is ruled out, even within a block.
        last_reads: The masks that its last step predicted.
        last_prediction: What it predicted for them.
        num_steps: How many steps it has taken, which keys its next samples.
        commit_steps: By position in the answer, the step that committed it.
        rankings: By the same, how that step ranked the tokens, if the request wants log-probabilities.
        end: How it ended; None while it is unfinished.
    """

    first_mask: int
    block: tuple[int, int]
    masked: array
    last_reads: array
    last_prediction: Prediction

    def __init__(self, prompt: Sequence[int], canvas: Canvas, mask_id: int) -> None:
        self.tokens = array("i", [*prompt, *(mask_id if own == HOLE else own for own in canvas.layout)])
        self.changed: list[int] = []
        self.cache: KVCache | None = None
        self.num_reusable = 0
        self.num_unconfident = 0
        self.must_refresh = False
        self.num_steps = 0
        self.end: End | None = None
        # By position in the answer, as of the step that committed it.
        certain = array("f", [1]) * len(canvas.layout)
        self.probabilities, self.top_probabilities, self.entropies = certain, certain[:], certain[:]
        self.commit_steps = array("i", [0]) * len(canvas.layout)
        self.rankings: dict[int, Ranking] = {}
        self._last_block: tuple[int, int] | None = None
        self._steps_in_last_block = 0
        self._canvas = canvas
        self._mask_id = mask_id
        self._enter_block(canvas.first_hole)

    def copy(self) -> "DecodeState":
        # Several times as quick as `copy.copy`, and it runs for each trajectory of a shared row.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin.tokens, twin.probabilities = self.tokens[:], self.probabilities[:]
        twin.top_probabilities, twin.entropies = self.top_probabilities[:], self.entropies[:]
        twin.commit_steps, twin.rankings = self.commit_steps[:], {**self.rankings}
        return twin

    @property
    def settled(self) -> array:
        """The answer up to its end, or else to its first mask."""
        start = self._canvas.answer_start
        return self.tokens[start : start + self.end.length if self.end else self.first_mask]

    @property
    def steps_in_block(self) -> int:
        return self._steps_in_last_block if self.block == self._last_block else 0

    @property
    def starts_block(self) -> bool:
        return self.block != self._last_block

    @property
    def open_positions(self) -> array:
        """Those that its next step samples at, and may write."""
        return self.masked

    def later_masks(self) -> array:
        """The masks after the current block that a step can predict."""
        return self._masks(self.block[1], self._canvas.predicted(self.block))

    def commit(self, chosen: list[int], prediction: Prediction, seed_index: int, stops: StopChecker) -> None:
        """Fill some masks with one seed's samples. `chosen` index `open_positions`, and ascend."""
        self._write(chosen, prediction, seed_index)
        # Copies of this state share the array.
        self.masked = self.masked[:]
        for index in reversed(chosen):
            del self.masked[index]
        if chosen[0] == 0:
            self._move_to_first_mask(stops)

    def _write(self, chosen: list[int], prediction: Prediction, seed_index: int) -> None:
        sampled_tokens, probabilities = prediction.samples(seed_index)
        self._last_block, self._steps_in_last_block = self.block, self.steps_in_block + 1
        self.num_steps += 1
        self.changed = list(map(self.open_positions.__getitem__, chosen))
        for index, position in zip(chosen, self.changed, strict=True):
            offset = position - self._canvas.answer_start
            self.tokens[position] = int(sampled_tokens[index])
            self.probabilities[offset] = probabilities[index]
            self.top_probabilities[offset] = prediction.top_probabilities[index]
            self.entropies[offset] = prediction.entropies[index]
            self.commit_steps[offset] = self.num_steps
            if prediction.ranks:
                self.rankings[offset] = prediction.ranking(index, seed_index)

    def remask(self, positions: list[int]) -> None:
        for position in positions:
            self.tokens[position] = self._mask_id
        self.first_mask = min([self.first_mask, *positions])
        if self.first_mask < self.block[0]:
            self._enter_block(self.first_mask)
        else:
            self.masked = self._masks(self.first_mask, self.block[1])

    def committed(self) -> Sequence[int]:
        """The positions that it has filled, counted from the answer's start."""
        answer = self.tokens[self._canvas.answer_start :]
        return self._canvas.holes([offset for offset, token in enumerate(answer) if token != self._mask_id])

    def guess(self) -> array:
        """The answer as far as its last step saw, with that step's likeliest token at each mask."""
        canvas, tokens = self._canvas, self.tokens[:]
        for position, token in zip(self.last_reads, self.last_prediction.top_tokens, strict=True):
            if tokens[position] == self._mask_id:
                tokens[position] = int(token)
        return tokens[canvas.answer_start : canvas.predicted(canvas.block_at(self.last_reads[0]))]

    def confidence(self, length: int) -> float:
        """The geometric mean probability of its guess's first `length` tokens, fixed ones aside."""
        probabilities = self.probabilities[:]
        if not self.end:
            for position, top in zip(self.last_reads, self.last_prediction.top_probabilities, strict=True):
                if self.tokens[position] == self._mask_id:
                    probabilities[position - self._canvas.answer_start] = top
        return math.exp(_log_product(probabilities[:length]) / len(self._canvas.holes(range(length))))

    def logprobs(self, start: int = 0) -> list[float]:
        """Of each settled token from `start` on, as of the step that committed it. A fixed one's is 0."""
        return [_log_product([own]) for own in self.probabilities[start : len(self.settled)]]

    def log_probability(self) -> float:
        """Of all the tokens that it has committed."""
        return _log_product(self.probabilities[offset] for offset in self.committed())

    def _move_to_first_mask(self, stops: StopChecker) -> None:
        """Call once the first mask has been filled. The answer may end in the text that this settles."""
        tokens, start = self.tokens, self._canvas.answer_start
        position = self.masked[0] if self.masked else self.block[1]
        # What follows may be filled already: by a template, or before a remask.
        while position < len(tokens) and tokens[position] != self._mask_id:
            position += 1
        self.end = stops.find(tokens[start:position], checked=self.first_mask - start)
        self.first_mask = position
        if not self.masked and not self.end:
            self._enter_block(position)

    def _enter_block(self, first_mask: int) -> None:
        self.first_mask = first_mask
        self.block = self._canvas.block_at(first_mask)
        num_new = self._canvas.predicted(self.block) - len(self.tokens)
        self.tokens += array("i", [self._mask_id]) * num_new
        for by_position in (self.probabilities, self.top_probabilities, self.entropies):
            by_position += array("f", [0]) * num_new
        self.commit_steps += array("i", [0]) * num_new
        self.masked = self._masks(first_mask, self.block[1])

    def _masks(self, start: int, end: int) -> array:
        tokens, mask_id = self.tokens, self._mask_id
        return array("i", [position for position in range(start, end) if tokens[position] == mask_id])


def _log_product(probabilities: Iterable[float]) -> float:
    # A very unlikely sample's probability can round to zero.
    return math.fsum(math.log(max(probability, 1e-30)) for probability in probabilities)
