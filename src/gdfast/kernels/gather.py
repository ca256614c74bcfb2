"""Copying chosen rows of a dense matrix side by side."""

from gdfast.arrays import Array
from gdfast.jit.policy import kernel
from gdfast.jit.simd import LINE_BYTES, copy_line, get, prefetch, put

_LINES_AHEAD = 32


@kernel
def gather_rows(
    values: Array, row_stride: int, column_stride: int, rows: Array, out: Array
) -> None:
    """out[i, j] = values[rows[i] * row_stride + j * column_stride]"""
    n_rows, n_columns = out.shape
    line = LINE_BYTES // values.itemsize
    if n_columns == 1:
        for i in range(n_rows):
            prefetch(values, get(rows, min(i + _LINES_AHEAD, n_rows - 1)) * row_stride)
            put(out, i, get(values, get(rows, i) * row_stride))
    elif column_stride == 1:
        ahead = 2 + _LINES_AHEAD * line // (n_columns + line)
        for i in range(n_rows):
            start = get(rows, i) * row_stride
            upcoming = get(rows, min(i + ahead, n_rows - 1)) * row_stride
            prefetch(values, upcoming + n_columns - 1)
            j = 0
            while j + line <= n_columns:
                prefetch(values, upcoming + j)
                copy_line(values, start + j, out, i * n_columns + j)
                j += line
            prefetch(values, upcoming + min(j, n_columns - 1))
            if j > 0:  # The last line overlaps the one before.
                j = n_columns - line
                copy_line(values, start + j, out, i * n_columns + j)
            else:
                for j in range(n_columns):
                    put(out, i * n_columns + j, get(values, start + j))
    else:
        # A few columns at a time, so that their pages stay mapped while each line of `out` fills.
        for left in range(0, n_columns, 8):
            right = min(left + 8, n_columns)
            for i in range(n_rows):
                start = get(rows, i) * row_stride
                upcoming = get(rows, min(i + 4, n_rows - 1)) * row_stride
                for j in range(left, right):
                    prefetch(values, upcoming + j * column_stride)
                    put(out, i * n_columns + j, get(values, start + j * column_stride))
