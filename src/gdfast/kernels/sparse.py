"""CSR matrices as kernels see them."""

from typing import NamedTuple

from gdfast.arrays import Array
from gdfast.jit.policy import inline_methods, kernel
from gdfast.jit.simd import get, prefetch, put
from gdfast.kernels.selection import Selection


@inline_methods
class Csr(NamedTuple):
    """No row names a column twice. The methods are those of `dense.RowMajor`."""

    values: Array
    indices: Array
    indptr: Array
    n_columns: int

    def entries(self, row: int) -> tuple[int, int]:
        start = get(self.indptr, row) + 0
        return start, get(self.indptr, row + 1) - start

    def column(self, start: int, entry: int) -> int:
        return get(self.indices, start + entry)

    def term(self, at: int, w: Array) -> float:
        return get(self.values, at) * get(w, get(self.indices, at))

    def score(self, rows: Selection, first: int, count: int, w: Array, scores: Array) -> None:
        for i in range(count):
            at, length = self.entries(rows.row(first + i))
            stop = at + length
            even, odd = get(w, self.n_columns), 0.0  # Two sums halve the chain of additions.
            while at + 1 < stop:
                even += self.term(at, w)
                odd += self.term(at + 1, w)
                at += 2
            put(scores, i, even + odd + (self.term(at, w) if at < stop else 0.0))

    def accumulate(
        self, rows: Selection, first: int, count: int, slopes: Array, gradient: Array
    ) -> None:
        for i in range(count):
            row = rows.row(first + i)
            self.add_row(row, get(slopes, i), gradient, row)

    def prefetch_start(self, row: int) -> None:
        prefetch(self.indptr, row)

    def row_products(self, row: int, w: Array, upcoming: int) -> tuple[float, float]:
        start, length = self.entries(upcoming)
        for at in range(start, start + min(length, 128) + 8, 8):
            prefetch(self.values, at)
            prefetch(self.indices, at)
        start, length = self.entries(row)
        dot = square = 0.0
        for at in range(start, start + length):
            x = get(self.values, at) * 1.0
            dot += self.term(at, w)
            square += x * x
        return dot, square

    def add_row(self, row: int, factor: float, w: Array, upcoming: int) -> None:
        start, length = self.entries(row)
        for at in range(start, start + length):
            j = get(self.indices, at)
            put(w, j, get(w, j) + factor * get(self.values, at))


#: What `inspect_rows` finds, from best to worst.
SOUND, REPEATED_COLUMN, MALFORMED = range(3)


@kernel
def inspect_rows(X: Csr, start: int, stop: int, last_row_of_column: Array) -> int:
    """Check rows of a matrix that nothing has vouched for. The scratch array starts at -1."""
    finding = SOUND
    for row in range(start, stop):
        first, end = get(X.indptr, row), get(X.indptr, row + 1)
        if first < 0 or end < first or end > X.indices.size:
            return MALFORMED
        # Nearly all rows are sorted, and this test of them vectorises.
        rising = (
            end > first and get(X.indices, first) >= 0 and get(X.indices, end - 1) < X.n_columns
        )
        for at in range(first + 1, end):
            rising &= get(X.indices, at - 1) < get(X.indices, at)
        if rising:
            continue
        for at in range(first, end):
            j = get(X.indices, at)
            if j < 0 or j >= X.n_columns:
                return MALFORMED
            if get(last_row_of_column, j) == row:
                finding = REPEATED_COLUMN
            put(last_row_of_column, j, row)
    return finding
