"""Directions of recession that a descent comes upon: see `separation.py`.

Where a proof meets no curvature, a linear program looks for the combination of those directions
that separates the most rows.
"""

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
from gdfast.solvers.automatic.minorant import Bound, Flat
from gdfast.solvers.automatic.problem import Point, Problem
from gdfast.solvers.automatic.separation import DEPTH, may_recede

#: A score's move, relative to the terms that it sums: the least that is real, and the most that
#: can be the error of a flat direction.
_LEAST_MOVE, _MOST_ERROR = 1e-12, 1e-7
_LEAST_SHARE = 1e-3  # Of the largest move. A smaller one makes a column no dearer.
#: A count loss has vanished at this share of the mean curvature, or without any counts at this.
_VANISHED, _VANISHED_WITHOUT_COUNTS = 1e-10, 1e-20
_LEAST_CLASS_SHARE = 1e-9
_FOREVER = 1e9  # Times the present coefficients.
_NOISE_MARGIN = 100


class Separation(NamedTuple):
    #: Uncentred parameters that take the separated rows to full depth.
    theta: Array
    #: How many rows, or pairs of a row and an output, those are.
    n_terms: int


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
    if counts and problem.probe.y.all():
        return None
    # Bounds may leave some penalty for good, beside which the loss must vanish too.
    base = penalty.projected(0 * point.phi)
    negligible = _VANISHED * penalty.value(base) or math.inf
    if counts:
        least = min(_VANISHED * curvature.mean, negligible) + noise + curvature.floor(point)
        least = least if problem.probe.y.any() else _VANISHED_WITHOUT_COUNTS
    if not point.loss < least:
        return None
    if penalty.absent and (counts or not problem.has_offset):
        return point

    # The offset, or coefficients that can't grow freely, may be what fits the rows.
    direction = point.phi * penalty.allows_forever(point.phi)
    least = least if counts else min(least, negligible)
    if not counts and problem.evaluate(base + _FOREVER * direction).loss > 0:
        return None
    while not (further := problem.evaluate(np.where(direction, direction, base))).loss < least:
        if counts:
            return None
        direction *= 2
    return further


def within(problem: Problem, point: Point, bound: Bound) -> Separation | None:
    """The most rows that a combination of a minorant's flat directions separates, if any."""
    if not may_recede(problem):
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
    rows, noise = HostRows.stacked(parts, 1), max(_LEAST_MOVE, _NOISE_MARGIN * max(noises))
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


def _basis(problem: Problem, flat: Sequence[Flat]) -> Any:
    """The directions as sparse columns of uncentred parameters, but for `recession`'s own."""
    sparse, width = scipy.sparse, problem.rows.n_columns + 1
    size = problem.n_outputs * width
    empty = np.zeros(size, bool)
    blocks = []
    for offset, own, directions in flat:
        empty[offset + own] = True
        block = np.pad(directions, ((offset, size - offset - len(directions)), (0, 0)))
        # One column's classes share a scale, so a far smaller move among them is rounding.
        sizes = np.abs(block).reshape(problem.n_outputs, width, block.shape[1])
        blocks.append(block * (sizes > _LEAST_CLASS_SHARE * sizes.max(axis=0)).reshape(block.shape))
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
    return amounts * DEPTH / (margins @ amounts)[separated[same]].min(), int(separated[same].sum())


def _linear_program(
    cost: Array, terms: Any, least: Any, pinned: Array, ranges: Any
) -> Array | None:
    """The cheapest x within `ranges` whose `terms` are at least `least`, and zero where pinned."""
    constraints = scipy.optimize.LinearConstraint(terms, least, np.where(pinned, 0.0, np.inf))
    return scipy.optimize.milp(cost, constraints=constraints, bounds=tuple(ranges)).x
