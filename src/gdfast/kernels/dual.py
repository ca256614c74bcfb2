"""Coordinate ascent on the dual of a sum of V-shaped terms plus an elastic net."""

import math
from typing import NamedTuple

from gdfast.arrays import Array
from gdfast.jit.policy import inline, kernel
from gdfast.jit.simd import get, put
from gdfast.kernels.dense import RowMajor
from gdfast.kernels.sparse import Csr

#: What `Dual.terms` holds for each row and term. All but the position include the row's weight.
POSITION, FALLING, RISING, SLOPE = range(4)


class Dual(NamedTuple):
    """A change of a slope moves the free parameters by its row times `-1 / ridge`.

    The parameters themselves are those, shrunk towards zero by their thresholds.
    """

    block: Array  # [row, column]: a few columns beside X's.
    terms: Array  # [row, term, field]
    ridge: float
    #: For X, padded. Without a threshold they are one array.
    free: Array
    w: Array
    threshold: float
    #: For the block.
    block_free: Array
    block_thresholds: Array


@inline
def _shrunk(value: float, threshold: float) -> float:
    return math.copysign(max(abs(value) - threshold, 0.0), value)


@kernel
def dual_sweep(X: RowMajor | Csr, dual: Dual, order: Array) -> None:
    """Make each listed row's slopes the best for the others'."""
    block, terms = dual.block, dual.terms
    for position in range(len(order)):
        row, upcoming = get(order, position), get(order, min(position + 4, len(order) - 1))
        score, square = X.row_products(row, dual.w, upcoming)
        for j in range(block.shape[1]):
            score += block[row, j] * _shrunk(dual.block_free[j], dual.block_thresholds[j])
            square += block[row, j] * block[row, j]
        response, total = square / dual.ridge + 1e-300, 0.0
        for t in range(terms.shape[1]):
            slope = terms[row, t, SLOPE]
            best = slope + (score - terms[row, t, POSITION]) / response - total
            terms[row, t, SLOPE] = min(max(best, terms[row, t, FALLING]), terms[row, t, RISING])
            total += terms[row, t, SLOPE] - slope
        if total == 0.0:
            continue
        X.add_row(row, -total / dual.ridge, dual.free, upcoming)
        for j in range(block.shape[1]):
            dual.block_free[j] -= total / dual.ridge * block[row, j]
        start, length = X.entries(row)
        for entry in range(length if dual.threshold > 0.0 else 0):
            j = X.column(start, entry)
            put(dual.w, j, _shrunk(get(dual.free, j), dual.threshold))
