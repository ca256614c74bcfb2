"""What `fit` leaves of its rows, so that a stream can go on as if it had met them itself.

Most fits are never continued, so it must cost them little: of many rows it reads only a sample.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gdfast.arrays import Array, inner, scattered
from gdfast.backends.online import far_out
from gdfast.backends.online.moments import ColumnMoments, diagonal, mirrored
from gdfast.backends.online.pieces import leading_row
from gdfast.backends.online.state import COMMON_VISITS
from gdfast.backends.rows import HostRows
from gdfast.backends.sums import MomentsRequest, Sums
from gdfast.losses import BaseLoss, BinaryLoss, LogLinkLoss, Multinomial, SquaredError
from gdfast.penalty import Penalty

_SAMPLE = 1024
_FEW_ENTRIES = 1 << 17  # Reading this many costs no more than drawing a sample.
_MOST_CORRELATED = 64  # The products of more columns would outweigh the model.
_SIGNIFICANT = 6.0  # Standard errors of a sample's gradient, which chance does not reach.
_FALSE_ALARMS = 0.01  # The share of fits to pure noise that have a coefficient tiny by chance.
#: Beside this the loss's curvature vanishes, so the pass for the loss gives plain moments too.
_DAMPING = 2.0**80
_NONE = np.empty(0)


class Summary(NamedTuple):
    n_rows: int
    weight: float
    mean: Array
    scatter: Array  # Weighted sums about the mean: of squares, or a lower triangle of products.
    visits: Array  # For sparse rows, those that store each column.
    #: Under an exponential loss, how far below and above the mean the values go, rounded outward.
    extremes: Array
    #: The targets' deviation, or 1 where scores are logarithms or margins.
    score_unit: float
    sampled: bool
    #: The mean loss and the mean squared slope, each summed over the outputs.
    errors: tuple[float, float] = (0.0, 0.0)

    def moments(self, full: bool) -> ColumnMoments:
        """With products if `full`. Those that were not measured are zero."""
        second = self.scatter
        if full:
            second = mirrored(second) if second.ndim == 2 else np.diag(second)
        return ColumnMoments(self.n_rows, self.weight, self.mean, np.zeros(len(second)), second)

    def by_column(self, function: Callable[[Array], Array]) -> "Summary":
        """With a function of each array that has an entry for each column, and no products."""
        arrays = self.mean, self.scatter, self.visits, self.extremes
        mean, scatter, visits, extremes = (function(each) if each.size else each for each in arrays)
        return self._replace(mean=mean, scatter=scatter, visits=visits, extremes=extremes)


def summarize(
    rows: HostRows, theta: Array, loss: BaseLoss, penalty: Penalty, earlier: Summary | None
) -> Summary:
    """`theta` is the optimum. `earlier` is the summary from other outputs of the same rows."""
    part, places = rows.compacted()
    if places is None or part.n_columns <= _MOST_CORRELATED:
        return _summarize(rows, theta, loss, penalty, earlier)
    used = places[:-1]
    earlier = earlier and earlier.by_column(lambda values: values[..., used])
    summary = _summarize(part, theta[:, places], loss, penalty, earlier)
    return summary.by_column(lambda values: scattered(values, used, rows.n_columns))


def _summarize(
    rows: HostRows, theta: Array, loss: BaseLoss, penalty: Penalty, earlier: Summary | None
) -> Summary:
    n_rows = rows.weights.n_rows
    few = n_rows <= max(2 * _SAMPLE, _FEW_ENTRIES / max(rows.matrix.row_entries, 1))
    sample = rows.sample(n_rows if few else _SAMPLE)
    summary, sums = (
        (earlier, sample.sums(loss, theta)) if earlier else _read(sample, rows, loss, theta)
    )
    (value, square), weight = summary.errors, sample.weights.total
    errors = (value + sums.loss / weight, square + sums.squared_slope / weight)
    if summary.sampled and _misses_rows(sample, sums, summary, theta, penalty):
        summary, _ = _read(rows.in_memory(), rows, loss, theta)
    return summary._replace(errors=errors)


def _read(sample: HostRows, rows: HostRows, loss: BaseLoss, theta: Array) -> tuple[Summary, Sums]:
    """In one pass, the sample's moments scaled up to all rows, and its sums at `theta`."""
    X, sparse, n = sample.matrix.X, sample.matrix.is_sparse, rows.n_columns
    (n_rows, total, _), count = rows.weights, sample.weights.n_rows
    center = leading_row(sample.matrix.layout if sparse else X)
    visits = np.bincount(X.indices[: X.nnz], minlength=n) * (n_rows / count) if sparse else _NONE
    if sparse:  # Centring fills a column in, and only a full one can lose digits without it.
        center *= 2 * visits > n_rows
    request = MomentsRequest(center, n <= _MOST_CORRELATED, damping=_DAMPING)
    if len(theta) == 1:
        sums = with_moments = sample.sums(loss, theta, request)
    else:  # Many outputs are far quicker in a pass of their own.
        with_moments = sample.select_target(0).sums(SquaredError(), 0 * theta[:1], request)
        sums = sample.sums(loss, theta)
    assert with_moments.moments
    first, second = (part[0] / with_moments.moments.first[0, -1] for part in with_moments.moments)
    move = first[:-1]
    scatter = total * (second - (move[:, None] if second.ndim == 2 else move) * move)
    mean, extremes = center + move, _NONE
    if isinstance(loss, LogLinkLoss):
        ends = [end.toarray().ravel() if sparse else end for end in (X.min(0), X.max(0))]
        extremes = far_out.rounded(ends - mean)
    unit = 1.0
    if not isinstance(loss, BinaryLoss | Multinomial | LogLinkLoss):
        deviations = sample.y - sample.y.sum(axis=0) / count
        unit = math.sqrt(inner(deviations, deviations) / deviations.size)
    return Summary(n_rows, total, mean, scatter, visits, extremes, unit, count < n_rows), sums


def _misses_rows(
    sample: HostRows, sums: Sums, summary: Summary, theta: Array, penalty: Penalty
) -> bool:
    """Whether far-out values outside the sample seem to hold a coefficient down.

    Then the sample's gradient for that coefficient is far from zero or, if its column is of no use,
    the coefficient is far smaller than noise would make it.
    """
    count, weight = len(sample.y), sample.weights.total
    squares = diagonal(summary.scatter)
    visits = summary.visits * (count / summary.n_rows) if summary.visits.size else count
    columns = np.flatnonzero((visits >= COMMON_VISITS[0]) & (squares > 0))
    if not (columns.size and sums.loss * sums.squared_slope > 0):
        return False
    w, variance = theta[:, columns], squares[columns] / summary.weight
    slopes = (sums.gradient[:, columns] - sums.gradient[:, -1:] * summary.mean[columns]) / weight
    noise = np.sqrt(variance * sums.squared_slope / weight)  # In one row's gradient.
    steepest = np.abs(penalty.steepest(w, slopes + penalty.l2 * w)) * np.sqrt(count)
    stiffness = variance * sums.squared_slope / (2 * sums.loss) + penalty.l2
    size = np.where(w == 0, np.inf, np.abs(w) * stiffness) * np.sqrt(summary.n_rows)
    return bool(((steepest > _SIGNIFICANT * noise) | (size < _FALSE_ALARMS / w.size * noise)).any())
