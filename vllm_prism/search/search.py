"""PRISM: explore widely, thin by the verifier's scores, refine the rest, and vote."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from vllm_prism.answers.extraction import Reader
from vllm_prism.answers.voting import Ballots, Vote
from vllm_prism.decoding import seeds
from vllm_prism.decoding.canvas import Canvas
from vllm_prism.decoding.constraint import Constraint, MatcherFactory
from vllm_prism.decoding.denoiser import Denoiser
from vllm_prism.decoding.editing import EditingState
from vllm_prism.decoding.kv_cache import KVCache
from vllm_prism.decoding.logit_edits import LogitRules
from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.decoding.rows import Rounds
from vllm_prism.decoding.run_ahead import Outlook, RunAhead
from vllm_prism.decoding.state import DecodeState
from vllm_prism.decoding.stopping import End, StopChecker, StopParams
from vllm_prism.decoding.trajectory import Trajectory
from vllm_prism.search.branching import choose_parents, choose_remasked, choose_survivors
from vllm_prism.search.caveats import caveats
from vllm_prism.search.quorum import Paused, has_quorum, is_settled, most_at_once, next_wave_width
from vllm_prism.search.report import Candidate, SearchReport
from vllm_prism.search.request import SearchRequest
from vllm_prism.search.schedule import Step, is_worth_a_prune, schedule_for
from vllm_prism.search.trace import Trace
from vllm_prism.verifiers import verifier_for
from vllm_prism.verifiers.base import Hypothesis


class Outcome(NamedTuple):
    """The report, and the winner's state and end."""

    report: SearchReport
    state: DecodeState
    end: End


class Search:
    """One search, for the `choice`-th of a request's `n` choices. An engine uses only its public members."""

    def __init__(
        self,
        model: ModelInfo,
        prompt: Sequence[int],
        request: SearchRequest,
        stops: StopParams,
        choice: int,
        new_matcher: MatcherFactory | None = None,
    ) -> None:
        self._request = request
        self._new_matcher = new_matcher
        self._settings = settings = request.settings
        self.canvas = Canvas(len(prompt), settings, model.conventions, request.layout)
        self._schedule = schedule_for(settings, self.canvas)
        self._paused = Paused(settings.quorum)
        self._stops = StopChecker(
            model.vocabulary, settings, stops, request.prefill, bool(request.layout), bool(new_matcher)
        )
        end_ids = [*model.vocabulary.end_ids, *stops.stop_token_ids]
        rules = LogitRules(
            model.num_logits, stops.logit_bias, stops.allowed_token_ids, end_ids, stops.min_tokens
        )
        self._denoiser = Denoiser(settings, self.canvas, self._stops, rules)
        self._run_ahead = RunAhead(self._denoiser, self.canvas, settings.initial_width)
        self._to_the_prune = Outlook(self._schedule.goes_on_unpruned, may_pause=settings.quorum > 0)
        self._to_the_end = self._to_the_prune._replace(may_go_on=lambda state: True)
        self._verifier = verifier_for(settings, model)(model, request.verifier_prompt)
        self._reader = Reader(settings.task, request.question, settings.answer_pattern, request.is_verbatim)
        self._trace = Trace(model.vocabulary, self.canvas, settings) if settings.trace else None
        if self._trace:
            self._paused.on_pause = self._trace.paused

        blank = DecodeState(prompt, self.canvas, model.vocabulary.mask_id)
        if settings.edit_threshold is not None:
            blank = EditingState(prompt, self.canvas, model.vocabulary.mask_id, settings.max_edit_steps)
        self._unfinished = [
            Trajectory(index, seeds.derive(settings.seed or 0, choice, index), blank)
            for index in range(settings.initial_width)
        ]
        self._unfinished[0].is_greedy = settings.with_greedy and settings.initial_width > 1 and choice == 0
        self._finished: list[Hypothesis] = []
        self._scores: list[float] = []
        self._ids = itertools.count(settings.initial_width)
        self._nfe = self._num_forks = self._num_pruned = 0

    @property
    def width(self) -> int:
        """How many KV caches it can use at once."""
        return most_at_once(len(self._unfinished), self._paused.wave_width, self._settings)

    def limit_caches(self, max_caches: int | None) -> None:
        """Order its work for an engine that can hold only so many. That changes no result."""
        self._run_ahead.max_caches = max_caches

    def live_caches(self) -> set[KVCache | None]:
        """Those that a later row may read. Any other can be freed."""
        return self._run_ahead.live_caches(self._unfinished)

    def certain_state(self) -> DecodeState | None:
        """One whose settled tokens are sure to be the reply's. Only a lone one is never pruned."""
        return self._unfinished[0].state if self._settings.initial_width == 1 and self._unfinished else None

    def start_from_prefix(self, num_tokens: int) -> KVCache:
        """Begin on a KV cache that already holds the prompt's first `num_tokens` positions."""
        blank = self._unfinished[0].state
        blank.cache, blank.num_reusable = KVCache.of_prefix(blank.tokens[:num_tokens]), num_tokens
        return blank.cache

    def run(self) -> Rounds[Outcome]:
        wave = self._unfinished
        if new_matcher := self._new_matcher:
            self._denoiser.constraint = Constraint((yield lambda: [new_matcher() for _ in wave]))
        while True:
            wave = yield from self._explore_and_thin(wave)
            yield from self._refine(wave)
            vote = yield from self._vote()
            if self._trace:
                self._trace.wave_ended(vote, self._scores, self._unfinished)
            if not self._unfinished or is_settled(vote, self._scores, len(self._unfinished), self._settings):
                break
            are_cut_off = all(hypothesis.end.cause == "length" for hypothesis in self._finished)
            wave = self._paused.resume(next_wave_width(vote, self._scores, are_cut_off, self._settings))
            if self._trace:
                self._trace.resumed(wave, self._paused.wave_width)
        if self._trace:
            self._trace.stopped(self._unfinished)
        self._num_pruned += len(self._unfinished)
        self._unfinished = []

        winner = self._finished[vote.index]
        return Outcome(self._report(vote), winner.trajectory.state, winner.end)

    def _explore_and_thin(self, wave: list[Trajectory]) -> Rounds[list[Trajectory]]:
        """Step a wave until no prune awaits it, and return what is left of it."""
        while wave and (step := self._schedule.plan(wave)):
            yield from self._step(step)
            if step.target is not None:
                kept = yield from self._thin(_unfinished(step.moving), step.target)
                wave = _replaced(wave, step.moving, kept)
            wave = _unfinished(wave)
            if self.width < len(self._unfinished):
                wave = self._paused.narrow(wave)
        return wave

    def _refine(self, wave: list[Trajectory]) -> Rounds[None]:
        """Finish all of a wave that a quorum does not pause, and score the new candidates."""
        while wave := self._paused.narrow(wave):
            if (yield from self._step(Step(wave, "refine"))):
                wave = _unfinished(wave)
        unscored = self._finished[len(self._scores) :]
        self._scores += yield from self._verifier.score(unscored, step=0)

    def _step(self, step: Step) -> Rounds[bool]:
        """Returns whether any trajectory finished."""
        settings = self._settings
        is_refining = step.stage == "refine"
        threshold = settings.commit_threshold if is_refining or settings.early_commit == "always" else 1
        outlook = self._to_the_end if is_refining else self._to_the_prune
        yield from self._run_ahead.step(step.moving, threshold, step.target is not None, outlook)
        self._nfe += len(step.moving)
        if ended := [trajectory for trajectory in step.moving if trajectory.state.end]:
            self._finished += self._hypotheses(ended)
            self._unfinished = _unfinished(self._unfinished)
        if self._trace:
            self._trace.stepped(step.stage, step.moving)
        return ended != []

    def _thin(self, rivals: list[Trajectory], target: int) -> Rounds[list[Trajectory]]:
        """Keep the best, and fork them to replace the others. Returns the survivors and their children."""
        settings = self._settings
        if not is_worth_a_prune(len(rivals), target, settings):
            return rivals
        step = rivals[0].state.num_steps
        hypotheses = self._hypotheses(rivals)
        scores = yield from self._verifier.score(hypotheses, step)
        for trajectory, score in zip(rivals, scores, strict=True):
            trajectory.score = score
        cut = choose_survivors(rivals, target, settings)
        survivors = cut.ranked[: cut.num_kept]
        self._num_pruned += len(rivals) - len(survivors)
        if self._trace:
            self._trace.scored(hypotheses, cut)

        # Where trajectories wait their turn, a quorum of them is all that a wave needs.
        width = target if len(rivals) > target else min(len(rivals), settings.quorum)
        kept = survivors[:]
        for parent in choose_parents(survivors, width, settings):
            kept.append(self._fork(parent, len(kept)))
        self._unfinished = _replaced(self._unfinished, rivals, kept)
        return kept

    def _fork(self, parent: Trajectory, place: int) -> Trajectory:
        seed = seeds.derive(parent.seed, parent.state.num_steps, place)
        child = Trajectory(next(self._ids), seed, parent.state.copy(), parent.score)
        remasked = choose_remasked(child, self._settings, is_constrained=bool(self._new_matcher))
        child.state.remask([self.canvas.answer_start + offset for offset in remasked])
        self._num_forks += 1
        if self._trace:
            self._trace.forked(parent, child, remasked)
        return child

    def _hypotheses(self, trajectories: list[Trajectory]) -> list[Hypothesis]:
        answers = {}
        for state in {trajectory.state for trajectory in trajectories}:
            answer = state.settled if state.end else state.guess()
            end = state.end or self._stops.find(answer) or End(len(answer), "length")
            # The paper's window shows the verifier a beginning as it stands.
            is_cut_short = end.cause == "length" and end.length < self._settings.max_tokens
            is_beginning = is_cut_short and self.canvas.block_causal and self._settings.prune_at == "block"
            answers[state] = self._stops.text(answer, end), end, is_beginning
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
        return Ballots(self._reader, texts, are_cut_off, must_be_whole=bool(self._new_matcher))

    def _count(self, ballots: Ballots) -> Vote:
        scores, settings = self._scores, self._settings
        rules = scores, settings.vote, functools.partial(has_quorum, scores=scores, settings=settings)
        vote = ballots.count(*rules)
        if self._trace:
            self._trace.voted(vote, self._finished, *ballots.finalists(vote, *rules))
        return vote

    def _report(self, vote: Vote) -> SearchReport:
        candidates = [
            Candidate(trajectory.id, text, answer, score, end.finish_reason)
            for (trajectory, text, end, _), answer, score in zip(
                self._finished, vote.answers, self._scores, strict=True
            )
        ]
        if self._settings.details:
            for candidate, hypothesis in zip(candidates, self._finished, strict=True):
                state = hypothesis.trajectory.state
                candidate.token_ids, candidate.logprobs = state.settled.tolist(), state.logprobs()
                candidate.steps = state.commit_steps[: hypothesis.end.length].tolist()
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
            settings=self._settings.model_dump(mode="json", exclude={"verifier_data"}),
            notes=[*self._request.notes, *vote.notes, *caveats(candidates, vote, self._settings)],
            trace=self._trace.steps if self._trace else None,
        )


def _unfinished(trajectories: list[Trajectory]) -> list[Trajectory]:
    return [trajectory for trajectory in trajectories if not trajectory.state.end]


def _replaced(
    trajectories: list[Trajectory], old: list[Trajectory], new: list[Trajectory]
) -> list[Trajectory]:
    gone = set(old)
    return [trajectory for trajectory in trajectories if trajectory not in gone] + new
