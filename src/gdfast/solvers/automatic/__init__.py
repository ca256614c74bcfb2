"""The automatic solver: the optimum of any loss on raw data. docs/solver.md explains the method."""

import numpy as np

from gdfast.arrays import Array
from gdfast.losses import KinkedLoss
from gdfast.solvers.automatic import polish, smoothing, working_set
from gdfast.solvers.automatic.newton import Newton, Outcome
from gdfast.solvers.automatic.plans import Planner
from gdfast.solvers.automatic.problem import Problem
from gdfast.solvers.monitor import Monitor, Solution, StopReason

DEFAULT_TOL = 1e-9
_TIGHTEST_TOL = 1e-15


def solve(problem: Problem, start: Array | None, tol: float | None, monitor: Monitor) -> Solution:
    """Descend until the estimated gap to the optimum is below `tol` times the objective."""
    phi = None if start is None else _admissible(problem, problem.centered(start))
    if _is_kinked(problem):
        outcome = smoothing.descend(
            problem, phi, DEFAULT_TOL if tol is None else max(tol, _TIGHTEST_TOL), monitor
        )
    else:
        tight = max(tol or 0.0, _TIGHTEST_TOL)
        outcome = working_set.descend(problem, phi, tight, monitor)
        if problem.minimum_norm and outcome.reason == "tol" and _may_be_singular(outcome):
            outcome = Newton(problem, tight, monitor).run(
                outcome.point.phi, Planner(problem).exact()
            )

    theta, objective = _polished(problem, outcome)
    reason: StopReason | None = outcome.reason
    if tol is None and reason == "tol":  # The remaining epochs would not move.
        reason = "max_iter" if monitor.n_iter >= monitor.max_iter else None
        while reason is None:
            reason = monitor.record(objective, theta, theta)
    assert reason is not None
    complaint = None if tol is None and reason == "max_iter" else _complaint(outcome, monitor)
    return Solution(theta, objective, reason, outcome.reason == "tol", complaint)


def allowed_gap(problem: Problem, optimum: Solution, tol: float) -> float:
    """How far above `optimum` an objective may be and still count as converged."""
    rounding = 100 * problem.score_rounding(optimum.theta)
    if _is_kinked(problem):
        return smoothing.tolerance(tol) * abs(optimum.objective) + rounding
    return 9 * tol * abs(optimum.objective) + rounding**2


def _is_kinked(problem: Problem) -> bool:
    return isinstance(problem.loss, KinkedLoss) and problem.loss.smoothing == 0


def _may_be_singular(outcome: Outcome) -> bool:
    """Only all the rows can tell which directions are flat."""
    if outcome.curvature is None:
        return False
    metric = outcome.curvature.factored
    return bool(outcome.curvature.plan.sample_rows and metric and not metric.conditioning)


def _admissible(problem: Problem, phi: Array) -> Array:
    if problem.penalty.positive:
        phi[:, :-1] = np.maximum(phi[:, :-1], 0.0)
    elif problem.coupled and not problem.penalty.l1:
        phi -= phi.mean(axis=0)  # Same probabilities, least penalty.
    return phi


def _polished(problem: Problem, outcome: Outcome) -> tuple[Array, float]:
    point, curvature = outcome.point, outcome.curvature
    theta = problem.uncentered(point.phi)
    whole = curvature and curvature.problem is problem and not curvature.plan.sample_rows
    if outcome.reason == "tol" and curvature and whole and (metric := curvature.factored):
        if problem.loss.quadratic and not outcome.exact:
            theta = polish.refined(problem, point.phi, metric)
        if not metric.conditioning and any(factor.null_space.size for factor in metric.factors):
            shortest = polish.shortest(problem, theta, metric)
            value = problem.evaluate(problem.centered(shortest)).value
            rounding = (1e3 * problem.score_rounding(theta)) ** 2
            if value <= point.value + 1e-10 * abs(point.value) + rounding:
                theta, point = shortest, point._replace(value=value)
    if problem.coupled:
        shared = slice(-1, None) if problem.penalty.kinked else slice(None)
        theta[:, shared] -= theta[:, shared].mean(axis=0)
    return theta, point.value


def _complaint(outcome: Outcome, monitor: Monitor) -> str | None:
    if outcome.reason == "no_finite_optimum":
        return (
            "no finite optimum exists: the classes are separable, or y takes a single value. The "
            "model fits every row, but the size of its coefficients is arbitrary. A penalty "
            "(alpha > 0) settles it for separable classes"
        )
    gap = outcome.gap / max(abs(outcome.point.value), 1e-300)
    shortfall = f"an estimated {gap:.0e} (relative) or more above the optimum"
    if outcome.reason == "max_iter":
        return f"max_iter={monitor.max_iter} ran out {shortfall}; raise it, or raise alpha"
    if outcome.reason == "stalled":
        return (
            f"no step lowers the objective, {shortfall}: the columns are too nearly collinear for "
            "float64, or the loss is not smooth and convex"
        )
    return None
