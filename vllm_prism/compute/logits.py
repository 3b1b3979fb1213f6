"""From hidden states to a few numbers a position, without ever holding positions x vocabulary."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from vllm_prism.compute.pages import to_device

CHUNK_ELEMENTS = 1 << 24
# The head wants many reads at once, but a CPU reduces them fastest in pieces that fit its cache.
_CPU_PIECE_ELEMENTS = 1 << 20
GREEDY_BELOW = 1e-5


@dataclass
class Draws:
    """How to draw tokens in one forward.

    Attributes:
        sampling: By read: temperature, top_k, top_p and min_p, each a row.
        reads: By draw, the read that it is made at; ascending.
        uniforms: By draw, two numbers in [0, 1), each a row.
        wants_margin: Whether any row needs the gap between the top two probabilities.
    """

    sampling: np.ndarray
    reads: np.ndarray
    uniforms: np.ndarray
    wants_margin: bool


def yes_probability(logits: torch.Tensor, yes_ids: torch.Tensor, no_ids: torch.Tensor) -> torch.Tensor:
    """The likeliest spelling of Yes against the likeliest of No."""
    yes, no = (logits.index_select(1, ids).amax(1).float() for ids in (yes_ids, no_ids))
    return torch.sigmoid(yes - no)


class LogitReducer:
    """Summarises each position's distribution and draws from it, with no wait on the device.

    The vocabulary is cut into about sqrt(V) groups. A draw picks a group with one uniform number and a
    token in it with another. That needs no running sum over the vocabulary, and leaves few boundaries
    at which the rounding of a differently batched forward could change the token.
    """

    def __init__(
        self,
        vocab_size: int,
        undrawable_ids: Sequence[int],
        yes_ids: Sequence[int],
        no_ids: Sequence[int],
        device: torch.device,
    ) -> None:
        self._device = device
        self._group_size = 1 << math.ceil(math.log2(vocab_size) / 2)
        self._padding = -vocab_size % self._group_size
        self._chunk_size = max(1, CHUNK_ELEMENTS // vocab_size)
        self._piece_size = (
            max(1, _CPU_PIECE_ELEMENTS // vocab_size) if device.type == "cpu" else self._chunk_size
        )
        # A vocabulary without Yes or No still denoises; requests to verify with it are refused.
        self._undrawable, self._yes, self._no = (
            torch.tensor(ids, dtype=torch.long, device=device)
            for ids in (undrawable_ids, yes_ids or [0], no_ids or [0])
        )

    def __call__(
        self, head: Callable[[torch.Tensor], torch.Tensor], hidden: torch.Tensor, draws: Draws
    ) -> torch.Tensor:
        """All results in one float32 vector, in which token ids are exact.

        First comes each read's best token, top probability, entropy, margin and probability of Yes; then
        each draw's token and probability.
        """
        sampling, reads, uniforms = (
            to_device(array, self._device) for array in (draws.sampling, draws.reads, draws.uniforms)
        )
        statistics, drawn = [], []
        for start, logits in self._pieces(head, hidden):
            piece = slice(start, start + len(logits))
            own = slice(*np.searchsorted(draws.reads, [piece.start, piece.stop]).tolist())
            gaps, summary = self._summarise(logits, draws.wants_margin)
            statistics.append(summary)
            if own.start < own.stop:
                weights = _weights(gaps, sampling[:, piece, None], draws.sampling[:, piece])
                drawn.append(
                    self._draw(
                        gaps, weights, summary, sampling[0, piece], reads[own] - start, uniforms[:, own]
                    )
                )
        return torch.cat([torch.cat(parts).flatten() for parts in (statistics, drawn) if parts])

    def _pieces(
        self, head: Callable[[torch.Tensor], torch.Tensor], hidden: torch.Tensor
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """The logits, a few reads at a time, each with the index of its first."""
        for start in range(0, len(hidden), self._chunk_size):
            logits = head(hidden[start : start + self._chunk_size])
            yield from zip(itertools.count(start, self._piece_size), logits.split(self._piece_size))

    def _summarise(self, logits: torch.Tensor, wants_margin: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Each drawable token's log2 odds against the best; and best, top, entropy, margin and yes."""
        yes = yes_probability(logits, self._yes, self._no)
        gaps = logits.float()
        # In base 2, since a CPU's exp2 can be several times as fast as its exp.
        gaps.sub_(gaps.amax(1, keepdim=True)).mul_(math.log2(math.e))
        odds = gaps.exp2()
        total = odds.sum(1)
        entropy = total.log() - odds.mul_(gaps).sum(1) / total * math.log(2)

        gaps.index_fill_(1, self._undrawable, -math.inf)
        if self._padding:
            gaps = torch.nn.functional.pad(gaps, (0, self._padding), value=-math.inf)
        groups = gaps.unflatten(1, (-1, self._group_size))
        highest, group = groups.amax(2).max(1)
        best = group * self._group_size + groups[torch.arange(len(gaps), device=self._device), group].argmax(
            1
        )
        top = highest.exp2() / total
        gaps -= highest[:, None]
        margin = top * (1 - gaps.topk(2).values[:, 1].exp2()) if wants_margin else torch.zeros_like(top)
        return gaps, torch.stack([best.float(), top, entropy, margin, yes], 1)

    def _draw(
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
        is_drawn = (temperature[reads] >= GREEDY_BELOW) & (weights[reads, tokens] > 0)
        best, top = summary[reads, :2].T
        tokens = torch.where(is_drawn, tokens, best.long())
        return torch.stack([tokens.float(), top * gaps[reads, tokens].exp2()], 1)


def _weights(gaps: torch.Tensor, sampling: torch.Tensor, on_host: np.ndarray) -> torch.Tensor:
    """Tempered and filtered odds against the best token, in vLLM's order: min_p, top_k, top_p."""
    temperature, top_k, top_p, min_p = sampling
    weights = (gaps * temperature.clamp(min=GREEDY_BELOW).reciprocal()).exp2_()
    if on_host[3].any():
        weights.masked_fill_(weights < min_p, 0)
    if (on_host[1] > 0).any() or (on_host[2] < 1).any():
        ranked = _descending(weights)
        ranks = torch.arange(ranked.shape[1], device=ranked.device)
        in_top_k = (ranks < top_k) | (top_k <= 0)
        mass = (ranked * in_top_k).cumsum(1)
        in_top_p = (mass - ranked < top_p * mass[:, -1:]) | (top_p >= 1)
        num_kept = (in_top_k & in_top_p).sum(1, keepdim=True)
        weights.masked_fill_(weights < ranked.gather(1, (num_kept - 1).clamp_(min=0)), 0)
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
