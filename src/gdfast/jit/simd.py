"""Eight float64 lanes, one cache line, as a Numba type.

LLVM's own vectoriser leaves rows of a few columns to a scalar remainder loop, so the dense
kernels spell their vectors out. Where registers are narrower, LLVM splits each vector over several.
Positions count elements from the start of a C-contiguous array of any shape. float32 widens as it
is loaded. `NUMBA_BOUNDSCHECK=1` checks every access.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from gdfast.arrays import Array

LANES = 8
LINE_BYTES = 64  # Of the cache.
_FEATURES = numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
HAS_WIDE_REGISTERS = "+avx512f" in _FEATURES
#: Running sums that keep the processor busy and still fit its registers. No result depends on it.
TILE_ROWS = 8 if HAS_WIDE_REGISTERS else 4
_INT32 = ir.IntType(32)
_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("float64x8")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _DOUBLES)


_vector = _Vector()


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    @infer_global(function)
    class Typing(ConcreteTemplate):
        cases = (_vector(_vector, _vector),)

    @lower_builtin(function, _Vector, _Vector)
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*args, flags=("contract",))


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def padded(count: int, lanes: int = LANES) -> int:
    """Round `count` up to whole vectors."""
    return -(-count // lanes) * lanes


def aligned_zeros(shape: tuple[int, ...], dtype: Any = np.float64) -> Array:
    """Zeros that start on a cache line. A vector across two lines takes twice as long to move."""
    size = math.prod(shape)
    spare = np.zeros(size + 2 * LANES, dtype)
    start = -spare.ctypes.data % LINE_BYTES // spare.itemsize
    return spare[start : start + size].reshape(shape)


def element_pointer(
    context: Any, builder: Any, array_type: Any, args: Any, count: Any = None
) -> Any:
    """Point at `args[0].flat[args[1]]`, from where `count` elements will be touched."""
    array = context.make_array(array_type)(context, builder, args[0])
    position = args[1]
    if count is not None and numba.config.BOUNDSCHECK:
        count = position.type(count) if isinstance(count, int) else count
        with builder.if_then(builder.icmp_signed(">", count, count.type(0))):
            last = builder.add(position, builder.sub(count, count.type(1)))
            for index in (position, last):
                cgutils.do_boundscheck(context, builder, index, array.nitems)
    return builder.gep(array.data, [position])


def shuffle(builder: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(_INT32, len(lanes))(lanes))


def broadcast(builder: Any, scalar: Any, count: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, count)(None), scalar, _INT32(0))
    return shuffle(builder, first, first, [0] * count)


def _leading_lanes(builder: Any, count: Any) -> Any:
    counts = broadcast(builder, builder.trunc(count, _INT32))
    return builder.icmp_signed("<", counts.type(list(range(LANES))), counts)


def _widen(builder: Any, lanes: Any) -> Any:
    return lanes if lanes.type == _DOUBLES else builder.fpext(lanes, _DOUBLES)


def vector_pointer(
    context: Any, builder: Any, array_type: Any, args: Any, count: Any = LANES
) -> Any:
    lanes = ir.VectorType(context.get_data_type(array_type.dtype), LANES)
    return builder.bitcast(
        element_pointer(context, builder, array_type, args, count), lanes.as_pointer()
    )


def masked_load(context: Any, builder: Any, array_type: Any, args: Any, count: Any) -> Any:
    most = count.type(LANES)
    read = builder.select(builder.icmp_signed("<", count, most), count, most)
    pointer = vector_pointer(context, builder, array_type, args, read)
    zeros = pointer.type.pointee(None)
    operands = [pointer, _INT32(1), _leading_lanes(builder, read), zeros]
    function = cgutils.get_or_insert_function(
        builder.module,
        ir.FunctionType(zeros.type, [operand.type for operand in operands]),
        f"llvm.masked.load.v{LANES}f{array_type.dtype.bitwidth}.p0",
    )
    return builder.call(function, operands)


def hidden(builder: Any, counter: Any) -> Any:
    nothing = ir.FunctionType(counter.type, [counter.type])
    return builder.asm(nothing, "", "=r,0", [counter], side_effect=False)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    pointer = builder.bitcast(pointer, cgutils.voidptr_t)
    function = cgutils.get_or_insert_function(
        builder.module,
        ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32]),
        "llvm.prefetch.p0",
    )
    for_reading, keep_in_all_levels, data_cache = _INT32(0), _INT32(3), _INT32(1)
    builder.call(function, [pointer, for_reading, keep_in_all_levels, data_cache])


@intrinsic
def opaque(typing_context: Any, counter: Any) -> Any:
    """`counter` itself, hidden from LLVM so that it leaves a loop as it is written.

    Unrolled loops take longer to compile, and on short rows to enter, than they save.
    """
    return types.intp(types.intp), lambda context, builder, _, args: hidden(builder, args[0])


@intrinsic
def splat(typing_context: Any, scalar: Any) -> Any:
    """Put `scalar` in every lane."""
    return _vector(types.float64), lambda context, builder, _, args: broadcast(builder, args[0])


@intrinsic
def leading_ones(typing_context: Any, count: Any) -> Any:
    """One in the first `count` lanes, and zero in the rest."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.uitofp(_leading_lanes(builder, args[0]), _DOUBLES)

    return _vector(types.intp), generate


@intrinsic
def get(typing_context: Any, array: Any, position: Any) -> Any:
    """Read one element, without the cost of allowing for negative positions."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(element_pointer(context, builder, array, args, 1), align=1)

    return array.dtype(array, types.intp), generate


@intrinsic
def put(typing_context: Any, array: Any, position: Any, value: Any) -> Any:
    """Write one element, as `get` reads it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], element_pointer(context, builder, array, args, 1))

    return types.void(array, types.intp, array.dtype), generate


@intrinsic
def load(typing_context: Any, array: Any, position: Any) -> Any:
    """Read a vector's worth of elements."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = vector_pointer(context, builder, array, args)
        return _widen(builder, builder.load(pointer, align=1))

    return _vector(array, types.intp), generate


@intrinsic
def load_first(typing_context: Any, array: Any, position: Any, count: Any) -> Any:
    """Read `count` elements, or a vector's worth if fewer, and leave zero in the other lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _widen(builder, masked_load(context, builder, array, args, args[2]))

    return _vector(array, types.intp, types.intp), generate


@intrinsic
def store(typing_context: Any, array: Any, position: Any, vector: Any) -> Any:
    """Write a vector to a float64 array."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], vector_pointer(context, builder, array, args), align=1)

    return types.void(array, types.intp, _vector), generate


@intrinsic
def copy_line(typing_context: Any, source: Any, start: Any, target: Any, position: Any) -> Any:
    """Copy a cache line's worth of elements between two arrays of one type."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        count = 8 * LINE_BYTES // source.dtype.bitwidth
        line = ir.VectorType(context.get_data_type(source.dtype), count).as_pointer()
        read, write = (
            builder.bitcast(element_pointer(context, builder, kind, pair, count), line)
            for kind, pair in ((source, args[:2]), (target, args[2:]))
        )
        builder.store(builder.load(read, align=1), write, align=1)

    return types.void(source, types.intp, target, types.intp), generate


@intrinsic
def weigh(typing_context: Any, values: Any, weights: Any) -> Any:
    """values * weights, but zero wherever the weight is, even if the value has overflowed."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        absent = builder.fcmp_ordered("==", args[1], _DOUBLES(None))
        return builder.select(absent, _DOUBLES(None), builder.fmul(*args))

    return _vector(values, weights), generate


@intrinsic
def choose(typing_context: Any, left: Any, right: Any, greater: Any, otherwise: Any) -> Any:
    """In each lane, `greater` if left > right, and else `otherwise`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args[:2]), *args[2:])

    return _vector(_vector, _vector, _vector, _vector), generate


@intrinsic
def lanes_above(typing_context: Any, left: Any, right: Any) -> Any:
    """A bit for each lane in which left > right."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(">", *args), ir.IntType(LANES))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(_vector, _vector), generate


@intrinsic
def only_lanes(typing_context: Any, vector: Any, bits: Any) -> Any:
    """Zero where a lane's bit is."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flags = ir.VectorType(ir.IntType(1), LANES)
        mask = builder.bitcast(builder.trunc(args[1], ir.IntType(LANES)), flags)
        return builder.select(mask, args[0], _DOUBLES(None))

    return _vector(_vector, types.int64), generate


def _fold(builder: Any, left: Any, right: Any, span: int) -> Any:
    """Halve the lanes of two vectors side by side, by adding those that lie `span` apart."""
    lanes = [lane for lane in range(2 * left.type.count) if not lane & span]
    first, second = (shuffle(builder, left, right, [i + by for i in lanes]) for by in (0, span))
    return builder.fadd(first, second)


def _halves(builder: Any, vector: Any) -> list[Any]:
    half = vector.type.count // 2
    return [shuffle(builder, vector, vector, [*range(at, at + half)]) for at in (0, half)]


@intrinsic
def sum_lanes(typing_context: Any, vector: Any) -> Any:
    """Add up the lanes of one vector."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = args[0]
        while total.type.count > 1:
            total = builder.fadd(*_halves(builder, total))
        return builder.extract_element(total, _INT32(0))

    return types.float64(_vector), generate


@intrinsic
def store_sums(typing_context: Any, array: Any, position: Any, vectors: Any) -> Any:
    """Write the `sum_lanes` of each of four vectors, for far less than four times its cost."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        a, b, c, d = cgutils.unpack_tuple(builder, args[2])
        pairs = _fold(builder, _fold(builder, a, b, 4), _fold(builder, c, d, 4), 2)
        low, high = _halves(builder, pairs)
        sums = _fold(builder, low, high, 1)
        pointer = element_pointer(context, builder, array, args, 4)
        builder.store(sums, builder.bitcast(pointer, sums.type.as_pointer()), align=1)

    return types.void(array, types.intp, types.UniTuple(_vector, 4)), generate


@intrinsic
def zero_tile(typing_context: Any) -> Any:
    """A tuple of `TILE_ROWS` vectors."""
    tile = types.UniTuple(_vector, TILE_ROWS)
    return tile(), lambda context, *_: context.get_constant_null(tile)


@intrinsic
def add_outer(typing_context: Any, tile: Any, array: Any, position: Any, vector: Any) -> Any:
    """The tile with `array[position + k] * vector` added to each row k."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = element_pointer(context, builder, array, args[1:], tile.count)
        rows, fuse = cgutils.unpack_tuple(builder, args[0]), ("contract",)
        for k, row in enumerate(rows):
            factor = broadcast(builder, builder.load(builder.gep(pointer, [_INT32(k)])))
            rows[k] = builder.fadd(row, builder.fmul(factor, args[3], flags=fuse), flags=fuse)
        return context.make_tuple(builder, tile, rows)

    return tile(tile, array, types.intp, _vector), generate


@intrinsic
def prefetch(typing_context: Any, array: Any, position: Any) -> Any:
    """Start moving an element into the cache. A position outside the array is harmless."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, element_pointer(context, builder, array, args))

    return types.void(array, types.intp), generate
