"""Checkpoints as trainers save them give the right model, or an error that names the cause."""

import json
import shutil
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from vllm import EngineArgs

from tests.helpers import GOLDEN, ask, complete, copy_checkpoint, logits_of, user
from vllm_prism import PrismParams, demo
from vllm_prism.decoding.rows import Row
from vllm_prism.engine.forward_builder import ForwardBuilder, RowOptions
from vllm_prism.serving.conversation import Conversation

TOKENS = list(range(40, 60))
SMALL = {"initial_width": 4, "final_width": 2, "max_tokens": 8, "seed": 0}
EMBEDDING, HEAD = "model.transformer.wte.weight", "model.transformer.ff_out.weight"


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize("has_base", [True, False])
def test_an_adapter_is_refused_by_name(tmp_path, has_base):
    folder = copy_checkpoint("llada", tmp_path) if has_base else tmp_path
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    save_file({"base_model.model.x.lora_A.weight": torch.ones(1)}, folder / "adapter_model.safetensors")
    with pytest.raises(ValueError, match=r"adapter \(adapter_config\.json\).*--prism-adapter"):
        EngineArgs(model=str(folder)).create_engine_config()


@pytest.mark.parametrize(
    ("family", "config", "change", "cause"),
    [
        ("llada", {}, lambda own: {f"base_model.model.{k}": v for k, v in own.items()}, "with an adapter on"),
        ("llada", {}, lambda own: {f"module.{k}": v for k, v in own.items()}, "others, such as module.model"),
        ("dream", {}, lambda own: own | {"lm_head.bias": torch.ones(3)}, "holds lm_head.bias"),
        ("llada", {"weight_tying": True}, dict, f"holds {HEAD}"),
        ("llada", {"vocab_size": 330}, dict, r"has shape \[320, 64\].*vocab_size 330"),
        ("llada", {"mlp_hidden_size": 128}, dict, r"has shape \[160, 64\].*intermediate_size 128"),
        ("llada", {"n_kv_heads": 1}, dict, r"k_proj.weight has shape.*num_key_value_heads 1"),
        ("llada2", {"moe_intermediate_size": 16}, dict, "experts.* does not fit its config"),
    ],
)
def test_tensors_that_belie_the_config_are_named(engine, tmp_path, family, config, change, cause):
    folder = copy_checkpoint(family, tmp_path, **config)
    edit_tensors(folder, change)
    with pytest.raises(ValueError, match=cause):
        engine.__wrapped__(folder)


def test_two_sets_of_weights_are_refused(engine, tmp_path):
    folder = copy_checkpoint("llada", tmp_path)
    shutil.copy(folder / "model.safetensors", folder / "model-00001-of-00001.safetensors")
    with pytest.raises(ValueError, match="twice; remove the stale file"):
        engine.__wrapped__(folder)
    index = {
        "weight_map": dict.fromkeys(
            load_file(folder / "model.safetensors"), "model-00001-of-00001.safetensors"
        )
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match="two sets of weights"):
        engine.__wrapped__(folder)


def test_a_broken_generation_config_is_not_passed_over(tmp_path):
    folder = copy_checkpoint("llada", tmp_path)
    (folder / "generation_config.json").write_text('{"prism": {"vote": "best",}}')
    with pytest.raises(ValueError, match=r"generation_config\.json in .* is not valid JSON"):
        EngineArgs(model=str(folder)).create_engine_config()


def test_a_fine_tune_with_a_wrappers_name_and_more_tokens_is_the_same_model(engine, tmp_path):
    folder = copy_checkpoint("llada", tmp_path, architectures=["FSDPLLaDAModelLM"], vocab_size=323)
    edit_tensors(
        folder, lambda own: own | {name: torch.cat([own[name], own[name][:3]]) for name in (EMBEDDING, HEAD)}
    )
    grown = logits_of(engine.__wrapped__(folder), TOKENS)
    assert grown.shape[1] == 323
    torch.testing.assert_close(grown[:, :320], logits_of(engine("llada"), TOKENS))


def test_a_trained_head_is_used_though_the_config_still_ties_it(engine, tmp_path):
    llm = engine.__wrapped__(copy_checkpoint("dream", tmp_path, tie_word_embeddings=True))
    torch.testing.assert_close(logits_of(llm, TOKENS), logits_of(engine("dream"), TOKENS))


@pytest.mark.parametrize(
    "other_turns", ["", "{% else %}{{ raise_exception('one turn only') }}"], ids=["dropped", "refused"]
)
def test_a_template_with_no_assistant_turn_serves(engine, tmp_path, other_turns):
    folder = copy_checkpoint("llada", tmp_path)
    template = "{% for m in messages %}{% if m.role == 'user' %}Q: {{ m.content }}" + other_turns
    edit_json(folder / "tokenizer_config.json", chat_template=template + "{% endif %}{% endfor %}\n A:")
    llm = engine.__wrapped__(folder)
    output, found = ask(llm, "Why?", **SMALL)
    assert found.verifier_calls
    vocabulary = llm.input_processor.prism_admission.model.vocabulary
    assert Conversation.from_prompt(output.prompt_token_ids, vocabulary).transcript() == "Why?"


def test_dream_loads_the_same_with_remote_code_trusted(engine, tmp_path):
    folder = copy_checkpoint("dream", tmp_path)
    (folder / "tokenizer.json").unlink()
    shutil.copytree(GOLDEN / "dream_published_tokenizer", folder, dirs_exist_ok=True)
    (folder / "tokenization_dream.py").write_text(
        "from transformers import PreTrainedTokenizer\nclass DreamTokenizer(PreTrainedTokenizer): ..."
    )
    trusting, wary = (engine.__wrapped__(folder, trust_remote_code=trust) for trust in (True, False))
    assert ask(trusting, "Hi", **SMALL)[1].candidates == ask(wary, "Hi", **SMALL)[1].candidates


@pytest.mark.parametrize(
    ("kind", "is_tied", "stated", "cause"),
    [
        ("ForTokenClassification", True, None, "is a LlamaForTokenClassification, whose own head"),
        ("ForSequenceClassification", False, "LlamaForCausalLM", "left random, such as lm_head.weight"),
    ],
)
def test_a_verifier_without_a_language_models_head_is_refused(engine, tmp_path, kind, is_tied, stated, cause):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=320, tie_word_embeddings=is_tied, **sizes)
    getattr(transformers, f"Llama{kind}")(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(GOLDEN / "llada").save_pretrained(tmp_path)
    if stated:
        edit_json(tmp_path / "config.json", architectures=[stated])
    with pytest.raises(ValueError, match=cause):
        engine.__wrapped__("llada", prism_verifier_model=str(tmp_path))


def test_a_row_can_not_read_what_it_does_not_compute():
    batch, row = ForwardBuilder(64), Row.whole(TOKENS, read=0)
    row.shift = 1
    batch.add(row, None, RowOptions(), None)
    with pytest.raises(IndexError, match="does not compute"):
        batch.pack()


def test_a_bare_question_to_a_chat_model_is_warned_of_once(engine):
    llm = engine.__wrapped__("llada")
    templated = llm.get_tokenizer().apply_chat_template(
        user("Hi"), tokenize=False, add_generation_prompt=True
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for prompt in (templated, TOKENS):
            complete(llm, prompt, **SMALL)
        assert not [warning for warning in caught if "LLM.chat" in str(warning.message)]
        for _ in range(2):
            llm.generate(["Why?", "How?"], PrismParams(**SMALL), use_tqdm=False)
    (warning,) = [warning for warning in caught if "LLM.chat" in str(warning.message)]
    assert warning.filename == __file__


def test_a_vote_that_means_little_says_so(demo_llm):
    question = demo.problems(1, 0)[0]["question"]
    assert (
        "every candidate was cut off at max_tokens (6)"
        in ask(demo_llm, question, max_tokens=6, seed=0)[1].notes
    )
    (note,) = ask(demo_llm, question, top_k=1, remask_count=0, seed=0)[1].notes
    assert "every candidate has the same text" in note
    assert not ask(demo_llm, question, sampler="plain", max_tokens=6)[1].notes
