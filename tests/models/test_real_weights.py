"""Trained weights through the engine: SmolLM2 in Dream's layout, and as the external verifier."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.smollm2 import SOURCE, convert
from tests.helpers import ask, logits_of, runner_of
from vllm_prism import DEMO_MODEL, verify
from vllm_prism.demo import problems

TEXT = (
    "The quick brown fox jumps over the lazy dog, and then it adds 17 to 25 and writes 42 in the sand. " * 2
)


@pytest.fixture(scope="module")
def smol_as_dream(smol, tmp_path_factory):
    folder = convert(smol, tmp_path_factory.mktemp("smol_as_dream"))
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["DreamModel"], "model_type": "Dream"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@torch.inference_mode()
def bidirectional_logits(smol, tokens, dtype):
    model = AutoModelForCausalLM.from_pretrained(smol, dtype=dtype)
    see_all = torch.zeros(1, 1, len(tokens), len(tokens), dtype=dtype)
    return model(torch.tensor([tokens]), attention_mask=see_all).logits[0].float()


def test_logits_equal_transformers_own(engine, smol, smol_as_dream):
    tokens = AutoTokenizer.from_pretrained(smol).encode(TEXT)
    exact = bidirectional_logits(smol, tokens, torch.float32)
    small = {"max_model_len": 128, "max_num_batched_tokens": 128}
    torch.testing.assert_close(logits_of(engine(smol_as_dream, **small), tokens), exact, atol=1e-3, rtol=0)

    ours = logits_of(engine(smol_as_dream, dtype="bfloat16", **small), tokens).float()
    theirs = bidirectional_logits(smol, tokens, torch.bfloat16)
    our_error, their_error = ((logits - exact).abs().mean().item() for logits in (ours, theirs))
    print(f"mean logit error in bfloat16: ours {our_error:.4f}, transformers' {their_error:.4f}")
    assert our_error <= their_error


def test_external_verifier_scores_as_the_model_does_alone(engine, smol):
    llm = engine(DEMO_MODEL, prism_verifier_model=str(smol), max_model_len=256, max_num_batched_tokens=256)
    question = problems(1, seed=0)[0]["question"]
    template = "{question}\nIs this reply right? {answer}\nSay Yes or No."
    _, found = ask(
        llm, question, verifier_prompt=template, initial_width=6, final_width=4, temperature=2, seed=0
    )
    assert found.settings["verifier"] == "external" and found.verifier_calls > len(found.candidates)

    tokenizer, model = (
        AutoTokenizer.from_pretrained(smol),
        AutoModelForCausalLM.from_pretrained(smol, dtype="float32"),
    )
    yes, no = (
        [ids[0] for form in forms for space in ("", " ") if len(ids := tokenizer.encode(space + form)) == 1]
        for forms in (("Yes", "yes", "YES"), ("No", "no", "NO"))
    )

    def alone(text):
        messages = [{"role": "user", "content": template.format(question=question, answer=text)}]
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        logits = model(torch.tensor([tokens])).logits[0, -1].detach()
        return tokens, pytest.approx(torch.sigmoid(logits[yes].max() - logits[no].max()).item(), abs=1e-3)

    assert [candidate.score for candidate in found.candidates] == [alone(c.text)[1] for c in found.candidates]
    prompts, scores = zip(
        *map(alone, ["7", "It is 7, since the gap is seven.", "no idea", "x " * 60]), strict=True
    )
    assert runner_of(llm)._verifier.score(list(prompts)) == list(scores), "padding changed a score"
    assert verify(llm, question, ["7"], verifier_prompt=template) == [alone("7")[1]]
    assert ask(llm, question, verifier="self", seed=0)[1].settings["verifier"] == "self"


def test_a_request_cannot_name_a_verifier(demo_llm):
    with pytest.raises(ValueError, match=r"verifier.*--prism-verifier-model"):
        ask(demo_llm, "Hi", verifier="external")
    with pytest.raises(ValueError, match=r"verifier_model.*only the operator"):
        ask(demo_llm, "Hi", extra_args={"prism_verifier_model": SOURCE})
