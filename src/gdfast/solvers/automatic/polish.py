"""Last touches that change the coefficients far more than the objective."""

import numpy as np

from gdfast.arrays import EPSILON, Array
from gdfast.losses import BinaryLoss
from gdfast.solvers.automatic.metrics import Factored
from gdfast.solvers.automatic.outcome import Outcome
from gdfast.solvers.automatic.problem import Point, Problem

_REFINED_ENTRIES = 200_000
_REFINEMENTS = 8
_SCORE_ROUNDING = 100 * EPSILON  # At worst, of the terms that a typical score adds up.
_HARMLESS = 0.1  # A share of the gap.
_NEAR, _AFFORDABLE_ROUNDING = 1e-11, 1e-10  # In a typical score.
_SAME_VALUE = 1e-10
_EXACT_FIT = 1e3  # An objective of at most this many squared roundings of a score.


def finish(problem: Problem, outcome: Outcome, gap: float) -> tuple[Array, float]:
    """The uncentred parameters to return, and the objective there. `gap` is the one allowed."""
    point = _on_bounds(problem, _past_the_margin(problem, outcome.point, gap), gap)
    curvature = outcome.curvature
    # Large offsets cancel in the intercept, and at a kink its error counts in full.
    cancels = problem.loss.piecewise and problem.center.any()
    exact = point.phi.astype(np.longdouble) if cancels else point.phi
    theta, value = problem.uncentered(exact).astype(np.float64, copy=False), point.value
    rounded = problem.uncentered(point.phi) if cancels else theta
    if rounded is not theta and np.abs(theta - rounded).max() > _SAME_VALUE * value:
        loss = problem.rows.sums(problem.loss, theta).loss / problem.rows.weights.total
        value = loss + problem.penalty.value(theta)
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
            excused = _EXACT_FIT**2 * rounding * (value <= _EXACT_FIT * rounding)
            # Unless it has been refined, it may also cancel far larger terms than the others do.
            harmless = max(_EXACT_FIT**2 * rounding, _AFFORDABLE_ROUNDING**2)
            excused = excused if problem.loss.quadratic else min(excused, _AFFORDABLE_ROUNDING**2)
            sound = problem.loss.quadratic or problem.score_rounding(shortest) ** 2 <= harmless
            if sound and reached <= value + _SAME_VALUE * abs(value) + excused:
                theta, value = shortest, reached
    if problem.coupled:
        middle = theta.mean(axis=0)  # For a ridge, the least penalty.
        if problem.recessions or outcome.recession is not None:
            # A separated class's huge coefficients would cost the others their digits.
            middle = np.where(problem.penalty.unpenalized, np.median(theta, axis=0), middle)
        theta -= middle * problem.held
    return theta, value


def _past_the_margin(problem: Problem, point: Point, gap: float) -> Point:
    """Separated classes end on the very margin, where the scores' rounding can hide a loss."""
    if not (problem.loss.piecewise and isinstance(problem.loss, BinaryLoss)):
        return point
    rounding = _SCORE_ROUNDING * float((abs(point.phi[:, :-1]) @ problem.magnitude).max())
    if not 0 <= point.loss <= rounding:
        return point
    return _if_harmless(problem, point, problem.penalty.projected(point.phi * (1 + rounding)), gap)


def _on_bounds(problem: Problem, point: Point, gap: float) -> Point:
    """A bound that only just holds a coefficient may have left it a rounding error short."""
    if not problem.penalty.bounded:
        return point
    phi, sizes = point.phi, np.append(problem.magnitude, 1.0)
    for bound in (problem.penalty.lower, problem.penalty.upper):
        phi = np.where(np.abs(phi - bound) * np.where(sizes > 0, sizes, 1.0) < _NEAR, bound, phi)
    return point if np.array_equal(phi, point.phi) else _if_harmless(problem, point, phi, gap)


def _if_harmless(problem: Problem, point: Point, phi: Array, gap: float) -> Point:
    """The point at `phi`, unless that uses up more than a small share of the gap."""
    moved = problem.evaluate(phi)
    return moved if moved.value <= point.value * (1 + _HARMLESS * gap) else point


def _refined(problem: Problem, phi: Array, metric: Factored) -> Array:
    """Small least squares to its last digits, by residuals in extended precision.

    In float64 the gradient's rounding is amplified by the square of the condition number.
    Returns uncentred parameters, since the intercept needs those digits too.
    """
    n_rows = problem.rows.weights.n_rows
    if n_rows * problem.rows.n_columns * problem.n_outputs > _REFINED_ENTRIES:
        return problem.uncentered(phi)
    rows = problem.rows.in_memory()
    X = rows.array() if rows.sparse_entries is None else rows.array().toarray()
    X = np.column_stack(
        [X - problem.center.astype(np.longdouble), [problem.fit_intercept] * n_rows]
    )
    exact, previous = phi.astype(np.longdouble), np.inf
    for _ in range(_REFINEMENTS):
        gradient = (
            ((exact @ X.T + rows.offset - rows.y.T) * rows.row_weights) @ X / rows.weights.total
        )
        gradient += problem.penalty.l2 * exact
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
