"""A NumPy array, stored by rows or by columns."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gdfast.arrays import Array
from gdfast.backends.costs import DENSE
from gdfast.backends.matrices.base import ColumnStatistics, Matrix
from gdfast.backends.threads import fold
from gdfast.errors import check_finite
from gdfast.kernels.curvature import Moments, dense_curvature_pass, new_panels
from gdfast.kernels.dense import ColumnMajor, RowMajor
from gdfast.kernels.fused import Evaluation
from gdfast.kernels.gather import gather_rows
from gdfast.kernels.selection import Quarters, Selection

_QUARTERS_BLOCK_BYTES = 5 << 10  # Short blocks keep all four streams moving.
_FEW_ROWS = 16


class DenseMatrix(Matrix):
    is_sparse, costs = False, DENSE

    def __init__(self, X: Array, n_threads: int, columns: list[str] | None = None) -> None:
        super().__init__(X, n_threads, columns)
        (self.X, self.layout), self.row_entries = _layout(X), self.n_columns

    def take(self, rows: Array) -> Array:
        out = np.empty((len(rows), self.n_columns), self.X.dtype)

        def task(start: int, stop: int) -> None:
            self.gather(rows[start:stop], out[start:stop])

        fold(task, len(rows), self.n_parts(self.costs.copy_entry * out.size), self.n_threads)
        return out

    def gather(self, rows: Array, out: Array) -> None:
        """Copy some rows into `out`, on this thread."""
        values, stride = self.layout.values, self.layout.stride
        strides = (stride, 1) if isinstance(self.layout, RowMajor) else (1, stride)
        gather_rows(values, strides[0], strides[1], rows, out)

    def take_columns(self, columns: Array) -> Array:
        # `take` is the faster, but would first copy all of X into C order.
        return self.X.take(columns, 1) if self.X.flags.c_contiguous else self.X[:, columns]

    def column_bytes(self, columns: Array) -> int:
        return self.n_rows * len(columns) * self.X.itemsize

    def column_statistics(self) -> ColumnStatistics:
        X, few = self.X, np.abs(self.X[:: -(-self.n_rows // _FEW_ROWS)])
        return ColumnStatistics(
            np.einsum("ij->j", X, dtype=np.float64) / len(X),
            np.einsum("ij,ij->j", X, X, dtype=np.float64) / len(X),
            X[0],
            few.min(axis=0, where=few > 0, initial=np.inf),
        )

    def squared_norms(self, center: Array, scale: Array) -> Array:
        return (self.X - center) ** 2 @ scale**2

    def add_moments(self, evaluation: Evaluation, start: int, stop: int, moments: Moments) -> None:
        panels = new_panels(self.n_columns, len(moments.row_weights))
        dense_curvature_pass(evaluation, start, stop, moments, panels)

    def check_finite(self) -> None:
        check_finite("X", self.X, self.columns)

    def runs(self, start: int, stop: int) -> list[tuple[Selection, int, int]]:
        if isinstance(self.layout, ColumnMajor):
            return super().runs(start, stop)
        quarter, rest = divmod(stop - start, 4)
        whole: list[tuple[Selection, int, int]] = [(Quarters(start, quarter), 0, 4 * quarter)]
        return [*whole, (Quarters(stop - rest, 1), 0, rest)] if rest else whole

    def _rows_per_block(self, block_bytes: int, in_quarters: bool) -> int:
        if isinstance(self.layout, ColumnMajor):
            return 64 if self.n_columns < 20 and self.X.itemsize == 8 else 512
        return super()._rows_per_block(_QUARTERS_BLOCK_BYTES if in_quarters else block_bytes, False)


def _layout(X: Array) -> tuple[Array, RowMajor | ColumnMajor]:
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
    return _layout(np.array(X, order="C"))
