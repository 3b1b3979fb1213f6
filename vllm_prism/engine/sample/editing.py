"""Applies a forward's `LogitEdit`s between the head and whatever reads its logits."""

from collections.abc import Sequence

import numpy as np
import torch

from vllm_prism.decoding.logit_edits import Bias, LogitEdit
from vllm_prism.engine.sample.sampler import Head

# It has no weight at any temperature. Minus infinity would make the entropy NaN.
BANNED_LOGIT = -1e4


class EditedHead:
    """Edits count reads from the forward's first."""

    def __init__(self, head: Head, edits: Sequence[LogitEdit], vocab_size: int, device: torch.device) -> None:
        self._head = head
        changes = {id(edit.change): edit.change for edit in edits}
        masks = {key: change for key, change in changes.items() if not isinstance(change, Bias)}
        on_device = {
            key: _dense(own, vocab_size, device) for key, own in changes.items() if isinstance(own, Bias)
        }
        if masks:
            packed = torch.from_numpy(np.stack(list(masks.values())).view(np.uint8)).to(
                device, non_blocking=True
            )
            bits = packed[..., None] >> torch.arange(8, dtype=torch.uint8, device=device)
            on_device |= zip(masks, (bits & 1).flatten(1)[:, :vocab_size] == 0, strict=True)
        self._edits = [(edit.start, edit.stop, on_device[id(edit.change)]) for edit in edits]

    def at(self, hidden: torch.Tensor, reads: np.ndarray) -> torch.Tensor:
        """The logits of these reads, which ascend."""
        logits = self._head(hidden)
        spans = reads.searchsorted([edit[:2] for edit in self._edits]).tolist()
        for (first, last), (*_, change) in zip(spans, self._edits, strict=True):
            if first < last and change.dtype == torch.bool:
                logits[first:last].masked_fill_(change, BANNED_LOGIT)
            elif first < last:
                logits[first:last] += change
        return logits

    def in_order(self) -> Head:
        """For a `Sampler`, which takes all reads from the first on, in chunks."""
        start = 0

        def head(hidden: torch.Tensor) -> torch.Tensor:
            nonlocal start
            start += len(hidden)
            return self.at(hidden, np.arange(start - len(hidden), start))

        return head


def _dense(bias: Bias, vocab_size: int, device: torch.device) -> torch.Tensor:
    dense = np.full(vocab_size, bias.common, np.float32)
    dense[bias.tokens] = bias.values
    return torch.from_numpy(dense).to(device, non_blocking=True)
