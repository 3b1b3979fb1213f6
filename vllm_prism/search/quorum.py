"""Finishing the most promising trajectories first, and knowing when the rest are not needed."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from itertools import chain

from vllm_prism.answers.voting import Vote
from vllm_prism.config.settings import Settings
from vllm_prism.decoding.trajectory import Trajectory


class Standing(Enum):
    """How a vote stands while some trajectories are unfinished."""

    NO_ANSWER = auto()
    OPEN = auto()
    QUORUM = auto()
    SAFE_LEAD = auto()


class Paused:
    """The trajectories that wait their turn. Those that run together are a *wave*.

    Twins, which have the same tokens, count as one: that is what they cost while they stay so.

    Attributes:
        wave_width: The most that a wave holds; 0 is no limit.
        on_pause: Given the sets of twins, most promising first, and how many of them go on.
    """

    def __init__(self, quorum: int) -> None:
        self.wave_width = quorum
        self.on_pause: Callable[[list[list[Trajectory]], int], None] | None = None
        self._waiting: list[Trajectory] = []

    def narrow(self, wave: list[Trajectory]) -> list[Trajectory]:
        """Pause the least promising of a wave that has grown too wide, and return the others."""
        if not self.wave_width or len(wave) <= self.wave_width:
            return wave
        twins: dict[bytes, list[Trajectory]] = {}
        for trajectory in wave:
            twins.setdefault(trajectory.state.tokens.tobytes(), []).append(trajectory)
        if len(twins) <= self.wave_width:
            return wave
        ranked = sorted(twins.values(), key=promise, reverse=True)
        if self.on_pause:
            self.on_pause(ranked, self.wave_width)
        self._waiting += chain.from_iterable(ranked[self.wave_width :])
        return list(chain.from_iterable(ranked[: self.wave_width]))

    def resume(self, wave_width: int) -> list[Trajectory]:
        """The next wave."""
        waiting, self._waiting, self.wave_width = self._waiting, [], wave_width
        return self.narrow(waiting)


def most_at_once(num_unfinished: int, wave_width: int, settings: Settings) -> int:
    """How many trajectories, with twins counted as one, may take a step together."""
    # To leave the best K of N, a prune must see them all.
    if wave_width and num_unfinished <= settings.final_width:
        return min(num_unfinished, wave_width)
    return num_unfinished


def promise(twins: list[Trajectory]) -> tuple[float, float]:
    """The verifier's score, if there was a prune, and then how likely the tokens were."""
    return twins[0].score or 0, twins[0].state.log_probability()


def has_quorum(members: Sequence[int], scores: Sequence[float], settings: Settings) -> bool:
    """Whether `quorum` of these candidates are accepted, by scoring `quorum_score` or more."""
    return _num_accepted(members, scores, settings) >= settings.quorum


def is_settled(vote: Vote, scores: Sequence[float], num_unfinished: int, settings: Settings) -> bool:
    """Whether a quorum of accepted candidates backs the winner, or the unfinished could not unseat it."""
    return standing(vote, scores, num_unfinished, settings) in (Standing.QUORUM, Standing.SAFE_LEAD)


def standing(vote: Vote, scores: Sequence[float], num_unfinished: int, settings: Settings) -> Standing:
    if not vote.groups:
        return Standing.NO_ANSWER
    winners, *rivals = vote.groups
    if has_quorum(winners, scores, settings):
        return Standing.QUORUM
    if _most_accepted(rivals, scores, settings) + num_unfinished >= settings.quorum:
        return Standing.OPEN
    # A candidate adds at most 1 to a count, or to a sum of scores.
    lead, runner_up = [*vote.votes.values(), 0][:2]
    is_safe = settings.vote != "best" and vote.task != "prose" and lead - runner_up > num_unfinished
    return Standing.SAFE_LEAD if is_safe else Standing.OPEN


def next_wave_width(vote: Vote, scores: Sequence[float], are_cut_off: bool, settings: Settings) -> int:
    """As many as could complete a quorum; but waves grow, so that a hard question takes few of them."""
    # Free prose never agrees, so it gains nothing by waiting. A cut-off first wave may only look like it.
    if vote.task == "prose" and not (are_cut_off and len(scores) <= settings.quorum):
        return settings.initial_width
    return max(settings.quorum - _most_accepted(vote.groups, scores, settings), len(scores) // 2, 1)


def _most_accepted(groups: Sequence[Sequence[int]], scores: Sequence[float], settings: Settings) -> int:
    return max((_num_accepted(members, scores, settings) for members in groups), default=0)


def _num_accepted(members: Sequence[int], scores: Sequence[float], settings: Settings) -> int:
    return sum(scores[index] >= settings.quorum_score for index in members)
