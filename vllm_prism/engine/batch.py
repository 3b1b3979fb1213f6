"""The rows of one step: packed into arrays for the runner, and its results unpacked for each."""

import math
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import itemgetter
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from vllm_prism.compute.logits import Draws, unpack
from vllm_prism.compute.pages import PAGE_SIZE, Layout, pages_for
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
        causal_block = canvas.block_length if canvas.block_causal else 0
        return cls(*sampling, settings.commit_by == "margin", canvas.first_paged, causal_block)


class _Sizes(NamedTuple):
    """By row: whether it uses scratch pages, how many of each thing it has, and its step and shift."""

    is_scratch: np.ndarray
    queries: np.ndarray
    keys: np.ndarray
    reads: np.ndarray
    seeds: np.ndarray
    drawn: np.ndarray
    step: np.ndarray
    shift: np.ndarray


class Batch(Generic[_Owner]):
    """Each row has an owner, which comes back with its prediction.

    Attributes:
        copies: Pages to copy before the forward, as (source, destination).
    """

    def __init__(self, token_budget: int) -> None:
        self._room = token_budget
        self._entries: list[tuple[tuple[int, ...], Row, array, RowStyle, _Owner]] = []
        self._external: list[tuple[Row, _Owner]] = []
        self._num_scratch_pages = self._num_reads = 0
        self.copies: list[tuple[int, int]] = []

    def reserve(self, row: Row) -> bool:
        """Take the row's share of the token budget, if there is that much left."""
        cost = len(row.tokens) if row.sequence is not None else pages_for(row.length) * PAGE_SIZE
        if cost > self._room or len(self._entries) >= MAX_ROWS:
            return False
        self._room -= cost
        return True

    def add(self, row: Row, pages: array | None, style: RowStyle, owner: _Owner) -> None:
        """Add a reserved row. One with no `pages` of its own gets scratch pages."""
        if row.external:
            self._external.append((row, owner))
            return
        shape = (
            pages is None,
            len(row.tokens),
            row.length,
            len(row.reads),
            len(row.seeds),
            row.num_drawn,
            row.step,
            row.shift,
        )
        if pages is None:
            start = self._num_scratch_pages
            self._num_scratch_pages += pages_for(row.length)
            pages = array("i", range(start, self._num_scratch_pages))
        self._entries.append((shape, row, pages, style, owner))

    def external_prompts(self) -> list[list[int]]:
        return [row.tokens.tolist() for row, _ in self._external]

    def pack(self) -> Forward | None:
        if not self._entries:
            return None
        # Rows of one shape side by side let the CPU attend to them in one call.
        self._entries.sort(key=itemgetter(0))
        shapes, rows, tables, styles, _ = zip(*self._entries, strict=True)
        sizes = _Sizes(*_columns(shapes, np.int64))
        style = _columns(styles, np.float32)
        tokens, positions = _joined([row.tokens for row in rows] + [row.positions for row in rows]).reshape(
            2, -1
        )
        layout = self._layout(rows, tables, sizes, positions, *style[5:].astype(np.int64))
        self._num_reads = len(layout.reads)
        return Forward(tokens, positions, layout, _draws(rows, sizes, style, positions[layout.reads]))

    def _layout(
        self,
        rows: Sequence[Row],
        tables: Sequence[array],
        sizes: _Sizes,
        positions: np.ndarray,
        first_paged: np.ndarray,
        causal_block: np.ndarray,
    ) -> Layout:
        num_paged_rows, num_pages = len(rows) - sum(sizes.is_scratch.tolist()), -(-sizes.keys // PAGE_SIZE)
        width = max(num_pages.tolist())
        page_table = np.zeros((len(rows), width), np.int64)
        page_table[np.arange(width) < num_pages[:, None]] = _joined(tables)
        # Where each row would start, if all were as long as the table is wide.
        bases = np.arange(len(rows)) * (width * PAGE_SIZE)
        attended = sizes.keys.repeat(sizes.queries)
        first_paged[num_paged_rows:] = 0
        places = positions - first_paged.repeat(sizes.queries)
        places += (places < 0) * attended + bases.repeat(sizes.queries)
        pages = places // PAGE_SIZE
        visible = None
        if causal_block[0]:
            block = causal_block.repeat(sizes.queries)
            visible = np.minimum((positions // block + 1) * block, attended)
        reads = _joined([row.reads for row in rows]) + (bases - sizes.shift).repeat(sizes.reads)
        return Layout(
            query_lengths=sizes.queries,
            key_lengths=sizes.keys,
            read_counts=sizes.reads,
            page_table=page_table,
            num_paged_rows=num_paged_rows,
            slots=page_table.take(pages) * PAGE_SIZE + (places & PAGE_SIZE - 1),
            visible=visible,
            reads=(bases.repeat(sizes.queries) + positions).searchsorted(reads),
            copies=np.array(self.copies, np.int64).reshape(-1, 2).T.copy(),
        )

    def unpack(self, output: PrismRunnerOutput) -> Iterator[tuple[_Owner, Prediction | None]]:
        """Each row's owner and prediction; None if the model's output for it was not finite."""
        for (_, owner), score in zip(self._external, output.external_scores, strict=True):
            yield owner, Prediction([score] * NUM_STATISTICS, []) if math.isfinite(score) else None
        if output.results is None:
            return
        by_read, by_draw = unpack(output.results, self._num_reads)
        # A logit that is NaN or infinite makes its position's entropy NaN.
        all_finite = math.isfinite(by_read[ENTROPY].sum())
        statistics, draws = by_read.T.ravel().data, by_draw.T.ravel().data
        read = draw = 0
        for (_, _, _, num_reads, num_seeds, num_drawn, _, _), _, _, _, owner in self._entries:
            next_read, next_draw = read + NUM_STATISTICS * num_reads, draw + 2 * num_seeds * num_drawn
            prediction = Prediction(statistics[read:next_read], draws[draw:next_draw])
            read, draw = next_read, next_draw
            yield owner, prediction if all_finite or math.isfinite(sum(prediction.each(ENTROPY))) else None


def _draws(rows: Sequence[Row], sizes: _Sizes, style: np.ndarray, read_positions: np.ndarray) -> Draws:
    counts = sizes.drawn * sizes.seeds
    row_of = np.arange(len(rows)).repeat(counts)
    read, member = np.divmod(np.arange(len(row_of)) - _starts(counts)[row_of], sizes.seeds[row_of])
    read += _starts(sizes.reads)[row_of]
    seeds = np.fromiter(chain.from_iterable([row.seeds for row in rows]), np.uint64)
    uniforms = token_uniforms(
        seeds[_starts(sizes.seeds)[row_of] + member], sizes.step[row_of], read_positions[read]
    )
    return Draws(style[:4].repeat(sizes.reads, axis=1), read, uniforms, any(style[4].tolist()))


def _joined(arrays: Sequence[array]) -> np.ndarray:
    return np.frombuffer(b"".join(arrays), np.int32).astype(np.int64)


def _columns(rows: tuple[tuple[float, ...], ...], dtype: type) -> np.ndarray:
    return np.fromiter(chain.from_iterable(rows), dtype).reshape(len(rows), -1).T.copy()


def _starts(counts: np.ndarray) -> np.ndarray:
    return counts.cumsum() - counts
