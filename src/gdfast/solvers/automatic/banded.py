"""Weighted least squares where, in some order, each sparse row holds only neighbouring columns.

Splines, windows in time and grids in space give such a band. The few columns that meet the most
others form a border beside it. The factor comes from the rows: an interior point method's weights
span more digits than their Gram matrix could hold.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy
from scipy.linalg import lapack

from gdfast.arrays import Array
from gdfast.backends import Costs
from gdfast.kernels.givens import rotate_rows
from gdfast.solvers.automatic import design
from gdfast.solvers.automatic.factor import Inverse
from gdfast.solvers.automatic.plans import Planner
from gdfast.solvers.automatic.problem import Problem

_LEAST_COLUMNS = 500  # Fewer are quickly factored as they are.
_BORDER = 32
_MOST_ENTRIES = 2**24  # Of the rows, spread over the band: 128 MiB.


class Band(NamedTuple):
    columns: Array  # In their order along the band.
    border: Array
    #: The rows by their first column, that column, and their values from there and in the border.
    order: Array
    starts: Array
    inside: Array
    outside: Array

    def factor(self, h: Array, ridge: Array, centers: Array) -> "_Factor":
        """As `design.factor`."""
        h, left = h[self.order], self.outside.copy()
        upper = np.zeros((len(self.columns), self.inside.shape[1]))
        upper[:, 0], beside = ridge[self.columns], np.zeros((len(upper), _BORDER))
        rotate_rows(self.starts, self.inside.copy(), left, h, upper, beside)
        rest = design.factor(left, h, ridge[self.border], centers[self.border])
        return _Factor(self, upper, beside, rest)


class _Factor(NamedTuple):
    band: Band
    upper: Array
    beside: Array
    rest: Inverse

    def solve(self, gradient: Array) -> Array:
        """For one right-hand side in each row of `gradient`."""
        columns, border, step = self.band.columns, self.band.border, np.empty_like(gradient)
        own = lapack.dtbtrs(self.upper.T, gradient[:, columns].T, "L", "N", "U")[0]
        step[:, border] = self.rest.solve(gradient[:, border] - own.T @ self.beside)
        own = own / self.upper[:, :1] - self.beside @ step[:, border].T
        step[:, columns] = lapack.dtbtrs(self.upper.T, own, "L", "T", "U")[0].T
        return step


def cost(problem: Problem, limit: float) -> float:
    """Of one factor over all rows, in the planner's cycles, or the `limit` if that is less."""
    rows, m = problem.rows, problem.rows.weights.n_rows
    if not (rows.sparse_entries and (problem.penalty.has_l1 or problem.penalty.has_l2)):
        return limit
    if m > rows.largest_sample() or _cycles(m, math.ceil(rows.sparse_entries)) > limit:
        return limit
    if Planner(problem).levels:
        return limit
    band = find(rows.in_memory().array(), np.ones(rows.n_columns))
    return limit if band is None else min(_cycles(*band.inside.shape), limit)


def find(X: Any, ridge: Array) -> Band | None:
    """By the reverse Cuthill-McKee ordering, if that is quicker than a dense factor."""
    m, n = X.shape
    if isinstance(X, np.ndarray) or n < _LEAST_COLUMNS:
        return None
    stored = scipy.sparse.csr_array(X != 0)
    lengths = np.diff(stored.indptr)
    # Rank is decided only in the border. The band's columns need a ridge, or a row to themselves.
    loose = ridge == 0
    loose[stored[lengths == 1].indices] = False
    if loose.sum() > _BORDER or not _pays(m, n, int(lengths.max()) - _BORDER):
        return None
    meets = (stored.T @ stored).tocsr()
    border, rest = np.split(np.lexsort((-np.diff(meets.indptr), ~loose)), [_BORDER])
    columns = rest[scipy.sparse.csgraph.reverse_cuthill_mckee(meets[rest][:, rest], True)]

    inside = scipy.sparse.csr_array(X[:, columns])
    (down, across), starts = inside.nonzero(), np.full(m, len(columns))
    np.minimum.at(starts, down, across)
    width = int((across - starts[down]).max(initial=0)) + 1
    if not _pays(m, n, width):
        return None
    order, values = np.argsort(starts, kind="stable"), np.zeros((m, width))
    values[down, across - starts[down]] = inside[down, across]
    outside = np.ascontiguousarray(X[order][:, border].toarray(), np.float64)
    return Band(columns, border, order, starts[order], values[order], outside)


def _cycles(n_rows: int, width: int) -> float:
    return float(n_rows) * width * (width + 2 * _BORDER)


def _pays(n_rows: int, n_columns: int, width: int) -> bool:
    fits = n_rows * (width + _BORDER) <= _MOST_ENTRIES
    return fits and _cycles(n_rows, width) < Costs().factor(n_columns)
