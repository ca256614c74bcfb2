"""A NumPy array, stored by rows or by columns."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gdfast.arrays import Array
from gdfast.backends.costs import DENSE, JOINT_OUTPUTS
from gdfast.backends.matrices.base import ColumnStatistics, Matrix
from gdfast.backends.matrices.products import Multiplier, TiledMultiplier, pad_columns
from gdfast.backends.threads import fold
from gdfast.errors import check_finite
from gdfast.kernels.curvature import Moments, dense_curvature_pass, new_panels
from gdfast.kernels.dense import ColumnMajor, RowMajor
from gdfast.kernels.dual_rows import DenseRows, measure_rows
from gdfast.kernels.fused import Evaluation
from gdfast.kernels.gather import gather_rows
from gdfast.kernels.selection import Quarters, Selection

_QUARTERS_BLOCK_BYTES = 5 << 10  # Short blocks keep all four streams moving.
_FEW_ROWS, _COPIED_BYTES = 16, 8 << 20
#: A block for few outputs must stay in the cache. One for many must repay reading the parameters.
_TILED_BLOCK_BYTES = 16 << 10
_FEW_OUTPUTS, _TILED_ROWS = 32, (48, 112)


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
        norms, standard = np.zeros(self.n_rows), (pad_columns(center), pad_columns(scale))

        def task(start: int, stop: int) -> None:
            layout = _layout(np.ascontiguousarray(self.X[start:stop]))[1]
            measure_rows(DenseRows.of(layout, *standard), norms[start:stop])

        n_parts = self.n_parts(self.n_rows * self.row_cycles())
        fold(task, self.n_rows, max(n_parts, self.X.nbytes // _COPIED_BYTES), self.n_threads)
        return norms

    def add_moments(self, evaluation: Evaluation, start: int, stop: int, moments: Moments) -> None:
        panels = new_panels(self.n_columns, len(moments.row_weights))
        dense_curvature_pass(evaluation, start, stop, moments, panels)

    def check_finite(self) -> None:
        check_finite("X", self.X, self.columns)

    def multiplier(self, theta: Array, coarse: bool = False) -> Multiplier:
        if len(theta) < JOINT_OUTPUTS:
            return Multiplier(theta)
        return TiledMultiplier(theta, self.dtype if coarse else np.dtype(np.float64))

    def runs(
        self, multiplier: Multiplier, start: int, stop: int
    ) -> list[tuple[Selection, int, int]]:
        if isinstance(self.layout, ColumnMajor) or isinstance(multiplier, TiledMultiplier):
            return super().runs(multiplier, start, stop)
        quarter, rest = divmod(stop - start, 4)
        whole: list[tuple[Selection, int, int]] = [(Quarters(start, quarter), 0, 4 * quarter)]
        return [*whole, (Quarters(stop - rest, 1), 0, rest)] if rest else whole

    def _rows_per_block(self, multiplier: Multiplier, in_quarters: bool) -> int:
        if isinstance(multiplier, TiledMultiplier):
            many = multiplier.n_outputs > _FEW_OUTPUTS or isinstance(self.layout, ColumnMajor)
            return max(_TILED_ROWS[many], self._rows_in(_TILED_BLOCK_BYTES, multiplier))
        if isinstance(self.layout, ColumnMajor):
            return 64 if self.n_columns < 20 and self.X.itemsize == 8 else 512
        if in_quarters and multiplier.n_outputs == 1:
            return self._rows_in(_QUARTERS_BLOCK_BYTES, multiplier)
        return super()._rows_per_block(multiplier, in_quarters)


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
