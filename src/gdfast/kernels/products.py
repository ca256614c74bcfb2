"""The two products of a pass, for a block of rows and all outputs: scores, and X^T slopes.

Each class has the same methods, and its own layout of the parameters and their gradient. The
intercept is the column after X's last. `scores` and `slopes` are [output, row of the block].
"""

from typing import Any, NamedTuple

from gdfast.arrays import Array
from gdfast.jit.policy import inline, inline_methods, shared
from gdfast.jit.simd import LANES, get, put, splat, store
from gdfast.jit.tiles import TILE_HEIGHT, add_tile
from gdfast.kernels.dense import ColumnMajor, RowMajor
from gdfast.kernels.selection import Selection
from gdfast.kernels.sparse import Csr

#: The columns that are packed at a time. Their panels stay in the second level of the cache.
PACKED_COLUMNS = 256


@inline_methods
class ByOutput(NamedTuple):
    """A matrix-vector product for each output, with parameters[output, column]."""

    unused: int = 0  # Compiled code can't take an empty tuple.

    def position(self, parameters: Array, output: int, column: int) -> int:
        return output * parameters.shape[1] + column

    def score(
        self, X: Any, rows: Selection, first: int, count: int, theta: Array, scores: Array
    ) -> None:
        for c in range(len(scores)):
            X.score(rows, first, count, theta[c], scores[c])

    def accumulate(
        self, X: Any, rows: Selection, first: int, count: int, slopes: Array, gradient: Array
    ) -> None:
        for c in range(len(slopes)):
            X.accumulate(rows, first, count, slopes[c], gradient[c])


@shared
def _multiply(
    out: Array, left: Array, panels: Array, starts: Any, sizes: tuple[int, int], upcoming: Any
) -> None:
    """Add left[:, starts[1]:][:, :depth] times the panels to out[:, starts[0]:].

    `sizes` is the depth, and the columns of `out`. Meanwhile the `upcoming` bytes are prefetched.
    """
    (depth, n_columns), (address, n_bytes), width = sizes, upcoming, panels.shape[2]
    n_groups, n_panels = -(-len(out) // TILE_HEIGHT), -(-n_columns // width)
    pace = -(-n_bytes // (n_groups * n_panels * depth))
    for group in range(n_groups):
        top = group * len(out) // n_groups
        height = (group + 1) * len(out) // n_groups - top
        for panel in range(n_panels):
            at = (
                top * out.shape[1] + starts[0] + panel * width,
                top * left.shape[1] + starts[1],
                panel * panels.shape[1] * width,
            )
            add_tile(out, left, panels, at, (height, depth), (address, pace))
            address += pace * depth


@inline
def _place(panels: Array, across: int, down: int) -> int:
    width = panels.shape[2]
    return ((across // width) * panels.shape[1] + down) * width + across % width


@inline_methods
class Tiled(NamedTuple):
    """Matrix products for dense rows, with parameters[output, column].

    The arithmetic is in the type of the scratch arrays, which theta must have too. The sums of
    each few hundred terms are added up in float64.
    """

    by_row: Array  # [panel, column, row]
    by_column: Array  # [panel, row, column]
    slopes: Array

    def position(self, parameters: Array, output: int, column: int) -> int:
        return output * parameters.shape[1] + column

    def score(
        self,
        X: RowMajor | ColumnMajor,
        rows: Selection,
        first: int,
        count: int,
        theta: Array,
        scores: Array,
    ) -> None:
        for c in range(len(scores)):
            for i in range(0, scores.shape[1], LANES):
                store(scores[c], i, splat(theta[c, X.n_columns] * 1.0))
        panels = self.by_row
        for start in range(0, X.n_columns, PACKED_COLUMNS):
            length = min(PACKED_COLUMNS, X.n_columns - start)
            for i in range(0, count, LANES):
                at = _place(panels, i, 0)
                for j in range(start, start + length, LANES):
                    X.pack_rows(rows, first + i, count - i, j, panels, at)
                    at += LANES * panels.shape[2]
            upcoming = X.upcoming(rows, first, count, start, length)
            _multiply(scores, theta, panels, (0, start), (length, count), upcoming)

    def accumulate(
        self,
        X: RowMajor | ColumnMajor,
        rows: Selection,
        first: int,
        count: int,
        slopes: Array,
        gradient: Array,
    ) -> None:
        for at in range(slopes.size):
            put(self.slopes, at, get(slopes, at))
        panels, n = self.by_column, X.n_columns
        for start in range(0, n, PACKED_COLUMNS):
            length = min(PACKED_COLUMNS, n - start)
            for j in range(0, length + -length % panels.shape[2], LANES):
                at = _place(panels, j, 0)
                for i in range(0, count, LANES):
                    X.pack_columns(rows, first + i, count - i, start + j, panels, at)
                    at += LANES * panels.shape[2]
            upcoming = X.upcoming(rows, first, count, n + start, length)
            _multiply(gradient, self.slopes, panels, (start, 0), (count, length), upcoming)


@inline_methods
class Interleaved(NamedTuple):
    """For sparse rows, with parameters[column, output]: an entry serves eight outputs at once."""

    line: Array  # Scratch: one row's scores or slopes.

    def position(self, parameters: Array, output: int, column: int) -> int:
        return column * parameters.shape[1] + output

    def score(
        self, X: Csr, rows: Selection, first: int, count: int, theta: Array, scores: Array
    ) -> None:
        for i in range(count):
            X.prefetch_columns(rows.row(first + min(i + 1, count - 1)), theta)
            X.scores(rows.row(first + i), theta, self.line)
            for c in range(len(scores)):
                put(scores, c * scores.shape[1] + i, get(self.line, c) + get(theta[X.n_columns], c))

    def accumulate(
        self, X: Csr, rows: Selection, first: int, count: int, slopes: Array, gradient: Array
    ) -> None:
        for i in range(count):
            for c in range(len(slopes)):
                put(self.line, c, get(slopes, c * slopes.shape[1] + i))
            X.prefetch_columns(rows.row(first + min(i + 1, count - 1)), gradient)
            X.add_multiples(rows.row(first + i), self.line, gradient)


Products = ByOutput | Tiled | Interleaved
