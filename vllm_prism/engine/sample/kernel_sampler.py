"""The sampler as one Triton kernel. A program reads a position's logits in two passes, or more to filter."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from vllm.triton_utils import tl, triton
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_prism.engine.sample.output import NUM_STATISTICS
from vllm_prism.engine.sample.sampler import GREEDY_BELOW, Head, Sampler, SamplingMetadata

_NUM_STATISTICS = tl.constexpr(NUM_STATISTICS)
_GREEDY_BELOW = tl.constexpr(GREEDY_BELOW)
_LOG2_E = tl.constexpr(math.log2(math.e))
_INFINITY = tl.constexpr(math.inf)
# How many logits a program holds at once, and the warps that share them.
_TILE_ELEMENTS = 8192
_NUM_WARPS = 16


class KernelSampler(Sampler):
    chunk_elements = 1 << 27

    def __init__(self, vocab_size: int, banned_ids: Sequence[int], device: torch.device) -> None:
        super().__init__(vocab_size)
        self._device = device
        # A power of two, so that the head's product is whole tiles.
        self._chunk_size = 2 ** int(math.log2(self._chunk_size))
        is_allowed = np.ones(vocab_size, np.int8)
        is_allowed[list(banned_ids)] = 0
        self._is_allowed = async_tensor_h2d(is_allowed, device)
        num_groups = triton.next_power_of_2(triton.cdiv(vocab_size, self._group_size))
        self._constants = {
            "VOCAB_SIZE": vocab_size,
            "GROUP_SIZE": self._group_size,
            "NUM_GROUPS": num_groups,
            "TILE_GROUPS": min(num_groups, _TILE_ELEMENTS // self._group_size),
        }

    def __call__(self, head: Head, hidden: torch.Tensor, metadata: SamplingMetadata) -> torch.Tensor:
        num_reads, num_samples = metadata.params.shape[1], metadata.uniforms.shape[1]
        parts = (
            metadata.params.ravel(),
            metadata.uniforms.ravel(),
            metadata.starts.astype(np.int32).view(np.float32),
        )
        inputs = async_tensor_h2d(np.concatenate(parts), self._device)
        results = inputs.new_empty(_NUM_STATISTICS.value * num_reads + 2 * num_samples)
        group_weights = inputs.new_empty(min(num_reads, self._chunk_size), self._constants["NUM_GROUPS"])
        for start in range(0, num_reads, self._chunk_size):
            logits = head(hidden[start : start + self._chunk_size])
            _sample[(min(self._chunk_size, num_reads - start),)](
                logits,
                logits.stride(0),
                self._is_allowed,
                inputs,
                group_weights,
                results,
                start,
                num_reads,
                num_samples,
                num_warps=_NUM_WARPS,
                **self._constants,
            )
        return results


@triton.jit(do_not_specialize=["first_read", "num_reads", "num_samples"])
def _sample(
    all_logits: tl.tensor,
    logits_stride: tl.tensor,
    is_allowed: tl.tensor,
    inputs: tl.tensor,
    all_group_weights: tl.tensor,
    results: tl.tensor,
    first_read: tl.tensor,
    num_reads: tl.tensor,
    num_samples: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
) -> None:
    """`inputs` holds the arrays of `SamplingMetadata` end to end: params, uniforms and the bits of starts."""
    TILE: tl.constexpr = TILE_GROUPS * GROUP_SIZE
    read = first_read + tl.program_id(0)
    logits = all_logits + tl.program_id(0).to(tl.int64) * logits_stride
    group_weights = all_group_weights + tl.program_id(0) * NUM_GROUPS
    temperature = tl.load(inputs + read)
    top_k = tl.load(inputs + num_reads + read)
    top_p = tl.load(inputs + 2 * num_reads + read)
    min_p = tl.load(inputs + 3 * num_reads + read)
    uniforms = inputs + 4 * num_reads
    first_sample = tl.load(uniforms + 2 * num_samples + read).to(tl.int32, bitcast=True)
    end_sample = tl.load(uniforms + 2 * num_samples + read + 1).to(tl.int32, bitcast=True)

    peak, best_logit, best, runner_up = _extremes(logits, is_allowed, VOCAB_SIZE, TILE)

    # A token's weight is its tempered odds against the best. One whose logit is below `floor` has none.
    sharpness = _LOG2_E / tl.maximum(temperature, _GREEDY_BELOW)
    is_sampled = (temperature >= _GREEDY_BELOW) & (first_sample < end_sample)
    floor = tl.full((), -_INFINITY, tl.float32)
    if is_sampled:
        if min_p > 0:
            floor = best_logit + tl.log2(min_p) / sharpness
        if top_k > 0:
            floor = _raise_floor(logits, is_allowed, floor, best_logit, 0.0, top_k, False, VOCAB_SIZE, TILE)
        if top_p < 1:
            floor = _raise_floor(
                logits, is_allowed, floor, best_logit, sharpness, top_p, True, VOCAB_SIZE, TILE
            )

    groups = tl.arange(0, TILE_GROUPS)
    in_tile = groups[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    totals = tl.zeros((TILE_GROUPS, GROUP_SIZE), tl.float32)
    gap_totals = tl.zeros((TILE_GROUPS, GROUP_SIZE), tl.float32)
    for start in range(0, VOCAB_SIZE, TILE):
        tile, allowed = _load(logits, is_allowed, start + in_tile, VOCAB_SIZE)
        gaps = (tile - peak) * _LOG2_E
        odds = tl.exp2(gaps)
        totals += odds
        gap_totals += tl.where(start + in_tile < VOCAB_SIZE, odds * gaps, 0)
        weights = _weights(allowed, floor, best_logit, sharpness)
        tl.store(group_weights + start // GROUP_SIZE + groups, tl.sum(weights, 1))
    total = tl.sum(totals)
    top = tl.exp(best_logit - peak) / total

    statistics = results + read * _NUM_STATISTICS
    tl.store(statistics, best.to(tl.float32))
    tl.store(statistics + 1, top)
    tl.store(statistics + 2, tl.log(total) - tl.sum(gap_totals) / total / _LOG2_E)
    tl.store(statistics + 3, top * (1 - tl.exp(runner_up - best_logit)))
    tl.store(statistics + 4, 0.0)

    # Other threads of this program wrote the groups' weights.
    tl.debug_barrier()
    all_groups = tl.arange(0, NUM_GROUPS)
    by_group = tl.load(group_weights + all_groups, mask=all_groups * GROUP_SIZE < VOCAB_SIZE, other=0)
    samples = results + num_reads * _NUM_STATISTICS
    for sample in range(first_sample, end_sample):
        token, logit = best, best_logit
        if is_sampled:
            first = _pick(by_group, tl.load(uniforms + sample), NUM_GROUPS) * GROUP_SIZE
            tokens = first + tl.arange(0, GROUP_SIZE)
            _, group = _load(logits, is_allowed, tokens, VOCAB_SIZE)
            by_token = _weights(group, floor, best_logit, sharpness)
            token = first + _pick(by_token, tl.load(uniforms + num_samples + sample), GROUP_SIZE)
            logit = tl.max(tl.where(tokens == token, group, -_INFINITY))
        tl.store(samples + 2 * sample, token.to(tl.float32))
        tl.store(samples + 2 * sample + 1, top * tl.exp(logit - best_logit))


@triton.jit
def _load(
    logits: tl.tensor, is_allowed: tl.tensor, tokens: tl.tensor, VOCAB_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """These tokens' logits, and the same with minus infinity for those that may not be sampled."""
    exists = tokens < VOCAB_SIZE
    tile = tl.load(logits + tokens, mask=exists, other=-_INFINITY).to(tl.float32)
    return tile, tl.where(tl.load(is_allowed + tokens, mask=exists, other=0) != 0, tile, -_INFINITY)


@triton.jit
def _weights(allowed: tl.tensor, floor: tl.tensor, best_logit: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    is_kept = (allowed >= floor) & (allowed > -_INFINITY)
    return tl.where(is_kept, tl.exp2((allowed - best_logit) * sharpness), 0)


@triton.jit
def _extremes(
    logits: tl.tensor, is_allowed: tl.tensor, VOCAB_SIZE: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The largest logit; and of the allowed ones the largest, its first token and the next largest."""
    lanes = tl.arange(0, TILE)
    peaks = tl.full((TILE,), -_INFINITY, tl.float32)
    firsts, seconds, tokens = peaks, peaks, tl.zeros((TILE,), tl.int32)
    for start in range(0, VOCAB_SIZE, TILE):
        tile, allowed = _load(logits, is_allowed, start + lanes, VOCAB_SIZE)
        peaks = tl.maximum(peaks, tile)
        tokens = tl.where(allowed > firsts, start + lanes, tokens)
        seconds = tl.maximum(seconds, tl.minimum(firsts, allowed))
        firsts = tl.maximum(firsts, allowed)
    best_logit = tl.max(firsts)
    best = tl.min(tl.where(firsts == best_logit, tokens, VOCAB_SIZE - 1))
    return tl.max(peaks), best_logit, best, tl.max(tl.where(tokens == best, seconds, firsts))


@triton.jit
def _raise_floor(
    logits: tl.tensor,
    is_allowed: tl.tensor,
    floor: tl.tensor,
    best_logit: tl.tensor,
    sharpness: tl.tensor,
    wanted: tl.tensor,
    IS_SHARE: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The highest floor that keeps the `wanted` weight, or share of it.

    It bisects between two logits, and moves each bound on to a logit that occurs, so it ends at the exact
    one. At a `sharpness` of 0 each token weighs 1.
    """
    total, low, _ = _split(logits, is_allowed, floor, best_logit, sharpness, VOCAB_SIZE, TILE)
    if IS_SHARE:
        wanted *= total
    high = best_logit
    # The best token weighs 1, and most often that is enough.
    if wanted <= 1:
        low = high
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where((middle > low) & (middle <= high), middle, high)
        kept, above, below = _split(logits, is_allowed, middle, best_logit, sharpness, VOCAB_SIZE, TILE)
        if kept >= wanted:
            low = above
        else:
            high = below
    return low


@triton.jit
def _split(
    logits: tl.tensor,
    is_allowed: tl.tensor,
    floor: tl.tensor,
    best_logit: tl.tensor,
    sharpness: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight that `floor` keeps, the lowest logit that it keeps, and the highest that it drops."""
    kept = tl.zeros((TILE,), tl.float32)
    above = tl.full((TILE,), _INFINITY, tl.float32)
    below = tl.full((TILE,), -_INFINITY, tl.float32)
    for start in range(0, VOCAB_SIZE, TILE):
        _, allowed = _load(logits, is_allowed, start + tl.arange(0, TILE), VOCAB_SIZE)
        kept += _weights(allowed, floor, best_logit, sharpness)
        above = tl.where((allowed >= floor) & (allowed > -_INFINITY), tl.minimum(above, allowed), above)
        below = tl.where(allowed < floor, tl.maximum(below, allowed), below)
    return tl.sum(kept), tl.min(above), tl.max(below)


@triton.jit
def _pick(weights: tl.tensor, uniform: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The entry whose share of the weight holds `uniform`. Rounding never makes it one of no weight."""
    entries, cumulative = tl.arange(0, SIZE), tl.cumsum(weights, 0)
    last = tl.max(tl.where(weights > 0, entries, 0))
    is_past = (cumulative > uniform * tl.max(cumulative)) & (weights > 0)
    return tl.min(tl.where(is_past, entries, last))
