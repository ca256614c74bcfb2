"""Matrices that are awkward in the ways that real ones are."""

import numpy as np
from scipy import sparse


def correlated(rng, m, n):
    return rng.normal(size=(m, n)) + 2 * rng.normal(size=(m, 1))


def raw_units(rng, m, n):
    X = correlated(rng, m, n) * np.logspace(-3, 6, n) + np.logspace(2, -2, n)
    X[:, -1] = 1.7e9 + np.sort(rng.uniform(0, 1e4, m))
    return X


def redundant(rng, m, n):
    X = correlated(rng, m, n)
    X[:, 0], X[:, 1], X[:, 2], X[:, 3] = 0.1, 0.0, X[:, 4], 1.8 * X[:, 5] + 32 - X[:, 4]
    return X


def nearly_collinear(rng, m, n):
    X = rng.normal(size=(m, n))
    X[:, 1] = X[:, 0] + 1e-6 * X[:, 1]
    X[:, 3] = X[:, 2] + 1e-3 * X[:, 3]
    return X


def rare_dummies(rng, m, n):
    levels = rng.integers(0, 2, m)
    levels[rng.choice(m, 3 * (n - 4), replace=False)] = np.arange(2, n - 2).repeat(3)
    return np.column_stack([np.eye(n - 2)[levels], rng.normal(size=(m, 2))])


def far_out_rows(rng, m, n):
    X = rng.normal(size=(m, n))
    X[rng.choice(m, 3, replace=False)] *= 1e4
    return X


def heavy_tails(rng, m, n):
    return rng.lognormal(0, 2, (m, n))


def polynomial(rng, m, n):
    return rng.uniform(1, 10, (m, 1)) ** np.arange(1, min(n, 7) + 1)


def scattered(rng, m, n):
    X = rng.exponential(size=(m, n)) * (rng.random((m, n)) < min(5 / n, 0.3))
    X[:, 0] = 1e8 + rng.normal(size=m)
    return sparse.csr_array(X)


ALL = (
    correlated,
    raw_units,
    redundant,
    nearly_collinear,
    rare_dummies,
    far_out_rows,
    heavy_tails,
    polynomial,
    scattered,
)


def signal(rng, X):
    """A score of about unit size that depends on every column."""
    X = X.toarray() if sparse.issparse(X) else X
    centered = X - np.median(X, axis=0)
    spread = np.quantile(abs(centered), 0.9, axis=0)
    score = centered / np.where(spread > 0, spread, 1) @ rng.normal(size=X.shape[1])
    return np.clip(score / np.quantile(abs(score), 0.7), -20, 20)
