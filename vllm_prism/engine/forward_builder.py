"""The rows of one step: packed into arrays for the runner, and its results unpacked for each."""

import math
import struct
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from vllm_prism.config.settings import Settings
from vllm_prism.decoding.canvas import Canvas
from vllm_prism.decoding.commit import COMMIT_RULES
from vllm_prism.decoding.logit_edits import LogitEdit
from vllm_prism.decoding.rows import Prediction, Row
from vllm_prism.decoding.seeds import token_uniforms
from vllm_prism.engine.attention.pages import PAGE_SIZE, Layout, pages_for
from vllm_prism.engine.messages import Forward, PrismRunnerOutput
from vllm_prism.engine.sample.output import NUM_STATISTICS, SamplerOutput
from vllm_prism.engine.sample.sampler import SamplingMetadata

# Bounds the page tables and page copies of a forward whose rows are very short.
MAX_ROWS = 512


class RowOptions(NamedTuple):
    """What all rows of one search have in common.

    `attention_block` is 0 for bidirectional attention, and `num_logprobs` is -1 if none are wanted.
    """

    temperature: float = 1.0
    top_k: float = 0
    top_p: float = 1.0
    min_p: float = 0.0
    wants_margin: bool = False
    first_slot_position: int = 0
    attention_block: int = 0
    aligns_to_reply: bool = False
    num_logprobs: int = -1

    @classmethod
    def of(cls, settings: Settings, canvas: Canvas, logprobs: int | None) -> "RowOptions":
        sampling = settings.temperature, settings.top_k, settings.top_p, settings.min_p
        wants_margin = COMMIT_RULES[settings.commit_by].uses_margins
        num_logprobs = -1 if logprobs is None else logprobs
        return cls(
            *sampling,
            wants_margin,
            canvas.first_slot_position,
            canvas.attention_block,
            canvas.aligns_to_reply,
            num_logprobs,
        )


class _Columns(NamedTuple):
    """Each has an entry for each row."""

    is_paged: np.ndarray
    num_pages: np.ndarray
    num_queries: np.ndarray
    num_keys: np.ndarray
    num_reads: np.ndarray
    num_seeds: np.ndarray
    num_sampled: np.ndarray
    step: np.ndarray
    shift: np.ndarray
    attention_origin: np.ndarray
    options_index: np.ndarray


_COLUMNS = struct.Struct(f"{len(_Columns._fields)}q")


class ForwardBuilder[Owner]:
    """Lays rows end to end as they come. Each has an owner, which comes back with its prediction.

    Attributes:
        copies: Pages to copy before the forward, as (source, destination).
    """

    def __init__(self, token_budget: int) -> None:
        self._room = token_budget
        self._owners: list[Owner] = []
        self._external: list[tuple[Row, Owner]] = []
        self._options: list[RowOptions] = []
        self._packed_columns = bytearray()
        self._tokens, self._positions, self._reads, self._pages = (array("i") for _ in range(4))
        self._seeds = array("Q")
        self._edits: list[LogitEdit] = []
        self._num_scratch_pages = 0
        self.copies: list[tuple[int, int]] = []

    @property
    def is_empty(self) -> bool:
        return not self._owners

    def reserve(self, row: Row) -> bool:
        """Take the row's share of the token budget, if there is that much left."""
        cost = len(row.tokens) if row.cache is not None else pages_for(row.length) * PAGE_SIZE
        if cost > self._room or len(self._owners) >= MAX_ROWS:
            return False
        self._room -= cost
        return True

    def add(self, row: Row, pages: array | None, options: RowOptions, owner: Owner) -> None:
        """Add a reserved row. One with no `pages` of its own gets scratch pages."""
        if row.external:
            self._external.append((row, owner))
            return
        is_paged = pages is not None
        if pages is None:
            start = self._num_scratch_pages
            self._num_scratch_pages += pages_for(row.length)
            pages = array("i", range(start, self._num_scratch_pages))
        if not self._options or options is not self._options[-1]:
            self._options.append(options)
        counts = len(pages), len(row.tokens), row.length, len(row.reads), len(row.seeds), row.num_sampled
        self._packed_columns += _COLUMNS.pack(
            is_paged,
            *counts,
            row.step,
            row.shift,
            row.reply_start * options.aligns_to_reply,
            len(self._options) - 1,
        )
        for start, stop, change in row.edits:
            self._edits.append(LogitEdit(len(self._reads) + start, len(self._reads) + stop, change))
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
        self._columns = _Columns(*by_row.T.copy())
        options = np.array(self._options, np.float32).T.take(self._columns.options_index, axis=1)
        params, (_, first_slot_position, attention_block, _, num_logprobs) = (
            options[:4],
            options[4:].astype(np.int64),
        )
        tokens, positions = np.array(self._tokens, np.int64), np.array(self._positions, np.int64)
        layout = self._layout(positions, first_slot_position, attention_block)
        self._metadata = sampling = self._sampling(params, positions[layout.reads])
        if (most := max(num_logprobs.tolist())) >= 0:
            self._is_ranked = (num_logprobs >= 0) & (self._columns.num_sampled > 0)
            (reads,) = (
                self._is_ranked.repeat(self._columns.num_reads) & (np.diff(sampling.starts) > 0)
            ).nonzero()
            sampling.ranked_reads, sampling.num_logprobs = reads, most
        return Forward(tokens, positions, layout, sampling)

    def _layout(
        self, positions: np.ndarray, first_slot_position: np.ndarray, attention_block: np.ndarray
    ) -> Layout:
        rows = self._columns
        width = max(rows.num_pages.tolist())
        page_table = np.zeros((len(self._owners), width), np.int64)
        page_table[np.arange(width) < rows.num_pages[:, None]] = self._pages
        # Where each row starts, if the table's pages are laid end to end: 0, 96, 192 for a width of 3.
        row_starts = np.arange(0, page_table.size * PAGE_SIZE, width * PAGE_SIZE)

        # From here on, by token. Positions before the first slot's wrap round to the row's end.
        starts, num_keys = row_starts.repeat(rows.num_queries), rows.num_keys.repeat(rows.num_queries)
        places = positions - (first_slot_position * rows.is_paged).repeat(rows.num_queries)
        places += (places < 0) * num_keys + starts
        visible = None
        if attention_block[0]:
            block = attention_block.repeat(rows.num_queries)
            in_block = (positions - rows.attention_origin.repeat(rows.num_queries)) % block
            visible = np.minimum(positions - in_block + block, num_keys)

        computed = starts + positions
        wanted = (row_starts - rows.shift).repeat(rows.num_reads) + self._reads
        reads = computed.searchsorted(wanted)
        if (computed.take(reads, mode="clip") != wanted).any():
            raise IndexError("a row reads a position that it does not compute")
        return Layout(
            query_lengths=rows.num_queries,
            key_lengths=rows.num_keys,
            read_counts=rows.num_reads,
            page_table=page_table,
            is_paged=rows.is_paged,
            places=places,
            visible=visible,
            reads=reads,
            copies=self.copies,
        )

    def _sampling(self, params: np.ndarray, read_positions: np.ndarray) -> SamplingMetadata:
        rows = self._columns
        num_samples = rows.num_sampled * rows.num_seeds
        # By sample: its row, its read and which of the row's seeds it is for.
        row = np.arange(len(num_samples)).repeat(num_samples)
        read, seed_index = np.divmod(np.arange(len(row)) - _starts(num_samples)[row], rows.num_seeds[row])
        read += _starts(rows.num_reads)[row]
        seeds = np.frombuffer(self._seeds, np.uint64)[_starts(rows.num_seeds)[row] + seed_index]
        return SamplingMetadata(
            params=params.repeat(rows.num_reads, axis=1),
            starts=read.searchsorted(np.arange(len(read_positions) + 1)),
            uniforms=token_uniforms(seeds, rows.step[row], read_positions[read]),
            wants_margin=any(options.wants_margin for options in self._options),
            # Only a verifier's row samples nothing.
            wants_verdict=not num_samples.all(),
            edits=self._edits,
        )

    def unpack(self, output: PrismRunnerOutput) -> Iterator[tuple[Owner, Prediction | None]]:
        """Each row's owner and prediction; None if the model's output for it was not finite.

        The external verifier's rows come first. Otherwise the order is that in which they were added.
        """
        for (_, owner), score in zip(self._external, output.external_scores, strict=True):
            yield owner, Prediction(yes_probabilities=[score]) if math.isfinite(score) else None
        if output.results is None:
            return
        size = NUM_STATISTICS * len(self._reads) + 2 * self._metadata.uniforms.shape[1]
        results = SamplerOutput.of(array("f", output.results[:size].tobytes()), len(self._reads))
        rankings = self._rankings(output.results[size:]) if size < len(output.results) else None
        # A logit that is NaN or infinite makes its position's entropy NaN.
        all_finite = math.isfinite(sum(results.entropies))
        rows, reads, samples = self._columns, slice(0), slice(0)
        counts = rows.num_reads.tolist(), rows.num_sampled.tolist(), rows.num_seeds.tolist()
        for owner, num_reads, num_sampled, num_seeds in zip(self._owners, *counts, strict=True):
            reads = slice(reads.stop, reads.stop + num_reads)
            samples = slice(samples.stop, samples.stop + num_sampled * num_seeds)
            prediction = Prediction(
                results.top_tokens[reads],
                results.top_probabilities[reads],
                results.entropies[reads],
                results.margins[reads],
                results.yes_probabilities[reads],
                results.sampled_tokens[samples],
                results.sampled_probabilities[samples],
                num_seeds,
                *(next(rankings) if rankings else ()),
            )
            yield owner, prediction if all_finite or math.isfinite(sum(prediction.entropies)) else None

    def _rankings(self, results: np.ndarray) -> Iterator[tuple[list[float], list[Any]]]:
        """By row, the last two fields of its `Prediction`, from a `TokenRanker`'s results."""
        rows, count = self._columns, self._metadata.num_logprobs
        num_reads = rows.num_sampled * self._is_ranked
        size = 2 * count * num_reads.sum()
        likeliest = np.split(results[:size].reshape(num_reads.sum(), 2, count), num_reads.cumsum()[:-1])
        ranks = np.split(results[size:], (num_reads * rows.num_seeds).cumsum()[:-1])
        return ((own.tolist(), best.tolist()) for own, best in zip(ranks, likeliest, strict=True))


def _starts(counts: np.ndarray) -> np.ndarray:
    return counts.cumsum() - counts
