"""The rows from before a jump, as a parabola around the model that they gave.

SGD follows the latest rows. After a column has shifted, say, nothing in them holds the scores of
the earlier rows in place. So the two models are averaged with their rows' moments as weights,
which for least squares would give the optimum of all the rows.
"""

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.online.moments import JITTER, diagonal, nonzero
from gdfast.backends.online.state import Past, Stream

#: A fall in variance that chance seldom explains, even in a skewed column.
_FALL = 10.0
#: The rows whose variance is compared with the earlier rows': a share of those, and a least count.
_WINDOW, _SHORTEST_WINDOW = 0.1, 64
#: A past with less than this of the weight, and of each column's scatter, is not worth its cost.
_NEGLIGIBLE_SHARE = 0.05


def set_aside(stream: Stream, theta: Array, columns: Array) -> None:
    """Let `theta`, in the stream's coordinates, stand for the rows up to the last renewal.

    Without a covariance, only the `columns` that changed are held. The others must be free to take
    over what those explained, as a diagonal cannot say how.
    """
    assert stream.renewed
    _, weight, mean, _, scatter = stream.renewed.centered()
    if not stream.knows_covariance:
        held = stream.past.scatter != 0 if stream.past else np.zeros(len(scatter), bool)
        held[columns] = True
        scatter *= held
    w = theta[:, :-1] * stream.scale
    stream.past = Past(weight, mean, scatter, w, theta[:, -1] + w @ (mean - stream.center))


def review(stream: Stream) -> None:
    """Now and then, set the earlier rows aside if a column has since stopped varying."""
    old, columns, past = stream.reviewed, stream.reviewed_columns, stream.past
    old_rows = old.n_rows if old else 0
    if stream.n_rows - old_rows < max(_SHORTEST_WINDOW, _WINDOW * old_rows):
        return
    if old and stream.renewed:
        new = stream.moments.take(columns).centered()
        later = new.plus(old, copies=-1).centered()
        variance = np.maximum(later.second, JITTER * new.second) / later.weight  # Above rounding.
        held = diagonal(past.scatter)[columns] if past else 0.0
        if (fallen := (old.second - held) / old.weight > _FALL * variance).any():
            set_aside(stream, blended_average(stream), columns[fallen])
        elif past:
            share = (held / nonzero(old.second)).max(initial=past.weight / old.weight)
            stream.past = None if share < _NEGLIGIBLE_SHARE else past
    mark(stream)


def mark(stream: Stream) -> None:
    """Note the moments that the next review compares with."""
    stream.reviewed_columns = np.flatnonzero(stream.is_common(slice(None)))
    stream.reviewed = stream.moments.take(stream.reviewed_columns).centered()


def blended_average(stream: Stream) -> Array:
    """SGD's average after a Newton step for the past's parabola, in the stream's coordinates."""
    theta, past = stream.average(), stream.past
    if not (past and stream.renewed):
        return theta
    w, apart = theta[:, :-1] * stream.scale, past.mean - stream.center
    gap = past.scores - theta[:, -1] - w @ apart
    if not stream.knows_covariance:
        return theta + _diagonal_step(stream, past, (past.coefficients - w) * past.scatter, gap)
    weight = stream.renewed.weight  # That behind the precision.
    mean = stream.renewed.first / weight * stream.fit_intercept
    descent = (past.coefficients - w) @ past.scatter + past.weight * np.outer(gap, apart - mean)
    step = (descent * stream.scale) @ stream.precision / weight
    theta[:, :-1] += step
    theta[:, -1] += past.weight / weight * gap * stream.fit_intercept - step @ (stream.scale * mean)
    return theta


def _diagonal_step(stream: Stream, past: Past, descent: Array, gap: Array) -> Array:
    """The Hessian is a diagonal plus the outer products of the earlier and the later rows' means.

    Those say which columns shifted together and, without an intercept, which can stand in for one.
    The Woodbury identity inverts it. The intercept is the last column, and has no scatter.
    """
    _, weight, center, first, second = stream.moments
    roots = np.sqrt([[past.weight], [max(weight - past.weight, JITTER * weight)]])
    earlier = past.weight * np.append(past.mean - center, stream.fit_intercept)
    means = np.array([earlier, np.append(first, weight * stream.fit_intercept) - earlier]) / roots
    floor = np.maximum(past.scatter, JITTER * second)
    within = np.maximum(second - (means[:, :-1] ** 2).sum(axis=0), floor)
    within = np.append(nonzero(within), JITTER * weight)
    step, replies = np.column_stack([descent, 0.0 * gap]) / within, means / within
    misses = np.outer(gap, [roots[0, 0], 0.0]) - step @ means.T
    step += np.linalg.solve(np.eye(2) + replies @ means.T, misses.T).T @ replies
    return step / np.append(stream.scale, 1.0)
