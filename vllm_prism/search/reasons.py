"""A search's decisions in words, for its trace. Each is read from what made the decision."""

from collections.abc import Sequence

from vllm_prism.answers.voting import Criteria, Vote
from vllm_prism.config.settings import Settings
from vllm_prism.decoding.trajectory import Trajectory
from vllm_prism.search.branching import Cut
from vllm_prism.search.quorum import Standing, promise, standing

_ADVANTAGES = {
    "broken": "its code parses, and that of {rival} does not",
    "no quorum": "it has a quorum of accepted candidates, and {rival} has none",
    "votes": "it has more votes than {rival} ({values})",
    "score": "it scores higher than {rival} ({values})",
    "stub": "{rival} is a refusal or a stub",
    "unstated": "it states an answer, and {rival} does not",
    "copies": "more candidates gave it than {rival} ({values})",
    "cut off": "{rival} was cut off, and it was not",
    "order": "it comes before {rival} among the candidates",
}


def for_prune(cut: Cut, rank: int, settings: Settings) -> str:
    """Why the trajectory at `rank`, from 0, was kept or pruned."""
    margin, is_kept = f"{settings.prune_margin:g}", rank < cut.num_kept
    best = f"the best score ({cut.ranked[0].score:.2f})"
    if is_kept and rank < cut.num_close:
        rule = f"less than {margin} below {best}" if rank else "the best score"
    elif is_kept:
        rule = f"a prune keeps {'at least ' * bool(settings.prune_margin)}the best {cut.num_kept}"
    elif rank < cut.num_deserving:
        rule = f"this prune has room for only {cut.num_kept}"
    elif settings.prune_margin:
        rule = f"{margin} or more below {best}"
    else:
        rule = f"a prune keeps only the best {cut.num_kept}"
    reason = f"ranks {rank + 1} of {len(cut.ranked)}: {rule}"
    if cut.num_kept >= len(cut.ranked):
        return reason

    # Scores on the two sides of the cut can look alike when rounded.
    rival = cut.ranked[cut.num_kept if is_kept else cut.num_kept - 1]
    own, other = cut.ranked[rank].score or 0, rival.score or 0
    name = f"#{rival.id}, the {'first pruned' if is_kept else 'last kept'}"
    if own == other:
        return f"{reason}; it ties with {name}, and stood {'before' if is_kept else 'after'} it in line"
    return f"{reason}; {_against(own, other)} for {name}" if abs(own - other) < 0.01 else reason


def for_pause(ranked: list[list[Trajectory]], rank: int, wave_width: int) -> str:
    """Why the twins at `rank`, from 0, were left out of a wave."""
    twins, rivals = ranked[rank], ranked[wave_width - 1]
    (score, likelihood), (rival_score, rival_likelihood) = promise(twins), promise(rivals)
    name = f"#{rivals[0].id}"
    if score != rival_score and twins[0].score is None:
        cause = f"it has no score yet, and {name} has"
    elif score != rival_score:
        cause = f"it scores lower than {name} ({_against(score, rival_score)})"
    elif likelihood != rival_likelihood:
        values = _against(likelihood, rival_likelihood)
        cause = f"its tokens are less likely than those of {name} (log-probability {values})"
    else:
        cause = f"it ties with {name}, and stood after it in line"
    return f"ranks {rank + 1} of {len(ranked)} different texts, and the wave holds {wave_width}: {cause}"


def for_resuming(wave_width: int, are_others_left: bool) -> str:
    if are_others_left:
        return f"no winner yet, and the next wave takes the most promising texts, up to {wave_width}"
    return "no winner yet, and the next wave has room for all that were paused"


def for_standing(vote: Vote, scores: Sequence[float], num_paused: int, settings: Settings) -> str:
    """Why a search stops after a wave, or goes on."""
    if not num_paused:
        return "no trajectory is left to run"
    quorum = f"a quorum ({settings.quorum} scoring {settings.quorum_score:g} or more)"
    paused = f"the {num_paused} paused"
    return {
        Standing.NO_ANSWER: "no candidate has an answer yet",
        Standing.OPEN: f"the leading answer lacks {quorum}, and {paused} might change the winner",
        Standing.QUORUM: f"the winning answer has {quorum}",
        Standing.SAFE_LEAD: f"{paused} could neither overtake the winner nor give another answer {quorum}",
    }[standing(vote, scores, num_paused, settings)]


def for_answer(finalists: list[Criteria], task: str) -> str:
    if len(finalists) < 2:
        return "it is the only answer given" if finalists else "no candidate has an answer"
    advantage = _advantage(finalists[0], finalists[1], "the runner-up")
    return f"prose is ranked by score, not by votes, and {advantage}" if task == "prose" else advantage


def for_reply(finalists: list[Criteria], ranked_ids: list[int]) -> str:
    if len(finalists) < 2:
        return "it is the only candidate" + " with that answer" * (len(ranked_ids) > 1)
    return _advantage(finalists[0], finalists[1], f"#{ranked_ids[1]}")


def _advantage(winner: Criteria, loser: Criteria, rival: str) -> str:
    """The first criterion that tells two apart, after any tie that it breaks."""
    names = list(winner)
    decisive = next(name for name in names if winner[name] != loser[name])
    values = _against(-winner[decisive], -loser[decisive])
    advantage = _ADVANTAGES[decisive].format(rival=rival, values=values)
    tied = [name for name in names[: names.index(decisive)] if name in ("votes", "score")]
    return f"after a tie on {' and '.join(tied)}, {advantage}" if tied else advantage


def _against(own: float, other: float) -> str:
    """Two different numbers, with as many digits as tell them apart."""
    if isinstance(own, int) and isinstance(other, int):
        return f"{own} against {other}"
    for digits in range(2, 9):
        if round(own, digits) != round(other, digits):
            return f"{own:.{digits}f} against {other:.{digits}f}"
    return f"{own} against {other}"
