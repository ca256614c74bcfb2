"""The fused pass: scores, loss and gradient from one reading of X.

Parameters and gradients are laid out as their `Products` say, with zeros up to whole vectors.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.jit.formulas import Compiled
from gdfast.jit.policy import inline, kernel
from gdfast.jit.simd import LANES, get, load, prefetch, put, splat, store, sum_lanes, weigh
from gdfast.kernels.block import CURVATURE, SCORE, SLOPE, TARGET, VALUE, WEIGHT, apply
from gdfast.kernels.dense import add_to
from gdfast.kernels.products import ByOutput, Products
from gdfast.kernels.selection import Selection

#: The entries of `totals`: weighted sums of the loss and of its squared derivative.
LOSS, SQUARED_SLOPE = range(2)
NO_OFFSET = np.empty((0, 1))
_OFFSET = CURVATURE  # A plane of the block that is free until the loss is applied.
_ROWS_AHEAD = 48


class Data(NamedTuple):
    X: Any  # A layout. Each kernel takes the kinds that have the methods it calls.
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
    products: Products = ByOutput()


@inline
def _fetch_table(table: Array, rows: Selection, first: int, count: int, plane: Array) -> None:
    """Copy from table[row, output] to plane[output, i]."""
    width = table.shape[1]
    if width == 1:
        rows.fetch(table, first, count, plane.shape[1], plane[0])
    else:
        for start in range(0, count, LANES):  # A few rows at a time, so both sides stay in cache.
            for c in range(min(width, len(plane))):
                for i in range(start, start + LANES):
                    at = rows.row(first + min(i, count - 1)) * width + c
                    put(plane, c * plane.shape[1] + i, get(table, at))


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
    data, loss, theta, block, gradient, totals, products = evaluation
    _fetch_responses(data, rows, first, count, block)
    products.score(data.X, rows, first, count, theta, block[SCORE])
    for c in range(block.shape[1] if data.offset.size else 0):
        offsets = block[_OFFSET, min(c, data.offset.shape[1] - 1)]
        for i in range(0, count, LANES):
            add_to(block[SCORE, c], i, load(offsets, i))
    apply(loss, block, count)
    for c in range(block.shape[1]):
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
        intercept = products.position(gradient, c, data.X.n_columns)
        put(gradient, intercept, get(gradient, intercept) + sum_lanes(slope_sum))
        totals[LOSS] += sum_lanes(value_sum)
        totals[SQUARED_SLOPE] += sum_lanes(square_sum)
    products.accumulate(data.X, rows, first, count, block[SLOPE], gradient)


@kernel
def fused_pass(evaluation: Evaluation, rows: Selection, start: int, stop: int) -> None:
    """Add the selection's positions from `start` to `stop` to the sums."""
    length = evaluation.block.shape[2]
    for first in range(start, stop, length):
        add_block(evaluation, rows, first, min(length, stop - first))


@kernel
def score_pass(
    X: Any,
    products: Products,
    theta: Array,
    scores: Array,
    out: Array,
    rows: Selection,
    start: int,
    stop: int,
) -> bool:
    """Write out[row, output], a block of scores[output, row] at a time. True if all are finite."""
    finite, (n_outputs, length) = True, scores.shape
    for first in range(start, stop, length):
        count = min(length, stop - first)
        products.score(X, rows, first, count, theta, scores)
        for c in range(n_outputs):
            for i in range(count):
                put(out, rows.row(first + i) * n_outputs + c, get(scores[c], i))
                finite &= math.isfinite(get(scores[c], i))
    return finite
