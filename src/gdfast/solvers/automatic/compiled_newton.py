"""Damped proximal Newton steps in one compiled call (Lee, Sun and Saunders, 2014).

It is for small dense problems, whose passes are shorter than Python's share of a step. It shares
its passes, line search and coordinate descent with `newton.py`, which takes over from it on
anything ill-conditioned or separable.
"""

import math
from typing import NamedTuple

from gdfast.arrays import Array, inner
from gdfast.backends import Goal, HostRows
from gdfast.kernels.stepping import FIRST_DAMPING
from gdfast.solvers.automatic.outcome import Algorithm, Outcome
from gdfast.solvers.automatic.problem import Point, Problem
from gdfast.solvers.monitor import Monitor, StopReason

_MAX_PARAMETERS, _MAX_STEPS = 100, 200
#: Past this many rows, a start from a sample would save all but this share of the passes.
_SAMPLED_ROWS, _SAMPLED_SHARE = 8000, 1 / 3
#: Least squares that leaves less than this share of y unexplained needs the general solver's care.
_NEARLY_EXACT = 1e-4


class Handover(NamedTuple):
    phi: Array | None
    #: The monitor's reason to go no further, if it has one.
    reason: StopReason | None = None


def suits(problem: Problem) -> bool:
    rows, n, k, costs = problem.rows, problem.rows.n_columns, problem.n_outputs, problem.rows.costs
    small = k * (n + 1) <= _MAX_PARAMETERS and not problem.recessions
    if not (small and isinstance(rows, HostRows) and rows.sparse_entries is None):
        return False
    pairs = k * (k + 1) // 2 if problem.coupled else k
    cycles = len(rows.y) * (pairs * costs.moments(n, n, full=True) + k * costs.loss)
    cycles /= _SAMPLED_SHARE if len(rows.y) > _SAMPLED_ROWS else 1
    quadratic = problem.loss.quadratic
    return cycles < (costs.compiled_least_squares_pass if quadratic else costs.compiled_newton_pass)


def descend(
    problem: Problem, start: Array | None, tol: float, monitor: Monitor, rough: bool = False
) -> Outcome | Handover:
    rows, loss = problem.rows, problem.loss
    assert isinstance(rows, HostRows)
    phi = problem.constant_model() if start is None else start
    if loss.quadratic:  # Its second step only refines.
        residuals = rows.y.T - (rows.offset + phi[:, -1:])
        squares = rows.weights.total * inner(residuals, residuals) / residuals.size
        goal = Goal(tol, 2, 0.0, _NEARLY_EXACT * squares)
    else:  # With less loss than one row on the boundary has, the classes are separable.
        separable = math.log(2.0) * rows.weights.least * loss.unattained_minimum
        goal = Goal(tol, min(monitor.epochs_left, _MAX_STEPS), FIRST_DAMPING, separable)
    model = loss, problem.penalty, problem.center, problem.held, problem.fit_intercept
    steps = rows.newton_steps(*model, phi, goal)
    if not len(steps.values):
        return Handover(start)

    epochs = slice(-1 if loss.quadratic else 0, None)
    values, phis = steps.values[epochs], steps.phis[epochs]
    recorded, reason = _replay(problem, monitor, phi, values, phis)
    phi = phis[recorded - 1].copy()
    proved = steps.gap <= steps.budget or (rough and steps.gap < math.inf)
    if not (proved and recorded == len(values) and reason in (None, "max_iter")):
        return Handover(phi, reason)
    point = Point(phi, float(values[-1]), steps.loss, steps.squared_slope, steps.gradient)
    gap = 0.0 if rough else steps.gap
    return Outcome(Algorithm.COMPILED_NEWTON, point, "tol", gap, exact=loss.quadratic)


def _replay(
    problem: Problem, monitor: Monitor, before: Array, values: Array, phis: Array
) -> tuple[int, StopReason | None]:
    """Show the monitor steps that have already been taken, until it stops them."""
    if not monitor.watches_parameters:
        return monitor.record_many(values, before, phis)
    for count, (value, phi) in enumerate(zip(values, phis, strict=True), 1):
        if reason := problem.record(monitor, value, before, phi):
            return count, reason
        before = phi
    return len(values), None
