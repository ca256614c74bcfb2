"""Symmetric matrices of moments, which collinear columns may leave singular."""

import math

import numpy as np
from scipy.linalg import lapack

from gdfast.arrays import Array

JITTER = 1e-10  # Relative to the diagonal, and well above the rounding in a sum of products.


def solve(matrix: Array, vectors: Array) -> Array:
    """The inverse of a matrix, or of a diagonal given as a vector, times each row of `vectors`."""
    if matrix.ndim == 1:
        return vectors / matrix
    return lapack.dpotrs(cholesky(matrix), vectors.T)[0].T


def diagonal(matrix: Array) -> Array:
    """A view of the diagonal of a C-contiguous matrix, or a vector that stands for one."""
    return matrix if matrix.ndim == 1 else matrix.reshape(-1)[:: len(matrix) + 1]


def outer(a: Array, b: Array, like: Array) -> Array:
    """The outer product, or only its diagonal if `like` is one."""
    return a * b if like.ndim == 1 else np.outer(a, b)


def nonzero(variance: Array) -> Array:
    return np.where(variance > 0, variance, 1.0)


def cholesky(lower: Array) -> Array:
    """The upper factor of a symmetric matrix, whose diagonal is raised until it has one."""
    raised, jitter = diagonal(lower), JITTER
    while math.isfinite(jitter):
        raised *= 1.0 + jitter
        factor, failed = lapack.dpotrf(lower.T)
        if not failed:
            return factor
        jitter *= 100.0
    raise ValueError("X has values too large or too small for float64; rescale them")


def mirrored(lower: Array) -> Array:
    return np.ascontiguousarray(np.where(np.tri(len(lower), dtype=bool), lower, lower.T))
