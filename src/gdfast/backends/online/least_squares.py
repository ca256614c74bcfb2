"""Recursive least squares: the moments are the curvature, so one Newton step is exact."""

from typing import Any

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.online import moments, prior
from gdfast.backends.online.matrices import solve
from gdfast.backends.online.pieces import Piece
from gdfast.backends.online.state import Stream
from gdfast.backends.sums import Sums
from gdfast.kernels import online as kernels

#: A step is right to 1e-10 of its length. From a loss this many times the last, that may show.
_INEXACT_GROWTH = 1e8
_REFINEMENTS = 2
_CHANGE = 20.0  # A piece shows one if its loss is over twice the usual by this many rows' worth.


def step(
    stream: Stream,
    untallied: dict[str, Any],
    piece: Piece,
    errors: Sums,
    l2: float,
    fit_intercept: bool,
) -> None:
    """Go to the optimum. `untallied` holds the stream's fields from before the piece."""
    weight = float(piece.weights.sum())
    mean_loss = errors.loss / (weight * len(stream.theta))
    last_loss, before = stream.recent[0, 0], Stream(**untallied)
    if stream.prior_rows and before.n_rows:
        if mean_loss > (2.0 + _CHANGE / len(piece.y)) * last_loss * prior.margin(stream, piece):
            growth = prior.absorb(stream, before.weight, before.first, before.second)
            before.weight *= growth
            before.first, before.second = growth * before.first, growth * before.second
        else:  # The usual loss is that of all rows so far.
            mean_loss = last_loss + weight / stream.weight * (mean_loss - last_loss)
    stream.recent[:] = mean_loss, 2.0 * mean_loss
    # The earlier rows' gradient is zero, so the piece's is all of it.
    _newton_step(stream, errors.gradient, weight, l2, fit_intercept)
    if stream.prior_rows or not before.n_rows or mean_loss <= _INEXACT_GROWTH * last_loss:
        return
    centered = np.subtract(piece.X, stream.center, order="C")
    for _ in range(_REFINEMENTS):
        gradient = moments.centered_errors(stream, piece, centered).gradient
        gradient += _gradient(before, stream.theta, l2)
        _newton_step(stream, gradient, weight, l2, fit_intercept)


def _gradient(before: Stream, theta: Array, l2: float) -> Array:
    """That of the earlier rows' objective, at other parameters than their optimum."""
    move, shift = np.hsplit(theta - before.theta, [-1])
    move *= before.scale
    slopes = move @ before.second + before.weight * l2 * move + shift * before.first
    return np.column_stack([slopes, move @ before.first + before.weight * shift[:, 0]])


def _newton_step(
    stream: Stream, gradient: Array, weight: float, l2: float, fit_intercept: bool
) -> None:
    """Take the step for this gradient plus the penalty's on a piece of this weight."""
    gradient[:, :-1] += (weight * l2) * stream.theta[:, :-1] * stream.scale
    if not fit_intercept:
        gradient[:, -1] = 0.0
    hessian = np.zeros((gradient.shape[1],) * 2)
    kernels.fill_hessian(
        stream.first, stream.second, stream.weight, float(l2), float(fit_intercept), hessian
    )
    change = solve(hessian, gradient)
    change[:, :-1] /= stream.scale
    stream.theta = stream.theta - stream.known_share * change
