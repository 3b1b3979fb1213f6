"""bfloat16 attention for processors with AVX-512 BF16, where torch's would take a quarter of a search.

Its instruction multiplies *pairs*: two bfloat16 in a uint32. numba has no bfloat16, so a lone one is a
uint16. Scores and sums are float32, as in a GPU's kernel.
"""

from contextlib import suppress
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import float32, int32, uint16, uint32

# One product's sums are [_ROWS, _LANES], which fills half of the vector registers.
_ROWS, _LANES = 8, 32
_QUERIES_AT_ONCE = 32
_KEYS_AHEAD = 16
_PAIRS_IN_A_CACHE_LINE = 16

# Sums may be reordered, so that they vectorise, but NaN keeps its meaning. With nothing allocated here,
# references to slices need no counting.
_compiled = numba.njit(nogil=True, error_model="numpy", fastmath={"contract", "reassoc"}, _nrt=False)


def workspace(head_size: int, max_keys: int) -> tuple[np.ndarray, ...]:
    """What one thread needs. A product's right factor is kept in panels of `_LANES` columns."""
    key_panels, value_panels = -(-max_keys // _LANES), -(-head_size // _LANES)
    shapes = [
        (torch.uint32, [_QUERIES_AT_ONCE, head_size // 2]),
        (torch.uint32, [key_panels, head_size // 2, _LANES]),
        (torch.float32, [_QUERIES_AT_ONCE, key_panels * _LANES]),
        (torch.uint32, [_QUERIES_AT_ONCE, key_panels * _LANES // 2]),
        (torch.uint32, [value_panels, key_panels * _LANES // 2, _LANES]),
        (torch.float32, [_QUERIES_AT_ONCE, value_panels * _LANES]),
        (torch.float32, [_QUERIES_AT_ONCE]),
    ]
    # Torch aligns memory for whole vectors, and numpy does not.
    return tuple(torch.zeros(shape, dtype=dtype).numpy() for dtype, shape in shapes)


@_compiled
def attend(
    query: np.ndarray,
    memory: np.ndarray,
    output: np.ndarray,
    key_slots: np.ndarray,
    query_lengths: np.ndarray,
    visible: np.ndarray,
    workspace: tuple[np.ndarray, ...],
    thread: int,
    num_threads: int,
) -> None:
    """One thread's share of a layer's attention.

    Args:
        query: As [token, key head, query head of that key head, pair].
        memory: As [slot, key head, key or value, pair].
        output: Like `query`, but by channel.
        key_slots: By row and position, its slot.
        visible: By token, how many of its row's keys it sees.
    """
    queries, keys, scores, weights, values, sums, shares = workspace
    _, num_heads, group_size, head_size = output.shape
    scale = float32(np.log2(np.e) / np.sqrt(head_size))
    end = turn = 0
    for row, num_tokens in enumerate(query_lengths):
        start, end = end, end + num_tokens * group_size
        for head in range(num_heads):
            num_gathered = 0
            for first in range(start, end, _QUERIES_AT_ONCE):
                turn += 1
                if turn % num_threads != thread:
                    continue
                count, num_keys = min(_QUERIES_AT_ONCE, end - first), 0
                for index in range(count):
                    token, member = divmod(first + index, group_size)
                    num_keys = max(num_keys, visible[token])
                    source, target = query[token, head, member], queries[index]
                    for pair in range(len(target)):
                        target[pair] = source[pair]
                if num_keys > num_gathered:
                    _gather(memory, head, key_slots[row, :num_keys], num_gathered, keys, values)
                    num_gathered = num_keys
                num_pairs = (num_keys + 1) // 2
                _multiply(queries[:count], keys[: -(-num_keys // _LANES)], head_size // 2, scores)
                for index in range(count):
                    seen = scores[index, : visible[(first + index) // group_size]]
                    shares[index] = 1 / _exponentiate(seen, scale, weights[index, :num_pairs].view(uint16))
                _multiply(weights[:count], values, num_pairs, sums)
                for index in range(count):
                    token, member = divmod(first + index, group_size)
                    source, target, share = sums[index], output[token, head, member], shares[index]
                    for channel in range(head_size):
                        target[channel] = _to_bfloat16(source[channel] * share)


# With nowhere to write, it is compiled anew in each process.
with suppress(RuntimeError):
    attend.enable_caching()


@_compiled
def _gather(
    memory: np.ndarray, head: int, slots: np.ndarray, start: int, keys: np.ndarray, values: np.ndarray
) -> None:
    """From position `start` on, transpose the keys, and pair each two positions' values."""
    last = len(slots) - 1
    for position in range(start - start % 2, len(slots), 2):
        for ahead in range(position + _KEYS_AHEAD, position + _KEYS_AHEAD + 2):
            upcoming = memory[slots[min(ahead, last)], head]
            for pair in range(0, upcoming.shape[1], _PAIRS_IN_A_CACHE_LINE):
                _prefetch(upcoming[0, pair:])
                _prefetch(upcoming[1, pair:])
        # The slot after the last may hold NaN, which a weight of zero would not hide.
        even, odd = memory[slots[position], head], memory[slots[min(position + 1, last)], head]
        panel, lane = keys[position // _LANES], position % _LANES
        for pair in range(len(panel)):
            panel[pair, lane], panel[pair, lane + 1] = even[0, pair], odd[0, pair]
        for index in range(len(values)):
            lows, highs = even[1].view(uint16)[index * _LANES :], odd[1].view(uint16)[index * _LANES :]
            target = values[index, position // 2]
            for lane in range(min(_LANES, len(lows))):
                target[lane] = uint32(lows[lane]) | uint32(highs[lane]) << 16


@_compiled
def _exponentiate(scores: np.ndarray, scale: float32, weights: np.ndarray) -> float32:
    """A softmax into `weights`, whose rest is zeroed, but for the division. Returns the divisor."""
    # A maximum of floats would not vectorise.
    bits, highest = scores.view(int32), int32(-(2**31))
    for index in range(len(bits)):
        highest = max(highest, _in_order(bits[index]))
    peak, total = int32(_in_order(highest)).view(float32), float32(0)
    for index in range(len(scores)):
        weight = _exp2((scores[index] - peak) * scale)
        weights[index] = _to_bfloat16(weight)
        total += weight
    for index in range(len(scores), len(weights)):
        weights[index] = 0
    return total


@_compiled
def _in_order(bits: int32) -> int32:
    """From a float's bits to an integer that sorts as the float does, and back."""
    return int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@_compiled
def _exp2(x: float32) -> float32:
    """Of a number up to 0, to 1 part in 10,000. numba's own would not vectorise."""
    x = float32(-127) if x < float32(-127) else x
    whole = np.rint(x)
    x -= whole
    # A minimax polynomial on [-1/2, 1/2].
    power = float32(0.05517167) * x + float32(0.24261113)
    power = (power * x + float32(0.69326097)) * x + float32(0.99992806)
    # Adding 2 ** 23 leaves a small whole number in the low bits, from where it is shifted into an exponent.
    return power * uint32(float32(whole + float32(2**23 + 127)).view(uint32) << 23).view(float32)


@_compiled
def _to_bfloat16(value: float32) -> uint16:
    return uint16(uint32(float32(value).view(uint32) + 0x8000) >> 16)


@_compiled
def _multiply(left: np.ndarray, panels: np.ndarray, depth: int, product: np.ndarray) -> None:
    """Over the first `depth` pairs. Both `left` and `product` must have room for whole `_ROWS`."""
    for index in range(len(panels)):
        for row in range(0, len(left), _ROWS):
            target = product[row, index * _LANES :]
            _multiply_tile(left[row], left.shape[1], panels[index], depth, target, product.shape[1])


class _BFloat16(ir.HalfType):
    def __str__(self) -> str:
        return "bfloat"


@intrinsic
def _multiply_tile(
    typing_context: Any, left: Any, left_step: Any, panel: Any, depth: Any, product: Any, product_step: Any
) -> Any:
    """[_ROWS, depth] times [depth, _LANES], in LLVM's terms, since numba can't keep the sums in registers."""
    floats, pairs = ir.VectorType(ir.FloatType(), 16), ir.VectorType(ir.IntType(32), 16)
    factors = ir.VectorType(_BFloat16(), 32)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        left, left_step, panel, depth, product, product_step = _unpack(context, builder, signature, arguments)
        number = depth.type

        def at(array: Any, row: Any, step: Any, column: Any, pointee: Any) -> Any:
            element = builder.gep(array, [builder.add(builder.mul(row, step), column)])
            return builder.bitcast(element, pointee.as_pointer())

        places = [(number(row), number(lane)) for row in range(_ROWS) for lane in range(0, _LANES, 16)]
        sums = [cgutils.alloca_once_value(builder, floats(None)) for _ in places]
        with cgutils.for_range(builder, depth) as loop:
            for (row, lane), own in zip(places, sums, strict=True):
                pair = builder.load(at(left, row, left_step, loop.index, pairs.element))
                first = builder.insert_element(pairs(None), pair, number(0))
                repeated = builder.bitcast(builder.shuffle_vector(first, first, pairs(None)), factors)
                right = builder.load(at(panel, loop.index, number(_LANES), lane, factors), align=4)
                operands = builder.load(own), right, repeated
                builder.store(_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", floats, *operands), own)
        for (row, lane), own in zip(places, sums, strict=True):
            builder.store(builder.load(own), at(product, row, product_step, lane, floats), align=4)

    return numba.void(left, numba.intp, panel, numba.intp, product, numba.intp), emit


@intrinsic
def _prefetch(typing_context: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(*_unpack(context, builder, signature, arguments), cgutils.voidptr_t)
        to_read, into_every_cache, as_data = map(cgutils.int32_t, (0, 3, 1))
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, to_read, into_every_cache, as_data)

    return numba.void(array), emit


def _unpack(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """An intrinsic's arguments, with each array as the address of its first element."""
    return [
        context.make_array(kind)(context, builder, value).data
        if isinstance(kind, numba.types.Array)
        else value
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    prototype = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), arguments)
