"""Holds paged attention and logit reduction against their plain definitions, on any device."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch

from vllm_prism.compute.attention import PagedAttention
from vllm_prism.compute.logits import Draws, LogitReducer
from vllm_prism.compute.pages import PAGE_SIZE, Layout, PageMemory, pages_for

# (positions computed, positions attended). The last two rows keep no pages.
_ROWS = ((5, 70), (32, 96), (32, 96), (45, 45), (1, 33), (37, 37), (7, 7))
_NUM_PAGED_ROWS, _NUM_PAGES, _NUM_LAYERS = 5, 20, 2


def attention_error(
    build: Callable[[PageMemory, Layout], PagedAttention],
    device: torch.device,
    dtype: torch.dtype,
    causal_block: int = 0,
    heads: tuple[int, int, int] = (4, 2, 32),
    spread: float = 1,
) -> float:
    """The largest difference from dense float32 attention, over ragged rows on shuffled pages.

    Args:
        causal_block: The length of a block under block-causal attention; 0 for bidirectional.
        heads: How many query heads and key heads there are, and their size.
        spread: The standard deviation of the scores.
    """
    torch.manual_seed(0)
    num_heads, num_kv_heads, head_size = heads
    layout, positions = _ragged_layout(causal_block)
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
    memory.keys.fill_(torch.nan), memory.values.fill_(torch.nan)
    attention, errors = build(memory, layout), []
    for layer in range(_NUM_LAYERS):
        fresh, expected = [], []
        for row, ((_, length), own) in enumerate(zip(_ROWS, positions, strict=True)):
            query = torch.randn(len(own), num_heads, head_size).mul(spread).to(device, dtype)
            key, value = torch.randn(2, length, num_kv_heads, head_size).to(device, dtype)
            cached = np.arange(own[0])
            slots = (
                layer * _NUM_PAGES + layout.page_table[row, cached // PAGE_SIZE]
            ) * PAGE_SIZE + cached % PAGE_SIZE
            memory.write(torch.from_numpy(slots).to(device), key[cached], value[cached])
            fresh.append((query, key[own], value[own]))
            expected.append(_dense_attention(query, key, value, own, causal_block))
        query, key, value = map(torch.cat, zip(*fresh, strict=True))
        reads = attention.reads if layer == _NUM_LAYERS - 1 else slice(None)
        errors.append((attention(layer, query[reads], key, value) - torch.cat(expected)[reads]).abs().max())
    return torch.stack(errors).max().item()


def sdpa_kernel(q, k, v, out, cu_seqlens_q, seqused_k, block_table, **unused):
    """What vLLM's `unified_attention` computes, one sequence at a time."""
    for (start, end), length, pages in zip(
        pairwise(cu_seqlens_q.tolist()), seqused_k.tolist(), block_table, strict=True
    ):
        key, value = (memory[pages].flatten(0, 1)[:length] for memory in (k, v))
        out[start:end] = _dense_attention(q[start:end], key, value, np.empty(0), causal_block=0)


def unpack(results: np.ndarray, num_reads: int) -> tuple[np.ndarray, np.ndarray]:
    """By read: best, top, entropy, margin and yes. By draw: its token and probability."""
    split = 5 * num_reads
    return results[:split].reshape(-1, 5).T, results[split:].reshape(-1, 2).T


def reduction_error(device: torch.device, vocab_size: int, num_reads: int) -> float:
    """The largest difference of the top probability, entropy or a draw's probability from float64's."""
    torch.manual_seed(0)
    logits = 4 * torch.randn(num_reads, vocab_size)
    sampling = np.tile(np.array([[0.7], [50], [0.9], [0.01]], np.float32), num_reads)
    draws = Draws(sampling, np.arange(num_reads), torch.rand(2, num_reads).numpy(), wants_margin=True)
    results = LogitReducer(vocab_size, [], [1], [2], device)(torch.clone, logits.to(device), draws)
    (_, top, entropy, _, _), (drawn, probability) = unpack(results.cpu().numpy(), num_reads)
    exact = logits.double().softmax(1)
    expected = exact.amax(1), torch.special.entr(exact).sum(1), exact[np.arange(num_reads), drawn.astype(int)]
    return np.abs(np.stack([top, entropy, probability]) - torch.stack(expected).numpy()).max().item()


def _ragged_layout(causal_block: int) -> tuple[Layout, list[np.ndarray]]:
    pools = iter(np.random.default_rng(0).permutation(_NUM_PAGES)), iter(range(_NUM_PAGES))
    table = np.zeros((len(_ROWS), 3), np.int64)
    positions, slots, visible, reads = [], [], [], []
    for row, (count, length) in enumerate(_ROWS):
        table[row, : pages_for(length)] = [
            next(pools[row >= _NUM_PAGED_ROWS]) for _ in range(pages_for(length))
        ]
        own = np.arange(length - count, length)
        reads.append(sum(map(len, positions)) + np.arange(0, count, 3))
        positions.append(own)
        slots.append(table[row, own // PAGE_SIZE] * PAGE_SIZE + own % PAGE_SIZE)
        if causal_block:
            visible.append(np.minimum((own // causal_block + 1) * causal_block, length))
    query_lengths, key_lengths = np.array(_ROWS).T
    layout = Layout(
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        read_counts=np.array([len(own) for own in reads]),
        page_table=table,
        is_paged=np.arange(len(_ROWS)) < _NUM_PAGED_ROWS,
        slots=np.concatenate(slots),
        visible=np.concatenate(visible) if causal_block else None,
        reads=np.concatenate(reads),
        copies=np.zeros((2, 0), np.int64),
    )
    return layout, positions


def _dense_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, positions: np.ndarray, causal_block: int
) -> torch.Tensor:
    mask = None
    if causal_block:
        mask = torch.from_numpy(np.arange(len(key)) // causal_block <= positions[:, None] // causal_block).to(
            key.device
        )
    heads_first = (tensor.float().transpose(0, 1)[None] for tensor in (query, key, value))
    output = torch.nn.functional.scaled_dot_product_attention(*heads_first, attn_mask=mask, enable_gqa=True)
    return output[0].transpose(0, 1)
