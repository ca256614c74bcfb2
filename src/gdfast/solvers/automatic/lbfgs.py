"""L-BFGS on top of a metric (Nocedal, 1980), and with kinks OWL-QN (Andrew and Gao, 2007)."""

from collections import deque

import numpy as np

from gdfast.arrays import EPSILON, Array, inner
from gdfast.solvers.automatic.metrics import Diagonal, Metric
from gdfast.solvers.automatic.model import Model, Step
from gdfast.solvers.automatic.problem import Point, Problem

#: The history holds as many pairs as fit this many entries, within limits that a huge model lowers.
_MEMORY_ENTRIES, _MOST_PAIRS, _LEAST_PAIRS = 1 << 19, 40, 8
_HUGE, _LEAST_HUGE_PAIRS = 1e7, 3
_AGED_PAIRS = 3
_HALVINGS = 60

Pair = tuple[Array, Array, float]  # A move, the gradient's change, and their product.


class QuasiNewton(Model):
    def __init__(self, problem: Problem, metric: Metric) -> None:
        self._problem, self.metric = problem, metric
        size = problem.n_outputs * (problem.rows.n_columns + 1)
        least = _LEAST_HUGE_PAIRS if size > _HUGE else _LEAST_PAIRS
        self.pairs: deque[Pair] = deque(
            maxlen=min(max(_MEMORY_ENTRIES // size, least), _MOST_PAIRS)
        )

    def learn(self, move: Array, gradient_change: Array) -> None:
        if (curvature := inner(move, gradient_change)) > 0:
            self.pairs.append((move, gradient_change, curvature))

    def step(self, point: Point) -> Step:
        if self._problem.penalty.kinked:
            return self._orthant_step(point)
        direction = -self._inverse_times(point.gradient, list(self.pairs), None)
        return Step(direction, abs(0.5 * inner(direction, point.gradient)))

    def _precondition(self, vector: Array, free: Array | None) -> Array:
        step = self.metric.solve(vector, free)
        if self._problem.coupled and free is None:
            step -= step.mean(axis=0)  # Raising all classes alike changes nothing.
        return step

    def _inverse_times(self, gradient: Array, pairs: list[Pair], free: Array | None) -> Array:
        """The two-loop recursion."""
        vector, weights = gradient.copy(), []
        for move, change, curvature in reversed(pairs):
            weights.append(inner(move, vector) / curvature)
            vector -= weights[-1] * change
        vector = self._precondition(vector, free)
        # The overall size of a diagonal, or of a curvature that has aged, is its least sure part.
        aged = len(pairs) > _AGED_PAIRS and not self._problem.loss.quadratic
        if aged or (pairs and isinstance(self.metric, Diagonal)):
            _, change, curvature = pairs[-1]
            vector *= curvature / max(inner(change, self._precondition(change, free)), 1e-300)
        for (move, change, curvature), weight in zip(pairs, reversed(weights), strict=True):
            vector += (weight - inner(change, vector) / curvature) * move
        return vector

    def _orthant_step(self, point: Point) -> Step:
        """One that stops each coefficient at its next kink."""
        penalty, steepest = self._problem.penalty, self._problem.steepest(point)
        free = (steepest != 0) | ~penalty.at_kink(point.phi)
        low, high = penalty.room(point.phi, -steepest)
        # Dense columns may be nearly equal. Stopping one alone would then spoil the step.
        dense = np.s_[:, self._problem.dense_columns]
        while True:
            pairs = [(move * free, change * free) for move, change, _ in self.pairs]
            usable = [(s, y, curvature) for s, y in pairs if (curvature := inner(s, y)) > 0]
            direction = -self._inverse_times(steepest * free, usable, free)
            shares = np.clip(direction[dense], low[dense], high[dense]) / direction[dense]
            if not (blocked := shares == 0).any():
                break
            free[dense] &= ~blocked
        gap = abs(0.5 * inner(direction, steepest))
        direction *= np.min(shares * (1 + 4 * EPSILON), where=shares < 1, initial=1.0)
        # Stopping coefficients can turn a long step uphill, but never a short one.
        for _ in range(_HALVINGS):
            clipped = np.clip(direction, low, high)
            if inner(clipped, steepest) < 0 or gap == 0:
                break
            direction *= 0.5
        return Step(clipped, gap)
