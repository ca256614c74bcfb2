"""Metrics for many classes on dense rows, without a factor over all their parameters.

Both leave out how classes compete, which L-BFGS soon learns. What it can't learn is that each class
curves only along the few rows that might belong to it.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg

from gdfast.arrays import Array, raised_factor
from gdfast.backends import HostRows, fold
from gdfast.solvers.automatic.metrics import Metric
from gdfast.solvers.automatic.plans import DRAWS_PER_COLUMN, Shape
from gdfast.solvers.automatic.problem import Problem

_SCORES_AT_A_TIME, _LEAST_PIECE = 1 << 15, 256
_JITTER = 30  # Roundings, on a unit diagonal.
_THRESHOLD_ROUNDS = 3
_LEAST_VARIANCE = 0.01  # Of the median column's. The probe may have missed a rare value.
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly, and fall in step with no period.


class ClassBlocks(Metric):
    """A factor for each class, from rows that are drawn in proportion to their curvature."""

    def __init__(self, problem: Problem, rows: HostRows, phi: Array, damping: float) -> None:
        pieces = _fold_curvatures(problem, rows, phi, damping, lambda _, h: [h], operator.iadd)
        count, ridge = DRAWS_PER_COLUMN[Shape.BY_CLASS] * phi.shape[1], problem.penalty.l2
        leverages = _leverages(problem, rows)

        def factor(c: int, _: int) -> list[tuple[Array, Array]]:
            drawn, weights = _draw(np.concatenate([h[c] for h in pieces]), leverages, count)
            gram = _gram(rows, drawn, weights, problem.center, problem.fit_intercept)
            diagonal = gram.diagonal() + ridge
            scale = np.divide(1.0, np.sqrt(diagonal), 0 * diagonal, where=diagonal > 0)
            gram *= np.outer(*[scale.astype(rows.dtype)] * 2)
            np.fill_diagonal(gram, 1.0)
            return [(scale, raised_factor(gram, _JITTER * np.finfo(rows.dtype).eps))]

        self._factors = fold(factor, len(phi), len(phi), rows.n_threads, operator.iadd)
        self._substitute = linalg.get_blas_funcs("trsv", dtype=rows.dtype)

    def solve(self, gradient: Array, free: Array | None = None) -> Array:
        step = np.empty_like(gradient)
        for c, (scale, upper) in enumerate(self._factors):
            halfway = self._substitute(upper, gradient[c] * scale, trans=1)
            step[c] = self._substitute(upper, halfway) * scale
        return step


class SharedCovariance(Metric):
    """Each class's rows have a weight and a mean of their own, and all have one covariance.

    That is a Kronecker product (Martens and Grosse, 2015), so one eigenbasis inverts it.
    """

    def __init__(self, problem: Problem, rows: HostRows, phi: Array, damping: float) -> None:
        def sums(piece: HostRows, h: Array) -> list[Any]:
            totals, spread = h.cumsum(axis=0), np.arange(h.shape[1]) * _GOLDEN % 1
            labels = (totals[:-1] < spread * totals[-1]).sum(axis=0)  # Drawn by their curvature.
            first = h @ (piece.array() - problem.center.astype(rows.dtype))
            return [[totals[-1].copy()], [labels], h.sum(axis=1, dtype=float), first.astype(float)]

        def added(earlier: list[Any], later: list[Any]) -> list[Any]:
            return list(map(operator.iadd, earlier, later))

        totals, labels, mass, first = _fold_curvatures(problem, rows, phi, damping, sums, added)
        self._mass = np.maximum(mass, 1e-300)[:, None]
        self._means = first / self._mass * problem.fit_intercept
        drawn, weights = _draw(
            np.concatenate(totals),
            _leverages(problem, rows),
            DRAWS_PER_COLUMN[Shape.SHARED] * phi.shape[1],
        )
        centers = (problem.center + self._means).astype(rows.dtype)[np.concatenate(labels)[drawn]]
        typical = _gram(rows, drawn, weights / len(phi), centers, False)[:-1, :-1].astype(float)

        # In this basis the covariance and the ridge are both diagonal, and add up to 1.
        whole = typical + np.diag(problem.penalty.l2[:-1])
        jitter = _JITTER * np.finfo(rows.dtype).eps * len(whole) ** 0.5
        np.fill_diagonal(
            whole, np.where(whole.diagonal() > 0, whole.diagonal() * (1 + jitter), 1.0)
        )
        shares, self._basis = linalg.eigh(typical, whole, check_finite=False)
        shares = shares.clip(0.0, 1.0)
        self._curvatures = self._mass / self._mass.mean() * shares + (1 - shares)

    def solve(self, gradient: Array, free: Array | None = None) -> Array:
        centered = gradient[:, :-1] - self._means * gradient[:, -1:]
        slopes = (centered @ self._basis / self._curvatures) @ self._basis.T
        shifts = np.einsum("cj,cj->c", slopes, self._means)
        return np.column_stack([slopes, gradient[:, -1] / self._mass[:, 0] - shifts])


def _fold_curvatures(
    problem: Problem,
    rows: HostRows,
    phi: Array,
    damping: float,
    task: Callable[[HostRows, Array], Any],
    combine: Callable[[Any, Any], Any],
) -> Any:
    """Run `task` on each piece of the rows and its weighted curvatures[class, row] in the mean."""
    theta, per_weight = problem.uncentered(phi), 1 / rows.weights.total

    def on_piece(start: int, stop: int) -> Any:
        piece = rows.between(start, stop)
        with np.errstate(all="ignore"):
            chances = problem.loss.probabilities(piece.scores(theta, problem.coarse).T).T  # type: ignore[attr-defined]
            h = (chances * (1 - chances) + damping) * (piece.row_weights * per_weight)
            return task(piece, np.nan_to_num(h, copy=False).astype(rows.dtype))

    length = max(_SCORES_AT_A_TIME // len(phi), _LEAST_PIECE)
    problem.rows.count_passes()
    return fold(on_piece, len(rows.y), -(-len(rows.y) // length), rows.n_threads, combine)


def _leverages(problem: Problem, rows: HostRows) -> Array:
    """Each row's squared length in standardised columns, which rare and far-out values add to."""
    typical = problem.magnitude**2 - problem.center**2
    floor = _LEAST_VARIANCE * np.median(typical[typical > 0]) if (typical > 0).any() else 1.0
    return 1 + rows.squared_norms(problem.center, 1 / np.sqrt(np.maximum(typical, floor)))


def _draw(curvatures: Array, leverages: Array, count: int) -> tuple[Array, Array]:
    """Up to `count` rows and their weights. Those above a threshold are sure to be drawn."""
    importance = curvatures * leverages
    threshold = importance.sum() / count + 1e-300
    for _ in range(_THRESHOLD_ROUNDS):
        threshold = np.minimum(importance, threshold).sum() / count + 1e-300
    chances = np.minimum(importance / threshold, 1.0)
    drawn = np.flatnonzero(np.diff(np.floor(np.cumsum(chances) + 0.5), prepend=0.0))
    return drawn, curvatures[drawn] / chances[drawn]


def _gram(rows: HostRows, drawn: Array, weights: Array, centers: Array, intercept: bool) -> Array:
    """Of the drawn rows less their centres, with the intercept's column, in the rows' own type."""
    n, roots = rows.n_columns, np.sqrt(weights).astype(rows.dtype)[:, None]
    centers = np.broadcast_to(centers.astype(rows.dtype, copy=False), (len(drawn), n))
    design = np.empty((len(drawn), n + 1), rows.dtype)
    np.subtract(rows.array()[drawn], centers, out=design[:, :-1])
    design[:, -1] = intercept
    design *= roots
    return design.T @ design
