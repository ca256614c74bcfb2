"""Adding a piece to the running moments."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.online.moments import ColumnMoments, mirrored
from gdfast.backends.online.pieces import Piece
from gdfast.backends.online.state import Stream
from gdfast.backends.rows import HostRows
from gdfast.backends.sums import MomentsRequest, Sums
from gdfast.kernels import online as kernels
from gdfast.kernels.dense import RowMajor
from gdfast.kernels.fused import Data
from gdfast.kernels.sparse import Csr
from gdfast.losses import SquaredError

_FUSED_PRODUCTS = 1 << 18  # Fewer are added up before the fused pass could be set up.
#: A sample stands in for a piece once the stream has this many rows for each column.
_ROWS_PER_COLUMN, _SMALLEST_SAMPLE = 4, 1024
_SAMPLE_ERROR = 0.5


def centered_copy(piece: Piece, center: Array) -> tuple[RowMajor | Csr, ColumnMoments, Any]:
    """A copy less the center, its moments without products, and how many rows store each column."""
    X, n, count, weight = piece.X, len(center), len(piece.y), float(piece.weights.sum())
    if not isinstance(X, Csr):
        X, first, second = np.array(X, np.float64, order="C"), np.zeros(n), np.zeros(n)
        kernels.center_dense_rows(X, center, piece.weights, first, second)
        return RowMajor(X.ravel(), n, n), ColumnMoments(count, weight, center, first, second), count
    filled, sums = np.flatnonzero(center != 0), np.zeros((n, 4))
    size = int(X.indptr[-1] - X.indptr[0]) + len(filled) * count
    out = Csr(np.empty(size), np.empty(size, np.int32), np.zeros(count + 1, np.int64), n)
    kernels.center_sparse_rows(Data(X, piece.y, piece.weights), center, filled, out, sums)
    return out, ColumnMoments(count, weight, center, sums[:, 1], sums[:, 2]), sums[:, 0]


def with_products(moments: ColumnMoments, piece: Piece) -> ColumnMoments:
    """Add dense rows to moments that only shape the steps, and so need not be exact."""
    if _is_small(piece, moments):
        return _with_few(moments, piece, np.subtract(piece.X, moments.center, order="C"))
    rows, center = piece.as_rows(1), moments.center
    stride = min(
        moments.n_rows // (_ROWS_PER_COLUMN * len(center)), len(rows.y) // _SMALLEST_SAMPLE
    )
    if stride > 1:
        sample = rows.with_array(piece.X[::stride], rows.responses.take(slice(0, None, stride)))
        means = sample.column_moments(center, full=True)
        # A rare value, a far-out row or a NaN shows in its column's squares.
        guess, squares = means.second.diagonal(), rows.column_moments(center).second
        if (np.abs(squares - guess) <= _SAMPLE_ERROR * guess).all() and np.isfinite(guess).all():
            return _with_means(moments, rows, means)
    return _with_means(moments, rows, rows.column_moments(center, full=True))


def with_errors(stream: Stream, piece: Piece) -> tuple[ColumnMoments, Sums]:
    """The moments with these dense rows, and least squares' sums for the centred columns."""
    moments = stream.moments
    if _is_small(piece, moments):
        centered = np.subtract(piece.X, moments.center, order="C")
        return _with_few(moments, piece, centered), centered_errors(stream, piece, centered)
    # The squared error's curvature leaves the rows' own weights in the moments.
    rows, request = piece.as_rows(len(stream.theta)), MomentsRequest(moments.center, full=True)
    sums = rows.sums(SquaredError(), stream.unscaled(stream.theta), request)
    first, second = (part[0] / rows.weights.total for part in sums.moments or ())
    slopes = sums.gradient[:, :-1]
    slopes -= sums.gradient[:, -1:] * moments.center
    slopes *= second.diagonal() > 0  # Rounding must not move a constant column.
    return _with_means(moments, rows, (first[:-1], second)), sums


def centered_errors(stream: Stream, piece: Piece, centered: Array) -> Sums:
    """Least squares' sums for a C-contiguous copy of the rows less the center."""
    gradient = np.zeros(stream.theta.shape)
    loss = kernels.add_errors(
        centered, piece.y, piece.weights, stream.theta, stream.scale, gradient
    )
    return Sums(loss, 2.0 * loss, gradient)


def _is_small(piece: Piece, moments: ColumnMoments) -> bool:
    return len(piece.y) * moments.second.size < _FUSED_PRODUCTS or len(piece.y) < 4


def _with_few(moments: ColumnMoments, piece: Piece, centered: Array) -> ColumnMoments:
    first, second = moments.first.copy(), moments.second.copy()
    kernels.add_products(centered, piece.weights, first, second)
    n_rows, weight = moments.n_rows + len(centered), moments.weight + float(piece.weights.sum())
    return ColumnMoments(n_rows, weight, moments.center, first, second)


def _with_means(moments: ColumnMoments, rows: HostRows, means: Sequence[Array]) -> ColumnMoments:
    """Add rows with these means of x - center and, in a lower triangle, of its products."""
    (n_rows, total, _), (first, lower) = rows.weights, means
    sums = total * first, total * mirrored(lower)
    return moments.plus(ColumnMoments(n_rows, total, moments.center, *sums))
