"""Reward models as `verifier_model`, against transformers' own way of calling them."""

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.helpers import GOLDEN, ask, user
from vllm_prism import DEMO_MODEL, verify

QUESTION = "How many people live in Berlin?"
ANSWERS = ["About 3.7 million people live in Berlin.", "Bananas.", "\n\nIt has many museums. " * 3]
SMALL = {"max_model_len": 256, "max_num_batched_tokens": 256}


def check(llm, alone):
    assert verify(llm, QUESTION, ANSWERS) == pytest.approx(list(map(alone, ANSWERS)), abs=1e-4)
    candidates = ask(llm, QUESTION, seed=0)[1].candidates
    assert [own.score for own in candidates] == pytest.approx(
        [alone(own.text) for own in candidates], abs=1e-4
    )


@pytest.mark.parametrize(("num_labels", "pad_token_id"), [(1, None), (2, 3)])
def test_a_chat_reward_model_is_read_through_its_own_head(engine, tmp_path, num_labels, pad_token_id):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=320, num_labels=num_labels, pad_token_id=pad_token_id, initializer_range=0.5, **sizes
    )
    model, tokenizer = (
        transformers.LlamaForSequenceClassification(config),
        AutoTokenizer.from_pretrained(GOLDEN / "dream"),
    )
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    def alone(answer):
        turns = [*user(QUESTION), {"role": "assistant", "content": answer}]
        logits = model(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits[0]
        return (logits.sigmoid() if num_labels == 1 else logits.softmax(0))[-1].item()

    llm = engine.__wrapped__(DEMO_MODEL, prism_verifier_model=str(tmp_path), **SMALL)
    check(llm, alone)
    with pytest.raises(ValueError, match=r"verifier_prompt.*no use"):
        ask(llm, QUESTION, verifier_prompt="{answer}")


def test_a_published_cross_encoder_takes_a_pair_of_texts(engine):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    try:
        folder = snapshot_download(name, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"needs {name} from the Hugging Face hub: {error}")
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    llm = engine.__wrapped__(DEMO_MODEL, prism_verifier_model=folder, **SMALL)
    check(
        llm, lambda answer: model(**tokenizer(QUESTION, answer, return_tensors="pt")).logits.sigmoid().item()
    )
