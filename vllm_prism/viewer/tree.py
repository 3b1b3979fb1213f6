"""Where each trajectory of a traced search is drawn. Steps run left to right, a lane to a trajectory."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from vllm_prism.viewer.lanes import Lane

_LANE_HEIGHT = 22
_SCORE_WIDTH = 36
_TICK_GAP = 9


class Tree:
    """The layout of one search. `x` is in percent and `y` in pixels, so that no screen scales the text.

    Attributes:
        lanes: From top to bottom.
        x: For each step, from 0.
        y: For each trajectory's id.
        ticks: The steps that get a label.
        stages: Each stage's name, with its left and right edges.
        min_width: In pixels, the least at which no two scores overlap.
    """

    def __init__(self, trace: list[dict[str, Any]], lanes: dict[int, Lane]) -> None:
        self._by_id = lanes
        children = defaultdict(list)
        for lane in lanes.values():
            children[lane.parent].append(lane)

        def family(parent: int | None) -> Iterator[Lane]:
            # Later children lie nearer their parent, so that no fork crosses a lane.
            for lane in sorted(children[parent], key=lambda lane: -lane.born):
                yield lane
                yield from family(lane.id)

        self.lanes = list(family(None))
        self.y = {lane.id: (index + 0.5) * _LANE_HEIGHT for index, lane in enumerate(self.lanes)}
        self.height = len(lanes) * _LANE_HEIGHT

        # A long reply prunes within its first tenth, which an even scale would crush.
        marks = [0, *(step["step"] for step in trace if step["scores"] or "vote" in step)]
        offsets = np.cumsum([0, *(1 + math.log(b - a) / 2 for a, b in itertools.pairwise(marks))])
        places = 100 * offsets / offsets[-1]
        self.x: list[float] = np.interp(range(len(trace) + 1), marks, places).round(2).tolist()

        self.ticks = [marks[-1]]
        for mark in reversed(marks[1:-1]):
            if self.x[self.ticks[-1]] - self.x[mark] >= _TICK_GAP:
                self.ticks.append(mark)

        self.stages = []
        for name, steps in itertools.groupby(trace, key=lambda step: step["stage"]):
            numbers = [step["step"] for step in steps]
            self.stages.append((name, self.x[numbers[0] - 1], self.x[numbers[-1]]))

        scored = ([own.step for own in lane.events if own.kind in ("kept", "pruned")] for lane in self.lanes)
        gaps = (self.x[b] - self.x[a] for steps in scored for a, b in itertools.pairwise(steps))
        self.min_width = math.ceil(100 * _SCORE_WIDTH / min(gaps, default=100))

    def ancestry(self, trajectory: int) -> Iterator[tuple[Lane, int]]:
        """A trajectory's lane and each ancestor's, with the last step that leads to it."""
        lane = self._by_id[trajectory]
        yield lane, lane.fate.step
        while lane.parent is not None:
            yield self._by_id[lane.parent], lane.born
            lane = self._by_id[lane.parent]
