"""From hidden states to a few numbers a position, without ever holding positions x vocabulary."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from vllm_prism.decoding.logit_edits import LogitEdit

GREEDY_BELOW = 1e-5
# The head wants many reads at once, but a CPU reduces them fastest in pieces that fit its cache.
_CPU_PIECE_ELEMENTS = 1 << 20

Head = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class SamplingMetadata:
    """How to sample tokens in one forward.

    Attributes:
        params: By read: temperature, top_k, top_p and min_p, each a row.
        starts: By read, the index of its first sample; and then the number of samples.
        uniforms: By sample, two numbers in [0, 1), each a row.
        wants_margin: Whether any row needs the gap between the top two probabilities.
        wants_verdict: Whether any row needs the probability of Yes.
        edits: To the logits, with reads counted from the forward's first.
        ranked_reads: The reads that want log-probabilities, if any do.
        num_logprobs: Of how many likeliest tokens.
    """

    params: np.ndarray
    starts: np.ndarray
    uniforms: np.ndarray
    wants_margin: bool
    wants_verdict: bool
    edits: Sequence[LogitEdit] = ()
    ranked_reads: np.ndarray | None = None
    num_logprobs: int = 0


class Sampler(ABC):
    """Summarises each position's distribution and samples from it, with no wait on the device.

    The vocabulary is cut into about sqrt(V) groups. A sample picks a group with one uniform number and a
    token in it with another. That needs no running sum over the vocabulary, and leaves few boundaries
    at which the rounding of a differently batched forward could change the token.

    Attributes:
        chunk_elements: The most logits that exist at once.
    """

    chunk_elements: int

    def __init__(self, vocab_size: int) -> None:
        self._group_size = 1 << math.ceil(math.log2(vocab_size) / 2)
        self._chunk_size = max(1, self.chunk_elements // vocab_size)

    @abstractmethod
    def __call__(self, head: Head, hidden: torch.Tensor, metadata: SamplingMetadata) -> torch.Tensor:
        """The vector that `SamplerOutput` reads, with no verdicts yet. `hidden` may end in padding."""


class TorchSampler(Sampler):
    """What a CPU runs, and what a GPU's kernel is checked against."""

    chunk_elements = 1 << 24

    def __init__(self, vocab_size: int, banned_ids: Sequence[int], device: torch.device) -> None:
        super().__init__(vocab_size)
        self._device = device
        self._padding = -vocab_size % self._group_size
        self._piece_size = self._chunk_size
        if device.type == "cpu":
            self._piece_size = max(1, _CPU_PIECE_ELEMENTS // vocab_size)
        self._banned_ids = torch.tensor(banned_ids, dtype=torch.long, device=device)

    def __call__(self, head: Head, hidden: torch.Tensor, metadata: SamplingMetadata) -> torch.Tensor:
        num_reads = len(metadata.starts) - 1
        read_of_sample = np.arange(num_reads).repeat(np.diff(metadata.starts))
        params, reads, uniforms = (
            torch.from_numpy(array).to(self._device)
            for array in (metadata.params, read_of_sample, metadata.uniforms)
        )
        statistics, samples, start = [], [], 0
        for chunk in hidden[:num_reads].split(self._chunk_size):
            for logits in head(chunk).split(self._piece_size):
                piece = slice(start, start + len(logits))
                own = slice(metadata.starts[piece.start], metadata.starts[piece.stop])
                gaps, summary = self._summarise(logits, metadata.wants_margin)
                statistics.append(summary)
                if own.start < own.stop:
                    weights = _weights(gaps, params[:, piece, None], metadata.params[:, piece])
                    temperature, own_reads = params[0, piece], reads[own] - start
                    samples.append(
                        self._sample_tokens(gaps, weights, summary, temperature, own_reads, uniforms[:, own])
                    )
                start = piece.stop
        return torch.cat([torch.cat(parts).flatten() for parts in (statistics, samples) if parts])

    def _summarise(self, logits: torch.Tensor, wants_margin: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Each allowed token's log2 odds against the best; and the read's statistics."""
        gaps = logits.float()
        # In base 2, since a CPU's exp2 can be several times as fast as its exp.
        gaps.sub_(gaps.amax(1, keepdim=True)).mul_(math.log2(math.e))
        odds = gaps.exp2()
        total = odds.sum(1)
        entropy = total.log() - odds.mul_(gaps).sum(1) / total * math.log(2)

        gaps.index_fill_(1, self._banned_ids, -math.inf)
        if self._padding:
            gaps = torch.nn.functional.pad(gaps, (0, self._padding), value=-math.inf)
        groups = gaps.unflatten(1, (-1, self._group_size))
        highest, group = groups.amax(2).max(1)
        best_groups = groups[torch.arange(len(gaps), device=self._device), group]
        best = group * self._group_size + best_groups.argmax(1)
        top = highest.exp2() / total
        gaps -= highest[:, None]
        margin = top * (1 - gaps.topk(2).values[:, 1].exp2()) if wants_margin else torch.zeros_like(top)
        return gaps, torch.stack([best.float(), top, entropy, margin, torch.zeros_like(top)], 1)

    def _sample_tokens(
        self,
        gaps: torch.Tensor,
        weights: torch.Tensor,
        summary: torch.Tensor,
        temperature: torch.Tensor,
        reads: torch.Tensor,
        uniforms: torch.Tensor,
    ) -> torch.Tensor:
        groups = weights.unflatten(1, (-1, self._group_size))
        group = _pick(groups.sum(2).cumsum(1)[reads], uniforms[0])
        tokens = group * self._group_size + _pick(groups[reads, group].cumsum(1), uniforms[1])
        # A parallel running sum can, by rounding, land on a token of no weight.
        is_sampled = (temperature[reads] >= GREEDY_BELOW) & (weights[reads, tokens] > 0)
        best, top = summary[reads, :2].T
        tokens = torch.where(is_sampled, tokens, best.long())
        return torch.stack([tokens.float(), top * gaps[reads, tokens].exp2()], 1)


def _weights(gaps: torch.Tensor, params: torch.Tensor, on_host: np.ndarray) -> torch.Tensor:
    """Tempered and filtered odds against the best token, in vLLM's order: min_p, top_k, top_p."""
    temperature, top_k, top_p, min_p = params
    weights = (gaps * temperature.clamp(min=GREEDY_BELOW).reciprocal()).exp2_()
    if on_host[3].any():
        weights.masked_fill_(weights < min_p, 0)
    if (on_host[1] > 0).any() or (on_host[2] < 1).any():
        ranked = _descending(weights)
        # Tokens that tie with the last one kept are kept too.
        last_rank = torch.where(top_k > 0, top_k, math.inf).clamp_(max=ranked.shape[1]).long() - 1
        ranked.masked_fill_(ranked < ranked.gather(1, last_rank), 0)
        mass = ranked.cumsum(1)
        num_kept = ((mass - ranked < top_p * mass[:, -1:]) | (top_p >= 1)).sum(1, keepdim=True)
        last_rank = last_rank.minimum((num_kept - 1).clamp_(min=0))
        weights.masked_fill_(weights < ranked.gather(1, last_rank), 0)
    return weights


def _descending(weights: torch.Tensor) -> torch.Tensor:
    if weights.device.type != "cpu":
        return weights.sort(descending=True).values
    # numpy's sort is vectorised and tracks no indexes, which makes it over ten times as fast as torch's.
    negated = weights.neg()
    negated.numpy().sort()
    return negated.neg_()


def _pick(cumulative: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    index = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
    return index.squeeze(1).clamp_(max=cumulative.shape[1] - 1)
