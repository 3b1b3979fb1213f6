"""A step-by-step record of a search, for `trace=True`."""

from statistics import fmean
from typing import Any

from vllm_prism.answers.voting import Criteria, Vote
from vllm_prism.config.settings import Settings
from vllm_prism.decoding.canvas import HOLE, Canvas
from vllm_prism.decoding.trajectory import Trajectory
from vllm_prism.decoding.vocabulary import Vocabulary
from vllm_prism.search import reasons
from vllm_prism.search.branching import Cut
from vllm_prism.verifiers.base import Hypothesis


class Trace:
    """Positions here count from the start of the answer. docs/trace.md describes the entries."""

    def __init__(self, vocabulary: Vocabulary, canvas: Canvas, settings: Settings) -> None:
        self._settings = settings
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

    def scored(self, hypotheses: list[Hypothesis], cut: Cut) -> None:
        ranks = {trajectory: rank for rank, trajectory in enumerate(cut.ranked)}
        self.steps[-1]["scores"] = [
            {
                "id": trajectory.id,
                "text": text,
                "score": trajectory.score,
                "kept": ranks[trajectory] < cut.num_kept,
                "reason": reasons.for_prune(cut, ranks[trajectory], self._settings),
            }
            for trajectory, text, *_ in hypotheses
        ]

    def forked(self, parent: Trajectory, child: Trajectory, remasked: list[int]) -> None:
        self.steps[-1]["forks"].append({"parent": parent.id, "child": child.id, "remasked": remasked})

    def paused(self, ranked: list[list[Trajectory]], wave_width: int) -> None:
        for rank in range(wave_width, len(ranked)):
            self._add("paused", ranked[rank], reasons.for_pause(ranked, rank, wave_width))

    def resumed(self, wave: list[Trajectory], wave_width: int) -> None:
        self._add("resumed", wave, reasons.for_resuming(wave_width, "paused" in self.steps[-1]))

    def voted(
        self, vote: Vote, finished: list[Hypothesis], answers: list[Criteria], replies: list[Criteria]
    ) -> None:
        ids = [hypothesis.trajectory.id for hypothesis in finished]
        self.steps[-1]["vote"] = {
            "groups": [[ids[index] for index in group] for group in vote.groups],
            "answer_reason": reasons.for_answer(answers, vote.task),
            "reply_reason": reasons.for_reply(replies, [ids[index] for index in vote.ranking]),
        }

    def wave_ended(self, vote: Vote, scores: list[float], paused: list[Trajectory]) -> None:
        self.steps[-1]["vote"]["standing"] = reasons.for_standing(vote, scores, len(paused), self._settings)

    def stopped(self, paused: list[Trajectory]) -> None:
        if paused:
            self._add("never_resumed", paused, f"the search stopped: {self.steps[-1]['vote']['standing']}")

    def _add(self, decision: str, trajectories: list[Trajectory], reason: str) -> None:
        entries = self.steps[-1].setdefault(decision, [])
        entries += [{"id": trajectory.id, "reason": reason} for trajectory in trajectories]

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
