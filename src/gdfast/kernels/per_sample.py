"""Epochs of plain SGD, in which a step costs no more than its rows' entries.

The coefficients are `scale * theta`, so L2 shrinks them all with one product. L1 is the cumulative
truncation of Tsuruoka, Tsujii and Ananiadou (2009). The sum of the iterates, for averaging, is
`scale_sum * theta + iterate_sum`.
"""

import math
from typing import NamedTuple

from gdfast.arrays import Array
from gdfast.jit.formulas import Compiled, call
from gdfast.jit.policy import inline, inline_methods, inline_reduction, kernel
from gdfast.jit.simd import get, prefetch, put
from gdfast.kernels.block import CURVATURE, SCORE, SLOPE, TARGET, VALUE, WEIGHT, apply
from gdfast.kernels.fused import Data, offset_of
from gdfast.kernels.mini_batch import Stretch, norms, record_epoch
from gdfast.kernels.selection import Listed

_ROWS_AHEAD = 4
_SMALLEST_SCALE = 1e-5  # Below it the sum of the iterates would start to cancel.
_DOT, _SQUARED_NORM = CURVATURE, WEIGHT  # Planes of the block that are otherwise unused here.

#: How a step's length is chosen: by the rate, or by a passive-aggressive rule that it caps.
BY_RATE, PA1, PA2 = range(3)

#: For one row and output: the loss, its slope, x·theta and x·x.
Measures = tuple[float, float, float, float]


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
def _step_length(rule: int, rate: float, value: float, squared_norm: float) -> float:
    """How far a step goes for each unit of slope."""
    if rule == BY_RATE:
        return rate
    if rule == PA1:
        return min(rate, value / squared_norm) if squared_norm > 0.0 else 0.0
    return value / (squared_norm + 0.5 / rate)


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


@inline_methods
class OneScore(NamedTuple):
    """A step from one row's one score. Its numbers stay in registers, as the next step waits."""

    loss: Compiled  # From `compile_single_slope`.
    value: Array

    def n_outputs(self, theta: Array) -> int:
        return 1

    def n_rows(self, available: int) -> int:
        return 1

    def measure(
        self, data: Data, rows: Listed, start: int, count: int, theta: Array, scale: float
    ) -> Measures:
        row = rows.row(start)
        dot, squared_norm = data.X.row_products(row, theta, rows.upcoming(start + _ROWS_AHEAD))
        z = scale * dot + (get(theta, data.X.n_columns) + offset_of(data, row, 0))
        slope = call(self.loss, (z, get(data.y, row) * 1.0, self.value))
        return get(self.value, 0), slope, dot, squared_norm

    def recall(self, measures: Measures, i: int, c: int) -> Measures:
        return measures


@inline_methods
class ManyScores(NamedTuple):
    """A step from several rows or outputs, all measured before any is added."""

    loss: Compiled  # From `compile_slopes`.
    block: Array

    def n_outputs(self, theta: Array) -> int:
        return theta.shape[0]

    def n_rows(self, available: int) -> int:
        return available

    def measure(
        self, data: Data, rows: Listed, start: int, count: int, theta: Array, scale: float
    ) -> Measures:
        block, n_targets = self.block, data.y.shape[1]
        for i in range(count):
            row, upcoming = rows.row(start + i), rows.upcoming(start + i + _ROWS_AHEAD)
            for c in range(theta.shape[0]):
                block[_DOT, c, i], block[_SQUARED_NORM, c, i] = data.X.row_products(
                    row, theta[c], upcoming
                )
                constant = theta[c, data.X.n_columns] + offset_of(data, row, c)
                block[SCORE, c, i] = scale * block[_DOT, c, i] + constant
            for c in range(n_targets):
                block[TARGET, c, i] = get(data.y, row * n_targets + c)
        apply(self.loss, block, count)
        return 0.0, 0.0, 0.0, 0.0

    def recall(self, measures: Measures, i: int, c: int) -> Measures:
        block = self.block
        return block[VALUE, c, i], block[SLOPE, c, i], block[_DOT, c, i], block[_SQUARED_NORM, c, i]


@kernel
def plain_epochs(
    data: Data, stretch: Stretch, batch: OneScore | ManyScores, step: PlainStep, theta: Array
) -> None:
    X, rows, n, n_outputs = data.X, stretch.rows, data.X.n_columns, batch.n_outputs(theta)
    n_epochs, n_batches = stretch.rates.shape
    length = stretch.n_rows // n_epochs
    in_full = step.l1_paid.size + step.iterate_sum.size > 0
    per_weight = 1.0 / stretch.mean_weight
    for epoch in range(n_epochs):
        scale, scale_sum, objective, owed = 1.0, 0.0, 0.0, 0.0
        absolute, square = norms(theta, n)
        start, stop = epoch * length, (epoch + 1) * length
        for number in range(epoch * n_batches, (epoch + 1) * n_batches):
            count = batch.n_rows(min(stretch.batch_size, stop - start))
            for i in range(count):
                upcoming = rows.upcoming(start + i + 4 * _ROWS_AHEAD)
                X.prefetch_start(upcoming)
                if data.weights.size:
                    prefetch(data.weights, upcoming)
                if data.offset.size:
                    prefetch(data.offset, upcoming * data.offset.shape[1])
                prefetch(data.y, upcoming * data.y.shape[1])
            measures = batch.measure(data, rows, start, count, theta, scale)
            rate = get(stretch.rates, number)
            if step.length_rule == BY_RATE:  # Passive-aggressive runs are judged by their loss.
                objective += count * scale * (step.l1 * absolute + 0.5 * step.l2 * scale * square)
            elif step.length_rule == PA1 and batch.recall(measures, 0, 0)[3] == 0.0:
                rate = 0.0  # An empty row is skipped, penalty and all.

            scale *= max(1.0 - rate * step.l2, step.least_shrink)
            settled = abs(scale) < _SMALLEST_SCALE
            if settled:
                _settle(theta, n, step, scale, scale_sum)
                scale, scale_sum = 1.0, 0.0
            if step.l1_paid.size:
                owed = step.l1_paid[0, n] = step.l1_paid[0, n] + rate * step.l1

            for i in range(count):
                row = rows.row(start + i)
                weight = get(data.weights, row) * per_weight if data.weights.size else 1.0
                for c in range(n_outputs):
                    value, slope, dot, squared_norm = batch.recall(measures, i, c)
                    objective += value * (weight if step.weigh_objective else 1.0)
                    rate_of_row = (
                        _step_length(step.length_rule, rate, value, squared_norm) * weight / count
                    )
                    factor = slope * (-rate_of_row / scale)
                    if in_full or count > 1:
                        scales = (scale, scale_sum, owed)
                        change = _add_row_in_full(data, row, factor, theta, c, step, scales)
                        absolute, square = absolute + change[0], square + change[1]
                    else:
                        square += factor * (2.0 * dot + factor * squared_norm)
                        X.add_row(row, factor, theta[c], rows.upcoming(start + _ROWS_AHEAD))
                    theta[c, n] -= slope * (rate_of_row * step.intercept_rate)
            if settled:
                absolute, square = norms(theta, n)
            if step.iterate_sum.size and stretch.steps_done + number + 1 >= step.average_from:
                scale_sum += scale
                for c in range(n_outputs):
                    step.iterate_sum[c, n] += theta[c, n]
            start += count
        _settle(theta, n, step, scale, scale_sum)
        record_epoch(stretch, epoch, objective, theta)
