"""Which method descends, and which takes over if that one is slow."""

import functools
import math

from gdfast.arrays import EPSILON, Array
from gdfast.losses import BinaryLoss
from gdfast.solvers.automatic import dual_ascent, piecewise, small, smoothing, working_set
from gdfast.solvers.automatic.newton import Newton, Outcome
from gdfast.solvers.automatic.plans import Planner, Shape
from gdfast.solvers.automatic.problem import Allowance, Problem
from gdfast.solvers.automatic.witnesses import ATTAINABLE, MARGIN
from gdfast.solvers.monitor import Monitor

_LEAST_NORM_TOL = 1e-13
_SCORE_ROUNDING = 100 * EPSILON  # At worst, of the terms that a typical score adds up.
_HARMLESS = 0.1  # A share of the gap.
_SMOOTHING_PASSES = 2000  # What smoothing costs where dual ascent is slow.


def relative_gap(problem: Problem, tol: float) -> float:
    """What `tol` stands for. By default 9e-9; with kinks 5e-7 for a regression, or else 5e-4."""
    if not problem.has_kinks:
        return MARGIN * tol
    return max(0.5 * tol ** (2 / 3 if problem.is_linear_regression else 1 / 3), tol)


def descend(problem: Problem, start: Array | None, tol: float, monitor: Monitor) -> Outcome:
    gap, in_use = max(relative_gap(problem, tol), ATTAINABLE), None
    if dual_ascent.suits(problem):
        pass_cost = Planner(problem).pass_cost
        most_passes = piecewise.cost(problem, seek_band=False) / pass_cost
        outcome = dual_ascent.descend(problem, start, gap, most_passes, monitor)
        if outcome.reason != "stalled":
            return outcome
        in_use = outcome.point.phi != 0
        if piecewise.cost(problem, in_use) < _SMOOTHING_PASSES * pass_cost:
            return piecewise.descend(problem, outcome.point.phi, gap, monitor)
    if piecewise.suits(problem):
        return piecewise.descend(problem, start, gap, monitor)
    if not problem.loss.piecewise:
        return _newton(problem, start, tol, monitor)

    # Newton steps find a loss's kinks a few at a time, and an interior point method all at once.
    allowance = Allowance(functools.cache(lambda: piecewise.cost(problem, in_use)))
    if problem.has_kinks:
        outcome = smoothing.descend(problem.but(allowance=allowance), start, gap, monitor)
    else:
        outcome = _newton(problem.but(allowance=allowance), start, tol, monitor)
    given_up = outcome.reason in ("stalled", "max_iter") and monitor.n_iter < monitor.max_iter
    if given_up and allowance.limit() < math.inf:
        outcome = piecewise.descend(problem, outcome.point.phi, gap, monitor)
    return _past_the_margin(problem, outcome, gap)


def _past_the_margin(problem: Problem, outcome: Outcome, gap: float) -> Outcome:
    """Separated classes end on the very margin, where the scores' rounding can hide a loss."""
    point = outcome.point
    rounding = _SCORE_ROUNDING * float((abs(point.phi[:, :-1]) @ problem.magnitude).max())
    if not (isinstance(problem.loss, BinaryLoss) and 0 <= point.loss <= rounding):
        return outcome
    further = problem.evaluate(point.phi * (1 + rounding))
    harmless = further.value <= point.value * (1 + _HARMLESS * gap)
    return outcome._replace(point=further) if harmless else outcome


def _newton(problem: Problem, start: Array | None, tol: float, monitor: Monitor) -> Outcome:
    cold = problem.minimum_norm and start is None and not small.suits(problem)
    if cold and Planner(problem).first().shape in (Shape.DIAGONAL, Shape.ROW_SPACE):
        # No factor will show the null space, so stay out of it for as long as that works.
        alike = Newton(problem.but(equal_scales=True), _LEAST_NORM_TOL, monitor, rough=True)
        outcome = alike.run(None)
        if outcome.reason not in ("tol", "stalled"):
            return outcome
        start = outcome.point.phi
    outcome = working_set.descend(problem, start, tol, monitor)
    if problem.minimum_norm and outcome.reason == "tol" and _may_be_singular(outcome):
        outcome = Newton(problem, tol, monitor).run(outcome.point.phi, Planner(problem).exact())
    return outcome


def _may_be_singular(outcome: Outcome) -> bool:
    """Only all the rows can tell which directions are flat."""
    if outcome.curvature is None:
        return False
    metric = outcome.curvature.factored
    return bool(outcome.curvature.plan.sample_rows and metric and not metric.conditioning)
