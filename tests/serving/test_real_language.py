"""SmolLM2 as Fast-dLLM v2 with blocks of one token: a real language model in `vllm serve`, compiled."""

import json
import re
from pathlib import Path

import pytest
import torch
import xgrammar
from transformers import AutoModelForCausalLM, AutoTokenizer
from xgrammar.contrib.hf import LogitsProcessor

from tests.serving.servers import CHAT, PLAIN, RESPONSES, serve, text_of, user
from vllm_prism import DEMO_MODEL, verify

PAYLOADS = json.loads(Path(__file__).with_name("client_payloads.json").read_text())


@pytest.fixture(scope="module")
def smol_server(smol_in_our_layout, tmp_path_factory):
    flags = ["-O3", "--sampler", "prism", "--max-model-len", "768", "--kv-cache-memory-bytes", str(1 << 29)]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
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


@pytest.mark.exhaustive
def test_best_of_eight_on_gsm8k(shared, smol_server):
    lines = (shared / "data/gsm8k_test.jsonl").read_text().splitlines()
    for question in (json.loads(line)["question"] for line in lines[1:2]):
        widths = {"prism_initial_width": 8, "prism_final_width": 8}
        choice = smol_server.choice(CHAT, messages=user(question), max_tokens=64, seed=0, vllm_xargs=widths)
        found = choice["prism"]
        assert len(found["candidates"]) == found["verifier_calls"] == 8 and found["distinct"] > 4
        assert text_of(choice) == found["candidates"][found["winner"]]["text"]
        assert len({candidate["score"] for candidate in found["candidates"]}) == found["distinct"]
        # It is about the question: it takes up some of its longer words.
        assert {word for word in question.split() if len(word) > 4} & set(text_of(choice).split())


def test_logprobs_equal_transformers_own_streamed_or_not(smol, smol_server):
    fields = {"messages": user("Name a colour."), "max_tokens": 12, "seed": 0, "vllm_xargs": PLAIN}
    fields |= {
        "logprobs": True,
        "top_logprobs": 3,
        "return_tokens_as_token_ids": True,
        "return_token_ids": True,
    }
    reply = smol_server.ask(CHAT, **fields)
    (choice,), prompt = reply["choices"], reply["prompt_token_ids"]
    model = AutoModelForCausalLM.from_pretrained(smol, dtype="float32")
    logits = model(torch.tensor([prompt + choice["token_ids"]])).logits[0, len(prompt) - 1 : -1]
    entries = choice["logprobs"]["content"]
    for token, entry, expected in zip(
        choice["token_ids"], entries, logits.detach().log_softmax(1), strict=True
    ):
        assert entry["token"] == f"token_id:{token}" and len(entry["top_logprobs"]) == 3
        for own in (entry, *entry["top_logprobs"]):
            assert own["logprob"] == pytest.approx(expected[int(own["token"][9:])].item(), abs=1e-3)
    chunks = [event["choices"][0].get("logprobs") for event in smol_server.stream(CHAT, **fields)]
    streamed = [entry["logprob"] for chunk in filter(None, chunks) for entry in chunk["content"]]
    assert streamed == pytest.approx([entry["logprob"] for entry in entries], abs=1e-3)


def test_as_a_judge_it_scores_as_it_does_inside_an_engine(engine, smol, smol_server):
    small = {"max_model_len": 256, "max_num_batched_tokens": 256}
    inside = engine(DEMO_MODEL, prism_verifier_model=str(smol), **small)
    remote = engine.__wrapped__(DEMO_MODEL, prism_verifier_url=smol_server.url, **small)
    answers = ["Paris.", "It is Rome.", "I don't know."]
    scores = [verify(llm, "What is the capital of France?", answers) for llm in (inside, remote)]
    assert scores[1] == pytest.approx(scores[0], abs=1e-3) and len(set(scores[0])) == 3


@pytest.mark.parametrize("name", PAYLOADS)
def test_what_clients_send_by_default_is_answered(smol_server, name):
    """As sent by openai, LangChain, DSPy and inspect-ai. Only the length and the sampler are ours."""
    route, body = PAYLOADS[name]["route"], PAYLOADS[name]["body"]
    # An answer that must be whole gets room for that.
    length = 64 if re.search("parse|required|named|langchain", name) else 4
    body |= {"max_output_tokens" if route == RESPONSES else "max_tokens": length}
    body |= {"temperature": 0, "vllm_xargs": PLAIN}
    if body.get("stream"):
        last = smol_server.stream(route, **{key: body[key] for key in body.keys() - {"stream"}})[-1]
        assert (
            last["choices"][0]["finish_reason"] == "tool_calls" and last["choices"][0]["prism"]["candidates"]
        )
        return
    reply = smol_server.ask(route, **body)
    (found,) = (reply if route == RESPONSES else reply["choices"][0])["prism"]["candidates"]
    if re.search("required|named", name):
        (call, *_) = reply["choices"][0]["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]).keys() == {"name", "continent"}
    elif length == 64:
        assert json.loads(found["text"])["continent"] in ("Europe", "Asia")


def test_greedy_constrained_text_equals_transformers_with_xgrammar(smol, smol_server):
    properties = {"city": {"type": "string"}, "people": {"type": "integer"}}
    schema, question = (
        {"type": "object", "properties": properties, "required": [*properties]},
        user("Describe Paris."),
    )
    fields = {"temperature": 0, "max_tokens": 32, "vllm_xargs": PLAIN, "structured_outputs": {"json": schema}}
    text = text_of(smol_server.choice(CHAT, messages=question, **fields))
    tokenizer, model = (
        AutoTokenizer.from_pretrained(smol),
        AutoModelForCausalLM.from_pretrained(smol, dtype="float32"),
    )
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(tokenizer))
    processor = LogitsProcessor(compiler.compile_json_schema(schema))
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, do_sample=False, max_new_tokens=32, logits_processor=[processor])
    assert text == tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    assert json.loads(text).keys() == properties.keys()
