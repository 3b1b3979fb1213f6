"""`template`, `suffix` and a search's log-probabilities, over HTTP."""

import pytest
import torch

from tests.helpers import GOLDEN, load_vocabulary
from tests.reference.network import Network
from tests.serving.servers import BATCH, CHAT, COMPLETIONS, text_of

PROMPT = list(range(10, 31))


def test_a_suffix_is_seen_and_not_returned(dream_server):
    _, vocabulary = load_vocabulary("dream")
    fields = {"prompt": PROMPT, "suffix": " ab ba", "max_tokens": 1, "temperature": 0, "logprobs": 0}
    choice = dream_server.choice(COMPLETIONS, **fields, return_token_ids=True, ignore_eos=True)
    canvas = [*PROMPT, vocabulary.mask_id, *vocabulary.encode(" ab ba")]
    expected = Network(GOLDEN / "dream")(torch.tensor([canvas]))[0, len(PROMPT) - 1].log_softmax(0)
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(
        expected[choice["token_ids"]].tolist(), abs=1e-2
    )
    assert len(choice["token_ids"]) == 1 and choice["finish_reason"] == "stop"


def test_a_search_fills_the_gap_before_a_suffix(dream_server):
    xargs = {"prism_initial_width": 4, "prism_final_width": 3, "prism_block_length": 8, "prism_details": True}
    fields = {"prompt": PROMPT, "suffix": " ab", "max_tokens": 21, "ignore_eos": True, "seed": 0}
    found = dream_server.choice(COMPLETIONS, **fields, vllm_xargs=xargs)["prism"]
    assert found["pruned"] and {len(own["token_ids"]) for own in found["candidates"]} == {21}


def test_a_suffix_that_cannot_be_honoured_is_refused(dream_server):
    assert "echo" in dream_server.refusal(COMPLETIONS, suffix="a", echo=True)
    assert "template" in dream_server.refusal(
        COMPLETIONS, suffix="a", vllm_xargs={"prism_template": "<|mask|>"}
    )
    assert "max_model_len" in dream_server.refusal(COMPLETIONS, suffix="ab " * 600)


@pytest.mark.parametrize("sampler", ["plain", "prism"])
def test_a_template_is_the_same_streamed_or_not(server, sampler):
    xargs = {"prism_template": "So <|mask:3|> is \\boxed{<|mask|>}", "prism_sampler": sampler}
    fields = {"seed": 0, "logprobs": True, "top_logprobs": 2, "vllm_xargs": xargs}
    choice, chunks = (
        server.choice(CHAT, **fields),
        [event["choices"][0] for event in server.stream(CHAT, **fields)],
    )
    assert text_of(choice) == "".join(map(text_of, chunks)) and text_of(choice).startswith("So ")
    assert (
        choice["finish_reason"] == chunks[-1]["finish_reason"] == "stop"
        and chunks[-1]["prism"] == choice["prism"]
    )
    assert choice["logprobs"]["content"][0]["logprob"] == 0
    assert len(server.choice(BATCH, **fields)["logprobs"]["content"]) == len(choice["logprobs"]["content"])
