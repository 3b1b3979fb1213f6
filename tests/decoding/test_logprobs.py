"""`logprobs` and `details`, against the plain network at the step that committed each token."""

import pytest
import torch
from vllm import SamplingParams

from tests.helpers import ALL_FAMILIES, GOLDEN, ask, complete, load_vocabulary
from tests.reference.network import Network
from vllm_prism import PrismParams, report
from vllm_prism.demo import problems

PROMPT = list(range(10, 31))
EXACT = {"cache": "exact", "block_length": 8, "steps_per_block": 3, "ignore_eos": True, "seed": 1}


def logprobs_when_committed(family, candidate):
    """By token, the network's log-probabilities given the tokens that earlier steps had committed."""
    network, (_, vocabulary) = Network(GOLDEN / family), load_vocabulary(family)
    for offset, step in enumerate(candidate.steps):
        pairs = zip(candidate.token_ids, candidate.steps, strict=True)
        seen = [token if own < step else vocabulary.mask_id for token, own in pairs]
        logprobs = network(torch.tensor([PROMPT + seen]), 8, reply_start=len(PROMPT))[
            0, len(PROMPT) + offset - network.shift
        ].log_softmax(0)
        yield logprobs.index_fill(0, torch.tensor(vocabulary.banned_ids(len(logprobs))), -torch.inf)


@pytest.mark.parametrize("family", ALL_FAMILIES)
@pytest.mark.parametrize("search", [{"sampler": "plain"}, {"initial_width": 4, "final_width": 4}], ids=str)
def test_logprobs_are_those_of_the_committing_step(engine, family, search):
    # The reply ends where every family's attention block does.
    output, found = complete(
        engine(family), PROMPT, max_tokens=43, logprobs=3, details=True, **EXACT | search
    )
    (choice,), winner = output.outputs, found.candidates[found.winner]
    assert (
        winner.token_ids == list(choice.token_ids) and len(set(winner.steps)) < 43 and min(winner.steps) == 1
    )
    assert choice.cumulative_logprob == pytest.approx(sum(winner.logprobs), abs=1e-3)
    for token, entry, expected in zip(
        choice.token_ids, choice.logprobs, logprobs_when_committed(family, winner), strict=True
    ):
        assert entry.keys() == {token, *expected.topk(3).indices.tolist()}
        for other, own in entry.items():
            assert own.logprob == pytest.approx(expected[other].item(), abs=2e-3)
            assert own.rank == (expected > expected[other]).sum() + 1
    for candidate in found.candidates:
        expected = zip(logprobs_when_committed(family, candidate), candidate.token_ids, strict=True)
        assert candidate.logprobs == pytest.approx([own[token].item() for own, token in expected], abs=2e-3)


def test_each_request_of_a_step_gets_its_own_count_and_the_same_text(engine):
    counts, prompts = [None, 0, 5, 1], [{"prompt_token_ids": PROMPT}] * 4
    params = [PrismParams(logprobs=count, max_tokens=20, n=2, initial_width=3, **EXACT) for count in counts]
    plain, *others = engine("llada").generate(prompts, params, use_tqdm=False)
    assert plain.outputs[0].logprobs is None and "token_ids" not in report(plain).to_dict()["candidates"][0]
    for count, output in zip(counts[1:], others, strict=True):
        for choice, same in zip(output.outputs, plain.outputs, strict=True):
            assert choice.token_ids == same.token_ids and len(choice.logprobs) == 20
            assert {len(entry) for entry in choice.logprobs} <= {count, count + 1}


def test_details_follow_forks_and_a_reply_that_ends_at_its_box(demo_llm):
    question, decode = problems(1, seed=0)[0]["question"], demo_llm.get_tokenizer().decode
    output, found = ask(demo_llm, question, preset="paper", task="math", details=True, logprobs=1, seed=0)
    (choice,) = output.outputs
    assert found.forks and choice.finish_reason == "stop" and choice.text.endswith("}")
    assert list(choice.token_ids) == found.candidates[found.winner].token_ids
    assert len(choice.logprobs) == len(choice.token_ids)
    for own in found.candidates:
        assert decode(own.token_ids, skip_special_tokens=True) == own.text
        assert len(own.token_ids) == len(own.logprobs) == len(own.steps)
        assert max(own.logprobs) <= 0 < min(own.steps)


def test_sampling_params_ask_for_them_too(engine):
    params = SamplingParams(logprobs=2, max_tokens=9, flat_logprobs=True, ignore_eos=True)
    (output,) = engine("dream").generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)
    assert len(output.outputs[0].logprobs) == 9
