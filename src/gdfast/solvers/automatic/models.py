"""Local models of the objective. Each proposes a step, and learns from the steps taken."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gdfast.arrays import Array, inner
from gdfast.solvers.automatic.factor import Evidence
from gdfast.solvers.automatic.lasso import minimize_quadratic, step_on_flat_face
from gdfast.solvers.automatic.metrics import Diagonal, Metric
from gdfast.solvers.automatic.problem import Point, Problem

_MEMORY_ENTRIES = 1 << 21


class Step(NamedTuple):
    direction: Array
    gap: float  # The model's estimate of how much the objective can still fall.
    complete: bool = True  # Whether the direction leads all the way to the model's minimum.


class Model(ABC):
    #: The largest factor by which a sample's diagonal had to be raised.
    repair = 1.0

    @abstractmethod
    def step(self, point: Point) -> Step: ...

    @abstractmethod
    def learn(self, move: Array, gradient_change: Array) -> None: ...


class QuasiNewton(Model):
    """L-BFGS on top of a metric. With L1 or a sign constraint, steps stay within one orthant."""

    def __init__(self, problem: Problem, metric: Metric) -> None:
        self._problem, self.metric = problem, metric
        size = problem.n_outputs * (problem.rows.n_columns + 1)
        memory = min(max(_MEMORY_ENTRIES // (4 * size), 3 if size > 1e7 else 8), 40)
        self.pairs: deque[tuple[Array, Array, float]] = deque(maxlen=memory)

    def learn(self, move: Array, gradient_change: Array) -> None:
        if (curvature := inner(move, gradient_change)) > 0:
            self.pairs.append((move, gradient_change, curvature))

    def step(self, point: Point) -> Step:
        if self._problem.penalty.kinked:
            return self._orthant_step(point)
        direction = -self._inverse_times(point.gradient, list(self.pairs), None)
        return Step(direction, abs(0.5 * inner(direction, point.gradient)))

    def _precondition(self, vector: Array, free: Array | None) -> Array:
        if free is not None:
            assert isinstance(self.metric, Diagonal)
            return self.metric.solve(vector, free)
        step = self.metric.solve(vector)
        if self._problem.coupled:
            step -= step.mean(axis=0)  # Raising all classes alike changes nothing.
        return step

    def _inverse_times(
        self, gradient: Array, pairs: list[tuple[Array, Array, float]], free: Array | None
    ) -> Array:
        vector, weights = gradient.copy(), []
        for move, change, curvature in reversed(pairs):
            weights.append(inner(move, vector) / curvature)
            vector -= weights[-1] * change
        vector = self._precondition(vector, free)
        # The overall size of a diagonal, or of a curvature that has aged, is its least sure part.
        aged = len(pairs) > 3 and not self._problem.loss.quadratic
        if aged or (pairs and isinstance(self.metric, Diagonal)):
            _, change, curvature = pairs[-1]
            vector *= curvature / max(inner(change, self._precondition(change, free)), 1e-300)
        for (move, change, curvature), weight in zip(pairs, reversed(weights), strict=True):
            vector += (weight - inner(change, vector) / curvature) * move
        return vector

    def _orthant_step(self, point: Point) -> Step:
        steepest, phi = self._problem.steepest(point), point.phi
        side = np.where(phi != 0, np.sign(phi), -np.sign(steepest))
        free = side != 0
        free[:, -1], side[:, -1] = True, 0.0
        pairs = [(move * free, change * free) for move, change, _ in self.pairs]
        usable = [(s, y, curvature) for s, y in pairs if (curvature := inner(s, y)) > 0]
        direction = -self._inverse_times(steepest, usable, free)
        gap = abs(0.5 * inner(direction, steepest))
        # Stopping coefficients at zero can turn a long step uphill, but never a short one.
        for _ in range(60):
            clipped = np.where((phi + direction) * side < 0, -phi, direction)
            if inner(clipped, steepest) < 0 or gap == 0:
                break
            direction *= 0.5
        return Step(clipped, gap)


class Proximal(Model):
    """A quadratic with the exact L1 term, which yields exact zeros. BFGS corrects its matrices."""

    def __init__(
        self, problem: Problem, hessians: list[Array], evidence: Sequence[Callable[[], Evidence]]
    ) -> None:
        self._problem, self._evidence, self._resolved = problem, evidence, True
        self._hessians = [np.tril(lower) + np.tril(lower, -1).T for lower in hessians]
        self._side = len(hessians[0])
        penalized = np.arange(self._side) % (problem.rows.n_columns + 1) < problem.rows.n_columns
        self._l1 = problem.penalty.l1 * penalized
        self._lowest = np.where(penalized & problem.penalty.positive, 0.0, -np.inf)

    def step(self, point: Point) -> Step:
        sides = zip(*(a.reshape(-1, self._side) for a in (point.phi, point.gradient)), strict=True)
        directions, gap, complete = [], 0.0, True
        for index, (start, gradient) in enumerate(sides):
            hessian = self._hessians[index % len(self._hessians)]
            end, solved = minimize_quadratic(
                hessian, gradient, start, self._l1, self._lowest, point.value
            )
            move, complete = end - start, complete and solved
            gain = -inner(move, gradient + 0.5 * np.einsum("ij,j", hessian, move))
            gain -= inner(self._l1, np.abs(end) - np.abs(start))
            if not solved:
                evidence = self._evidence[index % len(self._hessians)]
                kinked = (self._l1 > 0) | (self._lowest == 0)
                other = step_on_flat_face(hessian, gradient, start, end, self._l1, kinked, evidence)
                move, gain = max((move, gain), other, key=lambda option: option[1])
            directions.append(move)
            gap += gain
        self._resolved = complete
        return Step(np.concatenate(directions).reshape(point.phi.shape), max(gap, 0.0), complete)

    def learn(self, move: Array, gradient_change: Array) -> None:
        if not self._resolved:  # Along flat directions a change in the gradient is mostly rounding.
            return
        sides = zip(*(a.reshape(-1, self._side) for a in (move, gradient_change)), strict=True)
        for index, (s, y) in enumerate(sides):
            hessian = self._hessians[index % len(self._hessians)]
            expected = np.einsum("ij,j", hessian, s)
            modelled, seen = inner(s, expected), inner(s, y)
            if modelled > 0 and seen > 1e-8 * modelled:
                hessian += np.outer(y, y / seen)
                hessian -= np.outer(expected, expected / modelled)
