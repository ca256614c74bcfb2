"""X in this process's memory, laid out for the kernels without a copy where possible."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from gdfast.backends.matrices.base import Matrix
from gdfast.backends.matrices.csr import CsrMatrix
from gdfast.backends.matrices.dense import DenseMatrix
from gdfast.backends.matrices.products import pad_columns

__all__ = ["DenseMatrix", "Matrix", "host_matrix", "pad_columns", "stack_rows"]


def host_matrix(X: Any, n_threads: int, columns: list[str] | None = None) -> Matrix:
    """For a float32 or float64 array or CSR matrix. `columns` are names, for error messages."""
    return (DenseMatrix if isinstance(X, np.ndarray) else CsrMatrix)(X, n_threads, columns)


def stack_rows(matrices: Sequence[Any]) -> Any:
    """One below the other: an array if they all are, and otherwise CSR."""
    if all(isinstance(matrix, np.ndarray) for matrix in matrices):
        return np.concatenate(matrices)
    return scipy.sparse.vstack(list(map(scipy.sparse.csr_array, matrices)), format="csr")
