"""The rows behind a starting point, which the stream has not met.

If `fit` left a summary of them, it gives the first moments. Otherwise they stay out of the moments,
and are taken to be like the stream's own rows until those turn unlike each other.
"""

import numpy as np

from gdfast.backends.online import coordinates, far_out, history, restarts
from gdfast.backends.online.moments import ColumnMoments
from gdfast.backends.online.pieces import FIRST_PIECE, Piece, leading_row, shortest_piece
from gdfast.backends.online.state import Stream
from gdfast.backends.online.summary import Summary
from gdfast.losses import LogLinkLoss
from gdfast.penalty import Penalty

_ABSURD = 100.0  # Times the loss of scores that ignore X.
_EARLY_MARGIN = 1e4
_PIECES_TO_CORRELATE = 4  # Of the shortest length.
_ALIKE = 2.0  # The most that a column's deviations in two sets of rows differ by.


def begin(stream: Stream, piece: Piece, penalty: Penalty) -> None:
    """Choose the first moments, and give up a starting point that is absurd on the first piece."""
    if stream.fitted:
        return _adopt(stream, piece, penalty)
    constant = np.zeros_like(stream.theta)
    constant[:, -1] = piece.loss.constant_score(piece.y)
    if stream.prior_rows and len(piece.y) >= FIRST_PIECE:
        start, blind = (piece.total_loss(piece.scores(w)) for w in (stream.theta, constant))
        if start > _ABSURD * blind > 0.0:
            stream.forget_model()
    if stream.fit_intercept:  # Centre on the first row, so that no offset swamps the moments.
        stream.begin_with(stream.moments._replace(center=leading_row(piece.X)))
        if stream.age == 0 and not stream.theta.any():
            stream.theta = constant


def _adopt(stream: Stream, piece: Piece, penalty: Penalty) -> None:
    """Begin with the summary's moments. Columns count as uncorrelated if it does not say."""
    fitted = Summary(*stream.fitted)
    moments = fitted.moments(stream.knows_covariance)
    stream.begin_with(moments if stream.fit_intercept else moments.moved(-fitted.mean))
    stream.prior_rows, stream.recent[:] = 0, np.divide(fitted.errors, len(stream.recent))
    stream.visits = fitted.visits if fitted.visits.size else stream.visits + fitted.n_rows
    coordinates.renew(stream, piece, penalty, stream.knows_covariance)
    history.mark(stream)
    if fitted.extremes.size and isinstance(piece.loss, LogLinkLoss):
        far_out.tally_extremes(stream, fitted.extremes + (fitted.mean - stream.center), piece.loss)
    restarts.prepare_fallback(stream, piece, fitted)
    if fitted.scatter.ndim == 2 or not stream.knows_covariance:
        stream.fitted = ()


def correlate(stream: Stream) -> None:
    """Once the stream's own rows show correlations, let the summary's rows have the same.

    Or else those would hold the difference of two near copies still for good.
    """
    fitted = Summary(*stream.fitted)
    if stream.n_rows - fitted.n_rows < _PIECES_TO_CORRELATE * shortest_piece(stream):
        return
    own = stream.moments.plus(fitted.moments(full=True), copies=-1).centered()
    factors = np.sqrt(fitted.scatter / own.squares)
    ratios = factors * np.sqrt(own.weight / fitted.weight)
    factors[~(np.maximum(ratios, 1 / ratios) < _ALIKE)] = 0.0
    products = np.nan_to_num(own.second) * np.outer(factors, factors)
    np.fill_diagonal(products, 0.0)
    stream.moments = stream.moments._replace(second=stream.moments.second + products)
    stream.fitted, stream.renewal_due = (), stream.n_rows
    if stream.renewed:
        stream.renewed = stream.renewed._replace(second=stream.renewed.second + products)
    if stream.past:
        stream.past = stream.past._replace(scatter=stream.past.scatter + products)


def margin(stream: Stream, piece: Piece) -> float:
    """A factor on the usual loss. It keeps noise in the first rows from undoing the prior."""
    early = stream.prior_rows and stream.n_rows - len(piece.y) < shortest_piece(stream)
    return _EARLY_MARGIN if early else 1.0


def absorb(stream: Stream, before: ColumnMoments) -> ColumnMoments:
    """Add the prior rows, as like those `before` a change, to the moments and to `before`."""
    copies, stream.visits = stream.prior_rows / before.n_rows, stream.visits / stream.known_share
    stream.moments = stream.moments.plus(before, copies)
    stream.prior_rows, stream.reviewed = 0, None
    return before.plus(before, copies)
