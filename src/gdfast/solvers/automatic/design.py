"""Design matrices in memory, dense or CSR, and the factors of their weighted Gram matrices."""

import functools
from typing import Any

import numpy as np
import scipy

from gdfast.arrays import EPSILON, Array
from gdfast.kernels.sparse import Csr, add_products
from gdfast.solvers.automatic.elimination import Eliminated, levels_of
from gdfast.solvers.automatic.factor import Evidence, Factor, Inverse

_RESOLVED = 1e-13  # The least singular value, of columns scaled alike, that is not rounding.
_BLOCK_ROWS = 2048


def centered(X: Any, columns: Array, center: Array, intercept: bool) -> Any:
    """A float64 copy of some columns less their centres, and then the intercept's column."""
    if not len(columns):
        return np.full((X.shape[0], 1), float(intercept))
    if isinstance(X, np.ndarray):
        result = np.empty((len(X), len(columns) + 1))
        chosen = X if len(columns) == X.shape[1] else X[:, columns]
        np.subtract(chosen, center[columns], out=result[:, :-1])
        result[:, -1] = intercept
        return result
    sparse, shift = scipy.sparse, np.append(-center[columns], float(intercept))
    chosen = sparse.csr_array(X if len(columns) == X.shape[1] else X[:, columns], dtype=np.float64)
    chosen = sparse.csr_array(
        (chosen.data, chosen.indices, chosen.indptr), shape=(X.shape[0], len(shift))
    )
    return chosen + sparse.csr_array(np.ones((X.shape[0], 1))) @ sparse.csr_array(shift[None])


def gram(X: Any, h: Array, levels: range = range(0)) -> Any:
    """X.T @ diag(h) @ X, which is sparse if X is. No row may store two of the `levels`."""
    if isinstance(X, np.ndarray) and X.shape[1] > 32 and (h >= 0).all():
        X = X * np.sqrt(h)[:, None]
        return X.T @ X  # NumPy sees the symmetry, and does half the work.
    n, sparse = X.shape[1], scipy.sparse
    if isinstance(X, np.ndarray) or n * (n - len(levels)) > X.nnz:
        return X.T @ (X * h[:, None])
    # Adding into an array is several times as fast as multiplying sparse matrices.
    X, rest, places = X.tocsr(), np.delete(np.arange(n), levels), np.full(n, -1)
    places[rest], sums = np.arange(len(rest)), np.zeros((n, len(rest) + 1))
    add_products(Csr(X.data, X.indices, X.indptr, n), np.ascontiguousarray(h), places, sums)
    half = sparse.csr_array(sums[:, :-1])
    half = sparse.csr_array((half.data, rest[half.indices], half.indptr), (n, n))
    return half + half.T + sparse.diags_array(sums[:, -1])


def evidence(X: Any, h: Array, ridge: Array, offsets: Array, squares: Array | None) -> Evidence:
    """`offsets` is what was subtracted from each column: its values were rounded with it.

    `squares` holds each row's weight times its squared slope.
    """
    squared = X**2

    def magnitudes(weights: Array) -> Array:
        return np.sqrt(weights @ squared + weights.sum() * offsets**2)

    def root(directions: Array) -> Array:
        scores = X @ directions
        scores *= np.sqrt(h)[:, None]
        # A block's triangle has the same Gram matrix, and is found without leaving the cache.
        blocks = np.array_split(scores, len(scores) // _BLOCK_ROWS + 1)
        return np.vstack([np.linalg.qr(block, mode="r") for block in blocks])

    terms = None if squares is None else magnitudes(squares)
    return Evidence(root, 4 * EPSILON * magnitudes(h), ridge, terms)


def factor(X: Any, h: Array, ridge: Array, offsets: Array, squares: Array | None = None) -> Inverse:
    """Of the Gram matrix plus `ridge` on its diagonal. For the rest see `evidence`."""
    rows = functools.partial(evidence, X, h, ridge, offsets, squares)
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
    real = singular > _RESOLVED * singular[0]
    basis = scale[:, None] * rotation[real].T / singular[real]
    _, roots, axes = np.linalg.svd(np.sqrt(ridge)[:, None] * basis, full_matrices=False)
    return basis @ axes.T, roots**2
