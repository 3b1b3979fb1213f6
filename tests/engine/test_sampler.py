"""The two samplers against their definition and each other. With a GPU, they run on it."""

import numpy as np
import pytest
import torch

from tests.helpers import DEVICE
from vllm_prism.decoding.seeds import token_uniforms
from vllm_prism.engine.sample import kernel_sampler
from vllm_prism.engine.sample.kernel_sampler import KernelSampler
from vllm_prism.engine.sample.output import SamplerOutput
from vllm_prism.engine.sample.sampler import SamplingMetadata, TorchSampler
from vllm_prism.engine.sample.verdict import VerdictHead

each_sampler = pytest.mark.parametrize(
    "kind", [TorchSampler, pytest.param(KernelSampler, marks=pytest.mark.triton)]
)
# As (temperature, top_k, top_p, min_p).
FILTERS = [
    (0, 0, 1, 0),
    (0.7, 0, 1, 0),
    (2, -1, 1, 0),
    (1, 1, 1, 0),
    (1, 40, 1, 0),
    (1, 10**9, 1, 0),
    (1, 0, 0.9, 0),
    (1.5, 0, 0.3, 0),
    (1, 0, 1, 0.05),
    (0.8, 20, 0.8, 0.01),
]


def sample(kind, logits, sampling=(1, 0, 1, 0), num_draws=1, banned=()):
    """By read: best, top, entropy and margin. By draw: its token and probability."""
    logits = logits if torch.is_tensor(logits) else torch.tensor(logits, dtype=torch.float32)
    starts = np.concatenate([[0], np.broadcast_to(num_draws, len(logits)).cumsum()])
    draw = np.arange(starts[-1])
    uniforms = token_uniforms(np.full(len(draw), 7, np.uint64), draw // 100, draw % 100)
    by_read = np.broadcast_to(np.array(sampling, np.float32), (len(logits), 4)).T.copy()
    draws = SamplingMetadata(by_read, starts, uniforms, wants_margin=True, wants_verdict=False)
    # The runner's hidden states end in padding.
    padded = torch.cat([logits, logits[:1] * torch.nan]).to(DEVICE)
    results = kind(logits.shape[1], banned, DEVICE)(torch.clone, padded, draws).cpu().numpy()
    columns = SamplerOutput.of(results, len(logits))
    return np.stack(columns[:4]), columns[5:]


def assert_samplers_agree(vocab_size, dtype):
    generator = torch.Generator().manual_seed(vocab_size)
    logits = (3 * torch.randn(len(FILTERS), vocab_size, generator=generator)).to(dtype)
    banned = [*logits.argmax(1)[:3].tolist(), *range(vocab_size - 9, vocab_size)]
    (statistics, (tokens, probabilities)), (expected, (their_tokens, their_probabilities)) = (
        sample(kind, logits, FILTERS, np.arange(len(FILTERS)) % 4 * 3 + np.arange(len(FILTERS)) // 4, banned)
        for kind in (KernelSampler, TorchSampler)
    )
    assert tokens.tolist() == their_tokens.tolist()
    assert probabilities == pytest.approx(their_probabilities, abs=1e-5)
    assert statistics == pytest.approx(expected, abs=1e-4)


@pytest.mark.triton
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("vocab_size", [37, 320, 126464])
def test_kernel_equals_torch(vocab_size, dtype):
    assert_samplers_agree(vocab_size, dtype)


@pytest.mark.triton
def test_comparison_catches_a_kernel_that_ignores_its_filters(monkeypatch):
    def unfiltered(allowed, floor, best_logit, sharpness):
        return kernel_sampler.tl.exp2((allowed - best_logit) * sharpness)

    if DEVICE.type == "cuda":
        pytest.skip("only the interpreter sees a replaced function")
    monkeypatch.setattr(kernel_sampler, "_weights", unfiltered)
    with pytest.raises(AssertionError):
        assert_samplers_agree(320, torch.float32)


@each_sampler
def test_statistics_equal_float64s_across_chunks(monkeypatch, kind):
    monkeypatch.setattr(kind, "chunk_elements", 4 * 126464)
    logits = 4 * torch.randn(10, 126464, generator=torch.Generator().manual_seed(0))
    (_, top, entropy, _), (drawn, probability) = sample(kind, logits, (0.7, 0, 1, 0))
    exact = logits.double().softmax(1)
    expected = exact.amax(1), torch.special.entr(exact).sum(1), exact[np.arange(10), drawn.astype(int)]
    assert np.stack([top, entropy, probability]) == pytest.approx(torch.stack(expected).numpy(), abs=1e-4)


@each_sampler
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
def test_draws_follow_the_filtered_distribution(kind, sampling, weights):
    # The interpreter takes milliseconds over each draw.
    num_draws, tolerance = (100, 0.17) if kind is KernelSampler and DEVICE.type == "cpu" else (20_000, 0.012)
    logits = np.log([[0.05, 0.25, 0.4, 0.1, 0.2]])
    _, (drawn, probability) = sample(kind, logits, sampling, num_draws, banned=[1])
    shares = np.bincount(drawn.astype(int), minlength=5) / len(drawn)
    assert shares == pytest.approx(np.array(weights) / sum(weights), abs=tolerance)
    assert not shares[np.array(weights) == 0].any()
    assert probability == pytest.approx(np.exp(logits[0])[drawn.astype(int)], abs=1e-6)


@each_sampler
@pytest.mark.parametrize("sampling", [(1, 2, 1, 0), (1, 0, 0.5, 0)])
def test_a_filter_keeps_all_that_tie_with_its_last_token(kind, sampling):
    _, (drawn, _) = sample(kind, np.log([[0.2, 0.3, 0.2, 0.1, 0.2]]), sampling, num_draws=50)
    assert set(drawn) == {0, 1, 2, 4}


@each_sampler
def test_confidence_ignores_temperature_and_filters(kind):
    probabilities = np.array([0.5, 0.3, 0.15, 0.05])
    statistics, _ = sample(kind, np.log([probabilities]), (0.1, 1, 0.2, 0.5), banned=[0])
    expected = [1, 0.3, -(probabilities * np.log(probabilities)).sum(), 0.15]
    assert statistics[:, 0] == pytest.approx(expected, abs=1e-6)


@each_sampler
def test_nan_stays_in_its_own_position(kind):
    logits = [[0, 1, 2], [0, np.nan, 2], [np.inf, 1, 2], [np.nan] * 3, [-np.inf] * 3]
    statistics, (drawn, _) = sample(kind, logits, (1, 2, 0.9, 0.1))
    assert np.isfinite(statistics[2]).tolist() == [True, False, False, False, False]
    assert drawn[0] in (1, 2)


def verdicts(weight, hidden, yes, no):
    weight, hidden = (torch.tensor(values).to(DEVICE, torch.bfloat16) for values in (weight, hidden))
    identity = torch.eye(weight.shape[1]).to(weight)
    return VerdictHead(lambda rows: rows @ weight.T, identity, yes, no)(hidden).tolist()


def test_verdict_takes_the_likeliest_spelling_of_each_word():
    logits = [[9, 4, 0.75, -3, 0.25], [9, 1, 2.25, 1.75, 2]]
    expected = torch.tensor([3.25, -0.5]).sigmoid().tolist()
    assert verdicts(np.eye(5), logits, yes=[1, 3], no=[2, 4]) == pytest.approx(expected)


def test_verdicts_differ_where_bfloat16_logits_would_tie():
    # Yes is 20 + 1/64 and then 20 + 1/32; No is 20. In bfloat16 all three are 20.
    found = verdicts([[20, 1], [20, 0]], [[1, 1 / 64], [1, 1 / 32]], yes=[0], no=[1])
    assert found == pytest.approx(torch.tensor([1 / 64, 1 / 32]).sigmoid().tolist())
