"""Learning from a stream of raw rows, without a step to choose or a scaler to fit.

This is averaged SGD in coordinates where the columns are centred, of unit variance and, if they
are few, uncorrelated. The coordinates follow the stream's running moments, and are renewed each
time it has grown by half. For least squares those moments are the curvature itself, so there a
Newton step keeps the model at the optimum of all the rows so far.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.base import Rows
from gdfast.backends.host import HostRows
from gdfast.kernels.block import compile_slopes, new_block
from gdfast.kernels.dense import RowMajor
from gdfast.kernels.fused import Data
from gdfast.kernels.online import AVERAGING_POWER, Pace, online_steps
from gdfast.kernels.sparse import Csr
from gdfast.losses import BaseLoss, Hinge, Multinomial, Perceptron
from gdfast.penalty import Penalty

#: With more columns than this they are only rescaled, which keeps the state linear in them.
_MOST_DENSE_COLUMNS, _MOST_SPARSE_COLUMNS = 1024, 512
_GROWTH = 1.5
_JITTER = 1e-10  # Keeps collinear columns from making a matrix singular.
_FIRST_PIECE = 32
_PIECE_ENTRIES = 1 << 17


@dataclass
class Stream:
    """All that is remembered. Its arrays are replaced, never edited, so a copy can be shallow."""

    #: Parameters for the rows (x - center) @ basis, or * basis if that is a vector.
    theta: Array
    lag: Array
    center: Array
    basis: Array
    #: See `kernels.online.Pace`.
    steps_done: int
    dimension: float
    decay: Array
    recent: Array
    #: Weighted sums of x - center and of its products, or of its squares only.
    first: Array
    second: Array
    #: The rows in which each column was stored.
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
            basis=np.ones(n),
            steps_done=steps_done,
            dimension=1.0,
            decay=np.zeros(n),
            recent=np.zeros((1 if isinstance(loss, Multinomial) else len(theta), 2)),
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
        theta = self.theta - self.lag / float(max(self.steps_done, 1)) ** AVERAGING_POWER
        w = _times(theta[:, :-1], self.basis.T)
        if self.negligible.size:
            w[np.abs(w) < self.negligible] = 0.0
        theta[:, :-1] = w
        theta[:, -1] -= w @ self.center
        return theta

    def mean_loss(self) -> float:
        """Over recent rows, each as it was met."""
        return float(self.recent[:, 0].sum())


def learn(
    before: Stream, rows: Rows, loss: BaseLoss, penalty: Penalty, fit_intercept: bool
) -> Stream:
    """The stream after one step for each row, in order. `before` stays as it is."""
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
    for X, y, weights in pieces:
        if stream.n_rows == 0 and fit_intercept:
            _anchor(stream, X, y, loss)
        shifted = _shifted(X, stream.center)
        if not math.isfinite(_tally(stream, shifted, weights) + y.sum()):
            rows.check_finite()
            raise ValueError("X or y has values too large to square in float64; rescale them")
        if stream.n_rows >= stream.renewal_due or decorrelate != (stream.basis.ndim == 2):
            if fit_intercept:
                _recenter(stream, sparse=not isinstance(X, np.ndarray))
            _rescale(stream, penalty, decorrelate)
            shifted = _shifted(X, stream.center)
        if exact:
            _newton_step(stream, shifted, y, weights, penalty.l2, fit_intercept)
        else:
            weights = weights * (stream.n_rows / stream.weight)
            _row_steps(
                stream, Data(_whitened(shifted, stream.basis), y, weights), loss, fit_intercept
            )
        stream.steps_done += len(y)
    return stream


def _pieces(chunk: HostRows, stream: Stream) -> Iterator[tuple[Any, Array, Array]]:
    """X, y and weights. Pieces are short at first, while the coordinates change fast."""
    n, matrix, start = chunk.n_columns, chunk.matrix, 0
    # Each must outweigh the work on the state, and should otherwise stay in the cache.
    entries = n if stream.knows_covariance else max(matrix.row_entries, 1)
    longest = int(max(_PIECE_ENTRIES, 4 * stream.second.size) / entries)
    while start < matrix.n_rows:
        piece = slice(start, start + max(min(stream.n_rows, longest), _FIRST_PIECE))
        X, y = matrix.X[piece], np.asarray(chunk.y[piece], np.float64)
        weights = np.ones(len(y)) if chunk.sample_weight is None else chunk.sample_weight[piece]
        yield X.toarray() if matrix.is_sparse and stream.knows_covariance else X, y, weights
        start = piece.stop


def _row_steps(stream: Stream, data: Data, loss: BaseLoss, fit_intercept: bool) -> None:
    pace = Pace(
        stream.steps_done, stream.dimension, float(fit_intercept), stream.decay, stream.recent
    )
    block = new_block(len(stream.theta), 1)
    online_steps(data, compile_slopes(loss), block, pace, stream.theta, stream.lag)


def _newton_step(
    stream: Stream, shifted: Array, y: Array, weights: Array, l2: float, fit_intercept: bool
) -> None:
    """Recursive least squares: the earlier rows' gradient is zero, so only these rows pull."""
    n, scale, total = len(stream.basis), stream.basis, weights.sum()
    w = stream.theta[:, :-1] * scale
    errors = w @ shifted.T + stream.theta[:, -1:] - y.T
    pulls = errors * weights
    gradient = np.empty_like(stream.theta)
    gradient[:, :-1] = (pulls @ shifted + (total * l2) * w) * scale
    gradient[:, -1] = pulls.sum(axis=1) * fit_intercept

    curvature = np.empty((n + 1, n + 1))
    curvature[:n, :n] = stream.second * scale * scale[:, None]
    curvature[n, :n] = curvature[:n, n] = stream.first * scale * fit_intercept
    curvature[n, n] = stream.weight
    diagonal = curvature.reshape(-1)[:: n + 2]
    diagonal[:n] += (stream.weight * l2) * scale * scale
    diagonal[:] = _nonzero(diagonal) * (1.0 + _JITTER)
    # The rows behind a starting point are not in the moments, but are taken to be like them.
    share = stream.n_rows / (stream.steps_done + len(y))
    stream.theta -= share * np.linalg.solve(curvature, gradient.T).T
    stream.recent[:] = (pulls * errors).sum(axis=1, keepdims=True) * (0.5 / total, 1.0 / total)


def _anchor(stream: Stream, X: Any, y: Array, loss: BaseLoss) -> None:
    """Centre on the first row, so that no offset swamps the moments, and start near y."""
    stream.center = np.array(X[0] if isinstance(X, np.ndarray) else X[:1].toarray()[0], np.float64)
    stream.theta[:, -1] += stream.theta[:, :-1] @ stream.center
    if stream.steps_done == 0 and not stream.theta.any():
        stream.theta[:, -1] = loss.constant_score(y)


def _shifted(X: Any, center: Array) -> Any:
    if isinstance(X, np.ndarray):
        return X - center
    columns, count = np.flatnonzero(center), X.shape[0]
    if not columns.size:
        return X.astype(np.float64, copy=False)
    starts = np.arange(count + 1) * len(columns)
    return X - type(X)((np.tile(center[columns], count), np.tile(columns, count), starts), X.shape)


def _tally(stream: Stream, shifted: Any, weights: Array) -> float:
    """Add rows to the moments. Return a number that is finite only if those still are."""
    count, n = shifted.shape
    if isinstance(shifted, np.ndarray):
        first, visits = weights @ shifted, count
        if stream.knows_covariance:
            second = (shifted.T * weights) @ shifted
        else:
            second = weights @ shifted**2
    else:
        columns, values = shifted.indices[: shifted.nnz], shifted.data[: shifted.nnz]
        weighted = values * weights.repeat(np.diff(shifted.indptr))
        first, second, visits = (
            np.bincount(columns, terms, n) for terms in (weighted, weighted * values, None)
        )
    stream.first, stream.second = stream.first + first, stream.second + second
    stream.visits = stream.visits + visits
    stream.n_rows += count
    stream.weight += float(weights.sum())
    return float(stream.second.sum())


def _rescale(stream: Stream, penalty: Penalty, decorrelate: bool) -> None:
    """Choose a basis for the moments so far, and carry the parameters over to it."""
    spread = stream.second / stream.weight
    variance = np.maximum(np.diag(spread) if stream.knows_covariance else spread, 0.0)

    loss, square = stream.recent.sum(axis=0)
    curvature = square / (2 * loss) if loss * square else 1.0
    error = math.sqrt(square) / curvature or 1.0  # How far off a typical score is.
    ridge = np.full(len(variance), penalty.l2)
    average, stream.negligible = stream.model()[:, :-1], np.empty(0)
    if penalty.l1:  # The parabola that touches |w| at the present coefficient stands in for it.
        stream.negligible = 0.5 * error / np.sqrt(stream.n_rows * _nonzero(variance))
        ridge += penalty.l1 / np.maximum(np.abs(average).max(axis=0), stream.negligible)

    old_basis, scale = stream.basis, np.sqrt(_nonzero(variance + ridge / curvature))
    if decorrelate:
        stream.basis, inverse, stream.decay = _decorrelated(spread, scale, ridge, stream.n_rows)
        lengths = np.einsum("ij,ij->j", stream.basis, spread @ stream.basis)
    else:
        stream.basis, inverse, lengths = 1.0 / scale, scale, variance / scale**2
        # A column is shrunk only in the rows that store it, so by as much more.
        rarity = np.where(stream.center == 0, stream.n_rows / np.maximum(stream.visits, 1.0), 1.0)
        stream.decay = ridge * rarity / scale**2
    for parameters in (stream.theta, stream.lag):
        parameters[:, :-1] = _times(_times(parameters[:, :-1], old_basis.T), inverse.T)
    stream.dimension = 1.0 + max(float(lengths.sum()), 0.0)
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
        parameters[:, -1] += _times(parameters[:, :-1], stream.basis.T) @ move


def _decorrelated(
    covariance: Array, scale: Array, ridge: Array, n_rows: int
) -> tuple[Array, Array, Array]:
    """A basis that makes both the covariance and the ridge diagonal; its inverse; that ridge."""
    correlation = covariance / np.outer(scale, scale)
    # Few rows show correlations that are not there.
    np.fill_diagonal(correlation, 1.0 + min(len(scale) / n_rows, 1.0) ** 2 + _JITTER)
    variances, axes = np.linalg.eigh(correlation)
    widths = np.sqrt(np.maximum(variances, _JITTER))
    basis, inverse = axes / widths / scale[:, None], (axes * widths * scale[:, None]).T
    decay, rotation = np.linalg.eigh((basis.T * ridge) @ basis)
    return basis @ rotation, rotation.T @ inverse, np.maximum(decay, 0.0)


def _whitened(shifted: Any, basis: Array) -> RowMajor | Csr:
    n = len(basis)
    if isinstance(shifted, np.ndarray):
        return RowMajor(_times(shifted, basis).ravel(), n, n)
    columns = shifted.indices[: shifted.nnz]
    return Csr(shifted.data[: shifted.nnz] * basis[columns], columns, shifted.indptr, n)


def _times(rows: Array, basis: Array) -> Array:
    return rows @ basis if basis.ndim == 2 else rows * basis


def _nonzero(variance: Array) -> Array:
    return np.where(variance > 0, variance, 1.0)
