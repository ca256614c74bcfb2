"""A named method without a named step: standardised columns, and a step taken from the data."""

import dataclasses

import numpy as np

from gdfast.arrays import Array
from gdfast.backends import Descent, Rows, Standardization
from gdfast.errors import DivergenceError
from gdfast.losses import Perceptron
from gdfast.optimizers import GD, Adagrad
from gdfast.schedules import Constant, Cosine
from gdfast.solvers import automatic, explicit
from gdfast.solvers.automatic.problem import Problem
from gdfast.solvers.monitor import Monitor, Solution
from gdfast.solvers.stable_step import stable_step

_RETRIES, _RETRY_DIVISOR = 6, 8
_REFERENCE_ITERATIONS = 200  # For the automatic solver, when it measures a gap.
#: The perceptron gives up after so many epochs, and rows, that fail to cut its loss to this share.
_PATIENCE_EPOCHS, _PATIENCE_ROWS, _IMPROVEMENT = 5, 200_000, 0.99


def solve(
    problem: Problem, descent: Descent, start: Array | None, tol: float | None, monitor: Monitor
) -> Solution:
    """Run `descent`'s method. Its schedule, standardization and parameters are replaced."""
    rows = problem.rows
    whole = descent.is_batch_descent(rows.weights)
    # Scaling would make every step of plain SGD touch every column of a sparse row.
    stays_sparse = rows.sparse_entries is not None and type(descent.optimizer) is GD and not whole
    stays_sparse &= not descent.penalty.is_vector  # Such steps touch every column anyway.
    descent = dataclasses.replace(
        descent,
        theta=problem.uncentered(problem.constant_model()) if start is None else start,
        standardization=None if stays_sparse else _standardization(problem),
    )
    step = stable_step(rows, descent, descent.theta)
    if not np.isfinite(step):
        problem.refuse_overflow()
    if isinstance(descent.loss, Perceptron):
        descent.schedule = Constant(step)
        return _perceptron(rows, descent, tol, monitor)

    # Noise, kinks and steps of fixed length all keep a run from settling unless its rate decays.
    settles = whole and descent.loss.max_curvature is not None and not descent.optimizer.adaptive
    constant = settles or isinstance(descent.optimizer, Adagrad)
    for retries_left in reversed(range(_RETRIES)):
        schedule = Constant(step) if constant else Cosine(step, monitor.max_iter)
        attempt = dataclasses.replace(descent, schedule=schedule, theta=descent.theta.copy())
        try:
            solution = explicit.solve(explicit.RowsRun(rows, attempt), tol, monitor)
            break
        except DivergenceError:  # The curvature of some losses has no bound to derive a step from.
            if not retries_left:
                raise
            step /= _RETRY_DIVISOR
            monitor.restart()
    return _judged(problem, solution, tol)


def _judged(problem: Problem, solution: Solution, tol: float | None) -> Solution:
    """An objective that has stopped changing need not be near the optimum, so measure the gap."""
    if tol is None or solution.stop_reason not in ("tol", "max_iter"):
        return solution._replace(converged=False)
    best = automatic.solve(problem, solution.theta, tol, Monitor(_REFERENCE_ITERATIONS))
    if best.stop_reason == "no_finite_optimum":
        return solution._replace(converged=False, complaint=best.complaint)
    gap = solution.objective - best.objective
    if best.converged and gap <= automatic.allowed_gap(problem, best, tol):
        return solution._replace(converged=True)
    return solution._replace(
        converged=False,
        complaint=f"this method stopped ({solution.stop_reason}) at an objective of "
        f"{solution.objective:.9g}, and {best.objective:.9g} can be reached. Raise max_iter or "
        "tol, or leave optimizer and batch_size unset to get the optimum",
    )


def _standardization(problem: Problem) -> Standardization:
    mean, square = problem.rows.column_moments(problem.center)
    shift = mean * problem.fit_intercept
    variance = np.maximum(square - shift**2, 0.0)
    variance += problem.penalty.l2[:-1] / (problem.loss.max_curvature or 1.0)
    inverse_scale = np.divide(1.0, np.sqrt(variance), np.zeros_like(variance), where=variance > 0)
    return Standardization(
        (problem.center + shift)[: len(shift) * problem.fit_intercept], inverse_scale
    )


def _perceptron(rows: Rows, descent: Descent, tol: float | None, monitor: Monitor) -> Solution:
    """Run until no row is on the wrong side. Failing that, average away the last epochs' noise."""
    run = explicit.RowsRun(rows, descent)
    patience = max(_PATIENCE_EPOCHS, _PATIENCE_ROWS // rows.weights.n_rows)
    theta, total, count, best, reason = run.start, 0.0 * run.start, 0, np.inf, None
    while reason is None:
        (objective,), (after,) = run.epochs(1)
        if not np.isfinite(after).all():
            raise run.diverged(monitor.n_iter + 1)
        reason, theta = monitor.record(objective, theta, after), after
        mistakes = run.objective(theta) - descent.penalty.value(theta)
        # At zero no row is on either side, unless an offset puts it there.
        decided = theta.any() or not rows.sums(descent.loss, theta).squared_slope
        if tol is not None and decided and mistakes <= 0:
            return Solution(theta, run.objective(theta), "tol", converged=True)
        if objective < _IMPROVEMENT * best:
            best, total, count = objective, 0.0 * total, 0
        total, count = total + theta, count + 1
        if tol is not None and count > patience:
            reason = reason or "stalled"
    if reason not in ("stalled", "max_iter") or tol is None:
        return Solution(theta, run.objective(theta), reason, converged=False)
    complaint = "the perceptron did not separate the classes; the model averages its last epochs"
    theta = descent.penalty.projected(total / count)  # A mean may round past a bound.
    return Solution(theta, run.objective(theta), reason, False, complaint)
