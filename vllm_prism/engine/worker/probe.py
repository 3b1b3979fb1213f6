"""The start-up check that the fast path computes what the plain one does, on this machine and model."""

from collections.abc import Sequence

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger

from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.engine.attention.pages import PageMemory
from vllm_prism.engine.sample.output import SamplerOutput
from vllm_prism.engine.sample.sampler import Head
from vllm_prism.engine.worker.paths import ExecutionPath
from vllm_prism.engine.worker.synthetic import probe_forwards

logger = init_logger(f"vllm.{__name__}")

# How far a row's typical hidden state may be off, against the distance between tokens. A wrong input or
# wrong attention gives 1 or more, and rounding in bfloat16 gave a trained model 0.12.
# Quantized activations turn any difference in rounding into noise of their own.
_FLOAT32_TOLERANCE, _HALF_TOLERANCE, _QUANTIZED_TOLERANCE = 0.01, 0.5, 0.7


class PathsDiffer(Exception):
    """The fast path ran, and its result was not the plain one's."""


def compare_paths(
    fast: ExecutionPath,
    plain: ExecutionPath,
    vllm_config: VllmConfig,
    model: ModelInfo,
    memory: PageMemory,
    head: Head,
) -> None:
    config = vllm_config.model_config
    tolerance = _FLOAT32_TOLERANCE if config.dtype == torch.float32 else _HALF_TOLERANCE
    if config.quantization:
        tolerance = _QUANTIZED_TOLERANCE
    budget = vllm_config.scheduler_config.max_num_batched_tokens
    forwards = probe_forwards(model, config.get_vocab_size(), budget, memory.num_pages)
    # All ranks finish their collective operations before any can raise. The fast path goes first, so that it
    # can't lean on pages that the plain one wrote.
    found = [fast.hidden_states(forward, memory) for forward in forwards]
    expected = [plain.hidden_states(forward, memory) for forward in forwards]
    all_logits = [head(hidden) for hidden in expected]
    for forward, own, hidden, logits in zip(forwards, found, expected, all_logits, strict=True):
        samples = [path.sampler(torch.clone, logits, forward.sampling) for path in (fast, plain)]
        check_results((own[: len(hidden)], hidden), samples, forward.layout.read_counts.tolist(), tolerance)


def check_results(
    hidden: Sequence[torch.Tensor], samples: Sequence[torch.Tensor], read_counts: list[int], tolerance: float
) -> None:
    """`hidden` and `samples` each hold the fast path's and then the plain one's."""
    # If the model itself overflows on these random tokens, there is nothing to compare with.
    if not samples[1].isfinite().all():
        return
    error = _hidden_error(hidden[0].float(), hidden[1].float(), read_counts)
    logger.info(
        "On a probe batch the fast path is off the plain one by %.2g; %s is allowed.", error, tolerance
    )
    if not error <= tolerance:
        raise PathsDiffer(f"its hidden states are off by {error:.2g}, where {tolerance} is allowed")
    _compare_samples(*(SamplerOutput.of(own.cpu().numpy(), sum(read_counts)) for own in samples))


def _hidden_error(found: torch.Tensor, expected: torch.Tensor, read_counts: list[int]) -> float:
    """The worst row's. A median passes over the few tokens that rounding sends to other experts."""
    spread = (expected - expected.mean(0)).norm(dim=1).median()
    errors = (found - expected).norm(dim=1) / spread
    return torch.stack([row.median() for row in errors.split(read_counts)]).max().item()


def _compare_samples(found: SamplerOutput, expected: SamplerOutput) -> None:
    is_close = (np.isclose(*columns, rtol=0, atol=1e-3) for columns in zip(found, expected, strict=True))
    *statistics, tokens, probabilities = is_close
    if not np.all(statistics):
        raise PathsDiffer("its sampler gives other probabilities")
    # Rounding may move a sample across a boundary, but hardly ever does.
    is_same = tokens & probabilities
    if is_same.mean() < 0.9:
        raise PathsDiffer("its sampler picks other tokens")
