"""Steps of the online rule. Parameters are for centred columns, each times its `Pace.scale`."""

import math
from typing import Any, NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.jit.formulas import Compiled
from gdfast.jit.policy import inline, inline_reduction, kernel
from gdfast.jit.simd import get, put
from gdfast.kernels.block import SCORE, SLOPE, TARGET, VALUE, WEIGHT, apply
from gdfast.kernels.dense import RowMajor
from gdfast.kernels.fused import Data
from gdfast.kernels.selection import Consecutive
from gdfast.kernels.sparse import Csr

#: The first t iterates have a total weight of t to this power in the average, so early ones fade.
AVERAGING_POWER = 3
#: Averaging removes the noise of long steps, but nothing makes up for short ones.
_RATE_FACTOR = 3.0
_FORGETTING = 4.0
_OUTLIER = 100.0
_STRIDE = 0.25  # The share of a Newton step that one batch may take.
_LONGEST_BATCH = 256


class Pace(NamedTuple):
    age: int  # The rows in the average. It sets the rate, and is cut back at a restart.
    rows_met: int  # Those of them that are behind `recent`.
    n_rows: int  # In the moments.
    dimension: float  # The mean squared length of a row.
    intercept: float  # The constant column's value: 1, or 0 without an intercept.
    scale: Array
    decay: Array  # Each column's L2 penalty, for one visit.
    #: In and out: [group, 2], recent means of the loss and of its squared slope. A group is the
    #: outputs that share one loss: a single one, or all the multinomial's.
    recent: Array
    #: The rows that stored each column, for steps on single rows. There a column's squares count
    #: by how often it is stored, or every rare word would lie far out.
    visits: Array
    far_out: float
    #: Out: for each row, the sum of what its scaled entries' squares exceed `far_out` by.
    excess: Array


class Batch(NamedTuple):
    """What steps on several dense rows at once need."""

    length: int
    center: Array
    precision: Array  # The inverse of the scaled columns' covariance, with the ridge in it.
    stiffness: float  # No direction's decay is above this.
    #: Scratch: the centred rows, and [vector, output, padded column].
    rows: RowMajor
    vectors: Array


_COEFFICIENTS, _GRADIENT, _DOWNHILL, _INWARD = range(4)
BATCH_VECTORS = 4


def batch_length(age: int, dimension: float) -> int:
    """As the rate falls, ever more rows move the model too little to matter to each other."""
    return min(int(_STRIDE / _RATE_FACTOR * math.sqrt(dimension * age)) or 1, _LONGEST_BATCH)


@inline
def _observe(
    block: Array, i: int, outputs: range, weight: float, recent: Array, share: float
) -> tuple[float, float]:
    """A group's loss and squared slope in row i of the block, which join its recent means."""
    value, square = abs(block[VALUE, outputs.start, i]), 0.0
    for c in outputs:
        square += block[SLOPE, c, i] * block[SLOPE, c, i]
    if math.isfinite(square):  # Otherwise a far-out row overflowed an exponential.
        if weight * square > _OUTLIER * recent[1] > 0.0:
            weight = _OUTLIER * recent[1] / square
        # Under a bounded slope, an outlier shows only in its loss.
        limit = _OUTLIER * recent[0] if recent[0] > 0.0 else math.inf
        recent[0] += share * (min(weight * value, limit) - recent[0])
        recent[1] += share * (weight * square - recent[1])
    return value, square


@inline
def _share(t: float) -> float:
    """How much row t counts in the recent means."""
    return min(_FORGETTING / t, 1.0)


@inline
def _rate(pace: Pace, recent: Array, t: float) -> float:
    """It falls as 1 / sqrt(t), and the curvature is a parabola's of the recent loss and slope."""
    per_curvature = 2.0 * recent[0] / recent[1] if recent[1] > 0.0 else 0.0
    return _RATE_FACTOR / math.sqrt(pace.dimension * t) * per_curvature


@inline
def _capped_rate(rate: float, value: float, fall: float) -> float:
    """The rate, capped at Polyak's: where the loss's tangent is zero. So no step overshoots."""
    return min(rate, value / fall) if fall > 0.0 else 0.0


@inline
def _group(pace: Pace, group: int, n_outputs: int) -> range:
    """Its outputs: one, or else all."""
    return range(group, group + 1 + n_outputs - len(pace.recent))


@inline
def _update(w: Array, lag: Array, j: int, change: float, averaged: float) -> None:
    """After t steps the average is w - lag / t^AVERAGING_POWER."""
    put(w, j, get(w, j) + change)
    put(lag, j, get(lag, j) + averaged * change)


# One row at a time, for columns that are only rescaled.


@inline_reduction
def _scale_row(X: Any, row: int, pace: Pace, w: Array) -> tuple[float, float]:
    """Scale a row in place, note its excess, and return x·w and x·x."""
    start, length = X.entries(row)
    dot = square = excess = 0.0
    per_visit = 1.0 / pace.n_rows
    for entry in range(length):
        j = X.column(start, entry)
        x = get(X.values, start + entry) * get(pace.scale, j)
        put(X.values, start + entry, x)
        dot += x * get(w, j)
        square += x * x
        excess += max(x * x * get(pace.visits, j) * per_visit - pace.far_out, 0.0)
    put(pace.excess, row, excess)
    return dot, square


@inline_reduction
def _dot_row(X: Any, row: int, w: Array) -> float:
    """The matrix's own products read whole vectors of `w`, which here is not padded."""
    start, length = X.entries(row)
    dot = 0.0
    for entry in range(length):
        dot += get(X.values, start + entry) * get(w, X.column(start, entry))
    return dot


@inline
def _move(
    X: Any, row: int, pace: Pace, sizes: tuple[float, float, float], w: Array, lag: Array
) -> None:
    factor, rate, averaged = sizes
    start, length = X.entries(row)
    for entry in range(length):
        j = X.column(start, entry)
        old = get(w, j)
        new = (old + factor * get(X.values, start + entry)) / (1.0 + rate * get(pace.decay, j))
        _update(w, lag, j, new - old, averaged)
    _update(w, lag, X.n_columns, factor * pace.intercept, averaged)


@kernel
def row_steps(
    data: Data, loss: Compiled, block: Array, pace: Pace, theta: Array, lag: Array
) -> None:
    """A step for each row of a centred copy, which is overwritten."""
    X, n_outputs = data.X, len(theta)
    for row in range(len(data.y)):
        t, weight = pace.age + row + 1.0, get(data.weights, row)
        share = _share(pace.rows_met + row + 1.0)
        dot, squared_norm = _scale_row(X, row, pace, theta[0])
        for c in range(n_outputs):
            dot = _dot_row(X, row, theta[c]) if c else dot
            block[SCORE, c, 0] = dot + theta[c, X.n_columns]
        for c in range(data.y.shape[1]):
            block[TARGET, c, 0] = data.y[row, c]
        apply(loss, block, 1)

        for group in range(len(pace.recent)):
            outputs, recent = _group(pace, group, n_outputs), pace.recent[group]
            value, square = _observe(block, 0, outputs, weight, recent, share)
            if not math.isfinite(square):
                continue
            rate = _rate(pace, recent, t)
            step = _capped_rate(rate * weight, value, square * (squared_norm + pace.intercept))
            for c in outputs:
                sizes = (-step * block[SLOPE, c, 0], rate, (t - 1.0) ** AVERAGING_POWER)
                _move(X, row, pace, sizes, theta[c], lag[c])


@inline
def _append(X: Csr, at: int, j: int, x: float) -> None:
    put(X.indices, at, np.int32(j))
    put(X.values, at, x)


@inline
def _tally(sums: Array, j: int, x: float, weight: float, row: int) -> None:
    put(sums, 4 * j, get(sums, 4 * j) + 1.0)
    put(sums, 4 * j + 1, get(sums, 4 * j + 1) + weight * x)
    put(sums, 4 * j + 2, get(sums, 4 * j + 2) + weight * x * x)
    put(sums, 4 * j + 3, row + 1.0)


@kernel
def center_sparse_rows(data: Data, center: Array, filled: Array, out: Csr, sums: Array) -> None:
    """Copy rows, less `center`, which is zero outside the `filled` columns.

    `sums[column]` gets the number of entries, their weighted sum and sum of squares, and how many
    rows had been read at the last of them.
    """
    X, end = data.X, 0
    for row in range(len(data.weights)):
        start, length = X.entries(row)
        weight = get(data.weights, row)
        for entry in range(length):
            j = X.column(start, entry)
            x = get(X.values, start + entry) - get(center, j)
            _append(out, end + entry, j, x)
            _tally(sums, j, x, weight, row)
        end += length
        for j in filled:
            if sums[j, -1] <= row:
                _append(out, end, j, -get(center, j))
                _tally(sums, j, -get(center, j), weight, row)
                end += 1
        out.indptr[row + 1] = end


@kernel
def center_dense_rows(X: Array, center: Array, weights: Array, first: Array, second: Array) -> None:
    """Subtract `center` in place, and add to the columns' weighted sums and sums of squares."""
    for row in range(len(X)):
        x, weight = X[row], weights[row]
        for j in range(len(x)):
            entry = get(x, j) - get(center, j)
            put(x, j, entry)
            put(first, j, get(first, j) + weight * entry)
            put(second, j, get(second, j) + weight * entry * entry)


# A batch at a time, so that its rows share one product with the precision matrix.


@inline_reduction
def _center_batch(
    values: Array, strides: tuple[int, int], at: int, count: int, batch: Batch, pace: Pace
) -> None:
    """Copy rows less the center, and note their excess."""
    n, (down, across) = batch.rows.n_columns, strides
    for i in range(count):
        excess = 0.0
        for j in range(n):
            x = get(values, (at + i) * down + j * across) - get(batch.center, j)
            put(batch.rows.values, i * n + j, x)
            x *= get(pace.scale, j)
            excess += max(x * x - pace.far_out, 0.0)
        put(pace.excess, at + i, excess)


@inline_reduction
def _precondition(batch: Batch, pace: Pace, c: int, w: Array) -> float:
    """Precondition an output's gradient and its decay. Return how fast its loss falls downhill."""
    n, gradient, fall = batch.rows.n_columns, batch.vectors[_GRADIENT, c], 0.0
    for j in range(n):
        put(gradient, j, get(gradient, j) * get(pace.scale, j))
    for i in range(n):
        downhill = inward = 0.0
        for j in range(n):
            entry = get(batch.precision, i * n + j)
            downhill -= entry * get(gradient, j)
            inward -= entry * get(pace.decay, j) * get(w, j)
        batch.vectors[_DOWNHILL, c, i], batch.vectors[_INWARD, c, i] = downhill, inward
        fall -= downhill * get(gradient, i)
    batch.vectors[_DOWNHILL, c, n] = -gradient[n] * pace.intercept
    return fall + gradient[n] * gradient[n] * pace.intercept


@inline
def _weigh_slopes(block: Array, count: int, outputs: range, recent: Array, share: float) -> float:
    """Return the group's weighted loss over the batch."""
    total = 0.0
    for i in range(count):
        weight = block[WEIGHT, 0, i]
        value, square = _observe(block, i, outputs, weight, recent, share)
        usable = math.isfinite(square)
        total += weight * value if usable else 0.0
        for c in outputs:
            block[SLOPE, c, i] = weight * block[SLOPE, c, i] if usable else 0.0
    return total


@inline
def _score_batch(batch: Batch, count: int, scale: Array, theta: Array, block: Array) -> None:
    n = batch.rows.n_columns
    for c in range(len(theta)):
        w = batch.vectors[_COEFFICIENTS, c]
        for j in range(n):
            put(w, j, get(theta[c], j) * get(scale, j))
        w[n] = theta[c, n]
        batch.rows.score(Consecutive(count), 0, count, w, block[SCORE, c])


@inline
def _sum_gradient(rows: RowMajor, count: int, slopes: Array, gradient: Array) -> None:
    for j in range(len(gradient)):
        put(gradient, j, 0.0)
    rows.accumulate(Consecutive(count), 0, count, slopes, gradient)
    for i in range(count):
        gradient[rows.n_columns] += get(slopes, i)


@kernel
def batch_steps(
    data: Data,
    strides: tuple[int, int],
    loss: Compiled,
    block: Array,
    pace: Pace,
    batch: Batch,
    theta: Array,
    lag: Array,
) -> None:
    """One step for each batch of raw dense rows, whose `strides` count elements."""
    vectors = batch.vectors
    for first in range(0, len(data.y), batch.length):
        count, before = min(batch.length, len(data.y) - first), float(pace.age + first)
        _center_batch(data.X, strides, first, count, batch, pace)
        _score_batch(batch, count, pace.scale, theta, block)
        for i in range(count):
            block[WEIGHT, 0, i] = get(data.weights, first + i)
            for c in range(data.y.shape[1]):
                block[TARGET, c, i] = data.y[first + i, c]
        apply(loss, block, count)

        share = _share(float(pace.rows_met + first + count))
        for group in range(len(pace.recent)):
            outputs, recent = _group(pace, group, len(theta)), pace.recent[group]
            value, fall = _weigh_slopes(block, count, outputs, recent, share), 0.0
            for c in outputs:
                _sum_gradient(batch.rows, count, block[SLOPE, c], vectors[_GRADIENT, c])
                fall += _precondition(batch, pace, c, theta[c])
            if not math.isfinite(fall):
                continue
            rate = _rate(pace, recent, before + count)
            rate /= 1.0 + rate * count * batch.stiffness  # So that decay cannot overshoot either.
            step = _capped_rate(rate, value, fall)
            for c in outputs:
                downhill, inward = vectors[_DOWNHILL, c], vectors[_INWARD, c]
                for j in range(theta.shape[1]):
                    change = step * get(downhill, j) + rate * count * get(inward, j)
                    _update(theta[c], lag[c], j, change, before**AVERAGING_POWER)


# Far-out values.


@kernel
def bracket(
    w: Array, stiffness: Array, units: Array, grid: Array, slopes: Array, bounds: Array
) -> bool:
    """Find the grid points between which a table balances a parabola around w[output, column].

    They go into bounds[side, output, column], widened to step zero: a table rests on scores from
    an earlier model, so it is trusted only to shrink a coefficient. Return whether any coefficient
    lies outside its bounds.
    """
    outside = False
    for c in range(len(w)):
        for k in range(len(units)):
            low, high = -math.inf, math.inf
            for point in range(len(grid)):
                at = units[k] * grid[point]
                slope = slopes[k, c, point] + stiffness[k] * (at - w[c, k])
                if slope > 0.0:
                    high = at
                    break
                low = at if slope < 0.0 else low
            low, high = min(low, 0.0), max(high, 0.0)
            bounds[0, c, k], bounds[1, c, k] = low, high
            outside |= not low <= w[c, k] <= high
    return outside


# The moments of a few dense rows, and least squares.


@kernel
def add_products(centered: Array, weights: Array, first: Array, second: Array) -> None:
    for row in range(len(centered)):
        x = centered[row]
        for i in range(len(x)):
            weighted, line = weights[row] * x[i], second[i]
            first[i] += weighted
            for j in range(len(x)):
                put(line, j, get(line, j) + weighted * get(x, j))


@inline_reduction
def _weighted_dot(a: Array, b: Array, weights: Array) -> float:
    total = 0.0
    for j in range(len(a)):
        total += get(a, j) * get(b, j) * get(weights, j)
    return total


@kernel
def scaled_variances(
    second: Array, renewed_second: Array, scale: Array, precision: Array
) -> tuple[float, float]:
    """The largest sum of squares of a scaled column, and the total for decorrelated columns.

    A column that had not varied at the renewal has no scale, so any variation is infinite.
    """
    largest = total = 0.0
    for i in range(len(second)):
        woke = second[i, i] > 0.0 >= renewed_second[i, i]
        largest = max(largest, math.inf if woke else second[i, i] * scale[i] * scale[i])
    for i in range(len(precision)):
        total += scale[i] * _weighted_dot(precision[i], second[i], scale)
    return largest, total


@kernel
def add_errors(
    centered: Array, y: Array, weights: Array, theta: Array, scale: Array, gradient: Array
) -> float:
    """Add to least squares' gradient for the unscaled columns, and return its loss."""
    n, loss = len(scale), 0.0
    for row in range(len(centered)):
        for c in range(len(theta)):
            error = theta[c, n] - y[row, c]
            for j in range(n):
                error += centered[row, j] * scale[j] * theta[c, j]
            slope = weights[row] * error
            for j in range(n):
                gradient[c, j] += slope * centered[row, j]
            gradient[c, n] += slope
            loss += 0.5 * slope * error
    return loss


@kernel
def fill_hessian(
    first: Array, second: Array, weight: float, l2: float, intercept: float, hessian: Array
) -> None:
    """The lower triangle of least squares' Hessian, with 1 on the diagonal for an empty column."""
    n = len(first)
    for i in range(n):
        for j in range(i):
            hessian[i, j] = second[i, j]
        diagonal = second[i, i] + weight * l2
        hessian[i, i] = diagonal if diagonal > 0.0 else 1.0
        hessian[n, i] = first[i] * intercept
    hessian[n, n] = weight
