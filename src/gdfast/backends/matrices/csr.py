"""A SciPy matrix in compressed sparse row format."""

import functools
from typing import Any

import numpy as np

from gdfast.arrays import Array, inner
from gdfast.backends.costs import JOINT_OUTPUTS, SPARSE
from gdfast.backends.matrices.base import ColumnStatistics, Matrix
from gdfast.backends.matrices.products import InterleavedMultiplier, Multiplier
from gdfast.backends.threads import fold
from gdfast.errors import not_finite, place
from gdfast.kernels.curvature import Moments, SparseRow, sparse_curvature_pass
from gdfast.kernels.fused import Evaluation
from gdfast.kernels.sparse import MALFORMED, REPEATED_COLUMN, Csr, inspect_rows

_ENTRIES_PER_COLUMN = 2


class CsrMatrix(Matrix):
    is_sparse, costs = True, SPARSE

    def __init__(self, X: Any, n_threads: int, columns: list[str] | None = None) -> None:
        super().__init__(X, n_threads, columns)
        self.X, self.layout = self._checked(X)
        self.row_entries = self.X.nnz / max(self.n_rows, 1)
        self._stored = slice(self.X.nnz)  # The arrays may be longer.
        self._last_columns: tuple[Array, Any] | None = None

    def multiplier(self, theta: Array, coarse: bool = False) -> Multiplier:
        # Transposing the parameters must not outweigh the products.
        pays = len(theta) >= JOINT_OUTPUTS and self.X.nnz > _ENTRIES_PER_COLUMN * self.n_columns
        return (InterleavedMultiplier if pays else Multiplier)(theta)

    def take(self, rows: Array) -> Any:
        return self.X[rows]

    def take_columns(self, columns: Array) -> Any:
        """The last copy is kept, since making one reads every entry."""
        if self._last_columns is None or not np.array_equal(columns, self._last_columns[0]):
            self._last_columns = columns.copy(), self.X[:, columns]
        return self._last_columns[1]

    def column_bytes(self, columns: Array) -> int:
        return int(self._column_counts[columns].sum()) * (self.X.data.itemsize + 4)

    def column_statistics(self) -> ColumnStatistics:
        values = self.X.data[self._stored].astype(np.float64)
        sums = (self._column_sums(each) / self.n_rows for each in (values, values * values))
        return ColumnStatistics(next(sums), next(sums), self.X[:1].toarray()[0], np.inf)

    def full_columns(self, share: float) -> Array:
        return np.flatnonzero(self._column_counts >= share * self.n_rows)

    def squared_norms(self, center: Array, scale: Array) -> Array:
        X, squares = self.X.astype(np.float64), scale**2
        return X.multiply(X) @ squares - 2 * (X @ (center * squares)) + inner(center**2, squares)

    def add_moments(self, evaluation: Evaluation, start: int, stop: int, moments: Moments) -> None:
        n, centered = self.n_columns, np.flatnonzero(moments.center)
        row = SparseRow(centered, np.full(n, -1), np.empty(n, np.int64), np.empty(n))
        sparse_curvature_pass(evaluation, start, stop, moments, row)

    def check_finite(self) -> None:
        if not (finite := np.isfinite(self.X.data[self._stored])).all():
            at = int(np.argmin(finite))
            row = np.searchsorted(self.X.indptr, at, side="right") - 1
            raise not_finite("X", self.X.data[at], place(row, self.X.indices[at], self.columns))

    @functools.cached_property
    def _column_counts(self) -> Array:
        return self._column_sums()

    def _column_sums(self, values: Array | None = None) -> Array:
        return np.bincount(self.X.indices[self._stored], values, self.n_columns)

    def _checked(self, X: Any) -> tuple[Any, Csr]:
        values, indices, indptr = map(np.ascontiguousarray, (X.data, X.indices, X.indptr))
        layout = Csr(values, indices, indptr, self.n_columns)

        def task(start: int, stop: int) -> int:
            return inspect_rows(layout, start, stop, np.full(self.n_columns, -1, X.indptr.dtype))

        finding = MALFORMED
        if len(X.indptr) == self.n_rows + 1 and len(X.data) == len(X.indices):
            n_parts = self.n_parts(self.costs.entry * len(X.indices), self.n_columns)
            finding = fold(task, self.n_rows, n_parts, self.n_threads, max)
        if finding == MALFORMED:
            raise ValueError(
                "X is a malformed sparse matrix: its indices or indptr are out of range"
            )
        if finding == REPEATED_COLUMN:
            X = X.copy()
            X.sum_duplicates()
            return self._checked(X)
        return X, layout
