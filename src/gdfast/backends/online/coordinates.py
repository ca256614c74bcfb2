"""The coordinates of the steps: columns centred, of unit variance and, if few, uncorrelated."""

import numpy as np
from scipy.linalg import lapack

from gdfast.arrays import Array, raised_factor
from gdfast.backends.online.moments import JITTER, mirrored, nonzero
from gdfast.backends.online.pieces import Piece
from gdfast.backends.online.state import Stream
from gdfast.kernels.sparse import Csr
from gdfast.penalty import Penalty

_GROWTH = 1.5  # Renewals grow rare as the moments settle.
_NEAR_THE_MEAN = 0.1  # A squared distance, in the columns' standard deviations.


def renew(stream: Stream, piece: Piece, penalty: Penalty, decorrelate: bool) -> None:
    """Choose coordinates for the moments so far, and carry the parameters over to them."""
    if stream.fit_intercept:
        _recenter(stream, sparse=isinstance(piece.X, Csr))
    moments = stream.renewed = stream.moments
    variance = np.maximum(moments.squares / moments.weight, 0.0)

    curvature = stream.curvature()
    ridge = np.full(len(variance), penalty.l2)
    average = stream.unscaled(stream.average(), sparsify=True)[:, :-1]
    stream.negligible = np.empty(0)
    if penalty.l1:  # The parabola that touches |w| at the present coefficient stands in for it.
        stream.negligible = 0.5 * stream.score_error() / np.sqrt(stream.n_rows * nonzero(variance))
        ridge += penalty.l1 / np.maximum(np.abs(average).max(axis=0), stream.negligible)

    scale = 1.0 / np.sqrt(nonzero(variance + ridge / curvature))
    for parameters in (stream.theta, stream.lag):
        parameters[:, :-1] *= stream.scale / scale
    stream.scale, stream.decay = scale, ridge * scale**2
    stream.precision, squared_length = np.empty((0, 0)), float(variance @ scale**2)
    if decorrelate:
        covariance = moments.second * np.outer(scale / moments.weight, scale)
        stream.precision = _precision(covariance, stream.chance_correlation())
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
    moments = stream.moments
    move = moments.first / moments.weight
    variance = moments.squares / moments.weight - move**2
    if sparse:  # Centring fills a column in, so leave it to those that are over half full.
        move = np.where((stream.center + move) ** 2 > variance, move, -stream.center)
    near = np.sum(move**2 / variance, where=move != 0) < _NEAR_THE_MEAN and (variance >= 0).all()
    if near and stream.renewal_due:  # At first the center is a row, which must not be stored.
        return
    stream.moments = moments.moved(move)
    for parameters in (stream.theta, stream.lag):
        parameters[:, -1] += (parameters[:, :-1] * stream.scale) @ move


def _precision(covariance: Array, ridge: float) -> Array:
    """The inverse for scaled columns, whose variance and penalty add up to 1."""
    correlation = covariance.copy()
    np.fill_diagonal(correlation, 1.0 + ridge)
    return mirrored(lapack.dpotri(raised_factor(correlation, JITTER), overwrite_c=True)[0].T)
