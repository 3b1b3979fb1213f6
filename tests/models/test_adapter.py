"""`adapter` against PEFT's own merge, and `reload_weights`."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn

from tests.helpers import ALL_FAMILIES, FAMILIES, GOLDEN, complete, copy_checkpoint, logits_of
from tests.reference.network import Network
from vllm_prism import verify

TOKENS = list(range(10, 74))
SMALL = {"max_model_len": 256, "max_num_batched_tokens": 256}
LINEARS = r".*(_proj|attn_out|ff_out|query_key_value|dense|lm_head)"


def tensors_of(family):
    return load_file(GOLDEN / family / "model.safetensors")


def module_tree(family):
    """Modules under the publisher's names, for PEFT to adapt. It has no forward."""
    root, tensors = nn.Module(), tensors_of(family)
    for name, tensor in tensors.items():
        *path, leaf = name.split(".")
        parent = root
        for depth, part in enumerate(path, 1):
            if not hasattr(parent, part):
                module, weight = nn.Module(), tensors.get(".".join([*path, "weight"]))
                if depth == len(path) and weight.ndim == 2:
                    is_embedding = part in ("wte", "embed_tokens", "word_embeddings")
                    module = (
                        nn.Embedding(*weight.shape) if is_embedding else nn.Linear(*weight.shape[::-1], False)
                    )
                parent.add_module(part, module)
            parent = getattr(parent, part)
        setattr(parent, leaf, nn.Parameter(tensor.float()))
    return root


def trained(family, folder, seed=0, **options):
    """Saves an adapter, and returns the logits of PEFT's merge of it."""
    torch.manual_seed(seed)
    model = get_peft_model(module_tree(family), LoraConfig(**{"r": 4, "target_modules": LINEARS} | options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=False)
    return Network(GOLDEN / family, tensors=model.merge_and_unload().state_dict())(torch.tensor([TOKENS]))[0]


def assert_gives(llm, logits):
    torch.testing.assert_close(logits_of(llm, TOKENS), logits, atol=2e-3, rtol=0)


@pytest.fixture(scope="module")
def adapted(engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    trained("dream", folder)
    return engine.__wrapped__("dream", prism_adapter=str(folder), **SMALL), folder


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_an_adapter_gives_pefts_logits(engine, tmp_path, family):
    expected = trained(family, tmp_path)
    assert (expected - logits_of(engine(family), TOKENS)).abs().max() > 0.1
    assert_gives(engine.__wrapped__(family, prism_adapter=str(tmp_path), **SMALL), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 20}},
        {"use_dora": True, "target_modules": ["embed_tokens", "v_proj", "down_proj"]},
        {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["lm_head"], "bias": "all"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_reload_reads_the_adapter_again_whatever_its_kind(adapted, options):
    llm, folder = adapted
    expected = trained("dream", folder, **options)
    llm.collective_rpc("reload_weights")
    assert_gives(llm, expected)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("llada", {}, "which the checkpoint lacks"),
        ("dream", {"peft_type": "IA3"}, "peft_type='IA3'"),
        ("dream", {"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
    ],
)
def test_an_adapter_that_cannot_be_merged_leaves_the_model_as_it_was(adapted, family, change, message):
    llm, folder = adapted
    before, config = logits_of(llm, TOKENS), folder / "adapter_config.json"
    trained(family, folder, seed=1)
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        llm.collective_rpc("reload_weights")
    assert_gives(llm, before)


def test_a_missing_adapter_is_named_before_any_weights_load(engine, tmp_path):
    with pytest.raises(ValueError, match=r"needs adapter_config\.json"):
        engine.__wrapped__("dream", prism_adapter=str(tmp_path))


@pytest.mark.parametrize("family", FAMILIES)
def test_after_a_reload_an_engine_is_as_one_started_on_the_new_weights(engine, tmp_path, family):
    def results(llm):
        found = complete(llm, TOKENS, max_tokens=12, question="Why?", initial_width=3, seed=0)[1]
        return [own.text for own in found.candidates], verify(llm, "Why?", ["So."])

    torch.manual_seed(0)
    folder = copy_checkpoint(family, tmp_path)
    save_file(
        {name: own * (1 + torch.randn_like(own) / 4) for name, own in tensors_of(family).items()},
        folder / "model.safetensors",
    )
    llm = engine.__wrapped__(family, **SMALL)
    before = results(llm)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
    assert before != results(llm) == results(engine.__wrapped__(folder, **SMALL))
    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(tensors_of(family).items())})
    assert results(llm) == before


def test_new_weights_that_do_not_fit_leave_the_model_as_it_was(engine):
    llm, tensors = (
        engine.__wrapped__("llada2", **SMALL),
        {name: own * 2 for name, own in tensors_of("llada2").items()},
    )
    expected = logits_of(llm, TOKENS)
    for bad, message in [
        (tensors | {"lm_head.weight": torch.ones(3, 3)}, r"lm_head.weight has shape \[3, 3\]"),
        (tensors | {"model.x": torch.ones(1)}, "holds model.x"),
        (dict(list(tensors.items())[:-1]), "lack 1 of"),
    ]:
        with pytest.raises(ValueError, match=message):
            llm.collective_rpc("reload_weights", args=(list(bad.items()),))
    with pytest.raises(ValueError, match=r"no place for|shape|lack"):
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(GOLDEN / "dream")})
    assert_gives(llm, expected)
    llm.collective_rpc("reload_weights")
    assert_gives(llm, logits_of(engine("llada2"), TOKENS))
