"""SDAR, dllm-hub's models, LLaDA-MoE and LLaDA2.1's editing, against their publishers' outputs and files."""

import gzip
import json
import math
import shutil
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from vllm import ModelRegistry
from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.tokenizers import cached_tokenizer_from_config

from benchmarks.checkpoints import Shape, write_checkpoint
from tests.engine.test_pages import TIGHT
from tests.helpers import GOLDEN, ask, complete, copy_checkpoint, logits_of, user
from tests.models.test_models import GREEDY, build_on_meta, expected
from tests.reference.network import Network
from vllm_prism import PrismParams
from vllm_prism.decoding.chat_markup import learn_markup
from vllm_prism.engine import registry
from vllm_prism.models.loading import checkpoint_names


def cases(folder):
    return list(enumerate(json.loads((GOLDEN / folder / "expected.json").read_text())["generate"]))


def in_our_words(folder, theirs):
    """The engine that runs a golden case, and its settings."""
    if folder == "sdar":
        threshold = theirs["confidence_threshold"] if "dynamic" in theirs["remasking_strategy"] else 1
        # With one token left after the filter, the publisher is sure of everything.
        ours = {
            "steps_per_block": theirs["denoising_steps"],
            "commit_threshold": threshold * (theirs["top_k"] != 1),
        }
        return folder, ours | {"max_tokens": theirs["gen_length"], "block_length": theirs["block_length"]}
    length, block = (
        theirs.get(one, theirs.get(other))
        for one, other in (("gen_length", "max_new_tokens"), ("block_length", "block_size"))
    )
    steps = math.ceil(theirs["steps"] / math.ceil(length / block))
    name = folder if folder == "llada_moe" else f"{folder.removeprefix('a2d_')}_{theirs['sampler']}"
    return name, {
        "max_tokens": length,
        "block_length": block,
        "steps_per_block": steps,
        "commit_threshold": 1,
    }


@pytest.mark.parametrize(
    "family", ["sdar", "llada_moe", "qwen3_mdlm", "qwen2_mdlm", "qwen3_bd3lm", "qwen2_bd3lm"]
)
def test_logits_equal_the_publishers(engine, family):
    golden, block = expected(family), 4 if family == "sdar" else 32
    for case in ["bd3lm"] if "bd3lm" in family else range(3):
        tokens, logits = golden[f"input_ids_{case}"], golden[f"logits_{case}"]
        torch.testing.assert_close(
            logits_of(engine(family), tokens.tolist(), block), logits, atol=1e-3, rtol=0
        )
        plain = Network(GOLDEN / family)(tokens[None], block, reply_start=len(tokens))[0]
        torch.testing.assert_close(plain, logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("folder", ["sdar", "a2d_qwen3", "a2d_qwen2", "llada_moe"])
def test_greedy_tokens_and_their_steps_equal_the_publishers(engine, folder):
    golden = expected(folder)
    for index, case in cases(folder):
        family, settings = in_our_words(folder, case["settings"])
        _, found = complete(
            engine(family), golden[f"gen_prompt_{index}"].tolist(), details=True, **GREEDY, **settings
        )
        assert found.candidates[0].token_ids == golden[f"gen_output_{index}"].tolist(), index
        assert found.candidates[0].steps == (golden[f"gen_step_{index}"] + 1).tolist(), index


def test_sdars_mixture_equals_transformers_qwen3_moe(engine, tmp_path):
    shape = Shape("sdar_moe", 32, 2, 2, 1, 32, 64, experts=6, routed=2, expert_width=16, head_width=32)
    folder, tokens = write_checkpoint(shape, tmp_path), torch.arange(10, 50)
    config = transformers.Qwen3MoeConfig(
        **json.loads((folder / "config.json").read_text()) | {"model_type": "qwen3_moe", "auto_map": {}}
    )
    model = transformers.Qwen3MoeForCausalLM.from_pretrained(
        folder, config=config, dtype="float32", attn_implementation="sdpa"
    )
    blocks = torch.arange(len(tokens)) // 4
    theirs = model(tokens[None], attention_mask=(blocks[None, :] <= blocks[:, None])[None, None]).logits[0]
    torch.testing.assert_close(
        logits_of(engine.__wrapped__(folder), tokens.tolist(), 4), theirs, atol=1e-3, rtol=0
    )


def editing(theirs):
    return GREEDY | {
        "max_tokens": theirs["gen_length"],
        "commit_threshold": theirs["threshold"],
        "edit_threshold": theirs["editing_threshold"],
        "max_edit_steps": theirs["max_post_steps"],
        "steps_per_block": 32 // theirs["num_to_transfer"],
    }


@pytest.mark.parametrize(("index", "case"), cases("llada21"))
def test_edits_equal_the_publishers_and_a_stream_sends_only_finished_blocks(engine, index, case):
    llm, golden = engine("llada2"), load_file(GOLDEN / "llada21/expected.safetensors")
    prompt, settings = golden[f"gen_prompt_{index}"].tolist(), editing(case["settings"])
    output, found = complete(llm, prompt, **settings)
    assert list(output.outputs[0].token_ids) == golden[f"gen_output_{index}"].tolist()
    assert found.nfe == golden[f"gen_nfe_{index}"]

    params, sent, ends = PrismParams(output_kind=RequestOutputKind.DELTA, **settings), [], []
    llm.llm_engine.add_request("0", {"prompt_token_ids": prompt}, params)
    while llm.llm_engine.has_unfinished_requests():
        for piece in llm.llm_engine.step():
            sent += piece.outputs[0].token_ids
            ends.append((len(prompt) + len(sent)) % 32)
    assert sent == list(output.outputs[0].token_ids) and set(ends[:-1]) == {0}


def test_a_search_edits_and_gives_the_same_candidates_in_a_small_pool(engine):
    stated = {"preset": "paper", "initial_width": 5, "final_width": 3, "block_length": 8, "max_tokens": 40}
    stated |= {"verifier": "random", "seed": 0, "remask_count": 6, "template": "<|mask:19|>, so <|mask:9|>"}
    unedited, edited, tight = (
        complete(llm, range(10, 31), edit_threshold=threshold, **stated)[1]
        for llm, threshold in (
            (engine("llada2"), None),
            (engine("llada2"), 0.3),
            (engine("llada2", **TIGHT), 0.3),
        )
    )
    assert edited.forks and unedited.candidates != edited.candidates == tight.candidates
    assert all(", so " in own.text for own in edited.candidates)


def test_editing_is_refused_where_it_cannot_work(engine):
    for family, stated in (
        ("llada", {}),
        ("llada2", {"cache": "shared"}),
        ("llada2", {"structured_outputs": StructuredOutputsParams(regex="a")}),
    ):
        with pytest.raises(ValueError, match="edit_threshold"):
            ask(engine(family), "Hi", edit_threshold=0.5, **stated)


def test_dllm_hubs_kind_comes_from_its_name_or_its_operator(tmp_path):
    def is_block_causal(folder, **arguments):
        return (
            EngineArgs(model=str(folder), **arguments)
            .create_model_config()
            .hf_config.conventions.block_causal
        )

    folder = copy_checkpoint("a2d_qwen3", tmp_path)
    with pytest.raises(ValueError, match="--hf-overrides"):
        is_block_causal(folder)
    assert is_block_causal(folder, hf_overrides={"diffusion_type": "bd3lm"})
    assert not is_block_causal(
        copy_checkpoint("a2d_qwen3", tmp_path / "from-bd3lm/Qwen3-0.6B-diffusion-MDLM-v0.1")
    )


def test_dllm_hubs_chats_are_rendered_without_thinking(engine):
    llm, params = engine("qwen3_mdlm"), PrismParams(sampler="plain", max_tokens=1)
    assert llm.chat(user("Hi"), params)[0].prompt.endswith("<think>\n\n</think>\n\n")
    assert (
        "<think>"
        not in llm.chat(user("Hi"), params, chat_template_kwargs={"enable_thinking": True})[0].prompt
    )


def test_a_reasoning_parser_leaves_the_thinking_free(engine):
    llm = engine.__wrapped__("sdar", reasoning_parser="qwen3")
    stated = {"structured_outputs": StructuredOutputsParams(regex="[0-9]{3}"), "preset": "paper", "seed": 0}
    bias = {llm.get_tokenizer().convert_tokens_to_ids("</think>"): 6}
    found = ask(llm, "Hi", logit_bias=bias, max_tokens=80, temperature=2, verifier="random", **stated)[1]
    parts = [own.text.partition("</think>") for own in found.candidates if own.finish_reason == "stop"]
    assert all(answer.isdigit() and len(answer) == 3 for *_, answer in parts)
    assert any(len(thinking) > 3 for thinking, *_ in parts)


@pytest.mark.parametrize("is_first", [True, False])
def test_another_plugin_that_serves_the_model_is_named(engine, is_first):
    engine("sdar")
    with mock.patch.dict(ModelRegistry.models), mock.patch.dict(registry._replaced):
        ModelRegistry.register_model("SDARForCausalLM", "rival.models:Model")
        if is_first:
            registry.register_families()
        with pytest.raises(Exception, match=r"Both vllm-prism and rival serve .*VLLM_PLUGINS"):
            EngineArgs(model=str(GOLDEN / "sdar")).create_model_config()
        EngineArgs(model=str(GOLDEN / "llada")).create_model_config()


@pytest.mark.parametrize(
    "name", ["SDAR-4B-Chat", "SDAR-8B-Chat", "SDAR-30B-A3B-Chat", "LLaDA2.0-mini", "LLaDA2.1-mini"]
)
def test_real_index_is_consumed_whole(engine, shared, tmp_path, name):
    engine("llada")
    (file,) = (shared / "models/published" / name).glob("*.index.json*")
    index = json.loads(gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes())
    shutil.copy(file.with_name("config.json"), tmp_path)
    model, _ = build_on_meta(tmp_path)
    assert checkpoint_names(model, model.config).keys() == index["weight_map"].keys()
    # LLaDA2.1 stores its experts' biases in float32.
    assert 2 * sum(own.numel() for own in model.parameters()) == index["metadata"]["total_size"] - 9728 * (
        "2.1" in name
    )


@pytest.mark.parametrize(
    ("name", "num_parameters"),
    [
        ("LLaDA-MoE-7B-A1B-Base", 7_356_880_896),
        ("Qwen3-0.6B-diffusion.RECONSTRUCTED", 596_049_920),
        ("Fast_dLLM_v2_1.5B.RECONSTRUCTED", 1_543_714_304),
    ],
)
def test_a_config_with_no_index_builds_a_model_of_the_published_size(
    engine, shared, tmp_path, name, num_parameters
):
    engine("llada")
    (folder := tmp_path / "mdlm").mkdir()
    shutil.copy(shared / "models/published" / name / "config.json", folder)
    assert sum(own.numel() for own in build_on_meta(folder)[0].parameters()) == num_parameters


@pytest.mark.parametrize("is_trusted", [False, True])
@pytest.mark.parametrize("name", ["SDAR-1.7B-Chat", "SDAR-8B-Chat", "SDAR-30B-A3B-Chat", "Fast_dLLM_v2_7B"])
def test_real_qwen_tokenizer_files_give_the_published_control_tokens(
    engine, shared, tmp_path, name, is_trusted
):
    """Qwen's vocabulary is Dream's, which is the one at hand."""
    engine("llada")
    published = shared / "models/published"
    shutil.copytree(published / name, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    tmp_path.chmod(0o700)
    for part in ("vocab.json", "merges.txt"):
        shutil.copyfile(published / "Dream-v0-Instruct-7B.tokenizer" / part, tmp_path / part)
    config = EngineArgs(model=str(tmp_path), trust_remote_code=is_trusted).create_model_config()
    tokenizer = cached_tokenizer_from_config(config)
    mask_id, end_ids = config.hf_config.control_ids(tokenizer)
    assert (mask_id, end_ids[0]) == (151669 if "SDAR" in name else 151665, 151645)
    assert learn_markup(tokenizer, None).turn_change == "<|im_end|>\n<|im_start|>assistant\n"
