"""How dual ascent scores one row and adds it to the coefficients, for each layout of those."""

from typing import Any, NamedTuple

from gdfast.arrays import Array
from gdfast.jit.policy import inline_methods, kernel
from gdfast.jit.simd import aligned_zeros, get, put, splat, store
from gdfast.kernels.dense import RowMajor
from gdfast.kernels.sparse import Csr


@inline_methods
class DenseRows(NamedTuple):
    """For coefficients[output, column]. The row at hand is held as (x - center) * units."""

    X: RowMajor
    center: Array
    units: Array
    held: RowMajor

    @classmethod
    def of(cls, X: Any, center: Array, units: Array) -> "DenseRows":
        """For one thread. The vectors are padded."""
        return cls(
            X, center, units, RowMajor(aligned_zeros(center.shape), X.n_columns, X.n_columns)
        )

    def interleaves(self) -> bool:
        return False

    def position(self, w: Array, output: int, column: int) -> int:
        return output * w.shape[1] + column

    def fetch(self, row: int, following: int, upcoming: int, w: Array) -> None:
        self.X.standardize_row(row, self.center, self.units, self.held.values, following)

    def squared_length(self, row: int) -> float:
        return self.held.row_products(0, self.held.values, 0)[0]

    def score(self, row: int, w: Array, active: int, scores: Array) -> int:
        """Of at least the outputs whose bit is `active`. Returns their bits."""
        for c in range(len(w)):
            put(scores, c, self.held.row_products(0, w[c], 0)[0] if active >> c & 1 else 0.0)
        return active

    def add(self, row: int, factors: Array, w: Array) -> None:
        for c in range(len(w)):
            if get(factors, c) != 0.0:
                self.held.add_row(0, get(factors, c), w[c], 0)


@inline_methods
class SparseRows(NamedTuple):
    """For one output."""

    X: Csr

    def interleaves(self) -> bool:
        return False

    def position(self, w: Array, output: int, column: int) -> int:
        return column

    def fetch(self, row: int, following: int, upcoming: int, w: Array) -> None:
        self.X.prefetch_row(upcoming)

    def squared_length(self, row: int) -> float:
        return self.X.squared_length(row)

    def score(self, row: int, w: Array, active: int, scores: Array) -> int:
        store(scores, 0, splat(self.X.dot(row, w, 0.0)))
        return active

    def add(self, row: int, factors: Array, w: Array) -> None:
        self.X.add_row(row, get(factors, 0), w, row)


@inline_methods
class InterleavedRows(NamedTuple):
    """For sparse rows and coefficients[column, output]."""

    X: Csr

    def interleaves(self) -> bool:
        return True

    def position(self, w: Array, output: int, column: int) -> int:
        return column * w.shape[1] + output

    def fetch(self, row: int, following: int, upcoming: int, w: Array) -> None:
        self.X.prefetch_row(upcoming)
        self.X.prefetch_columns(following, w)

    def score(self, row: int, w: Array, active: int, scores: Array) -> int:
        self.X.scores(row, w, scores)
        return -1

    def add(self, row: int, factors: Array, w: Array) -> None:
        self.X.add_multiples(row, factors, w)


DualRows = DenseRows | SparseRows | InterleavedRows


@kernel
def measure_rows(rows: DenseRows | SparseRows, lengths: Array) -> None:
    """Write each row's squared length."""
    for row in range(len(lengths)):
        following = min(row + 1, len(lengths) - 1)
        rows.fetch(row, following, following, lengths)
        lengths[row] = rows.squared_length(row)


@kernel
def add_rows(rows: DualRows, listed: Array, factors: Array, sums: Array) -> None:
    """Add each listed row times its line of `factors`, in whole vectors, to the `sums`."""
    for i in range(len(listed)):
        following = get(listed, min(i + 1, len(listed) - 1))
        rows.fetch(get(listed, i), following, following, sums)
        rows.add(get(listed, i), factors[i], sums)
