"""The rows behind a starting point, which the stream has not met.

If `fit` left a summary of them, it gives the first moments. Otherwise they stay out of the moments,
and are taken to be like the stream's own rows until those turn unlike each other.
"""

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.online import coordinates, fallback, far_out, history
from gdfast.backends.online.matrices import diagonal, mirrored, outer
from gdfast.backends.online.pieces import FIRST_PIECE, Piece, row_losses, shortest_piece
from gdfast.backends.online.state import Stream
from gdfast.backends.online.summary import Summary
from gdfast.kernels.sparse import Csr
from gdfast.losses import BaseLoss, LogLinkLoss
from gdfast.penalty import Penalty

_ABSURD = 100.0  # Times the loss of scores that ignore X.
_EARLY_MARGIN = 1e4
_PIECES_TO_CORRELATE = 4  # Of the shortest length.
_ALIKE = 2.0  # The most that a column's deviations in two sets of rows differ by.


def adopt(
    stream: Stream, piece: Piece, loss: BaseLoss, penalty: Penalty, fit_intercept: bool
) -> None:
    """Begin with the summary's moments. Columns count as uncorrelated if it does not say."""
    fitted = Summary(*stream.fitted)
    stream.n_rows, stream.weight, stream.prior_rows = fitted.n_rows, fitted.weight, 0
    stream.center = fitted.mean * fit_intercept
    stream.theta[:, -1] += stream.theta[:, :-1] @ stream.center
    move = fitted.mean - stream.center
    stream.first = fitted.weight * move
    stream.second = outer(stream.first, move, like=stream.second)
    if correlated := fitted.scatter.ndim == 2:
        stream.second += mirrored(fitted.scatter)
    else:
        diagonal(stream.second)[:] += fitted.scatter
    stream.recent[:] = np.divide(fitted.errors, len(stream.recent))
    if fit_intercept:
        coordinates.recenter(stream, isinstance(piece.X, Csr))
    stream.visits = np.full(len(move), float(fitted.n_rows))
    if fitted.visits.size:
        np.copyto(stream.visits, fitted.visits, where=stream.center == 0)
    coordinates.rescale(stream, penalty, stream.knows_covariance)
    stream.renewed = (stream.weight, stream.first, stream.second)
    history.mark(stream)
    if fitted.reach.size and isinstance(loss, LogLinkLoss):
        far_out.tally_extremes(stream, fitted.reach + (fitted.mean - stream.center), loss)
    fallback.prepare(stream, piece, fitted.score_unit, fit_intercept)
    if correlated or not stream.knows_covariance:
        stream.fitted = ()


def correlate(stream: Stream) -> None:
    """Once the stream's own rows show correlations, let the summary's rows have the same.

    Or else those would hold the difference of two near copies still for good.
    """
    fitted = Summary(*stream.fitted)
    if stream.n_rows - fitted.n_rows < _PIECES_TO_CORRELATE * shortest_piece(stream):
        return
    own_weight, move = stream.weight - fitted.weight, stream.first / stream.weight
    apart = stream.center - fitted.mean + move
    own = stream.second - np.outer(stream.first, move) - np.diag(fitted.scatter)
    own -= np.outer(apart, apart) * np.divide(fitted.weight * stream.weight, own_weight)
    factors = np.sqrt(fitted.scatter / own.diagonal())
    ratios = factors * np.sqrt(own_weight / fitted.weight)
    factors[~(np.maximum(ratios, 1 / ratios) < _ALIKE)] = 0.0
    products = np.nan_to_num(own) * np.outer(factors, factors)
    np.fill_diagonal(products, 0.0)
    stream.second, stream.fitted, stream.renewal_due = stream.second + products, (), stream.n_rows
    if stream.renewed:
        stream.renewed = (*stream.renewed[:-1], stream.renewed[-1] + products)
    if stream.past:
        past = history.Past(*stream.past)
        stream.past = tuple(past._replace(scatter=past.scatter + products))


def drop_if_refuted(stream: Stream, piece: Piece, loss: BaseLoss) -> None:
    """Give up a starting point that is absurd on the first piece, as steps would take too long."""
    scores = piece.matrix() @ stream.theta[:, :-1].T + stream.theta[:, -1]
    constant = np.broadcast_to(loss.constant_score(piece.y), scores.shape)
    start, blind = (piece.weights @ row_losses(loss, z, piece.y) for z in (scores, constant))
    if len(piece.y) >= FIRST_PIECE and start > _ABSURD * blind > 0.0:
        stream.forget_model()


def margin(stream: Stream, piece: Piece) -> float:
    """A factor on the usual loss. It keeps noise in the first rows from undoing the prior."""
    early = stream.prior_rows and stream.n_rows - len(piece.y) < shortest_piece(stream)
    return _EARLY_MARGIN if early else 1.0


def absorb(stream: Stream, weight: float, first: Array, second: Array) -> float:
    """Add the prior rows to the moments, as like these sums from before a change.

    Return the factor by which that multiplies the sums.
    """
    growth = 1.0 + stream.prior_rows / stream.n_rows
    copies = (growth - 1.0) * stream.weight / weight
    stream.first, stream.second = stream.first + copies * first, stream.second + copies * second
    stream.weight, stream.visits = growth * stream.weight, growth * stream.visits
    stream.n_rows, stream.prior_rows = stream.n_rows + stream.prior_rows, 0
    stream.reviewed = ()
    return 1.0 + copies
