"""Why a search's vote means less than its agreement suggests, or went against its counts."""

from collections.abc import Iterator

from vllm_prism.answers.voting import Vote
from vllm_prism.config.settings import Settings
from vllm_prism.search.quorum import has_quorum
from vllm_prism.search.report import Candidate


def caveats(candidates: list[Candidate], vote: Vote, settings: Settings) -> Iterator[str]:
    if settings.initial_width == 1:
        return
    num_cut_off = sum(candidate.finish_reason == "length" for candidate in candidates)
    if num_cut_off == len(candidates):
        yield f"every candidate was cut off at max_tokens ({settings.max_tokens})"
    elif 2 * num_cut_off > len(candidates):
        yield f"most candidates were cut off at max_tokens ({settings.max_tokens})"
    scores, totals = [candidate.score for candidate in candidates], list(vote.votes.values())
    seeks_quorum = settings.quorum and vote.groups and vote.task != "prose"
    is_met = seeks_quorum and has_quorum(vote.groups[0], scores, settings)
    # A few that agree, chosen from among others, are what a quorum is for.
    were_chosen = is_met and len(candidates) < settings.initial_width
    if len(candidates) > 1 and len({candidate.text for candidate in candidates}) == 1 and not were_chosen:
        yield "every candidate has the same text, so the vote had nothing to choose from"
    if is_met and totals[0] < max(totals):
        yield "the winner has a quorum of accepted candidates, which beats an answer with more votes"
    if seeks_quorum and not is_met:
        yield "no answer had a quorum of accepted candidates, so the vote alone chose"
