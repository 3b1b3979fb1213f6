"""The strategy, on scripted predictions."""

import pytest

from tests.search.scripted import Script

SCORES = {"a #### 1": 0.2, "b #### 1": 0.3, "c #### 2": 0.9, "d #### 3": 0.6}
REPLIES = list(SCORES)
# One prune, after the second step.
ONE_PRUNE = {"preset": "paper", "window": (0.9, 0.95)}
# The first block ends before any answer does.
TWO_BLOCKS = {"block_length": 4}


@pytest.mark.parametrize(("vote", "answer"), [("majority", "1"), ("weighted", "2"), ("best", "2")])
def test_best_of_n_scores_every_candidate_once_and_votes(vote, answer):
    found = Script(REPLIES, SCORES, final_width=4, vote=vote).run()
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
    script = Script(REPLIES[:2] * 3, SCORES, final_width=6)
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


@pytest.mark.parametrize(("confidence", "num_refreshes"), [(0.85, 1), (0.84, 9)])
def test_low_confidence_refreshes_the_cache(confidence, num_refreshes):
    script = Script(REPLIES[:1], SCORES, confidence)
    script.run()
    assert sum(len(row.tokens) == row.length for (row,) in script.rounds) == num_refreshes
    # Only the second and third steps are tried from the cache in vain.
    assert len(script.rounds) == (9 if num_refreshes == 1 else 11)


def test_by_default_a_wave_that_agrees_is_all_that_runs():
    scores = {f"{letter} #### 1": 0.9 for letter in "abcdefgh"}
    found = Script(list(scores), scores, **TWO_BLOCKS).run()
    assert (len(found.candidates), found.pruned, found.forks) == (3, 5, 0)
    assert [step["stage"] for step in found.trace] == ["explore"] * 4 + ["thin"] + ["refine"] * 4


def test_a_weak_verifier_leaves_a_plain_vote():
    scores = {"a #### 1": 0.9, "b #### 2": 0.6, "c #### 3": 0.95, "d #### 2": 0.7, "e #### 2": 0.55}
    found = Script(list(scores), scores, **TWO_BLOCKS).run()
    assert (found.answer, len(found.candidates), found.pruned, found.forks) == ("2", 5, 0, 0)


def test_a_verifier_that_tells_them_apart_prunes_and_forks():
    scores = {"a #### 1": 0.1, "b #### 2": 0.9, "c #### 1": 0.3, "d #### 1": 0.2}
    found = Script(list(scores), scores, cache="exact", **TWO_BLOCKS).run()
    assert [fork["parent"] for step in found.trace for fork in step["forks"]] == [1, 1]
    assert (found.votes, found.pruned) == ({"2": pytest.approx(2.7)}, 3)


def test_a_stated_final_width_is_how_many_finish():
    scores = {f"{letter} #### 1": 0.9 - index / 100 for index, letter in enumerate("abcdefgh")}
    found = Script(list(scores), scores, final_width=5, **TWO_BLOCKS).run()
    assert ([candidate.id for candidate in found.candidates], found.forks) == ([0, 1, 2, 3, 4], 0)


def test_prose_does_not_wait_for_an_agreement():
    scores = {f"{letter} is a word or so": 0.9 for letter in "hijklmnopq"}
    found = Script(list(scores), scores).run()
    assert max(step["width"] for step in found.trace[1:]) == 7


def test_a_quorum_stops_at_the_first_accepted_candidate():
    found = Script(REPLIES, SCORES, quorum=1, quorum_score=0.5, vote="majority").run()
    assert [candidate.id for candidate in found.candidates] == [0, 1, 2]
    assert (found.answer, found.pruned) == ("2", 1)
    assert found.votes == {"2": 1, "1": 2} and "beats an answer with more votes" in found.notes[0]


def test_a_quorum_that_is_never_met_says_so():
    found = Script(REPLIES, SCORES, quorum=1, quorum_score=0.95, vote="majority").run()
    assert found.answer == "1" and "no answer had a quorum" in found.notes[0]


def test_a_vote_that_needs_algebra_is_deferred():
    scores = {r"a \boxed{3}": 0.9, r"b \boxed{\sqrt{8}}": 0.5, r"c \boxed{2\sqrt{2}}": 0.4}
    script = Script(list(scores), scores, final_width=3, vote="majority")
    assert script.run().answer == r"\sqrt{8}"
    assert [callable(work) for work in script.rounds[-2:]] == [False, True]
    assert script.search.width == 0 and not script.search.live_caches()
