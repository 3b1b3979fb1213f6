"""SmolLM2 as Fast-dLLM v2 with blocks of one token: a real language model in `vllm serve`, compiled."""

import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.serving.servers import CHAT, PLAIN, serve, text_of, user


@pytest.fixture(scope="module")
def smol_server(smol_in_our_layout, tmp_path_factory):
    flags = ["-O3", "--sampler", "prism", "--max-model-len", "768", "--kv-cache-memory-bytes", str(1 << 29)]
    with serve(
        smol_in_our_layout, tmp_path_factory.mktemp("smol_server"), *flags, OMP_NUM_THREADS="2"
    ) as server:
        log = server.log.read_text()
        assert "the fast path is off the plain one" in log and "serves with the plain one" not in log
        yield server


@pytest.mark.parametrize(
    "question",
    [
        "What is the capital of France?",
        "Write a Python function that reverses a string.",
        "Traduis: « good night » 🌙",
    ],
)
def test_greedy_tokens_equal_transformers_own(smol, smol_server, question):
    choice = smol_server.choice(
        CHAT, messages=user(question), temperature=0, max_tokens=32, return_token_ids=True, vllm_xargs=PLAIN
    )
    prompt = AutoTokenizer.from_pretrained(smol).apply_chat_template(
        user(question), add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(smol, dtype="float32")
    length = prompt["input_ids"].shape[1]
    assert (
        choice["token_ids"]
        == model.generate(**prompt, do_sample=False, max_new_tokens=32)[0, length:].tolist()
    )
    # The prompt once at most, and then one token a step.
    assert choice["prism"]["computed_tokens"] < length + len(choice["token_ids"])


def test_best_of_eight_on_gsm8k(shared, smol_server):
    lines = (shared / "data/gsm8k_test.jsonl").read_text().splitlines()
    for question in (json.loads(line)["question"] for line in lines[1:3]):
        widths = {"prism_initial_width": 8, "prism_final_width": 8}
        choice = smol_server.choice(CHAT, messages=user(question), max_tokens=64, seed=0, vllm_xargs=widths)
        found = choice["prism"]
        assert len(found["candidates"]) == found["verifier_calls"] == 8 and found["distinct"] > 4
        assert text_of(choice) == found["candidates"][found["winner"]]["text"]
        assert len({candidate["score"] for candidate in found["candidates"]}) == found["distinct"]
        # It is about the question: it takes up some of its longer words.
        assert {word for word in question.split() if len(word) > 4} & set(text_of(choice).split())
