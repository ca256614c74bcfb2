"""Copying chosen rows of a dense matrix side by side."""

from gdfast.arrays import Array
from gdfast.jit.policy import kernel
from gdfast.jit.simd import get, prefetch, put

_AHEAD = 16


@kernel
def gather_rows(
    values: Array, row_stride: int, column_stride: int, rows: Array, out: Array
) -> None:
    """out[i, j] = values[rows[i] * row_stride + j * column_stride]"""
    n_rows, n_columns = out.shape
    if column_stride == 1:
        for i in range(n_rows):
            start = get(rows, i) * row_stride
            upcoming = get(rows, min(i + _AHEAD, n_rows - 1)) * row_stride
            prefetch(values, upcoming)
            prefetch(values, upcoming + n_columns - 1)
            for j in range(n_columns):
                put(out, i * n_columns + j, get(values, start + j))
        return
    # A few columns at a time, so that their pages stay mapped while each line of `out` fills.
    for left in range(0, n_columns, 8):
        right = min(left + 8, n_columns)
        for i in range(n_rows):
            start = get(rows, i) * row_stride
            upcoming = get(rows, min(i + 4, n_rows - 1)) * row_stride
            for j in range(left, right):
                prefetch(values, upcoming + j * column_stride)
                put(out, i * n_columns + j, get(values, start + j * column_stride))
