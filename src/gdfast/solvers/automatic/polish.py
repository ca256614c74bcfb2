"""Last touches that change the coefficients far more than the objective."""

import numpy as np

from gdfast.arrays import Array
from gdfast.solvers.automatic.metrics import Factored
from gdfast.solvers.automatic.newton import Outcome
from gdfast.solvers.automatic.problem import Problem

_REFINED_ENTRIES = 200_000
_REFINEMENTS = 8


def finish(problem: Problem, outcome: Outcome) -> tuple[Array, float]:
    """The uncentred parameters to return, and the objective there."""
    point, curvature = outcome.point, outcome.curvature
    # Large offsets cancel in the intercept, and at a kink its error counts in full.
    exact = point.phi.astype(np.longdouble) if problem.loss.piecewise else point.phi
    theta, value = problem.uncentered(exact).astype(np.float64, copy=False), point.value
    own = curvature and curvature.problem.rows is problem.rows and not curvature.plan.sample_rows
    if outcome.reason == "tol" and curvature and own and (metric := curvature.factored):
        if problem.loss.quadratic and not outcome.exact:
            theta = _refined(problem, point.phi, metric)
        singular = not metric.conditioning and any(f.null_space.size for f in metric.factors)
        if singular and not problem.recessions and outcome.recession is None:
            shortest = _shortest(problem, theta, metric)
            if problem.loss.quadratic:  # A long move along the null space costs digits.
                shortest = _refined(problem, problem.centered(shortest), metric)
            reached = problem.evaluate(problem.centered(shortest)).value
            rounding = problem.score_rounding(theta) ** 2
            exact_fit = value <= 1e3 * rounding
            if reached <= value + 1e-10 * abs(value) + 1e6 * rounding * exact_fit:
                theta, value = shortest, reached
    if problem.coupled:
        shared = slice(-1, None) if problem.penalty.kinked else slice(None)
        theta[:, shared] -= theta[:, shared].mean(axis=0)
    return theta, value


def _refined(problem: Problem, phi: Array, metric: Factored) -> Array:
    """Small least squares to its last digits, by residuals in extended precision.

    In float64 the gradient's rounding is amplified by the square of the condition number.
    Returns uncentred parameters, since the intercept needs those digits too.
    """
    n_rows = problem.rows.weights.n_rows
    if n_rows * problem.rows.n_columns * problem.n_outputs > _REFINED_ENTRIES:
        return problem.uncentered(phi)
    rows = problem.rows.sample(n_rows)
    X = rows.matrix.X.toarray() if rows.matrix.is_sparse else rows.matrix.X
    X = X.astype(np.longdouble) - problem.center
    X = np.column_stack([X, np.full(n_rows, float(problem.fit_intercept))])
    weights = np.ones(n_rows) if rows.sample_weight is None else rows.sample_weight
    exact, previous = phi.astype(np.longdouble), np.inf
    for _ in range(_REFINEMENTS):
        gradient = ((exact @ X.T - rows.y.T) * weights) @ X / rows.weights.total
        gradient[:, :-1] += problem.penalty.l2 * exact[:, :-1]
        step = metric.solve(gradient.astype(np.float64))
        size = float(np.abs(np.sum(step * gradient)))
        if not size < previous / 2:
            break
        exact, previous = exact - step, size
    return problem.uncentered(exact).astype(np.float64)


def _shortest(problem: Problem, theta: Array, metric: Factored) -> Array:
    """Of all parameters with the same scores, those whose coefficients have the least norm."""
    width = theta.shape[1]
    sides = theta.reshape(len(metric.factors), -1, metric.side).copy()
    is_coefficient = np.arange(metric.side) % width < width - 1
    for factor, side in zip(metric.factors, sides, strict=True):
        null = factor.null_space
        if not null.size:
            continue
        null = problem.uncentered(null.T.reshape(-1, width)).reshape(-1, metric.side).T
        # Householder QR keeps small rows accurate if the large ones come first.
        order = np.flatnonzero(is_coefficient)
        order = order[np.argsort(-np.abs(null[order]).max(axis=1))]
        amounts = np.linalg.lstsq(null[order], side[:, order].T, rcond=1e-14)[0]
        side -= (null @ amounts).T
    return sides.reshape(theta.shape)
