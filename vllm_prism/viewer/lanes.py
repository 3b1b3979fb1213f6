"""A trace, regrouped by trajectory."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm_prism.search.report import SearchReport


class Event(NamedTuple):
    """What befell a trajectory after a step.

    Attributes:
        kind: "forked", "kept", "pruned", "paused", "resumed", "never-resumed" or "finished".
    """

    step: int
    kind: str
    reason: str = ""
    score: float | None = None


@dataclass
class Span:
    """The steps after `start`, up to `end`, in which a trajectory is "running", "waiting" or "paused"."""

    kind: str
    start: int
    end: int


@dataclass
class Lane:
    """One trajectory, from the step after which it was born to its last event."""

    id: int
    parent: int | None = None
    born: int = 0
    events: list[Event] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)

    @property
    def fate(self) -> Event:
        return self.events[-1]

    def to_dict(self) -> dict[str, Any]:
        events, spans = [event._asdict() for event in self.events], list(map(vars, self.spans))
        return vars(self) | {"events": events, "spans": spans}

    def spend(self, step: int, has_moved: bool) -> None:
        is_paused = self.events and self.events[-1].kind == "paused"
        kind = "running" if has_moved else "paused" if is_paused else "waiting"
        if self.spans and self.spans[-1].kind == kind:
            self.spans[-1].end = step
        else:
            self.spans.append(Span(kind, step - 1, step))


def read_lanes(report: SearchReport) -> dict[int, Lane]:
    trace = report.trace or []
    candidates = {candidate.id: candidate for candidate in report.candidates}
    lanes = {entry["id"]: Lane(entry["id"]) for entry in trace[0]["trajectories"]}
    for step in trace:
        number, moved = step["step"], {entry["id"] for entry in step["trajectories"]}
        for lane in lanes.values():
            if not lane.events or lane.fate.kind not in ("pruned", "finished"):
                lane.spend(number, lane.id in moved)
        for entry in step["trajectories"]:
            if entry["finished"]:
                candidate = candidates[entry["id"]]
                reason = "cut off at max_tokens" if candidate.finish_reason == "length" else ""
                lanes[candidate.id].events.append(Event(number, "finished", reason, candidate.score))
        for entry in step["scores"]:
            kind = "kept" if entry["kept"] else "pruned"
            lanes[entry["id"]].events.append(Event(number, kind, entry["reason"], entry["score"]))
        for fork in step["forks"]:
            lanes[fork["child"]] = Lane(fork["child"], fork["parent"], number, [Event(number, "forked")])
        for key in ("paused", "resumed", "never_resumed"):
            for entry in step.get(key, ()):
                lanes[entry["id"]].events.append(Event(number, key.replace("_", "-"), entry["reason"]))
    return lanes
