"""The two inner steps of a matrix product, in float32 or float64 (Goto and van de Geijn, 2008).

One factor is copied into panels[panel, depth, width], whose lines each fill a line of the cache. A
tile of the product, a few rows by that width, is then summed in registers.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gdfast.jit import simd
from gdfast.jit.simd import LANES, LINE_BYTES, element_pointer

#: Twelve registers of running sums. No result depends on it.
TILE_HEIGHT = 12 if simd.HAS_WIDE_REGISTERS else 6


def _converted(builder: Any, lanes: Any, element: Any) -> Any:
    if lanes.type.element == element:
        return lanes
    convert = builder.fpext if element == ir.DoubleType() else builder.fptrunc
    return convert(lanes, ir.VectorType(element, lanes.type.count))


def _transposed(builder: Any, lines: list[Any]) -> list[Any]:
    """Each round swaps the off-diagonal blocks of one size."""
    for size in (4, 2, 1):
        low = [i + LANES - size if i & size else i for i in range(LANES)]
        high = [i + LANES if i & size else i + size for i in range(LANES)]
        lines = [
            simd.shuffle(builder, lines[i & ~size], lines[i | size], high if i & size else low)
            for i in range(LANES)
        ]
    return lines


@intrinsic(prefer_literal=True)
def pack_square(
    typing_context: Any, source: Any, starts: Any, shape: Any, panels: Any, at: Any, transpose: Any
) -> Any:
    """Copy eight entries from each of eight `starts` into as many lines of `panels`.

    Outside `shape`, which counts starts and entries, nothing is read and zeros are written.
    """
    if not isinstance(transpose, types.BooleanLiteral):
        return None
    width = 8 * LINE_BYTES // panels.dtype.bitwidth

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        n_lines, length = cgutils.unpack_tuple(builder, args[2])
        integer, element = length.type, context.get_data_type(panels.dtype)

        def copy(read: Any) -> None:
            lines = [read(i, at) for i, at in enumerate(cgutils.unpack_tuple(builder, args[1]))]
            lines = _transposed(builder, lines) if transpose.literal_value else lines
            for i, line in enumerate(_converted(builder, line, element) for line in lines):
                place = args[3], builder.add(args[4], integer(i * width))
                builder.store(line, simd.vector_pointer(context, builder, panels, place), align=1)

        def whole(_: int, at: Any) -> Any:
            return builder.load(
                simd.vector_pointer(context, builder, source, (args[0], at)), align=1
            )

        def part(i: int, at: Any) -> Any:
            count = builder.select(
                builder.icmp_signed(">", n_lines, integer(i)), length, integer(0)
            )
            return simd.masked_load(context, builder, source, (args[0], at), count)

        full = [builder.icmp_signed(">=", size, integer(LANES)) for size in (n_lines, length)]
        with builder.if_else(builder.and_(*full), likely=True) as branches:
            for branch, read in zip(branches, (whole, part), strict=True):
                with branch:
                    copy(read)

    eight, two = (types.UniTuple(types.intp, count) for count in (LANES, 2))
    return types.void(source, eight, two, panels, types.intp, transpose), generate


@intrinsic
def add_tile(
    typing_context: Any, out: Any, left: Any, panels: Any, starts: Any, shape: Any, ahead: Any
) -> Any:
    """Add a few rows of `left` times one panel to the float64 `out`.

    `starts` are positions in the three arrays, and `shape` is the height and the depth. Each step
    of the depth prefetches from `ahead`, which is an address and the bytes between two steps.
    """
    width, fuse = 8 * LINE_BYTES // panels.dtype.bitwidth, ("contract",)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out_at, left_at, panel_at = cgutils.unpack_tuple(builder, args[3])
        height, depth = cgutils.unpack_tuple(builder, args[4])
        address, pace = cgutils.unpack_tuple(builder, args[5])
        line, integer = ir.VectorType(context.get_data_type(panels.dtype), width), depth.type

        def row_of(index: int, first: Any, row: int, count: Any) -> Any:
            kind, array = signature.args[index], args[index]
            stride = builder.extract_value(
                context.make_array(kind)(context, builder, array).shape, 1
            )
            position = builder.add(first, builder.mul(stride, integer(row)))
            return element_pointer(context, builder, kind, (array, position), count)

        def tile(n_rows: int) -> None:
            size = builder.mul(depth, integer(width))
            panel = element_pointer(context, builder, panels, (args[2], panel_at), size)
            panel = builder.bitcast(panel, line.as_pointer())
            factors = [row_of(1, left_at, row, depth) for row in range(n_rows)]
            wide = ir.VectorType(ir.DoubleType(), width).as_pointer()
            ends = [builder.bitcast(row_of(0, out_at, row, width), wide) for row in range(n_rows)]
            sums = [cgutils.alloca_once_value(builder, line(None)) for _ in range(n_rows)]
            for end in ends:
                simd.emit_prefetch(builder, end)
            with cgutils.for_range(builder, depth) as loop:
                step = simd.hidden(builder, loop.index)
                later = builder.add(address, builder.mul(step, pace))
                simd.emit_prefetch(builder, builder.inttoptr(later, cgutils.voidptr_t))
                entries = builder.load(builder.gep(panel, [step]), align=1)
                for factor, total in zip(factors, sums, strict=True):
                    lanes = simd.broadcast(
                        builder, builder.load(builder.gep(factor, [step])), width
                    )
                    product = builder.fmul(lanes, entries, flags=fuse)
                    builder.store(builder.fadd(builder.load(total), product, flags=fuse), total)
            for end, total in zip(ends, sums, strict=True):
                more = _converted(builder, builder.load(total), ir.DoubleType())
                builder.store(builder.fadd(builder.load(end, align=1), more), end, align=1)

        done = builder.append_basic_block()
        switch = builder.switch(height, done)
        for n_rows in range(1, TILE_HEIGHT + 1):
            switch.add_case(integer(n_rows), case := builder.append_basic_block())
            builder.position_at_end(case)
            tile(n_rows)
            builder.branch(done)
        builder.position_at_end(done)

    three, two = (types.UniTuple(types.intp, count) for count in (3, 2))
    return types.void(out, left, panels, three, two, two), generate


@intrinsic
def address_of(typing_context: Any, array: Any, position: Any) -> Any:
    """Where an element lies, or would if the array were longer."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(element_pointer(context, builder, array, args), args[1].type)

    return types.intp(array, types.intp), generate
