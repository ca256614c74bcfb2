"""The columns' moments, and algebra on their matrices, which collinear columns leave singular."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from gdfast.arrays import Array, raised_factor

JITTER = 1e-10  # Relative to the diagonal, and well above the rounding in a sum of products.


class ColumnMoments(NamedTuple):
    """Weighted sums over some rows of x - center, and of its products or only its squares."""

    n_rows: int
    weight: float
    center: Array
    first: Array
    second: Array

    @property
    def squares(self) -> Array:
        return diagonal(self.second)

    def moved(self, move: Array) -> "ColumnMoments":
        """The same rows, about center + move."""
        first = self.first - self.weight * move
        outer = np.outer if self.second.ndim == 2 else np.multiply
        second = self.second - outer(move, self.first) - outer(first, move)
        return self._replace(center=self.center + move, first=first, second=second)

    def centered(self) -> "ColumnMoments":
        """About the mean, where `second` is the scatter. One zero stands for all of `first`."""
        return self.moved(self.first / self.weight)._replace(first=np.zeros(1))

    def plus(self, other: "ColumnMoments", copies: float = 1) -> "ColumnMoments":
        """With so many copies of other rows. Minus one takes them out."""
        if other.center is not self.center:
            other = other.moved(self.center - other.center)
        n_rows, weight = self.n_rows + copies * other.n_rows, self.weight + copies * other.weight
        first, second = other[-2:] if copies == 1 else (copies * other.first, copies * other.second)
        sums = self.first + first, self.second + second
        return ColumnMoments(round(n_rows), weight, self.center, *sums)

    def take(self, columns: Array) -> "ColumnMoments":
        """Some columns, without their products."""
        vectors = self.center[columns], self.first[columns], self.squares[columns]
        return ColumnMoments(self.n_rows, self.weight, *vectors)


def solve(matrix: Array, vectors: Array) -> Array:
    """The inverse of a matrix times each row of `vectors`."""
    return lapack.dpotrs(raised_factor(matrix, JITTER), vectors.T)[0].T


def diagonal(matrix: Array) -> Array:
    """A view of the diagonal of a C-contiguous matrix, or a vector that stands for one."""
    return matrix if matrix.ndim == 1 else matrix.reshape(-1)[:: len(matrix) + 1]


def nonzero(variance: Array) -> Array:
    return np.where(variance > 0, variance, 1.0)


def mirrored(lower: Array) -> Array:
    return np.ascontiguousarray(np.where(np.tri(len(lower), dtype=bool), lower, lower.T))
