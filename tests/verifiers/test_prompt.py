"""The verifier's prompt: tokenized once, it gives the tokens of the whole message."""

import shutil
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast, Qwen2Tokenizer

from tests.helpers import ALL_FAMILIES, load_vocabulary
from vllm_prism import DEMO_MODEL
from vllm_prism.config.conventions import Conventions
from vllm_prism.config.settings import Settings
from vllm_prism.config.verifier_prompts import DEFAULT_PROMPTS
from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.decoding.vocabulary import Vocabulary
from vllm_prism.verifiers import BUILT_IN
from vllm_prism.verifiers.prompt import VerifierPrompt

PARTS = ["the", " the", "re", "'", "ll", " ", "  ", "\n", "\n\n", ":", ".", "1", " 23", "é", "二", "_", "\t"]
texts = st.lists(st.sampled_from(PARTS), max_size=8).map("".join)
templates = st.sampled_from(
    [*DEFAULT_PROMPTS.values(), "{answer}", "{question}{answer}", "{answer} {question}\n{answer}"]
)


def build(vocabulary, template, question, prefill=""):
    return VerifierPrompt.build(
        ModelInfo(vocabulary, Conventions(), 4096), template, question, prefill, "mask"
    )


def sentencepiece_like(**parts):
    """It puts a space before any text."""
    tokenizer = Tokenizer(models.BPE(unk_token="?"))
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    words = [first + second for first in PARTS for second in PARTS]
    trainer = trainers.BpeTrainer(special_tokens=["?"], show_progress=False)
    tokenizer.train_from_iterator([*words, *" ".join(DEFAULT_PROMPTS.values()).split()], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.fixture(scope="module", params=["demo", "dream", "metaspace", "prepend"])
def vocabulary(request, tmp_path_factory):
    if request.param == "demo":
        tokenizer = PreTrainedTokenizerFast.from_pretrained(DEMO_MODEL)
    elif request.param == "dream":
        published = request.getfixturevalue("shared") / "models/published/Dream-v0-Instruct-7B.tokenizer"
        tokenizer = Qwen2Tokenizer.from_pretrained(
            shutil.copytree(published, tmp_path_factory.mktemp("dream") / "t")
        )
    elif request.param == "metaspace":
        tokenizer = sentencepiece_like(pre_tokenizer=pre_tokenizers.Metaspace())
    else:
        steps = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer = sentencepiece_like(
            normalizer=steps, pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="never")
        )
    return Vocabulary(tokenizer, 1, [2])


@given(templates, texts, texts, texts)
def test_tokens_are_those_of_the_whole_message(vocabulary, template, question, prefill, answer):
    prompt = build(vocabulary, template, question, prefill)
    for text in (prefill, prefill + answer, answer):
        whole = vocabulary.chat_prompt(template.format(question=question, answer=text))
        row = prompt.row(vocabulary, text)
        assert (row.tokens.tolist(), row.reads[0]) == ([*whole, 1, 2], len(whole))
    spare = 4096 - prompt.row(vocabulary, prefill).length
    assert prompt.max_answer_tokens == spare // template.count("{answer}")


@pytest.mark.parametrize("question", ["a long question " * 100, "二" * 500])
def test_the_question_is_not_tokenized_again(question):
    prompt = build(load_vocabulary("llada")[1], DEFAULT_PROMPTS["math"], question)
    assert prompt.pieces[0] == "Solution:\n"


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_text_put_to_the_verifier_stays_text(family):
    tokenizer, vocabulary = load_vocabulary(family)
    controls = tokenizer.get_added_vocab()
    hostile = "".join(controls) + "{answer} {0} \\1"
    row = build(vocabulary, "{x} {question}|{answer}", hostile).row(vocabulary, "{question}" + hostile)
    empty = build(vocabulary, "{answer}", "").row(vocabulary, "")
    found, expected = ([token for token in own.tokens if token in controls.values()] for own in (row, empty))
    assert found == expected
    assert row.tokens[row.reads[0] :].tolist() == [vocabulary.mask_id, vocabulary.end_ids[0]]
    assert f"{{x}} {hostile}|{{question}}{hostile}" in vocabulary.decode(
        row.tokens, skip_special_tokens=False
    )


def test_every_verifier_can_be_named():
    assert {*BUILT_IN, "external"} == set(get_args(Settings.model_fields["verifier"].annotation))
