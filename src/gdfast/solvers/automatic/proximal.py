"""The proximal Newton step: a quadratic's minimum under the exact L1 term and bounds.

Coordinate descent finds which coefficients rest on kinks (Friedman, Hastie and Tibshirani, 2010),
and Newton steps on the others make up for its slowness where columns are correlated.
"""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import lapack

from gdfast.arrays import EPSILON, Array, cholesky, inner, matvec
from gdfast.kernels.coordinates import coordinate_sweeps
from gdfast.penalty import Penalty
from gdfast.solvers.automatic.active_set import ActiveSet
from gdfast.solvers.automatic.hessians import Formed
from gdfast.solvers.automatic.model import Model, Step
from gdfast.solvers.automatic.problem import Point, Problem

_ROUNDS, _PINS = 50, 100
#: What a unit diagonal gains, for sweeps and for factors, and a pivot that this starts to distort.
_JITTER, _FACTOR_JITTER, _FLAT = 1e-13, 1e-12, 1e-9
#: Gains, relative to the objective, that end the sweeps and the Newton steps.
_SWEPT, _SOLVED = 1e-15, 1e-12
_LEAST_SWEEPS, _COLUMNS_PER_SWEEP = 10, 20  # About the price of one factor.
_LEAST_SEEN = 1e-8  # Of the modelled curvature, for a move to be learnt from.


class Proximal(Model):
    """BFGS corrects its matrices."""

    def __init__(self, problem: Problem, hessians: Sequence[Formed]) -> None:
        #: Whether the last step needed only the matrices, and not the rows.
        self.resolved = True
        self._careful = ActiveSet(problem, hessians)
        self._hessians = [hessian.symmetric.copy() for hessian in hessians]
        self._side = len(self._hessians[0])
        self._penalty = problem.penalty.take(np.arange(self._side))

    def step(self, point: Point) -> Step:
        sides = zip(*(a.reshape(-1, self._side) for a in (point.phi, point.gradient)), strict=True)
        directions, gap, complete, rounding = [], 0.0, True, 0.0
        for index, (start, gradient) in enumerate(sides):
            hessian = self._hessians[index % len(self._hessians)]
            end, solved = _minimum(hessian, gradient, start, self._penalty, abs(point.value))
            move, complete = end - start, complete and solved
            # Along a flat direction, rounding can make the curvature seem to be below zero.
            curvature = max(inner(move, matvec(hessian, move)), 0.0)
            error = EPSILON * inner(move, hessian.diagonal() * move)
            gain = -inner(move, gradient) - error - 0.5 * curvature
            gain -= inner(self._penalty.l1, np.abs(end) - np.abs(start))
            directions.append(move)
            gap, rounding = gap + gain, rounding + error
        self.resolved = complete
        direction = np.concatenate(directions).reshape(point.phi.shape)
        step = Step(direction, max(gap, 0.0), complete, rounding)
        if complete:
            return step
        # Some columns are too nearly collinear for the matrix alone, and need the rows.
        return max(step, self._careful.step(point), key=lambda option: option.gap)

    def learn(self, move: Array, gradient_change: Array) -> None:
        if not self.resolved:  # Along flat directions a change in the gradient is mostly rounding.
            return
        sides = zip(*(a.reshape(-1, self._side) for a in (move, gradient_change)), strict=True)
        for index, (s, y) in enumerate(sides):
            hessian = self._hessians[index % len(self._hessians)]
            expected = matvec(hessian, s)
            modelled, seen = inner(s, expected), inner(s, y)
            if modelled > 0 and seen > _LEAST_SEEN * modelled:
                hessian += np.outer(y, y / seen)
                hessian -= np.outer(expected, expected / modelled)


def _minimum(
    hessian: Array, gradient: Array, start: Array, penalty: Penalty, objective: float
) -> tuple[Array, bool]:
    """Of the quadratic about `start`, which holds the L2 term, and whether it was reached."""
    diagonal = hessian.diagonal()
    scale = np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
    hessian = hessian / scale / scale[:, None]
    np.fill_diagonal(hessian, 1.0 + _JITTER)
    only_costs = (diagonal <= 0) & (penalty.l1 > 0)
    start, units = np.where(only_costs, penalty.projected(0 * start), start), 1 / scale
    gradient, x, scaled = gradient * units, start / units, penalty.rescaled(units)
    sweeps = len(start) // _COLUMNS_PER_SWEEP
    for _ in range(_ROUNDS):
        model = hessian, gradient, x, scaled.l1, scaled.lower, scaled.upper
        settled = coordinate_sweeps(*model, _SWEPT * objective, _LEAST_SWEEPS + sweeps)
        gain, flat = _descend_on_face(hessian, gradient, x, scaled)
        solved = settled and gain <= _SOLVED * objective and not flat
        if solved or flat:
            break
    end = np.where(x == 0, 0.0, start + (x - start / units) * units)
    if penalty.bounded:
        end = np.select([x == scaled.lower, x == scaled.upper], [penalty.lower, penalty.upper], end)
    return penalty.projected(end), solved


def _descend_on_face(
    hessian: Array, gradient: Array, x: Array, penalty: Penalty
) -> tuple[float, bool]:
    """Newton steps on the coefficients that are off their kinks, dropping any that reach one.

    Returns the gain, and whether those that remain are too nearly collinear for the matrix.
    """
    total, flat = 0.0, False
    for _ in range(len(x) + 1):
        if not len(face := np.flatnonzero(~penalty.at_kink(x))):
            break
        block = hessian.take(face, axis=0).take(face, axis=1)
        upper, pivot = cholesky(block + _FACTOR_JITTER * np.eye(len(face)))
        flat = pivot < _FLAT
        if not pivot:
            break
        slope = (gradient + penalty.l1 * np.sign(x))[face]
        newton = lapack.dpotrs(upper, -slope)[0]
        low, high = (limit[face] for limit in penalty.room(x, x))
        moves = [np.clip(newton, low, high)]
        if crosses := (moves[0] != newton).any():
            moves += _walk(upper, newton, low, high)
        gains = [-inner(move, slope + 0.5 * matvec(block, move)) for move in moves]
        if max(gains) <= 0 and not crosses:
            break
        move = np.zeros_like(x)
        move[face] = moves[int(np.argmax(gains)) if max(gains) > 0 else 1]
        x[:] = penalty.moved(x, move)
        gradient += matvec(hessian, move)
        total += max(gains)
        if not crosses:
            break
    return total, flat


def _walk(upper: Array, newton: Array, low: Array, high: Array) -> list[Array]:
    """Follow the Newton step, pinning each coefficient that reaches a limit and re-aiming the rest.

    Pinning is a rank-one change to the inverse, so one factor serves many. Returns the move up to
    the first limit, which rounding cannot spoil, and the whole move.
    """
    move, remaining = np.zeros_like(newton), newton.copy()
    first: list[Array] = []
    pins = np.zeros((min(len(move), _PINS), len(move)))
    for count in range(len(pins)):
        limits = np.where(remaining > 0, high, low)
        lengths = np.where(remaining != 0, (limits - move) / remaining, np.inf)
        j = int(np.argmin(lengths))
        if lengths[j] >= 1:
            move += remaining
            break
        move += lengths[j] * remaining
        move[j] = limits[j]
        first = first or [move.copy()]
        response = lapack.dpotrs(upper, np.eye(1, len(move), j)[0])[0]
        response -= np.einsum("i,ij", pins[:count, j], pins[:count])
        if response[j] <= 0:
            break
        pins[count] = response / np.sqrt(response[j])
        remaining = (1 - lengths[j]) * (remaining - response * (remaining[j] / response[j]))
        remaining[(move == low) | (move == high)] = 0.0
    return [*first, move]
