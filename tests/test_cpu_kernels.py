"""The CPU's numba kernels, against torch."""

import os
import subprocess
import sys
from unittest import mock

import numba
import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.reference.kernels import attention_error
from tests.reference.network import rotate
from vllm_prism.compute.cpu.attention import CpuAttention
from vllm_prism.compute.cpu.elementwise import rms_norm, rotate_, silu_and_mul
from vllm_prism.compute.cpu.floats import as_array, exp2, kernel, narrow, widen
from vllm_prism.engine.cpu.threads import share_torchs_threads

CPU = torch.device("cpu")
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 2e-3}
in_each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture(autouse=True)
def threads():
    with mock.patch.dict(os.environ):
        share_torchs_threads()


@numba.njit
def convert(source, target):
    for index in range(len(source)):
        target[index] = narrow(widen(source[index]), target)


def converted(source, dtype):
    target = torch.empty_like(source, dtype=dtype)
    convert(as_array(source), as_array(target))
    return target


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_float_converts_as_in_torch(dtype):
    every = torch.arange(1 << 16).to(torch.uint16).view(dtype)
    wide = every.float()
    torch.testing.assert_close(converted(every, torch.float32), wide, rtol=0, atol=0, equal_nan=True)
    ties = wide[:-1] / 2 + wide[1:] / 2
    values = torch.cat([wide, ties, wide * 1.3, wide * 1e3])
    torch.testing.assert_close(converted(values, dtype), values.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_exp2_is_as_precise_as_float32():
    powers = np.linspace(-125, 127, 20_011, dtype=np.float32)
    assert list(map(exp2, powers)) == pytest.approx(np.exp2(powers.astype(float)), rel=2e-7, abs=0)
    ends = [exp2(np.float32(power)) for power in (-np.inf, -200, 0, 200, np.inf, np.nan)]
    np.testing.assert_equal(ends, [0, 0, 1, np.inf, np.inf, np.nan])


@in_each_dtype
@pytest.mark.parametrize("causal_block", [0, 32, 12])
@pytest.mark.parametrize("heads", [(4, 2, 32), (28, 4, 128), (3, 3, 80), (2, 1, 4)], ids=str)
def test_paged_attention_equals_dense(dtype, causal_block, heads):
    assert attention_error(CpuAttention, CPU, dtype, causal_block, heads) < TOLERANCES[dtype]


def test_attention_holds_with_scores_whose_exponentials_overflow():
    assert attention_error(CpuAttention, CPU, torch.float32, spread=100) < 1e-3


def test_attention_is_right_on_a_processor_with_no_vector_extensions():
    check = f"{__file__}::test_paged_attention_equals_dense"
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", check, "-k", "bfloat16"],
        env=os.environ | {"NUMBA_CPU_NAME": "generic"},
        check=True,
        timeout=600,
    )


def assert_close(actual, expected):
    tolerance = TOLERANCES[actual.dtype]
    torch.testing.assert_close(actual.float(), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@in_each_dtype
def test_norm_takes_a_residual_or_the_heads_of_a_projection(dtype):
    torch.manual_seed(0)
    x, residual = torch.randn(2, 7, 200).to(dtype)
    x[3, 5], x[4] = torch.nan, 0
    weight, total = torch.randn(200).to(dtype), (x + residual).float()
    assert_close(rms_norm(x, weight, 0.1, residual), F.rms_norm(total, [200], weight.float(), 0.1))
    assert_close(residual, total)
    heads = x.view(7, 10, 20)[:, 2:5]
    assert_close(
        rms_norm(heads, weight[:20], 1e-6), F.rms_norm(heads.float(), [20], weight[:20].float(), 1e-6)
    )


@in_each_dtype
@pytest.mark.parametrize("half", [20, 10])
def test_rotation_touches_only_its_own_channels(dtype, half):
    torch.manual_seed(0)
    fused, angles, positions = (
        torch.randn(5, 6, 40).to(dtype),
        6 * torch.rand(9, half),
        torch.tensor([8, 0, 3, 3, 1]),
    )
    cos_sin, expected = torch.cat([angles.cos(), angles.sin()], 1).to(dtype), fused.float().clone()
    expected[:, 2:4] = rotate(
        expected[:, 2:4].transpose(0, 1), *cos_sin[positions].float().chunk(2, 1)
    ).transpose(0, 1)
    rotate_(fused[:, 2:4].flatten(1), positions, cos_sin, head_size=40)
    assert_close(fused, expected)


@in_each_dtype
def test_gate_holds_at_extremes(dtype):
    torch.manual_seed(0)
    x = 3 * torch.randn(4, 2 * 75).to(dtype)
    x[0, :5] = torch.tensor([-1000, 1000, 0, torch.nan, -88])
    assert_close(silu_and_mul(x), F.silu(x[:, :75].float()) * x[:, 75:].float())


def test_a_kernel_runs_with_nowhere_to_cache_it():
    def double(values):
        for index in numba.prange(len(values)):
            values[index] *= 2

    # numba caches only a function whose source file it can find, and write beside or for.
    double.__code__ = double.__code__.replace(co_filename="/no/such/file.py")
    values = np.ones(3)
    kernel(double)(values)
    assert values.tolist() == [2, 2, 2]


THREADS_CHECK = """
import ctypes, numba, torch
from vllm_prism.engine.cpu.threads import share_torchs_threads

torch.set_num_threads(1)
share_torchs_threads()
assert torch.get_num_threads() == numba.get_num_threads() == 1
assert ctypes.CDLL(None).omp_get_max_active_levels() == 1
"""


def test_kernels_leave_torchs_threads_as_they_were():
    subprocess.run([sys.executable, "-c", THREADS_CHECK], check=True, timeout=600)
