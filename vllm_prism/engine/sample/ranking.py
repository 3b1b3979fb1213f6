"""The likeliest tokens and the samples' ranks, for the rows that want log-probabilities.

This takes their logits a second time, so that no other row pays for it. Its results follow the sampler's in
the step's vector: each such read's tokens and then their log-probabilities, and then each sample's rank.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from vllm_prism.engine.sample.sampler import SamplingMetadata

_CHUNK_ELEMENTS = 1 << 24


class TokenRanker:
    def __init__(self, vocab_size: int, banned_ids: Sequence[int], device: torch.device) -> None:
        self._banned_ids = torch.tensor(banned_ids, dtype=torch.long, device=device)
        self._chunk_size = max(1, _CHUNK_ELEMENTS // vocab_size)

    def __call__(
        self,
        logits_at: Callable[[torch.Tensor, np.ndarray], torch.Tensor],
        hidden: torch.Tensor,
        sampled_tokens: torch.Tensor,
        metadata: SamplingMetadata,
    ) -> list[torch.Tensor]:
        assert metadata.ranked_reads is not None
        likeliest, ranks, starts = [], [], metadata.starts
        for start in range(0, len(metadata.ranked_reads), self._chunk_size):
            reads = metadata.ranked_reads[start : start + self._chunk_size]
            logprobs = logits_at(hidden[torch.from_numpy(reads)], reads).float().log_softmax(1)
            logprobs.index_fill_(1, self._banned_ids, -math.inf)
            values, tokens = logprobs.topk(metadata.num_logprobs)
            likeliest.append(torch.cat([tokens.float(), values], 1).flatten())

            rows = torch.from_numpy(np.arange(len(reads)).repeat(starts[reads + 1] - starts[reads]))
            samples = torch.from_numpy(
                np.concatenate([np.arange(*starts[read : read + 2]) for read in reads])
            )
            # A position whose logits are not finite may have sampled anything.
            chosen = sampled_tokens[samples].nan_to_num().long().clamp(0, logprobs.shape[1] - 1)
            for own, token in zip(rows.split(self._chunk_size), chosen.split(self._chunk_size), strict=True):
                rivals = logprobs[own]
                ranks.append((rivals > rivals.gather(1, token[:, None])).sum(1).float() + 1)
        return likeliest + ranks
