"""Epochs of plain SGD, in which a step costs no more than its rows' entries.

The coefficients are `scale * theta`, so L2 shrinks them all with one product. L1 is the cumulative
truncation of Tsuruoka, Tsujii and Ananiadou (2009). The sum of the iterates, for averaging, is
`scale_sum * theta + iterate_sum`.
"""

import math
from typing import NamedTuple

from gdfast.arrays import Array
from gdfast.jit.formulas import Compiled
from gdfast.jit.policy import inline, inline_reduction, kernel
from gdfast.jit.simd import get, prefetch, put
from gdfast.kernels.block import CURVATURE, SCORE, SLOPE, TARGET, VALUE, WEIGHT, apply
from gdfast.kernels.fused import Data
from gdfast.kernels.mini_batch import Stretch, norms, record_epoch

_ROWS_AHEAD = 12
_SMALLEST_SCALE = 1e-5  # Below it the sum of the iterates would start to cancel.
_DOT, _SQUARED_NORM = CURVATURE, WEIGHT  # Planes of the block that are otherwise unused here.

#: How a step's length is chosen: by the rate, or by a passive-aggressive rule that it caps.
BY_RATE, PA1, PA2 = range(3)


class PlainStep(NamedTuple):
    l1: float
    l2: float
    least_shrink: float  # A floor on the factor by which L2 multiplies the coefficients.
    intercept_rate: float  # Multiplies the intercept's step; zero without an intercept.
    length_rule: int
    weigh_objective: bool
    average_from: int  # The first step that counts towards the average.
    #: In and out, each empty if unused: theta's shape of summed iterates, and of L1 already paid,
    #: with the L1 owed so far in the first intercept's place.
    iterate_sum: Array
    l1_paid: Array


@inline
def _step_length(rule: int, rate: float, value: float, slope: float, squared_norm: float) -> float:
    if rule == BY_RATE:
        return -rate * slope
    if rule == PA1:
        return -slope * min(rate, value / squared_norm) if squared_norm > 0.0 else 0.0
    return -slope * value / (squared_norm + 0.5 / rate)


@inline_reduction
def _add_row_in_full(
    data: Data, row: int, factor: float, theta: Array, c: int, step: PlainStep, scales: tuple
) -> tuple[float, float]:
    """Add a row with truncation and averaging. Return how the two norms of `theta` changed."""
    scale, scale_sum, owed = scales
    start, length = data.X.entries(row)
    absolute = square = 0.0
    for entry in range(length):
        j = c * theta.shape[1] + data.X.column(start, entry)
        old = get(theta, j)
        new = old + factor * get(data.X.values, start + entry)
        if step.l1_paid.size:
            paid = get(step.l1_paid, j)
            due = (owed + (paid if new > 0.0 else -paid)) / scale
            kept = math.copysign(max(abs(new) - due, 0.0), new) if new != 0.0 else 0.0
            put(step.l1_paid, j, paid + scale * (kept - new))
            new = kept
        if step.iterate_sum.size:
            put(step.iterate_sum, j, get(step.iterate_sum, j) - scale_sum * (new - old))
        put(theta, j, new)
        absolute += abs(new) - abs(old)
        square += (new - old) * (new + old)
    return absolute, square


@inline
def _settle(theta: Array, n_columns: int, step: PlainStep, scale: float, scale_sum: float) -> None:
    """Fold the lazy factors into the arrays."""
    for c in range(theta.shape[0]):
        for j in range(n_columns):
            if step.iterate_sum.size:
                step.iterate_sum[c, j] += scale_sum * theta[c, j]
            theta[c, j] *= scale


@kernel
def plain_epochs(
    data: Data, stretch: Stretch, loss: Compiled, step: PlainStep, theta: Array, block: Array
) -> None:
    """`block` holds a whole batch."""
    X, rows, n = data.X, stretch.rows, data.X.n_columns
    n_outputs, n_targets = theta.shape[0], data.y.shape[1]
    n_epochs, n_batches = stretch.rates.shape
    length = rows.rows.size // n_epochs
    in_full = step.l1_paid.size + step.iterate_sum.size > 0
    per_weight = 1.0 / stretch.mean_weight
    for epoch in range(n_epochs):
        scale, scale_sum, objective = 1.0, 0.0, 0.0
        absolute, square = norms(theta, n)
        for batch in range(n_batches):
            start = epoch * length + batch * stretch.batch_size
            count = min(stretch.batch_size, (epoch + 1) * length - start)
            for i in range(count):
                upcoming = rows.upcoming(start + i + _ROWS_AHEAD)
                X.prefetch_row(upcoming)
                prefetch(data.y, upcoming * n_targets)
                if data.weights.size:
                    prefetch(data.weights, upcoming)
                row = rows.row(start + i)
                for c in range(n_outputs):
                    dot, block[_SQUARED_NORM, c, i] = X.row_products(row, theta[c])
                    block[SCORE, c, i] = scale * dot + theta[c, n]
                    block[_DOT, c, i] = dot
                for c in range(n_targets):
                    block[TARGET, c, i] = get(data.y, row * n_targets + c)
            apply(loss, block, count)
            objective += count * scale * (step.l1 * absolute + 0.5 * step.l2 * scale * square)

            rate = stretch.rates[epoch, batch]
            scale *= max(1.0 - rate * step.l2, step.least_shrink)
            settled = abs(scale) < _SMALLEST_SCALE
            if settled:
                _settle(theta, n, step, scale, scale_sum)
                scale, scale_sum = 1.0, 0.0
            owed = 0.0
            if step.l1_paid.size:
                step.l1_paid[0, n] += rate * step.l1
                owed = step.l1_paid[0, n]

            per_scale, per_row = 1.0 / scale, per_weight / count
            for i in range(count):
                row = rows.row(start + i)
                weight = get(data.weights, row) if data.weights.size else 1.0
                for c in range(n_outputs):
                    value, squared_norm = block[VALUE, c, i], block[_SQUARED_NORM, c, i]
                    objective += value * (weight * per_weight if step.weigh_objective else 1.0)
                    move = _step_length(
                        step.length_rule, rate, value, block[SLOPE, c, i], squared_norm
                    ) * (weight * per_row)
                    theta[c, n] += move * step.intercept_rate
                    factor = move * per_scale
                    if in_full or count > 1:
                        scales = (scale, scale_sum, owed)
                        change = _add_row_in_full(data, row, factor, theta, c, step, scales)
                        absolute, square = absolute + change[0], square + change[1]
                    else:
                        square += factor * (2.0 * block[_DOT, c, i] + factor * squared_norm)
                        X.add_row(row, factor, theta[c])
            if settled:
                absolute, square = norms(theta, n)
            steps_done = stretch.steps_done + epoch * n_batches + batch + 1
            if step.iterate_sum.size and steps_done >= step.average_from:
                scale_sum += scale
                for c in range(n_outputs):
                    step.iterate_sum[c, n] += theta[c, n]
        _settle(theta, n, step, scale, scale_sum)
        record_epoch(stretch, epoch, objective, theta)
