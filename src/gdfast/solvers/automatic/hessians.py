"""The objective's second derivatives, as a matrix or as the rows that it would be made from.

One `Hessian` covers one output's columns and then its intercept or, for the multinomial, those of
every class in turn. Columns are centred, and the ridge is included.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from gdfast.arrays import EPSILON, Array, matvec
from gdfast.backends import HostRows, gram
from gdfast.solvers.automatic import design
from gdfast.solvers.automatic.elimination import Eliminated, levels_of
from gdfast.solvers.automatic.factor import Evidence, Factor, Inverse
from gdfast.solvers.automatic.plans import FEW_COUPLED_COLUMNS
from gdfast.solvers.automatic.problem import Point, Problem

_LEAST_EVIDENCE_ROWS, _EVIDENCE_ROWS_PER_COLUMN = 4096, 4
_UPPER_DIGITS = -1 << 26
_FAINTEST_CLASS = 1e-18  # In a step, the least curvature of a level, over the greatest.


class Hessian(ABC):
    @abstractmethod
    def factor(self, kept: Array | None = None) -> Inverse:
        """Of the block for the listed parameters, or of the whole."""

    @abstractmethod
    def times(self, direction: Array) -> Array: ...


class Formed(Hessian):
    """`lower` is valid on and below its diagonal. For `null_curvature` see `Factor`."""

    def __init__(
        self, lower: Array, evidence: Callable[[], Evidence], null_curvature: float = 0.0
    ) -> None:
        self.lower, self.evidence = lower, functools.cache(evidence)
        self._null_curvature = null_curvature
        self._whole: Factor | None = None

    @functools.cached_property
    def symmetric(self) -> Array:
        return np.where(np.tri(len(self.lower), dtype=bool), self.lower, self.lower.T)

    def factor(self, kept: Array | None = None) -> Inverse:
        if kept is not None:
            block = self.lower[np.ix_(kept, kept)]
            return Factor(block, lambda: self.evidence().restricted(kept), self._null_curvature)
        self._whole = self._whole or Factor(self.lower, self.evidence, self._null_curvature)
        return self._whole

    def times(self, direction: Array) -> Array:
        return matvec(self.symmetric, direction)


class Unformed(Hessian):
    """For many columns, of which few are factored or most are levels of one category.

    `h[output, row]` holds weighted curvatures. Between two classes the curvature is minus the
    product of their `coupling[class, row]`. For `squares[output, row]` see `design.evidence`.
    """

    def __init__(
        self,
        problem: Problem,
        rows: HostRows,
        h: Array,
        coupling: Array | None,
        squares: Array,
        damped: bool = False,
    ) -> None:
        self._problem, self.rows, self._h, self._coupling = problem, rows, h, coupling
        self._ridge, self._centers = problem.penalty.l2, np.append(problem.center, 0.0)
        self._squares, self._damped = squares, damped
        self._whole: Inverse | None = None

    def factor(self, kept: Array | None = None) -> Inverse:
        k, width = len(self._h), len(self._ridge)
        if kept is None:
            self._whole = self._whole or self.factor(np.arange(k * width))
            return self._whole
        columns = np.union1d(kept % width, width - 1) if k > 1 or kept[-1] < width - 1 else kept
        X = self._design(columns[:-1])
        within = kept // width * len(columns) + np.searchsorted(columns, kept % width)
        if self._coupling is None:
            X = X if len(within) == len(columns) else X[:, within]
            ridge, centers = self._ridge[kept], self._centers[kept]
            return design.factor(X, self._h[0], ridge, centers, self._squares[0])
        coupling, evidence = self._coupling, functools.partial(self._evidence, X, columns)
        pairs = [(a, b) for a in range(k) for b in range(a + 1)]
        if is_few := isinstance(X, np.ndarray) and X.shape[1] <= FEW_COUPLED_COLUMNS:
            pairs = [(a, a) for a in range(k)]  # One product gives all the others.
        blocks = {
            (a, b): gram(X, self._h[a] if a == b else -coupling[a] * coupling[b]) for a, b in pairs
        }
        if levels := levels_of(X):
            rows = [[blocks[max(a, b), min(a, b)] for b in range(k)] for a in range(k)]
            whole = scipy.sparse.block_array(rows, format="csr")[within][:, within]
            positions = np.full((k, len(columns)), -1)
            positions.flat[within] = np.arange(len(within))
            ridge, own = self._ridge[kept % width], positions[:, levels].T
            # A class whose chance in a level has vanished would be flung so far that the level's
            # other classes lose their digits.
            diagonal = whole.diagonal()
            least = _FAINTEST_CLASS * self._damped * diagonal[own[own >= 0]].max(initial=0.0)
            ridge[own[own >= 0]] += np.maximum(least - diagonal[own[own >= 0]], 0.0)
            return Eliminated(whole, ridge, own, lambda: evidence().restricted(within))
        hessian = np.zeros((k, len(columns), k, len(columns)))
        if is_few:
            joint = (coupling[:, None] * X.T).reshape(-1, len(X))
            hessian -= (joint @ joint.T).reshape(hessian.shape)
        for (a, b), block in blocks.items():
            hessian[a, :, b] = block if isinstance(block, np.ndarray) else block.toarray()
        held, ridge = self._problem.held[columns], self._ridge[columns]
        np.einsum("ajaj->aj", hessian)[:] += ridge
        return Formed(*_coupled(hessian, held, ridge, evidence)).factor(within)

    def times(self, direction: Array) -> Array:
        problem, direction = self._problem, direction.reshape(len(self._h), -1)
        product = self.rows.transposed_product(self.slope_changes(direction))
        return (problem.center_gradient(product) + self._ridge * direction).ravel()

    def slope_changes(self, direction: Array) -> Array:
        """How far a step moves each weighted slope[output, row], to first order."""
        theta = self._problem.uncentered(direction.reshape(len(self._h), -1))
        scores = self.rows.product(theta)
        changes = self._h * scores
        if self._coupling is not None:
            weighted = self._coupling * scores
            changes -= self._coupling * (weighted.sum(axis=0) - weighted)
        return changes

    def evidence(self) -> Evidence:
        columns = np.arange(len(self._ridge))
        return self._evidence(self._design(columns[:-1]), columns)

    def _design(self, columns: Array) -> Any:
        center = self._problem.center[columns]
        return design.centered(self.rows.array(columns), center, self._problem.fit_intercept)

    def _evidence(self, X: Any, columns: Array) -> Evidence:
        ridge, centers, problem = self._ridge[columns], self._centers[columns], self._problem
        outputs = zip(self._h, self._squares, strict=True)
        parts = [design.evidence(X, h, ridge, centers, squares) for h, squares in outputs]
        if problem.minimum_norm and problem.fit_intercept and isinstance(X, np.ndarray):
            # A column computed from others in float32 depends on them only to that precision.
            typical = np.sqrt(self._h.sum() * np.median((X + centers) ** 2, axis=0))
            coarse = max(4 * np.finfo(problem.rows.dtype).eps, EPSILON) * typical
            np.maximum(parts[0].rounding[:-1], coarse[:-1], out=parts[0].rounding[:-1])
        if (coupling := self._coupling) is None:
            return parts[0]
        shares = coupling / np.maximum(coupling.sum(axis=0), 1e-300)
        roots = np.sqrt(coupling * coupling.sum(axis=0))

        def root(directions: Array) -> Array:
            scores = np.stack([X @ v for v in directions.reshape(len(parts), len(columns), -1)])
            scores -= np.einsum("ci,cir->ir", shares, scores)
            return (scores * roots[:, :, None]).reshape(-1, directions.shape[1])

        rounding = np.concatenate([part.rounding for part in parts])
        terms = np.concatenate([part.terms for part in parts if part.terms is not None])
        return Evidence(root, rounding, np.tile(ridge, len(parts)), terms)


def unformed(
    problem: Problem, rows: HostRows, phi: Array, damping: float, budget: float, coupled: bool
) -> list[Unformed]:
    """Of the mean over `rows`: one for each output, or one if they share it or are `coupled`."""
    at = rows.pointwise(problem.loss, problem.uncentered(phi), budget)
    weights = rows.row_weights / rows.weights.total
    h = np.where(weights > 0, (at.curvature + damping) * weights, 0.0)
    squares = np.where(weights > 0, at.slope**2 * weights, 0.0)
    if coupled:
        return [Unformed(problem, rows, h, at.score * np.sqrt(weights), squares, damping > 0)]
    if problem.loss.quadratic:
        h, squares = h[:1], squares.max(axis=0, keepdims=True)
    if rows.sparse_entries is not None:
        # With half their digits, equal weights add up exactly. The rounding of a long sum of them
        # would lean one way, and pass for curvature where one-hot groups have none.
        h = (h.view(np.int64) & _UPPER_DIGITS).view(np.float64)
    return [Unformed(problem, rows, h[[c]], None, squares[[c]]) for c in range(len(h))]


def formed(
    problem: Problem, point: Point, null_curvature: float = 0.0, thorough: bool = False
) -> list[Formed]:
    """From the full moments at `point`, which `problem`'s rows produced.

    Directions too flat for the moments are measured on a sample: the largest, if `thorough`.
    """
    assert point.moments is not None
    assert point.request is not None
    n, (_, _, pairs, damping, budget) = problem.rows.n_columns, point.request
    blocks = np.zeros((len(pairs), n + 1, n + 1))  # Lower triangles, the intercept's line last.
    blocks[:, :n, :n] = point.moments.second
    blocks[:, n] = point.moments.first * problem.fit_intercept
    ridge, (down, across) = problem.penalty.l2, pairs.T
    np.einsum("pii->pi", blocks)[:] += ridge * (down == across)[:, None]
    coupled = bool((down != across).any())

    def evidence(index: int) -> Evidence:
        wanted = np.inf if thorough else max(_EVIDENCE_ROWS_PER_COLUMN * n, _LEAST_EVIDENCE_ROWS)
        sample = problem.rows.sample(int(min(wanted, problem.rows.largest_sample())))
        return unformed(problem, sample, point.phi, damping, budget, coupled)[index].evidence()

    if not coupled:
        own = [functools.partial(evidence, index) for index in range(len(blocks))]
        return [Formed(*each, null_curvature) for each in zip(blocks, own, strict=True)]
    joined = np.zeros((problem.n_outputs, n + 1) * 2)
    joined[down, :, across], above = blocks, ~np.tri(n + 1, dtype=bool)
    for (a, b), block in zip(pairs, blocks, strict=True):
        np.copyto(joined[a, :, b], block.T, where=above)
    return [Formed(*_coupled(joined, problem.held, ridge, lambda: evidence(0)), null_curvature)]


def _coupled(
    blocks: Array, is_held: Array, ridge: Array, evidence: Callable[[], Evidence]
) -> tuple[Array, Callable[[], Evidence]]:
    """One matrix from blocks[class, column, class, column], whose last column is the intercept.

    Raising all classes alike changes no chance, and no gradient points that way. Holding one class
    of each column still makes the matrix regular, and holding the stiffest keeps it well
    conditioned.
    """
    (k, side), held = blocks.shape[:2], np.flatnonzero(is_held)
    diagonal = np.einsum("ajaj->aj", blocks)
    np.einsum("ajbj->abj", blocks)[:, :, held] -= ridge[held] / k
    stiffest = diagonal[:, held].argmax(axis=0)
    stiffness = diagonal[stiffest, held]
    diagonal[stiffest, held] += stiffness

    def with_holds() -> Evidence:
        free = evidence()

        def root(directions: Array) -> Array:
            holds = np.sqrt(stiffness)[:, None] * directions[stiffest * side + held]
            return np.vstack([free.root(directions), holds])

        return free._replace(root=root)

    return blocks.reshape(k * side, k * side), with_holds
