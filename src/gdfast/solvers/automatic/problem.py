"""The objective, in coordinates where the intercept is the score of a typical row."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gdfast.arrays import EPSILON, Array
from gdfast.backends.base import Moments, MomentsRequest, Rows
from gdfast.backends.host import HostRows
from gdfast.kernels.stepping import typical_curvature
from gdfast.losses import BaseLoss, Multinomial
from gdfast.penalty import Penalty

_PROBE_ROWS, _PROBE_ENTRIES = 256, 200_000


class Point(NamedTuple):
    """The objective at centred parameters phi[output, column + 1]. All values are means."""

    phi: Array
    value: float
    loss: float
    squared_slope: float
    gradient: Array  # Of the loss and the L2 term.
    request: MomentsRequest | None = None
    moments: Moments | None = None

    @property
    def typical_curvature(self) -> float:
        return typical_curvature(self.loss, self.squared_slope)


@dataclass(frozen=True)
class Problem:
    rows: Rows
    loss: BaseLoss
    penalty: Penalty
    fit_intercept: bool
    n_outputs: int
    #: A few rows, and what they say of each column: where it lies, and how large its values are.
    probe: HostRows
    center: Array
    magnitude: Array
    #: Among equally good answers, find the one of least norm even where that takes longer.
    minimum_norm: bool = False

    @classmethod
    def of(
        cls,
        rows: Rows,
        loss: BaseLoss,
        penalty: Penalty,
        fit_intercept: bool,
        n_outputs: int,
        minimum_norm: bool = False,
    ) -> "Problem":
        entries = (rows.sparse_entries or rows.n_columns) + 1
        count = int(min(max(_PROBE_ENTRIES / entries, _PROBE_ROWS / 4), _PROBE_ROWS))
        if rows.weights.n_rows * entries < _PROBE_ENTRIES / 10:  # Cheaper than choosing some.
            count = rows.weights.n_rows
        probe = rows.sample(max(min(count, rows.largest_sample() // 8), 2))
        center, magnitude = _survey(probe, sparse=rows.sparse_entries is not None)
        if not (np.isfinite(magnitude).all() and np.isfinite(probe.y).all()):
            rows.check_finite()
            raise ValueError("X has values too large to square in float64; rescale them")
        faint = magnitude < 1e-150
        if faint.any() and abs(probe.matrix.X[:, faint]).sum() > 0:
            raise ValueError("X has a column too small to square in float64; rescale it")
        center *= fit_intercept
        return cls(
            rows, loss, penalty, fit_intercept, n_outputs, probe, center, magnitude, minimum_norm
        )

    def but(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, **changes)

    @property
    def coupled(self) -> bool:
        """Whether one output's score changes another's slope."""
        return isinstance(self.loss, Multinomial)

    def constant_model(self) -> Array:
        phi = np.zeros((self.n_outputs, self.rows.n_columns + 1))
        if self.fit_intercept:
            phi[:, -1] = self.loss.constant_score(self.probe.y)
            if not type(self.loss).__module__.startswith("gdfast."):  # It may have any link.
                at_guess, at_zero = (self.probe.sums(self.loss, p).loss for p in (phi, 0 * phi))
                phi *= at_guess <= at_zero
        return phi

    def uncentered(self, phi: Array) -> Array:
        theta = phi.copy()
        theta[:, -1] -= np.einsum("ij,j", phi[:, :-1], self.center)
        return theta

    def centered(self, theta: Array) -> Array:
        phi = theta.copy()
        phi[:, -1] += np.einsum("ij,j", theta[:, :-1], self.center)
        return phi

    def evaluate(self, phi: Array, request: MomentsRequest | None = None) -> Point:
        """One pass. The value is infinite where anything overflows."""
        sums = self.rows.sums(self.loss, self.uncentered(phi), request)
        per_weight = 1.0 / self.rows.weights.total
        loss, squared_slope = sums.loss * per_weight, sums.squared_slope * per_weight
        gradient = sums.gradient * per_weight
        finite = math.isfinite(loss + squared_slope + gradient.sum())
        if self.fit_intercept:
            slopes = gradient[:, :-1]
            slopes -= gradient[:, -1:] * self.center
            # What centring leaves of a constant column is rounding, which must not steer it.
            slopes[np.abs(slopes) <= EPSILON * math.sqrt(squared_slope) * np.abs(self.center)] = 0.0
        else:
            gradient[:, -1] = 0.0
        if self.penalty.l2:
            gradient[:, :-1] += self.penalty.l2 * phi[:, :-1]
        moments = sums.moments and Moments(*(part * per_weight for part in sums.moments))
        value = loss + self.penalty.value(phi) if finite else math.inf
        return Point(phi, value, loss, squared_slope, gradient, request, moments)

    def steepest(self, point: Point) -> Array:
        """The shortest subgradient of the whole objective."""
        if not self.penalty.kinked:
            return point.gradient
        result = point.gradient.copy()
        result[:, :-1] = self.penalty.steepest(point.phi[:, :-1], point.gradient[:, :-1])
        return result

    def score_rounding(self, phi: Array) -> float:
        """The rounding error in a typical score."""
        terms = np.einsum("ij,j->", np.abs(phi[:, :-1]), self.magnitude) + np.abs(phi[:, -1]).sum()
        return EPSILON * float(terms)


def _survey(probe: HostRows, sparse: bool) -> tuple[Array, Array]:
    """Each column's center and root mean square. A constant column's center is exact."""
    X, count = probe.matrix.X, probe.matrix.n_rows
    if probe.matrix.is_sparse:
        columns, values, n = X.indices[: X.nnz], X.data[: X.nnz].astype(np.float64), X.shape[1]
        mean = np.bincount(columns, values, n) / count
        square = np.bincount(columns, values * values, n) / count
        first = X[:1].toarray()[0]
    else:
        mean = np.einsum("ij->j", X, dtype=np.float64) / count
        square = np.einsum("ij,ij->j", X, X, dtype=np.float64) / count
        first = X[0]
    center = np.where(np.abs(first - mean) <= count * EPSILON * np.abs(mean), first, mean)
    if sparse:  # Centring fills a column in, so leave it to those that are nearly full.
        center[mean**2 <= 0.9 * square] = 0.0
    return center, np.sqrt(square)
