"""Recursive least squares: the moments are the curvature, so one Newton step is exact."""

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.online import prior, tally
from gdfast.backends.online.moments import ColumnMoments, solve
from gdfast.backends.online.pieces import Piece
from gdfast.backends.online.state import Stream
from gdfast.backends.sums import Sums
from gdfast.kernels import online as kernels

#: A step is right to 1e-10 of its length. From a loss this many times the last, that may show.
_INEXACT_GROWTH = 1e8
_REFINEMENTS = 2
_CHANGE = 20.0  # A piece shows one if its loss is over twice the usual by this many rows' worth.


def step(stream: Stream, piece: Piece, before: ColumnMoments, errors: Sums, l2: float) -> None:
    """Go to the optimum. `before` are the moments without the piece."""
    weight = float(piece.weights.sum())
    mean_loss = errors.loss / (weight * len(stream.theta))
    last_loss, start = stream.recent[0, 0], stream.theta
    if stream.prior_rows and before.n_rows:
        if mean_loss > (2.0 + _CHANGE / len(piece.y)) * last_loss * prior.margin(stream, piece):
            before = prior.absorb(stream, before)
        else:  # The usual loss is that of all rows so far.
            mean_loss = last_loss + weight / stream.moments.weight * (mean_loss - last_loss)
    stream.recent[:] = mean_loss, 2.0 * mean_loss
    # The earlier rows' gradient is zero, so the piece's is all of it.
    _newton_step(stream, errors.gradient, weight, l2)
    if stream.prior_rows or not before.n_rows or mean_loss <= _INEXACT_GROWTH * last_loss:
        return
    centered = np.subtract(piece.X, stream.center, order="C")
    for _ in range(_REFINEMENTS):
        # Now the earlier rows have a gradient too: their Hessian times the distance from `start`.
        move, shift = np.hsplit((stream.theta - start) * np.append(stream.scale, 1.0), [-1])
        gradient = tally.centered_errors(stream, piece, centered).gradient
        gradient[:, :-1] += move @ before.second + before.weight * l2 * move + shift * before.first
        gradient[:, -1] += move @ before.first + before.weight * shift[:, 0]
        _newton_step(stream, gradient, weight, l2)


def _newton_step(stream: Stream, gradient: Array, weight: float, l2: float) -> None:
    """Take the step for this gradient plus the penalty's on a piece of this weight."""
    gradient[:, :-1] += (weight * l2) * stream.theta[:, :-1] * stream.scale
    if not stream.fit_intercept:
        gradient[:, -1] = 0.0
    hessian, (_, total, _, first, second) = np.zeros((gradient.shape[1],) * 2), stream.moments
    kernels.fill_hessian(first, second, total, float(l2), float(stream.fit_intercept), hessian)
    change = solve(hessian, gradient)
    change[:, :-1] /= stream.scale
    stream.theta = stream.theta - stream.known_share * change
