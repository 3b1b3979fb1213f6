"""The memory behind KV pages, and where one forward's rows lie in it."""

import math
import mmap
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

PAGE_SIZE = 32


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


@dataclass
class Layout:
    """The rows of one forward, end to end.

    Attributes:
        query_lengths: By row, how many of its positions are computed.
        key_lengths: By row, how many it attends to.
        read_counts: By row, how many predictions it wants.
        page_table: By row, its pages; scratch pages are numbered apart, from 0.
        is_paged: By row, whether it keeps pages; the others use scratch.
        slots: By token, where its key and value go: page * PAGE_SIZE + offset.
        visible: By token, how many of its row's keys it sees; None if each sees them all.
        reads: The tokens whose predictions are wanted, ascending.
        copies: Source pages and, below them, the pages that they are copied to before any write.
    """

    query_lengths: np.ndarray
    key_lengths: np.ndarray
    read_counts: np.ndarray
    page_table: np.ndarray
    is_paged: np.ndarray
    slots: np.ndarray
    visible: np.ndarray | None
    reads: np.ndarray
    copies: np.ndarray


class PageMemory:
    """Keys and values as [page, token, head, channel]: each layer's pool in turn, then the scratch.

    A row that keeps nothing needs its keys for one layer at a time, so all layers share the scratch.
    It is in the same tensor as the pools so that one kernel launch serves both kinds of row.
    """

    def __init__(
        self,
        *,
        num_layers: int,
        num_pages: int,
        num_scratch_pages: int,
        num_heads: int,
        head_size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.num_layers = num_layers
        self.num_pages = num_pages
        # Heads are outermost, so that a head's page is one stretch of memory. The CPU's kernel reads whole
        # vectors, which may end past a page, so one more page follows the last.
        shape = (2, num_heads, num_layers * num_pages + num_scratch_pages + 1, PAGE_SIZE, head_size)
        self.by_head = _empty(shape, dtype, device).unbind()
        self.keys, self.values = (heads.permute(1, 2, 0, 3) for heads in self.by_head)
        self._first_pages = num_pages * np.array([[num_layers, layer] for layer in range(num_layers)])
        # An indexed copy pays by the element, so channels are moved several at a time.
        self._by_slot = [memory.flatten(0, 1).view(torch.int64) for memory in (self.keys, self.values)]

    def first_pages(self, is_paged: np.ndarray) -> np.ndarray:
        """By layer and entry, what to add to a page number to index `keys` and `values`."""
        return self._first_pages.take(is_paged, axis=1)

    def copy(self, layer: int, copies: torch.Tensor) -> None:
        for memory in (self.keys, self.values):
            pool = memory[layer * self.num_pages :]
            pool.index_copy_(0, copies[1], pool.index_select(0, copies[0]))

    def write(self, slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        for memory, new in zip(self._by_slot, (keys, values), strict=True):
            memory.index_copy_(0, slots, new.view(memory.dtype))


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    # Attention jumps about in this memory, so it gains from huge pages, where the kernel has them.
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
