"""A learning rate that is stable on the data at hand."""

import numpy as np

from gdfast.arrays import Array, inner
from gdfast.backends import Descent, HostRows, Rows, Standardization, pad_columns
from gdfast.losses import LogLinkLoss, SquaredError
from gdfast.optimizers import Adagrad, Momentum

_SAMPLE_ROWS = 4096
_POWER_ITERATIONS = 12
_ADAPTIVE_SHARE = 0.1  # Of the way that the scores have to travel, for one step.
_PROBE_LENGTH = 1e3  # Times the size of y.


def stable_step(rows: Rows, descent: Descent, start: Array) -> float:
    """1 / L, for the curvature L that one batch can show; for adaptive rules, a safe distance."""
    n = rows.n_columns
    scaling = descent.standardization or Standardization(np.empty(0), np.ones(n))
    scaling = scaling._replace(center=pad_columns(scaling.center, n))
    batch_size = min(descent.batch_size or rows.weights.n_rows, rows.weights.n_rows)
    eigenvalue = _top_eigenvalue(rows, scaling, descent.fit_intercept)
    if batch_size < rows.weights.n_rows:
        eigenvalue += _heaviest_row(rows, scaling, descent.fit_intercept) / batch_size
    eigenvalue = eigenvalue or 1.0

    curvature, distance = _loss_scales(rows.sample(_SAMPLE_ROWS), descent, start)
    rule = descent.optimizer
    if rule.adaptive:
        # Every parameter moves by about the rate at once. Adagrad's moves then shrink fast.
        share = 1.0 if isinstance(rule, Adagrad) else _ADAPTIVE_SHARE
        return share * distance / np.sqrt(eigenvalue * (n + 1))
    ridge = descent.penalty.for_columns(n).l2[:-1] * scaling.inverse_scale**2
    step = 1.0 / (curvature * eigenvalue + ridge.max())
    noisy = batch_size < rows.weights.n_rows or descent.loss.max_curvature is None
    return float(step * (1.0 - rule.momentum if isinstance(rule, Momentum) and noisy else 1.0))


def _loss_scales(sample: HostRows, descent: Descent, start: Array) -> tuple[float, float]:
    """A bound on the loss's curvature, and how far the scores have to travel."""
    loss = descent.loss
    at = sample.pointwise(loss, start)
    value, slope = np.abs(at.value).mean(), np.abs(at.slope).mean()
    distance = 2.0 * value / slope if 0 < value < np.inf and slope > 0 else 1.0
    if loss.max_curvature is not None:
        return loss.max_curvature, distance
    # Where the curvature has no bound, it is highest at the start or where scores meet targets.
    curvature = max(at.curvature.max(), slope / distance)
    if isinstance(loss, LogLinkLoss):
        return max(curvature, np.abs(at.slope).max()), min(distance, 1.0)
    return curvature or 1.0, distance


def _top_eigenvalue(rows: Rows, scaling: Standardization, fit_intercept: bool) -> float:
    """Of the mean of x x^T over the scaled rows, by power iteration on differences of gradients."""
    center, scale = scaling.center, np.append(scaling.inverse_scale, float(fit_intercept))
    theta = np.zeros((rows.n_targets, rows.n_columns + 1))
    origin = rows.sums(SquaredError(), theta)
    # Large against y, so that the difference of two gradients keeps its digits.
    length = _PROBE_LENGTH * np.sqrt(origin.loss / rows.weights.total) or 1.0
    vector = np.random.default_rng(0).uniform(0.0, 1.0, len(scale))
    eigenvalue = np.sqrt(inner(vector, vector))
    for _ in range(_POWER_ITERATIONS):
        theta[0] = vector * scale * (length / eigenvalue)
        theta[0, -1] -= inner(center, theta[0, :-1])
        product = rows.sums(SquaredError(), theta).gradient[0] - origin.gradient[0]
        product[:-1] -= center * product[-1]
        vector = product * scale / (length * rows.weights.total)
        eigenvalue = np.sqrt(inner(vector, vector))
        if eigenvalue == 0:
            break
    return float(eigenvalue)


def _heaviest_row(rows: Rows, scaling: Standardization, fit_intercept: bool) -> float:
    """The largest weight times squared length of a scaled row, the mean weight being 1."""
    heaviest = max(
        float(((piece.squared_norms(*scaling) + fit_intercept) * piece.row_weights).max())
        for piece in rows.pieces()
    )
    return heaviest * rows.weights.n_rows / rows.weights.total
