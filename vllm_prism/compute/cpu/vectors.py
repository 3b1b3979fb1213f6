"""A vector type for numba, whose loop vectoriser can't keep a matrix product's sums in registers.

A vector holds 32-bit *words*: each a float32 or, where the processor can multiply them, a pair of bfloat16.
"""

from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
# As long as eight vectors can be, and still leave registers free. LLVM splits them to fit the processor.
LANES = 32 if "+avx512f" in _FEATURES else 8
MULTIPLIES_PAIRS = "+avx512bf16" in _FEATURES

_INT32 = ir.IntType(32)
_WORDS = ir.VectorType(ir.FloatType(), LANES)


class _VectorType(types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        super().__init__(manager, vector_type, _WORDS)


class _BFloat16(ir.HalfType):
    def __str__(self) -> str:
        return "bfloat"


_VECTOR = _VectorType(f"float32x{LANES}")


@intrinsic
def load(typing_context: Any, array: Any, start: Any) -> Any:
    """`array[start : start + LANES]`"""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments, _WORDS), align=4)

    return _VECTOR(array, types.intp), emit


@intrinsic
def store(typing_context: Any, array: Any, start: Any, vector: Any) -> Any:
    """`array[start : start + LANES] = vector`"""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments, _WORDS), align=4)

    return types.void(array, types.intp, _VECTOR), emit


@intrinsic
def multiply_add(typing_context: Any, array: Any, index: Any, vector: Any, sums: Any) -> Any:
    """`array[index] * vector + sums`. An array of uint32 holds pairs, whose product is a dot product."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = builder.load(_address(context, builder, signature, arguments, _WORDS.element))
        words = _shuffle(builder, [builder.insert_element(_WORDS(None), word, _INT32(0))] * 2, [0] * LANES)
        if array.dtype == types.uint32:
            return _add_dot_products(builder, arguments[3], words, arguments[2])
        product = builder.fmul(words, arguments[2], flags=["contract"])
        return builder.fadd(product, arguments[3], flags=["contract"])

    return _VECTOR(array, types.intp, _VECTOR, _VECTOR), emit


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Start to fetch memory into the second-level cache. Any address is harmless."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *map(_INT32, (0, 2, 1)))

    return types.void(types.intp), emit


def _add_dot_products(builder: Any, *vectors: Any) -> Any:
    pairs, halves = ir.VectorType(_BFloat16(), 32), []
    for start in (0, 16):
        sums, *factors = (_shuffle(builder, [own, own], list(range(start, start + 16))) for own in vectors)
        factors = [builder.bitcast(factor, pairs) for factor in factors]
        halves.append(_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *factors))
    return _shuffle(builder, halves, list(range(LANES)))


def _address(context: Any, builder: Any, signature: Any, arguments: Any, pointee: Any) -> Any:
    """Of the element that a call's first two arguments, a contiguous array and an index, name."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), pointee.as_pointer())


def _shuffle(builder: Any, vectors: list[Any], lanes: list[int]) -> Any:
    return builder.shuffle_vector(*vectors, ir.VectorType(_INT32, len(lanes))(lanes))


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    prototype = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), arguments)
