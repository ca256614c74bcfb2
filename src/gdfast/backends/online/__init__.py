"""Learning from a stream of raw rows, without a step to choose or a scaler to fit.

This is averaged SGD in coordinates where the columns are centred, of unit variance and, if they
are few, uncorrelated. The coordinates follow the stream's running moments, and are renewed each
time it has grown by half or a variance has jumped. For least squares those moments are the
curvature itself, so there a Newton step keeps the model at the optimum of all the rows so far.

Three safeguards keep SGD near the optimum of all rows when a column changes midway: `jumps`
deals with the moment of the change, `history` with the rows before it, and `far_out` with single
values. `summary`, `prior` and `fallback` deal with a start from `fit`. `divergence` is the last
resort.
"""

import math
from typing import NamedTuple

from gdfast.arrays import Array
from gdfast.backends.online import (
    averaged_sgd,
    coordinates,
    divergence,
    fallback,
    far_out,
    history,
    jumps,
    least_squares,
    moments,
    prior,
)
from gdfast.backends.online.pieces import Piece, pieces
from gdfast.backends.online.state import Stream
from gdfast.backends.online.summary import Summary, summarize
from gdfast.backends.rows import Rows
from gdfast.kernels.sparse import Csr
from gdfast.losses import BaseLoss, Hinge, Perceptron
from gdfast.penalty import Penalty

__all__ = ["Stream", "Summary", "learn", "summarize"]


def learn(
    before: Stream, rows: Rows, loss: BaseLoss, penalty: Penalty, fit_intercept: bool
) -> tuple[Stream, Array]:
    """The stream after these rows, in order, and its model. `before` stays as it is."""
    rows.check_small_batches()
    # From zero, where the perceptron's loss is least, nothing would set the size of a step.
    loss = Hinge() if isinstance(loss, Perceptron) else loss
    stream = before.copy()
    stream.regroup(loss)
    call = _Call(stream, rows, loss, penalty, fit_intercept)
    exact = loss.quadratic and stream.knows_covariance and not penalty.l1
    for piece in (piece for chunk in rows.in_order() for piece in pieces(chunk, stream)):
        if stream.n_rows == 0 and stream.fitted:
            prior.adopt(stream, piece, loss, penalty, fit_intercept)
        if stream.n_rows == 0 and stream.prior_rows:
            prior.drop_if_refuted(stream, piece, loss)
        if stream.n_rows == 0 and fit_intercept:
            coordinates.anchor(stream, piece, loss)
        if stream.fitted:
            prior.correlate(stream)
        (call.solve if exact else call.descend)(piece)
    if exact:
        return stream, stream.unscaled(stream.average())
    return stream, stream.unscaled(far_out.corrected(stream, history.blended_average(stream)))


class _Call(NamedTuple):
    """One call of `learn`, and what it does with each piece of its rows."""

    stream: Stream
    rows: Rows
    loss: BaseLoss
    penalty: Penalty
    fit_intercept: bool

    def solve(self, piece: Piece) -> None:
        """Recursive least squares."""
        stream = self.stream
        untallied, errors = dict(vars(stream)), moments.tally_errors(stream, piece)
        self._count(piece)
        least_squares.step(stream, untallied, piece, errors, self.penalty.l2, self.fit_intercept)
        if stream.n_rows >= stream.renewal_due or stream.precision.size:
            self._renew(piece, decorrelate=False)
            stream.renewed = stream.past = ()  # They belong with SGD's coordinates.
        stream.advance(len(piece.y))

    def descend(self, piece: Piece) -> None:
        """Averaged SGD, in coordinates that already suit the piece."""
        stream, untallied = self.stream, dict(vars(self.stream))
        center, decorrelate = stream.center, stream.knows_covariance
        if decorrelate:
            moments.tally_products(stream, piece)
        else:
            centered = moments.tally_squares(stream, piece)
        self._count(piece)

        jumped = jumps.detected(stream)
        if jumped and jumps.worth_locating(stream, piece):
            vars(stream).update(untallied)
            for half in piece.halves():
                self.descend(half)
            return
        due = stream.n_rows >= stream.renewal_due or (decorrelate and not stream.precision.size)
        if stream.fallback:
            fallback.review(stream, piece, self.loss, jumped)
        if jumped:
            jumps.adapt(stream, piece, self.loss, self.fit_intercept)
        else:
            history.review(stream, self.fit_intercept)
        divergence.review(stream, piece, self.loss)
        if jumped or due:
            self._renew(piece, decorrelate)
            stream.renewed = (stream.weight, stream.first, stream.second)
            far_out.prune(stream)

        if decorrelate:
            excess = averaged_sgd.batch_steps(stream, piece, self.loss, self.fit_intercept)
        else:
            if stream.center is not center:
                centered, _ = moments.centered_copy(piece, stream.center)
            excess = averaged_sgd.row_steps(stream, centered, piece, self.loss, self.fit_intercept)
        stream.advance(len(piece.y))
        if excess.any():
            far_out.tally(stream, piece, excess, self.loss)

    def _count(self, piece: Piece) -> None:
        """Check a tallied piece, and add it to the totals."""
        if not math.isfinite(self.stream.second.sum() + piece.y.sum()):
            self.rows.check_finite()
            raise ValueError("X or y has values too large to square in float64; rescale them")
        self.stream.n_rows += len(piece.y)
        self.stream.weight += float(piece.weights.sum())

    def _renew(self, piece: Piece, decorrelate: bool) -> None:
        if self.fit_intercept:
            coordinates.recenter(self.stream, sparse=isinstance(piece.X, Csr))
        coordinates.rescale(self.stream, self.penalty, decorrelate)
