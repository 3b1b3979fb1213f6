"""`verify`: the verifier on its own."""

from statistics import fmean

import pytest

from tests.helpers import FAMILIES, ask
from tests.search.test_adaptive_compute import PROBLEMS, SMALL, solve
from vllm_prism import verify


@pytest.mark.parametrize("family", FAMILIES)
def test_verify_gives_the_scores_of_a_search(engine, family):
    llm = engine(family, max_model_len=320, max_num_batched_tokens=320, max_num_seqs=2)
    candidates = ask(llm, "Why?", task="text", **SMALL)[1].candidates
    scores = verify(llm, "Why?", [c.text for c in candidates] * 2, task="text", block_length=8)
    assert scores == pytest.approx([c.score for c in candidates] * 2, abs=1e-4)


def test_verify_tells_right_from_wrong(demo_llm):
    pairs = [
        (p, c)
        for p, found in zip(PROBLEMS, solve(demo_llm, final_width=16), strict=True)
        for c in found.candidates
    ]
    scores = verify(demo_llm, [p["question"] for p, _ in pairs], [c.text for _, c in pairs])
    assert (
        fmean((score > 0.5) == (c.answer == p["answer"]) for score, (p, c) in zip(scores, pairs, strict=True))
        > 0.8
    )
    assert verify(demo_llm, "Why?", []) == []


@pytest.mark.parametrize(
    ("question", "answers", "settings", "named"),
    [
        ("q", "one string", {}, "list of strings"),
        (["q"], ["a", "b"], {}, "1 questions for 2"),
        ("q", [None], {}, "answers must hold strings"),
        ("q", ["a", "€" * 2000], {}, r"answers\[1\].*limit"),
        ("q", ["a"], {"final_width": 2}, "final_width"),
        ("q", ["a"], {"verifier": "random"}, "verifier"),
        ("q", ["a"], {"verifier": "external"}, "verifier"),
    ],
)
def test_verify_names_bad_input(demo_llm, question, answers, settings, named):
    with pytest.raises((TypeError, ValueError), match=named):
        verify(demo_llm, question, answers, **settings)
