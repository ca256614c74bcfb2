"""The objective of one target, on the rows that have weight.

Parameters theta are (columns + 1, outputs), with the intercept last, in extended precision.
"""

import copy
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tests.differential.losses import COUNTS, LOSSES, RESIDUAL

_EPSILON = np.finfo(float).eps
#: A score this far out has no loss left.
_FAR = 1e4


class Rounding(NamedTuple):
    """What float64 may cost near a point."""

    #: In the gap, to a solver that is otherwise exact.
    gap: float
    #: At worst, in evaluating the objective there.
    value: float


class Objective:
    def __init__(self, problem, y, offset):
        weights = np.ones(len(y)) if problem.weights is None else problem.weights
        rows = np.flatnonzero(weights)
        self.problem, self.loss = problem, LOSSES[problem.loss](problem.constant)
        self.y = y[rows, None].astype(float)
        self.weights = weights[rows, None] / weights.sum()
        self.n_outputs = int(y.max()) + 1 if problem.loss == "multinomial" else 1
        self.offset = 0.0 if offset is None else offset.reshape(len(y), -1)[rows]

        def with_intercept(values, last):
            return np.append(np.broadcast_to(values, problem.X.shape[1]), last)[:, None]

        factors = 1.0 if problem.penalty_factor is None else problem.penalty_factor
        alphas = with_intercept(problem.alpha * factors, 0.0)
        self.l1, self.l2 = alphas * problem.l1_ratio, alphas * (1 - problem.l1_ratio)
        lower, upper = problem.bounds or (0.0 if problem.positive else -np.inf, np.inf)
        self.lower, self.upper = with_intercept(lower, -np.inf), with_intercept(upper, np.inf)
        self.vanished = np.zeros((len(rows), self.n_outputs), dtype=bool)

        # Hundreds of sparse columns stay sparse. The rest, and the intercept, are dense.
        X = problem.X[rows].astype(float)
        m, n = X.shape
        self.is_sparse = np.zeros(n + 1, dtype=bool)
        if sparse.issparse(X) and n > 100:
            self.is_sparse[:-1] = np.bincount(X.indices, minlength=n) < m / 10
        self.sparse = sparse.csr_array(X[:, self.is_sparse[:-1]])
        X = X[:, ~self.is_sparse[:-1]]
        ones = np.full(m, float(problem.fit_intercept))
        self.dense = np.column_stack([X.toarray() if sparse.issparse(X) else X, ones])
        self.center = np.median(self.dense[:: 1 + m // 1000], axis=0) * problem.fit_intercept
        self.center[-1] = 0
        self.centered = self.dense - self.center

    def but(self, **changes):
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def scores(self, theta):
        dense = theta[~self.is_sparse]
        z = (self.dense.astype(np.longdouble) - self.center) @ dense + self.center @ dense
        return z + self.sparse @ theta[self.is_sparse] + self.offset

    def losses(self, z):
        """Each row's share of the mean loss."""
        return self.weights * ~self.gone * self.loss.value(self.masked(z), self.y)

    @property
    def gone(self):
        """The rows whose whole loss has vanished along a direction of recession."""
        return self.vanished.sum(axis=1, keepdims=True) >= max(self.n_outputs - 1, 1)

    def masked(self, z):
        """Scores that leave out each class whose probability has vanished."""
        if self.n_outputs == 1:
            return np.where(self.vanished, 0, z)
        return np.where(self.vanished, z.min(axis=1, keepdims=True) - _FAR, z)

    def penalty(self, theta):
        return (self.l1 * abs(theta) + self.l2 / 2 * theta**2).sum()

    def feasible(self, theta):
        return np.clip(theta, self.lower, self.upper)

    def value(self, theta):
        return self.losses(self.scores(theta)).sum() + self.penalty(theta)

    def ceiling(self, theta):
        """The value, raised by any error that even extended precision may have made in it."""
        return self.value(theta) + self.rounding(theta).value * np.finfo(theta.dtype).eps / _EPSILON

    def rounding(self, theta):
        # Rounding the coefficients shifts the scores together, which at an optimum costs only to
        # second order. Rounding each score costs to first order, but with random signs.
        z = self.scores(theta).astype(float)
        size = abs(theta.astype(float))
        shared = abs(self.sparse) @ size[self.is_sparse] + abs(self.offset) + 1
        if self.problem.loss in RESIDUAL:
            shared = shared + np.minimum(abs(self.y), abs(z))
        shift = 4 * _EPSILON * (abs(self.dense) @ size[~self.is_sparse] + shared)
        noise = 2 * _EPSILON * (abs(self.centered) @ size[~self.is_sparse] + shared)
        classes = np.arange(self.n_outputs)
        signs = (-1) ** classes / (1 + classes // 2)  # Moving two classes alike keeps their odds.
        here, up, down, above, below = (
            self.losses(z.astype(np.longdouble) + signs * move)
            for move in (0, shift, -shift, noise, -noise)
        )
        gap = abs((up + down - 2 * here).sum()) + np.sqrt(((above - below) ** 2).sum()) / 2
        value = abs(up - here).sum() + abs(down - here).sum()
        if self.problem.loss in COUNTS:  # A deviance is a difference of terms of up to y's size.
            value += 16 * _EPSILON * (self.weights * self.y).sum()
        return Rounding(float(gap), float(value))
