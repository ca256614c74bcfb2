"""The rows behind a starting point, such as `fit`'s, which are not in the moments.

They are taken to be like the stream's own, until its rows turn unlike each other.
"""

import numpy as np

from gdfast.arrays import Array
from gdfast.losses import BaseLoss
from gdfast.solvers.online.pieces import FIRST_PIECE, Piece, row_losses, shortest_piece
from gdfast.solvers.online.state import Stream

_ABSURD = 100.0  # Times the loss of scores that ignore X.
_EARLY_MARGIN = 1e4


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
