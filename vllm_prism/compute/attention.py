"""Non-causal attention over pages, planned once for a forward and run at each layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from vllm_prism.compute.pages import PAGE_SIZE, Layout, PageMemory, to_device


class Launch(NamedTuple):
    """A kernel takes no mask, so each *run* of queries that see the same keys is a sequence of its own.

    Attributes:
        query_starts: Where each run starts, and then the number of queries.
        page_tables: By layer and run, its pages.
    """

    query_starts: torch.Tensor
    max_query_length: int
    key_lengths: torch.Tensor
    page_tables: torch.Tensor
    max_key_length: int


class PagedAttention(ABC):
    """One launch a layer serves all rows.

    Tensors are [token, head, channel]. The last layer's queries are those of `reads` alone.
    """

    def __init__(self, memory: PageMemory, layout: Layout) -> None:
        self._memory = memory
        self._layout = layout
        self._device = device = memory.keys.device
        self.reads = to_device(layout.reads, device)
        self._copies = to_device(layout.copies, device) if layout.copies.size else None
        self._first_pages = memory.first_pages(layout.is_paged)
        if layout.visible is None:
            keys = self._keys(slice(None), layout.key_lengths)
            self._launches = [
                self._launch(counts, keys) for counts in (layout.query_lengths, layout.read_counts)
            ]
        else:
            rows = np.arange(len(layout.key_lengths)).repeat(layout.query_lengths)
            found = (
                _find_runs(rows[queries], layout.visible[queries]) for queries in (slice(None), layout.reads)
            )
            self._launches = [self._launch(counts, self._keys(*run)) for counts, *run in found]

    def _keys(
        self, rows: np.ndarray | slice, key_lengths: np.ndarray
    ) -> tuple[torch.Tensor, torch.Tensor, int]:
        tables = self._layout.page_table[rows] + self._first_pages[:, rows, None]
        return self._indexes(key_lengths), self._indexes(tables), max(key_lengths.tolist())

    def _launch(self, counts: np.ndarray, keys: tuple[torch.Tensor, torch.Tensor, int]) -> Launch:
        lengths = counts.tolist()
        return Launch(self._indexes(list(accumulate(lengths, initial=0))), max(lengths), *keys)

    def _indexes(self, values: np.ndarray | list[int]) -> torch.Tensor:
        return to_device(np.array(values, np.int32, order="C"), self._device)

    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> torch.Tensor:
        if self._copies is not None:
            self._memory.copy(layer, self._copies)
        self._write(layer, key, value)
        output = query.new_empty(query.shape)
        self._attend(self._launches[layer == self._memory.num_layers - 1], layer, query, output)
        return output

    @abstractmethod
    def _write(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> None: ...

    @abstractmethod
    def _attend(self, launch: Launch, layer: int, query: torch.Tensor, output: torch.Tensor) -> None: ...


class KernelAttention(PagedAttention):
    """Through a kernel with the signature of vLLM's `unified_attention`."""

    def __init__(self, memory: PageMemory, layout: Layout, kernel: Callable[..., None]) -> None:
        super().__init__(memory, layout)
        self._kernel = kernel
        first_slots, counts, slots = (
            to_device(array, self._device)
            for array in (self._first_pages * PAGE_SIZE, layout.query_lengths, layout.slots)
        )
        self._slots = first_slots.repeat_interleave(counts, dim=1, output_size=len(slots)) + slots

    def _write(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> None:
        self._memory.write(self._slots[layer], key, value)

    def _attend(self, launch: Launch, layer: int, query: torch.Tensor, output: torch.Tensor) -> None:
        self._kernel(
            q=query,
            k=self._memory.keys,
            v=self._memory.values,
            out=output,
            cu_seqlens_q=launch.query_starts,
            max_seqlen_q=launch.max_query_length,
            seqused_k=launch.key_lengths,
            max_seqlen_k=launch.max_key_length,
            softmax_scale=query.shape[-1] ** -0.5,
            causal=False,
            window_size=(-1, -1),
            block_table=launch.page_tables[layer],
            softcap=0,
            q_descale=None,
            k_descale=None,
            v_descale=None,
        )


def _find_runs(rows: np.ndarray, visible: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From each query's row and how many keys it sees: each run's length, row and number of keys."""
    is_last = np.ones(len(rows), bool)
    is_last[:-1] = (rows[1:] != rows[:-1]) | (visible[1:] != visible[:-1])
    (lasts,) = is_last.nonzero()
    counts = lasts + 1
    counts[1:] -= lasts[:-1] + 1
    return counts, rows[lasts], visible[lasts]
