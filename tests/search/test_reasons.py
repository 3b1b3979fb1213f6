"""The reasons that a trace gives, on scripted predictions."""

import pytest

from tests.search.scripted import Script

# The first block ends before any answer does.
TWO_BLOCKS = {"block_length": 4, "cache": "exact"}


def run(scores, answers=None, **settings):
    answers = answers or range(len(scores))
    replies = [f"{letter} #### {answer}" for letter, answer in zip("abcdefgh", answers, strict=False)]
    return Script(replies, dict(zip(replies, scores, strict=True)), **settings).run()


def reasons(found, decision):
    return [(own["id"], own["reason"]) for step in found.trace for own in step.get(decision, ())]


@pytest.mark.parametrize(
    ("scores", "settings", "expected"),
    [
        (
            [0.9, 0.5, 0.2],
            {},
            ["the best score", "less than 0.5 below the best score (0.90)", "0.5 or more below the best"],
        ),
        (
            [0.9, 0.2, 0.1],
            {"survivors": 2},
            ["the best score", "keeps at least the best 2", "0.5 or more below the best"],
        ),
        (
            [0.9, 0.9, 0.9],
            {"final_width": 2},
            ["ties with #2, the first pruned", "stood before it", "room for only 2; it ties with #1"],
        ),
        (
            [0.9998, 0.9999, 0.1],
            {"final_width": 1, "prune_margin": 0},
            [
                "ranks 2 of 3: a prune keeps only the best 1; 0.9998 against 0.9999 for #1",
                "ranks 1",
                "ranks 3",
            ],
        ),
    ],
)
def test_why_each_was_kept_or_pruned(scores, settings, expected):
    for (_, reason), part in zip(
        reasons(run(scores, **settings, **TWO_BLOCKS), "scores"), expected, strict=True
    ):
        assert part in reason


def test_why_each_was_paused_resumed_or_left():
    found = run([0.1, 0.9, 0.9], quorum=1)
    tie = "different texts, and the wave holds 1: it ties with"
    assert reasons(found, "paused") == [
        (1, f"ranks 2 of 3 {tie} #0, and stood after it in line"),
        (2, f"ranks 3 of 3 {tie} #0, and stood after it in line"),
        (2, f"ranks 2 of 2 {tie} #1, and stood after it in line"),
    ]
    assert reasons(found, "resumed") == [
        (1, "no winner yet, and the next wave takes the most promising texts, up to 1")
    ]
    assert reasons(found, "never_resumed") == [
        (2, "the search stopped: the winning answer has a quorum (1 scoring 0.2 or more)")
    ]


@pytest.mark.parametrize(
    ("scores", "answers", "settings", "expected"),
    [
        ([0.9] * 4, [1] * 4, {}, ["the winning answer has a quorum (3 scoring 0.2 or more)"]),
        ([0.1] * 4, [1] * 4, {"vote": "majority"}, ["the 1 paused could neither overtake the winner"]),
        ([0.9] * 4, None, {}, ["the leading answer lacks a quorum", "no trajectory is left to run"]),
        ([0.9] * 4, [1] * 4, {"answer_pattern": "x", "task": "json"}, ["no candidate has", "no trajectory"]),
        ([0.9] * 4, [1] * 4, {"final_width": 4}, ["no trajectory is left to run"]),
    ],
)
def test_why_the_search_went_on_or_stopped(scores, answers, settings, expected):
    votes = [step["vote"] for step in run(scores, answers, **settings).trace if "vote" in step]
    for vote, start in zip(votes, expected, strict=True):
        assert vote["standing"].startswith(start)


@pytest.mark.parametrize(
    ("scores", "answers", "method", "for_answer", "for_reply"),
    [
        (
            [0.2, 0.3, 0.9],
            [1, 1, 2],
            "majority",
            "it has more votes than the runner-up (2 against 1)",
            "#0 (0.30",
        ),
        (
            [0.2, 0.3, 0.9],
            [1, 1, 2],
            "weighted",
            "it has more votes than the runner-up (0.90",
            "only candidate",
        ),
        ([0.2, 0.3, 0.9], [1, 1, 2], "best", "it scores higher than the runner-up", "with that answer"),
        ([0.501, 0.502], [1, 2], "majority", "after a tie on votes, it scores higher", "only candidate"),
        ([0.5, 0.5], [1, 2], "majority", "after a tie on votes and score, it comes before", "only candidate"),
        ([0.5, 0.5], [1, 1], "majority", "it is the only answer", "after a tie on score, it comes before #1"),
    ],
)
def test_what_decided_the_vote(scores, answers, method, for_answer, for_reply):
    vote = run(scores, answers, final_width=len(scores), vote=method).trace[-1]["vote"]
    assert vote["answer_reason"].startswith(for_answer) and for_reply in vote["reply_reason"]


def test_a_quorum_that_overrules_the_count_is_named():
    vote = run([0.1, 0.1, 0.9], [1, 1, 2], quorum=1, vote="majority").trace[-1]["vote"]
    assert vote["groups"] == [[2], [0, 1]] and vote["answer_reason"].startswith("it has a quorum")
