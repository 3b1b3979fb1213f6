"""Searches that are not running, and which of them runs next."""

from bisect import insort, insort_left
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING

from vllm import SamplingParams
from vllm.v1.request import Request

from vllm_prism.engine.core.shares import Call, Demand, Shares
from vllm_prism.search.request import SearchRequest

if TYPE_CHECKING:
    from vllm_prism.engine.core.running import RunningSearch

# How often a call that does not fit yet may be passed by smaller ones. Then they wait for it.
MAX_OVERTAKES = 64
_PRIORITY = attrgetter("call.priority")


@dataclass(eq=False)
class WaitingRequest:
    """`preempted` is its search, if that had started and then had to give up its pages."""

    request: Request
    params: SamplingParams
    prompt: Sequence[int]
    search: SearchRequest
    choice: int
    demand: Demand
    preempted: "RunningSearch | None" = None


@dataclass(eq=False)
class _Line:
    """The waiting requests of one call, by id."""

    call: Call
    requests: OrderedDict[str, WaitingRequest] = field(default_factory=OrderedDict)
    times_overtaken: int = 0


class WaitingQueue:
    """Within a priority, calls take turns, and each starts its searches in the order of their arrival."""

    def __init__(self) -> None:
        self._order: list[_Line] = []
        self._lines: dict[Call, _Line] = {}
        self.by_id: dict[str, WaitingRequest] = {}

    def add(self, waiting: WaitingRequest) -> None:
        call, request_id = waiting.demand.call, waiting.request.request_id
        if call not in self._lines:
            self._lines[call] = _Line(call)
            join = insort_left if waiting.preempted else insort
            join(self._order, self._lines[call], key=_PRIORITY)
        self._lines[call].requests[request_id] = self.by_id[request_id] = waiting
        if waiting.preempted:
            self._lines[call].requests.move_to_end(request_id, last=False)

    def remove(self, request_id: str) -> WaitingRequest:
        waiting = self.by_id.pop(request_id)
        line = self._lines[waiting.demand.call]
        del line.requests[request_id]
        if not line.requests:
            self._order.remove(self._lines.pop(line.call))
        return waiting

    def take(self, shares: Shares) -> WaitingRequest | None:
        """Remove the first request near the front that there is room for. Only a lead may pass another."""
        for place, line in enumerate(self._order[:MAX_OVERTAKES]):
            waiting = next(iter(line.requests.values()))
            is_lead = shares.would_lead(waiting.demand)
            if (is_lead or not place) and shares.has_room_for(waiting.demand):
                for passed in self._order[:place]:
                    passed.times_overtaken += 1
                self.remove(waiting.request.request_id)
                if line.requests:
                    line.times_overtaken = 0
                    insort(self._order, self._order.pop(place), key=_PRIORITY)
                return waiting
            # A call that is running already holds up no other.
            if is_lead and line.times_overtaken >= MAX_OVERTAKES:
                break
        return None
