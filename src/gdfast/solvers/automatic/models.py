"""Local models of the objective. Each proposes a step, and learns from the steps taken."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gdfast.arrays import EPSILON, Array, inner
from gdfast.solvers.automatic.hessians import Formed, Hessian
from gdfast.solvers.automatic.lasso import minimize_quadratic
from gdfast.solvers.automatic.metrics import Diagonal, Metric
from gdfast.solvers.automatic.problem import Point, Problem

_MEMORY_ENTRIES = 1 << 21
_PINNING_ROUNDS = 6
_NEAR_ZERO = 1.01  # A step that would stop just short of a zero goes on to it.


class Step(NamedTuple):
    direction: Array
    gap: float  # The model's estimate of how much the objective can still fall.
    complete: bool = True  # Whether the direction leads all the way to the model's minimum.
    rounding: float = 0.0  # In `gap`, from terms of the matrix that cancel.


class Model(ABC):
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
        # Dense columns may be nearly equal. Stopping one alone at zero would then spoil the step.
        dense = np.zeros(phi.shape, bool)
        dense[:, self._problem.dense_columns] = True
        while True:
            pairs = [(move * free, change * free) for move, change, _ in self.pairs]
            usable = [(s, y, curvature) for s, y in pairs if (curvature := inner(s, y)) > 0]
            direction = -self._inverse_times(steepest * free, usable, free)
            crossing = dense & ((phi + direction) * side < 0)
            if not (blocked := crossing & (phi == 0)).any():
                break
            free &= ~blocked
        gap = abs(0.5 * inner(direction, steepest))
        if crossing.any():
            direction *= np.min(-phi[crossing] / direction[crossing]) * (1 + 4 * EPSILON)
        # Stopping coefficients at zero can turn a long step uphill, but never a short one.
        for _ in range(60):
            clipped = np.where((phi + direction) * side < 0, -phi, direction)
            if inner(clipped, steepest) < 0 or gap == 0:
                break
            direction *= 0.5
        return Step(clipped, gap)


class ActiveSet(Model):
    """Newton's step on the coefficients in use, for L1 with any kind of Hessian.

    Those that would cross zero are pinned there, and the rest are aimed again.
    """

    def __init__(self, problem: Problem, hessians: Sequence[Hessian]) -> None:
        self._problem, self._hessians = problem, hessians

    def step(self, point: Point) -> Step:
        steepest = self._problem.steepest(point)
        sides = np.sign(np.where(point.phi != 0, point.phi, -steepest))
        free = sides != 0
        free[:, -1], sides[:, -1] = True, 0.0
        shape = (1, -1) if self._problem.coupled else sides.shape
        parts = zip(*(a.reshape(shape) for a in (point.phi, steepest, sides, free)), strict=True)
        steps = [self._step(h, *part) for h, part in zip(itertools.cycle(self._hessians), parts)]
        direction = np.reshape([step.direction for step in steps], sides.shape)
        return Step(direction, sum(step.gap for step in steps), complete=False)

    def learn(self, move: Array, gradient_change: Array) -> None:
        """Nothing: its Hessians are renewed at each step, or never change."""

    def _step(self, hessian: Hessian, phi: Array, slope: Array, side: Array, free: Array) -> Step:
        steps, pinned = [Step(np.zeros_like(phi), 0.0)], np.zeros_like(phi)
        diagonal, (l1, l2, _) = np.zeros_like(phi), self._problem.penalty
        along = functools.partial(self._best_along, phi, side)
        for rounds_left in reversed(range(_PINNING_ROUNDS)):
            (kept,) = np.nonzero(free)
            inverse, move = hessian.factor(kept), pinned.copy()
            shifted = slope + hessian.times(pinned) if pinned.any() else slope
            move[kept], diagonal[kept] = -inverse.solve(shifted[None, kept])[0], inverse.diagonal
            crossing = (phi + move) * side < 0
            if not pinned.any():  # Newton's own step needs no product, which rounding could spoil.
                steps.append(along(move, inner(slope, move), -inner(slope, move)))
            if pinned.any() or crossing.any():
                clipped = np.where(crossing, -phi, move)
                curvature = inner(clipped, hessian.times(clipped) + EPSILON * diagonal * clipped)
                steps.append(along(clipped, inner(slope, clipped), curvature))
            own = (l1 * side + l2 * phi * np.abs(side))[kept]
            for flat in inverse.idle_space.T:  # These change no score, but L1 may still gain.
                direction = np.zeros_like(phi)
                direction[kept] = -inner(flat, own) * flat
                curvature = l2 * inner(direction * side, direction * side)
                initial = max(inner(own, direction[kept]), inner(slope, direction))
                steps.append(along(direction, initial, curvature))
            if not crossing.any():
                break
            # Keeping out those that would enter on the wrong side costs nothing, so it comes first.
            if (crossing & (phi == 0)).any():
                crossing = (
                    (phi == 0) & (side != 0) & (crossing | (rounds_left < _PINNING_ROUNDS // 2))
                )
            free, pinned = free & ~crossing, np.where(crossing, -phi, pinned)
        return max(steps, key=lambda step: step.gap)

    def _best_along(
        self, phi: Array, side: Array, direction: Array, initial: float, curvature: float
    ) -> Step:
        """The model is a parabola whose slope jumps wherever a coefficient crosses zero."""
        (closing,) = np.nonzero(direction * side < 0)
        closing = closing[np.argsort(-phi[closing] / direction[closing])]
        kinks, penalty = np.abs(phi[closing] / direction[closing]), self._problem.penalty
        jumps = (np.inf if penalty.positive else 2 * penalty.l1) * np.abs(direction[closing])
        slopes = initial + np.append(0.0, np.cumsum(jumps))
        n_crossed = np.count_nonzero(slopes[:-1] + jumps + max(curvature, 0.0) * kinks < 0)
        length = -slopes[n_crossed] / curvature if curvature > 0 else np.inf
        if n_crossed < len(kinks) and kinks[n_crossed] <= _NEAR_ZERO * length:
            length = kinks[n_crossed]
        if not (initial < 0 and 0 < length < np.inf):
            return Step(np.zeros_like(phi), 0.0)
        move, zeroed = length * direction, closing[np.abs(kinks - length) <= 4 * EPSILON * length]
        move[zeroed] = -phi[zeroed]
        gain = -length * (initial + 0.5 * curvature * length)
        return Step(move, gain - inner(jumps[:n_crossed], length - kinks[:n_crossed]))


class Proximal(Model):
    """A quadratic with the exact L1 term, which yields exact zeros. BFGS corrects its matrices."""

    def __init__(self, problem: Problem, hessians: Sequence[Formed]) -> None:
        self._problem, self._resolved = problem, True
        self._careful = ActiveSet(problem, hessians)
        self._hessians = [hessian.symmetric.copy() for hessian in hessians]
        self._side = len(self._hessians[0])
        penalized = np.arange(self._side) % (problem.rows.n_columns + 1) < problem.rows.n_columns
        self._l1 = problem.penalty.l1 * penalized
        self._lowest = np.where(penalized & problem.penalty.positive, 0.0, -np.inf)

    def step(self, point: Point) -> Step:
        sides = zip(*(a.reshape(-1, self._side) for a in (point.phi, point.gradient)), strict=True)
        directions, gap, complete, rounding = [], 0.0, True, 0.0
        for index, (start, gradient) in enumerate(sides):
            hessian = self._hessians[index % len(self._hessians)]
            end, solved = minimize_quadratic(
                hessian, gradient, start, self._l1, self._lowest, point.value
            )
            move, complete = end - start, complete and solved
            # Along a flat direction, rounding can make the curvature seem to be below zero.
            curvature = max(inner(move, np.einsum("ij,j", hessian, move)), 0.0)
            error = EPSILON * inner(move, hessian.diagonal() * move)
            gain = -inner(move, gradient) - error - 0.5 * curvature
            gain -= inner(self._l1, np.abs(end) - np.abs(start))
            directions.append(move)
            gap, rounding = gap + gain, rounding + error
        self._resolved = complete
        direction = np.concatenate(directions).reshape(point.phi.shape)
        step = Step(direction, max(gap, 0.0), complete, rounding)
        if complete:
            return step
        # Some columns are too nearly collinear for the matrix alone, and need the rows.
        return max(step, self._careful.step(point), key=lambda option: option.gap)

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
