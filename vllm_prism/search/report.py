"""What a search tells its caller. Plain, finite values only."""

from dataclasses import dataclass
from typing import Any

_DETAILS = ("token_ids", "logprobs", "steps")


@dataclass
class Candidate:
    """A finished trajectory.

    Attributes:
        id: Its name in the trace.
        answer: What the vote read from `text`; None if it found nothing.
        score: The verifier's belief in it, from 0 to 1.
        finish_reason: "stop" or "length".
        token_ids: With `details`, its tokens, up to the one that ended it.
        logprobs: Each one's log-probability when it was committed, before temperature and filters.
        steps: The trajectory's step that committed each, from 1; 0 for a template's fixed tokens.
    """

    id: int
    text: str
    answer: str | None
    score: float
    finish_reason: str
    token_ids: list[int] | None = None
    logprobs: list[float] | None = None
    steps: list[int] | None = None

    def to_dict(self) -> dict[str, Any]:
        is_detailed = self.token_ids is not None
        return {name: value for name, value in vars(self).items() if is_detailed or name not in _DETAILS}


@dataclass
class SearchReport:
    """The outcome and cost of one search.

    Attributes:
        answer: The winner's answer.
        candidates: Every finished trajectory, in the order that they finished.
        winner: The index in `candidates` of the one that was returned.
        votes: Each answer's count, or its weight in a weighted vote, best first.
        agreement: The winning answer's share of the vote.
        distinct: How many different texts the candidates have.
        nfe: Denoising steps, summed over trajectories, before any sharing.
        verifier_calls: Hypotheses put to the verifier, before any sharing.
        computed_tokens: Positions pushed through a model after all sharing, the verifier's included.
        forks: Trajectories made by branching.
        pruned: Trajectories dropped by prunes, or left unfinished by a quorum.
        settings: As resolved, with the seed.
        notes: Where the search differed from what was asked, or why its vote means little, in words.
        trace: One entry a step if `trace` was set, else None.
    """

    answer: str | None
    candidates: list[Candidate]
    winner: int
    votes: dict[str, float]
    agreement: float
    distinct: int
    nfe: int
    verifier_calls: int
    computed_tokens: int
    forks: int
    pruned: int
    settings: dict[str, Any]
    notes: list[str]
    trace: list[dict[str, Any]] | None

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"candidates": [candidate.to_dict() for candidate in self.candidates]}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "SearchReport":
        """Read `choices[i].prism` of an HTTP reply."""
        fields: dict[str, Any] = data | {"candidates": [Candidate(**own) for own in data["candidates"]]}
        return cls(**fields)
