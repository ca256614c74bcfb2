"""Learning from a stream of raw rows, without a step to choose or a scaler to fit.

This is averaged SGD in coordinates where the columns are centred, of unit variance and, if they
are few, uncorrelated. The coordinates follow the stream's running moments, and are renewed each
time it has grown by half. For least squares those moments are the curvature itself, so there a
Newton step keeps the model at the optimum of all the rows so far.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from gdfast.arrays import Array
from gdfast.backends.base import MomentsRequest, Rows
from gdfast.backends.host import HostRows
from gdfast.backends.matrix import HostMatrix
from gdfast.jit.simd import padded
from gdfast.kernels import online as kernels
from gdfast.kernels.block import compile_slopes, new_block
from gdfast.kernels.dense import RowMajor
from gdfast.kernels.fused import Data
from gdfast.kernels.sparse import Csr
from gdfast.losses import BaseLoss, Hinge, Multinomial, Perceptron, SquaredError
from gdfast.penalty import Penalty

#: With more columns than this they are only rescaled, which keeps the state linear in them.
_MOST_DENSE_COLUMNS, _MOST_SPARSE_COLUMNS = 1024, 512
_GROWTH = 1.5
_JITTER = 1e-10  # Keeps collinear columns from making a matrix singular.
_FIRST_PIECE = 32
_COPIED_ENTRIES, _UNCOPIED_ENTRIES = 1 << 17, 1 << 20  # In a piece.
_FUSED_ENTRIES = 1 << 13  # With fewer, NumPy is done before the fused pass is set up.


@dataclass
class Stream:
    """All that is remembered. Its arrays are replaced, never edited, so a copy can be shallow."""

    #: Parameters for the rows (x - center) * scale.
    theta: Array
    lag: Array
    center: Array
    scale: Array
    #: See `Pace` and `Batch` in `kernels.online`. Only batches have a precision.
    steps_done: int
    dimension: float
    decay: Array
    recent: Array
    precision: Array
    stiffness: float
    #: Weighted sums of x - center and of its products, or of its squares only.
    first: Array
    second: Array
    #: The rows in which each column was stored, if there is no covariance.
    visits: Array
    #: Under L1, a coefficient below this counts as zero.
    negligible: Array
    n_rows: int = 0
    weight: float = 0.0
    renewal_due: float = 0.0

    @classmethod
    def starting_at(cls, theta: Array, steps_done: int, rows: Rows, loss: BaseLoss) -> "Stream":
        """`steps_done` says how many rows' worth of evidence `theta` stands for."""
        n = rows.n_columns
        few = n <= (_MOST_DENSE_COLUMNS if rows.sparse_entries is None else _MOST_SPARSE_COLUMNS)
        return cls(
            theta=theta,
            lag=np.zeros_like(theta),
            center=np.zeros(n),
            scale=np.ones(n),
            steps_done=steps_done,
            dimension=1.0,
            decay=np.zeros(n),
            recent=np.zeros((1 if isinstance(loss, Multinomial) else len(theta), 2)),
            precision=np.empty((0, 0)),
            stiffness=0.0,
            first=np.zeros(n),
            second=np.zeros((n, n) if few else n),
            visits=np.zeros(n),
            negligible=np.empty(0),
        )

    @property
    def knows_covariance(self) -> bool:
        return self.second.ndim == 2

    def model(self) -> Array:
        """The average of the iterates, as theta[output, column + 1] in the user's units."""
        theta = self.theta - self.lag / float(max(self.steps_done, 1)) ** kernels.AVERAGING_POWER
        w = theta[:, :-1] * self.scale
        if self.negligible.size:
            w[np.abs(w) < self.negligible] = 0.0
        theta[:, :-1] = w
        theta[:, -1] -= w @ self.center
        return theta

    def mean_loss(self) -> float:
        """Over recent rows, each as it was met."""
        return float(self.recent[:, 0].sum())


class _Piece(NamedTuple):
    X: Array | Csr
    y: Array
    weights: Array
    n_threads: int


def learn(
    before: Stream, rows: Rows, loss: BaseLoss, penalty: Penalty, fit_intercept: bool
) -> Stream:
    """The stream after these rows, in order. `before` stays as it is."""
    rows.check_small_batches()
    stream = Stream(**vars(before))
    stream.theta, stream.lag, stream.recent = map(
        np.array, (before.theta, before.lag, before.recent)
    )
    # From zero, where the perceptron's loss is least, nothing would set the size of a step.
    loss = Hinge() if isinstance(loss, Perceptron) else loss
    exact = loss.quadratic and stream.knows_covariance and not penalty.l1
    decorrelate = stream.knows_covariance and not exact
    pieces = (piece for chunk in rows.in_order() for piece in _pieces(chunk, stream))
    for piece in pieces:
        if stream.n_rows == 0 and fit_intercept:
            _anchor(stream, piece, loss)
        center = stream.center
        if stream.knows_covariance:
            gradient = _tally_products(stream, piece, exact)
        else:
            centered = _centered(piece.X, center)
            _tally_columns(stream, centered, piece.weights)
        total = float(piece.weights.sum())
        stream.n_rows, stream.weight = stream.n_rows + len(piece.y), stream.weight + total
        if not math.isfinite(stream.second.sum() + piece.y.sum()):
            rows.check_finite()
            raise ValueError("X or y has values too large to square in float64; rescale them")

        if stream.n_rows >= stream.renewal_due or decorrelate != bool(stream.precision.size):
            if fit_intercept:
                _recenter(stream, sparse=isinstance(piece.X, Csr))
            _rescale(stream, penalty, decorrelate)
        if exact:
            if stream.center is not center:
                gradient[:, :-1] -= gradient[:, -1:] * (stream.center - center)
            _newton_step(stream, gradient, len(piece.y), total, penalty.l2, fit_intercept)
        elif decorrelate:
            _batch_steps(stream, piece, loss, fit_intercept)
        else:
            if stream.center is not center:
                centered = _centered(piece.X, stream.center)
            _row_steps(stream, centered, piece, loss, fit_intercept)
        stream.steps_done += len(piece.y)
    return stream


def _pieces(chunk: HostRows, stream: Stream) -> Iterator[_Piece]:
    """Pieces are short at first, while the coordinates change fast."""
    n, matrix, start = chunk.n_columns, chunk.matrix, 0
    # Each must outweigh the work on the state, and a copy should otherwise stay in the cache.
    entries = n if stream.knows_covariance else max(matrix.row_entries, 1)
    copied = matrix.is_sparse or not stream.knows_covariance
    budget = max(_COPIED_ENTRIES if copied else _UNCOPIED_ENTRIES, 4 * stream.second.size)
    while start < matrix.n_rows:
        stop = start + max(min(stream.n_rows, int(budget / entries)), _FIRST_PIECE)
        if not matrix.is_sparse:
            X = matrix.X[start:stop]
        elif stream.knows_covariance:
            X = matrix.X[start:stop].toarray()
        else:
            X = matrix.layout._replace(indptr=matrix.layout.indptr[start : stop + 1])
        y, weights = np.asarray(chunk.y[start:stop], np.float64), chunk.sample_weight
        weights = np.ones(len(y)) if weights is None else weights[start:stop]
        yield _Piece(X, y, weights, matrix.n_threads)
        start = stop


def _pace(stream: Stream, fit_intercept: bool) -> kernels.Pace:
    return kernels.Pace(
        stream.steps_done,
        stream.dimension,
        float(fit_intercept),
        stream.scale,
        stream.decay,
        stream.recent,
    )


def _step_data(stream: Stream, X: Any, piece: _Piece) -> Data:
    """Weights average 1 over the stream."""
    return Data(X, piece.y, piece.weights * (stream.n_rows / stream.weight))


def _row_steps(
    stream: Stream, centered: RowMajor | Csr, piece: _Piece, loss: BaseLoss, fit_intercept: bool
) -> None:
    data, block = _step_data(stream, centered, piece), new_block(len(stream.theta), 1)
    pace = _pace(stream, fit_intercept)
    kernels.row_steps(data, compile_slopes(loss), block, pace, stream.theta, stream.lag)


def _batch_steps(stream: Stream, piece: _Piece, loss: BaseLoss, fit_intercept: bool) -> None:
    n, n_outputs, layout = len(stream.center), len(stream.theta), HostMatrix(piece.X, 1).layout
    length = min(kernels.batch_length(stream.steps_done, stream.dimension), len(piece.y))
    batch = kernels.Batch(
        length,
        stream.center,
        stream.precision,
        stream.stiffness,
        rows=RowMajor(np.empty(length * n), n, n),
        vectors=np.zeros((kernels.BATCH_VECTORS, n_outputs, padded(n + 1))),
    )
    kernels.batch_steps(
        _step_data(stream, layout.values, piece),
        (layout.stride, 1) if isinstance(layout, RowMajor) else (1, layout.stride),
        compile_slopes(loss),
        new_block(n_outputs, length),
        _pace(stream, fit_intercept),
        batch,
        stream.theta,
        stream.lag,
    )


def _newton_step(
    stream: Stream, gradient: Array, count: int, weight: float, l2: float, fit_intercept: bool
) -> None:
    """Recursive least squares: the earlier rows' gradient is zero, so only the new rows pull."""
    gradient[:, :-1] += (weight * l2) * stream.theta[:, :-1] * stream.scale
    if not fit_intercept:
        gradient[:, -1] = 0.0
    hessian = np.zeros((gradient.shape[1],) * 2)
    kernels.fill_hessian(
        stream.first, stream.second, stream.weight, float(l2), float(fit_intercept), hessian
    )
    step = lapack.dpotrs(_cholesky(hessian), gradient.T)[0].T
    step[:, :-1] /= stream.scale
    # The rows behind a starting point are not in the moments, but are taken to be like them.
    stream.theta -= stream.n_rows / (stream.steps_done + count) * step


def _cholesky(lower: Array) -> Array:
    """The upper factor of a symmetric matrix, whose diagonal is raised until it has one."""
    diagonal, jitter = lower.reshape(-1)[:: len(lower) + 1], _JITTER
    while math.isfinite(jitter):
        diagonal *= 1.0 + jitter
        factor, failed = lapack.dpotrf(lower.T)
        if not failed:
            return factor
        jitter *= 100.0
    raise ValueError("X has values too large or too small for float64; rescale them")


def _anchor(stream: Stream, piece: _Piece, loss: BaseLoss) -> None:
    """Centre on the first row, so that no offset swamps the moments, and start near y."""
    X, stream.center = piece.X, np.zeros_like(stream.center)
    if isinstance(X, Csr):
        row = slice(*X.indptr[:2])
        stream.center[X.indices[row]] = X.values[row]
    else:
        stream.center[:] = X[0]
    stream.theta[:, -1] += stream.theta[:, :-1] @ stream.center
    if stream.steps_done == 0 and not stream.theta.any():
        stream.theta[:, -1] = loss.constant_score(piece.y)


def _centered(X: Array | Csr, center: Array) -> RowMajor | Csr:
    n = len(center)
    if not isinstance(X, Csr):
        return RowMajor(np.subtract(X, center, order="C").ravel(), n, n)
    filled, places = np.flatnonzero(center != 0), np.full(n, -1, np.int32)
    places[filled] = np.arange(len(filled))
    size = int(X.indptr[-1] - X.indptr[0]) + len(filled) * (len(X.indptr) - 1)
    out = Csr(np.empty(size), np.empty(size, np.int32), np.zeros(len(X.indptr), np.int64), n)
    kernels.center_sparse_rows(X, center, filled, places, out)
    return out


def _tally_columns(stream: Stream, centered: RowMajor | Csr, weights: Array) -> None:
    sums = stream.first.copy(), stream.second.copy(), stream.visits.copy()
    kernels.tally_columns(centered, weights, *sums)
    stream.first, stream.second, stream.visits = sums


def _tally_products(stream: Stream, piece: _Piece, with_errors: bool) -> Array:
    """Add dense rows to the moments. With errors, note their size and return their gradient."""
    X: Any = piece.X
    theta = stream.theta.copy() if with_errors else np.zeros((1, X.shape[1] + 1))
    theta[:, :-1] *= stream.scale
    if X.size >= _FUSED_ENTRIES:
        first, second, gradient, squares = _fused_sums(piece, stream.center, theta)
    else:
        centered, gradient, squares = X - stream.center, theta, 0.0
        first, second = piece.weights @ centered, (centered.T * piece.weights) @ centered
        if with_errors:
            errors = theta[:, :-1] @ centered.T + theta[:, -1:] - piece.y.T
            pulls = errors * piece.weights
            gradient = np.concatenate([pulls @ centered, pulls.sum(axis=1, keepdims=True)], axis=1)
            squares = float(np.vdot(pulls, errors))
    stream.first, stream.second = stream.first + first, stream.second + second
    if with_errors:
        mean_square = squares / (piece.weights.sum() * len(theta))
        stream.recent[:] = 0.5 * mean_square, mean_square
    return gradient


def _fused_sums(piece: _Piece, center: Array, theta: Array) -> tuple[Array, Array, Array, float]:
    """The centred rows' moments, and the gradient and sum of their squared errors at theta."""
    y = np.ascontiguousarray(piece.y[:, : len(theta)])
    rows = HostRows(HostMatrix(piece.X, piece.n_threads), y, piece.weights)
    uncentered = theta.copy()
    uncentered[:, -1] -= theta[:, :-1] @ center
    request = MomentsRequest(
        center=center, pairs=np.zeros((1, 2), np.int64), damping=0.0, full=True
    )
    sums = rows.sums(SquaredError(), uncentered, request)
    assert sums.moments is not None
    lower, gradient = sums.moments.second[0], sums.gradient
    gradient[:, :-1] -= gradient[:, -1:] * center
    gradient[:, :-1] *= lower.diagonal() > 0  # Rounding alone must not move a constant column.
    return sums.moments.first[0, :-1], _mirrored(lower), gradient, 2.0 * sums.loss


def _rescale(stream: Stream, penalty: Penalty, decorrelate: bool) -> None:
    """Choose coordinates for the moments so far, and carry the parameters over to them."""
    squares = stream.second.diagonal() if stream.knows_covariance else stream.second
    variance = np.maximum(squares / stream.weight, 0.0)

    loss, square = stream.recent.sum(axis=0)
    curvature = square / (2 * loss) if loss * square else 1.0
    error = math.sqrt(square) / curvature or 1.0  # How far off a typical score is.
    ridge = np.full(len(variance), penalty.l2)
    average, stream.negligible = stream.model()[:, :-1], np.empty(0)
    if penalty.l1:  # The parabola that touches |w| at the present coefficient stands in for it.
        stream.negligible = 0.5 * error / np.sqrt(stream.n_rows * _nonzero(variance))
        ridge += penalty.l1 / np.maximum(np.abs(average).max(axis=0), stream.negligible)

    scale = 1.0 / np.sqrt(_nonzero(variance + ridge / curvature))
    for parameters in (stream.theta, stream.lag):
        parameters[:, :-1] *= stream.scale / scale
    stream.scale, stream.decay = scale, ridge * scale**2
    stream.precision, squared_length = np.empty((0, 0)), variance @ scale**2
    if decorrelate:
        covariance = stream.second * np.outer(scale / stream.weight, scale)
        stream.precision = _precision(covariance, stream.n_rows)
        stream.stiffness = float(min(curvature, stream.precision.diagonal() @ stream.decay))
        squared_length = np.vdot(stream.precision, covariance)
    elif not stream.knows_covariance:
        # A column is shrunk only in the rows that store it, so by as much more.
        rarity = stream.n_rows / np.maximum(stream.visits, 1.0)
        stream.decay *= np.where(stream.center == 0, rarity, 1.0)
    stream.dimension = 1.0 + max(float(squared_length), 0.0)
    stream.renewal_due = _GROWTH * stream.n_rows


def _recenter(stream: Stream, sparse: bool) -> None:
    """Move the center to the mean, and the moments and the intercept with it."""
    move = stream.first / stream.weight
    if sparse:  # Centring fills a column in, so leave it to those that are over half full.
        offset = (stream.center + move) ** 2 > stream.second / stream.weight - move**2
        move = np.where(offset, move, -stream.center)
    product = np.multiply.outer if stream.knows_covariance else np.multiply
    first = stream.first - stream.weight * move
    stream.second = stream.second - product(move, stream.first) - product(first, move)
    stream.first, stream.center = first, stream.center + move
    for parameters in (stream.theta, stream.lag):
        parameters[:, -1] += (parameters[:, :-1] * stream.scale) @ move


def _precision(covariance: Array, n_rows: int) -> Array:
    """The inverse for scaled columns, whose variance and ridge add up to 1."""
    correlation = covariance.copy()
    # Few rows show correlations that are not there.
    np.fill_diagonal(correlation, 1.0 + min(len(covariance) / n_rows, 1.0) ** 2)
    return _mirrored(lapack.dpotri(_cholesky(correlation), overwrite_c=True)[0].T)


def _mirrored(lower: Array) -> Array:
    return np.ascontiguousarray(np.where(np.tri(len(lower), dtype=bool), lower, lower.T))


def _nonzero(variance: Array) -> Array:
    return np.where(variance > 0, variance, 1.0)
