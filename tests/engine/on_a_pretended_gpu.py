"""vLLM's CUDA platform on the dry run's stand-in card, with real tensors on the CPU.

A process has one platform, so test_gpu_path.py runs this file in one of its own.
"""

from benchmarks.dry_run import card

card.install(card.CARDS["4090"])

# ruff: noqa: E402
import logging
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from vllm.config import CompilationMode, CUDAGraphMode, set_current_vllm_config
from vllm.distributed import (
    init_distributed_environment,
    initialize_model_parallel,
    model_parallel_is_initialized,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype

from benchmarks.checkpoints import Shape, random_tensors, write_checkpoint
from benchmarks.quantize import SCHEMES, quantize, state_quantization
from tests.helpers import GOLDEN
from vllm_prism.engine.attention.kernel_attention import select_kernels
from vllm_prism.models.decoder import DiffusionDecoder

# vLLM would inspect the model in a new process, which has no pretended card.
registry._run_in_subprocess = lambda function: function()

SHAPE = Shape(hidden=256, layers=2, heads=2, kv_heads=1, mlp=384, vocab=512, experts=8, routed=2)
# By family, the checkpoint's names for a layer, its attention projections, its gate and up, and its down.
QWEN = (
    "model.layers.0",
    "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "mlp.gate_proj mlp.up_proj",
    "mlp.down_proj",
)
NAMES = {
    "llada": ("model.transformer.blocks.0", "q_proj k_proj v_proj", "ff_proj up_proj", "ff_out"),
    "dream": QWEN,
    "fast_dllm": QWEN,
    "sdar": QWEN,
    "qwen3_bd3lm": QWEN,
    "llada2": (QWEN[0], "attention.query_key_value", *QWEN[2:]),
}
each_checkpoint = pytest.mark.parametrize(("family", "scheme"), [(f, s) for f in NAMES for s in SCHEMES])


def configure(model=GOLDEN / "llada", **arguments):
    return EngineArgs(str(model), **{"dtype": "bfloat16"} | arguments).create_engine_config()


@pytest.fixture
def quantized(tmp_path):
    """Builds the model for a quantized checkpoint, and gives it with the checkpoint's tensors."""

    def build(family, scheme, skipped=(), **options):
        shape = replace(SHAPE, family=family)
        stored, _, description = quantize(random_tensors(shape), scheme, skipped, **options)
        save_file(stored, write_checkpoint(shape, tmp_path, with_weights=False) / "model.safetensors")
        state_quantization(tmp_path, description)
        config = configure(tmp_path, enforce_eager=True)
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
            if not model_parallel_is_initialized():
                init_distributed_environment(1, 0, f"file://{tmp_path}/store", 0, backend="gloo")
                initialize_model_parallel()
            return DiffusionDecoder(vllm_config=config), stored

    return build


def assert_holds(parameter, parts):
    """Side by side along their outputs, whichever way round the layer keeps them."""
    if parts[0].dim() == 1:
        return torch.testing.assert_close(parameter.data, torch.cat(parts), rtol=0, atol=0)
    joined = [torch.cat(parts, dim) for dim in (0, 1) if len({part.shape[1 - dim] for part in parts}) == 1]
    assert any(
        torch.equal(parameter.double(), form.double()) for whole in joined for form in (whole, whole.T)
    )


@each_checkpoint
def test_scales_and_packed_tensors_land_in_their_layers(quantized, family, scheme):
    model, stored = quantized(family, scheme)
    model.load_weights(stored.items())
    prefix, *projections = NAMES[family]
    layer = model.model.layers[0]
    modules = layer.self_attn.qkv_proj, layer.mlp.gate_up_proj, layer.mlp.down_proj
    for module, names in zip(modules, projections, strict=True):
        parameters = {name: value for name, value in module.named_parameters() if value.numel() > 2}
        assert any("scale" in name for name in parameters)
        for name, parameter in parameters.items():
            assert_holds(parameter, [stored[f"{prefix}.{part}.{name}"] for part in names.split()])


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("family", ["llada2", "llada_moe", "sdar_moe"])
def test_each_experts_tensors_land_in_its_place(quantized, family, scheme):
    model, stored = quantized(family, scheme)
    model.load_weights(stored.items())
    checked = set()
    for name, parameter in model.model.layers[1].mlp.experts.routed_experts.named_parameters(recurse=False):
        stack, _, leaf = name.partition("_")
        if stack in ("w13", "w2") and leaf not in ("bias", "weight_shape"):
            checked.add(leaf)
            for expert, own in enumerate(parameter):
                parts = ("gate_proj", "up_proj") if stack == "w13" else ("down_proj",)
                assert_holds(
                    own, [stored[f"model.layers.1.mlp.experts.{expert}.{part}.{leaf}"] for part in parts]
                )
    assert len(checked) >= 2


@each_checkpoint
def test_a_missing_scale_or_packed_tensor_is_refused_by_name(quantized, family, scheme):
    model, stored = quantized(family, scheme)
    prefix, attention, *_ = NAMES[family]
    modules = f"{prefix}.{attention.split()[-1]}.", "model.layers.1.mlp.experts.5.up_proj."
    needed = [name for name in stored if name.startswith(modules) and not name.endswith("g_idx")]
    assert len(needed) >= 2
    for missing in needed:
        with pytest.raises(ValueError, match=f"lacks 1 .*{re.escape(missing)}"):
            model.load_weights(item for item in stored.items() if item[0] != missing)


@each_checkpoint
def test_layers_that_the_checkpoint_names_stay_unquantized(quantized, family, scheme):
    prefix, _, gate_and_up, _ = NAMES[family]
    model, stored = quantized(family, scheme, [f"{prefix}.{name}" for name in gate_and_up.split()])
    model.load_weights(stored.items())
    mlp = model.model.layers[0].mlp
    assert [name for name, _ in mlp.gate_up_proj.named_parameters()] == ["weight"]
    assert any("scale" in name for name, _ in mlp.down_proj.named_parameters())


@pytest.mark.parametrize("scheme", SCHEMES[:2])
def test_lladas_head_may_be_quantized_too(quantized, scheme):
    # Recipes spare `lm_head`, and LLaDA's head has another name.
    model, stored = quantized("llada", scheme, with_head=True)
    model.load_weights(stored.items())
    assert_holds(model.lm_head.weight_scale, [stored["model.transformer.ff_out.weight_scale"]])


def test_gptqs_bias_of_zeros_is_passed_over_and_no_other(quantized):
    model, stored = quantized("llada", "gptq")
    name = "model.transformer.blocks.0.attn_out.bias"
    model.load_weights([*stored.items(), (name, torch.zeros(256))])
    with pytest.raises(ValueError, match=f"holds {name}"):
        model.load_weights([*stored.items(), (name, torch.ones(256))])


def test_by_default_the_model_is_compiled_and_captured_for_our_steps():
    config = configure().compilation_config
    assert (config.mode, config.cudagraph_mode) == (
        CompilationMode.VLLM_COMPILE,
        CUDAGraphMode.FULL_AND_PIECEWISE,
    )
    assert {16, 32, 256, 288, 4096} <= set(config.prefill_cudagraph_capture_token_sizes)
    assert config.splitting_ops == ["vllm::prism_attention"]


@pytest.mark.parametrize("arguments", [{"enforce_eager": True}, {"optimization_level": 0}], ids=str)
def test_vllms_flags_turn_both_off(arguments):
    config = configure(**arguments).compilation_config
    assert (config.mode, config.cudagraph_mode) == (CompilationMode.NONE, CUDAGraphMode.NONE)


@pytest.mark.parametrize(
    ("stated", "sizes"),
    [
        ({"max_cudagraph_capture_size": 64}, [16, 32, 48, 64]),
        ({"max_prefill_cudagraph_capture_tokens": 40}, [16, 32, 40]),
        ({"cudagraph_capture_sizes": [32, 256]}, [32, 256]),
        ({"prefill_cudagraph_capture_token_sizes": [24]}, [24]),
    ],
    ids=str,
)
def test_vllms_flags_size_the_graphs(stated, sizes):
    assert (
        configure(compilation_config=stated).compilation_config.prefill_cudagraph_capture_token_sizes == sizes
    )


@pytest.mark.parametrize(
    ("arguments", "name", "warns"),
    [
        ({}, "FLASH_ATTN", False),
        ({"dtype": "float32"}, "TRITON_ATTN", False),
        ({"attention_backend": "TRITON_ATTN"}, "TRITON_ATTN", False),
        ({"attention_backend": "FLASH_ATTN", "dtype": "float32"}, "TRITON_ATTN", True),
        ({"attention_backend": "FLASHINFER"}, "FLASH_ATTN", True),
    ],
    ids=str,
)
def test_attention_backend(arguments, name, warns):
    config = configure(**arguments)
    with mock.patch.object(
        logging.getLogger("vllm.vllm_prism.engine.attention.kernel_attention"), "warning"
    ) as warning:
        assert (select_kernels(config).name, warning.called) == (name, warns)


def test_a_card_too_old_for_flash_attention_gets_tritons():
    config = configure()
    with mock.patch("vllm.platforms.current_platform.has_device_capability", lambda wanted: wanted <= 75):
        assert select_kernels(config).name == "TRITON_ATTN"
