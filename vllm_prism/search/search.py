"""PRISM: explore widely, thin by the verifier's scores, refine the rest, and vote."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from vllm_prism.answers.extraction import Reader
from vllm_prism.answers.voting import Ballots, Vote
from vllm_prism.decoding import seeds
from vllm_prism.decoding.canvas import Canvas
from vllm_prism.decoding.denoiser import Denoiser
from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.decoding.rows import Rounds
from vllm_prism.decoding.state import DecodeState
from vllm_prism.decoding.stopping import End, StopChecker, StopParams
from vllm_prism.decoding.trajectory import Trajectory
from vllm_prism.search.branching import choose_parents, choose_remasked
from vllm_prism.search.caveats import caveats
from vllm_prism.search.quorum import Paused, has_quorum, is_settled
from vllm_prism.search.report import Candidate, SearchReport
from vllm_prism.search.request import SearchRequest
from vllm_prism.search.schedule import Schedule
from vllm_prism.search.trace import Trace
from vllm_prism.verifiers import verifier_for
from vllm_prism.verifiers.base import Hypothesis


class Outcome(NamedTuple):
    """The report, and the winner's tokens and end."""

    report: SearchReport
    tokens: list[int]
    end: End


class Search:
    """One search, for the `choice`-th of a request's `n` choices. An engine uses only its public members."""

    def __init__(
        self, model: ModelInfo, prompt: Sequence[int], request: SearchRequest, stops: StopParams, choice: int
    ) -> None:
        self._request = request
        self._settings = settings = request.settings
        self.canvas = Canvas(len(prompt), settings, model.conventions)
        self._schedule = Schedule(settings)
        self._stops = StopChecker(model.vocabulary, settings, stops, request.prefill)
        self._denoiser = Denoiser(settings, self.canvas, self._stops)
        self._verifier = verifier_for(settings)(model, request.verifier_prompt)
        self._reader = Reader(settings.task, request.question, settings.answer_pattern)
        self._trace = Trace(model.vocabulary, self.canvas.answer_start) if settings.trace else None

        blank = DecodeState(prompt, self.canvas, model.vocabulary.mask_id)
        self._unfinished = [
            Trajectory(index, seeds.derive(settings.seed or 0, choice, index), blank)
            for index in range(settings.initial_width)
        ]
        self._finished: list[Hypothesis] = []
        self._scores: list[float] = []
        self._ids = itertools.count(settings.initial_width)
        self._nfe = self._num_forks = self._num_pruned = 0

    @property
    def width(self) -> int:
        """How many trajectories are unfinished. It never grows."""
        return len(self._unfinished)

    def live_sequences(self) -> set[int | None]:
        """The KV caches that a later row may read. Any other can be freed."""
        return {trajectory.state.sequence for trajectory in self._unfinished}

    def settled_tokens(self) -> Sequence[int]:
        """What is certain of the reply so far. Only a lone trajectory is never pruned or remasked."""
        if self._settings.initial_width > 1 or not self._unfinished:
            return ()
        return self._unfinished[0].state.settled

    def start_from(self, sequence: int, num_tokens: int) -> None:
        """Begin on a KV cache that already holds the prompt's first `num_tokens` positions."""
        blank = self._unfinished[0].state
        blank.sequence, blank.num_reusable = sequence, num_tokens

    def run(self) -> Rounds[Outcome]:
        step = yield from self._explore_and_thin()
        paused, group = Paused(self._settings.quorum), self._unfinished
        while True:
            yield from self._refine(group, step, paused)
            vote = yield from self._vote()
            if not self._unfinished or is_settled(vote, self._scores, self.width, self._settings):
                break
            step, group = paused.resume()
        self._num_pruned += len(self._unfinished)
        self._unfinished = []

        winner = self._finished[vote.index]
        return Outcome(self._report(vote), winner.trajectory.state.settled.tolist(), winner.end)

    def _explore_and_thin(self) -> Rounds[int]:
        """Step all trajectories together until none is left to prune. Returns the last step taken."""
        step, last_prune = 0, None
        while self.width > self._settings.final_width:
            step += 1
            target = self._schedule.prune_target(step, self.width, last_prune)
            yield from self._step(self._unfinished, step, look_ahead=target is not None)
            if target is not None and self.width > target:
                yield from self._thin(step, target)
                last_prune = step
        return step

    def _refine(self, group: list[Trajectory], step: int, paused: Paused) -> Rounds[None]:
        """Finish all of the group that a quorum does not pause, and score the new candidates."""
        while group := paused.narrow([trajectory for trajectory in group if not trajectory.state.end], step):
            step += 1
            yield from self._step(group, step, look_ahead=False)
        unscored = self._finished[len(self._scores) :]
        self._scores += yield from self._verifier.score(unscored, step=0)

    def _step(self, moving: list[Trajectory], step: int, look_ahead: bool) -> Rounds[None]:
        yield from self._denoiser.step(moving, step, self._schedule.threshold(step), look_ahead)
        self._nfe += len(moving)
        if ended := [trajectory for trajectory in moving if trajectory.state.end]:
            self._finished += self._hypotheses(ended)
            self._unfinished = [trajectory for trajectory in self._unfinished if not trajectory.state.end]
        if self._trace:
            self._trace.stepped(step, self._schedule.stage(step), moving)

    def _thin(self, step: int, target: int) -> Rounds[None]:
        """Keep the best few, and fork them back up to `target`."""
        hypotheses = self._hypotheses(self._unfinished)
        scores = yield from self._verifier.score(hypotheses, step)
        for trajectory, score in zip(self._unfinished, scores, strict=True):
            trajectory.score = score
        ranked = sorted(self._unfinished, key=lambda trajectory: -trajectory.score)
        survivors = ranked[: min(self._settings.survivors, target)]
        self._num_pruned += len(ranked) - len(survivors)
        if self._trace:
            self._trace.scored(hypotheses, scores, survivors)

        self._unfinished = survivors[:]
        for parent in choose_parents(survivors, target, self._settings):
            self._fork(parent, step)

    def _fork(self, parent: Trajectory, step: int) -> None:
        seed = seeds.derive(parent.seed, step, self.width)
        child = Trajectory(next(self._ids), seed, parent.state.copy(), parent.score)
        remasked = choose_remasked(child, self._settings)
        child.state.remask([self.canvas.answer_start + offset for offset in remasked])
        self._unfinished.append(child)
        self._num_forks += 1
        if self._trace:
            self._trace.forked(parent, child, remasked)

    def _hypotheses(self, trajectories: list[Trajectory]) -> list[Hypothesis]:
        answers = {}
        for state in {trajectory.state for trajectory in trajectories}:
            answer = state.settled if state.end else state.guess()
            end = state.end or self._stops.find(answer) or End(len(answer), "length")
            answers[state] = self._stops.text(answer, end), end
        return [Hypothesis(trajectory, *answers[trajectory.state]) for trajectory in trajectories]

    def _vote(self) -> Rounds[Vote]:
        """A user's pattern, and algebra, can take longer than a step should wait."""
        if self._reader.pattern:
            return (yield lambda: self._count(self._ballots()))
        ballots = self._ballots()
        if ballots.need_helper():
            return (yield lambda: self._count(ballots))
        return self._count(ballots)

    def _ballots(self) -> Ballots:
        texts = [self._request.prefill + hypothesis.text for hypothesis in self._finished]
        are_cut_off = [hypothesis.end.cause == "length" for hypothesis in self._finished]
        return Ballots(self._reader, texts, are_cut_off)

    def _count(self, ballots: Ballots) -> Vote:
        scores, settings = self._scores, self._settings
        return ballots.count(scores, settings.vote, lambda members: has_quorum(members, scores, settings))

    def _report(self, vote: Vote) -> SearchReport:
        candidates = [
            Candidate(trajectory.id, text, answer, score, end.finish_reason)
            for (trajectory, text, end), answer, score in zip(
                self._finished, vote.answers, self._scores, strict=True
            )
        ]
        return SearchReport(
            answer=vote.answer,
            candidates=candidates,
            winner=vote.index,
            votes=vote.votes,
            agreement=vote.agreement,
            distinct=len({candidate.text for candidate in candidates}),
            nfe=self._nfe,
            verifier_calls=self._verifier.num_calls,
            computed_tokens=self._denoiser.num_computed_tokens + self._verifier.num_computed_tokens,
            forks=self._num_forks,
            pruned=self._num_pruned,
            settings=self._settings.model_dump(mode="json"),
            notes=[*self._request.notes, *vote.notes, *caveats(candidates, vote, self._settings)],
            trace=self._trace.steps if self._trace else None,
        )
