"""The memory behind KV pages, and where one forward's rows lie in it."""

from dataclasses import dataclass

import numpy as np
import torch
from vllm.utils.math_utils import cdiv

PAGE_SIZE = 32
# vLLM's pool never hands this page out. It holds zeros, for padding to attend to.
NULL_PAGE = 0


def pages_for(num_tokens: int) -> int:
    return cdiv(num_tokens, PAGE_SIZE)


@dataclass
class Layout:
    """The rows of one forward, end to end.

    Attributes:
        query_lengths: By row, how many of its positions are computed.
        key_lengths: By row, how many it attends to.
        read_counts: By row, how many predictions it wants.
        page_table: By row, its pages; scratch pages are numbered apart, from 0.
        is_paged: By row, whether it keeps pages; the others use scratch.
        places: By token, where its key and value go, as an index into the slots of `page_table`.
        visible: By token, how many of its row's keys it sees; None if each sees them all.
        reads: The tokens whose predictions are wanted, ascending.
        copies: Pages to copy before any write, as (source, destination).
    """

    query_lengths: np.ndarray
    key_lengths: np.ndarray
    read_counts: np.ndarray
    page_table: np.ndarray
    is_paged: np.ndarray
    places: np.ndarray
    visible: np.ndarray | None
    reads: np.ndarray
    copies: list[tuple[int, int]]


class PageMemory:
    """vLLM's BLNHC layout: [page, layer, token, head, key and value], and then the scratch pages.

    Each layer sees this memory from its own first page on, so one table and one set of slots serve all
    layers. A row that keeps nothing needs its keys for one layer at a time: its scratch pages are not
    repeated for each layer, and what one layer wrote there the next overwrites.

    Attributes:
        keys: By layer, its view of the keys, as [page, token, head, channel].
        values: The same for the values.
        scale: What vLLM's cache write multiplies them by: 1.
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
        self._first_scratch = num_pages * num_layers
        length = self._first_scratch + num_scratch_pages
        page = (PAGE_SIZE, num_heads, 2 * head_size)
        memory = torch.empty((length + num_layers - 1, *page), dtype=dtype, device=device)
        self.pool = memory[: self._first_scratch].unflatten(0, (num_pages, num_layers))
        self.pool[NULL_PAGE].zero_()
        self.layers = [memory[layer : layer + length] for layer in range(num_layers)]
        self.keys = [layer[..., :head_size] for layer in self.layers]
        self.values = [layer[..., head_size:] for layer in self.layers]
        self.scale = torch.ones((), dtype=torch.float32, device=device)

    def locate(self, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
        """Each row's pages and each token's slot, as indexes into any layer's view."""
        table = layout.page_table
        table = np.where(layout.is_paged[:, None], table * self.num_layers, table + self._first_scratch)
        page, offset = np.divmod(layout.places, PAGE_SIZE)
        return table, table.take(page) * PAGE_SIZE + offset

    def copy(self, copies: list[tuple[int, int]]) -> None:
        for source, destination in copies:
            self.pool[destination] = self.pool[source]
