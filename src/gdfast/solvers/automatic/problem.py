"""The objective, in coordinates where the intercept is the score of a typical row."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gdfast.arrays import EPSILON, Array, inner, matvec, scattered
from gdfast.backends import HostRows, Moments, MomentsRequest, Rows
from gdfast.kernels.stepping import typical_curvature
from gdfast.losses import BaseLoss, BinaryLoss, KinkedLoss, Multinomial
from gdfast.penalty import Penalty
from gdfast.solvers.automatic.probe import DENSE_SHARE, survey
from gdfast.solvers.monitor import Monitor, StopReason

_MOST_DENSE_COLUMNS = 100
_LEAST_STEPS = 20  # Before an allowance counts.
_ROUNDINGS = 4.0  # That one score may gather.
_COARSE = 1e-8
#: float32's over float64's. A score's errors mostly cancel, so not the whole 2^29.
_COARSE_ROUNDING = 2.0**24
HARMLESS_ROUNDING = 1e-12  # In a score, where the loss is not quadratic.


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

    def is_overspent(self, cycles: float) -> bool:
        """After one more step, of this cost."""
        self.spent, self.n_steps = self.spent + cycles, self.n_steps + 1
        return self.n_steps > _LEAST_STEPS and self.spent > self.limit()


@dataclass
class Arithmetic:
    """A descent begins with `coarse` passes where those are faster: see `Rows.sums`."""

    coarse: bool = False


@dataclass(frozen=True)
class Problem:
    rows: Rows
    loss: BaseLoss
    penalty: Penalty  # As vectors.
    fit_intercept: bool
    n_outputs: int
    #: See `Survey`.
    probe: HostRows
    center: Array
    magnitude: Array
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
    arithmetic: Arithmetic | None = None
    #: Where its parameters stand among the user's, if it leaves out empty columns.
    places: Array | None = None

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
        penalty, found = penalty.for_columns(rows.n_columns), survey(rows, fit_intercept)
        if len(constant := found.constant):  # They are held at zero, unless bounds forbid that.
            found = found._replace(
                constant=constant[penalty.projected(0 * penalty.l1)[constant] == 0]
            )
        return cls(rows, loss, penalty, fit_intercept, n_outputs, *found, minimum_norm)

    @classmethod
    def compact(cls, rows: Rows, loss: BaseLoss, penalty: Penalty, *others: Any) -> "Problem":
        """Without X's empty columns, where that pays and no bound keeps one from zero."""
        part, places = rows.compacted()
        if places is None or np.any(penalty.projected(np.zeros(1))):
            return cls.of(rows, loss, penalty, *others)
        penalty = penalty.take(places) if penalty.is_vector else penalty
        return cls.of(part, loss, penalty, *others).but(places=places)

    def in_place(self, theta: Array) -> Array:
        """For all of the user's columns."""
        return theta if self.places is None else scattered(theta, self.places, self.places[-1] + 1)

    def but(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, **changes)

    @property
    def recessions(self) -> list[Array]:
        return [each for each in (self.recession, self.dropped) if each is not None]

    @property
    def coarse(self) -> bool:
        return self.arithmetic is not None and self.arithmetic.coarse

    @property
    def coupled(self) -> bool:
        """Whether one output's score changes another's slope."""
        return isinstance(self.loss, Multinomial)

    @property
    def has_offset(self) -> bool:
        return isinstance(self.probe.offset, np.ndarray)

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
    def _is_centered(self) -> bool:
        return bool(self.center.any())

    @functools.cached_property
    def dense_columns(self) -> Array:
        """The few columns of a sparse X that nearly every row stores."""
        dense = self.probe.full_columns(DENSE_SHARE)
        return dense if len(dense) <= _MOST_DENSE_COLUMNS else dense[:0]

    @functools.cached_property
    def baselines(self) -> Array:
        """A size that each column's values have throughout, and whose rounding its gradient has."""
        if self.fit_intercept:
            return np.abs(self.center)
        least = abs(self.probe.array()).min(axis=0)
        return least if isinstance(least, np.ndarray) else least.toarray().ravel()

    @functools.cached_property
    def flat_penalty(self) -> Penalty:
        """For all outputs' parameters in one vector."""
        return self.penalty.take(np.arange(self.n_outputs * (self.rows.n_columns + 1)))

    @functools.cached_property
    def held(self) -> Array:
        """The columns whose classes a Hessian holds still, since raising all alike is no step.

        Beside kinks, it is a step wherever it changes the penalty.
        """
        penalty = self.penalty
        if not self.coupled:
            return np.zeros(len(penalty.l1), bool)
        return penalty.smooth & penalty.unpenalized if penalty.kinked else penalty.smooth

    def constant_model(self) -> Array:
        phi = np.zeros((self.n_outputs, self.rows.n_columns + 1))
        phi[:, -1] = self.constant_scores()
        return sum(map(self.centered, self.recessions), self.penalty.projected(phi))

    def constant_scores(self) -> Array:
        """The intercepts to start from."""
        return np.zeros(self.n_outputs) + (self._best_guess() if self.fit_intercept else 0.0)

    def _best_guess(self) -> Array:
        """The loss's own guess or, where that may be far off, the best of a few on the probe."""
        probe, guess = self.probe, self.loss.constant_score(self.probe.y)
        if not self.has_offset and type(self.loss).__module__.startswith("gdfast."):
            return guess
        guesses, offset = [guess, 0 * guess], np.atleast_2d(probe.offset)
        if self.has_offset:  # Hugely negative ones stand for no exposure, or a class ruled out.
            log_mean = np.logaddexp.reduce(offset, axis=1) - math.log(offset.shape[1])
            guesses += [guess - np.median(offset, axis=1), guess - log_mean]

        def loss_at(intercepts: Array) -> float:
            scores = np.zeros((self.n_outputs, len(probe.y))) + offset + np.c_[intercepts]
            value = inner(probe.at_scores(self.loss, scores).value.sum(axis=0), probe.row_weights)
            return value if math.isfinite(value) else math.inf

        return min(guesses, key=loss_at)

    def uncentered(self, phi: Array) -> Array:
        theta = phi.copy()
        if len(self.constant):  # Centred they are zero, and only rounding moves them.
            theta[:, self.constant] = 0.0
        theta[:, -1] -= matvec(theta[:, :-1], self.center)
        return theta

    def centered(self, theta: Array) -> Array:
        phi = theta.copy()
        phi[:, -1] += matvec(theta[:, :-1], self.center)
        return phi

    def center_gradient(self, gradient: Array) -> Array:
        """Change it, in place, to that for the centred parameters."""
        gradient[:, :-1] -= gradient[:, -1:] * self.center
        if len(self.constant):
            gradient[:, self.constant] = 0.0
        return gradient

    def select_target(self, target: int) -> "Problem":
        """For rows in memory."""
        assert isinstance(self.rows, HostRows)
        rows, probe = (each.select_target(target) for each in (self.rows, self.probe))
        return self.but(rows=rows, probe=probe, n_outputs=1)

    def select_columns(self, columns: Array) -> "Problem | None":
        """With the other coefficients at zero, where that is cheap."""
        rows, probe = self.rows.select_columns(columns), self.probe.select_columns(columns)
        if rows is None or probe is None:
            return None
        return self.but(
            rows=rows,
            probe=probe,
            penalty=self.penalty.take(np.append(columns, -1)),
            center=self.center[columns],
            magnitude=self.magnitude[columns],
            constant=np.flatnonzero(np.isin(columns, self.constant)),
        )

    def evaluate(self, phi: Array, request: MomentsRequest | None = None) -> Point:
        """One pass. The value is infinite where anything overflows."""
        sums = self.rows.sums(self.loss, self.uncentered(phi), request, self.coarse)
        per_weight = 1.0 / self.rows.weights.total
        loss, squared_slope = sums.loss * per_weight, sums.squared_slope * per_weight
        gradient = sums.gradient * per_weight
        finite = math.isfinite(loss + squared_slope + gradient.sum())
        if self._is_centered:
            slopes = self.center_gradient(gradient)[:, :-1]
            # What centring leaves of a constant column is rounding, which must not steer it.
            slopes[np.abs(slopes) <= EPSILON * math.sqrt(squared_slope) * np.abs(self.center)] = 0.0
        elif not self.fit_intercept:
            gradient[:, -1] = 0.0
        if self.penalty.has_l2:
            gradient += self.penalty.l2 * phi
        moments = sums.moments and Moments(*(part * per_weight for part in sums.moments))
        value = loss + self.penalty.value(phi) if finite else math.inf
        return Point(phi, value, loss, squared_slope, gradient, request, moments)

    def with_least_penalty(self, point: Point) -> Point:
        """The multinomial's point of least penalty among those with the same chances.

        Raising a column's classes alike changes only the penalty. With L1 that is least where one
        of them is zero, or where its slope is zero between two such places.
        """
        penalty, phi, k = self.penalty, point.phi, self.n_outputs
        if not self.coupled:
            return point
        if not (penalty.has_l1 or penalty.has_l2):
            # One class on its way to infinity must not cost the others their digits.
            coarse = self.score_error(point) > _COARSE
            return point._replace(phi=phi - np.median(phi, axis=0) * self.held) if coarse else point
        shift = mean = phi.mean(axis=0)
        if penalty.has_l1:
            levels = shift + penalty.l1 / (k * penalty.l2) * (k - 2 * np.arange(k + 1))[:, None]
            middle = np.sort(phi, axis=0)[[(k - 1) // 2, k // 2]]
            ridged = np.median(np.vstack([phi, levels]), axis=0) if penalty.has_l2 else 0.0
            shift = np.where(penalty.l2 > 0, ridged, np.clip(0.0, *middle))
        shift = np.where(penalty.unpenalized, mean * self.held, shift)
        shift = penalty.nearest_shift(phi, shift) if penalty.bounded else shift
        phi, gradient = penalty.moved(phi, -shift), point.gradient - penalty.l2 * shift
        return point._replace(phi=phi, gradient=gradient, value=point.loss + penalty.value(phi))

    def record(
        self, monitor: Monitor, value: float, before: Array, after: Array
    ) -> StopReason | None:
        """Show the monitor an epoch between two centred points."""
        if not monitor.watches_parameters:
            return monitor.record(value, after, after)
        ends = (self.in_place(self.uncentered(phi)) for phi in (before, after))
        return monitor.record(value, *ends)

    def starting_point(self, start: Array | None, request: MomentsRequest | None = None) -> Point:
        """At `start` or, if there is none or the objective overflows there, the constant model."""
        point = self.evaluate(self.constant_model() if start is None else start, request)
        if math.isfinite(point.value):
            return point
        return self.refuse_overflow() if start is None else self.starting_point(None, request)

    def refuse_overflow(self) -> NoReturn:
        self.rows.check_finite()
        if self.has_offset or self.penalty.projected(0 * self.penalty.l1).any():
            raise ValueError(
                "the loss overflows float64 at the start: the offset or the bounds force scores "
                "that are too large, or X or y has values too large to square"
            )
        raise ValueError("X or y has values too large to square in float64; rescale them")

    def steepest(self, point: Point) -> Array:
        """The shortest subgradient of the whole objective."""
        return self.penalty.steepest(point.phi, point.gradient)

    def score_error(self, point: Point) -> float:
        """The error that a typical score may have. It is asked for several times in each step."""
        known = vars(self).get("_score_error")
        if known is None or known[0] is not point.phi:
            known = vars(self)["_score_error"] = (
                point.phi,
                _ROUNDINGS * self.score_rounding(point.phi),
            )
        return known[1]

    def score_rounding(self, phi: Array) -> float:
        """The rounding error in a typical score."""
        sizes, probe = np.abs(phi), self.probe
        summed = sizes.sum(axis=0) if len(phi) > 1 else sizes[0]
        offset = float(np.abs(probe.offset).mean()) if self.has_offset else 0.0
        rough = EPSILON * (inner(summed[:-1], self.magnitude) + float(summed[-1]) + offset)
        if self.coarse:
            return rough * _COARSE_ROUNDING
        if self.loss.quadratic or not rough > HARMLESS_ROUNDING:
            return rough
        # A far-out score's rounding is harmless once the loss has flattened there.
        at = probe.pointwise(self.loss, self.uncentered(phi))
        weights = (at.curvature + at.slope**2) * probe.row_weights
        terms = (abs(probe.array()) @ sizes[:, :-1].T).T + sizes[:, -1:] + np.abs(probe.offset)
        squares = np.sum(weights * terms**2, where=weights > 0) / weights.sum()
        return float(np.fmin(rough, EPSILON * len(phi) * np.sqrt(squares)))
