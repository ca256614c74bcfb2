"""How far to go along a direction. Each trial costs a pass, so the first is usually taken."""

import math
from typing import NamedTuple

import numpy as np

from gdfast.arrays import Array, inner
from gdfast.backends.base import MomentsRequest
from gdfast.losses import LogLinkLoss
from gdfast.solvers.automatic.problem import Point, Problem

_TRIALS = 40


class Trial(NamedTuple):
    length: float
    value: float
    slope: float


def search(
    problem: Problem,
    start: Point,
    direction: Array,
    noise: float,
    request: MomentsRequest | None,
) -> tuple[Point, float] | None:
    """A lower point and its step length, or None. The full step's pass also gathers `request`.

    Changes in value below `noise` mean nothing, and the slope decides alone.
    """
    initial_slope = _slope(problem, start, direction, leaving=True)
    if not initial_slope < 0:
        return None
    low, high = Trial(0.0, start.value, initial_slope), None
    length, best = 1.0, None
    for trial in range(_TRIALS):
        point = problem.evaluate(start.phi + length * direction, request if trial == 0 else None)
        slope = _slope(problem, point, direction, leaving=False)
        if (
            exact := _exact_minimum(problem, start, point, length, initial_slope, slope)
        ) is not None:
            return exact
        lower = point.value <= start.value + 1e-4 * length * initial_slope + noise
        if lower and (best is None or point.value < best[0].value):
            best = point, length
        if lower and slope < 0.8 * initial_slope:
            # Beyond its full step a proximal direction would leave the zeros that it found.
            if problem.penalty.kinked and high is None:
                return best
            low = Trial(length, point.value, slope)
        elif lower and slope <= -0.9 * initial_slope:
            return point, length
        else:
            high = Trial(length, point.value, slope)
        if high is not None and best is not None and trial >= 12:
            break
        # Under an exponential's cliff the model retreats too slowly.
        cautious = isinstance(problem.loss, LogLinkLoss) or trial % 3 == 2
        length = 4.0 * length if high is None else _between(low, high, cautious)
    return best if best is not None and best[0].value < start.value else None


def _slope(problem: Problem, point: Point, direction: Array, leaving: bool) -> float:
    """The objective's derivative along `direction`, on leaving `point` or on reaching it."""
    slope = inner(point.gradient, direction)
    if problem.penalty.l1:
        w, move = point.phi[:, :-1], direction[:, :-1]
        side = np.where(w != 0, np.sign(w), np.sign(move) * (1 if leaving else -1))
        slope += problem.penalty.l1 * inner(side, move)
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
    keeps_digits = value > 1e-3 * max(start.value, end.value) and share < 100
    if not keeps_digits or abs(predicted_end - end.value) > 1e-12 * end.value:
        return None
    phi = start.phi + share * (end.phi - start.phi)
    gradient = start.gradient + share * (end.gradient - start.gradient)
    loss = max(value - problem.penalty.value(phi), 0.0)
    return Point(phi, value, loss, 2.0 * loss, gradient, end.request, end.moments), share * length


def _between(low: Trial, high: Trial, cautious: bool) -> float:
    """The next length to try, given a trial on each side of the minimum.

    The model is a parabola joined to a straight line, which is exact across one kink of a
    piecewise quadratic loss. Where the two tangents meet shows where the joint lies.
    """
    width, rise = high.length - low.length, high.slope - low.slope
    if not (math.isfinite(high.value) and rise > 0):
        return low.length + 0.1 * width
    meeting = (high.slope * width + low.value - high.value) / (rise * width)
    meeting = min(max(meeting, 0.0), 1.0)
    curve_start, curve_end = max(2 * meeting - 1, 0.0), min(2 * meeting, 1.0)
    share = curve_start + (curve_end - curve_start) * -low.slope / rise
    least = 0.05 if cautious and low.length else 1e-12
    return low.length + min(max(share, least), 0.3 if cautious else 1 - 1e-9) * width
