"""Factoring a sparse Hessian by first eliminating the levels of a one-hot group.

No row is in two levels, so their block is diagonal or, with classes, block diagonal.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from gdfast.arrays import Array
from gdfast.solvers.automatic.factor import Evidence, Factor, Inverse

#: A group of fewer columns is as quickly factored with the rest.
LEAST_LEVELS = 200
_JITTER = 1e-12  # Stands in for the curvature of raising all of a level's classes alike.


def run_ends(X: Any) -> Array:
    """Where the longest run from each column ends, of which no row of a CSR matrix stores two."""
    X, n = X if X.has_sorted_indices else X.sorted_indices(), X.shape[1]
    columns = X.indices[: X.nnz]
    ends, following = np.full(n, n), np.empty(len(columns) + 1, np.int64)
    following[:-1] = columns
    following[X.indptr] = n  # A row's last entry has none.
    np.minimum.at(ends, columns, following[1:])
    return np.minimum.accumulate(ends[::-1])[::-1]


def exclusive_columns(X: Any) -> range:
    """The longest of those runs."""
    ends = run_ends(X)
    start = int(np.argmax(ends - np.arange(len(ends))))
    return range(start, int(ends[start]))


def levels_of(X: Any) -> range:
    """The columns of a design matrix that are worth eliminating, if any."""
    if isinstance(X, np.ndarray) or X.shape[1] <= LEAST_LEVELS:
        return range(0)
    levels = exclusive_columns(X)
    return levels if len(levels) >= LEAST_LEVELS else range(0)


class Eliminated(Inverse):
    """For `gram` plus a diagonal `ridge`. Only the levels' Schur complement is factored.

    `levels[level, class]` holds the position of each of their parameters, or -1 if it has none.
    """

    def __init__(
        self, gram: Any, ridge: Array, levels: Array, evidence: Callable[[], Evidence]
    ) -> None:
        hessian = (gram + scipy.sparse.diags_array(ridge)).tocsr()
        self.diagonal = hessian.diagonal()
        self._levels = own = levels[levels >= 0]
        self._rest = rest = np.delete(np.arange(len(ridge)), own)
        self._inverse, border = _block_inverse(hessian, levels), hessian[rest]
        #: [level, other column]: that column's mean within the level, shrunk by the ridge.
        self._means = self._inverse @ border[:, own].T.tocsr()
        complement = (border[:, rest] - border[:, own] @ self._means).toarray()

        def remaining_evidence() -> Evidence:
            whole = evidence()

            def root(directions: Array) -> Array:
                directions = self._extended(directions)
                held = np.sqrt(ridge[own, None]) * directions[own]
                return np.vstack([whole.root(directions), held])

            self.terms = whole.terms
            return whole.restricted(rest)._replace(root=root)

        self._complement = Factor(complement, remaining_evidence, diagonal=self.diagonal[rest])
        self.conditioning = self._complement.conditioning

    @property
    def null_space(self) -> Array:
        return self._extended(self._complement.null_space)

    @property
    def idle_space(self) -> Array:
        return self._extended(self._complement.idle_space)

    def solve(self, gradient: Array) -> Array:
        own = gradient[:, self._levels]
        rest = self._complement.solve(gradient[:, self._rest] - own @ self._means)
        step = self._extended(rest.T).T
        step[:, self._levels] += own @ self._inverse
        return step

    def _extended(self, directions: Array) -> Array:
        """Moves of the other columns, with the levels' moves that offset them best."""
        result = np.empty((len(self.diagonal), directions.shape[1]))
        result[self._rest], result[self._levels] = directions, -(self._means @ directions)
        return result


def _block_inverse(hessian: Any, levels: Array) -> Any:
    """Over the levels' parameters in turn. Those without curvature get no step."""
    diagonal, k = np.where(levels >= 0, hessian.diagonal()[levels], 0.0), levels.shape[1]
    scale = np.divide(1.0, np.sqrt(diagonal), np.zeros_like(diagonal), where=diagonal > 0)
    scales = scale[:, :, None] * scale[:, None, :]
    down, across = np.broadcast_arrays(levels[:, :, None], levels[:, None, :])
    present = (down >= 0) & (across >= 0)
    if k > 1:
        blocks = hessian[down.ravel(), across.ravel()].reshape(scales.shape) * scales
        np.einsum("laa->la", blocks)[:] = 1.0 + _JITTER
        scales *= np.linalg.inv(blocks)
    order = np.cumsum(levels >= 0).reshape(levels.shape) - 1
    down, across = np.broadcast_arrays(order[:, :, None], order[:, None, :])
    return scipy.sparse.csr_array((scales[present], (down[present], across[present])))
