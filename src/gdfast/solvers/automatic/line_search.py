"""A Wolfe line search. Each trial costs a pass, so the first is usually taken."""

import math

from gdfast.arrays import Array, inner
from gdfast.backends import MomentsRequest
from gdfast.kernels import stepping
from gdfast.losses import LogLinkLoss
from gdfast.solvers.automatic.problem import Point, Problem

_PATIENCE = 12  # Trials, after which any lower point will do.
#: A parabola's minimum is trusted if it keeps this share of the values that it comes from, lies
#: within this many steps, and they fit it this well.
_CANCELLED, _FURTHEST, _PARABOLA_ERROR = 1e-3, 100.0, 1e-12


def search(
    problem: Problem, start: Point, direction: Array, noise: float, request: MomentsRequest | None
) -> tuple[Point, float] | None:
    """A lower point and its step length, or None. The full step's pass also gathers `request`."""
    initial_slope = _slope(problem, start, direction, leaving=True)
    if not initial_slope < 0:
        return None
    first = low = 0.0, start.value, initial_slope
    high = math.inf, math.inf, math.inf
    length, best = 1.0, None
    for n_trials in range(1, stepping.MAX_TRIALS):
        phi = problem.penalty.moved(start.phi, length * direction)
        point = problem.evaluate(phi, request if n_trials == 1 else None)
        slope = _slope(problem, point, direction, leaving=False)
        if exact := _exact_minimum(problem, start, point, length, initial_slope, slope):
            return exact
        trial = length, point.value, slope
        verdict = stepping.judge(first, trial, noise)
        # Beyond its full step a proximal direction would leave the kinks that it found.
        stops = verdict == stepping.TOO_SHORT and problem.penalty.kinked and n_trials == 1
        if verdict == stepping.RIGHT or stops:
            return point, length
        # While the slope still falls, a point is lower even if its value can't show that.
        if verdict == stepping.TOO_SHORT or point.value < (best[0] if best else start).value:
            best = point, length
        low, high = (trial, high) if verdict == stepping.TOO_SHORT else (low, trial)
        if best and n_trials > _PATIENCE and high[0] < math.inf:
            break
        length = stepping.next_length(low, high, n_trials, isinstance(problem.loss, LogLinkLoss))
    return best


def _slope(problem: Problem, point: Point, direction: Array, leaving: bool) -> float:
    """The objective's derivative along `direction`, on leaving `point` or on reaching it."""
    slope = inner(point.gradient, direction)
    if problem.penalty.has_l1:
        side = direction if leaving else -direction
        slope += inner(problem.penalty.l1_slope(point.phi, side), direction)
    return slope


def _exact_minimum(
    problem: Problem, start: Point, end: Point, length: float, initial_slope: float, slope: float
) -> tuple[Point, float] | None:
    """On a parabola the lowest point, and its gradient, follow from two others without a pass."""
    if not problem.loss.quadratic or problem.penalty.kinked or not slope > initial_slope:
        return None
    share = initial_slope / (initial_slope - slope)
    value = start.value + 0.5 * share * length * initial_slope
    predicted_end = start.value + 0.5 * length * (initial_slope + slope)
    keeps_digits = value > _CANCELLED * max(start.value, end.value) and share < _FURTHEST
    if not keeps_digits or abs(predicted_end - end.value) > _PARABOLA_ERROR * end.value:
        return None
    phi = start.phi + share * (end.phi - start.phi)
    gradient = start.gradient + share * (end.gradient - start.gradient)
    loss = max(value - problem.penalty.value(phi), 0.0)
    return Point(phi, value, loss, 2.0 * loss, gradient, end.request, end.moments), share * length
