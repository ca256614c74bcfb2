"""Dense matrices as kernels see them.

Two loops over four lines of memory at a time serve both orders: what is a dot product for rows
stored side by side is a weighted sum for columns stored side by side, and the reverse.

A pass reads each block of rows twice, the second time from cache. To keep memory busy throughout,
each of the two readings prefetches half of the next block, as two distant streams: streams
within one page of memory get in each other's way.
"""

from typing import Any, NamedTuple

from gdfast.arrays import Array
from gdfast.jit.policy import inline, inline_methods
from gdfast.jit.simd import (
    LANES,
    get,
    leading_ones,
    load,
    load_first,
    prefetch,
    put,
    splat,
    store,
    sum_lanes,
    sum_lanes_of_each,
)
from gdfast.kernels.selection import Four, Selection, Two

Vector = Any


@inline
def _dot_four(x: Array, lines: Four, later: Two, length: int, v: Array) -> Vector:
    """The dot products of four lines of `x` with `v`, which is padded with finite values."""
    a, b, c, d = lines
    sum_a = sum_b = sum_c = sum_d = splat(0.0)
    j = 0
    while j + LANES <= length:
        prefetch(x, later[0] + j)
        prefetch(x, later[1] + j)
        factor = load(v, j)
        sum_a += load(x, a + j) * factor
        sum_b += load(x, b + j) * factor
        sum_c += load(x, c + j) * factor
        sum_d += load(x, d + j) * factor
        j += LANES
    if j < length:
        factor, rest = load(v, j), length - j
        sum_a += load_first(x, a + j, rest) * factor
        sum_b += load_first(x, b + j, rest) * factor
        sum_c += load_first(x, c + j, rest) * factor
        sum_d += load_first(x, d + j, rest) * factor
    return sum_lanes_of_each(sum_a, sum_b, sum_c, sum_d)


@inline
def _add_four(x: Array, lines: Four, later: Two, length: int, factors: Any, out: Array) -> None:
    """Add four lines of `x`, each times its factor, to the padded `out`."""
    a, b, c, d = lines
    p, q, r, s = splat(factors[0]), splat(factors[1]), splat(factors[2]), splat(factors[3])
    j = 0
    while j + LANES <= length:
        prefetch(x, later[0] + j)
        prefetch(x, later[1] + j)
        total = load(x, a + j) * p + load(x, b + j) * q + load(x, c + j) * r + load(x, d + j) * s
        store(out, j, load(out, j) + total)
        j += LANES
    if j < length:
        rest = length - j
        total = load_first(x, a + j, rest) * p + load_first(x, b + j, rest) * q
        total = total + load_first(x, c + j, rest) * r + load_first(x, d + j, rest) * s
        store(out, j, load(out, j) + total)


@inline
def _four_values(array: Array, at: int) -> Any:
    return get(array, at), get(array, at + 1), get(array, at + 2), get(array, at + 3)


@inline_methods
class RowMajor(NamedTuple):
    """Row i is `values[i * stride:][:n_columns]`.

    The methods take `count` rows of a selection from position `first`. `w` and `gradient` hold one
    output's parameters, padded; `scores` and `slopes` hold one number a row, padded with zeros.
    """

    values: Array
    stride: int
    n_columns: int

    def score(self, rows: Selection, first: int, count: int, w: Array, scores: Array) -> None:
        intercept, quarter = get(w, self.n_columns), scores.size >> 2
        i = 0
        while i + 4 <= count:
            lines = rows.four_starts(first + i, self.stride)
            later = rows.two_upcoming(first, i >> 2, quarter, 0, self.stride)
            dots = _dot_four(self.values, lines, later, self.n_columns, w)
            store(scores, i, dots + splat(intercept))
            i += 4
        while i < count:
            row = rows.row(first + i)
            put(scores, i, self.row_products(row, w, row)[0] + intercept)
            i += 1

    def accumulate(
        self, rows: Selection, first: int, count: int, slopes: Array, gradient: Array
    ) -> None:
        quarter = slopes.size >> 2
        i = 0
        while i + 4 <= count:
            lines = rows.four_starts(first + i, self.stride)
            later = rows.two_upcoming(first, i >> 2, quarter, 2, self.stride)
            _add_four(self.values, lines, later, self.n_columns, _four_values(slopes, i), gradient)
            i += 4
        while i < count:
            row = rows.row(first + i)
            self.add_row(row, get(slopes, i), gradient, row)
            i += 1

    def prefetch_start(self, row: int) -> None:
        """Finding a row's page takes longest, so this comes well before the rest is fetched."""
        prefetch(self.values, row * self.stride)

    def row_products(self, row: int, w: Array, upcoming: int) -> tuple[float, float]:
        """x·w and x·x. Prefetches the first half of row `upcoming`, as `add_row` does the rest."""
        start, later = row * self.stride, upcoming * self.stride
        dot = square = splat(0.0)
        j = 0
        if self.n_columns >= 4 * LANES:  # More sums shorten the chain of additions.
            odd_dot = odd_square = splat(0.0)
            while j + 2 * LANES <= self.n_columns:
                prefetch(self.values, later + (j >> 1))
                x, odd = load(self.values, start + j), load(self.values, start + j + LANES)
                dot, odd_dot = dot + x * load(w, j), odd_dot + odd * load(w, j + LANES)
                square, odd_square = square + x * x, odd_square + odd * odd
                j += 2 * LANES
            dot, square = dot + odd_dot, square + odd_square
        prefetch(self.values, later + (j >> 1))
        while j + LANES <= self.n_columns:
            x = load(self.values, start + j)
            dot += x * load(w, j)
            square += x * x
            j += LANES
        if j < self.n_columns:
            x = load_first(self.values, start + j, self.n_columns - j)
            dot += x * load(w, j)
            square += x * x
        return sum_lanes(dot), sum_lanes(square)

    def add_row(self, row: int, factor: float, w: Array, upcoming: int) -> None:
        start, factors = row * self.stride, splat(factor)
        later = upcoming * self.stride + (self.n_columns >> 1)
        j = 0
        while j + 2 * LANES <= self.n_columns:
            prefetch(self.values, later + (j >> 1))
            store(w, j, load(w, j) + load(self.values, start + j) * factors)
            j += LANES
            store(w, j, load(w, j) + load(self.values, start + j) * factors)
            j += LANES
        prefetch(self.values, upcoming * self.stride + self.n_columns - 1)
        while j < self.n_columns:
            x = load_first(self.values, start + j, self.n_columns - j)
            store(w, j, load(w, j) + x * factors)
            j += LANES

    def entries(self, row: int) -> Two:
        """Where a row's entries start in `values`, and how many there are."""
        return row * self.stride, self.n_columns

    def column(self, start: int, entry: int) -> int:
        return entry

    def pack(self, first: int, count: int, center: Array, panels: Array) -> None:
        """Copy consecutive rows, less `center`, into panels[column // 4, row, column % 4]."""
        panel_size = panels.shape[1] * LANES
        for i in range(count):
            start, at = (first + i) * self.stride, i * LANES
            j = 0
            while j + LANES <= self.n_columns:
                store(panels, at, load(self.values, start + j) - load(center, j))
                j += LANES
                at += panel_size
            if j < self.n_columns:
                x = load_first(self.values, start + j, self.n_columns - j)
                store(panels, at, x - load(center, j))


@inline_methods
class ColumnMajor(NamedTuple):
    """Column j is `values[j * stride:]`. The methods are `RowMajor`'s, for consecutive rows."""

    values: Array
    stride: int
    n_columns: int

    def four_columns(self, j: int, first: int) -> Four:
        """Past the end, the last column stands in."""
        last = self.n_columns - 1
        return (
            j * self.stride + first,
            min(j + 1, last) * self.stride + first,
            min(j + 2, last) * self.stride + first,
            min(j + 3, last) * self.stride + first,
        )

    def score(self, rows: Selection, first: int, count: int, w: Array, scores: Array) -> None:
        for i in range(scores.size):
            put(scores, i, get(w, self.n_columns))
        j = 0
        while j < self.n_columns:
            lines, left = self.four_columns(j, first), self.n_columns - j
            a, b, c, d = _four_values(w, j)
            factors = (a, b if left > 1 else 0.0, c if left > 2 else 0.0, d if left > 3 else 0.0)
            later = (lines[0] + count, lines[1] + count)
            _add_four(self.values, lines, later, count, factors, scores)
            j += 4

    def accumulate(
        self, rows: Selection, first: int, count: int, slopes: Array, gradient: Array
    ) -> None:
        j = 0
        while j < self.n_columns:
            lines = self.four_columns(j, first)
            later = (lines[2] + count, lines[3] + count)
            dots = _dot_four(self.values, lines, later, count, slopes)
            store(gradient, j, load(gradient, j) + dots * leading_ones(self.n_columns - j))
            j += 4

    def pack(self, first: int, count: int, center: Array, panels: Array) -> None:
        for j in range(self.n_columns):
            start, offset = j * self.stride + first, get(center, j)
            at = (j // LANES) * panels.shape[1] * LANES + j % LANES
            for i in range(count):
                put(panels, at + i * LANES, get(self.values, start + i) - offset)
