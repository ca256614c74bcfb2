"""Giving up a model that SGD cannot mend, for a plainer one or for zero.

`fit`'s optimum may have huge coefficients that SGD never finds: those of near copies, which cancel,
or that of a column whose sentinels all lay on their labels' side. When the copies part, or a
sentinel falls on the other side, steps could not undo them.

Nor can SGD find its way back once it has diverged, as the step follows the recent loss and slope.
After an exponential blows up the step collapses, and under a bounded slope it feeds on the loss.
"""

import numpy as np
from scipy import sparse

from gdfast.backends.online.pieces import FIRST_PIECE, Piece, row_losses
from gdfast.backends.online.state import Stream

_HUGE = 2.0  # What a deviation of the column adds to a score, in the scores' natural unit.
_ABSURD = 100.0  # At a jump, so large a coefficient would spill over into correlated columns.
_DIVERGED = 4.0  # Times the loss of scores of zero. The noise of long steps stays below this.
#: The share of the stream for which that must last. Rare large targets can mislead a short sample.
_PATIENCE = 0.1


def prepare_fallback(stream: Stream, piece: Piece, score_unit: float) -> None:
    """The fallback drops the huge coefficients. An offset keeps the scores of typical values."""
    huge = np.flatnonzero((np.abs(stream.theta[:, :-1]) > _HUGE * score_unit).any(axis=0))
    if huge.size:
        X = piece.matrix()[:FIRST_PIECE, huge]
        typical = np.median(X.toarray() if sparse.issparse(X) else X, axis=0) * stream.fit_intercept
        offset = (stream.theta[:, huge] * stream.scale[huge]) @ typical
        stream.fallback = (huge, offset, score_unit, np.zeros(3))


def fall_back_if_costly(stream: Stream, piece: Piece, jumped: bool) -> None:
    """Fall back once the stream's rows have cost the model more than all rows cost the fallback."""
    huge, offset, unit, totals = stream.fallback
    average, plain = stream.average(), stream.average()
    plain[:, -1] += offset - (average[:, huge] * stream.scale[huge]) @ stream.center[huge]
    plain[:, huge] = 0.0
    losses = (piece.total_loss(stream.unscaled(theta)) for theta in (average, plain))
    weight, ours, theirs = totals = np.add(totals, (piece.weights.sum(), *losses))
    stream.fallback = (huge, offset, unit, totals)
    costly = ours > theirs + stream.moments.weight * max(theirs / weight, stream.mean_loss())
    spills = jumped and stream.knows_covariance and np.abs(average[:, huge]).max() > _ABSURD * unit
    if not (costly or spills):
        return

    stream.theta, stream.lag, stream.fallback = plain, np.zeros_like(plain), ()
    stream.restart_average()
    if past := stream.past:
        w = past.coefficients.copy()
        scores, w[:, huge] = past.scores + offset - w[:, huge] @ past.mean[huge], 0.0
        stream.past = past._replace(coefficients=w, scores=scores)


def reset_if_diverged(stream: Stream, piece: Piece) -> None:
    """The loss of zero scores is sampled only while the model seems to have diverged."""
    weight = stream.null_weight
    if weight and stream.mean_loss() <= _DIVERGED * stream.null_loss / weight:
        stream.suspect_rows = 0
    elif stream.suspect_rows > max(FIRST_PIECE, _PATIENCE * stream.n_rows) and stream.null_loss:
        stream.forget_model()
    else:
        zeros = np.zeros((len(piece.y), len(stream.theta)))
        stream.null_loss += float(piece.weights @ row_losses(piece.loss, zeros, piece.y))
        stream.null_weight += float(piece.weights.sum())
        stream.suspect_rows += len(piece.y)
