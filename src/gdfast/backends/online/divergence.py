"""Starting afresh once the model is far worse than none.

The step follows the recent loss and slope, so SGD cannot find its own way back. After an
exponential has blown up the step collapses, and under a bounded slope it feeds on the loss.
"""

import numpy as np

from gdfast.backends.online.pieces import FIRST_PIECE, Piece, row_losses
from gdfast.backends.online.state import Stream
from gdfast.losses import BaseLoss

_DIVERGED = 4.0  # Times the loss of scores of zero. The noise of long steps stays below this.
#: The share of the stream for which that must last. Rare large targets can mislead a short sample.
_PATIENCE = 0.1


def review(stream: Stream, piece: Piece, loss: BaseLoss) -> None:
    """The loss of zero scores is sampled only while the model seems to have diverged."""
    weight = stream.null_weight
    if weight and stream.mean_loss() <= _DIVERGED * stream.null_loss / weight:
        stream.suspect_rows = 0
    elif stream.suspect_rows > max(FIRST_PIECE, _PATIENCE * stream.n_rows) and stream.null_loss:
        stream.forget_model()
    else:
        zeros = np.zeros((len(piece.y), len(stream.theta)))
        stream.null_loss += float(piece.weights @ row_losses(loss, zeros, piece.y))
        stream.null_weight += float(piece.weights.sum())
        stream.suspect_rows += len(piece.y)
