"""Newton's step on the coefficients that are off their kinks (Bertsekas, 1982).

It takes any kind of Hessian. Coefficients that would cross a kink are pinned there, and the rest
are aimed again.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from gdfast.arrays import EPSILON, Array, inner
from gdfast.solvers.automatic.hessians import Hessian
from gdfast.solvers.automatic.model import Model, Step
from gdfast.solvers.automatic.problem import Point, Problem

_PINNING_ROUNDS = 6
_LEAST_SHARE = 1e-9  # Of a flat direction, with the columns scaled alike.
_NEAR_KINK = 1.01  # A step that would stop just short of a kink goes on to it.


class ActiveSet(Model):
    def __init__(self, problem: Problem, hessians: Sequence[Hessian]) -> None:
        self._problem, self._hessians = problem, hessians
        self._penalty = problem.flat_penalty if problem.coupled else problem.penalty

    def step(self, point: Point) -> Step:
        arrays = point.phi, self._problem.steepest(point)
        parts = zip(*(a.reshape(-1, len(self._penalty.l1)) for a in arrays), strict=True)
        steps = [self._step(h, *part) for h, part in zip(itertools.cycle(self._hessians), parts)]
        direction = np.reshape([step.direction for step in steps], point.phi.shape)
        return Step(direction, sum(step.gap for step in steps), complete=False)

    def _step(self, hessian: Hessian, phi: Array, slope: Array) -> Step:
        penalty, at_kink = self._penalty, self._penalty.at_kink(phi)
        free, (low, high) = (slope != 0) | ~at_kink, penalty.room(phi, -slope)
        steps, pinned, diagonal = [Step(0 * phi, 0.0)], np.zeros_like(phi), np.zeros_like(phi)
        l1_slope = penalty.l1_slope(phi, -slope)
        along = functools.partial(self._best_along, phi, l1_slope)
        for rounds_left in reversed(range(_PINNING_ROUNDS)):
            (kept,) = np.nonzero(free)
            inverse, move = hessian.factor(kept), pinned.copy()
            shifted = slope + hessian.times(pinned) if pinned.any() else slope
            move[kept], diagonal[kept] = -inverse.solve(shifted[None, kept])[0], inverse.diagonal
            clipped = np.clip(move, low, high)
            crossing = clipped != move
            if not pinned.any():  # Newton's own step needs no product, which rounding could spoil.
                steps.append(along(move, inner(slope, move), -inner(slope, move)))
            if pinned.any() or crossing.any():
                curvature = inner(clipped, hessian.times(clipped) + EPSILON * diagonal * clipped)
                steps.append(along(clipped, inner(slope, clipped), curvature))
            own = (l1_slope + penalty.l2 * phi)[kept]
            for flat in inverse.idle_space.T:  # These change no score, but L1 may still gain.
                # Rounding alone gives other columns a share, which would send the rest far off.
                clear = np.abs(flat) * np.sqrt(inverse.diagonal) > _LEAST_SHARE
                if not inner(flat * clear, own):
                    continue
                # Beside a far-out row even the smallest shares are needed to keep the scores.
                flat *= clear | ~at_kink[kept]
                direction = np.zeros_like(phi)
                direction[kept] = -inner(flat, own) * flat
                initial = max(inner(own, direction[kept]), inner(slope, direction))
                steps.append(along(direction, initial, inner(penalty.l2 * direction, direction)))
            if not crossing.any():
                break
            # Keeping out those that would enter on the wrong side costs nothing, so it comes first.
            if (blocked := crossing & (clipped == 0)).any():
                crossing, clipped = blocked | at_kink & (rounds_left < _PINNING_ROUNDS // 2), pinned
            free, pinned = free & ~crossing, np.where(crossing, clipped, pinned)
        return max(steps, key=lambda step: step.gap)

    def _best_along(
        self, phi: Array, l1_slope: Array, direction: Array, initial: float, curvature: float
    ) -> Step:
        """The model is a parabola whose slope jumps at each zero, and without limit at a bound."""
        penalty = self._penalty
        bounds = np.where(direction > 0, penalty.upper, penalty.lower)
        zeros = np.flatnonzero(direction * l1_slope < 0)
        moving = np.append(zeros, np.flatnonzero(np.isfinite(bounds) & (direction != 0)))
        is_zero = np.arange(len(moving)) < len(zeros)
        moves = np.where(is_zero, 0.0, bounds[moving]) - phi[moving]
        jumps = np.where(is_zero, -2 * (l1_slope * direction)[moving], np.inf)
        order = np.argsort(kinks := np.abs(moves / direction[moving]), kind="stable")
        moving, moves, jumps, kinks = moving[order], moves[order], jumps[order], kinks[order]

        slopes = initial + np.append(0.0, np.cumsum(jumps))
        n_crossed = np.count_nonzero(slopes[1:] + max(curvature, 0.0) * kinks < 0)
        length = -slopes[n_crossed] / curvature if curvature > 0 else np.inf
        if n_crossed < len(kinks) and kinks[n_crossed] <= _NEAR_KINK * length:
            length = kinks[n_crossed]
        if not (initial < 0 and 0 < length < np.inf):
            return Step(np.zeros_like(phi), 0.0)
        move, reached = length * direction, np.abs(kinks - length) <= 4 * EPSILON * length
        move[moving[reached]] = moves[reached]
        gain = -length * (initial + 0.5 * curvature * length)
        return Step(move, gain - inner(jumps[:n_crossed], length - kinks[:n_crossed]))
