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
from gdfast.backends.base import Moments, MomentsRequest, Rows, Sums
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
_NEAR_THE_MEAN = 0.1  # A squared distance, in the columns' standard deviations.
_JITTER = 1e-10  # Keeps collinear columns from making a matrix singular.
_FIRST_PIECE = 32
_COPIED_ENTRIES, _UNCOPIED_ENTRIES = 1 << 18, 1 << 22  # In a piece.
_FUSED_PRODUCTS = 1 << 18  # Fewer are added up before the fused pass could be set up.
#: A sample stands in for a piece once the stream has this many rows for each column.
_ROWS_PER_COLUMN, _SMALLEST_SAMPLE = 4, 1024
_SAMPLE_ERROR = 0.5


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

    @property
    def squares(self) -> Array:
        return self.second.diagonal() if self.knows_covariance else self.second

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
    X: Any  # An array or, for a stream without a covariance, maybe a `Csr`.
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
        if exact:
            errors = _tally_errors(stream, piece)
        elif decorrelate:
            _tally_products(stream, piece)
        else:
            centered, sums = _centered(piece, center)
            stream.visits, stream.first, stream.second = map(
                np.add, (stream.visits, stream.first, stream.second), sums
            )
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
                errors.gradient[:, :-1] -= errors.gradient[:, -1:] * (stream.center - center)
            _newton_step(stream, errors, len(piece.y), total, penalty.l2, fit_intercept)
        elif decorrelate:
            _batch_steps(stream, piece, loss, fit_intercept)
        else:
            if stream.center is not center:
                centered, _ = _centered(piece, stream.center)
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
    shortest = max(_FIRST_PIECE, 2 * n if stream.knows_covariance else 0)
    while start < matrix.n_rows:
        stop = start + max(min(stream.n_rows, int(budget / entries)), shortest)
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
    stream: Stream, errors: Sums, count: int, weight: float, l2: float, fit_intercept: bool
) -> None:
    """Recursive least squares: the earlier rows' gradient is zero, so only the new rows pull."""
    gradient, mean_loss = errors.gradient, errors.loss / (weight * len(stream.theta))
    stream.recent[:] = mean_loss, 2.0 * mean_loss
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


def _centered(piece: _Piece, center: Array) -> tuple[RowMajor | Csr, tuple[Any, Array, Array]]:
    """A copy less the center, and its columns' visits, sums and sums of squares."""
    X, n, count = piece.X, len(center), len(piece.y)
    if not isinstance(X, Csr):
        X, first, second = np.subtract(X, center, order="C"), np.zeros(n), np.zeros(n)
        kernels.add_squares(X, piece.weights, first, second)
        return RowMajor(X.ravel(), n, n), (count, first, second)
    filled, sums = np.flatnonzero(center != 0), np.zeros((n, 4))
    size = int(X.indptr[-1] - X.indptr[0]) + len(filled) * count
    out = Csr(np.empty(size), np.empty(size, np.int32), np.zeros(count + 1, np.int64), n)
    kernels.center_sparse_rows(Data(X, piece.y, piece.weights), center, filled, out, sums)
    return out, (sums[:, 0], sums[:, 1], sums[:, 2])


def _tally_products(stream: Stream, piece: _Piece) -> None:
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


def _tally_errors(stream: Stream, piece: _Piece) -> Sums:
    """Add dense rows to the moments, and return least squares' sums for the centred columns."""
    if _is_small(piece, stream):
        centered, gradient = _tally_small(stream, piece), np.zeros(stream.theta.shape)
        loss = kernels.add_errors(
            centered, piece.y, piece.weights, stream.theta, stream.scale, gradient
        )
        return Sums(loss, 2.0 * loss, gradient)
    theta = stream.theta.copy()
    theta[:, :-1] *= stream.scale
    theta[:, -1] -= theta[:, :-1] @ stream.center
    sums, moments = _fused_sums(piece, stream.center, theta)
    _add_moments(stream, moments)
    slopes = sums.gradient[:, :-1]
    slopes -= sums.gradient[:, -1:] * stream.center
    slopes *= moments.second[0].diagonal() > 0  # Rounding must not move a constant column.
    return sums


def _is_small(piece: _Piece, stream: Stream) -> bool:
    return len(piece.y) * stream.second.size < _FUSED_PRODUCTS or len(piece.y) < 4


def _tally_small(stream: Stream, piece: _Piece) -> Array:
    """Add a few dense rows to the moments, and return them centred."""
    centered = np.subtract(piece.X, stream.center, order="C")
    stream.first, stream.second = stream.first.copy(), stream.second.copy()
    kernels.add_products(centered, piece.weights, stream.first, stream.second)
    return centered


def _fused_sums(
    piece: _Piece, center: Array, theta: Array, full: bool = True
) -> tuple[Sums, Moments]:
    """Under the squared error, whose curvature leaves the rows' own weights in the moments."""
    y = np.ascontiguousarray(piece.y[:, : len(theta)])
    rows = HostRows(HostMatrix(piece.X, piece.n_threads), y, piece.weights)
    sums = rows.sums(
        SquaredError(), theta, MomentsRequest(center, np.zeros((1, 2), np.int64), full)
    )
    assert sums.moments is not None
    return sums, sums.moments


def _add_moments(stream: Stream, moments: Moments) -> None:
    stream.first = stream.first + moments.first[0, :-1]
    stream.second = stream.second + _mirrored(moments.second[0])


def _rescale(stream: Stream, penalty: Penalty, decorrelate: bool) -> None:
    """Choose coordinates for the moments so far, and carry the parameters over to them."""
    variance = np.maximum(stream.squares / stream.weight, 0.0)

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
    stream.precision, squared_length = np.empty((0, 0)), float(variance @ scale**2)
    if decorrelate:
        covariance = stream.second * np.outer(scale / stream.weight, scale)
        stream.precision = _precision(covariance, stream.n_rows)
        stream.stiffness = float(min(curvature, stream.precision.diagonal() @ stream.decay))
        squared_length = float(np.vdot(stream.precision, covariance))
    elif not stream.knows_covariance:
        # A column is shrunk only in the rows that store it, so by as much more.
        rarity = stream.n_rows / np.maximum(stream.visits, 1.0)
        stream.decay *= np.where(stream.center == 0, rarity, 1.0)
    stream.dimension = 1.0 + max(squared_length, 0.0)
    stream.renewal_due = _GROWTH * stream.n_rows


def _recenter(stream: Stream, sparse: bool) -> None:
    """Move the center to the mean, unless it is near, and the moments and the intercept with it."""
    move = stream.first / stream.weight
    variance = stream.squares / stream.weight - move**2
    if sparse:  # Centring fills a column in, so leave it to those that are over half full.
        move = np.where((stream.center + move) ** 2 > variance, move, -stream.center)
    if np.sum(move**2 / variance, where=move != 0) < _NEAR_THE_MEAN and (variance >= 0).all():
        return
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
