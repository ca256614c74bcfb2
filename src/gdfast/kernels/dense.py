"""Dense matrices as kernels see them.

Two loops over four lines of memory at a time serve both orders: what is a dot product for rows
stored side by side is a weighted sum for columns stored side by side, and the reverse.

A pass reads each block of rows twice, the second time from cache. To keep memory busy throughout,
each of the two readings prefetches half of the next block, as two distant streams: streams
within one page of memory get in each other's way.

Parameters, gradients, scores and slopes must all be padded to whole vectors.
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
    opaque,
    prefetch,
    put,
    splat,
    store,
    store_sums,
    sum_lanes,
)
from gdfast.jit.tiles import address_of, pack_square
from gdfast.kernels.selection import Four, Selection, Two

Vector = Any


@inline
def add_to(array: Array, at: int, vector: Vector) -> None:
    store(array, at, load(array, at) + vector)


@inline
def _tail(length: int) -> int:
    """Where a line's last vector starts. It may be partly empty, so its load is masked."""
    return (length - 1) & -LANES


@inline
def _dot_four(x: Array, lines: Four, later: Two, length: int, v: Array, start: Vector) -> Any:
    """Four vectors that add up to `start` plus the dot products of lines of `x` with `v`.

    `v` is padded with finite values.
    """
    a, b, c, d = lines
    j = _tail(length)
    prefetch(x, later[0] + j)
    prefetch(x, later[1] + j)
    factor, rest = load(v, j), length - j
    sum_a = start + load_first(x, a + j, rest) * factor
    sum_b = start + load_first(x, b + j, rest) * factor
    sum_c = start + load_first(x, c + j, rest) * factor
    sum_d = start + load_first(x, d + j, rest) * factor
    j = 0
    while j < _tail(length):
        prefetch(x, later[0] + j)
        prefetch(x, later[1] + j)
        factor = load(v, j)
        sum_a += load(x, a + j) * factor
        sum_b += load(x, b + j) * factor
        sum_c += load(x, c + j) * factor
        sum_d += load(x, d + j) * factor
        j = opaque(j + LANES)
    return sum_a, sum_b, sum_c, sum_d


@inline
def _add_four(x: Array, lines: Four, later: Two, length: int, factors: Any, out: Array) -> Vector:
    """Add four lines of `x`, each times its factor, to `out`, but for the last vector.

    That one is returned, for the caller to sum in a register: through memory, short lines would
    each wait for the one before.
    """
    a, b, c, d = lines
    p, q, r, s = splat(factors[0]), splat(factors[1]), splat(factors[2]), splat(factors[3])
    j = 0
    while j < _tail(length):
        prefetch(x, later[0] + j)
        prefetch(x, later[1] + j)
        total = load(x, a + j) * p + load(x, b + j) * q + load(x, c + j) * r + load(x, d + j) * s
        add_to(out, j, total)
        j = opaque(j + LANES)
    j = _tail(length)
    prefetch(x, later[0] + j)
    prefetch(x, later[1] + j)
    rest = length - j
    total = load_first(x, a + j, rest) * p + load_first(x, b + j, rest) * q
    return total + load_first(x, c + j, rest) * r + load_first(x, d + j, rest) * s


@inline
def _four_values(array: Array, at: int) -> Any:
    return get(array, at), get(array, at + 1), get(array, at + 2), get(array, at + 3)


@inline
def _four_rows(rows: Selection, first: int, last: int) -> Four:
    """Past the end, the last position stands in."""
    a, b = rows.row(min(first, last)), rows.row(min(first + 1, last))
    return a, b, rows.row(min(first + 2, last)), rows.row(min(first + 3, last))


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
        i, start = 0, leading_ones(1) * splat(intercept)
        while i + 4 <= count:
            lines = rows.four_starts(first + i, self.stride)
            later = rows.two_upcoming(first, i >> 2, quarter, 0, self.stride)
            store_sums(scores, i, _dot_four(self.values, lines, later, self.n_columns, w, start))
            i += 4
        while i < count:
            row = rows.row(first + i)
            put(scores, i, self.row_products(row, w, row)[0] + intercept)
            i += 1

    def accumulate(
        self, rows: Selection, first: int, count: int, slopes: Array, gradient: Array
    ) -> None:
        n, quarter = self.n_columns, slopes.size >> 2
        i, last = 0, splat(0.0)
        while i + 4 <= count:
            lines = rows.four_starts(first + i, self.stride)
            later = rows.two_upcoming(first, i >> 2, quarter, 2, self.stride)
            last += _add_four(self.values, lines, later, n, _four_values(slopes, i), gradient)
            i += 4
        add_to(gradient, _tail(n), last)
        while i < count:
            row = rows.row(first + i)
            self.add_row(row, get(slopes, i), gradient, row)
            i += 1

    def prefetch_start(self, row: int) -> None:
        """Finding a row's page takes longest, so this comes well before the rest is fetched."""
        prefetch(self.values, row * self.stride)

    def row_products(self, row: int, w: Array, upcoming: int) -> tuple[float, float]:
        """x·w and x·x. Prefetches the first half of row `upcoming`, as `add_row` does the rest."""
        start, later, tail = row * self.stride, upcoming * self.stride, _tail(self.n_columns)
        dot = square = odd_dot = odd_square = splat(0.0)  # More sums shorten the chain.
        j = 0
        while j + 2 * LANES <= tail:
            prefetch(self.values, later + (j >> 1))
            x, odd = load(self.values, start + j), load(self.values, start + j + LANES)
            dot, odd_dot = dot + x * load(w, j), odd_dot + odd * load(w, j + LANES)
            square, odd_square = square + x * x, odd_square + odd * odd
            j = opaque(j + 2 * LANES)
        prefetch(self.values, later + (j >> 1))
        if j < tail:
            x = load(self.values, start + j)
            dot, square = dot + x * load(w, j), square + x * x
        x = load_first(self.values, start + tail, self.n_columns - tail)
        odd_dot, odd_square = odd_dot + x * load(w, tail), odd_square + x * x
        return sum_lanes(dot + odd_dot), sum_lanes(square + odd_square)

    def add_row(self, row: int, factor: float, w: Array, upcoming: int) -> None:
        start, factors, tail = row * self.stride, splat(factor), _tail(self.n_columns)
        later = upcoming * self.stride + (self.n_columns >> 1)
        j = 0
        while j < tail:
            prefetch(self.values, later + (j >> 1))
            add_to(w, j, load(self.values, start + j) * factors)
            j = opaque(j + LANES)
        prefetch(self.values, upcoming * self.stride + self.n_columns - 1)
        add_to(w, tail, load_first(self.values, start + tail, self.n_columns - tail) * factors)

    def standardize_row(
        self, row: int, center: Array, units: Array, out: Array, upcoming: int
    ) -> None:
        """Write (x - center) * units, and prefetch the row `upcoming`."""
        start, later, tail = row * self.stride, upcoming * self.stride, _tail(self.n_columns)
        j = 0
        while j < tail:
            prefetch(self.values, later + j)
            store(out, j, (load(self.values, start + j) - load(center, j)) * load(units, j))
            j = opaque(j + LANES)
        prefetch(self.values, later + self.n_columns - 1)
        x = load_first(self.values, start + tail, self.n_columns - tail)
        store(out, tail, (x - load(center, tail)) * load(units, tail))

    def entries(self, row: int) -> Two:
        """Where a row's entries start in `values`, and how many there are."""
        return row * self.stride, self.n_columns

    def column(self, start: int, entry: int) -> int:
        return entry

    def square(self, rows: Selection, first: int, count: int, j: int) -> Any:
        """For `pack_square`: the starts and the shape of up to 8 rows, from column `j` on."""
        a, b, c, d = _four_rows(rows, first, first + count - 1)
        e, f, g, h = _four_rows(rows, first + 4, first + count - 1)
        s = self.stride
        starts = (
            a * s + j,
            b * s + j,
            c * s + j,
            d * s + j,
            e * s + j,
            f * s + j,
            g * s + j,
            h * s + j,
        )
        return starts, (count, self.n_columns - j)

    def pack_rows(
        self, rows: Selection, first: int, count: int, j: int, panels: Array, at: int
    ) -> None:
        """Copy a `square` to panels whose lines run along the rows."""
        starts, shape = self.square(rows, first, count, j)
        pack_square(self.values, starts, shape, panels, at, True)

    def pack_columns(
        self, rows: Selection, first: int, count: int, j: int, panels: Array, at: int
    ) -> None:
        starts, shape = self.square(rows, first, count, j)
        pack_square(self.values, starts, shape, panels, at, False)

    def upcoming(self, rows: Any, first: int, count: int, start: int, length: int) -> Two:
        """An address and a count of bytes: a part of the next block, out of twice `n_columns`."""
        size = rows.adjacent(count) * self.stride * self.values.itemsize
        address = address_of(self.values, (rows.row(first) + count) * self.stride)
        return address + size * start // (2 * self.n_columns), size * length // (2 * self.n_columns)

    def pack(self, first: int, count: int, center: Array, panels: Array) -> None:
        """Copy consecutive rows, less `center`, into panels[column // 8, row, column % 8]."""
        panel_size = panels.shape[1] * LANES
        for i in range(count):
            start, at = (first + i) * self.stride, i * LANES
            j = 0
            while j + LANES <= self.n_columns:
                store(panels, at, load(self.values, start + j) - load(center, j))
                j = opaque(j + LANES)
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
        j, last = 0, splat(0.0)
        while j < self.n_columns:
            lines, left = self.four_columns(j, first), self.n_columns - j
            a, b, c, d = _four_values(w, j)
            factors = (a, b if left > 1 else 0.0, c if left > 2 else 0.0, d if left > 3 else 0.0)
            later = (lines[0] + count, lines[1] + count)
            last += _add_four(self.values, lines, later, count, factors, scores)
            j += 4
        add_to(scores, _tail(count), last)

    def accumulate(
        self, rows: Selection, first: int, count: int, slopes: Array, gradient: Array
    ) -> None:
        j = 0
        while j < self.n_columns:
            lines = self.four_columns(j, first)
            later = (lines[2] + count, lines[3] + count)
            dots = _dot_four(self.values, lines, later, count, slopes, splat(0.0))
            for k in range(min(4, self.n_columns - j)):
                put(gradient, j + k, get(gradient, j + k) + sum_lanes(dots[k]))
            j += 4

    def square(self, first: int, count: int, j: int) -> Any:
        starts = self.four_columns(j, first) + self.four_columns(j + 4, first)
        return starts, (self.n_columns - j, count)

    def pack_rows(
        self, rows: Selection, first: int, count: int, j: int, panels: Array, at: int
    ) -> None:
        starts, shape = self.square(first, count, j)
        pack_square(self.values, starts, shape, panels, at, False)

    def pack_columns(
        self, rows: Selection, first: int, count: int, j: int, panels: Array, at: int
    ) -> None:
        starts, shape = self.square(first, count, j)
        pack_square(self.values, starts, shape, panels, at, True)

    def upcoming(self, rows: Any, first: int, count: int, start: int, length: int) -> Two:
        return address_of(self.values, 0), 0

    def pack(self, first: int, count: int, center: Array, panels: Array) -> None:
        for j in range(self.n_columns):
            start, offset = j * self.stride + first, get(center, j)
            at = (j // LANES) * panels.shape[1] * LANES + j % LANES
            for i in range(count):
                put(panels, at + i * LANES, get(self.values, start + i) - offset)
