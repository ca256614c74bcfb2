"""The rows as kernels see them."""

from collections.abc import Callable
from typing import NamedTuple

from numba.cuda import uint64

from gdfast.backends.cuda.blocks import DeviceArray, device_function


class Data(NamedTuple):
    X: DeviceArray  # [row, column], with any strides.
    y: DeviceArray  # [row, target]
    weights: DeviceArray  # One for each row, or one for all.
    offset: DeviceArray = 0.0  # [row, output], one column for all outputs, or zero.


class Span(NamedTuple):
    """`length` positions from `start`. Position i is row `rows[i]` if `listed`, and else row i."""

    rows: DeviceArray
    listed: bool
    start: int
    length: int


@device_function
def row_at(span: Span, i: int) -> int:
    """Past the span's end this is its last row, so that loads need no branch.

    It is unsigned, which spares every load the test for a negative index.
    """
    position = span.start + min(i, span.length - 1)
    return uint64(span.rows[position] if span.listed else position)


@device_function
def weight_of(data: Data, row: int) -> float:
    return data.weights[min(row, uint64(data.weights.size - 1))]


@device_function
def _stored_offset(data: Data, row: int, output: int) -> float:
    return data.offset[row, uint64(min(output, data.offset.shape[1] - 1))]


@device_function
def _no_offset(data: Data, row: int, output: int) -> float:
    return 0.0


def offset_reader(has_offset: bool) -> Callable[[Data, int, int], float]:
    """Kernels are built with or without the load, so that data without offsets pays nothing."""
    return _stored_offset if has_offset else _no_offset


@device_function
def weigh(value: float, weight: float) -> float:
    """Zero if the weight is, even where the value has overflowed."""
    return value * weight if weight != 0.0 else 0.0


def lies_by_row(X: DeviceArray) -> bool:
    """Whether a row's entries are closer together in memory than a column's."""
    return bool(X.shape[1] > 1 and abs(X.strides[1]) <= abs(X.strides[0]))
