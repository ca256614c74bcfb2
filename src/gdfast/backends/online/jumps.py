"""Jumps in variance, as when a column wakes up, changes its units or holds a sentinel.

A coefficient is known only as well as its column has varied. Carried over a jump, its error is
multiplied by the new values, while the steps that should undo it shrink to suit them.
"""

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.online import history, prior
from gdfast.backends.online.moments import JITTER, diagonal, nonzero, solve
from gdfast.backends.online.pieces import Piece, shortest_piece
from gdfast.backends.online.state import Stream
from gdfast.kernels import online as kernels

#: Growth in variance since the last renewal. A steady trend reaches 3 by the next one.
_JUMP = 2.5
_RARE_JUMP = 1000.0  # More than a rare column can owe to how often it happened to appear.
#: In typical rows' losses. Noise seldom costs one row this much, so it is the model's fault.
_HARM = 20.0
#: Scores are not worth a risk of this share of the stream's loss, and this many times their gain.
_RISK, _ODDS = 0.1, 100.0
#: Growth in the mean loss that shows that there is something new to learn.
_SURPRISE = 2.0


def detected(stream: Stream) -> bool:
    """Whether the variance has jumped in a column, or in a direction that was nearly constant."""
    if not stream.renewed:
        return False
    if not stream.knows_covariance:
        return _jumped_columns(stream).size > 0
    largest, squared_length = kernels.scaled_variances(
        stream.moments.second, stream.renewed.second, stream.scale, stream.precision
    )
    return max(largest, squared_length / stream.dimension) > _JUMP * stream.moments.weight


def adapt(stream: Stream, piece: Piece) -> None:
    """Shrink the coefficients that the piece refutes, and restart the average if it is outdated."""
    assert stream.renewed
    usual = stream.mean_loss() * prior.margin(stream, piece)
    typical = usual * stream.moments.weight / stream.n_rows  # For a row of the mean weight.
    carried = history.blended_average(stream)
    shrunk = _shrunk(stream, carried)
    scores = (piece.scores(stream.unscaled(w)) for w in (carried, shrunk, 2 * shrunk - carried))
    carried_loss, shrunk_loss, mirrored_loss = map(piece.total_loss, scores)
    refuted = carried_loss > shrunk_loss + _HARM * typical
    # A label, or a count of zero, bears out a huge score's sign but not its size. The next such
    # row may be on the other side.
    risk = mirrored_loss - shrunk_loss
    refuted |= risk > max(_RISK * stream.n_rows * typical, _ODDS * (shrunk_loss - carried_loss))
    settled = stream.n_rows - len(piece.y) >= shortest_piece(stream)  # Or else it may be chance.
    jumped = _jumped_columns(stream)
    if not (refuted or (settled and (stream.knows_covariance or stream.is_common(jumped).any()))):
        return

    outdated = refuted or carried_loss > _SURPRISE * usual * piece.weights.sum()
    if outdated and stream.prior_rows:
        stream.renewed = prior.absorb(stream, stream.renewed)
        shrunk = _shrunk(stream, carried)
    history.set_aside(stream, carried, jumped)
    if refuted:
        stream.theta, stream.lag = shrunk, np.zeros_like(shrunk)
    if outdated:
        stream.restart_average()


def _jumped_columns(stream: Stream) -> Array:
    growth, weight = stream.moments.squares * stream.scale**2, stream.moments.weight
    columns = np.flatnonzero(growth > _JUMP * weight)
    return columns[stream.is_common(columns) | (growth[columns] > _RARE_JUMP * weight)]


def _shrunk(stream: Stream, theta: Array) -> Array:
    """The least-squares fit to the old scores on rows like the old ones, and to none on the rest.

    With old and new moments A and B, the coefficients w become B⁻¹ A w. That is a product, so
    nothing cancels, however large the jump.
    """
    assert stream.renewed
    shrunk, both = theta.copy(), (stream.renewed, stream.moments)
    if not stream.knows_covariance:
        jumped, mean = _jumped_columns(stream), stream.renewed.first / stream.renewed.weight
        old, new = (each.centered().second / each.weight for each in both)
        shrunk[:, jumped] *= (old[jumped] / nonzero(new[jumped])).clip(0.0, 1.0)
        if not stream.fit_intercept:  # Steady columns far from zero take over the mean score.
            lost = (theta - shrunk)[:, :-1] @ (stream.scale * mean)
            reply = mean / nonzero(np.maximum(new, JITTER * mean**2))
            shrunk[:, :-1] += np.outer(lost / (1.0 + mean @ reply), reply / stream.scale)
        return shrunk
    old, new = (each.second / each.weight for each in both)
    # It leaves the coefficients alone in directions where the rows say little.
    w, ridge = (
        theta[:, :-1] * stream.scale,
        (JITTER + stream.chance_correlation()) / stream.scale**2,
    )
    diagonal(new)[:] += ridge
    shrunk[:, :-1] = solve(new, w @ old + w * ridge) / stream.scale
    return shrunk
