"""The networks against their publishers' outputs, and against real checkpoints' layouts."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer, Qwen2Tokenizer
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs

from tests.helpers import FAMILIES, GOLDEN, ask, complete, copy_checkpoint, logits_of
from tests.reference.network import Network
from vllm_prism.decoding.vocabulary import Vocabulary
from vllm_prism.models.decoder import DiffusionDecoder
from vllm_prism.models.loading import checkpoint_names
from vllm_prism.serving.conversation import Conversation

GREEDY = {"sampler": "plain", "temperature": 0, "cache": "exact"}


def expected(family):
    return load_file(GOLDEN / family / "expected.safetensors")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("case", range(3))
def test_logits_equal_the_publishers(engine, family, case):
    tokens, logits = (expected(family)[f"{name}_{case}"] for name in ("input_ids", "logits"))
    torch.testing.assert_close(logits_of(engine(family), tokens.tolist()), logits, atol=1e-3, rtol=0)
    torch.testing.assert_close(Network(GOLDEN / family)(tokens[None])[0], logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "case", "settings"),
    [
        ("llada", 0, {"max_tokens": 64, "commit_threshold": 1}),
        ("llada", 1, {"max_tokens": 48, "commit_threshold": 1, "block_length": 16, "steps_per_block": 6}),
        ("llada2", 0, {"max_tokens": 64}),
        ("llada2", 1, {"max_tokens": 40, "commit_threshold": 0.5, "steps_per_block": 8}),
        ("fast_dllm", 0, {"max_tokens": 63, "commit_threshold": 0.9}),
        ("fast_dllm", 1, {"max_tokens": 44, "commit_threshold": 1}),
        ("fast_dllm", 2, {"max_tokens": 65, "commit_threshold": 0.6}),
        ("fast_dllm", 3, {"max_tokens": 50, "commit_threshold": 0.9, "block_length": 32}),
    ],
)
def test_greedy_tokens_equal_the_publishers(engine, family, case, settings):
    golden = expected(family)
    output, found = complete(engine(family), golden[f"gen_prompt_{case}"].tolist(), **GREEDY, **settings)
    assert list(output.outputs[0].token_ids) == golden[f"gen_output_{case}"].tolist()
    # LLaDA2's own loop goes on to the end of the block that holds the last token.
    assert found.nfe == golden[f"gen_step_{case}"].max() + 1


def build_on_meta(path):
    config = EngineArgs(
        model=str(path), tokenizer=str(GOLDEN / "llada"), dtype="bfloat16"
    ).create_engine_config()
    with set_current_vllm_config(config), torch.device("meta"):
        return DiffusionDecoder(vllm_config=config), config.model_config


def llada2_tensors(config):
    """The published layout of LLaDA2.0, of which no index is at hand."""
    hidden, head = config["hidden_size"], config["head_dim"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]

    def mlp(prefix, width):
        shapes = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
        return {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}

    tensors = dict.fromkeys(
        ["model.word_embeddings.weight", "lm_head.weight"], (config["vocab_size"], hidden)
    )
    tensors["model.norm.weight"] = (hidden,)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        tensors |= {f"{layer}.{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
        tensors |= {f"{layer}.attention.{name}_layernorm.weight": (head,) for name in ("query", "key")}
        tensors[f"{layer}.attention.query_key_value.weight"] = ((heads + 2 * kv_heads) * head, hidden)
        tensors[f"{layer}.attention.dense.weight"] = (hidden, heads * head)
        if index < config["first_k_dense_replace"]:
            tensors |= mlp(f"{layer}.mlp", config["intermediate_size"])
            continue
        tensors[f"{layer}.mlp.gate.weight"] = (config["num_experts"], hidden)
        tensors[f"{layer}.mlp.gate.expert_bias"] = (config["num_experts"],)
        for name in ("shared_experts", *(f"experts.{expert}" for expert in range(config["num_experts"]))):
            tensors |= mlp(f"{layer}.mlp.{name}", config["moe_intermediate_size"])
    return tensors


def published_file(shared, model, name):
    folder = shared / "models/published"
    return folder / model / name if (folder / model).is_dir() else folder / f"{model}.{name}"


@pytest.fixture
def published(shared, tmp_path, engine):
    engine("llada")

    def folder(name):
        for part in ("config", "generation_config"):
            if (source := published_file(shared, name, f"{part}.json")).exists():
                shutil.copy(source, tmp_path / f"{part}.json")
        return tmp_path

    return folder


@pytest.mark.parametrize("name", ["LLaDA-8B-Instruct", "Dream-v0-Instruct-7B", "Fast_dLLM_v2_7B"])
def test_real_index_is_consumed_whole(published, shared, name):
    index = json.loads(published_file(shared, name, "model.safetensors.index.json").read_text())
    model, model_config = build_on_meta(published(name))
    names = checkpoint_names(model, model.config)
    assert names.keys() == index["weight_map"].keys()
    assert 2 * sum(p.numel() for p in model.parameters()) == index["metadata"]["total_size"]
    assert model_config.max_model_len == 4096

    config = model.config
    hidden, kv = config.hidden_size, config.num_key_value_heads * 128
    widths = {
        "k_proj": kv,
        "v_proj": kv,
        "gate_proj": config.intermediate_size,
        "up_proj": config.intermediate_size,
    }
    widths |= {"embed_tokens": config.vocab_size, "lm_head": config.vocab_size}

    def tensor(own):
        module, kind = own.split(".")[-2:]
        shape = [widths.get(module, hidden), config.intermediate_size if module == "down_proj" else hidden]
        return torch.empty(shape[:1] if kind == "bias" or "norm" in module else shape, device="meta")

    loaded = model.load_weights((name, tensor(names[name])) for name in index["weight_map"])
    assert loaded == {name for name, _ in model.named_parameters()}


@pytest.mark.parametrize(
    ("name", "num_parameters"),
    [("LLaDA2.0-mini.RECONSTRUCTED", 16_255_643_392), ("LLaDA2.0-flash", 102_889_705_216)],
)
def test_real_llada2_layout_is_consumed_whole(published, name, num_parameters):
    folder = published(name)
    tensors = llada2_tensors(json.loads((folder / "config.json").read_text()))
    model, _ = build_on_meta(folder)
    assert checkpoint_names(model, model.config).keys() == tensors.keys()
    assert (
        sum(p.numel() for p in model.parameters()) == sum(map(math.prod, tensors.values())) == num_parameters
    )
    assert model.config.use_qk_norm
    if "mini" in name:
        loaded = model.load_weights(
            (name, torch.empty(shape, device="meta")) for name, shape in tensors.items()
        )
        assert loaded == {name for name, _ in model.named_parameters()}


def test_real_dream_tokenizer_loads_without_remote_code(published, shared):
    folder = published("Dream-v0-Instruct-7B")
    shutil.copytree(
        shared / "models/published/Dream-v0-Instruct-7B.tokenizer",
        folder,
        dirs_exist_ok=True,
        copy_function=shutil.copyfile,
    )
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    vocabulary = Vocabulary(tokenizer, *AutoConfig.from_pretrained(folder).control_ids(tokenizer))
    assert {9454, 7414, 9693} <= set(vocabulary.yes_ids) and {2753, 2308, 2152} <= set(vocabulary.no_ids)
    assert (vocabulary.mask_id, vocabulary.end_ids) == (151666, (151645, 151643))
    assert vocabulary.banned_ids(152064) == list(range(151666, 152064))
    text = "Café №42 costs $1,000.50\n\n\tdef f(x): return x**2  # 好"
    assert tokenizer.encode(text) == Qwen2Tokenizer.from_pretrained(folder).encode(text)
    assert tokenizer.decode(tokenizer.encode(text)) == text
    rendered = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)
    assert vocabulary.chat_prompt("Hi") == rendered["input_ids"]
    assert Conversation.from_prompt(rendered["input_ids"], vocabulary) == Conversation([("user", "Hi")])


def test_sharded_dream_with_its_published_kind_of_tokenizer(engine, tmp_path):
    folder = copy_checkpoint("dream", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    for name in ("model.safetensors", "tokenizer.json"):
        (folder / name).unlink()
    shutil.copytree(GOLDEN / "dream_published_tokenizer", folder, dirs_exist_ok=True)
    shards = {name: f"model-0000{1 + index % 3}-of-00003.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    prompt = expected("dream")["gen_prompt_0"].tolist()
    sharded, whole = (
        complete(engine(model), prompt, max_tokens=24, **GREEDY)[0] for model in (folder, "dream")
    )
    assert sharded.outputs[0].token_ids == whole.outputs[0].token_ids
    assert ask(engine(folder), "Hi", max_tokens=16, seed=0)[1].verifier_calls


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llada", "model.transformer.blocks.1.k_proj.weight"),
        ("llada", "model.transformer.ff_out.weight"),
        ("dream", "model.layers.2.self_attn.v_proj.bias"),
        ("llada2", "model.layers.1.mlp.experts.7.up_proj.weight"),
        ("llada2", "model.layers.2.mlp.gate.expert_bias"),
    ],
)
def test_missing_or_stray_tensor_is_named(engine, family, name):
    engine(family)
    tensors = {
        key: value.to("meta") for key, value in load_file(GOLDEN / family / "model.safetensors").items()
    }
    model, _ = build_on_meta(GOLDEN / family)
    with pytest.raises(ValueError, match=f"lacks 1 .*{name}"):
        model.load_weights(item for item in tensors.items() if item[0] != name)
    with pytest.raises(ValueError, match=r"holds model\.extra\.bias"):
        model.load_weights([*tensors.items(), ("model.extra.bias", tensors[name])])


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("llada", {"alibi": True}, "alibi"),
        ("llada", {"block_type": "sequential"}, "block_type"),
        ("llada", {"attention_layer_norm": True}, "attention_layer_norm"),
        ("dream", {"rope_scaling": {"type": "yarn", "factor": 4.0}}, "rope_scaling"),
        ("dream", {"use_sliding_window": True}, "use_sliding_window"),
        ("dream", {"architectures": ["DreamForCausalLM"]}, "DreamForCausalLM"),
        ("llada2", {"score_function": "softmax"}, "score_function"),
        ("llada2", {"block_size": 32, "expert_capacity": 48}, "LLaDA2.2"),
    ],
)
@pytest.mark.slow
def test_unimplemented_config_is_refused_by_name(tmp_path, family, change, named):
    with pytest.raises(ValueError, match=named):
        EngineArgs(model=str(copy_checkpoint(family, tmp_path, **change))).create_engine_config()


@pytest.mark.parametrize(
    ("family", "task", "own"),
    [
        ("llada", "math", {"remask_count": 2, "remask_pool": 6, "prune_interval": 4, "block_length": 32}),
        ("dream", "math", {"remask_count": 6, "prune_interval": 20, "decay": 1.2, "steps_per_block": 8}),
        ("llada2", "math", {"remask_count": 12, "remask_pool": 24, "commit_threshold": 0.85}),
        ("llada2", "code", {"remask_count": 6, "remask_pool": 12}),
    ],
)
def test_reference_preset_by_family(engine, family, task, own):
    settings = ask(engine(family), "Hi", preset="reference", task=task, max_tokens=8, initial_width=2)[
        1
    ].settings
    common = {"window": [0.4, 0.9], "cache": "exact", "vote": "weighted", "verifier_readout": "last"}
    assert settings.items() >= (common | own).items()


@pytest.mark.parametrize(
    ("family", "ends", "cache"),
    [
        ("llada", (284, 280), "adaptive"),
        ("dream", (281, 279), "adaptive"),
        ("llada2", (282, 280), "exact"),
        ("fast_dllm", (281,), "exact"),
    ],
)
def test_family_defaults_and_end_tokens(engine, family, ends, cache):
    llm = engine(family)
    settings = ask(llm, "Hi", max_tokens=2, sampler="plain")[1].settings
    assert (settings["cache"], settings["temperature"]) == (cache, 0.7)
    assert llm.model_config.hf_config.control_ids(llm.get_tokenizer())[1] == ends


def test_tied_llada_uses_its_embedding_as_its_head(engine, tmp_path):
    folder = copy_checkpoint("llada", tmp_path, weight_tying=True)
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.transformer.ff_out.weight"]
    save_file(tensors, folder / "model.safetensors")
    network, tokens = Network(folder), expected("llada")["input_ids_0"]
    network.weights["lm_head.weight"] = network.weights["embed_tokens.weight"]
    torch.testing.assert_close(
        logits_of(engine(folder), tokens.tolist()), network(tokens[None])[0], atol=1e-3, rtol=0
    )
