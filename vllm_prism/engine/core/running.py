"""A search that has started: its pages, and the round that it is waiting on."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import fields, replace
from functools import partial
from typing import Any

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.engine import EngineCoreOutput, FinishReason

from vllm_prism.decoding.kv_cache import KVCache
from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.decoding.recovery import runnable
from vllm_prism.decoding.rows import Prediction, Row
from vllm_prism.decoding.state import DecodeState
from vllm_prism.decoding.stopping import StopParams
from vllm_prism.engine.attention.pages import PAGE_SIZE
from vllm_prism.engine.core.grammars import Grammars
from vllm_prism.engine.core.outbox import TokenLogprobs, token_logprobs
from vllm_prism.engine.core.page_tables import PageTables
from vllm_prism.engine.core.prefix_cache import find_prefix, publish_prefix
from vllm_prism.engine.core.shares import Demand
from vllm_prism.engine.core.waiting import WaitingRequest
from vllm_prism.engine.forward_builder import ForwardBuilder, RowOptions
from vllm_prism.engine.transport import pack_report
from vllm_prism.search.search import Outcome, Search

# Where a row's prediction goes; None stands for one that is not finite.
type Predictions = list[Prediction | None]
# An output for the front end, with its tokens' log-probabilities if those are wanted.
type Message = tuple[EngineCoreOutput, list[TokenLogprobs] | None]


class RunningSearch:
    """Takes no pages until `start`, and then only as its rows need them. Any may be taken from it again.

    Attributes:
        deferred: The round's work, if that runs on one of `threads` or in a judge, and not in a forward.
        num_waiting_tokens: In the rows of the round that are yet to be scheduled.
        last_served: The engine step that last ran one of its rows.
    """

    def __init__(
        self,
        waiting: WaitingRequest,
        model: ModelInfo,
        pool: BlockPool,
        threads: Executor,
        grammars: Grammars,
    ) -> None:
        self._waiting = waiting
        self.request, self.demand = waiting.request, waiting.demand
        self._stops = StopParams(
            **{field.name: getattr(waiting.params, field.name) for field in fields(StopParams)}
        )
        new_matcher = (
            partial(grammars.new_matcher, self.request) if self.request.use_structured_output else None
        )
        self._search = Search(model, waiting.prompt, waiting.search, self._stops, waiting.choice, new_matcher)
        self._options = RowOptions.of(waiting.search.settings, self._search.canvas, waiting.params.logprobs)
        self._pool = pool
        self._threads = threads
        self._rounds = self._search.run()
        self._rows: deque[Row] = deque()
        self._predictions: Predictions = []
        self._last_children: dict[KVCache | None, Row] = {}
        self._in_forward: set[KVCache] = set()
        self._max_caches: int | None = None
        self._num_sent = self._num_restored_tokens = 0
        self.deferred: Future[Any] | None = None
        self.pages = PageTables(pool, self._search.canvas.first_slot_position)
        self.num_cached_tokens = self.num_waiting_tokens = self.last_served = 0

    def start(self) -> None:
        if self._pool.enable_caching and (
            prefix := find_prefix(self._pool, self.request, self._search.canvas)
        ):
            self.num_cached_tokens = len(prefix) * PAGE_SIZE
            self.pages.adopt(self._search.start_from_prefix(self.num_cached_tokens), prefix)
        self._next_round(None)

    def limit_caches(self, max_caches: int) -> None:
        self._max_caches = max_caches if max_caches < self.demand.width else None
        self._search.limit_caches(self._max_caches)

    def schedule(
        self, builder: ForwardBuilder[Predictions], max_tokens: float, reclaim: Callable[[], bool]
    ) -> int:
        """Add the round's rows while they fit, until they hold `max_tokens`. Returns how many they hold.

        Args:
            reclaim: Has another search drop a cache that is beyond its share, if any can.
        """
        num_tokens, tables = 0, self.pages.tables
        while self._rows and num_tokens < max_tokens:
            wanted = row = self._rows[0]
            if row.parent is not None and row.parent not in tables:
                row = runnable(row, tables)
            if row.parent in self._in_forward or not builder.reserve(row):
                break
            pages = None
            if row.cache is not None:
                self.pages.open(row, is_last_child=self._last_children.get(row.parent) is row)
                self._in_forward.add(row.cache)
                is_short = self._pool.free_block_queue.num_free_blocks < self.demand.least_pages
                if is_short and not self._make_room(row, reclaim, is_alone=builder.is_empty):
                    self.pages.abandon(row)
                    self._in_forward.remove(row.cache)
                    break
                pages = self.pages.prepare_write(row, builder.copies)
            num_tokens += (size := len(row.tokens))
            if row.cache is wanted.cache:
                builder.add(row, pages, self._options, self._predictions)
                self.num_waiting_tokens -= (num_wanted := len(self._rows.popleft().tokens))
                self._num_restored_tokens += size - num_wanted
            else:
                builder.add(row, pages, self._options, [])
                self._num_restored_tokens += size
        return num_tokens

    def drop_surplus(self) -> bool:
        """Drop one cache, if it holds more than its share and one is not in use."""
        return len(self.pages.tables) > (self._max_caches or self.demand.width) and self._drop_one()

    def advance(self) -> list[Message]:
        """Call after a forward. Returns what the client should hear, if anything."""
        self._in_forward = set()
        try:
            if self.deferred is not None:
                if self.deferred.done():
                    self._next_round(self.deferred.result())
            elif not self._rows:
                if None in self._predictions:
                    raise FloatingPointError("the model's logits were NaN or infinite")
                if self.request.block_hashes:
                    self._publish_prefix()
                self._next_round(self._predictions)
        except StopIteration as finished:
            return self._final_messages(finished.value)
        state = self._search.certain_state()
        return [self._new_tokens(state)] if state and len(state.settled) > self._num_sent else []

    def release(self) -> None:
        for cache in list(self.pages.tables):
            self.pages.free(cache)

    def end(self) -> None:
        self.release()
        if self.deferred is not None:
            self.deferred.cancel()

    def preempt(self) -> WaitingRequest:
        """Give up every page, and keep all else for later."""
        self.release()
        return replace(self._waiting, demand=self.demand, preempted=self)

    def _make_room(self, row: Row, reclaim: Callable[[], bool], is_alone: bool) -> bool:
        while self.pages.num_new_pages(row) > self._pool.get_num_free_blocks():
            # A restored cache may share fewer pages than the first did. Then even its share is too many.
            if not (reclaim() or self.drop_surplus() or (is_alone and self._drop_one())):
                return False
        return True

    def _drop_one(self) -> bool:
        """The one that the round needs last, or not at all; of those, the one written longest ago."""
        tables = self.pages.tables
        parents = [runnable(row, tables).parent for row in self._rows]
        idle = [cache for cache in tables if cache not in self._in_forward]
        if idle:
            self.pages.free(max(idle, key=lambda cache: [*parents, cache].index(cache)))
        return bool(idle)

    def _next_round(self, result: Any) -> None:
        work = self._rounds.send(result)
        if callable(work):
            work = self._threads.submit(work)
        rows, self.deferred = (work, None) if isinstance(work, list) else ([], work)
        self._rows, self._predictions = deque(rows), []
        live, tables = self._search.live_caches(), self.pages.tables
        self._last_children, self.num_waiting_tokens = {}, 0
        length, kept = self.demand.length, live | {cache.basis for cache in live if cache}
        for row in rows:
            self.num_waiting_tokens += len(row.tokens)
            if row.cache is not None and row.length > length:
                length = row.length
            if row.parent is not None:
                kept.add(row.parent if row.parent in tables else runnable(row, tables).parent)
                if row.parent not in live:
                    self._last_children[row.parent] = row
        for cache in tables.keys() - kept:
            self.pages.free(cache)
        if (width := self._search.width) != self.demand.width or length != self.demand.length:
            self.demand = Demand.of(self.demand.call, self._search.canvas, width, length)

    def _publish_prefix(self) -> None:
        """After the first round, whose one row has filled the prompt's pages."""
        table = self.pages.pages(next(reversed(self.pages.tables)))
        publish_prefix(self._pool, self.request, table, self.num_cached_tokens // PAGE_SIZE)
        self.request.block_hashes = []

    def _new_tokens(self, state: DecodeState) -> Message:
        start, count = self._num_sent, self._waiting.params.logprobs
        tokens = state.settled[start:].tolist()
        self._num_sent += len(tokens)
        logprobs = None if count is None else token_logprobs(state, start, count)
        return EngineCoreOutput(self.request.request_id, tokens), logprobs

    def _final_messages(self, outcome: Outcome) -> list[Message]:
        outcome.report.computed_tokens += self._num_restored_tokens
        messages, cause = [self._new_tokens(outcome.state)], outcome.end.cause
        if cause in ("box", "filled"):
            # The front end drops the text of the token that a STOP ends on, so this one ends on none.
            messages.append((EngineCoreOutput(self.request.request_id, []), None))
        last, _ = messages[-1]
        # The front end finds a stop string again, cuts the text there, and turns this into STOP.
        last.finish_reason = FinishReason.LENGTH if cause in ("string", "length") else FinishReason.STOP
        if cause == "token" and last.new_token_ids[-1] in self._stops.stop_token_ids:
            last.stop_reason = last.new_token_ids[-1]
        last.kv_transfer_params = pack_report(outcome.report)
        return messages
