"""Piecewise linear losses: solve ever sharper smooth versions until duality bounds the gap.

With slopes u at the optimum F_s of the version smoothed by s, F_s + s mean(u^2) / 2 is the value
of the original problem's dual at u, and so lies below its optimum.
"""

import dataclasses
import math

from gdfast.arrays import Array
from gdfast.losses import KinkedLoss
from gdfast.solvers.automatic import working_set
from gdfast.solvers.automatic.newton import Outcome
from gdfast.solvers.automatic.problem import Problem
from gdfast.solvers.monitor import Monitor


def tolerance(tol: float) -> float:
    """The gap that stands for `tol` on a kinked loss: 5e-4 for the default."""
    return max(0.5 * tol ** (1 / 3), tol)


def descend(problem: Problem, start: Array | None, tol: float, monitor: Monitor) -> Outcome:
    """Each smoothing counts as one epoch, so that the monitor sees only the true objective."""
    assert isinstance(problem.loss, KinkedLoss)
    target, plan = tolerance(tol), None
    phi = problem.constant_model() if start is None else start
    smoothing = 0.25 / problem.but(rows=problem.probe).evaluate(phi).typical_curvature
    while True:
        smooth = problem.but(loss=dataclasses.replace(problem.loss, smoothing=smoothing))
        outcome = working_set.descend(smooth, start, 4 * target**2, Monitor(monitor.max_iter), plan)
        point, plan, start = (
            problem.evaluate(outcome.point.phi),
            outcome.curvature.plan,
            outcome.point.phi,
        )
        reason = monitor.record(point.value, problem.uncentered(phi), problem.uncentered(start))
        phi = start

        dual = outcome.point.value + 0.5 * smoothing * outcome.point.squared_slope
        gap = point.value - dual + outcome.gap
        rounding = 16 * problem.score_rounding(phi)
        solved = outcome.reason == "tol" or point.value <= rounding
        if solved and min(gap, point.value) <= target * point.value + rounding:
            return outcome._replace(point=point, reason="tol", gap=gap)
        if reason or not solved:
            return outcome._replace(point=point, reason=reason or outcome.reason, gap=gap)
        # The gap shrinks with the square of the smoothing while many rows sit on the kinks.
        smoothing *= min(max(0.7 * math.sqrt(target * point.value / gap), 0.1), 0.5)
