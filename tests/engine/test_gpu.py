"""The engine on a real GPU, in 16 bits and quantized. `make gpu-check` runs this with the goldens."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from benchmarks.checkpoints import Shape, random_tensors, write_checkpoint
from benchmarks.measure import random_prompt
from benchmarks.quantize import SCHEMES, quantize, state_quantization
from tests.helpers import DEVICE, FAMILIES, complete, logits_of, runner_of
from tests.reference.network import Network

pytestmark = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")

SHAPE = Shape(layers=3, kv_heads=2, experts=8, routed=2)
SMALL = {"dtype": "bfloat16", "max_model_len": 256, "max_num_batched_tokens": 256}


def assert_close_to(network, llm, tolerance):
    # A full graph, and piecewise ones.
    for length in (40, 150):
        tokens = random_prompt(length, seed=0)
        expected = network(torch.tensor([tokens]))[0]
        errors = (logits_of(llm, tokens) - expected).norm(dim=1) / expected.norm(dim=1)
        # Rounding sends a few tokens to other experts.
        assert errors.median() < tolerance
    _, found = complete(llm, tokens[:30], max_tokens=40, seed=0, top_p=0.9)
    assert found.forks and found.distinct > 1


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        *((family, {}) for family in FAMILIES),
        ("dream", {"attention_backend": "TRITON_ATTN"}),
        ("llada2", {"enforce_eager": True}),
    ],
    ids=str,
)
def test_bfloat16_is_close_to_float32(engine, tmp_path, family, arguments):
    folder = write_checkpoint(replace(SHAPE, family=family), tmp_path)
    assert_close_to(Network(folder), engine(folder, **SMALL | arguments), tolerance=0.03)


@pytest.mark.parametrize("family", FAMILIES[:3])
@pytest.mark.parametrize("scheme", ["fp8", *SCHEMES])
def test_quantized_model_computes_what_its_tensors_stand_for(engine, tmp_path, family, scheme):
    shape = replace(SHAPE, family=family)
    folder, tensors = write_checkpoint(shape, tmp_path), random_tensors(shape)
    if scheme != "fp8":
        stored, tensors, config = quantize(tensors, scheme)
        save_file(stored, folder / "model.safetensors")
        state_quantization(folder, config)
    llm = engine(folder, **SMALL, **({"quantization": "fp8"} if scheme == "fp8" else {}))
    assert runner_of(llm).model.model.layers[1].self_attn.o_proj.quant_config
    # fp8 rounds the activations too.
    assert_close_to(Network(folder, tensors=tensors), llm, tolerance=0.15 if "fp8" in scheme else 0.03)
