"""How searches divide the pool of KV pages, and the places among `max_num_seqs`.

The first running search of a call is its *lead*, and the others *follow*. Leads are served first, so a call
of many prompts or choices fills only the room that no other call has a use for.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from vllm_prism.decoding.canvas import Canvas
from vllm_prism.engine.attention.pages import PAGE_SIZE, pages_for


class Call(NamedTuple):
    """The searches that were asked for together, at one priority."""

    priority: int
    id: str


@dataclass(eq=False, slots=True)
class Demand:
    """The pages that a search can use now.

    Attributes:
        width: How many KV caches.
        length: The positions in the longest so far.
        least_pages: The pages of one.
        num_private: How many of those it can't share with the others.
        num_pages: The pages of all.
    """

    call: Call
    width: int
    length: int
    least_pages: int
    num_private: int
    num_pages: int

    @classmethod
    def of(cls, call: Call, canvas: Canvas, width: int, length: int) -> "Demand":
        total = pages_for(length) if canvas.keeps_pages and width else 0
        # Pages that no row rewrites stay shared: a block-causal cache's first, a bidirectional one's last.
        if canvas.block_causal:
            private = max(0, total - canvas.num_frozen // PAGE_SIZE)
        elif length == canvas.first_length:
            private = min(total, pages_for(length - canvas.num_frozen))
        else:
            private = total
        return cls(call, width, length, total, private, total + (width - 1) * private)

    def width_within(self, num_pages: int) -> int:
        if num_pages >= self.num_pages:
            return self.width
        return 1 + (num_pages - self.least_pages) // self.num_private


class Shares:
    """The pool, and the demands of the running searches in the order that those started."""

    def __init__(self, num_pages: int, max_running: int, running: Iterable[Demand]) -> None:
        self._num_pages = num_pages
        self._max_running = max_running
        self._leads: dict[Call, Demand] = {}
        self._followers: list[Demand] = []
        self._num_wanted = self._num_claimed = 0
        for demand in running:
            self.add(demand)

    def add(self, demand: Demand) -> None:
        self._num_wanted += demand.num_pages
        if demand.call in self._leads:
            self._followers.append(demand)
        else:
            self._leads[demand.call] = demand
            self._num_claimed += self._claim(demand)

    def would_lead(self, demand: Demand) -> bool:
        return demand.call not in self._leads

    def has_room_for(self, demand: Demand) -> bool:
        """A follower needs room that is unused. A lead may take that of followers, unless they outrank it."""
        num_running = len(self._leads) + len(self._followers)
        if num_running < self._max_running and self._num_wanted + demand.num_pages <= self._num_pages:
            return True
        if not self.would_lead(demand):
            return False
        outranking = [own.num_pages for own in self._followers if own.call.priority < demand.call.priority]
        num_claimed = self._num_claimed + sum(outranking) + self._claim(demand)
        return len(self._leads) + len(outranking) < self._max_running and num_claimed <= self._num_pages

    def divide(self) -> dict[Demand, int]:
        """How many KV caches each has room for. One that is left out must stop for now."""
        by_priority = attrgetter("call.priority")
        leads = sorted(self._leads.values(), key=by_priority)
        ranked = [*leads, *sorted(self._followers, key=by_priority)][: self._max_running]
        offers = [(lead, self._claim(lead)) for lead in leads] + [(own, own.num_pages) for own in ranked]
        granted: dict[Demand, int] = {}
        left = self._num_pages
        for demand, num_asked in offers:
            left += granted.get(demand, 0)
            if left >= demand.least_pages:
                granted[demand] = min(num_asked, left)
                left -= granted[demand]
        return {demand: demand.width_within(num_pages) for demand, num_pages in granted.items()}

    def _claim(self, lead: Demand) -> int:
        """What a lead keeps when others come. A wide one leaves room for small ones, but not for its like."""
        return min(lead.num_pages, max(lead.least_pages, self._num_pages // 2 + 1))
