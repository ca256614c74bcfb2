"""Coordinate descent on a quadratic with an L1 penalty."""

import math

from gdfast.arrays import Array
from gdfast.jit.policy import inline, kernel
from gdfast.jit.simd import get, put


@inline
def sweep_coordinates(
    hessian: Array,
    gradient: Array,
    x: Array,
    thresholds: Array,
    lower: Array,
    upper: Array,
    enough: float,
    max_sweeps: int,
) -> bool:
    """Lower the quadratic plus `thresholds`·|x| within the bounds, keeping `gradient` current.

    True once a sweep gains no more than `enough`.
    """
    size = x.size
    for _ in range(max_sweeps):
        gain = 0.0
        for j in range(size):
            curvature = hessian[j, j]
            free = x[j] * curvature - gradient[j]
            new = math.copysign(max(abs(free) - thresholds[j], 0.0), free) / curvature
            new = min(max(new, lower[j]), upper[j]) + 0.0  # No negative zero.
            move = new - x[j]
            if move != 0.0:
                x[j] = new
                gain += 0.5 * curvature * move * move
                for i in range(size):
                    put(gradient, i, get(gradient, i) + move * get(hessian, j * size + i))
        if gain <= enough:
            return True
    return False


coordinate_sweeps = kernel(sweep_coordinates)
