"""Minimising a quadratic plus an L1 term, given its whole matrix.

Coordinate descent finds which coefficients are zero, and Newton steps on the others make up for
its slowness where columns are correlated.
"""

import numpy as np
from scipy.linalg import lapack

from gdfast.arrays import Array, inner
from gdfast.kernels.coordinates import coordinate_sweeps

_FLAT = 1e-9  # A scaled curvature that the jitter starts to distort.
_ROUNDS = 50
_PINS = 100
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
        gain, flat = _descend_on_face(hessian, gradient, x, l1, lowest)
        solved = settled and gain <= 1e3 * enough and not flat
        if solved or flat:
            break
    return np.where(x == 0, 0.0, start + (x - initial) / scale), solved


def _descend_on_face(
    hessian: Array, gradient: Array, x: Array, l1: Array, lowest: Array
) -> tuple[float, bool]:
    """Newton steps on the non-zero coefficients, dropping any that reach zero.

    Returns the gain, and whether those that remain are too nearly collinear for the matrix.
    """
    kinked, total, flat = (l1 > 0) | (lowest == 0), 0.0, False
    for _ in range(len(x) + 1):
        face = np.flatnonzero((x != 0) | ~kinked)
        if not len(face):
            break
        values, block = x[face], hessian.take(face, axis=0).take(face, axis=1)
        slope = gradient[face] + l1[face] * np.sign(values)
        upper, newton, failed = lapack.dposv((block + 1e-12 * np.eye(len(face))).T, -slope)
        flat = bool(failed or upper.diagonal().min() ** 2 < _FLAT)
        if failed:
            break
        crossing = kinked[face] & ((values + newton) * values < 0)
        moves = [np.where(crossing, -values, newton)]
        if crossing.any():
            moves += _walk(upper, values, newton, kinked[face])
        gains = [-inner(move, slope + 0.5 * np.einsum("ij,j", block, move)) for move in moves]
        if max(gains) <= 0 and not crossing.any():
            break
        move = np.zeros_like(x)
        move[face] = moves[int(np.argmax(gains)) if max(gains) > 0 else 1]
        x += move
        gradient += np.einsum("ij,j", hessian, move)
        total += max(gains)
        if not crossing.any():
            break
    return total, flat


def _walk(upper: Array, values: Array, newton: Array, kinked: Array) -> list[Array]:
    """Follow the Newton step, pinning each coefficient that reaches zero and re-aiming the rest.

    Pinning is a rank-one change to the inverse, so one factor serves many. Returns the move up to
    the first zero, which rounding cannot spoil, and the whole move.
    """
    position, remaining = values.copy(), newton.copy()
    moves: list[Array] = []
    pins = np.zeros((min(len(values), _PINS), len(values)))
    for count in range(len(pins)):
        reach = np.where(kinked & (position * remaining < 0), -position / remaining, np.inf)
        j = int(np.argmin(reach))
        if reach[j] >= 1:
            position += remaining
            break
        position += reach[j] * remaining
        position[j] = 0.0
        moves = moves or [position - values]
        response = lapack.dpotrs(upper, np.eye(1, len(values), j)[0])[0]
        response -= np.einsum("i,ij", pins[:count, j], pins[:count])
        if response[j] <= 0:
            break
        pins[count] = response / np.sqrt(response[j])
        remaining = (1 - reach[j]) * (remaining - response * (remaining[j] / response[j]))
        remaining[kinked & (position == 0)] = 0.0
    return [*moves, position - values]
