"""Attention that reads its pages where they lie.

A thread takes LANES *columns* at a time: the queries of one key head, token by token. Their scores are laid
out as [key, column], so the softmax works on whole vectors. As in the GPU's kernel, scores and sums are
float32, and a column's result does not depend on what else is in the batch.
"""

import numpy as np
from numba import prange
from numba.extending import register_jitable
from numpy import float32

from vllm_prism.compute.cpu.floats import LOG2_E, exp2, kernel, narrow, subroutine, widen
from vllm_prism.compute.cpu.product import ROWS, add_product, as_words
from vllm_prism.compute.cpu.vectors import LANES, load, store
from vllm_prism.compute.pages import PAGE_SIZE

_TILE = ROWS * LANES


@register_jitable
def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def workspace_lengths(head_size: int, max_keys: int) -> tuple[int, int]:
    """How many words and how many floats a thread needs."""
    width = _round_up(head_size, LANES)
    return PAGE_SIZE * (2 * width + LANES), LANES * width + 2 * _TILE + _round_up(max_keys, ROWS) * LANES


@kernel
def attend(
    query: np.ndarray,
    stride: int,
    keys: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    key_lengths: np.ndarray,
    page_tables: np.ndarray,
    words: np.ndarray,
    floats: np.ndarray,
    output: np.ndarray,
) -> None:
    """Attend for each run of queries, from `starts[run]` on, to the keys in its pages.

    Args:
        keys: As [head, page, element], like `values`. For paired products, they and `query` are words.
        words: With `floats`, a workspace for each thread. Its type says whether products are paired.
        output: As [token, key head, query head of that key head, channel].
    """
    for thread in prange(len(words)):
        own_words, own_floats, turn = words[thread], floats[thread], 0
        for run, num_keys in enumerate(key_lengths):
            table = page_tables[run, : -(-num_keys // PAGE_SIZE)]
            start, end = starts[run] * output.shape[2], starts[run + 1] * output.shape[2]
            for head in range(len(keys)):
                for first in range(start, end, LANES):
                    turn += 1
                    if turn % len(words) == thread:
                        columns = head, first, min(LANES, end - first)
                        pages = keys[head], values[head], table, num_keys
                        _attend_columns(query, stride, columns, pages, own_words, own_floats, output)


@subroutine
def _attend_columns(
    query: np.ndarray,
    stride: int,
    columns: tuple[int, int, int],
    pages: tuple[np.ndarray, np.ndarray, np.ndarray, int],
    words: np.ndarray,
    floats: np.ndarray,
    output: np.ndarray,
) -> None:
    (head, first, num_columns), (keys, values, table, num_keys) = columns, pages
    _, _, group_size, size = output.shape
    width, depth = _round_up(size, LANES), keys.shape[1] // PAGE_SIZE
    queries, spare = words[: PAGE_SIZE * width], words[PAGE_SIZE * width :]
    peaks, totals, sums = floats[:_TILE], floats[_TILE : 2 * _TILE], floats[2 * _TILE :][: LANES * width]
    scores = floats[2 * _TILE + len(sums) :][: _round_up(num_keys, ROWS) * LANES]

    for column in range(num_columns):
        token, member = divmod(first + column, group_size)
        source = query[token * stride + (head * group_size + member) * depth :]
        for word in range(depth):
            queries[word * LANES + column] = widen(source[word])

    _fill(scores, 0)
    for index, page in enumerate(table):
        count = min(PAGE_SIZE, num_keys - index * PAGE_SIZE)
        own, _ = as_words(keys[page], count, depth, spare)
        is_last = index + 1 == len(table)
        ahead = np.intp(values[table[0]].ctypes.data if is_last else keys[table[index + 1]].ctypes.data)
        for key in range(0, count, ROWS):
            target = scores[(index * PAGE_SIZE + key) * LANES :]
            ahead = add_product(own[key * depth :], depth, 1, queries, LANES, depth, target, LANES, ahead)
    _fill(scores[num_keys * LANES :], -np.inf)

    _exponentiate(scores, LOG2_E / np.sqrt(float32(size)), peaks, totals)

    _fill(sums, 0)
    for index, page in enumerate(table):
        count = min(PAGE_SIZE, num_keys - index * PAGE_SIZE)
        weights, depth = as_words(scores[index * PAGE_SIZE * LANES :], count, LANES, spare)
        own, _ = as_words(values[page], count, size, spare[PAGE_SIZE * LANES :])
        ahead = np.intp(values[table[min(index + 1, len(table) - 1)]].ctypes.data)
        for column in range(0, num_columns, ROWS):
            for channel in range(0, size, LANES):
                target = sums[column * width + channel :]
                ahead = add_product(
                    weights[column:], 1, LANES, own[channel:], size, depth, target, width, ahead
                )

    for column in range(num_columns):
        token, member = divmod(first + column, group_size)
        source, target = sums[column * width :], output[token, head, member]
        share = float32(1) / totals[column]
        for channel in range(size):
            target[channel] = narrow(source[channel] * share, target)


@subroutine
def _exponentiate(scores: np.ndarray, scale: float32, peaks: np.ndarray, totals: np.ndarray) -> None:
    """A softmax over keys, but for its division: `totals` comes to start with each column's divisor.

    Each loop runs over a tile of several keys, since a short one would not be vectorised.
    """
    _fill(peaks, -np.inf)
    for start in range(0, len(scores), _TILE):
        _raise_to(peaks, scores[start:])
    for row in range(LANES, _TILE, LANES):
        _raise_to(peaks[:LANES], peaks[row:])
    for row in range(LANES, _TILE, LANES):
        store(peaks, row, load(peaks, 0))

    _fill(totals, 0)
    for start in range(0, len(scores), _TILE):
        tile = scores[start:]
        for index in range(len(peaks)):
            tile[index] = weight = exp2((tile[index] - peaks[index]) * scale)
            totals[index] += weight
    for row in range(LANES, _TILE, LANES):
        others = totals[row : row + LANES]
        for column in range(len(others)):
            totals[column] += others[column]


@subroutine
def _raise_to(peaks: np.ndarray, others: np.ndarray) -> None:
    for index in range(len(peaks)):
        peaks[index] = max(peaks[index], others[index])


@subroutine
def _fill(array: np.ndarray, value: float) -> None:
    for index in range(len(array)):
        array[index] = value
