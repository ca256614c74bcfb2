"""The objective, in coordinates where the intercept is the score of a typical row."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gdfast.arrays import EPSILON, Array
from gdfast.backends.base import Moments, MomentsRequest, Rows
from gdfast.backends.host import HostRows
from gdfast.kernels.block import CURVATURE, SLOPE, WEIGHT
from gdfast.kernels.stepping import typical_curvature
from gdfast.losses import BaseLoss, BinaryLoss, KinkedLoss, Multinomial, SquaredError
from gdfast.penalty import Penalty

_PROBE_ROWS, _PROBE_ENTRIES = 256, 200_000
#: A column's mean is no centre for it if it is this many times some value's size.
_UNTYPICAL = 1e4
_DENSE_SHARE, _MOST_DENSE_COLUMNS = 0.9, 100
_HARMLESS_CONSTANT = 100.0
_HARMLESS_ROUNDING = 1e-12  # In a score, where the loss is not quadratic.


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


@dataclass
class Allowance:
    """In the planner's cycles. The `limit` is worked out only if it comes to matter."""

    limit: Callable[[], float]
    spent: float = 0.0
    n_steps: int = 0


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
    #: Large columns that only repeat the intercept. Their gradient is all rounding.
    constant: Array
    #: Among equally good answers, find the one of least norm even where that takes longer.
    minimum_norm: bool = False
    #: Scale the columns alike, which keeps every step in the span of the rows.
    equal_scales: bool = False
    #: Uncentred parameters that take separated rows to where their loss has vanished.
    recession: Array | None = None
    #: The same for the rows of a level that a one-hot encoding left out.
    dropped: Array | None = None
    #: Newton steps give up once they have spent what another method would cost.
    allowance: Allowance | None = None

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
        survey = probe, center, magnitude, _constant_columns(rows, center, magnitude)
        return cls(rows, loss, penalty, fit_intercept, n_outputs, *survey, minimum_norm)

    def but(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, **changes)

    @property
    def recessions(self) -> list[Array]:
        return [each for each in (self.recession, self.dropped) if each is not None]

    @property
    def coupled(self) -> bool:
        """Whether one output's score changes another's slope."""
        return isinstance(self.loss, Multinomial)

    @property
    def has_kinks(self) -> bool:
        """Whether the loss's slope jumps."""
        return isinstance(self.loss, KinkedLoss) and self.loss.smoothing == 0

    @property
    def has_alternative(self) -> bool:
        """Whether another method can take over from Newton steps."""
        return self.allowance is not None and self.allowance.limit() < math.inf

    @property
    def has_huber_terms(self) -> bool:
        return self.loss.piecewise and self.loss.huber_terms(np.zeros(1)) is not None

    @property
    def is_linear_regression(self) -> bool:
        """Whether it is a piecewise linear loss of residuals, which users expect solved exactly."""
        return self.has_kinks and not isinstance(self.loss, BinaryLoss) and self.has_huber_terms

    @functools.cached_property
    def dense_columns(self) -> Array:
        """The few columns of a sparse X that nearly every row stores."""
        X = self.probe.matrix.X
        if not self.probe.matrix.is_sparse:
            return np.zeros(0, np.int64)
        (dense,) = np.nonzero(np.bincount(X.indices[: X.nnz]) >= _DENSE_SHARE * X.shape[0])
        return dense if len(dense) <= _MOST_DENSE_COLUMNS else dense[:0]

    @functools.cached_property
    def offsets(self) -> Array:
        """A size that each column's values have throughout, and whose rounding its gradient has."""
        if self.fit_intercept:
            return np.abs(self.center)
        least = abs(self.probe.matrix.X).min(axis=0)
        return least if isinstance(least, np.ndarray) else least.toarray().ravel()

    def constant_model(self) -> Array:
        phi = np.zeros((self.n_outputs, self.rows.n_columns + 1))
        if self.fit_intercept:
            phi[:, -1] = self.loss.constant_score(self.probe.y)
            if not type(self.loss).__module__.startswith("gdfast."):  # It may have any link.
                at_guess, at_zero = (self.probe.sums(self.loss, p).loss for p in (phi, 0 * phi))
                phi *= at_guess <= at_zero
        return sum(map(self.centered, self.recessions), phi)

    def uncentered(self, phi: Array) -> Array:
        theta = phi.copy()
        if len(self.constant):  # Centred they are zero, and only rounding moves them.
            theta[:, self.constant] = 0.0
        theta[:, -1] -= np.einsum("ij,j", theta[:, :-1], self.center)
        return theta

    def centered(self, theta: Array) -> Array:
        phi = theta.copy()
        phi[:, -1] += np.einsum("ij,j", theta[:, :-1], self.center)
        return phi

    def center_gradient(self, gradient: Array) -> Array:
        """Change it, in place, to that for the centred parameters."""
        gradient[:, :-1] -= gradient[:, -1:] * self.center
        if len(self.constant):
            gradient[:, self.constant] = 0.0
        return gradient

    def select_columns(self, columns: Array) -> "Problem | None":
        """With the other coefficients at zero, where that is cheap."""
        rows, probe = self.rows.select_columns(columns), self.probe.select_columns(columns)
        if rows is None or probe is None:
            return None
        return self.but(
            rows=rows,
            probe=probe,
            center=self.center[columns],
            magnitude=self.magnitude[columns],
            constant=np.flatnonzero(np.isin(columns, self.constant)),
        )

    def evaluate(self, phi: Array, request: MomentsRequest | None = None) -> Point:
        """One pass. The value is infinite where anything overflows."""
        sums = self.rows.sums(self.loss, self.uncentered(phi), request)
        per_weight = 1.0 / self.rows.weights.total
        loss, squared_slope = sums.loss * per_weight, sums.squared_slope * per_weight
        gradient = sums.gradient * per_weight
        finite = math.isfinite(loss + squared_slope + gradient.sum())
        if self.fit_intercept:
            slopes = self.center_gradient(gradient)[:, :-1]
            # What centring leaves of a constant column is rounding, which must not steer it.
            slopes[np.abs(slopes) <= EPSILON * math.sqrt(squared_slope) * np.abs(self.center)] = 0.0
        else:
            gradient[:, -1] = 0.0
        if self.penalty.l2:
            gradient[:, :-1] += self.penalty.l2 * phi[:, :-1]
        moments = sums.moments and Moments(*(part * per_weight for part in sums.moments))
        value = loss + self.penalty.value(phi) if finite else math.inf
        return Point(phi, value, loss, squared_slope, gradient, request, moments)

    def with_least_penalty(self, point: Point) -> Point:
        """The multinomial's point of least penalty among those with the same chances.

        Raising a column's classes alike changes only the penalty. With L1 that is least where one
        of them is zero, or where its slope is zero between two such places.
        """
        (l1, l2, _), k = self.penalty, self.n_outputs
        if not (self.coupled and (l1 or l2)):
            return point
        shift = point.phi.mean(axis=0)
        if l1 and l2:
            level = shift[:-1] + l1 / (k * l2) * (k - 2 * np.arange(k + 1))[:, None]
            shift[:-1] = np.median(np.vstack([point.phi[:, :-1], level]), axis=0)
        elif l1:
            ordered = np.sort(point.phi[:, :-1], axis=0)
            shift[:-1] = np.clip(0.0, ordered[(k - 1) // 2], ordered[k // 2])
        phi, gradient = point.phi - shift, point.gradient - l2 * np.append(shift[:-1], 0.0)
        return point._replace(
            phi=phi, gradient=gradient, value=point.loss + self.penalty.value(phi)
        )

    def refuse_overflow(self) -> NoReturn:
        """For when the objective is not finite even at the start."""
        self.rows.check_finite()
        raise ValueError("X or y has values too large to square in float64; rescale them")

    def steepest(self, point: Point) -> Array:
        """The shortest subgradient of the whole objective."""
        if not self.penalty.kinked:
            return point.gradient
        result = point.gradient.copy()
        result[:, :-1] = self.penalty.steepest(point.phi[:, :-1], point.gradient[:, :-1])
        return result

    def within_orthant(self, phi: Array, step: Array) -> Array:
        """The step, with coefficients stopped at zero where the penalty has a kink there."""
        if not self.penalty.kinked:
            return step
        crossing = (phi + step) * (1.0 if self.penalty.positive else phi) < 0
        crossing[:, -1] = False
        return np.where(crossing, -phi, step)

    def score_rounding(self, phi: Array) -> float:
        """The rounding error in a typical score."""

        def error(magnitude: Array) -> float:
            terms = np.einsum("ij,j->", np.abs(phi[:, :-1]), magnitude) + np.abs(phi[:, -1]).sum()
            return EPSILON * float(terms)

        rough = error(self.magnitude)
        if self.loss.quadratic or not rough > _HARMLESS_ROUNDING:
            return rough
        # A far-out row's rounding is harmless once the loss has flattened there.
        block = self.probe.pointwise(self.loss, self.uncentered(phi))
        weights = ((block[CURVATURE] + block[SLOPE] ** 2) * block[WEIGHT]).sum(axis=0)
        squares = column_squares(
            HostRows(self.probe.matrix, self.probe.y, weights), 0 * self.center
        )
        return error(np.fmin(self.magnitude, np.sqrt(squares)))


def _constant_columns(rows: Rows, center: Array, magnitude: Array) -> Array:
    """A pass confirms those that are constant in the probe, unless they are too small to harm."""
    if magnitude.max() <= _HARMLESS_CONSTANT:
        return np.zeros(0, np.int64)
    size = np.abs(center)
    (columns,) = np.nonzero((size > _HARMLESS_CONSTANT) & (magnitude <= size * (1 + 1e-13)))
    return columns[column_squares(rows, center)[columns] == 0] if len(columns) else columns


def column_squares(rows: Rows, center: Array) -> Array:
    """Each column's weighted mean square about `center`, from one pass."""
    request = MomentsRequest(center, np.zeros((1, 2), np.int64), full=False)
    zeros = np.zeros((rows.n_targets, rows.n_columns + 1))
    moments = rows.sums(SquaredError(), zeros, request).moments
    assert moments is not None
    return moments.second[0] / rows.weights.total


def _survey(probe: HostRows, sparse: bool) -> tuple[Array, Array]:
    """Each column's center and root mean square. A constant column's center is exact."""
    X, count = probe.matrix.X, probe.matrix.n_rows
    if probe.matrix.is_sparse:
        columns, values, n = X.indices[: X.nnz], X.data[: X.nnz].astype(np.float64), X.shape[1]
        mean = np.bincount(columns, values, n) / count
        square = np.bincount(columns, values * values, n) / count
        first, least = X[:1].toarray()[0], np.inf
    else:
        mean = np.einsum("ij->j", X, dtype=np.float64) / count
        square = np.einsum("ij,ij->j", X, X, dtype=np.float64) / count
        first, least = X[0], np.abs(X[:: -(-count // 16)])
        least = least.min(axis=0, where=least > 0, initial=np.inf)
    center = np.where(np.abs(first - mean) <= count * EPSILON * np.abs(mean), first, mean)
    if sparse:  # Centring fills a column in, so leave it to those that are nearly full.
        center[mean**2 <= 0.9 * square] = 0.0
    # Less a mean that a few huge values have set, the ordinary ones would lose their digits.
    center[np.abs(mean) > _UNTYPICAL * least] = 0.0
    return center, np.sqrt(square)
