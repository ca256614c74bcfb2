"""A problem to solve to its optimum, and the measure of how close an answer came."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, sparse

import gdfast
from tests import reference

_POLISHING_PASSES = 10


def n_bytes(X, y):
    parts = (X.data, X.indices, X.indptr) if sparse.issparse(X) else (np.asarray(X),)
    return sum(part.nbytes for part in (*parts, y))


class Optimum(NamedTuple):
    objective: float
    #: The root mean square of the residuals, each clipped to 1.
    clipped_rms: float


@dataclass
class Problem:
    """Answers are theta[output, column + 1], with the intercept last."""

    X: Any
    y: np.ndarray
    loss: str = "squared_error"
    alpha: float = 0.0
    l1_ratio: float = 0.0

    @property
    def accuracy(self):
        """The largest gap that counts as reaching the optimum."""
        return 1e-3 if self.loss in reference.KINKED else 1e-6

    def fit(self):
        """gdfast's result, with default settings."""
        return gdfast.fit(self.X, self.y, loss=self.loss, alpha=self.alpha, l1_ratio=self.l1_ratio)

    def gap(self, theta):
        """How far the objective is above the optimum's, relative to it."""
        return float(self._objective(theta) / self.optimum.objective - 1)

    def miniature(self):
        """A few rows and columns, which make a solver compile what it needs."""
        step = max(len(self.y) // 500, 1)
        return replace(self, X=self._matrix[::step, :5], y=self.y[::step].copy())

    @cached_property
    def optimum(self):
        theta = self._best_parameters()
        residuals = self._matrix @ theta[0, :-1] + theta[0, -1] - self.y
        return Optimum(self._objective(theta), np.sqrt(np.minimum(residuals**2, 1).mean()))

    def _best_parameters(self):
        """gdfast's answer, improved if SciPy can, so that gdfast does not mark its own work.

        The variables are the positive and negative parts of theta, in which L1 is smooth.
        """
        start = reference.parameters(self.fit())
        penalised = self.alpha * (np.arange(start.shape[1]) < self.X.shape[1])
        l1, l2 = penalised * self.l1_ratio, penalised * (1 - self.l1_ratio)

        def objective(parts):
            up, down = parts.reshape(2, *start.shape)
            theta = up - down
            value, slope = reference.mean_loss_and_gradient(self.loss, self._matrix, self.y, theta)
            slope += l2 * theta
            value += (l1 * (up + down) + l2 * theta**2 / 2).sum()
            return value, np.ravel([l1 + slope, l1 - slope])

        found = optimize.minimize(
            objective,
            np.maximum([start, -start], 0).ravel(),
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(0, np.inf),
            options={"ftol": 0, "gtol": 0, "maxfun": _POLISHING_PASSES, "maxls": _POLISHING_PASSES},
        )
        return min(start, np.subtract(*found.x.reshape(2, *start.shape)), key=self._objective)

    @cached_property
    def _matrix(self):
        return self.X if sparse.issparse(self.X) else reference.dense(self.X)

    def _objective(self, theta):
        theta = theta.astype(np.float64)
        return reference.objective(
            self.loss, self._matrix, self.y, theta, self.alpha, self.l1_ratio
        )
