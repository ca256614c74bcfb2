"""The few rows that lie furthest out, kept so that the model goes on answering to them.

One such row can decide a coefficient of the optimum. SGD meets it once, and the rows after it
lead the coefficient back to where that row's loss is enormous. So the model is the minimum of
these rows' own losses plus a parabola, around SGD's average, that stands for all other rows.
"""

from typing import NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.kernels.block import compile_slopes
from gdfast.kernels.proximal import Proximal, proximal_step
from gdfast.losses import BaseLoss
from gdfast.penalty import Penalty
from gdfast.solvers.online.matrices import JITTER, diagonal, nonzero, solve
from gdfast.solvers.online.pieces import Piece, loss_block, row_losses
from gdfast.solvers.online.state import Stream
from gdfast.solvers.online.stored_rows import StoredRows

MOST_ROWS = 16
_FAR_OUT = 6.0  # Standard deviations, which a normal column passes twice in a billion rows.
#: A row is corrected for once its loss is this share of the stream's, and this many rows' worth.
_HARMFUL_SHARE, _HARMFUL_ROWS = 0.005, 20.0
#: The share of such a row that is taken out of the moments. Without the rest, what remained of a
#: sentinel's column would be rounding, and the proximal step would be ill-conditioned.
_REMOVED = 0.99


def threshold(stream: Stream) -> float:
    """The square of a scaled entry beyond which it is far out.

    No entry is more than sqrt(rows) deviations out, so at first the threshold is lower.
    """
    return min(_FAR_OUT**2, stream.n_rows / MOST_ROWS - 1.0)


def keep(stream: Stream, piece: Piece, excess: Array) -> None:
    """Add the piece's far-out rows, those with an `excess` over the threshold, to the kept ones."""
    if excess.max() > stream.least_excess:
        new = StoredRows.of(piece, _largest(excess, above=stream.least_excess))
        stream.kept = tuple(StoredRows(*stream.kept).followed_by(new) if stream.kept else new)
        prune(stream)


def prune(stream: Stream) -> None:
    """Drop all but the kept rows that lie furthest out in the present coordinates."""
    if not stream.kept:
        return
    kept = StoredRows(*stream.kept)
    columns, centered = _centered(stream, kept)
    squares = (centered * stream.scale[columns]) ** 2
    if not stream.knows_covariance:
        squares *= stream.visits[columns] / stream.n_rows
    excess = np.maximum(squares - threshold(stream), 0.0).sum(axis=1)
    rows = _largest(excess, above=0.0)
    stream.least_excess = float(excess[rows[-1]]) if len(rows) == MOST_ROWS else 0.0
    stream.kept = tuple(kept.take(rows)) if rows.size else ()


def _largest(values: Array, above: float) -> Array:
    """The positions of at most `MOST_ROWS` values, the largest first."""
    rows = np.flatnonzero(values > above)
    return rows[np.argsort(-values[rows])[:MOST_ROWS]]


def _centered(stream: Stream, kept: StoredRows) -> tuple[Array, Array]:
    """The columns that the rows bear on, and those columns less the center."""
    used = (stream.center != 0) | stream.knows_covariance
    used[kept.columns] = True
    columns = np.flatnonzero(used)
    return columns, kept.over(columns) - stream.center[columns]


def corrected(
    model: Array, stream: Stream, loss: BaseLoss, penalty: Penalty, fit_intercept: bool
) -> Array:
    """A model in the user's units, moved if a kept row's loss under it is harmful."""
    if not stream.kept or stream.n_rows < 2 * MOST_ROWS:
        return model
    kept, result = StoredRows(*stream.kept), model
    limit = stream.mean_loss() * stream.weight * max(_HARMFUL_SHARE, _HARMFUL_ROWS / stream.n_rows)
    active = np.empty(0, np.intp)
    while True:  # A move for some rows may harm others.
        losses = kept.weights * row_losses(loss, kept.scores(result), kept.y)
        losses[active] = 0.0
        if not losses.max() > limit:
            return result
        active = np.concatenate([active, _largest(losses, above=limit)])
        result = _proximal(model, kept.take(active), stream, loss, penalty, fit_intercept)


def _proximal(
    model: Array,
    rows: StoredRows,
    stream: Stream,
    loss: BaseLoss,
    penalty: Penalty,
    fit_intercept: bool,
) -> Array:
    """The minimum of these rows' losses plus the other rows' parabola around `model`."""
    free = (
        np.count_nonzero(model[:, :-1], axis=0) > 0
        if penalty.l1
        else np.ones(len(stream.center), bool)
    )
    directions = _newton_directions(stream, rows, free, penalty.l2, fit_intercept)
    scores = rows.scores(model)
    problem = Proximal.of(scores, directions.gram, rows.weights)
    proximal_step(problem, compile_slopes(loss), loss_block(scores, rows.y), len(stream.recent))
    moved = model.copy()
    moved[:, directions.columns] -= problem.multipliers @ directions.coefficients
    moved[:, -1] -= problem.multipliers @ directions.intercepts
    return moved


class _Directions(NamedTuple):
    """Each kept row times the inverse of the other rows' Hessian, and its effect on the scores."""

    columns: Array  # Those that move.
    coefficients: Array  # [row, column]
    intercepts: Array
    gram: Array  # [row, row]


def _newton_directions(
    stream: Stream, kept: StoredRows, free: Array, l2: float, fit_intercept: bool
) -> _Directions:
    columns, X = _centered(stream, kept)
    columns, X = columns[free[columns]], X[:, free[columns]]
    removed = _REMOVED * kept.weights
    weighted = removed[:, None] * X

    # The moments without the kept rows, about the mean of the rest.
    weight = stream.weight - removed.sum()
    mean = (stream.first[columns] - weighted.sum(axis=0)) / weight * fit_intercept
    if stream.knows_covariance:
        second = stream.second[np.ix_(columns, columns)] - X.T @ weighted
        second -= weight * np.outer(mean, mean)
    else:
        second = stream.second[columns] - (X * weighted).sum(axis=0) - weight * mean**2
    # Moments that came from a sample may not hold these rows in full.
    squares = np.maximum(diagonal(second), JITTER * stream.squares[columns])
    # The rows behind a starting point are not in the moments, but are taken to be like them.
    curvature = stream.curvature() * stream.steps_done / stream.n_rows
    diagonal(second)[:] = nonzero(squares + stream.weight * l2 / curvature)

    X -= mean
    coefficients = solve(second, X) / curvature if columns.size else X
    at_mean = fit_intercept / (curvature * weight)
    intercepts = at_mean - coefficients @ (stream.center[columns] + mean)
    return _Directions(columns, coefficients, intercepts, coefficients @ X.T + at_mean)
