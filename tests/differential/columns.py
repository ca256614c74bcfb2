"""Groups of awkward columns. Each comes with its effect on the score, of about unit size.

The effect of a near-duplicate lies in the small difference, and a sentinel has none of its own, so
a solver that overlooks either is far from the optimum.
"""

import numpy as np
from scipy import sparse

from tests import tables


def log_uniform(rng, low, high, size=None):
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def effect(rng, X):
    return np.clip(X @ rng.normal(size=X.shape[1]) / np.sqrt(X.shape[1]), -6, 6)


def plain(rng, m, n):
    X = tables.correlated(rng, m, n) / 2 if rng.random() < 0.5 else rng.normal(size=(m, n))
    return X, effect(rng, X[:, :20])


def sentinel(rng, m):
    """A code for "missing" in a few cells, sometimes in two columns of the same rows."""
    X = rng.normal(size=(m, rng.choice([1, 1, 1, 2])))
    slopes = rng.normal(size=X.shape[1])
    score = X @ slopes
    rows = rng.choice(m, rng.choice([1, 1, 2, 3]), replace=False)
    X[rows] = rng.choice([9999999999, 9999999999, 99999999, -999999999, 999999])
    if rng.random() < 0.7:  # Where y agrees with the code, the row's loss can vanish.
        score[rows] = 6 * np.sign(X[rows] @ slopes)
    return X, score


def heavy_tails(rng, m):
    X = tables.heavy_tails(rng, m, 2) if rng.random() < 0.5 else rng.standard_t(1.5, (m, 2))
    return X, effect(rng, X / 2)


def many_decades(rng, m):
    X = log_uniform(rng, 1e-3, 1e10, (m, 1))
    return X, rng.choice([-1, 1]) * np.minimum(X[:, 0] / log_uniform(rng, 1, 1e9), 6)


def raw_units(rng, m):
    X = rng.normal(size=(m, 3))
    offsets = rng.choice([0, 5, 1000], 3)
    return (X + offsets) * log_uniform(rng, 1e-6, 1e7, 3), effect(rng, X)


def near_duplicates(rng, m):
    X = rng.normal(size=(m, 2))
    twins = np.column_stack([X[:, 0], X[:, 0] + log_uniform(rng, 1e-7, 1e-2) * X[:, 1]])
    return twins * log_uniform(rng, 1, 1e4), effect(rng, X)


def timestamp(rng, m):
    share = np.sort(rng.random((m, 1)), axis=0)
    seconds = 1.7e9 + np.round(share * log_uniform(rng, 1e4, 1e8))
    return seconds * rng.choice([1, 1, 1e3, 1e9]), effect(rng, 3 * share - 1.5)


def start_and_end(rng, m):
    start, wait = 1.7e9 + rng.uniform(0, log_uniform(rng, 1e5, 1e8), m), rng.exponential(4, m)
    return np.column_stack([start, start + wait]), wait / 4 - 1


def constant(rng, m):
    return np.full((m, 1), rng.choice([0, 1, 0.1, 2024, 1e30])), np.zeros(m)


def duplicates(rng, m):
    X = rng.normal(size=(m, 1))
    return X * [1, rng.choice([1, -1, 2])], effect(rng, X)


def small_integers(rng, m):
    X = rng.poisson(log_uniform(rng, 0.05, 3), (m, 2)).astype(float)
    return X, effect(rng, X - X.mean(axis=0))


def one_hot(rng, m, n_levels, skew):
    """Every level has a column. With a skew, their frequencies follow Zipf's law."""
    chances = np.arange(1.0, n_levels + 1) ** -skew
    levels = rng.choice(n_levels, m, p=chances / chances.sum())
    X = sparse.csr_array((np.ones(m), (np.arange(m), levels)), shape=(m, n_levels))
    return X, rng.normal(size=n_levels)[levels]


def category(rng, m):
    X, score = one_hot(rng, m, rng.integers(2, 9), rng.uniform(0, 3))
    return X.toarray(), score


def rare_flag(rng, m):
    """Its rows tend to have one class, or no claims."""
    X = np.zeros((m, 1))
    X[rng.choice(m, rng.integers(1, min(m // 2, 12)), replace=False)] = 1
    return X, rng.choice([-8, -8, 1]) * X[:, 0]


def words(rng, m, n):
    """A few counts in each row, from neighbouring columns so that the judge's factor is sparse."""
    columns = (rng.integers(0, n, (m, 1)) + rng.integers(0, 12, (m, 4))) % n
    counts = 1.0 + rng.poisson(0.5, 4 * m)
    X = sparse.csr_array((counts, (np.arange(m).repeat(4), columns.ravel())), shape=(m, n))
    return X, X @ rng.normal(size=n) / 3


AWKWARD = (
    sentinel,
    sentinel,
    heavy_tails,
    many_decades,
    raw_units,
    near_duplicates,
    timestamp,
    start_and_end,
    constant,
    duplicates,
    small_integers,
    category,
    rare_flag,
)
