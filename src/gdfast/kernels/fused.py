"""The fused pass: scores, loss and gradient from one reading of X.

Parameters are theta[output, column], with the intercept after the last column and then zeros up to
whole vectors. Gradients have the same shape.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.jit.formulas import Compiled
from gdfast.jit.policy import inline, kernel
from gdfast.jit.simd import LANES, get, load, prefetch, put, splat, store, sum_lanes, weigh
from gdfast.kernels.block import CURVATURE, SCORE, SLOPE, TARGET, VALUE, WEIGHT, apply
from gdfast.kernels.dense import ColumnMajor, RowMajor, add_to
from gdfast.kernels.selection import Selection
from gdfast.kernels.sparse import Csr

Matrix = RowMajor | ColumnMajor | Csr

#: The entries of `totals`: weighted sums of the loss and of its squared derivative.
LOSS, SQUARED_SLOPE = range(2)
NO_OFFSET = np.empty((0, 1))
_OFFSET = CURVATURE  # A plane of the block that is free until the loss is applied.
_ROWS_AHEAD = 48


class Data(NamedTuple):
    X: Any  # A `Matrix`. Each kernel takes the kinds that have the methods it calls.
    y: Array  # [row, target]
    weights: Array  # Empty when every row weighs 1.
    offset: Array = NO_OFFSET  # [row, output], or one column for all outputs.


@inline
def offset_of(data: Data, row: int, output: int) -> float:
    width = data.offset.shape[1]
    return get(data.offset, row * width + min(output, width - 1)) if data.offset.size else 0.0


class Evaluation(NamedTuple):
    """The loss of some data at `theta`: a scratch block, and the two sums that a pass adds to."""

    data: Data
    loss: Compiled
    theta: Array
    block: Array
    gradient: Array
    totals: Array


@inline
def _fetch_table(table: Array, rows: Selection, first: int, count: int, plane: Array) -> None:
    """Copy from table[row, output] to plane[output, i]."""
    width = table.shape[1]
    if width == 1:
        rows.fetch(table, first, count, plane.shape[1], plane[0])
    else:
        for i in range(count):
            for c in range(min(width, len(plane))):
                plane[c, i] = get(table, rows.row(first + i) * width + c)


@inline
def _fetch_responses(data: Data, rows: Selection, first: int, count: int, block: Array) -> None:
    _fetch_table(data.y, rows, first, count, block[TARGET])
    if data.offset.size:
        # The processor follows only so many streams by itself, and `Quarters` makes four of each.
        for i in range(0, count - 3, 4 * LANES):
            for row in rows.four_starts(first + i, 1):
                prefetch(data.offset, (row + _ROWS_AHEAD) * data.offset.shape[1])
                prefetch(data.y, (row + _ROWS_AHEAD) * data.y.shape[1])
        _fetch_table(data.offset, rows, first, count, block[_OFFSET])
    if data.weights.size:
        rows.fetch(data.weights, first, count, block.shape[2], block[WEIGHT, 0])
    else:
        for i in range(count):
            block[WEIGHT, 0, i] = 1.0
    while count % LANES:
        block[WEIGHT, 0, count] = 0.0
        count += 1


@inline
def add_block(evaluation: Evaluation, rows: Selection, first: int, count: int) -> None:
    """Add one block of rows to the sums."""
    data, loss, theta, block, gradient, totals = evaluation
    _fetch_responses(data, rows, first, count, block)
    for c in range(theta.shape[0]):
        data.X.score(rows, first, count, theta[c], block[SCORE, c])
        if data.offset.size:
            offsets = block[_OFFSET, min(c, data.offset.shape[1] - 1)]
            for i in range(0, count, LANES):
                add_to(block[SCORE, c], i, load(offsets, i))
    apply(loss, block, count)
    for c in range(theta.shape[0]):
        values, slopes, weights = block[VALUE, c], block[SLOPE, c], block[WEIGHT, 0]
        value_sum = slope_sum = square_sum = splat(0.0)
        i = 0
        while i < count:
            weight, slope = load(weights, i), load(slopes, i)
            weighted_slope = weigh(slope, weight)
            store(slopes, i, weighted_slope)
            value_sum += weigh(load(values, i), weight)
            slope_sum += weighted_slope
            square_sum += weigh(slope * slope, weight)
            i += LANES
        data.X.accumulate(rows, first, count, slopes, gradient[c])
        gradient[c, data.X.n_columns] += sum_lanes(slope_sum)
        totals[LOSS] += sum_lanes(value_sum)
        totals[SQUARED_SLOPE] += sum_lanes(square_sum)


@kernel
def fused_pass(evaluation: Evaluation, rows: Selection, start: int, stop: int) -> None:
    """Add the selection's positions from `start` to `stop` to the sums."""
    length = evaluation.block.shape[2]
    for first in range(start, stop, length):
        add_block(evaluation, rows, first, min(length, stop - first))


@kernel
def score_pass(
    X: Matrix, rows: Selection, start: int, stop: int, theta: Array, scores: Array, out: Array
) -> bool:
    """Write out[row, output], a block of `scores.size` rows at a time. True if all are finite."""
    finite, n_outputs = True, theta.shape[0]
    for first in range(start, stop, scores.size):
        count = min(scores.size, stop - first)
        for c in range(n_outputs):
            X.score(rows, first, count, theta[c], scores)
            for i in range(count):
                put(out, rows.row(first + i) * n_outputs + c, get(scores, i))
                finite &= math.isfinite(get(scores, i))
    return finite
