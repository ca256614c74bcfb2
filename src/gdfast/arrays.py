"""The array type used throughout, and helpers for arrays of parameters."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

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


def first_row(flags: Array) -> int:
    """The first row of `flags` that holds a true value."""
    return int(np.unravel_index(np.argmax(flags), flags.shape)[0])
