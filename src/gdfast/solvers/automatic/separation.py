"""Directions along which the objective falls forever, so that it has no finite optimum.

Such a direction moves some rows the way that their loss fades, and leaves the scores of all others
alone (Albert and Anderson, 1984). Far along it those rows no longer count, and the remaining
coefficients have an optimum of their own.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from gdfast.arrays import Array
from gdfast.backends.host import HostRows, RowArrays
from gdfast.kernels.block import CURVATURE
from gdfast.losses import BaseLoss, Multinomial
from gdfast.solvers.automatic.minorant import Bound, Flat
from gdfast.solvers.automatic.problem import Point, Problem

_DEPTH = 60.0  # Separated rows go on until their loss has fallen by this many factors of e.
#: A score's move, relative to the terms that it sums: the least that is real, and the most that
#: can be the error of a flat direction.
_LEAST_MOVE, _MOST_ERROR = 1e-12, 1e-7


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
    tally = functools.reduce(_Tally.plus, problem.rows.map(task))
    separates = (np.abs(tally.agreement) == tally.n_rows) & (tally.n_rows > 0)
    if not separates.any():
        return problem
    recession = np.zeros((problem.n_outputs, n + 1))
    recession[:, columns] = np.sign(tally.agreement) * separates * (_DEPTH / tally.least)
    # Centred, such a column would equal the intercept's on all the rows that still count.
    center = np.where(recession[:, :-1].any(axis=0), 0.0, problem.center)
    return dataclasses.replace(problem, recession=recession, center=center)


def within(problem: Problem, point: Point, bound: Bound) -> Separation | None:
    """The most rows that a combination of a minorant's flat directions separates, if any."""
    if not problem.penalty.absent or _rates(problem.loss, problem.probe.y[:1], 1) is None:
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
    if not any(len(part.y) for part in parts):
        return None
    rows, noise = HostRows.stacked(parts, 1), max(_LEAST_MOVE, 100 * max(noises))
    margins, pinned = _margins(problem, rows, basis, noise)
    known = np.zeros(len(pinned))  # How deep `recession` takes each row.
    if problem.recession is not None:
        known = _margins(problem, rows, problem.recession.reshape(-1, 1), 0.0)[0].toarray()[:, 0]
    undecided = (known <= 0) & (np.diff(margins.indptr) > 0)
    found = _separate(margins[undecided], pinned[undecided], basis, problem.magnitude)
    if found is None:
        return None
    amounts, count = found
    theta = (basis @ amounts).reshape(problem.n_outputs, -1)
    theta[np.abs(theta) <= noise * (abs(basis) @ np.abs(amounts)).reshape(theta.shape)] = 0.0
    if problem.recession is not None:  # Make up for what this takes from the rows known before.
        lost = -(margins @ amounts)[known > 0] / known[known > 0]
        theta += lost.max(initial=0.0) * problem.recession
    return Separation(theta, count)


def _candidates(problem: Problem) -> Array:
    """The unpenalised columns that separate the probe's rows."""
    X, n = problem.probe.matrix.X, problem.rows.n_columns
    if (rates := _rates(problem.loss, problem.probe.y, problem.n_outputs)) is None:
        return np.zeros(0, np.int64)
    sides = np.sign(rates.T)
    alike = problem.fit_intercept and np.abs(sides.sum(axis=1)).max() == len(rates)
    intercept = np.arange(n, n + alike)
    if not problem.penalty.absent:
        return intercept
    signs = np.sign(X) if isinstance(X, np.ndarray) else X.sign()
    (own,) = np.nonzero((np.abs(sides @ signs) == np.ones(len(rates)) @ abs(signs)).any(axis=0))
    return np.append(own, intercept)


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


def _rates(loss: BaseLoss, y: Array, k: int) -> Array | None:
    """`BaseLoss.recession`, for [row, output]."""
    if isinstance(loss, Multinomial):
        return np.where(y == np.arange(k), 1.0, -1.0)
    return loss.recession(y)


def _tally(rows: HostRows, loss: BaseLoss, k: int, columns: Array) -> _Tally:
    """The intercept's column is the one after X's last."""
    X, rates = rows.matrix.X, _rates(loss, rows.y, k)
    assert rates is not None
    counted = rows.row_weights > 0
    sides = np.column_stack([np.sign(rates) * counted[:, None], counted])
    own = columns[columns < rows.n_columns]
    sums, least = np.zeros((k + 1, len(columns))), np.ones(len(columns))
    sums[:, len(own) :] = sides.sum(axis=0)[:, None]
    if rows.matrix.is_sparse and len(own):
        entries = X[:, own].tocoo()
        entries.eliminate_zeros()
        least[: len(own)] = np.inf
        np.minimum.at(least, entries.col, np.abs(entries.data, dtype=np.float64))
        signs = entries.sign()
        sums[:-1, : len(own)], sums[-1, : len(own)] = (
            sides.T[:-1] @ signs,
            sides[:, -1] @ abs(signs),
        )
    elif len(own):
        least[: len(own)], length = np.inf, max(rows.largest_sample() // 32, 1)
        for start in range(0, len(X), length):
            block, side = X[start : start + length, own], sides[start : start + length]
            signs, size = np.sign(block), np.abs(block)
            sums[:-1, : len(own)] += side.T[:-1] @ signs
            sums[-1, : len(own)] += side[:, -1] @ np.abs(signs)
            np.minimum(
                least[: len(own)],
                size.min(0, where=size > 0, initial=np.inf),
                out=least[: len(own)],
            )
    return _Tally(sums[-1], sums[:-1], least * np.abs(rates).min(where=rates != 0, initial=1.0))


def _basis(problem: Problem, flat: Sequence[Flat]) -> Any:
    """The directions as sparse columns of uncentred parameters, but for `recession`'s own."""
    sparse, width = scipy.sparse, problem.rows.n_columns + 1
    size = problem.n_outputs * width
    empty = np.zeros(size, bool)
    blocks = []
    for offset, own, directions in flat:
        empty[offset + own] = True
        blocks.append(np.pad(directions, ((offset, size - offset - len(directions)), (0, 0))))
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
        scores = piece.matrix.scores(direction)
        terms = abs(piece.matrix.X) @ np.abs(direction[:, :-1].T) + np.abs(direction[:, -1])
        if isinstance(loss, Multinomial):
            scores, terms = scores - scores[:, :1], terms + terms[:, :1]
        moves = np.max(np.abs(scores) / (terms + 1e-300), axis=1) * (piece.row_weights > 0)
        curved = piece.pointwise(loss, theta, budget)[CURVATURE].all(axis=0)
        noise = np.max(moves, where=curved & (moves <= _MOST_ERROR), initial=noise)
        moved.append(moves > np.where(curved, _MOST_ERROR, _LEAST_MOVE))
    return rows.arrays(np.flatnonzero(np.concatenate(moved))), noise


def _margins(problem: Problem, rows: HostRows, basis: Any, noise: float) -> tuple[Any, Array]:
    """How fast each direction makes each loss term fade, and the terms that must not move.

    A term is a row and an output or, for the multinomial, a row and a class other than its own.
    """
    sparse, k, m = scipy.sparse, problem.n_outputs, rows.matrix.n_rows
    X = sparse.hstack([sparse.csr_array(rows.matrix.X), sparse.csr_array(np.ones((m, 1)))])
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
    margins: Any, pinned: Array, basis: Any, magnitude: Array
) -> tuple[Array, int] | None:
    """Amounts of the directions that separate the most terms, and how many those are."""
    if pinned.all():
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
    _, first, same = np.unique(prints + 1j * pinned, return_index=True, return_inverse=True)
    scaled, pinned = scaled[first], pinned[first]

    # Every term that can fade gets a reward of 1, since all amounts may grow together.
    rewards = sparse.eye_array(len(pinned), format="csc")[:, np.flatnonzero(~pinned)]
    terms = sparse.hstack([scaled, -rewards])
    ranges = np.repeat([[-np.inf, 0.0], [np.inf, 1.0]], [n_directions, rewards.shape[1]], axis=1)
    widest = _linear_program(-1.0 * np.isfinite(ranges[1]), terms, 0.0, pinned, ranges)
    if widest is None or not (separated := rewards @ widest[n_directions:] > 0.5).any():
        return None

    # Of all ways to separate those, the one of least L1 norm involves the fewest columns.
    sizes = np.resize(np.append(np.where(magnitude > 0, magnitude, 1.0), 0.0), basis.shape[0])
    moves = sparse.csr_array(basis * units * sizes[:, None])
    moves = moves[np.diff(moves.indptr) > 0]
    moves, norms = moves / abs(moves).max(), sparse.eye_array(moves.shape[0])
    terms = sparse.block_array([[scaled, None], [moves, norms], [-moves, norms]])
    spare = np.zeros(2 * moves.shape[0], bool)
    cost = np.repeat([0.0, 1.0], [n_directions, moves.shape[0]])
    least = np.append(separated, spare).astype(float)
    fewest = _linear_program(cost, terms, least, np.append(pinned, spare), (-np.inf, np.inf))
    amounts = units * (widest if fewest is None else fewest)[:n_directions]
    return amounts * _DEPTH / (margins @ amounts)[separated[same]].min(), int(separated[same].sum())


def _linear_program(
    cost: Array, terms: Any, least: Any, pinned: Array, ranges: Any
) -> Array | None:
    """The cheapest x within `ranges` whose `terms` are at least `least`, and zero where pinned."""
    constraints = scipy.optimize.LinearConstraint(terms, least, np.where(pinned, 0.0, np.inf))
    return scipy.optimize.milp(cost, constraints=constraints, bounds=tuple(ranges)).x
