"""Bounding the gap to the optimum by a quadratic that lies below the objective.

Give some rows their minorant's curvature h (see `MomentsRequest`) and the others none, and let d
be the Newton step for the Hessian H that results. The slopes l'(z) + h x·d then balance the
gradient, so they are a point of the dual problem, as long as each lies in its loss's range. It does
if the row's share of the Newton decrement d·Hd / 2 is within the budget, and the duality gap is
then about that decrement. Any rows will do: fewer only make the bound larger.

Columns may be left out of H too. A penalty must then absorb what is left of their gradient.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gdfast.arrays import EPSILON, Array, inner
from gdfast.solvers.automatic.factor import Inverse
from gdfast.solvers.automatic.hessians import Hessian, Unformed
from gdfast.solvers.automatic.problem import Point, Problem

_OVERSHOOT, _CLEARANCE = 2.0, 1.2
_LEAST_ROUNDING = 32 * EPSILON  # Of a sum of slopes, relative to their size.


class Flat(NamedTuple):
    """Directions without curvature, among the flattened parameters from `offset` on."""

    offset: int
    #: Parameters that have none by themselves.
    empty: Array
    #: Combinations, as columns.
    directions: Array


class Bound(NamedTuple):
    #: How far above the optimum the objective is at most, if this `holds`.
    gap: float
    #: What the curvatures were computed for, and the most that any row may have needed.
    budget: float
    needed: float
    #: The Newton step and its predicted gain, as if all rows curved like the chosen ones.
    step: Array | None = None
    gain: float = 0.0
    flat: Sequence[Flat] = ()

    @property
    def holds(self) -> bool:
        return self.needed <= self.budget

    def proves(self, gap: float) -> bool:
        return self.holds and self.gap <= gap


def bound(
    problem: Problem,
    point: Point,
    hessians: Sequence[Hessian],
    share: float,
    budget: float,
    kept: Array | None = None,
    spare: float = 0.0,
    enlargements: int = 0,
) -> Bound:
    """`hessians` are of the mean over rows that hold `share` of the weight.

    `kept[output, column + 1]` says which parameters they are to cover, if not all. `spare` is a
    gap that is too small to matter. Up to `enlargements` times, parameters that the step pushes
    off their kinks are added.
    """
    side = point.phi.size if problem.coupled else point.phi.shape[1]
    slopes = problem.steepest(point).reshape(-1, side).copy()
    step: Array = np.zeros_like(slopes)
    flat = []
    penalty = (
        problem.flat_penalty if problem.coupled and problem.penalty.kinked else problem.penalty
    )
    left = np.zeros_like(slopes)  # The steepest subgradient, after the step.
    decrement = needed = unexplained = 0.0
    for index, slope in enumerate(slopes):
        hessian, offset = hessians[index % len(hessians)], index * side
        phi, gradient = (a.reshape(-1, side)[index] for a in (point.phi, point.gradient))
        chosen = None if kept is None else np.flatnonzero(kept.reshape(-1, side)[index])
        for remaining in reversed(range(enlargements + 1)):
            inverse, within = hessian.factor(chosen), slice(None) if chosen is None else chosen
            step[index, within] = -inverse.solve(slope[None, within])[0]
            if chosen is None or len(chosen) == side:
                break
            left[index] = penalty.steepest(phi, gradient + hessian.times(step[index]))
            left[index, chosen] = 0.0
            if not (remaining and left[index].any()):
                break
            (entering,) = np.nonzero(left[index])
            slope[entering] = (gradient + penalty.l1_slope(phi, -left[index]))[entering]
            chosen = np.union1d(chosen, entering)

        own = max(-0.5 * inner(slope, step[index]) / share, 0.0)
        decrement, needed = decrement + own, max(needed, own)
        if not (inverse.conditioning and inverse.diagonal.all()):
            parameters = np.arange(side)[within]
            unexplained += _unexplained(problem, point, inverse, slope, parameters, share == 1)
            directions = np.zeros((side, inverse.null_space.shape[1]))
            directions[within] = inverse.null_space
            flat.append(Flat(offset, parameters[inverse.diagonal <= 0], directions))

    gap = decrement + unexplained + absorbed(problem, point, left.reshape(point.phi.shape))
    step = step.reshape(point.phi.shape)
    if problem.coupled and not problem.penalty.kinked:
        step -= step.mean(axis=0)  # The same chances, for the least penalty.
    at_hand = [each for each in hessians if isinstance(each, Unformed)]
    if needed > budget and at_hand:
        by_rows = _row_by_row(problem, point, at_hand, step / share, spare / share) * share
        if by_rows < math.inf:
            gap, needed = gap + by_rows, 0.0
    return Bound(gap, budget, needed, step, decrement * share, flat)


def _row_by_row(
    problem: Problem, point: Point, hessians: Sequence[Unformed], step: Array, spare: float
) -> float:
    """The mean duality gap of the rows, from how far each score must go to have its new slope.

    A budget allows for one row taking the whole step, which with the rows at hand need not be
    assumed. Moves too short to measure are lengthened, at a cost of at most `spare`.
    """
    rows = hessians[0].rows
    steps, weights = step.reshape(len(hessians), -1), rows.row_weights / rows.weights.total
    weighted = np.vstack([h.slope_changes(own) for h, own in zip(hessians, steps, strict=True)])
    changes = np.divide(weighted, weights, np.zeros_like(weighted), where=weights > 0)
    at = rows.pointwise(problem.loss, problem.uncentered(point.phi))
    if problem.coupled:  # Its slopes are chances, less one for the row's own class.
        in_range = (np.abs(changes) <= 0.5 * at.score).all()
        gap = float(np.sum(weighted * changes / at.score, where=changes != 0))
        return gap if in_range else math.inf
    moves = np.abs(rows.product(problem.uncentered(step)))
    moves = _OVERSHOOT * moves + min(spare / max(float(np.abs(weighted).sum()), 1e-300), 1.0)
    further = rows.at_scores(problem.loss, at.score + np.sign(changes) * moves)
    rise = np.abs(further.slope - at.slope) + 4 * EPSILON * np.abs(at.slope)
    # A slope that is only just reached is one that a separated row approaches forever.
    reached = (rise >= _CLEARANCE * np.abs(changes)) | (changes == 0)
    return inner(np.abs(weighted), moves) if reached.all() else math.inf


def absorbed(problem: Problem, point: Point, steepest: Array) -> float:
    """The gap that these subgradients of the coefficients can hide, given the penalty alone."""
    if not steepest.any():
        return 0.0
    penalty, slopes = problem.penalty, np.abs(steepest[:, :-1])
    slopes -= _LEAST_ROUNDING * math.sqrt(point.squared_slope) * problem.baselines
    np.maximum(slopes, 0.0, out=slopes)
    by_l2, l1 = np.einsum("cj,cj->j", slopes, slopes), penalty.l1[:-1]
    np.divide(by_l2, penalty.l2[:-1], out=by_l2, where=by_l2 > 0)
    if not penalty.has_l1:
        return float(by_l2.sum()) / 2
    # The optimum's L1 term is at most the objective.
    l1_terms = float((penalty.l1 * np.abs(point.phi)).sum()) + abs(point.value)
    by_l1 = np.max(slopes / l1, where=l1 > 0, initial=0.0) * l1_terms
    return float(by_l2.sum(where=l1 == 0) / 2 + min(by_l2.sum(where=l1 > 0) / 2, by_l1))


def stationary(problem: Problem, point: Point, budget: float) -> Bound:
    """The gains from moving each parameter alone, added up. `point` has the minorant's diagonal.

    This bounds nothing. But where it is down to rounding, the point is the exact optimum of data
    that differ from the user's by rounding.
    """
    assert point.moments is not None
    slopes, (first, second) = problem.steepest(point), point.moments
    diagonal = np.column_stack([second, first[:, -1]]) + problem.penalty.l2 + 0 * slopes
    empty = diagonal <= 0
    gain = 0.5 * float(np.sum(slopes**2 / diagonal, where=~empty))
    if slopes[empty].any():
        noise = _rounding(problem, point, all_rows=True) * _magnitudes(problem)
        gain += math.inf if (empty & (np.abs(slopes) > noise)).any() else 0.0
    flat = [Flat(0, np.flatnonzero(empty), np.zeros((empty.size, 0)))] if empty.any() else []
    return Bound(gain, budget, 0.0, flat=flat)


def _unexplained(
    problem: Problem, point: Point, inverse: Inverse, slope: Array, kept: Array, all_rows: bool
) -> float:
    """The gap along directions without curvature: none if their gradient is only rounding."""
    columns, slope = kept % point.phi.shape[1], slope[kept]
    center, empty = np.append(problem.center, 0.0)[columns], inverse.diagonal <= 0
    rounding = _rounding(problem, point, all_rows)
    noise = rounding * np.abs(center)
    if all_rows and (np.abs(slope) > noise)[empty].any():
        # Newton steps put a row on a kink only to within its score's rounding.
        on_kink = point.typical_curvature * problem.score_error(point)
        excused = problem.loss.piecewise and problem.penalty.absent and not problem.has_alternative
        noise = (rounding + on_kink * excused) * _magnitudes(problem)[columns]
    if (np.abs(slope) > noise)[empty].any():
        return math.inf

    idle = inverse.idle_space
    spread = np.sqrt(inverse.diagonal / max(point.typical_curvature, 1e-300))
    noise = rounding * (spread + np.abs(center))
    if inverse.terms is not None:  # A far-out row that is fitted exactly adds no rounding.
        relative = rounding / max(math.sqrt(point.squared_slope), 1e-300)
        noise = np.where(inverse.terms > 0, np.minimum(noise, 4 * relative * inverse.terms), noise)
    noise += EPSILON * problem.penalty.l1[columns]
    if problem.minimum_norm:  # Columns that are collinear to their own precision count as such.
        precision = np.finfo(problem.rows.dtype).eps * math.sqrt(point.squared_slope)
        noise *= max(precision / rounding, 1)
    excess = np.maximum(np.abs(slope @ idle) - noise @ np.abs(idle), 0.0)
    if not excess.any():
        return 0.0
    # Charge each direction's slope to the coefficient that it moves most.
    moves = np.abs(idle) * (columns < problem.rows.n_columns)[:, None]
    charges = np.where(excess > 0, excess / moves.max(axis=0), 0.0)
    charged = np.bincount(columns[moves.argmax(axis=0)], charges, point.phi.shape[1])[None]
    return absorbed(problem, point, charged) if np.isfinite(charged).all() else math.inf


def _rounding(problem: Problem, point: Point, all_rows: bool) -> float:
    """The error in the gradient for a column of ones.

    Sorted rows can make it far larger than is usual. That is allowed for only where no other rows
    could show it to be real.
    """
    relative = _LEAST_ROUNDING + 4 * EPSILON * math.sqrt(problem.rows.weights.n_rows) * all_rows
    return max(relative * math.sqrt(point.squared_slope), 1e-300)


def _magnitudes(problem: Problem) -> Array:
    """The root mean square of each column over all rows, and then the intercept's."""
    return np.append(np.sqrt(problem.rows.column_moments(0 * problem.center).second), 1.0)
