"""A NumPy array or SciPy matrix, laid out for the kernels without a copy where possible."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy
from numpy.lib.stride_tricks import as_strided

from gdfast.arrays import Array, first_row
from gdfast.backends.threads import fold
from gdfast.jit.simd import padded
from gdfast.kernels.dense import ColumnMajor, RowMajor
from gdfast.kernels.fused import Matrix, score_pass
from gdfast.kernels.gather import gather_rows
from gdfast.kernels.selection import Consecutive, Quarters, Selection
from gdfast.kernels.sparse import MALFORMED, REPEATED_COLUMN, Csr, inspect_rows

_BLOCK_BYTES = 48 << 10  # Two blocks, one in use and one on its way, fit any L2 cache.
_QUARTERS_BLOCK_BYTES = 5 << 10  # Short blocks keep all four streams moving.
_THREADED_CYCLES = 1.6e6  # Less work than this is done before a second thread has woken.
_LONGEST_PART_CYCLES = 1e8  # Ctrl-C is noticed between parts.


class HostMatrix:
    """A float32 or float64 matrix in this process's memory: a 2-d array, or CSR.

    `columns` are its columns' names, for error messages.
    """

    def __init__(self, X: Any, n_threads: int, columns: list[str] | None = None) -> None:
        self.n_threads, self.columns = n_threads, columns
        self.n_rows, self.n_columns = map(int, X.shape)
        self.is_sparse = not isinstance(X, np.ndarray)
        self.X: Any
        self.layout: Any
        self.X, self.layout = self._sparse_layout(X) if self.is_sparse else _dense_layout(X)
        self.row_entries = self.X.nnz / max(self.n_rows, 1) if self.is_sparse else self.n_columns
        self._last_columns: tuple[Array, Any] | None = None

    def block_length(self, n_outputs: int = 1, in_quarters: bool = False) -> int:
        """How many rows a pass takes at a time."""
        if isinstance(self.layout, ColumnMajor):
            length = 64 if self.n_columns < 20 and self.X.itemsize == 8 else 512
        else:
            short = in_quarters and n_outputs == 1 and not self.is_sparse
            block_bytes = _QUARTERS_BLOCK_BYTES if short else _BLOCK_BYTES
            length = int(block_bytes // max(self.row_entries * self.X.dtype.itemsize, 1))
        return padded(min(max(length, 4), 1024, max(4096 // n_outputs, 16), max(self.n_rows, 1)))

    def runs(self, start: int, stop: int) -> list[tuple[Selection, int, int]]:
        """The fastest way through a run of rows, as selections with their ranges of positions."""
        if not isinstance(self.layout, RowMajor):
            return [(Consecutive(self.n_rows), start, stop)]
        quarter, rest = divmod(stop - start, 4)
        whole: list[tuple[Selection, int, int]] = [(Quarters(start, quarter), 0, 4 * quarter)]
        return [*whole, (Quarters(stop - rest, 1), 0, rest)] if rest else whole

    def row_cycles(self, n_outputs: int = 1) -> float:
        """Roughly what a pass spends on one row."""
        return (4.0 if self.is_sparse else 0.7) * (self.row_entries + 8) * (n_outputs + 1)

    def n_parts(self, cycles: float, cycles_per_part: float = 0.0) -> int:
        """How to split work. It depends on the data alone, never on the threads."""
        if cycles < max(_THREADED_CYCLES, 8 * cycles_per_part):
            return 1
        # More parts suit more cores, but each costs a call from Python and sums of its own.
        count = min(math.sqrt(2 * cycles / _THREADED_CYCLES), cycles / (40 * cycles_per_part + 1))
        return 2 * max(
            int(count / 2), math.ceil(cycles / (2 * _LONGEST_PART_CYCLES + 80 * cycles_per_part))
        )

    def scores(self, theta: Array, dtype: Any = np.float64) -> Array:
        """scores[row, output]. Raises a ValueError if X is not finite."""
        out = np.empty((self.n_rows, len(theta)), dtype)
        theta, length = pad_columns(theta), self.block_length(len(theta), in_quarters=True)

        def task(start: int, stop: int) -> bool:
            scratch = np.zeros(length)
            finite = [
                score_pass(self.layout, *run, theta, scratch, out) for run in self.runs(start, stop)
            ]
            return all(finite)

        n_parts = self.n_parts(self.n_rows * self.row_cycles(len(theta)))
        if not fold(task, self.n_rows, n_parts, self.n_threads, operator.and_):
            self.check_finite()
        return out

    def take_columns(self, columns: Array) -> Any:
        """Some columns, not to be modified. The last copy of CSR is kept: it reads every entry."""
        if len(columns) == self.n_columns:
            return self.X
        if not self.is_sparse:
            return self.X[:, columns]
        if self._last_columns is None or not np.array_equal(columns, self._last_columns[0]):
            self._last_columns = columns.copy(), self.X[:, columns]
        return self._last_columns[1]

    def take(self, rows: Array) -> Any:
        """A copy of some rows, row-major or CSR."""
        if isinstance(self.layout, Csr):
            return self.X[rows]
        out = np.empty((len(rows), self.n_columns), self.X.dtype)

        def task(start: int, stop: int) -> None:
            self.gather(rows[start:stop], out[start:stop])

        fold(task, len(rows), self.n_parts(4.0 * out.size), self.n_threads)
        return out

    def gather(self, rows: Array, out: Array) -> None:
        """Copy some dense rows into `out`, on this thread."""
        values, stride = self.layout.values, self.layout.stride
        strides = (stride, 1) if isinstance(self.layout, RowMajor) else (1, stride)
        gather_rows(values, strides[0], strides[1], rows, out)

    def check_finite(self) -> None:
        if not self.is_sparse:
            check_finite("X", self.X, self.columns)
        elif not (finite := np.isfinite(self.X.data[: self.X.nnz])).all():
            at = int(np.argmin(finite))
            row = np.searchsorted(self.X.indptr, at, side="right") - 1
            raise not_finite("X", self.X.data[at], _place(row, self.X.indices[at], self.columns))

    def _sparse_layout(self, X: Any) -> tuple[Any, Matrix]:
        values, indices, indptr = map(np.ascontiguousarray, (X.data, X.indices, X.indptr))
        layout = Csr(values, indices, indptr, self.n_columns)

        def task(start: int, stop: int) -> int:
            return inspect_rows(layout, start, stop, np.full(self.n_columns, -1, X.indptr.dtype))

        finding = MALFORMED
        if len(X.indptr) == self.n_rows + 1 and len(X.data) == len(X.indices):
            n_parts = self.n_parts(2.0 * len(X.indices), self.n_columns)
            finding = fold(task, self.n_rows, n_parts, self.n_threads, max)
        if finding == MALFORMED:
            raise ValueError(
                "X is a malformed sparse matrix: its indices or indptr are out of range"
            )
        if finding == REPEATED_COLUMN:
            X = X.copy()
            X.sum_duplicates()
            return self._sparse_layout(X)
        return X, layout


def _dense_layout(X: Array) -> tuple[Array, Matrix]:
    """Rows, or else columns, may lie any distance apart as long as each is contiguous.

    X may start at any byte, as arrays that came over a network do: no load assumes alignment.
    """
    n_rows, n_columns = X.shape
    if X.flags.c_contiguous:
        return X, RowMajor(X.ravel(), n_columns, n_columns)
    if X.flags.f_contiguous:
        return X, ColumnMajor(X.T.ravel(), n_rows, n_columns)
    for layout, lines in ((RowMajor, X), (ColumnMajor, X.T)):
        stride, rest = divmod(lines.strides[0], X.itemsize)
        if (lines.strides[1] == X.itemsize or lines.shape[1] == 1) and stride > 0 and not rest:
            span = (len(lines) - 1) * stride + lines.shape[1]
            return X, layout(as_strided(X, (span,), (X.itemsize,)), stride, n_columns)
    return _dense_layout(np.array(X, order="C"))


def stack_rows(matrices: Sequence[Any]) -> Any:
    """One below the other: an array if they all are, and otherwise CSR."""
    if all(isinstance(matrix, np.ndarray) for matrix in matrices):
        return np.concatenate(matrices)
    return scipy.sparse.vstack(list(map(scipy.sparse.csr_array, matrices)), format="csr")


def pad_columns(array: Array, width: int | None = None) -> Array:
    """A copy with zeros after the last axis, up to `width` or else to whole vectors."""
    result = np.zeros((*array.shape[:-1], width or padded(array.shape[-1])))
    result[..., : array.shape[-1]] = array
    return result


def check_finite(name: str, array: Array, columns: list[str] | None = None) -> None:
    """Raise a ValueError that names the first row with NaN or infinity, using little memory."""
    table = array.reshape(len(array), -1) if array.ndim != 2 else array
    step = max((1 << 20) // max(table.shape[1], 1), 1)
    for start in range(0, len(table), step):
        finite = np.isfinite(table[start : start + step])
        if not finite.all():
            row = start + first_row(~finite)
            column = int(np.argmin(finite[row - start]))
            place = _place(row, column, columns) if columns or table.shape[1] > 1 else f"row {row}"
            raise not_finite(name, table[row, column], place)


def _place(row: Any, column: int, columns: list[str] | None) -> str:
    return f"row {row}, column {repr(columns[column]) if columns else column}"


def not_finite(name: str, value: float, place: str) -> ValueError:
    return ValueError(f"{name} contains {'NaN' if np.isnan(value) else 'infinity'} at {place}")
