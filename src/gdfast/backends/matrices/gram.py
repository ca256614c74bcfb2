"""Weighted Gram matrices of an array or a CSR matrix, outside any pass."""

from typing import Any

import numpy as np
import scipy

from gdfast.arrays import Array
from gdfast.kernels.sparse import Csr, add_products

_SYMMETRIC_COLUMNS = 32
_DENSE_SHARE = 1 / 25  # BLAS multiplies a column this full sooner than a sparse product does.


def gram(X: Any, h: Array, levels: range = range(0)) -> Any:
    """X.T @ diag(h) @ X, which is sparse if X is. No row may store two of the `levels`."""
    if isinstance(X, np.ndarray) and X.shape[1] > _SYMMETRIC_COLUMNS and (h >= 0).all():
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


def row_gram(X: Any) -> Array:
    """X @ X.T as an array."""
    if isinstance(X, np.ndarray):
        return X @ X.T
    X, m = X.tocsc(), X.shape[0]
    is_full = np.diff(X.indptr) > _DENSE_SHARE * m
    rare, full = X[:, ~is_full], X[:, is_full]
    result = (rare.tocsr() @ rare.T).toarray()
    for start in range(0, full.shape[1], m):
        result += row_gram(full[:, start : start + m].toarray())
    return result
