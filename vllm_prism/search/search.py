"""PRISM: explore widely, thin by the verifier's scores, refine the rest, and vote."""

import itertools
from array import array
from collections.abc import Iterator, Sequence

from vllm_prism.search import seeds, voting
from vllm_prism.search.canvas import Canvas
from vllm_prism.search.denoiser import Denoiser
from vllm_prism.search.draft import Draft
from vllm_prism.search.ending import End, Ending, Stops
from vllm_prism.search.quorum import Paused, has_quorum, is_settled
from vllm_prism.search.report import Candidate, SearchReport
from vllm_prism.search.rows import Rounds
from vllm_prism.search.schedule import Schedule
from vllm_prism.search.scorer import Hypothesis, Model, Scorer
from vllm_prism.search.settings import Settings
from vllm_prism.search.trace import Trace
from vllm_prism.search.trajectory import Trajectory


class Search:
    """One request's search. Drive `run` to its end, then `conclude`.

    Args:
        choice: Which of a request's `n` choices this is.

    Attributes:
        active: The unfinished trajectories. A sequence that none of them names can be freed.
        finished: The candidates.
    """

    def __init__(
        self, model: Model, prompt: Sequence[int], settings: Settings, stops: Stops, choice: int
    ) -> None:
        vocabulary = model.vocabulary
        self.settings = settings
        self.canvas = canvas = Canvas(len(prompt), settings, model.conventions)
        self._question, self._prefill = vocabulary.split_prompt(prompt)
        self._schedule = Schedule(settings)
        self._ending = Ending(vocabulary, settings, stops, self._prefill)
        self._denoiser = Denoiser(settings, canvas, self._schedule, self._ending)
        self._scorer = Scorer(model, settings, self._question, self._prefill)
        self._trace = Trace(vocabulary, canvas.answer_start) if settings.trace else None

        tokens = array("i", [*prompt, *[vocabulary.mask_id] * (canvas.length - len(prompt))])
        blank = Draft(tokens, canvas, vocabulary.mask_id)
        self.active = [
            Trajectory(name, seeds.derive(settings.seed or 0, choice, name), blank)
            for name in range(settings.initial_width)
        ]
        self.finished: list[Hypothesis] = []
        self._scores: list[float] = []
        self._ballots: voting.Ballots | None = None
        self._names = itertools.count(settings.initial_width)
        self._nfe = self._num_forks = self._num_pruned = 0

    def start_from(self, sequence: int, num_tokens: int) -> None:
        """Begin on a cache that already holds the prompt's first `num_tokens` positions."""
        blank = self.active[0].draft
        blank.sequence, blank.num_valid = sequence, num_tokens

    def run(self) -> Rounds[None]:
        step = yield from self._explore_and_thin()
        paused = Paused(self.settings.quorum)
        yield from self._refine(self.active, step, paused)
        while self.active and not self._is_settled():
            step, group = paused.resume()
            yield from self._refine(group, step, paused)
        self._num_pruned += len(self.active)
        self.active = []

    def _explore_and_thin(self) -> Rounds[int]:
        """Step all trajectories together until none is left to prune. Returns the last step taken."""
        step, last_prune = 0, None
        while len(self.active) > self.settings.final_width:
            step += 1
            target = self._schedule.prune_target(step, len(self.active), last_prune)
            yield from self._step(self.active, step, look_ahead=target is not None)
            if target is not None and len(self.active) > target:
                yield from self._thin(step, target)
                last_prune = step
        return step

    def _refine(self, group: list[Trajectory], step: int, paused: Paused) -> Rounds[None]:
        """Finish all of the group that a quorum does not pause, and score the new candidates."""
        while group := paused.narrow([t for t in group if not t.draft.end], step):
            step += 1
            yield from self._step(group, step, look_ahead=False)
        self._scores += yield from self._scorer.score(self.finished[len(self._scores) :], step=0)

    def _step(self, moving: list[Trajectory], step: int, look_ahead: bool) -> Rounds[None]:
        yield from self._denoiser.step(moving, step, look_ahead)
        self._nfe += len(moving)
        if ended := [trajectory for trajectory in moving if trajectory.draft.end]:
            self.finished += self._hypotheses(ended)
            self.active = [trajectory for trajectory in self.active if not trajectory.draft.end]
            self._ballots = None
        if self._trace:
            self._trace.stepped(step, self._schedule.stage(step), moving)

    def _thin(self, step: int, target: int) -> Rounds[None]:
        """Keep the best few, and fork them back up to `target`."""
        hypotheses = self._hypotheses(self.active)
        scores = yield from self._scorer.score(hypotheses, step)
        for trajectory, score in zip(self.active, scores, strict=True):
            trajectory.score = score
        survivors = sorted(self.active, key=lambda t: -t.score)[: min(self.settings.survivors, target)]
        self._num_pruned += len(self.active) - len(survivors)
        self._num_forks += target - len(survivors)
        if self._trace:
            self._trace.scored(hypotheses, scores, survivors)

        self.active = survivors[:]
        for parent in _parents(survivors, target, self.settings.branching):
            child, remasked = parent.fork(
                next(self._names), step, len(self.active), self.settings, self.canvas.answer_start
            )
            self.active.append(child)
            if self._trace:
                self._trace.forked(parent, child, remasked)

    def _is_settled(self) -> bool:
        # Expressions that only the maths helper can compare count as disagreement: the engine can't wait.
        return not self.vote_is_slow() and is_settled(
            self._vote(), self._scores, len(self.active), self.settings
        )

    def _hypotheses(self, trajectories: list[Trajectory]) -> list[Hypothesis]:
        """Their answers, with the likeliest token at each mask that is left."""
        answers = {}
        for draft in {trajectory.draft for trajectory in trajectories}:
            answer = draft.settled if draft.end else draft.guess()
            end = draft.end or self._ending.find(answer) or End(len(answer), "length")
            answers[draft] = self._ending.text(answer, end), end
        return [Hypothesis(trajectory, *answers[trajectory.draft]) for trajectory in trajectories]

    def vote_is_slow(self) -> bool:
        """Whether `conclude` would wait on the process that compares expressions."""
        return self._read_ballots().need_helper()

    def conclude(self, computed_tokens: int, notes: list[str]) -> SearchReport:
        settings, vote = self.settings, self._vote()
        candidates = [
            Candidate(
                h.trajectory.name, h.text, answer, score, "length" if h.end.cause == "length" else "stop"
            )
            for h, answer, score in zip(self.finished, vote.answers, self._scores, strict=True)
        ]
        return SearchReport(
            answer=vote.answer,
            candidates=candidates,
            winner=vote.index,
            votes=vote.votes,
            agreement=vote.agreement,
            distinct=len({candidate.text for candidate in candidates}),
            nfe=self._nfe,
            verifier_calls=self._scorer.num_calls,
            computed_tokens=computed_tokens,
            forks=self._num_forks,
            pruned=self._num_pruned,
            settings=settings.model_dump(mode="json"),
            notes=[*notes, *vote.notes, *_weaknesses(candidates, settings)],
            trace=self._trace.steps if self._trace else None,
        )

    def _vote(self) -> voting.Vote:
        scores, settings = self._scores, self.settings
        return self._read_ballots().count(
            scores, settings.vote, lambda members: has_quorum(members, scores, settings)
        )

    def _read_ballots(self) -> voting.Ballots:
        if self._ballots is None:
            texts = [self._prefill + hypothesis.text for hypothesis in self.finished]
            self._ballots = voting.Ballots(texts, self.settings.task, self._question)
        return self._ballots


def _weaknesses(candidates: list[Candidate], settings: Settings) -> Iterator[str]:
    """Why a search's vote means less than its agreement suggests."""
    if settings.initial_width > 1 and all(candidate.finish_reason == "length" for candidate in candidates):
        yield f"every candidate was cut off at max_tokens ({settings.max_tokens})"
    if len(candidates) > 1 and len({candidate.text for candidate in candidates}) == 1:
        yield "every candidate has the same text, so the vote had nothing to choose from"


def _parents(survivors: list[Trajectory], target: int, branching: str) -> Iterator[Trajectory]:
    """The parent of each new child: whichever survivor has fewest descendants for its weight."""
    weights = [t.score if branching == "by_score" and survivors[0].score else 1.0 for t in survivors]
    counts = [1] * len(survivors)
    for _ in range(target - len(survivors)):
        index = max(range(len(survivors)), key=lambda i: weights[i] / (counts[i] + 0.5))
        counts[index] += 1
        yield survivors[index]
