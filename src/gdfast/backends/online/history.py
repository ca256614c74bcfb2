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
    move = stream.renewed.first / stream.renewed.weight * stream.fit_intercept
    _, weight, mean, _, scatter = stream.renewed.moved(move)
    if not stream.knows_covariance:
        held = stream.past.scatter != 0 if stream.past else np.zeros(len(scatter), bool)
        held[columns] = True
        scatter *= held
    w = theta[:, :-1] * stream.scale
    stream.past = Past(weight, mean, scatter, w, theta[:, -1] + w @ move)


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
    w = theta[:, :-1] * stream.scale
    gap = past.scores - theta[:, -1] - w @ (past.mean - stream.center)
    moments = stream.renewed if stream.knows_covariance else stream.moments  # The precision's.
    weight, mean = moments.weight, moments.first / moments.weight * stream.fit_intercept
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
        total = moments.second - weight * mean**2
        within = nonzero(np.maximum(total - between**2, np.maximum(past.scatter, JITTER * total)))
        step, reply = descent / within, between / within
        step -= np.outer(step @ between, reply) / (1.0 + between @ reply)
    theta[:, :-1] += step / stream.scale
    theta[:, -1] += past.weight / weight * gap - step @ mean
    return theta
