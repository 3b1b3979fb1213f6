"""Holds paged attention and sampling against their plain definitions, on any device."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch

from vllm_prism.engine.attention.kernel_attention import (
    NO_SLOT,
    AttentionKernels,
    KernelAttention,
    LaunchShape,
    Sequences,
    plan_launch,
)
from vllm_prism.engine.attention.pages import PAGE_SIZE, Layout, PageMemory, pages_for
from vllm_prism.engine.attention.torch_attention import Attention

# (positions computed, positions attended). The last two rows keep no pages.
_ROWS = ((5, 70), (32, 96), (32, 96), (45, 45), (1, 33), (37, 37), (7, 7))
_NUM_PAGED_ROWS, _NUM_PAGES, _NUM_LAYERS = 5, 20, 2


def attention_error(
    build: Callable[[PageMemory, Layout], Attention],
    device: torch.device,
    dtype: torch.dtype,
    attention_block: int = 0,
    heads: tuple[int, int, int] = (4, 2, 32),
    spread: float = 1,
) -> float:
    """The largest difference from dense float32 attention, over ragged rows on shuffled pages.

    Args:
        attention_block: The length of a block under block-causal attention; 0 for bidirectional.
        heads: How many query heads and key heads there are, and their size.
        spread: The standard deviation of the scores.
    """
    torch.manual_seed(0)
    num_heads, num_kv_heads, head_size = heads
    layout, positions = _ragged_layout(attention_block)
    memory = PageMemory(
        num_layers=_NUM_LAYERS,
        num_pages=_NUM_PAGES,
        num_scratch_pages=4,
        num_heads=num_kv_heads,
        head_size=head_size,
        dtype=dtype,
        device=device,
    )
    # A slot that no row owns must never be read.
    memory.pool[1:] = torch.nan
    for layer in memory.layers:
        layer[_NUM_PAGES * _NUM_LAYERS :] = torch.nan
    attention, errors = build(memory, layout), []
    for layer in range(_NUM_LAYERS):
        fresh, expected = [], []
        for row, ((_, length), own) in enumerate(zip(_ROWS, positions, strict=True)):
            query = torch.randn(len(own), num_heads, head_size).mul(spread).to(device, dtype)
            key, value = torch.randn(2, length, num_kv_heads, head_size).to(device, dtype)
            cached = np.arange(own[0])
            pages = layout.page_table[row, cached // PAGE_SIZE]
            memory.pool[pages, layer, cached % PAGE_SIZE] = torch.cat([key, value], 2)[cached]
            fresh.append((query, key[own], value[own]))
            expected.append(_dense_attention(query, key, value, own, attention_block))
        query, key, value = map(torch.cat, zip(*fresh, strict=True))
        attention(layer, query, key, value, output := torch.full_like(query, torch.nan))
        needed = layout.reads if layer == _NUM_LAYERS - 1 else slice(None)
        errors.append((output - torch.cat(expected))[needed].abs().max())
    return torch.stack(errors).max().item()


def padded_attention(kernels: AttentionKernels, memory: PageMemory, layout: Layout) -> Attention:
    """`KernelAttention` with spare tokens, sequences and pages. Padding must come out as zeros."""
    sequences, num_tokens = Sequences.of(layout), len(layout.places)
    shape = LaunchShape(num_tokens + 5, len(sequences.key_lengths) + 9, 64, 16)
    arrays = [
        torch.from_numpy(array).to(memory.pool.device)
        for array in plan_launch(memory, layout, sequences, shape)
    ]

    def attention(layer, query, key, value, output):
        *padded, result = (torch.cat([tensor, tensor[:5]]) for tensor in (query, key, value, output))
        KernelAttention(kernels, memory, shape, *arrays)(layer, *padded, result)
        assert not result[num_tokens:].any()
        output.copy_(result[:num_tokens])

    return attention


def write_stand_in(key, value, keys, values, slots, *unused):
    """What vLLM's `reshape_and_cache_flash` does."""
    is_written = slots != NO_SLOT
    place = slots[is_written] // PAGE_SIZE, slots[is_written] % PAGE_SIZE
    keys[place], values[place] = key[is_written], value[is_written]


def attend_stand_in(q, k, v, out, cu_seqlens_q, max_seqlen_q, seqused_k, block_table, **unused):
    """What `flash_attn_varlen_func` computes, one sequence at a time. It too stops at `max_seqlen_q`."""
    for (start, end), length, pages in zip(
        pairwise(cu_seqlens_q.tolist()), seqused_k.tolist(), block_table, strict=True
    ):
        if start < (end := min(end, start + max_seqlen_q)):
            key, value = (memory[pages[: pages_for(length)]].flatten(0, 1)[:length] for memory in (k, v))
            out[start:end] = _dense_attention(q[start:end], key, value, np.empty(0), attention_block=0)


STAND_IN_KERNELS = AttentionKernels("stand-ins", write_stand_in, attend_stand_in)


def _ragged_layout(attention_block: int) -> tuple[Layout, list[np.ndarray]]:
    pools = iter(np.random.default_rng(0).permutation(range(1, _NUM_PAGES))), iter(range(_NUM_PAGES))
    table = np.zeros((len(_ROWS), 3), np.int64)
    positions, places, visible, reads = [], [], [], []
    for row, (count, length) in enumerate(_ROWS):
        table[row, : pages_for(length)] = [
            next(pools[row >= _NUM_PAGED_ROWS]) for _ in range(pages_for(length))
        ]
        own = np.arange(length - count, length)
        reads.append(sum(map(len, positions)) + np.arange(0, count, 3))
        positions.append(own)
        places.append(row * table.shape[1] * PAGE_SIZE + own)
        if attention_block:
            visible.append(np.minimum((own // attention_block + 1) * attention_block, length))
    query_lengths, key_lengths = np.array(_ROWS).T
    layout = Layout(
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        read_counts=np.array([len(own) for own in reads]),
        page_table=table,
        is_paged=np.arange(len(_ROWS)) < _NUM_PAGED_ROWS,
        places=np.concatenate(places),
        visible=np.concatenate(visible) if attention_block else None,
        reads=np.concatenate(reads),
        copies=[],
    )
    return layout, positions


def _dense_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, positions: np.ndarray, attention_block: int
) -> torch.Tensor:
    mask = None
    if attention_block:
        mask = torch.from_numpy(
            np.arange(len(key)) // attention_block <= positions[:, None] // attention_block
        ).to(key.device)
    heads_first = (tensor.float().transpose(0, 1)[None] for tensor in (query, key, value))
    output = torch.nn.functional.scaled_dot_product_attention(*heads_first, attn_mask=mask, enable_gqa=True)
    return output[0].transpose(0, 1)
