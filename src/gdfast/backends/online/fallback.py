"""A plainer model to fall back on, if `fit`'s rests on huge coefficients.

The optimum may have some that SGD never finds: those of near copies, which cancel, or that of a
column whose sentinels all lay on their labels' side. When the copies part, or a sentinel falls on
the other side, steps could not undo them.
"""

import numpy as np
from scipy import sparse

from gdfast.arrays import Array
from gdfast.backends.online import history
from gdfast.backends.online.pieces import FIRST_PIECE, Piece, row_losses
from gdfast.backends.online.state import Stream
from gdfast.losses import BaseLoss

_HUGE = 2.0  # What a deviation of the column adds to a score, in the scores' natural unit.
_ABSURD = 100.0  # At a jump, so large a coefficient would spill over into correlated columns.


def prepare(stream: Stream, piece: Piece, score_unit: float, fit_intercept: bool) -> None:
    """The fallback drops the huge coefficients. An offset keeps the scores of typical values."""
    huge = np.flatnonzero((np.abs(stream.theta[:, :-1]) > _HUGE * score_unit).any(axis=0))
    if huge.size:
        X = piece.matrix()[:FIRST_PIECE, huge]
        typical = np.median(X.toarray() if sparse.issparse(X) else X, axis=0) * fit_intercept
        offset = (stream.theta[:, huge] * stream.scale[huge]) @ typical
        stream.fallback = (huge, offset, score_unit, np.zeros(3))


def review(stream: Stream, piece: Piece, loss: BaseLoss, jumped: bool) -> None:
    """Fall back once the stream's rows have cost the model more than all rows cost the fallback."""
    huge, offset, unit, totals = stream.fallback

    def drop(w: Array, scores: Array, at: Array) -> tuple[Array, Array]:
        """From coefficients in the user's units, and their scores at a point."""
        kept = w.copy()
        kept[:, huge] = 0.0
        return kept, scores + offset - w[:, huge] @ at[huge]

    average, X = stream.average(), piece.matrix()
    model = average[:, :-1] * stream.scale, average[:, -1]
    plain = drop(*model, stream.center)
    losses = [
        row_losses(loss, X @ w.T + (scores - w @ stream.center), piece.y)
        for w, scores in (model, plain)
    ]
    weight, ours, theirs = totals = totals + np.append(piece.weights.sum(), losses @ piece.weights)
    stream.fallback = (huge, offset, unit, totals)
    costly = ours > theirs + stream.weight * max(theirs / weight, stream.mean_loss())
    spills = jumped and stream.knows_covariance and np.abs(average[:, huge]).max() > _ABSURD * unit
    if not (costly or spills):
        return

    stream.theta = np.column_stack([plain[0] / stream.scale, plain[1]])
    stream.lag, stream.fallback = np.zeros_like(average), ()
    stream.restart_average()
    if stream.past:
        past = history.Past(*stream.past)
        w, scores = drop(past.coefficients, past.scores, past.mean)
        stream.past = tuple(past._replace(coefficients=w, scores=scores))
