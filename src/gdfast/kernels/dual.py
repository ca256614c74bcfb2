"""Coordinate ascent on the dual of a sum of V-shaped terms plus a penalty."""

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

    The parameters themselves are those, after the proximal step that their limits describe.
    """

    block: Array  # [row, column]: a few columns beside X's.
    terms: Array  # [row, term, field]
    ridge: float
    #: For X, padded. Without limits they are one array.
    free: Array
    w: Array
    limits: Array  # [column, 3]: the soft threshold, and the two bounds.
    #: For the block.
    block_free: Array
    block_limits: Array


@inline
def _proximal(free: Array, limits: Array, j: int) -> float:
    value = math.copysign(max(abs(get(free, j)) - get(limits, 3 * j), 0.0), get(free, j))
    return min(max(value, get(limits, 3 * j + 1)), get(limits, 3 * j + 2))


@kernel
def dual_sweep(X: RowMajor | Csr, dual: Dual, order: Array) -> None:
    """Make each listed row's slopes the best for the others'."""
    block, terms = dual.block, dual.terms
    for position in range(len(order)):
        row, upcoming = get(order, position), get(order, min(position + 4, len(order) - 1))
        score, square = X.row_products(row, dual.w, upcoming)
        for j in range(block.shape[1]):
            score += block[row, j] * _proximal(dual.block_free, dual.block_limits, j)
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
        for entry in range(length if dual.limits.size else 0):
            j = X.column(start, entry)
            put(dual.w, j, _proximal(dual.free, dual.limits, j))
