"""Forwards that belong to no request: for measuring memory, warming up and checking."""

import random
from array import array
from collections.abc import Iterable

from vllm_prism.decoding.model_info import ModelInfo
from vllm_prism.decoding.rows import Row
from vllm_prism.engine.attention.pages import PAGE_SIZE, pages_for
from vllm_prism.engine.forward_builder import ForwardBuilder, RowOptions
from vllm_prism.engine.messages import Forward

# As many samples at each position as the first step of a default search makes.
_SEEDS = range(16)
_PROBED_LENGTHS = 77, 13


def largest_forward(model: ModelInfo, num_tokens: int) -> Forward:
    """Of this size, the one that needs most memory: the longest rows, sampled everywhere with all filters."""
    return masks_forward(model, num_tokens, model.max_length // PAGE_SIZE * PAGE_SIZE or model.max_length)


def masks_forward(model: ModelInfo, num_tokens: int, row_length: int = PAGE_SIZE) -> Forward:
    row_length = min(row_length, model.max_length)
    lengths = [min(row_length, num_tokens - start) for start in range(0, num_tokens, row_length)]
    forward = _pack(
        (_row([model.vocabulary.mask_id] * length, length), None, _filtered(model)) for length in lengths
    )
    forward.sampling.wants_verdict = True
    return forward


def probe_forwards(model: ModelInfo, vocab_size: int, token_budget: int, num_pages: int) -> list[Forward]:
    """A step of long rows and one of short rows. Each has a row in the pool and, given room, in scratch."""
    draw_tokens = random.Random(0).choices
    length = min(_PROBED_LENGTHS[0], model.max_length, (num_pages - 1) * PAGE_SIZE)
    # The pool is empty at start-up. Its last pages have the largest offsets.
    pages = array("i", range(num_pages - pages_for(length), num_pages))[::-1]
    filtered = _filtered(model)
    unfiltered = RowOptions(temperature=0.7, wants_margin=True, attention_block=filtered.attention_block)
    forwards = []
    for count in (min(count, length) for count in _PROBED_LENGTHS):
        paged = _row(draw_tokens(range(vocab_size), k=count), length), pages, unfiltered
        scratch = _row(draw_tokens(range(vocab_size), k=count), count), None, filtered
        forwards.append(_pack([paged, scratch] if 2 * count <= token_budget else [paged]))
    return forwards


def _filtered(model: ModelInfo) -> RowOptions:
    attention_block = model.conventions.attention_block(PAGE_SIZE)
    return RowOptions(top_k=40, top_p=0.9, min_p=0.01, wants_margin=True, attention_block=attention_block)


def _row(tokens: list[int], length: int) -> Row:
    """It computes, reads and samples at the last of `length` positions."""
    positions = array("i", range(length - len(tokens), length))
    return Row(array("i", tokens), positions, length, positions, num_sampled=len(tokens), seeds=_SEEDS)


def _pack(rows: Iterable[tuple[Row, array | None, RowOptions]]) -> Forward:
    builder = ForwardBuilder[None](token_budget=0)
    for row, pages, options in rows:
        builder.add(row, pages, options, None)
    forward = builder.pack()
    assert forward is not None
    return forward
