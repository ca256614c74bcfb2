"""Steps of the online rule, on rows that `solvers.online` has already whitened."""

import math
from typing import NamedTuple

from gdfast.arrays import Array
from gdfast.jit.formulas import Compiled
from gdfast.jit.policy import inline, inline_reduction, kernel
from gdfast.jit.simd import get, put
from gdfast.kernels.block import SCORE, SLOPE, TARGET, VALUE, apply
from gdfast.kernels.fused import Data

#: The first t iterates have a total weight of t to this power in the average, so early ones fade.
AVERAGING_POWER = 3
_BOLDNESS = 3.0  # Averaging removes the noise of long steps, but nothing makes up for short ones.
_FORGETTING = 4.0
_OUTLIER = 100.0


class Pace(NamedTuple):
    steps_done: int
    dimension: float  # The mean squared length of a row.
    intercept: float  # The constant column's value: 1, or 0 without an intercept.
    decay: Array  # Each column's L2 penalty, for one visit.
    #: In and out: [group, 2], recent means of the loss and of its squared slope. A group is the
    #: outputs that share one loss: a single one, or all the multinomial's.
    recent: Array


@inline_reduction
def _products(data: Data, row: int, w: Array) -> tuple[float, float]:
    start, length = data.X.entries(row)
    dot = square = 0.0
    for entry in range(length):
        x = get(data.X.values, start + entry)
        dot += x * get(w, data.X.column(start, entry))
        square += x * x
    return dot, square


@inline
def _rate(pace: Pace, group: int, t: float, value: float, square: float, weight: float) -> float:
    """It falls as 1 / sqrt(t), and the curvature is a parabola's of the recent loss and slope."""
    recent, share = pace.recent[group], min(_FORGETTING / t, 1.0)
    if weight * square > _OUTLIER * recent[1] > 0.0:
        weight = _OUTLIER * recent[1] / square
    recent[0] += share * (weight * value - recent[0])
    recent[1] += share * (weight * square - recent[1])
    per_curvature = 2.0 * recent[0] / recent[1] if recent[1] > 0.0 else 0.0
    return _BOLDNESS * per_curvature / math.sqrt(pace.dimension * t)


@inline
def _move(
    data: Data, row: int, pace: Pace, sizes: tuple[float, float, float], w: Array, lag: Array
) -> None:
    factor, rate, averaged = sizes
    start, length = data.X.entries(row)
    for entry in range(length):
        j = data.X.column(start, entry)
        old = get(w, j)
        new = (old + factor * get(data.X.values, start + entry)) / (1.0 + rate * get(pace.decay, j))
        put(w, j, new)
        put(lag, j, get(lag, j) + averaged * (new - old))
    w[data.X.n_columns] += factor * pace.intercept
    lag[data.X.n_columns] += averaged * factor * pace.intercept


@kernel
def online_steps(
    data: Data, loss: Compiled, block: Array, pace: Pace, theta: Array, lag: Array
) -> None:
    """One step for each row. After t steps the average is theta - lag / t^AVERAGING_POWER."""
    n_outputs, n_groups = theta.shape[0], pace.recent.shape[0]
    group_size, squared_norm = n_outputs // n_groups, 0.0
    for row in range(data.y.shape[0]):
        t = pace.steps_done + row + 1.0
        weight = get(data.weights, row) if data.weights.size else 1.0
        for c in range(n_outputs):
            dot, squared_norm = _products(data, row, theta[c])
            block[SCORE, c, 0] = dot + theta[c, data.X.n_columns]
        for c in range(data.y.shape[1]):
            block[TARGET, c, 0] = data.y[row, c]
        apply(loss, block, 1)

        for group in range(n_groups):
            first = group * group_size
            value, square = abs(block[VALUE, first, 0]), 0.0
            for c in range(first, first + group_size):
                square += block[SLOPE, c, 0] * block[SLOPE, c, 0]
            if not math.isfinite(square):  # A far-out row overflowed an exponential.
                continue
            rate = _rate(pace, group, t, value, square, weight)
            # No step goes past where the loss's tangent reaches zero, so none can overshoot.
            fall = square * (squared_norm + pace.intercept)
            reach = min(rate * weight, value / fall) if fall > 0.0 else 0.0
            for c in range(first, first + group_size):
                sizes = (-reach * block[SLOPE, c, 0], rate, (t - 1.0) ** AVERAGING_POWER)
                _move(data, row, pace, sizes, theta[c], lag[c])
