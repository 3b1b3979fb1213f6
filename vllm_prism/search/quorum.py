"""Finishing the most promising trajectories first, and knowing when the rest are not needed."""

from collections.abc import Sequence
from itertools import chain

from vllm_prism.answers.voting import Vote
from vllm_prism.config.settings import Settings
from vllm_prism.decoding.trajectory import Trajectory


class Paused:
    """The trajectories that wait their turn, in groups that have taken the same number of steps."""

    def __init__(self, quorum: int) -> None:
        self._quorum = quorum
        self._groups: list[tuple[int, list[list[Trajectory]]]] = []

    def narrow(self, trajectories: list[Trajectory], step: int) -> list[Trajectory]:
        """Pause all but the `quorum` most promising, and return those.

        Twins, which have the same tokens, count as one: that is what they cost while they stay so.
        """
        if not self._quorum or len(trajectories) <= self._quorum:
            return trajectories
        twins: dict[bytes, list[Trajectory]] = {}
        for trajectory in trajectories:
            twins.setdefault(trajectory.state.tokens.tobytes(), []).append(trajectory)
        ranked = sorted(twins.values(), key=_promise, reverse=True)
        if rest := ranked[self._quorum :]:
            self._groups.append((step, rest))
        return list(chain.from_iterable(ranked[: self._quorum]))

    def resume(self) -> tuple[int, list[Trajectory]]:
        """Take out the group with the most promising trajectory. Returns its step, too."""
        best = max(range(len(self._groups)), key=lambda index: _promise(self._groups[index][1][0]))
        step, ranked = self._groups.pop(best)
        return step, list(chain.from_iterable(ranked))


def _promise(twins: list[Trajectory]) -> tuple[float, float]:
    """The verifier's score, if there was a prune, and then how likely the tokens were."""
    return twins[0].score, twins[0].state.log_probability()


def has_quorum(members: Sequence[int], scores: Sequence[float], settings: Settings) -> bool:
    """Whether `quorum` of these candidates are accepted, by scoring `quorum_score` or more."""
    return _num_accepted(members, scores, settings) >= settings.quorum


def is_settled(vote: Vote, scores: Sequence[float], num_unfinished: int, settings: Settings) -> bool:
    """Whether a quorum of accepted candidates backs the winner, or the unfinished could not unseat it."""
    if not vote.groups:
        return False
    winners, *rivals = vote.groups
    if has_quorum(winners, scores, settings):
        return True
    most_accepted = max((_num_accepted(rival, scores, settings) for rival in rivals), default=0)
    if most_accepted + num_unfinished >= settings.quorum:
        return False
    # A candidate adds at most 1 to a count, or to a sum of scores.
    lead, runner_up = [*vote.votes.values(), 0][:2]
    return settings.vote != "best" and vote.task != "prose" and lead - runner_up > num_unfinished


def _num_accepted(members: Sequence[int], scores: Sequence[float], settings: Settings) -> int:
    return sum(scores[index] >= settings.quorum_score for index in members)
