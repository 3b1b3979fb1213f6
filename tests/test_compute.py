"""Attention and logit reduction. These need only torch, and run on a GPU too where there is one."""

import functools

import numpy as np
import pytest
import torch

from tests.reference.kernels import attention_error, reduction_error, sdpa_kernel, unpack
from vllm_prism.compute import logits as reduction
from vllm_prism.compute.attention import KernelAttention
from vllm_prism.compute.logits import Draws, LogitReducer
from vllm_prism.search.seeds import token_uniforms

DEVICES = [torch.device(name) for name in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]]
on_each_device = pytest.mark.parametrize("device", DEVICES, ids=str)


def reduce(device, logits, sampling=(1, 0, 1, 0), num_draws=1, undrawable=(), yes=(1,), no=(2,)):
    logits = torch.as_tensor(logits, dtype=torch.float32)
    count = len(logits) * num_draws
    uniforms = token_uniforms(np.full(count, 7, np.uint64), np.arange(count) // 100, np.arange(count) % 100)
    sampling = np.tile(np.array(sampling, np.float32)[:, None], len(logits))
    draws = Draws(sampling, np.arange(count) // num_draws, uniforms, wants_margin=True)
    results = LogitReducer(logits.shape[1], undrawable, yes, no, device)(
        torch.clone, logits.to(device), draws
    )
    return unpack(results.cpu().numpy(), len(logits))


@on_each_device
@pytest.mark.parametrize("causal_block", [0, 32, 12])
def test_launches_describe_dense_attention(device, causal_block):
    build = functools.partial(KernelAttention, kernel=sdpa_kernel)
    assert attention_error(build, device, torch.float32, causal_block) < 1e-5


@on_each_device
def test_reduction_at_a_real_vocabulary_spans_chunks(device):
    assert reduction.CHUNK_ELEMENTS < 140 * 126464
    assert reduction_error(device, vocab_size=126464, num_reads=140) < 1e-4


@on_each_device
@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ((1, 0, 1, 0), [0.05, 0, 0.4, 0.1, 0.2]),
        ((0.5, 0, 1, 0), [0.05**2, 0, 0.4**2, 0.1**2, 0.2**2]),
        ((0, 0, 1, 0), [0, 0, 1, 0, 0]),
        ((1e-30, 0, 1, 0), [0, 0, 1, 0, 0]),
        ((1, 2, 1, 0), [0, 0, 0.4, 0, 0.2]),
        ((1, 0, 0.85, 0), [0, 0, 0.4, 0.1, 0.2]),
        ((1, 0, 1e-9, 0), [0, 0, 1, 0, 0]),
        ((1, 0, 1, 0.3), [0, 0, 0.4, 0, 0.2]),
    ],
)
def test_draws_follow_the_filtered_distribution(device, sampling, weights):
    logits = np.log([[0.05, 0.25, 0.4, 0.1, 0.2]])
    _, (drawn, probability) = reduce(device, logits, sampling, num_draws=20_000, undrawable=[1])
    shares = np.bincount(drawn.astype(int), minlength=5) / len(drawn)
    assert shares == pytest.approx(np.array(weights) / sum(weights), abs=0.012)
    assert not shares[np.array(weights) == 0].any()
    assert probability == pytest.approx(np.exp(logits[0])[drawn.astype(int)], abs=1e-6)


@on_each_device
def test_sureness_ignores_temperature_and_filters(device):
    probabilities = np.array([0.5, 0.3, 0.15, 0.05])
    (best, top, entropy, margin, _), _ = reduce(
        device, np.log([probabilities]), (0.1, 1, 0.2, 0.5), undrawable=[0]
    )
    expected = [1, 0.3, -(probabilities * np.log(probabilities)).sum(), 0.15]
    assert [best[0], top[0], entropy[0], margin[0]] == pytest.approx(expected, abs=1e-6)


@on_each_device
def test_verdict_takes_the_likeliest_spelling_of_each_word(device):
    logits = [[9, 4.1, 0.8, -3, 0.2], [9, 1.0, 2.3, 1.9, 2.2]]
    assert reduce(device, logits, yes=[1, 3], no=[2, 4])[0][4] == pytest.approx([0.964, 0.401], abs=1e-3)


@on_each_device
def test_nan_stays_in_its_own_position(device):
    statistics, (drawn, _) = reduce(device, [[0, 1, 2], [0, np.nan, 2], [np.inf, 1, 2]], (1, 2, 0.9, 0.1))
    assert np.isfinite(statistics).all(0).tolist() == [True, False, False]
    assert drawn[0] in (1, 2)
