"""Requests that have not started, and which of them starts next."""

from bisect import insort
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from vllm import SamplingParams
from vllm.v1.request import Request

from vllm_prism.search.request import SearchRequest

# How often a request that does not fit yet may be passed by smaller ones. Then they wait for it.
MAX_OVERTAKES = 64


@dataclass(eq=False)
class WaitingRequest:
    """`num_pages` is the most that its search can hold."""

    request: Request
    params: SamplingParams
    prompt: Sequence[int]
    search: SearchRequest
    choice: int
    num_pages: int
    times_overtaken: int = 0


class WaitingQueue:
    """In order of priority, then of arrival."""

    def __init__(self) -> None:
        self._queue: list[WaitingRequest] = []
        self.by_id: dict[str, WaitingRequest] = {}

    def add(self, waiting: WaitingRequest) -> None:
        insort(self._queue, waiting, key=attrgetter("request"))
        self.by_id[waiting.request.request_id] = waiting

    def remove(self, request_id: str) -> WaitingRequest:
        waiting = self.by_id.pop(request_id)
        self._queue.remove(waiting)
        return waiting

    def take(self, free_pages: int) -> WaitingRequest | None:
        """Remove the first request near the front whose worst case fits in `free_pages`."""
        for place, waiting in enumerate(self._queue[:MAX_OVERTAKES]):
            if waiting.num_pages <= free_pages:
                for passed in self._queue[:place]:
                    passed.times_overtaken += 1
                return self.remove(waiting.request.request_id)
            if waiting.times_overtaken >= MAX_OVERTAKES:
                break
        return None
