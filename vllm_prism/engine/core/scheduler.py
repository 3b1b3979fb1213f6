"""Continuous batching of searches over vLLM's pool of KV pages."""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from operator import attrgetter
from typing import Any, cast

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.interface import PauseState, SchedulerInterface
from vllm.v1.engine import EngineCoreEventType, EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.stats import PrefixCacheStats, SchedulerStats
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from vllm_prism.answers import symbolic
from vllm_prism.decoding.canvas import Canvas
from vllm_prism.engine.attention.pages import PAGE_SIZE, pages_for
from vllm_prism.engine.core.grammars import GrammarError, Grammars
from vllm_prism.engine.core.outbox import Outbox, TokenLogprobs
from vllm_prism.engine.core.running import Predictions, RunningSearch
from vllm_prism.engine.core.shares import Call, Demand, Shares
from vllm_prism.engine.core.turns import turns
from vllm_prism.engine.core.waiting import WaitingQueue, WaitingRequest
from vllm_prism.engine.deployment import describe_model
from vllm_prism.engine.forward_builder import ForwardBuilder
from vllm_prism.engine.messages import PrismRunnerOutput, PrismSchedulerOutput
from vllm_prism.engine.transport import unpack_request
from vllm_prism.search.quorum import most_at_once
from vllm_prism.verifiers.judges.base import Judge, VerifierError

logger = init_logger(f"vllm.{__name__}")

# For deferred work, which mostly waits on another process, or compiles a grammar.
_NUM_THREADS = 64
# The longest that a new request waits for an engine with nothing to compute.
_IDLE_SECONDS = 0.005


def _interruptible[Method: Callable[..., Any]](method: Method) -> Method:
    """If the method raises, fail the running searches and take back their pages.

    In the caller's own process, Ctrl-C can land between any two lines of the bookkeeping.
    """

    @functools.wraps(method)
    def guarded(scheduler: "PrismScheduler", *args: Any, **kwargs: Any) -> Any:
        try:
            return method(scheduler, *args, **kwargs)
        except BaseException:
            scheduler._start_over()
            raise

    return cast(Method, guarded)


class PrismScheduler(SchedulerInterface):
    """Pages are a cache: a search that is short of them computes more, or later, and gives the same text."""

    connector = ec_connector = None

    def __init__(
        self,
        vllm_config: VllmConfig,
        kv_cache_config: KVCacheConfig,
        structured_output_manager: StructuredOutputManager,
        include_finished_set: bool = False,
        collect_stats: bool = False,
        **unused: Any,
    ) -> None:
        config = vllm_config.scheduler_config
        self._model = describe_model(vllm_config)
        self._token_budget = config.max_num_batched_tokens
        self._max_running = config.max_num_seqs
        self._collect_stats = collect_stats
        self._include_finished_set = include_finished_set
        self.pool = BlockPool(
            kv_cache_config.num_blocks, vllm_config.cache_config.enable_prefix_caching, PAGE_SIZE
        )
        self._num_pages = self.pool.get_num_free_blocks()
        self._threads = ThreadPoolExecutor(_NUM_THREADS, thread_name_prefix="prism-deferred")
        self._grammars = Grammars(structured_output_manager, self._model)
        symbolic.warm_up()
        if isinstance(judge := self._model.external, Judge):
            judge.start()

        self._waiting = WaitingQueue()
        self._running: dict[str, RunningSearch] = {}
        self._in_flight: ForwardBuilder[Predictions] | None = None
        self._is_short = False
        self._usage_in_forward = 0.0
        self._outbox = Outbox()
        self._prefix_stats = PrefixCacheStats()
        self._pause_state = PauseState.UNPAUSED
        self._step = 0

    @_interruptible
    def schedule(self, throttle_prefills: bool = False) -> PrismSchedulerOutput:
        if self._in_flight is not None:
            self._start_over()
        self._step += 1
        builder: ForwardBuilder[Predictions] = ForwardBuilder(self._token_budget)
        output = cast(PrismSchedulerOutput, PrismSchedulerOutput.make_empty())
        if self._pause_state == PauseState.UNPAUSED and self._waiting.by_id:
            self._admit()
        if self._pause_state != PauseState.PAUSED_ALL:
            self._divide_pool()
            for searches, max_tokens in turns(self._running.values(), self._step):
                for search in searches:
                    reclaim = functools.partial(self._reclaim, search)
                    if num_tokens := search.schedule(builder, max_tokens, reclaim):
                        output.num_scheduled_tokens[search.request.request_id] = num_tokens
                        search.last_served = self._step
                        max_tokens -= num_tokens
        output.total_num_scheduled_tokens = sum(output.num_scheduled_tokens.values())
        if not output.total_num_scheduled_tokens:
            self._wait_briefly()
        output.forward, output.external_prompts = builder.pack(), builder.external_prompts()
        self._in_flight, self._usage_in_forward = builder, self.pool.get_usage()
        return output

    @_interruptible
    def update_from_output(  # type: ignore[override]
        self, scheduler_output: PrismSchedulerOutput, model_runner_output: PrismRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        builder, self._in_flight = self._in_flight, None
        assert builder is not None
        for predictions, prediction in builder.unpack(model_runner_output):
            predictions.append(prediction)
        # A search that was aborted during the forward is no longer among these.
        for search in [
            search for search in self._running.values() if search.last_served == self._step or search.deferred
        ]:
            try:
                messages = search.advance()
            except Exception as error:
                messages = [(_failure(search.request, error), None)]
            for output, logprobs in messages:
                self._send(search.request, output, search.num_cached_tokens, logprobs)
                if output.finished:
                    self._retire(search.request.request_id)

        if (stats := self.make_stats()) is not None:
            # Any one front end may report them.
            by_client = self._outbox.by_client
            by_client[next(iter(by_client), 0)].scheduler_stats = stats
        return self._outbox.take()

    @_interruptible
    def add_request(self, request: Request) -> None:
        if self._collect_stats:
            request.record_event(EngineCoreEventType.QUEUED)
        try:
            self._waiting.add(self._checked(request))
        except ValueError as error:
            self._send(request, _error_output(request, "validation_error", str(error)))

    @_interruptible
    def finish_requests(
        self, request_ids: str | Iterable[str] | None, finished_status: RequestStatus
    ) -> list[Request]:
        if request_ids is None:
            request_ids = [*self._running, *self._waiting.by_id]
        elif isinstance(request_ids, str):
            request_ids = [request_ids]
        return [self._retire(request_id) for request_id in request_ids if self.has_request(request_id)]

    def _wait_briefly(self) -> None:
        """With only deferred work left, the engine's loop would spin, and keep the GIL from that work."""
        deferred = [search.deferred for search in self._running.values() if search.deferred]
        wait(deferred, _IDLE_SECONDS, FIRST_COMPLETED)

    def _start_over(self) -> None:
        """Fail the started searches, whose rows and pages can't be trusted after a step is cut short."""
        started = [*self._running.values()]
        queued = self._waiting.by_id.values()
        self._running, self._waiting, self._in_flight = {}, WaitingQueue(), None
        self.pool = BlockPool(self.pool.num_gpu_blocks, self.pool.enable_caching, PAGE_SIZE)
        for waiting in queued:
            if waiting.preempted:
                started.append(waiting.preempted)
            else:
                self._waiting.add(waiting)
        for search in started:
            self._send(
                search.request, _error_output(search.request, "search_failed", "The engine was interrupted.")
            )

    def _checked(self, request: Request) -> WaitingRequest:
        """The front end has checked the request; these are the faults that would hang the engine."""
        search_request, choice = unpack_request(params := request.sampling_params)
        prompt = request.prompt_token_ids
        assert params is not None and prompt
        if request.resumable or self.has_request(request.request_id):
            raise ValueError("vllm-prism takes neither streamed input nor two live requests with one id.")
        settings = search_request.settings
        canvas = Canvas(len(prompt), settings, self._model.conventions, search_request.layout)
        is_past_pool = canvas.keeps_pages and pages_for(canvas.length) > self._num_pages
        if is_past_pool or canvas.length > self._model.max_length:
            raise ValueError("The search can't fit this engine's context or KV cache.")
        width = most_at_once(settings.initial_width, settings.quorum, settings)
        demand = Demand.of(Call(request.priority, search_request.call_id), canvas, width, canvas.first_length)
        return WaitingRequest(request, params, prompt, search_request, choice, demand)

    def _shares(self) -> Shares:
        return Shares(self._num_pages, self._max_running, map(attrgetter("demand"), self._running.values()))

    def _admit(self) -> None:
        """Start enough searches to fill the step, and one at least. More would only hold pages for longer."""
        shares = self._shares()
        num_waiting_tokens = sum(map(attrgetter("num_waiting_tokens"), self._running.values()))
        room = max(1, self._token_budget - num_waiting_tokens)
        while room > 0 and (waiting := self._waiting.take(shares)):
            try:
                search = self._start(waiting)
            except Exception as error:
                self._send(waiting.request, _failure(waiting.request, error))
                self.finish_requests(waiting.request.request_id, RequestStatus.FINISHED_ERROR)
                continue
            shares.add(search.demand)
            room -= search.num_waiting_tokens

    def _start(self, waiting: WaitingRequest) -> RunningSearch:
        request = waiting.request
        if self._collect_stats:
            request.record_event(EngineCoreEventType.SCHEDULED)
        search = waiting.preempted or RunningSearch(
            waiting, self._model, self.pool, self._threads, self._grammars
        )
        self._running[request.request_id], search.last_served = search, self._step - 1
        if waiting.preempted:
            # Its limit is of another time.
            self._is_short = True
        else:
            search.start()
            if self.pool.enable_caching:
                self._prefix_stats.record(
                    request.num_prompt_tokens, search.num_cached_tokens, preempted=False
                )
        return search

    def _divide_pool(self) -> None:
        """If the running searches want more than there is, narrow or preempt the last of them."""
        searches = self._running.values()
        num_wanted = sum(map(attrgetter("demand.num_pages"), searches))
        was_short = self._is_short
        self._is_short = num_wanted > self._num_pages or len(searches) > self._max_running
        if not (self._is_short or was_short):
            return
        widths = self._shares().divide()
        for search in reversed(list(searches)):
            if search.demand in widths:
                search.limit_caches(widths[search.demand])
                continue
            if self._collect_stats:
                search.request.record_event(EngineCoreEventType.PREEMPTED)
            self._waiting.add(self._running.pop(search.request.request_id).preempt())

    def _reclaim(self, taker: RunningSearch) -> bool:
        return any(search.drop_surplus() for search in self._running.values() if search is not taker)

    def _retire(self, request_id: str) -> Request:
        if search := self._running.pop(request_id, None):
            request = search.request
        else:
            waiting = self._waiting.remove(request_id)
            request, search = waiting.request, waiting.preempted
        if search:
            search.end()
        # Even with no output, this has the engine take one more step, which reports the freed pages.
        outputs = self._outbox.by_client[request.client_index]
        if self._include_finished_set:
            outputs.finished_requests = {*(outputs.finished_requests or ()), request_id}
        if not self._running and self.pool.get_num_free_blocks() != self._num_pages:
            logger.error("%d KV pages leaked.", self._num_pages - self.pool.get_num_free_blocks())
        return request

    def _send(
        self,
        request: Request,
        output: EngineCoreOutput,
        num_cached_tokens: int = 0,
        logprobs: list[TokenLogprobs] | None = None,
    ) -> None:
        output.events, output.trace_headers = request.take_events(), request.trace_headers
        if (prefill_stats := request.take_prefill_stats()) is not None:
            prefill_stats.set(request.num_prompt_tokens, num_cached_tokens, 0)
            output.prefill_stats = prefill_stats
        self._outbox.add(request.client_index, output, logprobs)

    def make_stats(self) -> SchedulerStats | None:
        if not self._collect_stats:
            return None
        prefix_stats, self._prefix_stats = self._prefix_stats, PrefixCacheStats()
        running, waiting = self.get_request_counts()
        return SchedulerStats(
            running, waiting, kv_cache_usage=self.get_kv_cache_usage(), prefix_cache_stats=prefix_stats
        )

    def has_request(self, request_id: str) -> bool:
        return request_id in self._running or request_id in self._waiting.by_id

    def has_finished_requests(self) -> bool:
        return bool(self._outbox.by_client)

    def get_request_counts(self) -> tuple[int, int]:
        return len(self._running), len(self._waiting.by_id)

    def get_num_unfinished_requests(self) -> int:
        running, waiting = self.get_request_counts()
        if self._pause_state == PauseState.UNPAUSED:
            return running + waiting
        return running if self._pause_state == PauseState.PAUSED_NEW else 0

    def get_kv_cache_usage(self) -> float:
        """Between steps, a search that is about to refresh holds no pages, so this is as of the forward."""
        return self._usage_in_forward if self._running else self.pool.get_usage()

    @property
    def pause_state(self) -> PauseState:
        return self._pause_state

    def set_pause_state(self, pause_state: PauseState) -> None:
        self._pause_state = pause_state

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        # A running search keeps the pages that it holds; later requests no longer find them.
        self.pool.evict_blocks({page.block_id for page in self.pool.blocks if page.block_hash})
        return True

    def shutdown(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if isinstance(judge := self._model.external, Judge):
            judge.close()

    # There are no encoders or drafts, and a row carries its own bitmask.
    def reset_encoder_cache(self) -> None: ...
    def get_grammar_bitmask(self, scheduler_output: Any) -> None: ...
    def update_draft_token_ids(self, draft_token_ids: Any) -> None: ...
    def update_draft_token_ids_in_output(self, draft_token_ids: Any, scheduler_output: Any) -> None: ...


def _failure(request: Request, error: Exception) -> EngineCoreOutput:
    if isinstance(error, GrammarError):
        return _error_output(request, "validation_error", str(error))
    if isinstance(error, VerifierError):
        logger.error("The verifier failed for request %s: %s", request.request_id, error)
        return _error_output(request, "verifier_failed", f"The verifier failed: {error}")
    logger.error("The search for request %s failed.", request.request_id, exc_info=error)
    return _error_output(request, "search_failed", f"The search failed: {error!a}")


def _error_output(request: Request, code: str, message: str) -> EngineCoreOutput:
    # `error` raises for a server's client; offline, `stop_reason` is all that is left of it.
    return EngineCoreOutput(
        request.request_id,
        [],
        finish_reason=FinishReason.ERROR,
        stop_reason=message,
        error=RequestError(code, message),
    )
