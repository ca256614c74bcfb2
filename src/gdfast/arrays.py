"""The array type used throughout, and helpers for arrays of parameters."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

EPSILON = float(np.finfo(np.float64).eps)


def inner(a: Array, b: Array) -> float:
    """The sum of `a * b`. BLAS would wake threads that then spin on the cores a pass needs."""
    return float(np.einsum("i,i", a.ravel(), b.ravel()))


def first_row(flags: Array) -> int:
    """The first row of `flags` that holds a true value."""
    return int(np.unravel_index(np.argmax(flags), flags.shape)[0])
