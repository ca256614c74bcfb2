"""Working sets for L1 on many columns (Johnson and Guestrin, 2015).

Newton's method solves on the few columns that matter, and a pass over all lets in any others whose
gradient exceeds their L1 strength.
"""

import numpy as np

from gdfast.arrays import Array
from gdfast.solvers.automatic import newton
from gdfast.solvers.automatic.outcome import Algorithm, Outcome
from gdfast.solvers.automatic.plans import Plan, Planner, Shape
from gdfast.solvers.automatic.problem import Point, Problem
from gdfast.solvers.automatic.proof import Prover
from gdfast.solvers.automatic.witnesses import Progress
from gdfast.solvers.monitor import Monitor

_FIRST_SIZE, _LEAST_COLUMNS = 100, 300
_ROUGH_TOL = 1e-4  # While columns still enter.
_TALL = 10  # Rows for each column.
#: The share of the columns at which a set is no longer worth copying: on tall data, and on other.
_LARGEST_SHARE = {True: 1 / 4, False: 1 / 2}
_CROWDED_SHARE, _FULL_SHARE, _FULL_GROWTH = 1 / 8, 0.8, 3
_VIOLATED = 1 + 1e-9


def suits(problem: Problem) -> bool:
    many = problem.rows.n_columns > _LEAST_COLUMNS
    return many and problem.penalty.has_l1 and not problem.recessions


def descend(
    problem: Problem,
    start: Array | None,
    tol: float,
    monitor: Monitor,
    plan: Plan | None = None,
    rough: bool = False,
) -> Outcome:
    """Minimise a smooth loss, through working sets where they pay."""
    if suits(problem):
        point = problem.starting_point(start)
        result = _grow(problem, point, tol, monitor, rough)
        if isinstance(result, Outcome):
            return result._replace(algorithm=Algorithm.WORKING_SET)
        if result is not point and not Planner(problem).first().sample_rows:
            start = result.phi  # Otherwise a sample's optimum is the better start.
    return newton.descend(problem, start, tol, monitor, plan, rough)


def _grow(
    problem: Problem, point: Point, tol: float, monitor: Monitor, rough: bool
) -> Outcome | Point:
    """The outcome or, once the set is too large to be worth copying, the point reached."""
    n, accuracy, size = problem.rows.n_columns, max(tol, _ROUGH_TOL), _FIRST_SIZE
    size = max(size, 2 * int(point.phi[:, :-1].any(axis=0).sum()))
    tall = problem.rows.sparse_entries is None and problem.rows.weights.n_rows > _TALL * n
    # Among uncorrelated columns, about all those that would enter at the start end up in the model.
    crowded = tall and np.count_nonzero(_urgency(problem, point) > 1) > _CROWDED_SHARE * n
    if crowded and Planner(problem).first().shape is Shape.DIAGONAL:
        return point
    while size <= _LARGEST_SHARE[tall] * n:
        active = point.phi[:, :-1].any(axis=0)
        closeness = np.where(active, np.inf, _urgency(problem, point))
        columns = np.sort(np.argpartition(-closeness, size)[:size])
        if (part := problem.select_columns(columns)) is None:
            break
        kept = np.append(columns, n)
        nested, interim = monitor.nested(), rough or accuracy > tol
        outcome = newton.descend(part, point.phi[:, kept], accuracy, nested, rough=interim)
        phi = np.zeros_like(point.phi)
        phi[:, kept] = outcome.point.phi
        before, point = point, problem.evaluate(phi)
        reason = problem.record(monitor, point.value, before.phi, phi)

        outside = np.delete(_urgency(problem, point), columns)
        n_wanting_in = int(np.count_nonzero(outside > _VIOLATED))
        if not n_wanting_in and (accuracy == tol or outcome.exact) and outcome.reason == "tol":
            return outcome._replace(point=point) if rough else _proved(problem, point, outcome, tol)
        if reason or outcome.reason not in ("tol", "max_iter"):
            return outcome._replace(point=point, reason=reason or outcome.reason)
        n_active = int(np.count_nonzero(phi[:, :-1].any(axis=0)))
        growth = _FULL_GROWTH if tall and n_active > _FULL_SHARE * size else 1
        size = max(size, n_active + min(growth * n_active, 2 * n_wanting_in + _FIRST_SIZE // 4))
        if not n_wanting_in or before.value - point.value <= accuracy * abs(point.value):
            size += size // 2 * (accuracy == tol)
            accuracy = tol
    return point


def _proved(problem: Problem, point: Point, outcome: Outcome, tol: float) -> Outcome | Point:
    """The set's own proof says nothing of columns outside it that nearly equal one inside."""
    progress = Progress.at(problem, point, tol, outcome.gap, final=True)
    verdict = Prover(Planner(problem)).check(point, progress)
    if verdict.bound and verdict.proved:
        return outcome._replace(point=point, gap=verdict.bound.gap)
    return point


def _urgency(problem: Problem, point: Point) -> Array:
    """For each column at zero, its gradient over its L1 strength, as far as bounds let it move."""
    penalty, gradient = problem.penalty, point.gradient
    slopes = np.maximum(gradient * (penalty.lower < 0), -gradient * (penalty.upper > 0)).max(axis=0)
    return np.divide(slopes, penalty.l1, 0 * slopes, where=slopes > 0)[:-1]
