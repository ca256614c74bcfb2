"""Giving up a model that SGD cannot mend, for a plainer one or for zero.

`fit`'s optimum may have huge coefficients that SGD never finds: those of near copies, which cancel,
or that of a column whose sentinels all lay on their labels' side. When the copies part, or a
sentinel falls on the other side, steps could not undo them.

Nor can SGD find its way back once it has diverged, as the step follows the recent loss and slope.
After an exponential blows up the step collapses, and under a bounded slope it feeds on the loss.
"""

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.online.moments import diagonal, nonzero
from gdfast.backends.online.pieces import FIRST_PIECE, Piece
from gdfast.backends.online.state import Fallback, Stream
from gdfast.backends.online.summary import Summary

_HUGE = 2.0  # What a deviation of the column adds to a score, in the scores' natural unit.
_ABSURD = 100.0  # At a jump, so large a coefficient would spill over into correlated columns.
_DIVERGED = 4.0  # Times the loss of scores of zero. The noise of long steps stays below this.
#: The share of the stream for which that must last. Rare large targets can mislead a short sample.
_PATIENCE = 0.1


def prepare_fallback(stream: Stream, piece: Piece, fitted: Summary) -> None:
    """The fallback drops the huge coefficients. An offset keeps the scores of typical rows."""
    w = stream.theta[:, :-1] * stream.scale
    sizes = np.abs(w).max(axis=0) * np.sqrt(diagonal(fitted.scatter) / fitted.weight)
    if sizes.max() > _HUGE * fitted.score_unit:
        # Without an intercept the scale includes the mean, so those that balance them go too.
        scaled = np.maximum(sizes, np.abs(stream.theta[:, :-1]).max(axis=0))
        huge = np.flatnonzero(scaled > _HUGE * fitted.score_unit)
        # Steps change the huge coefficients a little, and beside timestamps the intercept a lot.
        origin = np.where(np.isin(np.arange(w.shape[1]), huge), 0.0, fitted.mean)
        offset = np.median(piece.matrix()[:FIRST_PIECE, huge] @ w[:, huge].T, axis=0)
        offset += stream.unscaled(stream.theta)[:, -1] + w @ origin
        unit, loss = fitted.score_unit, fitted.errors[0]
        absurd = sizes.max() > _ABSURD * unit
        earlier, later = (fitted.weight, loss), (np.zeros(3), np.zeros((len(w), len(huge))))
        stream.fallback = Fallback(huge, origin, offset, unit, absurd, *earlier, *later)


def fall_back_if_costly(stream: Stream, piece: Piece) -> None:
    """Fall back once that would lower the loss of all rows, with a guess for those of `fit`."""
    if not (fallback := stream.fallback):
        return
    scores = [
        piece.scores(stream.unscaled(w)) for w in (stream.average(), _plain(stream, fallback))
    ]
    totals = np.add(fallback.totals, (piece.weights.sum(), *map(piece.total_loss, scores)))
    (weight, ours, theirs), limit = totals, _HUGE * fallback.score_unit
    if ours - theirs > fallback.weight * max(theirs / weight - fallback.loss, fallback.loss):
        return fall_back(stream, fallback)
    # Huber's running estimate of the offset, which a sentinel cannot move far.
    lost = np.subtract(*scores).clip(-limit, limit) * piece.weights[:, None]
    offset = fallback.offset + lost.sum(axis=0) * stream.fit_intercept / weight
    huge, center = piece.matrix()[:, fallback.columns], stream.center[fallback.columns]
    products = fallback.products + lost.T @ huge - np.outer(lost.sum(axis=0), center)
    stream.fallback = fallback._replace(offset=offset, totals=totals, products=products)


def fall_back(stream: Stream, fallback: Fallback) -> None:
    """Near copies keep what they explain alike, by each one's own regression on the lost scores."""
    stream.theta, stream.lag = _plain(stream, fallback), np.zeros_like(stream.lag)
    stream.fallback, huge = None, fallback.columns
    kept = fallback.products / (len(huge) * nonzero(stream.moments.squares[huge]))
    stream.theta[:, huge] = kept / stream.scale[huge]
    stream.restart_average()
    if past := stream.past:
        w = past.coefficients.copy()
        w[:, huge] = 0.0
        scores = w @ past.mean + (fallback.offset - w @ fallback.origin) * stream.fit_intercept
        w[:, huge] = kept
        scores += kept @ (past.mean - stream.center)[huge]
        stream.past = past._replace(coefficients=w, scores=scores)


def _plain(stream: Stream, fallback: Fallback) -> Array:
    theta, huge = stream.average(), fallback.columns
    theta[:, huge] = 0.0
    if stream.fit_intercept:
        w = theta[:, :-1] * stream.scale
        theta[:, -1] = fallback.offset + w @ (stream.center - fallback.origin)
    return theta


def reset_if_diverged(stream: Stream, piece: Piece) -> None:
    """The loss of zero scores is sampled only while the model seems to have diverged."""
    weight = stream.null_weight
    if weight and stream.mean_loss() <= _DIVERGED * stream.null_loss / weight:
        stream.suspect_rows = 0
    elif stream.suspect_rows > max(FIRST_PIECE, _PATIENCE * stream.n_rows) and stream.null_loss:
        stream.forget_model()
    else:
        stream.null_loss += piece.total_loss(np.zeros((len(piece.y), len(stream.theta))))
        stream.null_weight += float(piece.weights.sum())
        stream.suspect_rows += len(piece.y)
