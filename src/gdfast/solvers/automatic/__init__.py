"""The automatic solver: the optimum of any loss on raw data. docs/solver.md explains the method."""

from collections.abc import Sequence

import numpy as np

from gdfast.arrays import Array
from gdfast.penalty import Penalty
from gdfast.solvers.automatic import complaints, polish, routes, separation
from gdfast.solvers.automatic.outcome import Algorithm
from gdfast.solvers.automatic.probe import SAME_SIZE
from gdfast.solvers.automatic.problem import Problem
from gdfast.solvers.monitor import Monitor, Solution, StopReason

DEFAULT_TOL = 1e-9
_TIGHTEST_TOL = 1e-15
_ROUNDINGS = 100  # Of a score, that a named method may be left with.


def solve(
    problem: Problem,
    start: Array | None,
    tol: float | None,
    monitor: Monitor,
    columns: Sequence[str] | None = None,
) -> Solution:
    """Descend until the gap to the optimum is proved to be small. `columns` are for messages."""
    given, problem = problem.penalty, separation.by_single_columns(_without_idle_bounds(problem))
    problem = separation.by_dropped_levels(problem) if start is None else problem
    phi = None if start is None else _admissible(problem, start)
    wanted = DEFAULT_TOL if tol is None and problem.has_kinks else max(tol or 0.0, _TIGHTEST_TOL)
    outcome = routes.descend(problem, phi, wanted, monitor)
    theta, objective = polish.finish(problem, outcome, routes.relative_gap(problem, wanted))
    if problem.coupled and given.bounded:
        theta = given.moved(theta, -given.nearest_shift(theta, 0.0))
    theta = problem.in_place(theta)

    found = *problem.recessions, outcome.recession
    recessions = [problem.in_place(each) for each in found if each is not None]
    reason: StopReason | None = outcome.reason
    if recessions and reason in ("tol", "stalled"):
        reason = "no_finite_optimum"
    converged = reason == "tol"
    if tol is None and converged:  # The remaining epochs would not move.
        reason = "max_iter" if monitor.n_iter >= monitor.max_iter else None
        while reason is None:
            reason = monitor.record(objective, theta, theta)
    assert reason is not None
    complaint = None
    if not (converged or (tol is None and reason == "max_iter")):
        complaint = complaints.explain(outcome, recessions, columns, monitor.max_iter)
    return Solution(theta, objective, reason, converged, complaint)


def shares_sweeps(problem: Problem) -> bool:
    """Whether independent targets are sooner solved together than one by one."""
    return routes.choose(problem) is Algorithm.DUAL_ASCENT


def allowed_gap(problem: Problem, optimum: Solution, tol: float) -> float:
    """How far above `optimum` an objective may be and still count as converged."""
    rounding = _ROUNDINGS * problem.score_rounding(optimum.theta)
    rounding = rounding if problem.has_kinks else rounding**2
    return routes.relative_gap(problem, tol) * abs(optimum.objective) + rounding


def _without_idle_bounds(problem: Problem) -> Problem:
    """Shifting all classes alike meets one bound of an unpenalised column at no cost."""
    if not (problem.coupled and problem.penalty.bounded):
        return problem
    l1, l2, lower, upper = problem.penalty.vectors
    idle = problem.penalty.unpenalized & np.isinf(upper - lower)
    return problem.but(
        penalty=Penalty(l1, l2, *np.where(idle, [[-np.inf], [np.inf]], [lower, upper]))
    )


def _admissible(problem: Problem, theta: Array) -> Array:
    theta = theta if problem.places is None else theta[:, problem.places]
    if problem.recession is not None:
        theta = np.where(problem.recession == 0, theta, problem.recession)
    phi = problem.centered(theta)
    # A constant column has no curvature, so no step would take its penalty away.
    flat = problem.magnitude <= np.abs(problem.center) * SAME_SIZE
    if problem.penalty.has_l1 and phi[:, :-1][:, flat].any():
        phi[:, :-1] *= problem.rows.column_moments(problem.center).second > 0
    phi = problem.penalty.projected(phi)
    return phi - phi.mean(axis=0) * problem.held  # The same chances, for the least penalty.
