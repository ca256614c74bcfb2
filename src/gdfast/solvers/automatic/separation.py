"""Directions along which the objective falls forever, so that it has no finite optimum.

Such a direction moves some rows the way that their loss fades, and leaves the scores of all others
alone (Albert and Anderson, 1984). Far along it those rows no longer count, and the remaining
coefficients have an optimum of their own. This module finds the usual cases before the descent,
and `recession.py` the rest during it.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
import scipy

from gdfast.arrays import Array
from gdfast.backends import HostRows
from gdfast.losses import BaseLoss, Multinomial
from gdfast.solvers.automatic.elimination import run_ends
from gdfast.solvers.automatic.problem import Problem

DEPTH = 60.0  # Separated rows go on until their loss has fallen by this many factors of e.
#: One-hot groups are sought in a sample, among those that cover most rows, if X is this large.
_ROWS_PER_LEVEL, _MOST_GROUPS, _LEAST_ENTRIES = 100, 16, 1_000_000


def by_single_columns(problem: Problem) -> Problem:
    """The problem with its `recession` set, if some column separates rows all by itself.

    That is the usual case: a level with no claims, or with one class. The probe rules it out for
    most data without a pass.
    """
    columns, n = _candidates(problem), problem.rows.n_columns
    if not len(columns) or (columns[0] == n and _has_every_class(problem)):
        return problem
    task = functools.partial(_tally, loss=problem.loss, k=problem.n_outputs, columns=columns)
    recession = np.zeros((problem.n_outputs, n + 1))
    recession[:, columns] = functools.reduce(_Tally.plus, problem.rows.map(task)).amounts()
    recession *= problem.penalty.allows_forever(recession)
    if not recession.any():
        return problem
    recession[recession[:, -1] != 0, :-1] = 0.0  # Those outputs have no rows left to separate.
    # Centred, such a column would equal the intercept's on all the rows that still count.
    center = np.where(recession[:, :-1].any(axis=0), 0.0, problem.center)
    return dataclasses.replace(problem, recession=recession, center=center)


def by_dropped_levels(problem: Problem) -> Problem:
    """The problem with `dropped` set, if a level that a one-hot encoding left out is separated.

    Such a level's column would be the intercept's less those of the rest of its group.
    `recession.within` finds it too, but only after a slow descent towards infinity.
    """
    rows, X = problem.rows, problem.probe.array()
    large = rows.weights.n_rows * rows.n_columns >= _LEAST_ENTRIES
    if not (large and problem.fit_intercept and problem.penalty.absent and may_recede(problem)):
        return problem
    ones = np.ravel((X == 1).sum(axis=0))
    binary = ones == np.ravel((X != 0).sum(axis=0))
    if not (ones[binary].any() and len(_dropped_levels(problem, X, ones, binary))):
        return problem
    # It takes more rows than the probe's to tell which of two adjacent groups a rare level is in.
    X = rows.sample(min(_ROWS_PER_LEVEL * int(binary.sum()), rows.largest_sample())).array()
    if not len(levels := _dropped_levels(problem, X, ones, binary)):
        return problem
    task = functools.partial(_tally_levels, loss=problem.loss, k=problem.n_outputs, levels=levels)
    dropped = functools.reduce(_Tally.plus, rows.map(task)).amounts() @ levels
    if problem.recession is not None:
        dropped[problem.recession[:, -1] != 0] = 0.0
    if not dropped.any():
        return problem
    dropped[:, :-1] *= rows.column_moments(0 * problem.center).second > 0  # Empty ones stay.
    return problem.but(dropped=dropped)


def may_recede(problem: Problem) -> bool:
    """Whether nothing but the data keeps some coefficient finite."""
    fades = fading_rates(problem.loss, problem.probe.y[:1], 1) is not None
    return fades and bool(problem.penalty.unpenalized[:-1].any())


def fading_rates(loss: BaseLoss, y: Array, k: int) -> Array | None:
    """`BaseLoss.recession`, for [row, output]."""
    if isinstance(loss, Multinomial):
        return np.where(y == np.arange(k), 1.0, -1.0)
    return loss.recession(y)


def _dropped_levels(problem: Problem, X: Any, ones: Array, binary: Array) -> Array:
    """Parameters that score 1 less a one-hot group of X, for those that separate the probe's rows.

    `ones` counts them in each of the probe's columns, of which the `binary` hold nothing else.
    """
    ends = run_ends(scipy.sparse.csr_array(X == 1 if isinstance(X, np.ndarray) else X))
    starts, columns = [0], np.arange(len(ends))
    while ends[starts[-1]] < len(ends):
        starts.append(ends[starts[-1]])
    covered = np.add.reduceat(ones * binary, starts)
    first = np.array(starts)[np.argsort(-covered)[: min(np.count_nonzero(covered), _MOST_GROUPS)]]
    members = binary & (first[:, None] <= columns) & (columns < ends[first, None])
    levels = np.column_stack([-1.0 * members, np.ones(len(first))])
    seen = _tally_levels(problem.probe, problem.loss, problem.n_outputs, levels)
    return levels[(np.abs(seen.agreement) == seen.n_rows).any(axis=0)]


def _has_every_class(problem: Problem) -> bool:
    """Among many classes the probe misses some. Counting them takes no array of rows x classes."""
    if not (problem.coupled and isinstance(rows := problem.rows, HostRows)):
        return False
    return bool(np.bincount(rows.y[:, 0].astype(int), rows.row_weights, problem.n_outputs).all())


def _candidates(problem: Problem) -> Array:
    """The unpenalised columns that separate the probe's rows."""
    X, n = problem.probe.array(), problem.rows.n_columns
    if (rates := fading_rates(problem.loss, problem.probe.y, problem.n_outputs)) is None:
        return np.zeros(0, np.int64)
    sides = np.sign(rates.T)
    alike = problem.fit_intercept and np.abs(sides.sum(axis=1)).max() == len(rates)
    intercept = np.arange(n, n + alike)
    if not (unpenalized := problem.penalty.unpenalized[:-1]).any():
        return intercept
    signs = np.sign(X) if isinstance(X, np.ndarray) else X.sign()
    one_way = (np.abs(sides @ signs) == np.ones(len(rates)) @ abs(signs)).any(axis=0)
    return np.append(np.flatnonzero(one_way & unpenalized), intercept)


class _Tally(NamedTuple):
    """For each column, over the rows where it is not zero."""

    n_rows: Array
    #: [output, column]: the rows whose loss fades as the coefficient rises, less as it falls.
    agreement: Array
    #: The slowest that any of their losses would fade.
    least: Array

    def plus(self, other: "_Tally") -> "_Tally":
        least = np.minimum(self.least, other.least)
        return _Tally(self.n_rows + other.n_rows, self.agreement + other.agreement, least)

    def amounts(self) -> Array:
        """[output, column]: what takes the column's rows to full depth, if it separates them."""
        separates = np.abs(self.agreement) == self.n_rows
        return np.sign(self.agreement) * separates * (DEPTH / self.least)


def _tally(rows: HostRows, loss: BaseLoss, k: int, columns: Array) -> _Tally:
    """The intercept's column is the one after X's last."""
    X, (sides, rate) = rows.array(), _sides(rows, loss, k)
    own = columns[columns < rows.n_columns]
    sums, least = np.zeros((k + 1, rows.n_columns + 1)), np.full(rows.n_columns + 1, np.inf)
    sums[:, -1], least[-1] = sides.sum(axis=1), 1.0
    if rows.sparse_entries is not None and len(own):
        signs = scipy.sparse.csr_array((np.sign(X.data, dtype=float), X.indices, X.indptr), X.shape)
        sums[:-1, :-1] = sides[:-1] @ signs
        signs.data **= 2
        sums[-1, :-1] = sides[-1] @ signs
        size = np.abs(X.data[: X.nnz], out=np.empty(X.nnz))
        size[size == 0] = np.inf
        np.minimum.at(least, X.indices[: X.nnz], size)
    elif len(own):
        length = max(rows.largest_sample() // 32, 1)
        for start in range(0, len(X), length):
            block, side = X[start : start + length, own], sides[:, start : start + length]
            signs, size = np.sign(block), np.abs(block)
            sums[:-1, own] += side[:-1] @ signs
            sums[-1, own] += side[-1] @ np.abs(signs)
            least[own] = np.minimum(least[own], size.min(0, where=size > 0, initial=np.inf))
    return _Tally(sums[-1, columns], sums[:-1, columns], rate * least[columns])


def _tally_levels(rows: HostRows, loss: BaseLoss, k: int, levels: Array) -> _Tally:
    """For the scores of the parameters `levels`. Any but 0 and 1 count as disagreeing."""
    scores, (sides, rate) = rows.product(levels).T, _sides(rows, loss, k)
    return _Tally(sides[-1] @ (scores != 0), sides[:-1] @ (scores == 1), np.full(len(levels), rate))


def _sides(rows: HostRows, loss: BaseLoss, k: int) -> tuple[Array, float]:
    """The signs of the rates[output, row] and then 1, for rows with weight; and the least rate."""
    rates, counted = fading_rates(loss, rows.y, k), rows.row_weights > 0
    assert rates is not None
    sides = np.vstack([np.sign(rates.T), counted]) * counted
    # The coefficient must first undo any offset that works against it, for two classes at worst.
    adverse = 2 * np.max(-sides[:-1] * rows.offset, initial=0.0)
    return sides, np.abs(rates).min(where=rates != 0, initial=1.0) * DEPTH / (DEPTH + adverse)
