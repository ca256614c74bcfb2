"""Minimising a quadratic plus an L1 term, given its whole matrix.

Coordinate descent finds which coefficients are zero, and Newton steps on the others make up for
its slowness where columns are correlated.
"""

import numpy as np
from scipy.linalg import lapack

from gdfast.arrays import Array, inner
from gdfast.kernels.coordinates import coordinate_sweeps

_ROUNDS = 50
_JITTER = 1e-13


def minimize_quadratic(
    hessian: Array, gradient: Array, start: Array, l1: Array, lowest: Array, objective: float
) -> tuple[Array, bool]:
    """The x >= `lowest` that minimises the quadratic about `start` plus `l1`·|x|, and if it does.

    `objective` gives the scale against which gains are judged.
    """
    diagonal = hessian.diagonal()
    scale = np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
    hessian = hessian / scale / scale[:, None]
    np.fill_diagonal(hessian, 1.0 + _JITTER)
    gradient, x, l1 = gradient / scale, start * scale, l1 / scale
    x[(diagonal <= 0) & (l1 > 0)] = 0.0  # A constant column only costs.
    initial, enough = x.copy(), 1e-15 * abs(objective)
    sweeps = 10 + len(x) // 20  # About the price of one factorisation.
    for _ in range(_ROUNDS):
        settled = coordinate_sweeps(hessian, gradient, x, l1, lowest, enough, sweeps)
        gain = _descend_on_face(hessian, gradient, x, l1, lowest)
        if solved := settled and gain <= 1e3 * enough:
            break
    return np.where(x == 0, 0.0, start + (x - initial) / scale), solved


def _descend_on_face(hessian: Array, gradient: Array, x: Array, l1: Array, lowest: Array) -> float:
    """Newton steps on the non-zero coefficients, dropping any that reach zero. Return the gain."""
    kinked, total = (l1 > 0) | (lowest == 0), 0.0
    for _ in range(len(x) + 1):
        face = np.flatnonzero((x != 0) | ~kinked)
        if not len(face):
            break
        values, block = x[face], hessian[face][:, face]
        slope = gradient[face] + l1[face] * np.sign(values)
        _, newton, failed = lapack.dposv(block + 1e-12 * np.eye(len(face)), -slope)
        if failed:
            break
        crossing = kinked[face] & ((values + newton) * values < 0)
        candidates = [np.where(crossing, -values, newton)]
        if crossing.any():
            reach = np.where(crossing, -values / newton, np.inf)
            candidates.append(np.where(reach == reach.min(), -values, reach.min() * newton))
        gains = [-inner(move, slope + 0.5 * np.einsum("ij,j", block, move)) for move in candidates]
        if gains[0] <= 0 and not crossing.any():
            break
        move = candidates[0 if gains[0] > max(gains[-1], 0.0) else -1]
        x[face] += move
        gradient += np.einsum("i,ij", move, hessian[face])
        total += max(gains)
        if not crossing.any():
            break
    return total
