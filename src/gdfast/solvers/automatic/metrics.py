"""Approximations of the inverse curvature. `solve` maps a gradient to the step that undoes it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.linalg import lapack

from gdfast.arrays import Array, cholesky, inner, matvec
from gdfast.backends import Moments, row_gram
from gdfast.solvers.automatic import design
from gdfast.solvers.automatic.factor import Inverse
from gdfast.solvers.automatic.hessians import Hessian
from gdfast.solvers.automatic.problem import Point, Problem

_WIDEST_SPREAD = 1e6  # Of variances that can be treated as equal and still let L-BFGS converge.
_SIMILAR_SPREAD = 4.0  # Of variances that lose nothing by it.
_LEAST_VARIANCE = 1e-12  # Of a mean square. Below it, a variance is rounding.
_FAINTEST_RIDGE = 1e-13  # Of a column's variance, for each column.


class Metric(ABC):
    @abstractmethod
    def solve(self, gradient: Array, free: Array | None = None) -> Array:
        """With `free`, the other coefficients stay where they are."""


class Factored(Metric):
    """One Hessian that all outputs share, one for each, or one over all of them."""

    def __init__(self, hessians: Sequence[Hessian], side: int) -> None:
        self.hessians, self.side = hessians, side
        self._restricted: dict[int, tuple[bytes, Inverse]] = {}

    @property
    def factors(self) -> list[Inverse]:
        return [hessian.factor() for hessian in self.hessians]

    @property
    def conditioning(self) -> float:
        return min(factor.conditioning for factor in self.factors)

    def solve(self, gradient: Array, free: Array | None = None) -> Array:
        if free is None:
            sides = gradient.reshape(len(self.hessians), -1, self.side)
            steps = [factor.solve(side) for factor, side in zip(self.factors, sides, strict=True)]
            return np.concatenate(steps).reshape(gradient.shape)
        step = np.zeros_like(gradient)
        for output, kept in enumerate(map(np.flatnonzero, free)):
            if (key := kept.tobytes()) != self._restricted.get(output, (None,))[0]:
                hessian = self.hessians[output % len(self.hessians)]
                self._restricted[output] = key, hessian.factor(kept)
            step[output, kept] = self._restricted[output][1].solve(gradient[None, output, kept])[0]
        return step


class Diagonal(Metric):
    """Each column's variance under the curvature, about its mean under the curvature.

    With `exact`, the intercept and the problem's dense columns get their whole block from that.
    """

    def __init__(self, problem: Problem, moments: Moments, exact: Factored | None = None) -> None:
        self._mass = np.maximum(moments.first[:, -1:], 1e-300)
        self._mean = moments.first[:, :-1] / self._mass * problem.fit_intercept
        variance = moments.second - self._mass * self._mean**2
        variance = np.maximum(variance, _LEAST_VARIANCE * moments.second)
        # Equal scales keep every step in the span of the rows. Outside it, only the ridge curves.
        wide = problem.rows.weights.n_rows < problem.rows.n_columns and not problem.penalty.kinked
        if wide and variance.max() < _SIMILAR_SPREAD * variance.min():
            variance = np.broadcast_to(variance.mean(axis=1, keepdims=True), variance.shape)
        elif problem.equal_scales and variance.any():
            alike = variance <= _WIDEST_SPREAD * np.median(variance[variance > 0])
            variance = np.where(alike, variance[alike].mean(), variance)
        variance = variance + problem.penalty.l2[:-1]
        self._inverse = np.divide(1.0, variance, np.zeros_like(variance), where=variance > 0)
        self._exact, self._in_block = exact, np.zeros(len(problem.center) + 1, bool)
        if exact:
            self._inverse[:, problem.dense_columns] = 0.0
            self._in_block[[*problem.dense_columns, -1]] = True

    def solve(self, gradient: Array, free: Array | None = None) -> Array:
        step = np.empty_like(gradient)
        slopes = step[:, :-1]
        np.multiply(self._mean, -gradient[:, -1:], out=slopes)
        slopes += gradient[:, :-1]
        slopes *= self._inverse if free is None else self._inverse * free[:, :-1]
        step[:, -1] = -np.einsum("...j,...j", self._mean, slopes)
        if self._exact is None:
            step[:, -1] += gradient[:, -1] / self._mass[:, 0]
            return step
        block = np.broadcast_to(self._in_block, step.shape)
        return step + self._exact.solve(gradient, block if free is None else block & free)


class RowSpace(Metric):
    """For more columns than rows: B^T B + D, inverted by Woodbury's identity.

    B is the centred rows times their root curvatures. D is the ridge, raised where it is too
    faint for the inversion to survive rounding.
    """

    def __init__(self, problem: Problem, point: Point, damping: float) -> None:
        rows = problem.rows.in_memory()
        at = rows.pointwise(problem.loss, problem.uncentered(point.phi))
        curvatures = (at.curvature + damping) * rows.row_weights / rows.weights.total
        distinct = curvatures[:1] if problem.loss.quadratic else curvatures
        self._outputs = [_RowSpaceOutput(problem, rows.array(), h) for h in distinct]

    def solve(self, gradient: Array, free: Array | None = None) -> Array:
        assert free is None
        sides = gradient.reshape(len(self._outputs), -1, gradient.shape[1])
        return np.concatenate([out.solve(g) for out, g in zip(self._outputs, sides, strict=True)])


class _RowSpaceOutput:
    """Sparse rows would fill in, so B is held as `_rows` less `_roots` times `_shift`."""

    def __init__(self, problem: Problem, X: Any, h: Array) -> None:
        self._mass, self._ridged = max(h.sum(), 1e-300), problem.penalty.has_l2
        rows, self._roots = design.centered(X, problem.center, False)[:, :-1], np.sqrt(h)
        self._mean = left = h @ rows / self._mass * problem.fit_intercept
        if isinstance(rows, np.ndarray):
            rows -= self._mean
            left = 0 * left
        rows *= self._roots[:, None]
        variance = np.maximum((rows**2).sum(axis=0) - self._mass * left**2, 0.0)
        if problem.equal_scales:
            variance[:] = variance.mean()
        faintest = _FAINTEST_RIDGE * len(variance) * variance
        diagonal = np.maximum(faintest, problem.penalty.l2[:-1])
        self._scale = np.divide(1.0, np.sqrt(diagonal), np.zeros_like(diagonal), where=diagonal > 0)
        rows *= self._scale
        self._rows, self._shift, gram = rows, left * self._scale, row_gram(rows)
        if left.any():
            across = rows @ self._shift - 0.5 * inner(self._shift, self._shift) * self._roots
            gram -= np.column_stack([across, self._roots]) @ np.vstack([self._roots, across])
        gram[np.diag_indices_from(gram)] += 1.0
        self._upper = cholesky(gram)[0]

    def solve(self, gradient: Array) -> Array:
        scaled = (gradient[:, :-1] - self._mean * gradient[:, -1:]) * self._scale
        products = self._rows @ scaled.T - np.outer(self._roots, matvec(scaled, self._shift))
        dual = lapack.dpotrs(self._upper, products)[0]
        if self._ridged:
            slopes = scaled - self._combined(dual)
        else:  # The gradient lies in the rows' span, and this form keeps the step there too.
            slopes = self._combined(lapack.dpotrs(self._upper, dual)[0])
        slopes *= self._scale
        return np.column_stack([slopes, gradient[:, -1] / self._mass - slopes @ self._mean])

    def _combined(self, dual: Array) -> Array:
        return dual.T @ self._rows - np.outer(self._roots @ dual, self._shift)
