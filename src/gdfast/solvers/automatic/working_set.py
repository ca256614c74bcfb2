"""L1 on many columns: solve on the few that matter, and let in any that the rest shows to."""

import numpy as np

from gdfast.arrays import Array
from gdfast.kernels.stepping import gap_scale
from gdfast.solvers.automatic.newton import Newton, Outcome
from gdfast.solvers.automatic.plans import Plan, Planner, Shape
from gdfast.solvers.automatic.problem import Point, Problem
from gdfast.solvers.automatic.proof import Prover
from gdfast.solvers.automatic.witnesses import Progress
from gdfast.solvers.monitor import Monitor

_FIRST_SIZE = 100


def descend(
    problem: Problem,
    start: Array | None,
    tol: float,
    monitor: Monitor,
    plan: Plan | None = None,
    rough: bool = False,
) -> Outcome:
    """Minimise a smooth loss, through working sets where they pay."""
    if (
        problem.penalty.l1
        and problem.recession is None
        and problem.rows.n_columns > 3 * _FIRST_SIZE
    ):
        point = problem.evaluate(problem.constant_model() if start is None else start)
        if np.isfinite(point.value):
            result = _grow(problem, point, tol, monitor, rough)
            if isinstance(result, Outcome):
                return result
            if result is not point and not Planner(problem).first().sample_rows:
                start = result.phi  # Otherwise a sample's optimum is the better start.
    return Newton(problem, tol, monitor, rough).run(start, plan)


def _grow(
    problem: Problem, point: Point, tol: float, monitor: Monitor, rough: bool
) -> Outcome | Point:
    """The outcome or, once the set is too large to be worth copying, the point reached."""
    n, accuracy, size = problem.rows.n_columns, max(tol, 1e-4), _FIRST_SIZE
    size = max(size, 2 * int(point.phi[:, :-1].any(axis=0).sum()))
    tall = problem.rows.sparse_entries is None and problem.rows.weights.n_rows > 10 * n
    # Among uncorrelated columns, about all those that pull at the start end up in the model.
    crowded = tall and np.count_nonzero(_pull(problem, point) > problem.penalty.l1) > n // 8
    if crowded and Planner(problem).first().shape is Shape.DIAGONAL:
        return point
    while size <= n // (4 if tall else 2):
        active = point.phi[:, :-1].any(axis=0)
        closeness = np.where(active, np.inf, _pull(problem, point))
        columns = np.sort(np.argpartition(-closeness, size)[:size])
        if (part := problem.select_columns(columns)) is None:
            break
        kept = np.append(columns, n)
        outcome = Newton(part, accuracy, Monitor(monitor.max_iter), rough or accuracy > tol).run(
            point.phi[:, kept]
        )
        phi = np.zeros_like(point.phi)
        phi[:, kept] = outcome.point.phi
        before, point = point, problem.evaluate(phi)
        reason = monitor.record(point.value, *map(problem.uncentered, (before.phi, phi)))

        outside = np.delete(_pull(problem, point), columns)
        n_wanting_in = int(np.count_nonzero(outside > problem.penalty.l1 * (1 + 1e-9)))
        if not n_wanting_in and (accuracy == tol or outcome.exact) and outcome.reason == "tol":
            return outcome._replace(point=point) if rough else _proved(problem, point, outcome, tol)
        if reason or outcome.reason not in ("tol", "max_iter"):
            return outcome._replace(point=point, reason=reason or outcome.reason)
        n_active = int(np.count_nonzero(phi[:, :-1].any(axis=0)))
        growth = 3 if tall and n_active > 0.8 * size else 1
        size = max(size, n_active + min(growth * n_active, 2 * n_wanting_in + _FIRST_SIZE // 4))
        if not n_wanting_in or before.value - point.value <= accuracy * abs(point.value):
            size += size // 2 * (accuracy == tol)
            accuracy = tol
    return point


def _proved(problem: Problem, point: Point, outcome: Outcome, tol: float) -> Outcome | Point:
    """The set's own proof says nothing of columns outside it that nearly equal one inside."""
    scale = gap_scale(point.value, point.loss, point.squared_slope, point.typical_curvature)
    floor = 16 * point.typical_curvature * problem.score_rounding(point.phi) ** 2
    progress = Progress(tol, scale, floor, min(outcome.gap, tol * scale), final=True)
    verdict = Prover(Planner(problem)).check(point, progress)
    if verdict.bound and verdict.proved:
        return outcome._replace(point=point, gap=verdict.bound.gap)
    return point


def _pull(problem: Problem, point: Point) -> Array:
    """For each column, the L1 strength that it takes to hold its coefficients at zero."""
    gradient = point.gradient[:, :-1]
    return (-gradient if problem.penalty.positive else np.abs(gradient)).max(axis=0)
