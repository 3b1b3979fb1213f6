"""Attention over pages in plain torch: what most CPUs run, and what a GPU's kernels are checked against."""

import functools
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple, Protocol

import numpy as np
import torch

from vllm_prism.engine.attention.pages import PAGE_SIZE, Layout, PageMemory
from vllm_prism.engine.cpu.products import has_products

# Rows are taken together while their keys and scores fit a CPU's cache.
_GROUP_ELEMENTS = 1 << 21
# A long row's queries are taken a part at a time, to bound its scores.
_MAX_SCORES = 1 << 24
# Below this, bfloat16 rounds a score by at most 1/64.
_FINE_SCORES = 8

# Takes a layer's memory, the queries and the output.
Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]


class Attention(Protocol):
    """One forward's attention. Tensors are [token, head, channel]."""

    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, output: torch.Tensor
    ) -> None:
        """Write `key` and `value` to their pages, and attend into `output`.

        Of the last layer's output, only the tokens that are read need be filled.
        """


class _Group(NamedTuple):
    """Neighbouring rows of one shape.

    Attributes:
        tokens: Their queries among the forward's.
        key_indexes: By row, head and position, which vector of a layer's memory is its key.
        is_hidden: By row, query and position, whether the query can't see it; None if all see all.
    """

    tokens: slice
    num_rows: int
    key_indexes: torch.Tensor
    is_hidden: torch.Tensor | None


class TorchAttention:
    """Gathers each group's keys and values, and multiplies. On a CPU that is twice as fast as SDPA."""

    def __init__(self, memory: PageMemory, layout: Layout) -> None:
        self._memory = memory
        self._device = memory.pool.device
        table, slots = memory.locate(layout)
        self._slots = torch.from_numpy(slots).to(self._device)
        self._key_slots = (table[:, :, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).reshape(len(table), -1)
        self._key_lengths = layout.key_lengths
        self._attend_all = self._plan(layout.query_lengths, layout.visible)
        self._reads = torch.from_numpy(layout.reads).to(self._device)
        visible_to_reads = None if layout.visible is None else layout.visible[layout.reads]
        self._attend_reads = self._plan(layout.read_counts, visible_to_reads)

    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, output: torch.Tensor
    ) -> None:
        memory = self._memory.layers[layer]
        # An indexed copy pays by the element, so channels are moved 16 bytes at a time.
        by_slot = memory.flatten(0, 1).view(torch.complex128)
        by_slot.index_copy_(0, self._slots, torch.cat([key, value], 2).view(torch.complex128))
        if layer < self._memory.num_layers - 1:
            self._attend_all(memory, query, output)
            return
        query = query.index_select(0, self._reads)
        self._attend_reads(memory, query, attended := torch.empty_like(query))
        output.index_copy_(0, self._reads, attended)

    def _plan(self, query_lengths: np.ndarray, visible: np.ndarray | None) -> Attend:
        return functools.partial(_attend_by_group, list(self._find_groups(query_lengths, visible)))

    def _find_groups(self, query_lengths: np.ndarray, visible: np.ndarray | None) -> Iterator[_Group]:
        _, _, num_heads, head_size = self._memory.keys[0].shape
        shapes = zip(query_lengths.tolist(), self._key_lengths.tolist(), strict=True)
        key_indexes = 2 * num_heads * self._key_slots[:, None] + 2 * np.arange(num_heads)[:, None]
        row = token = 0
        for (num_queries, num_keys), alike in groupby(shapes):
            end = row + len(list(alike))
            size = max(1, _GROUP_ELEMENTS // (num_heads * num_keys * (2 * head_size + num_queries)))
            while num_rows := min(size, end - row):
                tokens = slice(token, token + num_rows * num_queries)
                indexes = torch.from_numpy(key_indexes[row : row + num_rows, :, :num_keys].ravel())
                is_hidden = None
                if visible is not None and visible[tokens].min() < num_keys:
                    limits = torch.from_numpy(visible[tokens]).to(self._device)
                    is_hidden = torch.arange(num_keys, device=self._device) >= limits.view(num_rows, -1, 1)
                yield _Group(tokens, num_rows, indexes.to(self._device), is_hidden)
                row, token = row + num_rows, tokens.stop


def _attend_by_group(
    groups: list[_Group], memory: torch.Tensor, query: torch.Tensor, output: torch.Tensor
) -> None:
    num_heads, head_size = memory.shape[2], query.shape[2]
    key_vectors = memory.view(-1, head_size)
    value_vectors = key_vectors[1:]
    for tokens, num_rows, key_indexes, is_hidden in groups:
        batched = (num_rows * num_heads, -1, head_size)
        keys = key_vectors.index_select(0, key_indexes).view(batched)
        values = value_vectors.index_select(0, key_indexes).view(batched)
        # [row, key head, query, query head of that key head, channel]
        shape = (num_rows, -1, num_heads, query.shape[1] // num_heads, head_size)
        queries = query[tokens].view(shape).transpose(1, 2)
        outputs = output[tokens].view(shape).transpose(1, 2)
        size = max(1, _MAX_SCORES // (len(key_indexes) * shape[3]))
        for start in range(0, queries.shape[2], size):
            part = slice(start, start + size)
            own_mask = None if is_hidden is None else is_hidden[:, part]
            outputs[:, :, part] = _attend(queries[:, :, part], keys, values, own_mask)


def _attend(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, is_hidden: torch.Tensor | None
) -> torch.Tensor:
    if keys.is_cpu and not has_products(keys.dtype):
        return _attend(queries.float(), keys.float(), values.float(), is_hidden)
    flat = queries.reshape(len(keys), -1, keys.shape[2])
    scale = keys.shape[2] ** -0.5

    def masked(scores: torch.Tensor) -> torch.Tensor:
        if is_hidden is not None:
            scores.view(*queries.shape[:4], -1).masked_fill_(is_hidden[:, None, :, None], -torch.inf)
        return scores

    scores = torch.baddbmm(flat.new_empty(()), flat, keys.mT, beta=0, alpha=scale)
    if _are_coarse(scores):
        # A product sums in float32. Taken again less each query's best score, it leaves the scores that
        # matter near zero, where they are precise.
        scores = torch.baddbmm(masked(scores).amax(2, keepdim=True), flat, keys.mT, beta=-1, alpha=scale)
    return torch.bmm(masked(scores).softmax(2), values).view(queries.shape)


def _are_coarse(scores: torch.Tensor) -> bool:
    if scores.dtype == torch.float32:
        return False
    # Looking would make a GPU wait.
    return not scores.is_cpu or max(abs(bound.item()) for bound in scores.aminmax()) > _FINE_SCORES
