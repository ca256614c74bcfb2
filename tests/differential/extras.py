"""Offsets, penalty factors and bounds for a problem. Each comes with its name, or is None."""

import numpy as np
from scipy import sparse

from tests.differential.columns import log_uniform
from tests.differential.losses import MARGIN, RESIDUAL


def offset(rng, problem):
    y, loss = problem.y, problem.loss
    if loss == "multinomial":
        fitted = np.eye(y.max() + 1)[y] * log_uniform(rng, 0.5, 12)
    elif loss in MARGIN:
        fitted = (2.0 * y - 1) * log_uniform(rng, 0.2, 12)
    else:
        fitted = y if loss in RESIDUAL else np.log(y + 0.1)
    noise = rng.normal(size=fitted.shape) * log_uniform(rng, 0.1, 2)
    if rng.random() < 0.4:  # Another model's scores, which may already get every row right.
        return fitted + noise, "boosted"
    return noise + rng.choice([0, 0, -6, 3]), "exposure"


def penalty_factor(rng, problem):
    if not problem.alpha:
        return None
    n = problem.X.shape[1]
    factors = log_uniform(rng, 0.1, 10, n) if rng.random() < 0.6 else np.ones(n)
    # Among many columns the judge can only find those that separate rows alone, so few are free.
    factors[n - 1 - rng.choice(min(n, 20), rng.integers(0, min(n, 4) + 1), replace=False)] = 0
    return factors, "penalty_factor"


def bounds(rng, problem):
    lower, upper, name = _bounds(rng, problem)
    if "small" not in problem.traits and not problem.alpha and problem.loss not in RESIDUAL:
        # Bounded levels separate rows together with the intercept, which in a large table the
        # judge cannot find.
        is_level = np.ravel((problem.X != 0).sum(axis=0) == (problem.X == 1).sum(axis=0))
        lower[is_level], upper[is_level] = -np.inf, np.inf
    return (lower, upper), name


def _bounds(rng, problem):
    X, n = problem.X, problem.X.shape[1]
    if rng.random() < 0.2:
        return np.zeros(n), np.full(n, np.inf), "not_negative"
    lower, upper = np.full(n, -np.inf), np.full(n, np.inf)
    for j in n - 1 - rng.choice(n, rng.integers(1, min(n, 40) + 1), replace=False):
        x = (X[:, [j]].toarray()[:, 0] if sparse.issparse(X) else X[:, j]).astype(float)
        sizes = abs(x - np.median(x) * problem.fit_intercept)
        unit = 1 / (np.median(sizes[sizes > 0]) if sizes.any() else max(abs(x[0]), 1))
        low, high = np.array([-1, 1]) * log_uniform(rng, 0.01, 3, 2) * unit
        # A bound that excludes zero must not drive a far-out row's loss out of float64.
        forced = rng.uniform(0, 1) / max(sizes.max(), abs(x).max() * 1e-6, 1 / unit)
        ends = [(0, np.inf), (low, np.inf), (low, high), (0, high), (forced, np.inf)]
        lower[j], upper[j] = np.sort(np.multiply(ends[rng.integers(5)], rng.choice([-1, 1])))
    return lower, upper, "bounds"
