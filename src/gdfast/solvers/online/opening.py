"""A stream's first rows, which are learnt afresh with each chunk until they make a whole piece.

Moments of a handful of rows make coordinates so wrong that steps in them can do lasting harm.
"""

import numpy as np

from gdfast.solvers.online.pieces import Piece, shortest_piece
from gdfast.solvers.online.state import Stream
from gdfast.solvers.online.stored_rows import StoredRows

_MOST_ROWS = 128  # Relearning costs the square of this.


def remember(stream: Stream, piece: Piece) -> None:
    """Store a blank stream's first piece, if it is short."""
    if len(piece.y) < min(shortest_piece(stream), _MOST_ROWS):
        rows = StoredRows.of(piece, np.arange(len(piece.y)))
        stream.opening = (stream.theta.copy(), stream.steps_done, tuple(rows))


def rewind(stream: Stream, piece: Piece) -> Piece:
    """Return the stream to its starting point, and put the rows since then before the piece."""
    theta, steps_done, rows = stream.opening
    blank = Stream.blank(np.array(theta), steps_done, stream.knows_covariance, len(stream.recent))
    vars(stream).update(vars(blank))
    later = StoredRows.of(piece, np.arange(len(piece.y)))
    return StoredRows(*rows).followed_by(later).as_piece(like=piece)
