"""A step-by-step record of a search, for `trace=True`."""

from statistics import fmean
from typing import Any

from vllm_prism.decoding.canvas import HOLE, Canvas
from vllm_prism.decoding.trajectory import Trajectory
from vllm_prism.decoding.vocabulary import Vocabulary
from vllm_prism.verifiers.base import Hypothesis


class Trace:
    """Positions here count from the start of the answer. docs/settings.md describes the entries."""

    def __init__(self, vocabulary: Vocabulary, canvas: Canvas) -> None:
        self._vocabulary = vocabulary
        self._start = canvas.answer_start
        in_answer = enumerate(canvas.layout[: canvas.answer_end - canvas.answer_start])
        self._fixed = [[offset, vocabulary.spell([token])] for offset, token in in_answer if token != HOLE]
        self.steps: list[dict[str, Any]] = []

    def stepped(self, stage: str, moved: list[Trajectory]) -> None:
        entries = [self._entry(trajectory) for trajectory in moved]
        summary: dict[str, Any] = {"step": len(self.steps) + 1, "stage": stage, "width": len(moved)}
        if self._fixed and not self.steps:
            summary["fixed"] = self._fixed
        entropy = fmean(entry["entropy"] for entry in entries)
        self.steps.append(summary | {"entropy": entropy, "trajectories": entries, "scores": [], "forks": []})

    def scored(self, hypotheses: list[Hypothesis], scores: list[float], kept: list[Trajectory]) -> None:
        self.steps[-1]["scores"] = [
            {"id": trajectory.id, "text": text, "score": score, "kept": trajectory in kept}
            for (trajectory, text, *_), score in zip(hypotheses, scores, strict=True)
        ]

    def forked(self, parent: Trajectory, child: Trajectory, remasked: list[int]) -> None:
        self.steps[-1]["forks"].append({"parent": parent.id, "child": child.id, "remasked": remasked})

    def _entry(self, trajectory: Trajectory) -> dict[str, Any]:
        state, spell = trajectory.state, self._vocabulary.spell
        num_masks = state.last_prediction.num_sampled
        return {
            "id": trajectory.id,
            "entropy": sum(state.last_prediction.entropies[:num_masks]) / num_masks,
            "commits": [
                [position - self._start, spell([state.tokens[position]])] for position in state.changed
            ],
            "finished": state.end is not None,
        }
