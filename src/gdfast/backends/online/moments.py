"""Adding a piece to the stream's running moments."""

from typing import Any

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.matrices import host_matrix
from gdfast.backends.online.matrices import mirrored
from gdfast.backends.online.pieces import Piece
from gdfast.backends.online.state import Stream
from gdfast.backends.responses import Responses
from gdfast.backends.rows import HostRows
from gdfast.backends.sums import Moments, MomentsRequest, Sums
from gdfast.kernels import online as kernels
from gdfast.kernels.dense import RowMajor
from gdfast.kernels.fused import Data
from gdfast.kernels.sparse import Csr
from gdfast.losses import SquaredError

_FUSED_PRODUCTS = 1 << 18  # Fewer are added up before the fused pass could be set up.
#: A sample stands in for a piece once the stream has this many rows for each column.
_ROWS_PER_COLUMN, _SMALLEST_SAMPLE = 4, 1024
_SAMPLE_ERROR = 0.5


def tally_squares(stream: Stream, piece: Piece) -> RowMajor | Csr:
    """Add rows to moments without a covariance, and return them centred."""
    centered, sums = centered_copy(piece, stream.center)
    stream.visits, stream.first, stream.second = map(
        np.add, (stream.visits, stream.first, stream.second), sums
    )
    return centered


def centered_copy(piece: Piece, center: Array) -> tuple[RowMajor | Csr, tuple[Any, Array, Array]]:
    """A copy less the center, and its columns' visits, sums and sums of squares."""
    X, n, count = piece.X, len(center), len(piece.y)
    if not isinstance(X, Csr):
        X, first, second = np.array(X, np.float64, order="C"), np.zeros(n), np.zeros(n)
        kernels.center_dense_rows(X, center, piece.weights, first, second)
        return RowMajor(X.ravel(), n, n), (count, first, second)
    filled, sums = np.flatnonzero(center != 0), np.zeros((n, 4))
    size = int(X.indptr[-1] - X.indptr[0]) + len(filled) * count
    out = Csr(np.empty(size), np.empty(size, np.int32), np.zeros(count + 1, np.int64), n)
    kernels.center_sparse_rows(Data(X, piece.y, piece.weights), center, filled, out, sums)
    return out, (sums[:, 0], sums[:, 1], sums[:, 2])


def tally_products(stream: Stream, piece: Piece) -> None:
    """Add dense rows to the moments, which only shape the steps and so need not be exact."""
    if _is_small(piece, stream):
        _tally_small(stream, piece)
        return
    n = len(stream.center)
    zeros = np.zeros((1, n + 1))
    stride = min(stream.n_rows // (_ROWS_PER_COLUMN * n), len(piece.y) // _SMALLEST_SAMPLE)
    if stride > 1:
        weights = piece.weights[::stride]
        weights = weights * (piece.weights.sum() / weights.sum())
        sample = piece._replace(X=piece.X[::stride], y=piece.y[::stride], weights=weights)
        estimate = _fused_sums(sample, stream.center, zeros)[1]
        squares = _fused_sums(piece, stream.center, zeros, full=False)[1].second[0]
        # A rare value, a far-out row or a NaN shows in its column's squares.
        guess = estimate.second[0].diagonal()
        if (np.abs(squares - guess) <= _SAMPLE_ERROR * guess).all() and np.isfinite(guess).all():
            _add_moments(stream, estimate)
            return
    _add_moments(stream, _fused_sums(piece, stream.center, zeros)[1])


def tally_errors(stream: Stream, piece: Piece) -> Sums:
    """Add dense rows to the moments, and return least squares' sums for the centred columns."""
    if _is_small(piece, stream):
        return centered_errors(stream, piece, _tally_small(stream, piece))
    theta = stream.theta.copy()
    theta[:, :-1] *= stream.scale
    theta[:, -1] -= theta[:, :-1] @ stream.center
    sums, moments = _fused_sums(piece, stream.center, theta)
    _add_moments(stream, moments)
    slopes = sums.gradient[:, :-1]
    slopes -= sums.gradient[:, -1:] * stream.center
    slopes *= moments.second[0].diagonal() > 0  # Rounding must not move a constant column.
    return sums


def centered_errors(stream: Stream, piece: Piece, centered: Array) -> Sums:
    """Least squares' sums for a C-contiguous copy of the rows less the center."""
    gradient = np.zeros(stream.theta.shape)
    loss = kernels.add_errors(
        centered, piece.y, piece.weights, stream.theta, stream.scale, gradient
    )
    return Sums(loss, 2.0 * loss, gradient)


def about(center: Array, rows: HostRows, full: bool) -> tuple[Array, Array]:
    """Weighted sums of x - center, and of its products (a lower triangle) or only its squares."""
    n = len(center)
    if full and not rows.matrix.is_sparse and len(rows.y) * n * n < _FUSED_PRODUCTS:
        centered, weights = rows.matrix.X - center, rows.responses.weights
        weighted = centered if weights is None else centered * weights[:, None]
        return rows.row_weights @ centered, weighted.T @ centered
    first, second = rows.column_moments(center, full)
    return first * rows.weights.total, second * rows.weights.total


def _is_small(piece: Piece, stream: Stream) -> bool:
    return len(piece.y) * stream.second.size < _FUSED_PRODUCTS or len(piece.y) < 4


def _tally_small(stream: Stream, piece: Piece) -> Array:
    """Add a few dense rows to the moments, and return them centred."""
    centered = np.subtract(piece.X, stream.center, order="C")
    stream.first, stream.second = stream.first.copy(), stream.second.copy()
    kernels.add_products(centered, piece.weights, stream.first, stream.second)
    return centered


def _fused_sums(
    piece: Piece, center: Array, theta: Array, full: bool = True
) -> tuple[Sums, Moments]:
    """Under the squared error, whose curvature leaves the rows' own weights in the moments."""
    y = np.ascontiguousarray(piece.y[:, : len(theta)])
    rows = HostRows(host_matrix(piece.X, piece.n_threads), Responses(y, piece.weights))
    sums = rows.sums(SquaredError(), theta, MomentsRequest(center, full))
    assert sums.moments is not None
    return sums, sums.moments


def _add_moments(stream: Stream, moments: Moments) -> None:
    stream.first = stream.first + moments.first[0, :-1]
    stream.second = stream.second + mirrored(moments.second[0])
