"""The rows from before a jump, as a parabola around the model that they gave.

SGD follows the latest rows. After a column has shifted, say, nothing in them holds the scores of
the earlier rows in place. So the two models are averaged with their rows' moments as weights,
which for least squares would give the optimum of all the rows.
"""

from typing import NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.online.matrices import JITTER, diagonal, nonzero, outer
from gdfast.backends.online.state import Stream

#: A fall in variance that chance seldom explains, even in a skewed column.
_FALL = 10.0
#: The rows whose variance is compared with the earlier rows': a share of those, and a least count.
_WINDOW, _SHORTEST_WINDOW = 0.1, 64
#: A past with less than this of the weight, and of each column's scatter, is not worth its cost.
_NEGLIGIBLE_SHARE = 0.05


class Past(NamedTuple):
    """In the user's units, which renewals leave alone."""

    weight: float
    mean: Array  # Zero without an intercept.
    scatter: Array  # Like `Stream.second`, about the mean.
    coefficients: Array
    scores: Array  # At the mean.
    intercept: bool


def set_aside(stream: Stream, theta: Array, columns: Array, fit_intercept: bool) -> None:
    """Let `theta`, in the stream's coordinates, stand for the rows up to the last renewal.

    Without a covariance, only the `columns` that changed are held. The others must be free to take
    over what those explained, as a diagonal cannot say how.
    """
    weight, first, second = stream.renewed
    move, w = first / weight * fit_intercept, theta[:, :-1] * stream.scale
    scatter = second - weight * outer(move, move, like=second)
    if not stream.knows_covariance:
        held = Past(*stream.past).scatter != 0 if stream.past else np.zeros(len(scatter), bool)
        held[columns] = True
        scatter *= held
    stream.past = (weight, stream.center + move, scatter, w, theta[:, -1] + w @ move, fit_intercept)


class _Summary(NamedTuple):
    """Some columns' moments, about their means."""

    n_rows: int
    weight: float
    columns: Array
    mean: Array
    scatter: Array

    @classmethod
    def of(cls, stream: Stream, columns: Array) -> "_Summary":
        move = stream.first[columns] / stream.weight
        scatter = stream.squares[columns] - stream.weight * move**2
        return cls(stream.n_rows, stream.weight, columns, stream.center[columns] + move, scatter)


def review(stream: Stream, fit_intercept: bool) -> None:
    """Now and then, set the earlier rows aside if a column has since stopped varying."""
    old_rows = stream.reviewed[0] if stream.reviewed else 0
    if stream.n_rows - old_rows < max(_SHORTEST_WINDOW, _WINDOW * old_rows):
        return
    if stream.reviewed and stream.renewed:
        old = _Summary(*stream.reviewed)
        past = Past(*stream.past) if stream.past else None
        held = diagonal(past.scatter)[old.columns] if past else 0.0
        later = _variance_since(old, _Summary.of(stream, old.columns))
        if (fallen := (old.scatter - held) / old.weight > _FALL * later).any():
            set_aside(stream, blended_average(stream), old.columns[fallen], fit_intercept)
        elif past and _largest_share(past, old) < _NEGLIGIBLE_SHARE:
            stream.past = ()
    mark(stream)


def mark(stream: Stream) -> None:
    """Note the moments that the next review compares with."""
    stream.reviewed = tuple(_Summary.of(stream, np.flatnonzero(stream.is_common(slice(None)))))


def _largest_share(past: Past, summary: _Summary) -> float:
    shares = diagonal(past.scatter)[summary.columns] / nonzero(summary.scatter)
    return shares.max(initial=past.weight / summary.weight)


def _variance_since(old: _Summary, new: _Summary) -> Array:
    """That of the rows between two summaries, or the least that rounding leaves visible."""
    weight = new.weight - old.weight
    between = (new.mean - old.mean) ** 2 * np.divide(old.weight * new.weight, weight)
    return np.maximum(new.scatter - old.scatter - between, JITTER * new.scatter) / weight


def blended_average(stream: Stream) -> Array:
    """SGD's average after a Newton step for the past's parabola, in the stream's coordinates."""
    theta = stream.average()
    if not stream.past:
        return theta
    past, w = Past(*stream.past), theta[:, :-1] * stream.scale
    gap = past.scores - theta[:, -1] - w @ (past.mean - stream.center)
    if stream.knows_covariance:
        weight, first, _ = stream.renewed  # Those of the precision.
    else:
        weight, first = stream.weight, stream.first
    mean = first / weight * past.intercept
    apart = past.mean - stream.center - mean
    descent = past.weight * np.outer(gap, apart)

    if stream.knows_covariance:
        descent += (past.coefficients - w) @ past.scatter
        step = (descent * stream.scale) @ stream.precision * (stream.scale / weight)
    else:
        descent += (past.coefficients - w) * past.scatter
        # Columns that shift together are correlated, so the scatter between the two means joins
        # the diagonal as a matrix of rank one, for the Sherman-Morrison formula.
        between = apart * np.sqrt(past.weight * weight / max(weight - past.weight, JITTER * weight))
        total = stream.second - weight * mean**2
        within = nonzero(np.maximum(total - between**2, np.maximum(past.scatter, JITTER * total)))
        step, reply = descent / within, between / within
        step -= np.outer(step @ between, reply) / (1.0 + between @ reply)
    theta[:, :-1] += step / stream.scale
    theta[:, -1] += past.weight / weight * gap - step @ mean
    return theta
