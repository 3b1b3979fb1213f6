"""The strategy, on scripted predictions."""

import pytest

from tests.search.scripted import Script

SCORES = {"a #### 1": 0.2, "b #### 1": 0.3, "c #### 2": 0.9, "d #### 3": 0.6}
REPLIES = list(SCORES)
# One prune, after the second step.
ONE_PRUNE = {"window": (0.9, 0.95)}


@pytest.mark.parametrize(("vote", "answer"), [("majority", "1"), ("weighted", "2"), ("best", "2")])
def test_best_of_n_scores_every_candidate_once_and_votes(vote, answer):
    found = Script(REPLIES, SCORES, vote=vote).run()
    assert {candidate.text: candidate.score for candidate in found.candidates} == SCORES
    assert (found.answer, found.verifier_calls, found.pruned, found.forks) == (answer, 4, 0, 0)
    # Eight characters and an end token, at one a step.
    assert found.nfe == 4 * 9


def test_a_prune_keeps_the_best_and_forks_them_evenly():
    found = Script(REPLIES * 2, SCORES, final_width=4, survivors=3, **ONE_PRUNE).run()
    (prune,) = [step for step in found.trace if step["scores"]]
    assert [entry["id"] for entry in prune["scores"] if entry["kept"]] == [2, 3, 6]
    assert prune["forks"] == [{"parent": 2, "child": 8, "remasked": []}]
    assert sorted(candidate.answer for candidate in found.candidates) == ["2", "2", "2", "3"]
    assert (found.pruned, found.forks, found.verifier_calls) == (5, 1, 12)


@pytest.mark.parametrize(("branching", "parents"), [("even", [0, 1, 0, 1]), ("by_score", [0, 0, 0, 0])])
def test_branching_shares_out_the_children(branching, parents):
    scores = {"a #### 1": 0.9, "b #### 2": 0.2, "c #### 3": 0.1}
    replies = [*scores, *["c #### 3"] * 4]
    found = Script(replies, scores, final_width=6, branching=branching, **ONE_PRUNE).run()
    assert [fork["parent"] for step in found.trace for fork in step["forks"]] == parents


def test_trajectories_with_the_same_tokens_share_their_rows_and_their_verdict():
    script = Script(REPLIES[:2] * 3, SCORES)
    found = script.run()
    assert [len(rows) for rows in script.rounds] == [1, *[2] * 9]
    assert found.computed_tokens == sum(len(row.tokens) for rows in script.rounds for row in rows)
    assert (len(found.candidates), found.distinct) == (6, 2)


@pytest.mark.parametrize(
    ("block_length", "steps", "counts"), [(16, 6, [3, 3, 3, 3, 2, 2] * 2), (4, 9, [1] * 8)]
)
def test_a_block_is_spread_over_its_steps_with_the_remainder_first(block_length, steps, counts):
    stated = {"block_length": block_length, "steps_per_block": steps, "max_tokens": 2 * block_length}
    found = Script(["a" * 32], {}, **stated).run()
    assert [len(step["trajectories"][0]["commits"]) for step in found.trace] == counts


@pytest.mark.parametrize(("confidence", "num_steps"), [(0.95, 9), (0.96, 1)])
def test_all_that_is_above_the_threshold_commits_at_once(confidence, num_steps):
    assert Script(REPLIES[:1], SCORES, confidence).run().nfe == num_steps


@pytest.mark.parametrize(("confidence", "num_refreshes"), [(0.6, 1), (0.59, 9)])
def test_low_confidence_refreshes_the_cache(confidence, num_refreshes):
    script = Script(REPLIES[:1], SCORES, confidence)
    script.run()
    assert sum(len(row.tokens) == row.length for (row,) in script.rounds) == num_refreshes


def test_a_quorum_stops_at_the_first_accepted_candidate():
    found = Script(REPLIES, SCORES, quorum=1).run()
    assert [candidate.id for candidate in found.candidates] == [0, 1, 2]
    assert (found.answer, found.pruned) == ("2", 1)
    assert found.votes == {"2": 1, "1": 2} and "beats an answer with more votes" in found.notes[0]


def test_a_quorum_that_is_never_met_says_so():
    found = Script(REPLIES, SCORES, quorum=1, quorum_score=0.95).run()
    assert found.answer == "1" and "no answer had a quorum" in found.notes[0]


def test_a_vote_that_needs_algebra_is_deferred():
    scores = {r"a \boxed{3}": 0.9, r"b \boxed{\sqrt{8}}": 0.5, r"c \boxed{2\sqrt{2}}": 0.4}
    script = Script(list(scores), scores)
    assert script.run().answer == r"\sqrt{8}"
    assert [callable(work) for work in script.rounds[-2:]] == [False, True]
    assert script.search.width == 0 and not script.search.live_sequences()
