"""CSR matrices as kernels see them."""

from typing import NamedTuple

from gdfast.arrays import Array
from gdfast.jit.policy import inline, inline_methods, kernel
from gdfast.jit.simd import LANES, get, load, opaque, prefetch, put, splat, store
from gdfast.kernels.dense import add_to
from gdfast.kernels.selection import Selection

_ENTRIES_AHEAD = 16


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
            put(scores, i, self.dot(rows.row(first + i), w, get(w, self.n_columns)))

    def accumulate(
        self, rows: Selection, first: int, count: int, slopes: Array, gradient: Array
    ) -> None:
        for i in range(count):
            row = rows.row(first + i)
            self.add_row(row, get(slopes, i), gradient, row)

    def prefetch_start(self, row: int) -> None:
        prefetch(self.indptr, row)

    def prefetch_row(self, row: int) -> None:
        at, length = self.entries(row)
        stop = at + min(max(length, 2 * LANES), 128) + LANES  # Short rows share one count of turns.
        while at < stop:
            prefetch(self.values, at)
            prefetch(self.indices, at)
            at = opaque(at + LANES)

    def row_products(self, row: int, w: Array, upcoming: int) -> tuple[float, float]:
        self.prefetch_row(upcoming)
        start, length = self.entries(row)
        dot = square = 0.0
        for at in range(start, start + length):
            x = get(self.values, at) * 1.0
            dot += self.term(at, w)
            square += x * x
        return dot, square

    def dot(self, row: int, w: Array, initial: float) -> float:
        at, length = self.entries(row)
        stop = at + length
        even, odd = initial, 0.0  # Two sums halve the chain of additions.
        while at + 1 < stop:
            even += self.term(at, w)
            odd += self.term(at + 1, w)
            at += 2
        return even + odd + (self.term(at, w) if at < stop else 0.0)

    def squared_length(self, row: int) -> float:
        start, length = self.entries(row)
        square = 0.0
        for at in range(start, start + length):
            square += (get(self.values, at) * 1.0) ** 2
        return square

    def add_row(self, row: int, factor: float, w: Array, upcoming: int) -> None:
        start, length = self.entries(row)
        for at in range(start, start + length):
            j = get(self.indices, at)
            put(w, j, get(w, j) + factor * get(self.values, at))

    def prefetch_columns(self, row: int, w: Array) -> None:
        """Of w[column, output], for a row's first entries. Its later ones prefetch each other's."""
        start, length = self.entries(row)
        for at in range(start, start + min(length, _ENTRIES_AHEAD)):
            self.prefetch_column(opaque(at), w)

    def prefetch_column(self, at: int, w: Array) -> None:
        place, c = get(self.indices, at) * w.shape[1], 0
        while c < w.shape[1]:
            prefetch(w, place + c)
            c = opaque(c + LANES)

    def scores(self, row: int, w: Array, line: Array) -> None:
        """Write the row times w[column, output] to a `line` of whole vectors."""
        start, length = self.entries(row)
        width, first, stop = w.shape[1], splat(0.0), start + length
        for c in range(LANES, width, LANES):
            store(line, c, first)
        for at in range(start, stop):
            if at + _ENTRIES_AHEAD < stop:
                self.prefetch_column(at + _ENTRIES_AHEAD, w)
            x, place = splat(get(self.values, at) * 1.0), get(self.indices, at) * width
            first += x * load(w, place)  # In a register, where one sum need not wait for the last.
            c = LANES
            while c < width:
                add_to(line, c, x * load(w, place + c))
                c = opaque(c + LANES)
        store(line, 0, first)

    def add_multiples(self, row: int, line: Array, w: Array) -> None:
        """Add the row times each of a `line` of factors to w[column, output]."""
        start, length = self.entries(row)
        width, first = w.shape[1], load(line, 0)
        for at in range(start, start + length):
            x, place = splat(get(self.values, at) * 1.0), get(self.indices, at) * width
            add_to(w, place, x * first)
            c = LANES
            while c < width:
                add_to(w, place + c, x * load(line, c))
                c = opaque(c + LANES)


@kernel
def add_products(X: Csr, h: Array, places: Array, sums: Array) -> None:
    """Add h times the product of each two entries of a row to sums[one column, places[other]].

    One of the two may have no place, which is -1. Squares go to sums[column, -1].
    """
    width = sums.shape[1]
    for row in range(h.size):
        start, length = X.entries(row)
        for p in range(start, start + length):
            j, weighted = get(X.indices, p), get(h, row) * get(X.values, p)
            place, at = get(places, j), (j + 1) * width - 1
            put(sums, at, get(sums, at) + weighted * get(X.values, p))
            for q in range(start, p):
                other = get(X.indices, q)
                at = other * width + place if place >= 0 else j * width + get(places, other)
                put(sums, at, get(sums, at) + weighted * get(X.values, q))


#: What `inspect_rows` finds, from best to worst.
SOUND, REPEATED_COLUMN, MALFORMED = range(3)
_INSPECTED_ROWS = 256  # Few enough to stay in the cache for a second look.


@inline
def _all_sorted(X: Csr, start: int, stop: int) -> bool:
    """Whether every row's columns rise, within bounds. One loop over all rows vectorises."""
    first, end = get(X.indptr, start), get(X.indptr, stop)
    if first == end:
        return True
    least = most = get(X.indices, first)
    falls = 0
    for at in range(first + 1, end):
        j = get(X.indices, at)
        least, most = min(least, j), max(most, j)
        falls += get(X.indices, at - 1) >= j
    for row in range(start, stop):  # Columns may fall where a new row begins.
        at = get(X.indptr, row)
        if first < at < get(X.indptr, row + 1):
            falls -= get(X.indices, at - 1) >= get(X.indices, at)
    return falls == 0 and least >= 0 and most < X.n_columns


@kernel
def inspect_rows(X: Csr, start: int, stop: int, last_row_of_column: Array) -> int:
    """Check rows of a matrix that nothing has vouched for. The scratch array starts at -1."""
    for row in range(start, stop):
        if not 0 <= get(X.indptr, row) <= get(X.indptr, row + 1) <= X.indices.size:
            return MALFORMED
    finding = SOUND
    for first in range(start, stop, _INSPECTED_ROWS):
        end = min(first + _INSPECTED_ROWS, stop)
        if _all_sorted(X, first, end):
            continue
        for row in range(first, end):
            for at in range(get(X.indptr, row), get(X.indptr, row + 1)):
                j = get(X.indices, at)
                if j < 0 or j >= X.n_columns:
                    return MALFORMED
                if get(last_row_of_column, j) == row:
                    finding = REPEATED_COLUMN
                put(last_row_of_column, j, row)
    return finding
