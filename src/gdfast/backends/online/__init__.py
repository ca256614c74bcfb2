"""Learning from a stream of raw rows, without a step to choose or a scaler to fit.

This is averaged SGD in coordinates where the columns are centred, of unit variance and, if they
are few, uncorrelated. The coordinates follow the stream's running moments, and are renewed each
time it has grown by half or a variance has jumped. For least squares those moments are the
curvature itself, so there a Newton step keeps the model at the optimum of all the rows so far.

Three safeguards keep SGD near the optimum of all rows when a column changes midway: `jumps`
deals with the moment of the change, `history` with the rows before it, and `far_out` with single
values. `summary` and `prior` deal with a start from `fit`. `restarts` are the last resort.
"""

import math

from gdfast.arrays import Array
from gdfast.backends.online import (
    averaged_sgd,
    coordinates,
    far_out,
    history,
    jumps,
    least_squares,
    prior,
    restarts,
    tally,
)
from gdfast.backends.online.pieces import Piece, pieces
from gdfast.backends.online.state import Stream
from gdfast.backends.online.summary import Summary, summarize
from gdfast.backends.rows import Rows
from gdfast.losses import BaseLoss, Hinge, Perceptron
from gdfast.penalty import Penalty

__all__ = ["Stream", "Summary", "learn", "summarize"]


def learn(
    stream: Stream, rows: Rows, loss: BaseLoss, penalty: Penalty, fit_intercept: bool
) -> tuple[Stream, Array]:
    """Take the stream through these rows, in order. Return it and its model."""
    rows.check_small_batches()
    # From zero, where the perceptron's loss is least, nothing would set the size of a step.
    loss = Hinge() if isinstance(loss, Perceptron) else loss
    stream.regroup(loss)
    stream.fit_intercept = fit_intercept
    exact = loss.quadratic and stream.knows_covariance and not penalty.l1
    for piece in (piece for chunk in rows.in_order() for piece in pieces(chunk, stream, loss)):
        if stream.n_rows == 0:
            prior.begin(stream, piece, penalty)
        if stream.fitted:
            prior.correlate(stream)
        (_solve if exact else _descend)(stream, piece, penalty, rows)
        stream.steps_done += len(piece.y)
    theta = (
        stream.average() if exact else far_out.corrected(stream, history.blended_average(stream))
    )
    return stream, stream.unscaled(theta, sparsify=True)


def _solve(stream: Stream, piece: Piece, penalty: Penalty, rows: Rows) -> None:
    """Recursive least squares."""
    before, (stream.moments, errors) = stream.moments, tally.with_errors(stream, piece)
    _check_finite(stream, piece, rows)
    least_squares.step(stream, piece, before, errors, penalty.l2)
    if stream.n_rows >= stream.renewal_due or stream.precision.size:
        coordinates.renew(stream, piece, penalty, decorrelate=False)
        stream.renewed = stream.past = None  # They belong with SGD's coordinates.
    stream.age += len(piece.y)


def _descend(stream: Stream, piece: Piece, penalty: Penalty, rows: Rows) -> None:
    """Averaged SGD, in coordinates that already suit the piece."""
    before, decorrelate = stream.moments, stream.knows_covariance
    if decorrelate:
        stream.moments = tally.with_products(before, piece)
    else:
        centered, moments, stored = tally.centered_copy(piece, before.center)
        stream.moments, stream.visits = before.plus(moments), stream.visits + stored
    _check_finite(stream, piece, rows)

    jumped = jumps.detected(stream)
    due = stream.n_rows >= stream.renewal_due or (decorrelate and not stream.precision.size)
    if jumped and decorrelate and stream.fallback and stream.fallback.absurd:
        restarts.fall_back(stream, stream.fallback)
    if jumped:
        jumps.adapt(stream, piece)
    else:
        history.review(stream)
    restarts.fall_back_if_costly(stream, piece)
    restarts.reset_if_diverged(stream, piece)
    if jumped or due:
        coordinates.renew(stream, piece, penalty, decorrelate)
        far_out.prune(stream)

    if decorrelate:
        excess = averaged_sgd.batch_steps(stream, piece)
    else:
        if stream.center is not before.center:
            centered = tally.centered_copy(piece, stream.center)[0]
        excess = averaged_sgd.row_steps(stream, piece, centered)
    stream.age += len(piece.y)
    if excess.any():
        far_out.tally(stream, piece, excess)


def _check_finite(stream: Stream, piece: Piece, rows: Rows) -> None:
    if not math.isfinite(stream.moments.second.sum() + piece.y.sum()):
        rows.check_finite()
        raise ValueError("X or y has values too large to square in float64; rescale them")
