"""The probability of Yes as against No, in float32.

Logits in bfloat16 would round their difference to steps of up to 1/8, and scores would tie.
"""

from collections.abc import Sequence

import torch

from vllm_prism.engine.sample.sampler import Head

_CHUNK_SIZE = 128


def yes_probability(logits: torch.Tensor, num_yes: int) -> torch.Tensor:
    """The likeliest spelling of Yes, among the first `num_yes` logits, against the likeliest of the rest."""
    return torch.sigmoid(logits[:, :num_yes].amax(1) - logits[:, num_yes:].amax(1))


class VerdictHead:
    """The output head's few rows for Yes and No.

    Args:
        identity: The identity matrix of the head's inputs. The head's output for it is its weights, however
            they are sharded, packed or quantized.
    """

    def __init__(
        self, head: Head, identity: torch.Tensor, yes_ids: Sequence[int], no_ids: Sequence[int]
    ) -> None:
        ids = torch.tensor([*yes_ids, *no_ids], device=identity.device)
        self._weights = torch.cat(
            [head(rows).index_select(1, ids) for rows in identity.split(_CHUNK_SIZE)]
        ).float()
        self._num_yes = len(yes_ids)

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        return yes_probability(hidden.float() @ self._weights, self._num_yes)
