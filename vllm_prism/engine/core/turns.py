"""The order in which running searches add their rows to a step, and how many tokens each may add."""

import math
from collections.abc import Collection, Iterator
from operator import attrgetter

from vllm_prism.engine.core.running import RunningSearch
from vllm_prism.engine.core.shares import Call

# Every so many steps, priorities and calls count for nothing, so that no search stands still.
_STEPS_BETWEEN_FREE_TURNS = 16
# A small call's steps are as slow as they are full. This many tokens still keep a device busy.
_TOKENS_BESIDE_A_SMALL_CALL = 1024


def turns(searches: Collection[RunningSearch], step: int) -> Iterator[tuple[list[RunningSearch], float]]:
    """Each call's searches, and the tokens after which they add no more. The longest wait goes first."""
    waiting = sorted(searches, key=attrgetter("last_served"))
    calls: dict[Call, list[RunningSearch]] = {}
    for search in waiting:
        if search.num_waiting_tokens:
            calls.setdefault(search.demand.call, []).append(search)
    if len(calls) <= 1:
        yield waiting, math.inf
        return
    sizes = {call: sum(map(attrgetter("num_waiting_tokens"), own)) for call, own in calls.items()}
    top_priority = min(calls).priority
    smallest = min(size for call, size in sizes.items() if call.priority == top_priority)
    if step % _STEPS_BETWEEN_FREE_TURNS:
        order = sorted(calls, key=lambda call: (call.priority, calls[call][-1].last_served, sizes[call]))
    else:
        order = list(calls)
    for call in order:
        yield calls[call], max(smallest, _TOKENS_BESIDE_A_SMALL_CALL)
