"""Where each trajectory of a traced search is drawn. Steps run left to right, a lane to a trajectory."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from vllm_prism.search.report import SearchReport

WIDTH = 600
_LEFT, _RIGHT, _TOP = 34, 150, 52
_LANE_HEIGHT = 21
_BEND = 12


class Score(NamedTuple):
    step: int
    value: float
    kept: bool


@dataclass
class Lane:
    """One trajectory, from the step after which it was born to its last."""

    id: int
    parent: "Lane | None" = None
    born: int = 0
    last: int = 0
    scores: list[Score] = field(default_factory=list)
    y: float = 0


class Tree:
    """The layout of one search.

    Attributes:
        lanes: From top to bottom.
        x: For each step, from 0.
        ticks: The steps that get a label.
        stages: Each stage's name, with its left and right edges.
    """

    def __init__(self, report: SearchReport) -> None:
        trace = report.trace or []
        lanes = {entry["id"]: Lane(entry["id"]) for entry in trace[0]["trajectories"]}
        for step in trace:
            number = step["step"]
            for entry in step["trajectories"]:
                lanes[entry["id"]].last = number
            for entry in step["scores"]:
                lanes[entry["id"]].scores.append(Score(number, entry["score"], entry["kept"]))
            for fork in step["forks"]:
                lanes[fork["child"]] = Lane(fork["child"], lanes[fork["parent"]], number, number)

        children = defaultdict(list)
        for lane in lanes.values():
            children[lane.parent.id if lane.parent else None].append(lane)

        def family(parent: int | None) -> Iterator[Lane]:
            # Later children lie nearer their parent, so that no fork crosses a lane.
            for lane in sorted(children[parent], key=lambda lane: -lane.born):
                yield lane
                yield from family(lane.id)

        self.lanes = list(family(None))
        for index, lane in enumerate(self.lanes):
            lane.y = _TOP + index * _LANE_HEIGHT
        self.height = _TOP + len(lanes) * _LANE_HEIGHT

        # A long reply prunes within its first tenth, which an even scale would crush.
        last = trace[-1]["step"]
        self.ticks = sorted({0, last, *(step["step"] for step in trace if step["scores"])})
        offsets = np.cumsum([0, *(1 + math.log(b - a) / 2 for a, b in itertools.pairwise(self.ticks))])
        places = _LEFT + offsets / offsets[-1] * (WIDTH - _LEFT - _RIGHT)
        self.x: list[float] = np.interp(range(last + 1), self.ticks, places).round(1).tolist()

        self.stages = []
        for name, steps in itertools.groupby(trace, key=lambda step: step["stage"]):
            numbers = [step["step"] for step in steps]
            self.stages.append((name, self.x[numbers[0] - 1], self.x[numbers[-1]]))

    def path(self, lane: Lane, until: int) -> str:
        """An SVG path from a lane's start, or from its parent's lane, to step `until`."""
        start, end = self.x[lane.born], self.x[until]
        if lane.parent is None:
            return f"M{start} {lane.y} H{end}"
        return (
            f"M{start} {lane.parent.y} V{lane.y - _BEND} q0 {_BEND} {min(_BEND, end - start)} {_BEND} H{end}"
        )

    def ancestry(self, trajectory: int) -> str:
        """An SVG path from the first step to a trajectory's last, through its ancestors."""
        lane = next(lane for lane in self.lanes if lane.id == trajectory)
        paths = [self.path(lane, lane.last)]
        while lane.parent:
            paths.append(self.path(lane.parent, lane.born))
            lane = lane.parent
        return " ".join(paths)
