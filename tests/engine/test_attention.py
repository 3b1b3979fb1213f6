"""Attention over pages against dense attention. With a GPU, vLLM's kernels run on it."""

import functools
from unittest import mock

import pytest
import torch

from tests.helpers import DEVICE
from tests.reference.kernels import (
    STAND_IN_KERNELS,
    attend_stand_in,
    attention_error,
    padded_attention,
    write_stand_in,
)
from vllm_prism.engine.attention.kernel_attention import flash_kernels, triton_kernels
from vllm_prism.engine.attention.torch_attention import TorchAttention
from vllm_prism.engine.cpu.attention import NumbaAttention

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 4e-2, torch.float16: 5e-3}
with_each_mask = pytest.mark.parametrize("attention_block", [0, 32, 12, 1])
needs_avx512_bf16 = pytest.mark.skipif(not NumbaAttention.is_supported(), reason="needs AVX-512 BF16")
numba_error = functools.partial(attention_error, NumbaAttention, torch.device("cpu"), torch.bfloat16)


@with_each_mask
@pytest.mark.parametrize("heads", [(4, 4, 32), (7, 1, 16)], ids=str)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_torch_attention_equals_dense(dtype, heads, attention_block):
    assert attention_error(TorchAttention, DEVICE, dtype, attention_block, heads) < TOLERANCES[dtype]


@with_each_mask
def test_torch_attention_takes_long_rows_in_parts(attention_block):
    with mock.patch("vllm_prism.engine.attention.torch_attention._MAX_SCORES", 2000):
        assert attention_error(TorchAttention, DEVICE, torch.float32, attention_block) < 1e-5


def test_large_scores_keep_their_precision_in_bfloat16():
    # Rounded as they are, scores of 100 are off by a quarter, and the result by more than 0.2.
    assert attention_error(TorchAttention, DEVICE, torch.bfloat16, spread=50) < TOLERANCES[torch.bfloat16]


@needs_avx512_bf16
@with_each_mask
@pytest.mark.parametrize("heads", [(4, 4, 32), (7, 1, 16), (4, 2, 80)], ids=str)
@pytest.mark.parametrize("num_threads", [1, 3])
def test_numba_attention_equals_dense(num_threads, heads, attention_block):
    with mock.patch("torch.get_num_threads", return_value=num_threads):
        assert numba_error(attention_block, heads) < TOLERANCES[torch.bfloat16]


@needs_avx512_bf16
def test_numba_attention_takes_large_scores_and_passes_nan_on():
    assert numba_error(spread=50) < TOLERANCES[torch.bfloat16]

    def with_a_nan_key(memory, layout):
        attention = NumbaAttention(memory, layout)

        def attend(layer, query, key, value, output):
            key[0, 0, 0] = torch.nan
            attention(layer, query, key, value, output.zero_())
            assert output[0, 0].isnan().all() and not output[-1].isnan().any()

        return attend

    attention_error(with_a_nan_key, torch.device("cpu"), torch.bfloat16)


@with_each_mask
def test_padded_launch_describes_dense_attention(attention_block):
    build = functools.partial(padded_attention, STAND_IN_KERNELS)
    assert attention_error(build, DEVICE, torch.float32, attention_block) < 1e-5


@pytest.mark.triton
@pytest.mark.parametrize(
    ("dtype", "attention_block", "heads"),
    [(torch.float32, 0, (2, 2, 32)), (torch.float32, 12, (4, 2, 16)), (torch.float16, 32, (7, 1, 32))],
    ids=str,
)
def test_tritons_kernel_equals_dense(monkeypatch, dtype, attention_block, heads):
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    kernels = triton_kernels() if DEVICE.type == "cuda" else triton_kernels()._replace(write=write_stand_in)
    build = functools.partial(padded_attention, kernels)
    assert attention_error(build, DEVICE, dtype, attention_block, heads) < TOLERANCES[dtype]


@pytest.mark.triton
def test_triton_is_launched_as_vllm_would_launch_it():
    from vllm.v1.attention.ops import triton_unified_attention as vllms

    from vllm_prism.engine.attention import triton_attention as ours

    attend, kernel = ours.TritonAttention(), mock.MagicMock()

    def check(**arguments):
        attend(**arguments)
        vllms.unified_attention(**arguments, **ours._UNUSED)
        grids, launches = kernel.__getitem__.call_args_list, kernel.__getitem__.return_value.call_args_list
        assert grids[-2] == grids[-1]
        ours_got, vllms_got = (
            {name: id(own) if torch.is_tensor(own) else own for name, own in launch.kwargs.items()}
            for launch in launches[-2:]
        )
        assert ours_got == vllms_got
        attend_stand_in(**arguments)

    build = functools.partial(padded_attention, STAND_IN_KERNELS._replace(attend=check))
    with (
        mock.patch.object(ours, "kernel_unified_attention", kernel),
        mock.patch.object(vllms, "kernel_unified_attention", kernel),
    ):
        for heads in (4, 2, 32), (8, 2, 16):
            attention_error(build, DEVICE, torch.float32, heads=heads)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@with_each_mask
@pytest.mark.parametrize("heads", [(32, 32, 128), (28, 4, 128)], ids=str)
@pytest.mark.parametrize("version", [2, 3])
def test_flash_attention_equals_dense(version, heads, attention_block):
    from vllm.v1.attention.backends.fa_utils import is_fa_version_supported

    if not is_fa_version_supported(version):
        pytest.skip(f"this card has no FlashAttention {version}")
    build = functools.partial(padded_attention, flash_kernels(version))
    assert attention_error(build, DEVICE, torch.bfloat16, attention_block, heads) < TOLERANCES[torch.bfloat16]
