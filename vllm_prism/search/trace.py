"""A step-by-step record of a search, for `trace=True`."""

from statistics import fmean
from typing import Any

from vllm_prism.search.scorer import Hypothesis
from vllm_prism.search.trajectory import Trajectory
from vllm_prism.search.vocabulary import Vocabulary


class Trace:
    """Positions here count from the start of the answer. docs/settings.md describes the entries."""

    def __init__(self, vocabulary: Vocabulary, answer_start: int) -> None:
        self._vocabulary = vocabulary
        self._start = answer_start
        self.steps: list[dict[str, Any]] = []

    def stepped(self, step: int, stage: str, moved: list[Trajectory]) -> None:
        entries: list[dict[str, Any]] = [
            {
                "id": t.name,
                "entropy": t.draft.forecast.entropy,
                "commits": [
                    [p - self._start, self._vocabulary.spell([t.draft.tokens[p]])] for p in t.draft.changed
                ],
                "finished": t.draft.end is not None,
            }
            for t in moved
        ]
        summary = {"step": step, "stage": stage, "width": len(moved)}
        entropy = fmean(entry["entropy"] for entry in entries)
        self.steps.append(summary | {"entropy": entropy, "trajectories": entries, "scores": [], "forks": []})

    def scored(self, hypotheses: list[Hypothesis], scores: list[float], kept: list[Trajectory]) -> None:
        self.steps[-1]["scores"] = [
            {"id": h.trajectory.name, "text": h.text, "score": score, "kept": h.trajectory in kept}
            for h, score in zip(hypotheses, scores, strict=True)
        ]

    def forked(self, parent: Trajectory, child: Trajectory, remasked: list[int]) -> None:
        positions = [position - self._start for position in remasked]
        self.steps[-1]["forks"].append({"parent": parent.name, "child": child.name, "remasked": positions})
