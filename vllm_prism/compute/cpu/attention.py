"""Paged attention on a CPU, where torch's kernels would first have to gather each row's pages."""

import numpy as np
import torch
from numba import prange

from vllm_prism.compute.attention import Launch, PagedAttention
from vllm_prism.compute.cpu.attention_kernel import attend, workspace_lengths
from vllm_prism.compute.cpu.floats import Tokens, as_array, kernel
from vllm_prism.compute.cpu.vectors import MULTIPLIES_PAIRS
from vllm_prism.compute.pages import PAGE_SIZE


class CpuAttention(PagedAttention):
    def _write(self, layer: int, key: torch.Tensor, value: torch.Tensor) -> None:
        layout, first_pages = self._layout, self._first_pages[layer]
        for new, heads in zip((key, value), self._memory.by_head, strict=True):
            _write(
                *Tokens.of(new),
                layout.query_lengths,
                first_pages,
                layout.slots,
                as_array(heads.flatten(1)),
                new.shape[2],
            )

    def _attend(self, launch: Launch, layer: int, query: torch.Tensor, output: torch.Tensor) -> None:
        keys, values = (heads.flatten(2) for heads in self._memory.by_head)
        size, word = query.shape[2], torch.float32
        if MULTIPLIES_PAIRS and query.dtype == torch.bfloat16:
            query, keys, word = query.view(torch.uint32), keys.view(torch.uint32), torch.uint32
        num_words, num_floats = workspace_lengths(size, launch.max_key_length)
        attend(
            *Tokens.of(query),
            as_array(keys),
            as_array(values),
            launch.query_starts.numpy(),
            launch.key_lengths.numpy(),
            launch.page_tables.numpy()[layer],
            # Torch aligns memory for whole vectors, and numba does not.
            torch.zeros(torch.get_num_threads(), num_words, dtype=word).numpy(),
            torch.empty(torch.get_num_threads(), num_floats, dtype=torch.float32).numpy(),
            as_array(output).reshape(len(output), len(keys), -1, size),
        )


@kernel
def _write(
    new: np.ndarray,
    stride: int,
    counts: np.ndarray,
    first_pages: np.ndarray,
    slots: np.ndarray,
    memory: np.ndarray,
    size: int,
) -> None:
    for head in prange(len(memory)):
        token = 0
        for row, count in enumerate(counts):
            pool = memory[head, first_pages[row] * PAGE_SIZE * size :]
            for _ in range(count):
                source, target = new[token * stride + head * size :], pool[slots[token] * size :]
                for channel in range(size):
                    target[channel] = source[channel]
                token += 1
