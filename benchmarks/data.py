"""Seeded synthetic data."""

from typing import NamedTuple

import numpy as np
import pytest
from scipy import sparse, special


class Shape(NamedTuple):
    """A dense matrix, by its width and its size in memory."""

    columns: int
    dtype: str
    megabytes: int

    def regression(self, rows):
        m = self.megabytes * 1e6 / (self.columns * np.dtype(self.dtype).itemsize)
        return regression(rows(int(round(m, -3))), self.columns, self.dtype)

    def __str__(self):
        return f"{self.columns}-{self.dtype}"


def gaussian(m, n, dtype="float64", correlated=False):
    """Columns of unit variance. Correlated ones share 0.9 with their neighbours, and so on."""
    X = np.random.default_rng(0).standard_normal((m, n), dtype)
    if correlated:
        distance = np.abs(np.subtract.outer(np.arange(n), np.arange(n)))
        return X @ np.linalg.cholesky(0.9**distance).T.astype(dtype)
    return X


def embeddings(m, n, k):
    """float32 rows whose variances fall as 1 / rank, and their classes, in families of ten."""
    rng = np.random.default_rng(0)
    means = 0.2 * rng.normal(size=(k // 10, n)).repeat(10, axis=0) + 0.12 * rng.normal(size=(k, n))
    mixing = np.linalg.qr(rng.normal(size=(n, n)))[0] / np.sqrt(np.arange(1, n + 1))[:, None]
    y, X = rng.integers(k, size=m), rng.standard_normal((m, n), np.float32)
    X += means.astype(np.float32)[y]
    return X @ mixing.astype(np.float32) + np.float32(0.1), y


def text_like(m, n, words_per_row=50):
    """TF-IDF rows of unit length, over a vocabulary that follows Zipf's law."""
    rng = np.random.default_rng(0)
    ranks = (n ** rng.random(m * words_per_row)).astype(np.int32)
    words = rng.permutation(n).astype(np.int32)[ranks]
    documents = np.arange(m, dtype=np.int32).repeat(words_per_row)
    X = sparse.csr_array((np.ones(len(words)), (documents, words)), shape=(m, n))
    X.data *= 1 + np.log(m / np.bincount(X.indices)[X.indices])
    X.data /= np.sqrt(X.power(2).sum(axis=1)).repeat(np.diff(X.indptr))
    return X


def targets(X, loss="squared_error", classes=5, density=1.0):
    """Noisy targets for `loss`, from a linear model that uses a `density` share of the columns."""
    rng, (m, n) = np.random.default_rng(1), X.shape
    coef = rng.standard_normal((n, classes if loss == "multinomial" else 1), X.dtype)
    coef[rng.permutation(n)[max(round(density * n), 2) :]] = 0
    scores = X @ coef
    scores = (scores - scores.mean(axis=0)) / scores.std(axis=0)
    score = scores[:, 0]
    draw = {
        "squared_error": lambda: score + rng.normal(size=m),
        # Skewed outliers, so that least squares does not solve these too.
        "huber": lambda: score + rng.lognormal(size=m),
        "quantile": lambda: score + rng.lognormal(size=m),
        "log_loss": lambda: rng.random(m) < special.expit(2 * score - 0.5),
        "poisson": lambda: rng.poisson(np.exp(0.5 * score + 0.5)),
        "gamma": lambda: rng.gamma(2.0, np.exp(0.5 * score)),
        "multinomial": lambda: (scores + rng.gumbel(size=scores.shape)).argmax(axis=1),
    }
    return draw[loss]().astype(X.dtype)


def data_frame(X):
    return pytest.importorskip("pandas").DataFrame(X)


def regression(m, n, dtype="float64"):
    X = gaussian(m, n, dtype)
    return X, targets(X)
