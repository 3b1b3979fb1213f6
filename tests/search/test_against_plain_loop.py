"""A seeded search through the engine against the same search written as a plain loop."""

import functools

import pytest

from tests.helpers import ALL_FAMILIES, FAMILIES, GOLDEN, ask, complete
from tests.reference.loop import PlainLoop
from vllm_prism import DEMO_MODEL
from vllm_prism.demo import problems

QUESTION = "What is 2+3?"
SMALL = {"initial_width": 6, "final_width": 3, "block_length": 12, "max_tokens": 29, "prune_after": 1}
PAPER = SMALL | {"preset": "paper", "prune_interval": 2}


@functools.cache
def plain_loop(model):
    return PlainLoop(GOLDEN / model)


def assert_same_search(model, question, output, found):
    expected = plain_loop(model).search(output.prompt_token_ids, question, found.settings)
    assert [candidate.text for candidate in found.candidates] == expected.texts
    assert (found.nfe, found.verifier_calls) == (expected.nfe, expected.verifier_calls)
    if expected.scores:
        assert [candidate.score for candidate in found.candidates] == pytest.approx(expected.scores, abs=1e-3)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_the_papers_search_without_a_cache(engine, family):
    output, found = ask(engine(family), QUESTION, preset="paper", cache="exact", max_tokens=48, seed=0)
    assert found.forks and found.distinct > 1
    assert_same_search(family, QUESTION, output, found)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "settings",
    [
        {"commit_by": "sampled", "remask_by": "top", "early_commit": "always", "commit_threshold": 0.5},
        {"commit_by": "entropy", "remask_by": "random", "steps_per_block": 5, "top_k": 5},
        {"commit_by": "margin", "verifier_readout": "last", "top_p": 0.8, "min_p": 0.05, "survivors": 1},
        # The prunes come in the second block, so children remask tokens of the first.
        {"block_length": 4, "steps_per_block": 12, "remask_count": 3, "window": (0.2, 0.6)},
        {"window": (0.5, 0.5)},
        {"final_width": 6},
        {"horizon": 0},
        {"prune_at": "block", "prune_interval": None, "commit_threshold": 0.3},
        {"prune_at": "block", "prune_interval": None, "commit_threshold": 0.3, "prune_margin": 0.5},
        {"preset": "reference"},
        {"initial_width": 1, "final_width": 1, "temperature": 0},
    ],
    ids=lambda settings: ",".join(map(str, settings.values())),
)
def test_other_settings_without_a_cache(engine, family, settings):
    assert_same_search(
        family, QUESTION, *ask(engine(family), QUESTION, cache="exact", seed=1, **PAPER | settings)
    )


@pytest.mark.parametrize("family", ["llada", "dream"])
@pytest.mark.parametrize("cache", ["adaptive", "shared"])
@pytest.mark.parametrize(
    "settings",
    [
        {"refresh_below": 0},
        {"refresh_below": 0.25, "refresh_after": 3, "max_tokens": 70, "block_length": 32},
        {"refresh_below": 0.15, "block_length": 4, "steps_per_block": 12, "remask_count": 3},
        {"refresh_below": 0.15, "block_length": 4, "steps_per_block": 12, "remask_count": 3, "horizon": 7},
    ],
    ids=["never in doubt", "whole pages", "remasks in earlier blocks", "a horizon"],
)
def test_pages_equal_a_dense_cache(engine, family, cache, settings):
    output, found = ask(engine(family), QUESTION, cache=cache, seed=2, **PAPER | settings)
    assert_same_search(family, QUESTION, output, found)
    exact = ask(engine(family), QUESTION, cache="exact", seed=2, **PAPER | settings)[1]
    assert found.candidates != exact.candidates, "the cache made no difference, so this shows nothing"


@pytest.mark.parametrize("family", ["llada2", "fast_dllm"])
@pytest.mark.parametrize("length", range(33, 65))
def test_block_causal_reuse_is_exact_at_every_prompt_length(engine, family, length):
    prompt = [97 + index * length % 26 for index in range(length)]
    settings = {"initial_width": 3, "final_width": 2, "survivors": 1, "steps_per_block": 8, "remask_count": 4}
    output, found = complete(engine(family), prompt, preset="paper", max_tokens=36, seed=length, **settings)
    assert found.forks
    assert_same_search(family, bytes(prompt).decode(), output, found)


@pytest.mark.parametrize("cache", ["exact", "adaptive", "shared"])
def test_trained_model_with_its_early_ends_and_identical_rows(demo_llm, cache):
    for seed, problem in enumerate(problems(3, seed=1)):
        output, found = ask(demo_llm, problem["question"], final_width=8, cache=cache, seed=seed)
        assert_same_search(DEMO_MODEL, problem["question"], output, found)


@pytest.mark.parametrize("family", ["sdar", "qwen3_bd3lm"])
@pytest.mark.parametrize("length", [33, 64, 70])
def test_the_clock_does_not_follow_the_attention_block(engine, family, length):
    prompt = [97 + index * length % 26 for index in range(length)]
    settings = {"initial_width": 4, "final_width": 2, "block_length": 4, "steps_per_block": 2, "trace": True}
    output, found = complete(
        engine(family), prompt, max_tokens=78, seed=length, remask_count=5, ignore_eos=True, **settings
    )
    expected = plain_loop(family).search(prompt, bytes(prompt).decode(), found.settings, ignore_eos=True)
    assert [own.text for own in found.candidates] == expected.texts and output.outputs[
        0
    ].text in expected.texts
    (pruned_at,) = [step["step"] for step in found.trace if step["scores"]]
    assert sum(len(step["trajectories"][0]["commits"]) for step in found.trace[:pruned_at]) >= 64
