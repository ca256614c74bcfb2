"""The array type used throughout, and helpers for arrays of parameters."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

Array: TypeAlias = NDArray[Any]

EPSILON = float(np.finfo(np.float64).eps)
#: On more entries BLAS would wake threads, which then spin on the cores that a pass needs.
_UNTHREADED = 4096


def inner(a: Array, b: Array) -> float:
    """The sum of `a * b`."""
    small = a.size <= _UNTHREADED
    return float(np.vdot(a, b) if small else np.einsum("i,i", a.ravel(), b.ravel()))


def matvec(matrix: Array, vector: Array) -> Array:
    return matrix @ vector if matrix.size <= _UNTHREADED else np.einsum("ij,j", matrix, vector)


def cholesky(lower: Array) -> tuple[Array, float]:
    """The upper factor, in place of a lower triangle, and its least pivot: zero if it failed."""
    # LAPACK reads C order as the transpose, so our lower triangle is its upper one.
    factor = lapack.dpotrf if lower.dtype == np.float64 else lapack.spotrf
    upper, failed = factor(lower.T, overwrite_a=True, clean=False)
    return upper, 0.0 if failed else float(upper.diagonal().min(initial=1.0)) ** 2


def raised_factor(lower: Array, jitter: float) -> Array:
    """The upper factor, after raising the diagonal by `jitter` of itself, or more if it must."""
    raised = np.einsum("ii->i", lower)
    while math.isfinite(jitter):
        raised *= 1.0 + jitter
        upper, pivot = cholesky(lower.copy())
        if pivot:
            return upper
        jitter *= 100.0
    raise ValueError("X has values too large or too small for float64; rescale them")


def first_row(flags: Array) -> int:
    """The first row of `flags` that holds a true value."""
    return int(np.unravel_index(np.argmax(flags), flags.shape)[0])


def scattered(values: Array, places: Array, length: int) -> Array:
    """Zeros, but for the `values` at these `places` along the last axis."""
    result = np.zeros((*values.shape[:-1], length))
    result[..., places] = values
    return result
