"""A search that has started: its pages, and the round that it is waiting on."""

from concurrent.futures import Executor, Future
from dataclasses import fields
from typing import Any

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.engine import EngineCoreOutput, FinishReason

from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.decoding.rows import Prediction, Row
from vllm_prism.decoding.stopping import StopParams
from vllm_prism.engine.attention.pages import PAGE_SIZE
from vllm_prism.engine.core.page_tables import PageTables, worst_case_pages
from vllm_prism.engine.core.prefix_cache import find_prefix, publish_prefix
from vllm_prism.engine.core.waiting import WaitingRequest
from vllm_prism.engine.forward_builder import ForwardBuilder, RowOptions
from vllm_prism.engine.transport import pack_report
from vllm_prism.search.search import Outcome, Search

_PREFIX_SEQUENCE = 0


class RunningSearch:
    """Takes no pages until `start`.

    Attributes:
        predictions: Those of the round's rows that have been run, in order; None for one that is not finite.
        deferred: The round's work, if that runs on one of `threads` and not in a forward.
        reserved_pages: The most pages that the search can still come to hold.
        last_served: The engine step that last ran one of its rows.
    """

    def __init__(self, waiting: WaitingRequest, model: ModelInfo, pool: BlockPool, threads: Executor) -> None:
        self.request = waiting.request
        self._stops = StopParams(
            **{field.name: getattr(waiting.params, field.name) for field in fields(StopParams)}
        )
        self._search = Search(model, waiting.prompt, waiting.search, self._stops, waiting.choice)
        self._options = RowOptions.of(waiting.search.settings, self._search.canvas)
        self._end_of_turn = model.vocabulary.end_ids[0]
        self._pool = pool
        self._threads = threads
        self._rounds = self._search.run()
        self._rows: list[Row] = []
        self._num_scheduled = self._num_sent = 0
        self.predictions: list[Prediction | None] = []
        self.deferred: Future[Any] | None = None
        self.pages = PageTables(pool, self._search.canvas.first_slot_position)
        self.num_cached_tokens = self.reserved_pages = self.last_served = 0

    def start(self) -> None:
        if self._pool.enable_caching and (
            prefix := find_prefix(self._pool, self.request, self._search.canvas)
        ):
            self.num_cached_tokens = len(prefix) * PAGE_SIZE
            self.pages.adopt(_PREFIX_SEQUENCE, prefix)
            self._search.start_from(_PREFIX_SEQUENCE, self.num_cached_tokens)
        self._next_round(None)

    def schedule(self, builder: ForwardBuilder["RunningSearch"]) -> int:
        """Add as many of the round's rows as fit. Returns how many tokens they hold."""
        num_tokens = 0
        for row in self._rows[self._num_scheduled :]:
            if not builder.reserve(row):
                break
            pages = None if row.sequence is None else self.pages.prepare_write(row, builder.copies)
            builder.add(row, pages, self._options, self)
            num_tokens += len(row.tokens)
            self._num_scheduled += 1
        return num_tokens

    def advance(self) -> EngineCoreOutput | None:
        """Move the search on if its round is over. Returns what the client should hear, if anything."""
        try:
            if self.deferred is not None:
                if self.deferred.done():
                    self._next_round(self.deferred.result())
            elif len(self.predictions) == len(self._rows):
                if None in self.predictions:
                    raise FloatingPointError("the model's logits were NaN or infinite")
                self._publish_prefix()
                self._next_round(self.predictions)
        except StopIteration as finished:
            return self._final_output(finished.value)
        if tokens := list(self._search.settled_tokens()[self._num_sent :]):
            self._num_sent += len(tokens)
            return EngineCoreOutput(self.request.request_id, tokens)
        return None

    @property
    def num_waiting_tokens(self) -> int:
        return sum(len(row.tokens) for row in self._rows[self._num_scheduled :])

    def release(self) -> None:
        self.pages.begin_round([], live=set())

    def _next_round(self, result: Any) -> None:
        work = self._rounds.send(result)
        if callable(work):
            self._rows, self.deferred = [], self._threads.submit(work)
        else:
            self._rows, self.deferred = work, None
        self.predictions, self._num_scheduled = [], 0
        self.pages.begin_round(self._rows, self._search.live_sequences())
        self.reserved_pages = worst_case_pages(self._search.canvas, self._search.width)

    def _publish_prefix(self) -> None:
        """After the first round, whose one row has filled the prompt's pages."""
        if self.request.block_hashes:
            (table,) = map(self.pages.pages, self.pages.tables)
            publish_prefix(self._pool, self.request, table, self.num_cached_tokens // PAGE_SIZE)
            self.request.block_hashes = []

    def _final_output(self, outcome: Outcome) -> EngineCoreOutput:
        tokens, cause = outcome.tokens, outcome.end.cause
        if cause == "box":
            # The front end drops the text of the token that a STOP ends on.
            tokens.append(self._end_of_turn)
        is_requested_stop = cause == "token" and tokens[-1] in self._stops.stop_token_ids
        return EngineCoreOutput(
            self.request.request_id,
            tokens[self._num_sent :],
            # The front end finds a stop string again, cuts the text there, and turns this into STOP.
            finish_reason=FinishReason.STOP if cause in ("token", "box") else FinishReason.LENGTH,
            stop_reason=tokens[-1] if is_requested_stop else None,
            kv_transfer_params=pack_report(outcome.report),
        )
