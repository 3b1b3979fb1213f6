"""The rows of one step: packed into arrays for the runner, and its results unpacked for each."""

import math
import struct
from array import array
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from vllm_prism.compute.pages import PAGE_SIZE, Layout, pages_for
from vllm_prism.compute.sampler import Draws
from vllm_prism.engine.messages import Forward, PrismRunnerOutput
from vllm_prism.search.canvas import Canvas
from vllm_prism.search.rows import ENTROPY, NUM_STATISTICS, Prediction, Row
from vllm_prism.search.seeds import token_uniforms
from vllm_prism.search.settings import Settings

# Bounds the page tables and page copies of a forward whose rows are very short.
MAX_ROWS = 512

_Owner = TypeVar("_Owner")


class RowStyle(NamedTuple):
    """What all rows of one search have in common. `causal_block` is 0 for bidirectional attention."""

    temperature: float = 1.0
    top_k: float = 0
    top_p: float = 1.0
    min_p: float = 0.0
    wants_margin: bool = False
    first_paged: int = 0
    causal_block: int = 0

    @classmethod
    def of(cls, settings: Settings, canvas: Canvas) -> "RowStyle":
        sampling = settings.temperature, settings.top_k, settings.top_p, settings.min_p
        return cls(*sampling, settings.commit_by == "margin", canvas.first_paged, canvas.attention_block)


class _Columns(NamedTuple):
    """By row: whether it keeps pages, how many of each thing it has, and its step, shift and style."""

    is_paged: np.ndarray
    pages: np.ndarray
    queries: np.ndarray
    keys: np.ndarray
    reads: np.ndarray
    seeds: np.ndarray
    drawn: np.ndarray
    step: np.ndarray
    shift: np.ndarray
    style: np.ndarray


_COLUMNS = struct.Struct(f"{len(_Columns._fields)}q")


class Batch(Generic[_Owner]):
    """Each row has an owner, which comes back with its prediction. Rows are laid end to end as they come.

    Attributes:
        copies: Pages to copy before the forward, as (source, destination).
    """

    def __init__(self, token_budget: int) -> None:
        self._room = token_budget
        self._owners: list[_Owner] = []
        self._external: list[tuple[Row, _Owner]] = []
        self._styles: list[RowStyle] = []
        self._packed_columns = bytearray()
        self._tokens, self._positions, self._reads, self._pages = (array("i") for _ in range(4))
        self._seeds = array("Q")
        self._num_scratch_pages = 0
        self.copies: list[tuple[int, int]] = []

    def reserve(self, row: Row) -> bool:
        """Take the row's share of the token budget, if there is that much left."""
        cost = len(row.tokens) if row.sequence is not None else pages_for(row.length) * PAGE_SIZE
        if cost > self._room or len(self._owners) >= MAX_ROWS:
            return False
        self._room -= cost
        return True

    def add(self, row: Row, pages: array | None, style: RowStyle, owner: _Owner) -> None:
        """Add a reserved row. One with no `pages` of its own gets scratch pages."""
        if row.external:
            self._external.append((row, owner))
            return
        is_paged = pages is not None
        if pages is None:
            start = self._num_scratch_pages
            self._num_scratch_pages += pages_for(row.length)
            pages = array("i", range(start, self._num_scratch_pages))
        if not self._styles or style is not self._styles[-1]:
            self._styles.append(style)
        counts = len(pages), len(row.tokens), row.length, len(row.reads), len(row.seeds), row.num_drawn
        self._packed_columns += _COLUMNS.pack(is_paged, *counts, row.step, row.shift, len(self._styles) - 1)
        self._tokens += row.tokens
        self._positions += row.positions
        self._reads += row.reads
        self._pages += pages
        self._seeds.extend(row.seeds)
        self._owners.append(owner)

    def external_prompts(self) -> list[list[int]]:
        return [row.tokens.tolist() for row, _ in self._external]

    def pack(self) -> Forward | None:
        if not self._owners:
            return None
        by_row = np.frombuffer(self._packed_columns, np.int64).reshape(len(self._owners), -1)
        self._columns = columns = _Columns(*by_row.T.copy())
        style = np.array(self._styles, np.float32).T.take(columns.style, axis=1)
        tokens, positions = np.array(self._tokens, np.int64), np.array(self._positions, np.int64)
        layout = self._layout(positions, *style[5:].astype(np.int64))
        return Forward(tokens, positions, layout, self._draws(style, positions[layout.reads]))

    def _layout(self, positions: np.ndarray, first_paged: np.ndarray, causal_block: np.ndarray) -> Layout:
        columns = self._columns
        queries, width = columns.queries, max(columns.pages.tolist())
        page_table = np.zeros((len(queries), width), np.int64)
        page_table[np.arange(width) < columns.pages[:, None]] = self._pages
        # Where each row would start, if all were as long as the table is wide.
        bases = np.arange(0, page_table.size * PAGE_SIZE, width * PAGE_SIZE)
        token_bases, attended = bases.repeat(queries), columns.keys.repeat(queries)
        places = positions - (first_paged * columns.is_paged).repeat(queries)
        places += (places < 0) * attended + token_bases
        visible = None
        if causal_block[0]:
            block = causal_block.repeat(queries)
            visible = np.minimum((positions // block + 1) * block, attended)
        computed, wanted = (
            token_bases + positions,
            (bases - columns.shift).repeat(columns.reads) + self._reads,
        )
        reads = computed.searchsorted(wanted)
        if (computed.take(reads, mode="clip") != wanted).any():
            raise IndexError("a row reads a position that it does not compute")
        return Layout(
            query_lengths=queries,
            key_lengths=columns.keys,
            read_counts=columns.reads,
            page_table=page_table,
            is_paged=columns.is_paged,
            places=places,
            visible=visible,
            reads=reads,
            copies=self.copies,
        )

    def _draws(self, style: np.ndarray, read_positions: np.ndarray) -> Draws:
        columns = self._columns
        counts = columns.drawn * columns.seeds
        row_of = np.arange(len(counts)).repeat(counts)
        read, member = np.divmod(np.arange(len(row_of)) - _starts(counts)[row_of], columns.seeds[row_of])
        read += _starts(columns.reads)[row_of]
        seeds = np.frombuffer(self._seeds, np.uint64)[_starts(columns.seeds)[row_of] + member]
        uniforms = token_uniforms(seeds, columns.step[row_of], read_positions[read])
        wants_margin = any(own.wants_margin for own in self._styles)
        starts = read.searchsorted(np.arange(len(read_positions) + 1))
        # Only a verifier's row draws nothing.
        wants_verdict = not counts.all()
        return Draws(style[:4].repeat(columns.reads, axis=1), starts, uniforms, wants_margin, wants_verdict)

    def unpack(self, output: PrismRunnerOutput) -> Iterator[tuple[_Owner, Prediction | None]]:
        """Each row's owner and prediction; None if the model's output for it was not finite.

        The external verifier's rows come first. Otherwise the order is that in which they were added.
        """
        for (_, owner), score in zip(self._external, output.external_scores, strict=True):
            verdict = Prediction(array("d", [score] * NUM_STATISTICS), array("d"))
            yield owner, verdict if math.isfinite(score) else None
        if output.results is None:
            return
        # All rows' statistics come first, and then all their draws.
        results, read, draw = array("f", output.results.tobytes()), 0, NUM_STATISTICS * len(self._reads)
        # A logit that is NaN or infinite makes its position's entropy NaN.
        all_finite = math.isfinite(sum(results[ENTROPY:draw:NUM_STATISTICS]))
        columns = self._columns
        counts = columns.reads.tolist(), (columns.drawn * columns.seeds).tolist()
        for owner, num_reads, num_draws in zip(self._owners, *counts, strict=True):
            next_read, next_draw = read + NUM_STATISTICS * num_reads, draw + 2 * num_draws
            prediction = Prediction(results[read:next_read], results[draw:next_draw])
            read, draw = next_read, next_draw
            yield owner, prediction if all_finite or math.isfinite(sum(prediction.each(ENTROPY))) else None


def _starts(counts: np.ndarray) -> np.ndarray:
    return counts.cumsum() - counts
