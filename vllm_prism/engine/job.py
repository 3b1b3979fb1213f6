"""One admitted request: its search, its pages, and the round of rows that it is waiting on."""

from concurrent.futures import Executor, Future
from dataclasses import fields
from typing import Any

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.engine import EngineCoreOutput, FinishReason

from vllm_prism.compute.pages import PAGE_SIZE
from vllm_prism.engine.batch import Batch, RowStyle
from vllm_prism.engine.messages import REPORT_KEY
from vllm_prism.engine.prefix_cache import find_prefix, publish_prefix
from vllm_prism.engine.sequence_group import SequenceGroup, worst_case_pages
from vllm_prism.engine.waiting import Order
from vllm_prism.search.ending import Stops
from vllm_prism.search.report import SearchReport
from vllm_prism.search.rows import Row
from vllm_prism.search.scorer import Model
from vllm_prism.search.search import Search

_PREFIX_SEQUENCE = 0


class Job:
    """Takes no pages until `start`.

    Attributes:
        predictions: Those of the round's rows that have been run, in order; None for one that is not finite.
        reserved_pages: The most pages that the search can still come to hold.
        last_served: The engine step that last ran one of its rows.
    """

    def __init__(self, order: Order, model: Model, pool: BlockPool, voters: Executor) -> None:
        params, settings = order.params, order.settings
        stops = Stops(**{field.name: getattr(params, field.name) for field in fields(Stops)})
        self.request = order.request
        self._order = order
        # The front end sends seed 0, to which vLLM adds the index of each of a request's `n` choices.
        self._search = Search(model, order.prompt, settings, stops, choice=params.seed or 0)
        self._vocabulary = model.vocabulary
        self._pool = pool
        self._voters = voters
        self._style = RowStyle.of(settings, self._search.canvas)
        self._rounds = self._search.run()
        self._rows: list[Row] = []
        self.predictions: list[Any] = []
        self._num_scheduled = self._num_sent = self._computed_tokens = 0
        self._report: SearchReport | Future[SearchReport] | None = None
        self.pages = SequenceGroup(pool, self._search.canvas.first_paged)
        self.num_cached_tokens = self.reserved_pages = self.last_served = 0

    def start(self) -> None:
        if self._pool.enable_caching and (
            prefix := find_prefix(self._pool, self._order, self._search.canvas)
        ):
            self.num_cached_tokens = len(prefix) * PAGE_SIZE
            self.pages.adopt(_PREFIX_SEQUENCE, prefix)
            self._search.start_from(_PREFIX_SEQUENCE, self.num_cached_tokens)
        self._begin_round(next(self._rounds))

    def schedule(self, batch: Batch["Job"]) -> int:
        """Add as many of the round's rows as fit. Returns how many tokens they hold."""
        num_tokens = 0
        for row in self._rows[self._num_scheduled :]:
            if not batch.reserve(row):
                break
            pages = None if row.sequence is None else self.pages.prepare_write(row, batch.copies)
            batch.add(row, pages, self._style, self)
            num_tokens += len(row.tokens)
            self._num_scheduled += 1
        self._computed_tokens += num_tokens
        return num_tokens

    def advance(self) -> EngineCoreOutput | None:
        """Move the search on if its round is answered. Returns what the client should hear, if anything."""
        if self._rows and len(self.predictions) == len(self._rows):
            self._end_round()
        if isinstance(self._report, Future) and self._report.done():
            self._report = self._report.result()
        if isinstance(self._report, SearchReport):
            return self._final_output(self._report)
        return self._streamed_output()

    @property
    def num_waiting_tokens(self) -> int:
        return sum(len(row.tokens) for row in self._rows[self._num_scheduled :])

    @property
    def is_voting(self) -> bool:
        return isinstance(self._report, Future)

    def release(self) -> None:
        self.pages.begin_round([], live=set())

    def _begin_round(self, rows: list[Row]) -> None:
        active = self._search.active
        self._rows, self.predictions = rows, []
        self._num_scheduled = 0
        self.pages.begin_round(rows, {trajectory.draft.sequence for trajectory in active})
        self.reserved_pages = worst_case_pages(self._search.canvas, len(active))

    def _end_round(self) -> None:
        if None in self.predictions:
            raise FloatingPointError("the model's logits were NaN or infinite")
        if self.request.block_hashes:
            (table,) = map(self.pages.pages, self.pages.tables)
            publish_prefix(self._pool, self.request, table, self.num_cached_tokens // PAGE_SIZE)
            self.request.block_hashes = []
        try:
            self._begin_round(self._rounds.send(self.predictions))
        except StopIteration:
            self._begin_round([])
            arguments = self._computed_tokens, self._order.notes
            if self._search.vote_is_slow():
                self._report = self._voters.submit(self._search.conclude, *arguments)
            else:
                self._report = self._search.conclude(*arguments)

    def _streamed_output(self) -> EngineCoreOutput | None:
        """A lone trajectory is never remasked, so what it has settled is final."""
        search = self._search
        if search.settings.initial_width > 1 or not search.active:
            return None
        tokens = search.active[0].draft.settled[self._num_sent :].tolist()
        self._num_sent += len(tokens)
        return EngineCoreOutput(self.request.request_id, tokens) if tokens else None

    def _final_output(self, report: SearchReport) -> EngineCoreOutput:
        winner = self._search.finished[report.winner]
        tokens, cause = winner.trajectory.draft.settled.tolist(), winner.end.cause
        if cause == "box":
            # The front end drops the text of the token that a STOP ends on.
            tokens.append(self._vocabulary.end_ids[0])
        is_requested = cause == "token" and tokens[-1] in (self._order.params.stop_token_ids or ())
        return EngineCoreOutput(
            self.request.request_id,
            tokens[self._num_sent :],
            # The front end finds a stop string again, cuts the text there, and turns this into STOP.
            finish_reason=FinishReason.STOP if cause in ("token", "box") else FinishReason.LENGTH,
            stop_reason=tokens[-1] if is_requested else None,
            kv_transfer_params={REPORT_KEY: report.to_dict()},
        )
