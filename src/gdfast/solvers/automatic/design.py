"""Design matrices in memory, dense or CSR, and the factors of their weighted Gram matrices."""

import functools
from typing import Any

import numpy as np
import scipy

from gdfast.arrays import EPSILON, Array
from gdfast.backends import blas, gram
from gdfast.solvers.automatic.elimination import Eliminated, levels_of
from gdfast.solvers.automatic.factor import Evidence, Factor, Inverse

_RESOLVED = 1e-13  # The least singular value, of columns scaled alike, that is not rounding.
_BLOCK_ROWS = 2048
_FULL, _FEW_ENTRIES = 5, 20_000  # Entries for each stored one, and spare, at which dense is faster.


def centered(X: Any, center: Array, intercept: bool) -> Any:
    """A float64 copy of X less its centres, with the intercept's column. Dense if it is full."""
    m, n = X.shape
    if not isinstance(X, np.ndarray) and m * n <= _FULL * X.nnz + _FEW_ENTRIES:
        X = X.toarray()
    if isinstance(X, np.ndarray):
        result = np.empty((m, n + 1))
        np.subtract(X, center, out=result[:, :-1])
        result[:, -1] = intercept
        return result
    sparse, shift = scipy.sparse, np.append(-center, float(intercept))
    X = sparse.csr_array((X.data, X.indices, X.indptr), shape=(m, n + 1), dtype=np.float64)
    return X + sparse.csr_array(np.ones((m, 1))) @ sparse.csr_array(shift[None])


def evidence(X: Any, h: Array, ridge: Array, centers: Array, squares: Array | None) -> Evidence:
    """`centers` is what was subtracted from each column: its values were rounded with it.

    `squares` holds each row's weight times its squared slope.
    """
    squared = X**2

    def magnitudes(weights: Array) -> Array:
        return np.sqrt(weights @ squared + weights.sum() * centers**2)

    def root(directions: Array) -> Array:
        scores = X @ directions
        scores *= np.sqrt(h)[:, None]
        # A block's triangle has the same Gram matrix, and is found without leaving the cache.
        blocks = np.array_split(scores, len(scores) // _BLOCK_ROWS + 1)
        with blas.threads_for(scores.shape[1]):
            return np.vstack([np.linalg.qr(block, mode="r") for block in blocks])

    terms = None if squares is None else magnitudes(squares)
    return Evidence(root, 4 * EPSILON * magnitudes(h), ridge, terms)


def factor(X: Any, h: Array, ridge: Array, centers: Array, squares: Array | None = None) -> Inverse:
    """Of the Gram matrix plus `ridge` on its diagonal. For the rest see `evidence`."""
    rows = functools.partial(evidence, X, h, ridge, centers, squares)
    if levels := levels_of(X):
        return Eliminated(gram(X, h, levels), ridge, np.array(levels)[:, None], rows)
    hessian = gram(X, h) if isinstance(X, np.ndarray) else gram(X, h).toarray()
    np.einsum("ii->i", hessian)[:] += ridge
    return Factor(hessian, rows)


def whitening(X: Array, ridge: Array) -> tuple[Array, Array]:
    """A basis, as columns, in which X's Gram matrix plus the ridge is the identity.

    The ridge alone is diagonal there, and is returned too. What rounding hides is left out.
    """
    stacked = np.vstack([X, np.diag(np.sqrt(ridge))])
    sizes = np.sqrt(np.einsum("ij,ij->j", stacked, stacked))
    scale = np.divide(1.0, sizes, np.zeros_like(sizes), where=sizes > 0)
    _, singular, rotation = np.linalg.svd(np.linalg.qr(stacked * scale, mode="r"))
    real = singular > _RESOLVED
    basis = scale[:, None] * rotation[real].T / singular[real]
    _, roots, axes = np.linalg.svd(np.sqrt(ridge)[:, None] * basis, full_matrices=False)
    return basis @ axes.T, roots**2
