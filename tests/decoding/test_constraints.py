"""Structured outputs, `logit_bias`, `allowed_token_ids` and `min_tokens`, through the engine."""

import json
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.sampling_params import StructuredOutputsParams

from tests.engine.test_pages import TIGHT
from tests.helpers import ALL_FAMILIES, GOLDEN, ask, complete, every_page_is_free, load_vocabulary
from tests.reference.network import Network
from vllm_prism import PrismParams, report
from vllm_prism.demo import problems

PROMPT = list(range(10, 31))
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": [1, 22]}, "b": {"type": "boolean"}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
CHOICES = ["yes", "no", "not at all, I am afraid"]
# Each with a check of its own, which shares nothing with the grammar libraries.
CONSTRAINTS = [
    (
        {"json": SCHEMA},
        lambda text: json.loads(text) in [{"a": a, "b": b} for a in (1, 22) for b in (True, False)],
    ),
    ({"regex": r"[a-c]{3,20}-\d{2,15}é"}, re.compile(r"[a-c]{3,20}-\d{2,15}é").fullmatch),
    ({"choice": CHOICES}, CHOICES.__contains__),
    (
        {"grammar": 'root ::= "(" root ")" | "x"'},
        lambda text: text == "(" * (len(text) // 2) + "x" + ")" * (len(text) // 2),
    ),
]
searches = st.fixed_dictionaries(
    {
        "cache": st.sampled_from(["exact", "adaptive", "shared"]),
        "block_length": st.sampled_from([3, 8, 32]),
        "steps_per_block": st.sampled_from([2, 4, 32]),
        "commit_threshold": st.sampled_from([0.05, 0.95]),
        "preset": st.sampled_from(["default", "paper"]),
        "remask_count": st.integers(0, 6),
        "max_tokens": st.integers(8, 48),
        "seed": st.integers(0, 9),
    }
)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_every_finished_candidate_matches_through_prunes_forks_and_a_small_pool(engine, family):
    seen = set()

    @settings(max_examples=10)
    @given(constraint=st.sampled_from(CONSTRAINTS), search=searches)
    def check(constraint, search):
        grammar, matches = constraint
        stated = {
            "initial_width": 5,
            "final_width": 3,
            "prune_margin": 0,
            "verifier": "random",
            "temperature": 1.5,
            "prune_after": 1,
        }
        stated |= search | {"structured_outputs": StructuredOutputsParams(**grammar)}
        output, found = complete(engine(family), PROMPT, **stated)
        whole = [own.text for own in found.candidates if own.finish_reason == "stop"]
        assert all(map(matches, whole))
        assert output.outputs[0].text in whole if whole else output.outputs[0].finish_reason == "length"
        assert complete(engine(family, **TIGHT), PROMPT, **stated)[1].candidates == found.candidates
        assert every_page_is_free(engine(family, **TIGHT))
        seen.update((own.finish_reason, found.forks > 0) for own in found.candidates)

    check()
    assert seen >= {("stop", True), ("length", True)}


@pytest.mark.parametrize("backend", ["guidance", "outlines"])
def test_vllms_other_back_ends_work(engine, backend):
    llm = engine.__wrapped__("dream", structured_outputs_config={"backend": backend})
    for grammar, matches in CONSTRAINTS[1:3]:
        stated = {"structured_outputs": StructuredOutputsParams(**grammar), "steps_per_block": 8, "seed": 0}
        found = complete(llm, PROMPT, preset="paper", verifier="random", max_tokens=48, **stated)[1]
        assert all(matches(own.text) and own.finish_reason == "stop" for own in found.candidates)


def test_the_vote_compares_values(engine):
    stated = {
        "final_width": 16,
        "vote": "majority",
        "max_tokens": 80,
        "seed": 0,
        "temperature": 2,
        "verifier": "random",
    }
    for grammar, value in (
        ({"json": SCHEMA}, lambda text: str(json.loads(text))),
        ({"choice": CHOICES}, str),
    ):
        found = complete(
            engine("llada"), PROMPT, structured_outputs=StructuredOutputsParams(**grammar), **stated
        )[1]
        values = [value(own.text) for own in found.candidates if own.finish_reason == "stop"]
        assert sorted(found.votes.values()) == sorted(map(values.count, set(values))) and len(values) > 4


def test_a_sure_model_still_commits_several_tokens_a_step(demo_llm):
    question, stated = problems(1, seed=0)[0]["question"], {"sampler": "plain", "temperature": 0}
    free, _ = ask(demo_llm, question, **stated)
    grammar = StructuredOutputsParams(regex=re.sub(r"\d+", r"[0-9]+", re.escape(free.outputs[0].text)))
    output, found = ask(demo_llm, question, structured_outputs=grammar, **stated)
    assert output.outputs[0].finish_reason == "stop" and 2 * found.nfe <= len(output.outputs[0].token_ids)


def test_a_bias_moves_the_logits_of_its_own_request_alone(engine):
    stated = {"sampler": "plain", "temperature": 0, "max_tokens": 1, "logprobs": 5, "ignore_eos": True}
    params = [PrismParams(logit_bias=bias, **stated) for bias in ({50: 9, 51: 8.5, 60: -100}, None)]
    outputs = engine("llada").generate([{"prompt_token_ids": PROMPT}] * 2, params, use_tqdm=False)
    logits = Network(GOLDEN / "llada")(torch.tensor([[*PROMPT, load_vocabulary("llada")[1].mask_id]]))[0, -1]
    biased = logits.index_add(0, torch.tensor([50, 51, 60]), torch.tensor([9, 8.5, -100]))
    for output, expected in zip(outputs, (biased, logits), strict=True):
        for token, own in output.outputs[0].logprobs[0].items():
            assert own.logprob == pytest.approx(expected.log_softmax(0)[token].item(), abs=1e-3)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_allowed_tokens_and_min_tokens_hold_for_every_candidate(engine, family):
    end = load_vocabulary(family)[1].end_ids[0]
    stated = {
        "allowed_token_ids": [40, 41, end],
        "logit_bias": {end: 100},
        "min_tokens": 11,
        "block_length": 8,
    }
    found = complete(engine(family), PROMPT, preset="paper", max_tokens=30, details=True, seed=0, **stated)[1]
    for own in found.candidates:
        assert set(own.token_ids[:11]) <= {40, 41} and own.token_ids[11:] == [end]


def test_a_stop_string_does_not_count_within_min_tokens(engine):
    (token,) = load_vocabulary("llada")[1].encode("a")
    output, found = complete(
        engine("llada"), PROMPT, allowed_token_ids=[token], stop="aa", min_tokens=5, sampler="plain"
    )
    assert output.outputs[0].text == found.candidates[0].text == "aaaa"


@pytest.mark.parametrize(
    ("grammar", "others", "message"),
    [
        ({"json": "{"}, {}, "JSON"),
        ({"regex": "("}, {}, "regex|grammar"),
        ({"regex": "\ud800"}, {}, "Unicode"),
        ({"choice": ["a" * 999] * 101}, {}, "at most 100,000"),
        ({"json": SCHEMA, "disable_any_whitespace": True}, {}, "disable_any_whitespace"),
        ({"regex": "a"}, {"min_tokens": 3}, "min_tokens"),
        ({"regex": "a"}, {"template": "<|mask|>"}, "template"),
    ],
)
def test_a_bad_constraint_is_refused(engine, grammar, others, message):
    llm, params = (
        engine("llada"),
        PrismParams(structured_outputs=StructuredOutputsParams(**grammar), **others),
    )
    with pytest.raises(Exception, match=message):
        report(llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)[0])
    assert not llm.llm_engine.has_unfinished_requests()
