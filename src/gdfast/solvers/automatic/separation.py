"""Directions along which the objective falls forever, so that it has no finite optimum.

Such a direction moves some rows the way that their loss fades, and leaves the scores of all others
alone (Albert and Anderson, 1984). Far along it those rows no longer count, and the remaining
coefficients have an optimum of their own.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from gdfast.arrays import Array
from gdfast.backends import HostRows, RowArrays
from gdfast.losses import BaseLoss, LogLinkLoss, Multinomial
from gdfast.solvers.automatic.curvature import Curvature
from gdfast.solvers.automatic.elimination import run_ends
from gdfast.solvers.automatic.minorant import Bound, Flat
from gdfast.solvers.automatic.problem import Point, Problem

_DEPTH = 60.0  # Separated rows go on until their loss has fallen by this many factors of e.
#: A score's move, relative to the terms that it sums: the least that is real, and the most that
#: can be the error of a flat direction.
_LEAST_MOVE, _MOST_ERROR = 1e-12, 1e-7
#: One-hot groups are sought in a sample, among those that cover most rows, if X is this large.
_ROWS_PER_LEVEL, _MOST_GROUPS, _LEAST_ENTRIES = 100, 16, 1_000_000
_LEAST_SHARE = 1e-3  # Of the largest move. A smaller one makes a column no dearer.
#: A count loss has vanished at this share of the mean curvature, or without any counts at this.
_VANISHED, _VANISHED_WITHOUT_COUNTS = 1e-10, 1e-20
_FOREVER = 1e9  # Times the present coefficients.


class Separation(NamedTuple):
    #: Uncentred parameters that take the separated rows to full depth.
    theta: Array
    #: How many rows, or pairs of a row and an output, those are.
    n_terms: int


def by_single_columns(problem: Problem) -> Problem:
    """The problem with its `recession` set, if some column separates rows all by itself.

    That is the usual case: a level with no claims, or with one class. The probe rules it out for
    most data without a pass.
    """
    columns, n = _candidates(problem), problem.rows.n_columns
    if not len(columns):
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

    Such a level's column would be the intercept's less those of the rest of its group. `within`
    finds it too, but only after a slow descent towards infinity.
    """
    rows, X = problem.rows, problem.probe.array()
    large = rows.weights.n_rows * rows.n_columns >= _LEAST_ENTRIES
    if not (large and problem.fit_intercept and problem.penalty.absent and _may_recede(problem)):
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


def of_all_rows(problem: Problem, point: Point, curvature: Curvature, noise: float) -> Point | None:
    """A point at which the whole loss has vanished, though never quite, if `point` shows one."""
    loss, penalty, weights = problem.loss, problem.penalty, problem.rows.weights
    if problem.recession is not None and problem.recession[:, -1].all():
        return point
    counts = isinstance(loss, LogLinkLoss)
    if not (penalty.unpenalized[:-1].any() and (counts or loss.unattained_minimum)):
        return None
    # One row on the wrong side would cost more than this.
    least = 0.5 * math.log(2.0) * weights.least / weights.total
    if counts:
        least = _VANISHED * curvature.mean + noise + curvature.floor(point)
        least = (
            least * (not problem.probe.y.all())
            if problem.probe.y.any()
            else _VANISHED_WITHOUT_COUNTS
        )
    if not point.loss < least or not least:
        return None
    if penalty.absent and (counts or not problem.has_offset):
        return point

    # The offset, or coefficients that can't grow freely, may be what fits the rows.
    direction = point.phi * penalty.allows_forever(point.phi)
    base = penalty.projected(0 * direction)
    if not counts and problem.evaluate(base + _FOREVER * direction).loss > 0:
        return None
    while not (further := problem.evaluate(np.where(direction, direction, base))).loss < least:
        if counts:
            return None
        direction *= 2
    return further


def within(problem: Problem, point: Point, bound: Bound) -> Separation | None:
    """The most rows that a combination of a minorant's flat directions separates, if any."""
    if not _may_recede(problem):
        return None
    basis = _basis(problem, bound.flat)
    if not basis.shape[1]:
        return None
    mixture = basis @ np.random.default_rng(0).uniform(1, 2, basis.shape[1])
    task = functools.partial(
        _moved_rows,
        direction=mixture.reshape(problem.n_outputs, -1),
        loss=problem.loss,
        theta=problem.uncentered(point.phi),
        budget=bound.budget * problem.rows.weights.total,
    )
    parts, noises = zip(*problem.rows.map(task), strict=True)
    if not any(part.X.shape[0] for part in parts):
        return None
    rows, noise = HostRows.stacked(parts, 1), max(_LEAST_MOVE, 100 * max(noises))
    margins, pinned = _margins(problem, rows, basis, noise)
    earlier = sum(problem.recessions, np.zeros_like(point.phi))
    known = _margins(problem, rows, earlier.reshape(-1, 1), _LEAST_MOVE)[0].toarray()[:, 0]
    undecided = (known <= 0) & (np.diff(margins.indptr) > 0)
    # The penalty pins coefficients, and a bound lets them move only one way.
    penalty = problem.flat_penalty
    rises, falls = (penalty.allows_forever(sign * np.ones(basis.shape[0])) for sign in (1, -1))
    limited = ~(rises & falls) & (np.diff(basis.indptr) > 0)
    limits = basis[limited] * np.where(falls, -1.0, 1.0)[limited, None]
    terms = scipy.sparse.vstack([margins[undecided], limits], format="csr")
    fixed = np.append(pinned[undecided], ~(rises | falls)[limited])
    fading = np.append(~pinned[undecided], np.zeros(limited.sum(), bool))
    found = _separate(terms, fixed, fading, basis, problem.magnitude)
    if found is None:
        return None
    amounts, count = found
    theta = (basis @ amounts).reshape(problem.n_outputs, -1)
    theta[np.abs(theta) <= noise * (abs(basis) @ np.abs(amounts)).reshape(theta.shape)] = 0.0
    # Make up for what this takes from the rows known before.
    lost = -(margins @ amounts)[known > 0] / known[known > 0]
    theta *= problem.penalty.allows_forever(theta)
    return Separation(theta + lost.max(initial=0.0) * earlier, count)


def _may_recede(problem: Problem) -> bool:
    """Whether nothing but the data keeps some coefficient finite."""
    fades = _rates(problem.loss, problem.probe.y[:1], 1) is not None
    return fades and bool(problem.penalty.unpenalized[:-1].any())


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


def _candidates(problem: Problem) -> Array:
    """The unpenalised columns that separate the probe's rows."""
    X, n = problem.probe.array(), problem.rows.n_columns
    if (rates := _rates(problem.loss, problem.probe.y, problem.n_outputs)) is None:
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
        return np.sign(self.agreement) * separates * (_DEPTH / self.least)


def _rates(loss: BaseLoss, y: Array, k: int) -> Array | None:
    """`BaseLoss.recession`, for [row, output]."""
    if isinstance(loss, Multinomial):
        return np.where(y == np.arange(k), 1.0, -1.0)
    return loss.recession(y)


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
    rates, counted = _rates(loss, rows.y, k), rows.row_weights > 0
    assert rates is not None
    sides = np.vstack([np.sign(rates.T), counted]) * counted
    return sides, np.abs(rates).min(where=rates != 0, initial=1.0)


def _basis(problem: Problem, flat: Sequence[Flat]) -> Any:
    """The directions as sparse columns of uncentred parameters, but for `recession`'s own."""
    sparse, width = scipy.sparse, problem.rows.n_columns + 1
    size = problem.n_outputs * width
    empty = np.zeros(size, bool)
    blocks = []
    for offset, own, directions in flat:
        empty[offset + own] = True
        blocks.append(np.pad(directions, ((offset, size - offset - len(directions)), (0, 0))))
    empty &= problem.flat_penalty.unpenalized
    empty[width - 1 :: width] &= problem.fit_intercept
    empty.reshape(-1, width)[:, problem.constant] = False
    if problem.recession is not None:
        empty &= problem.recession.ravel() == 0
    identity = sparse.eye_array(size, format="csc")
    centered = sparse.hstack([identity[:, np.flatnonzero(empty)], *map(sparse.csc_array, blocks)])
    (shifted,) = np.nonzero(problem.center)
    shift = sparse.coo_array(
        (problem.center[shifted], (np.full(len(shifted), width - 1), shifted)), (width, width)
    )
    shift = sparse.block_diag([shift] * problem.n_outputs, format="csr")
    return _without_rounding(identity - shift, centered, _LEAST_MOVE)


def _without_rounding(left: Any, right: Any, noise: float) -> Any:
    """The product of two sparse matrices, less the entries that cancellation has left."""
    product = scipy.sparse.csr_array(left @ right)
    product = product * (abs(product) > noise * (abs(left) @ abs(right)))
    product.eliminate_zeros()
    return product


def _moved_rows(
    rows: HostRows, direction: Array, loss: BaseLoss, theta: Array, budget: float
) -> tuple[RowArrays, float]:
    """Those whose scores a flat `direction` changes, and how much of that can be its error.

    It should not move the rows that have curvature, so their small moves show the error.
    """
    moved, noise = [], 0.0
    for piece in rows.pieces():
        scores = piece.product(direction).T
        terms = abs(piece.array()) @ np.abs(direction[:, :-1].T) + np.abs(direction[:, -1])
        if isinstance(loss, Multinomial):
            scores, terms = scores - scores[:, :1], terms + terms[:, :1]
        moves = np.max(np.abs(scores) / (terms + 1e-300), axis=1) * (piece.row_weights > 0)
        curved = piece.pointwise(loss, theta, budget).curvature.all(axis=0)
        noise = np.max(moves, where=curved & (moves <= _MOST_ERROR), initial=noise)
        moved.append(moves > np.where(curved, _MOST_ERROR, _LEAST_MOVE))
    return rows.arrays(np.flatnonzero(np.concatenate(moved))), noise


def _margins(problem: Problem, rows: HostRows, basis: Any, noise: float) -> tuple[Any, Array]:
    """How fast each direction makes each loss term fade, and the terms that must not move.

    A term is a row and an output or, for the multinomial, a row and a class other than its own.
    """
    sparse, k, m = scipy.sparse, problem.n_outputs, len(rows.y)
    X = sparse.hstack([sparse.csr_array(rows.array()), sparse.csr_array(np.ones((m, 1)))])
    scores = sparse.block_diag([X] * k, format="csr")
    if problem.coupled:
        own = np.tile(rows.y[:, 0].astype(np.int64) * m + np.arange(m), k)
        return _without_rounding(scores[own] - scores, sparse.csr_array(basis), noise), np.zeros(
            k * m, bool
        )
    rates = problem.loss.recession(rows.y)
    assert rates is not None
    pinned = rates.T.ravel() == 0
    scores = scores * np.where(pinned, 1.0, rates.T.ravel())[:, None]
    return _without_rounding(scores, sparse.csr_array(basis), noise), pinned


def _separate(
    margins: Any, pinned: Array, fading: Array, basis: Any, magnitude: Array
) -> tuple[Array, int] | None:
    """Amounts of the directions that separate the most `fading` terms, and how many those are."""
    if not fading.any():
        return None
    sparse, n_directions = scipy.sparse, margins.shape[1]
    # Only signs matter, so directions and terms can be scaled to suit the solver's tolerances.
    entries = abs(margins).tocoo()
    counts = np.maximum(np.bincount(entries.col, minlength=n_directions), 1)
    units = np.exp(-np.bincount(entries.col, np.log(entries.data), n_directions) / counts)
    scaled = sparse.csr_array(margins * units)
    scaled = sparse.csr_array(scaled / abs(scaled).max(axis=1).toarray().reshape(-1, 1))

    # Many terms say the same, and with one direction all do.
    prints = np.round(scaled @ np.random.default_rng(0).uniform(1, 2, n_directions), 13)
    _, first, same = np.unique(
        prints + 1j * (pinned + 2 * fading), return_index=True, return_inverse=True
    )
    scaled, pinned, fading = scaled[first], pinned[first], fading[first]

    # Every term that can fade gets a reward of 1, since all amounts may grow together.
    rewards = sparse.eye_array(len(pinned), format="csc")[:, np.flatnonzero(fading)]
    terms = sparse.hstack([scaled, -rewards])
    ranges = np.repeat([[-np.inf, 0.0], [np.inf, 1.0]], [n_directions, rewards.shape[1]], axis=1)
    widest = _linear_program(-1.0 * np.isfinite(ranges[1]), terms, 0.0, pinned, ranges)
    if widest is None or not (separated := rewards @ widest[n_directions:] > 0.5).any():
        return None

    # Of all ways to separate those, the one of least L1 norm involves few columns.
    sizes = np.resize(np.append(np.where(magnitude > 0, magnitude, 1.0), 0.0), basis.shape[0])
    moves = sparse.csr_array(basis * units * sizes[:, None])
    moves = moves[np.diff(moves.indptr) > 0]
    moves, norms = moves / abs(moves).max(), sparse.eye_array(moves.shape[0])
    terms = sparse.block_array([[scaled, None], [moves, norms], [-moves, norms]])
    spare, costs = np.zeros(2 * moves.shape[0], bool), np.ones(moves.shape[0])
    least, best = np.append(separated, spare).astype(float), widest
    for _ in range(2):
        cost = np.append(np.zeros(n_directions), costs)
        found = _linear_program(cost, terms, least, np.append(pinned, spare), (-np.inf, np.inf))
        if found is None:
            break
        # Columns that only widen a narrow margin move little, and drop out once they are dear.
        best, used = found, found[n_directions:]
        costs = 1 / np.maximum(used / max(used.max(), 1e-300), _LEAST_SHARE) ** 2
    amounts = units * best[:n_directions]
    return amounts * _DEPTH / (margins @ amounts)[separated[same]].min(), int(separated[same].sum())


def _linear_program(
    cost: Array, terms: Any, least: Any, pinned: Array, ranges: Any
) -> Array | None:
    """The cheapest x within `ranges` whose `terms` are at least `least`, and zero where pinned."""
    constraints = scipy.optimize.LinearConstraint(terms, least, np.where(pinned, 0.0, np.inf))
    return scipy.optimize.milp(cost, constraints=constraints, bounds=tuple(ranges)).x
