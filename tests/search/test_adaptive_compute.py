"""The settings that go beyond the paper."""

from collections import Counter
from statistics import fmean

import pytest

from tests.helpers import FAMILIES, ask, every_page_is_free, user
from vllm_prism import PrismParams, report
from vllm_prism.answers.extraction import Reader
from vllm_prism.answers.voting import Ballots
from vllm_prism.config.settings import Settings
from vllm_prism.demo import problems
from vllm_prism.search.quorum import has_quorum, is_settled

PROBLEMS = problems(40, seed=8)
BY_SCORE = {"branching": "by_score", "final_width": 8, "survivors": 2, "prune_margin": 0, "trace": True}
SMALL = {
    "initial_width": 6,
    "final_width": 4,
    "block_length": 8,
    "max_tokens": 20,
    "refresh_below": 0.1,
    "seed": 3,
}


def solve(llm, **settings):
    params = [PrismParams(seed=seed, **settings) for seed in range(len(PROBLEMS))]
    return [report(o) for o in llm.chat([user(p["question"]) for p in PROBLEMS], params, use_tqdm=False)]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("cache", ["adaptive", "shared"])
def test_quorum_that_is_never_met_only_changes_the_order(engine, family, cache):
    stated = SMALL | {"cache": cache, "vote": "best", "window": (0.6, 0.9)}
    together, in_turn = (
        ask(engine(family), "Hi", **stated, **own)[1] for own in ({}, {"quorum": 1, "quorum_score": 1})
    )
    assert {c.id: c.text for c in in_turn.candidates} == {c.id: c.text for c in together.candidates}
    assert in_turn.nfe == together.nfe and every_page_is_free(engine(family))


def test_quorum_stops_on_believed_agreement_and_resumes_otherwise(demo_llm):
    full, early = solve(demo_llm, final_width=16), solve(demo_llm, final_width=16, prune_margin=1, quorum=2)
    for whole, part in zip(full, early, strict=True):
        assert {(c.id, c.text) for c in part.candidates} <= {(c.id, c.text) for c in whole.candidates}
        assert len(part.candidates) + part.pruned == 16
        believed = sum(
            c.answer == part.answer and c.score >= Settings().quorum_score for c in part.candidates
        )
        assert believed >= 2 or part.answer == whole.answer
    assert any(part.pruned for part in early) and any(part.distinct > 2 for part in early)
    assert every_page_is_free(demo_llm)


@pytest.mark.parametrize(
    ("texts", "scores", "unfinished", "method", "settled"),
    [
        (["7", "7"], [0.9, 0.6], 9, "majority", True),
        (["7", "7"], [0.9, 0.4], 9, "majority", False),
        (["7", "8"], [0.9, 0.9], 9, "majority", False),
        (["7", "7", "8", "8", "8"], [0.9, 0.9, 0.1, 0.1, 0.1], 9, "majority", True),
        (["0.5", "1/2"], [0.9, 0.9], 9, "majority", True),
        (["7", "7", "7", "8"], [0.1] * 4, 1, "majority", True),
        (["7", "7", "7", "8"], [0.1, 0.1, 0.1, 0.9], 1, "majority", False),
        (["7"] * 9, [0.1] * 9, 2, "majority", False),
        (["7", "7", "8"], [0.1] * 3, 1, "majority", False),
        (["7", "7", "7"], [0.4] * 3, 1, "weighted", True),
        (["7", "7", "7"], [0.3] * 3, 1, "weighted", False),
        (["7", "7", "7"], [0.4] * 3, 1, "best", False),
        (["none", "none"], [0.9, 0.9], 1, "majority", False),
    ],
)
def test_when_the_rest_are_not_needed(texts, scores, unfinished, method, settled):
    settings = Settings(quorum=2, quorum_score=0.5, vote=method)
    outcome = Ballots(Reader("math", ""), texts, [False] * len(texts)).count(
        scores, method, lambda own: has_quorum(own, scores, settings)
    )
    assert is_settled(outcome, scores, unfinished, settings) is settled


@pytest.mark.parametrize("method", ["majority", "weighted", "best"])
def test_an_answer_with_a_quorum_wins_whatever_the_vote(demo_llm, method):
    for found in solve(demo_llm, preset="fast", vote=method):
        believed = Counter(
            c.answer for c in found.candidates if c.score >= Settings().quorum_score and c.answer
        )
        assert believed[found.answer] >= 2 or max(believed.values(), default=0) < 2


def test_fast_costs_less_than_the_default_and_that_less_than_best_of_16(demo_llm):
    methods = ({"preset": "fast"}, {}, {"final_width": 16})
    fast, default, full = (fmean(r.computed_tokens for r in solve(demo_llm, **own)) for own in methods)
    assert fast < default < full


@pytest.mark.parametrize("family", FAMILIES)
def test_the_greedy_reply_is_a_candidate_of_the_first_choice(engine, family):
    stated = {"max_tokens": 20, "block_length": 8, "cache": "exact", "commit_by": "top"}
    greedy = ask(engine(family), "Hi", sampler="plain", temperature=0, **stated)[0].outputs[0].text
    output, _ = ask(
        engine(family), "Hi", initial_width=3, prune_margin=1, temperature=2, n=2, seed=0, **stated
    )
    first, second = ([c.text for c in report(output, index).candidates] for index in range(2))
    assert first.count(greedy) == 1 and greedy not in second


def test_children_follow_the_scores(demo_llm):
    prunes = [s for r in solve(demo_llm, **BY_SCORE) for s in r.trace if s["forks"]]
    for step in prunes:
        kept = {entry["id"]: entry["score"] for entry in step["scores"] if entry["kept"]}
        children = Counter(fork["parent"] for fork in step["forks"])
        for name, score in kept.items():
            assert abs(1 + children[name] - 8 * score / sum(kept.values())) <= 1
    assert any(len({fork["parent"] for fork in step["forks"]}) == 1 for step in prunes)
