"""Far-out values, whose leverage holds their columns' coefficients down.

One such value can decide a coefficient of the optimum. SGD meets it once, and the rows after it
lead the coefficient back to where that row's loss is enormous. So a column that has had any keeps
the derivative of those rows' total loss, tabulated over its coefficient. The model's coefficient
is held to where that balances the parabola which stands for the other rows.

The table is a sum, like the moments: no row is kept, as a stored model would give it away.
"""

import numpy as np
from scipy import special

from gdfast.arrays import Array
from gdfast.backends.online import history
from gdfast.backends.online.moments import solve
from gdfast.backends.online.pieces import Piece, evaluated, row_losses
from gdfast.backends.online.state import SlopeTables, Stream
from gdfast.kernels import online as kernels
from gdfast.kernels.block import SLOPE
from gdfast.losses import BaseLoss, LogLoss, Multinomial

_FAR_OUT = 6.0  # Standard deviations, which a normal column passes twice in a billion rows.
#: No value is over sqrt(rows) deviations out, so in a short stream this share of its column's
#: scatter makes it far out. It must still stand out by this many deviations.
_LEVERAGE, _NEAREST = 0.25, 3.0
_MOST_COLUMNS = 64  # With a table. It also bounds the values tabulated for a piece.
_ORDINARY = 20.0  # Typical rows' losses. Noise seldom costs one row more.
_STEEPEST = 1e100  # Stands in for a slope that overflowed, and leaves room for sums.
#: What a table's coefficients add to the score of the furthest value, in typical errors. The grid
#: is fine because an exponential loss changes much between two points.
_RATIO = 2.0**0.25
_HALF_GRID = _RATIO ** np.arange(-12, 52)
_GRID = np.concatenate([-_HALF_GRID[::-1], [0.0], _HALF_GRID])


def threshold(stream: Stream) -> float:
    """The square of a scaled entry beyond which it is far out."""
    return min(_FAR_OUT**2, max(_LEVERAGE * stream.n_rows, _NEAREST**2))


def tally(stream: Stream, piece: Piece, excess: Array) -> None:
    """Add the far-out values of the rows with the most `excess` to their columns' tables."""
    rows = np.flatnonzero(excess)
    rows = rows[np.argsort(-excess[rows])[:_MOST_COLUMNS]]
    columns, X = piece.centered_rows(rows, stream.center)
    squares = _squared_deviations(stream, columns, X)
    far = squares > threshold(stream)
    theta, y = history.blended_average(stream), piece.y[rows]
    w = (theta[:, columns] * stream.scale[columns]).T
    # Each value is tabulated as if its row had no other far-out one, as sentinels must each be
    # harmless whatever becomes of the rest. That would wrong values that explain a target together.
    scores = np.where(far, 0.0, X) @ w + theta[:, -1]
    together = far.sum(axis=1) > 1
    far[together & (row_losses(piece.loss, scores, y) > _ORDINARY * stream.mean_loss())] = False
    i, j = _furthest(squares, far)
    values = piece._replace(X=X[i, j], y=y[i], weights=piece.weights[rows[i]])
    _tabulate(stream, columns[j], values, scores[i])


def tally_extremes(stream: Stream, extremes: Array, loss: BaseLoss) -> None:
    """Add centred extremes[side, column] of unknown rows, as if the model were right about them."""
    squares = _squared_deviations(stream, np.arange(len(stream.center)), extremes)
    sides, columns = _furthest(squares, squares > threshold(stream))
    x, scores = extremes[sides, columns], np.tile(stream.theta[:, -1], (len(sides), 1))
    y = loss.mean(scores + (stream.theta[:, columns] * stream.scale[columns] * x).T)
    weights = np.full(len(x), stream.moments.weight / stream.n_rows)
    _tabulate(stream, columns, Piece(x, y, weights, loss, 1), scores)


def _furthest(squares: Array, far: Array) -> Array:
    """The rows and columns of as many of the `far` entries as there is room for."""
    return np.array(np.nonzero(far))[:, np.argsort(-squares[far])[:_MOST_COLUMNS]]


def rounded(x: Array) -> Array:
    """Away from zero to the grid, which gives no value away."""
    return np.sign(x) * _RATIO ** np.ceil(np.log(np.abs(x)) / np.log(_RATIO))


def _tabulate(stream: Stream, columns: Array, values: Piece, scores: Array) -> None:
    """Add a centred value for each of these columns, from rows that have `scores` without it."""
    if not columns.size:
        return
    x, y, weights, loss, _ = values
    tables, at = _with_room(stream, columns, x)
    slopes = _slopes(loss, scores, y, np.outer(x * tables.units[at], _GRID))
    np.add.at(tables.slopes, at, (weights * x)[:, None, None] * slopes)
    np.add.at(tables.squares, at, weights * x**2)
    stream.tables = tables
    prune(stream)


def prune(stream: Stream) -> None:
    """Keep the tables whose values lie furthest out in the present coordinates."""
    if tables := stream.tables:
        squares = _squared_deviations(stream, tables.columns, tables.extent)
        kept = np.argsort(-squares)[:_MOST_COLUMNS]
        kept = kept[squares[kept] > threshold(stream)]
        stream.tables = SlopeTables(*(field[kept] for field in tables)) if kept.size else None


def _squared_deviations(stream: Stream, columns: Array, centered: Array) -> Array:
    """See `kernels.online.Pace.visits`."""
    often = 1.0 if stream.knows_covariance else stream.visits[columns] / stream.n_rows
    return (centered * stream.scale[columns]) ** 2 * often


def _with_room(stream: Stream, columns: Array, x: Array) -> tuple[SlopeTables, Array]:
    """A copy of the tables that suits these values of these columns, and where each belongs."""
    old = stream.tables
    every = np.union1d(columns, old.columns) if old else np.unique(columns)
    at, (extent, squares) = every.searchsorted(columns), np.zeros((2, len(every)))
    np.maximum.at(extent, at, rounded(np.abs(x)))
    slopes = np.zeros((len(every), len(stream.theta), len(_GRID)))
    tables = SlopeTables(every, extent, squares, stream.score_error() / extent, slopes)
    if old:
        was = every.searchsorted(old.columns)
        finer = np.maximum(extent[was] / old.extent, 1.0)
        extent[was], squares[was], slopes[was] = old.extent * finer, old.squares, old.slopes
        tables.units[was] = old.units / finer
        for k in np.flatnonzero(finer > 1.0):
            slopes[was[k]] = [np.interp(_GRID / finer[k], _GRID, s) for s in old.slopes[k]]
    return tables, at


def _slopes(loss: BaseLoss, scores: Array, y: Array, moves: Array) -> Array:
    """The loss's slopes[row, output, point] when one of scores[row] moves by moves[row, point]."""
    n_rows, n_outputs = scores.shape
    if isinstance(loss, Multinomial):  # In one score, it is the log loss of that class's odds.
        total = special.logsumexp(scores, axis=1, keepdims=True)
        rest = np.log(np.maximum(-np.expm1(scores - total), np.finfo(float).eps))
        loss, scores, y = LogLoss(), scores - total - rest, 1.0 * (y == np.arange(n_outputs))
    moved = (scores[:, :, None] + moves[:, None]).reshape(-1, 1)
    slopes = evaluated(loss, moved, np.repeat(y, len(_GRID))[:, None])[SLOPE]
    return np.nan_to_num(slopes).clip(-_STEEPEST, _STEEPEST).reshape(n_rows, n_outputs, -1)


def corrected(stream: Stream, theta: Array) -> Array:
    """Parameters in the stream's coordinates, moved as far as the far-out values demand."""
    tables, precision = stream.tables, stream.precision
    if not tables:
        return theta
    columns, scale = tables.columns, stream.scale[tables.columns]
    # The other rows' scatter, less what other columns can take over.
    scatter = np.maximum(stream.moments.squares[columns] - tables.squares, 0.0)
    if precision.size:
        scatter /= precision[columns, columns]
    stiffness = stream.curvature() / stream.known_share * scatter
    scaled, bounds = theta.take(columns, axis=1), np.empty((2, len(theta), len(columns)))
    if not kernels.bracket(scaled * scale, stiffness, tables.units, _GRID, tables.slopes, bounds):
        return theta

    theta, (low, high) = theta.copy(), bounds / scale
    if not precision.size:
        theta[:, columns] = scaled.clip(low, high)
        return theta
    for w, lowest, highest in zip(theta[:, :-1], low, high, strict=True):
        held = np.zeros(len(columns), bool)
        # Correlated columns make up for those that are held, which may take them out of bounds.
        while ((moves := w[columns].clip(lowest, highest) - w[columns]) != 0)[~held].any():
            held |= moves != 0
            lines = precision[columns[held]]
            w += solve(lines[:, columns[held]].copy(), moves[held]) @ lines
    return theta
