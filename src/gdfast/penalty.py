"""The elastic net penalty, with bounds on the coefficients."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gdfast.arrays import EPSILON, Array, inner
from gdfast.errors import check_number

_INTERCEPT = np.array([0.0, 0.0, -math.inf, math.inf])


@dataclass(frozen=True, eq=False)
class Penalty:
    """The sum of l1 |w| + l2 w² / 2 over the coefficients, each from `lower` to `upper`.

    The fields are either all numbers, which stand for every column, or all vectors with an entry
    for each column and then for the intercept. The methods from `vectors` on need the latter.
    """

    l1: Any = 0.0
    l2: Any = 0.0
    lower: Any = -math.inf
    upper: Any = math.inf
    has_l1: bool = field(init=False)
    has_l2: bool = field(init=False)
    bounded: bool = field(init=False)

    def __post_init__(self) -> None:
        flags = self.l1 > 0, self.l2 > 0, (self.lower > -math.inf) | (self.upper < math.inf)
        for name, flag in zip(("has_l1", "has_l2", "bounded"), flags, strict=True):
            vars(self)[name] = flag if isinstance(flag, bool) else bool(np.count_nonzero(flag))

    @classmethod
    def elastic_net(cls, alpha: float, l1_ratio: float, positive: bool = False) -> "Penalty":
        alpha = check_number("alpha", alpha)
        l1_ratio = check_number("l1_ratio", l1_ratio, high=1.0, ends="[]")
        return cls(alpha * l1_ratio, alpha * (1.0 - l1_ratio), 0.0 if positive else -math.inf)

    @property
    def kinked(self) -> bool:
        """Whether a coefficient can stick, at zero or at a bound."""
        return self.has_l1 or self.bounded

    @property
    def absent(self) -> bool:
        return not (self.has_l2 or self.kinked)

    @property
    def is_vector(self) -> bool:
        return isinstance(self.l1, np.ndarray)

    @property
    def is_uniform(self) -> bool:
        """Whether it treats all columns alike, and bounds none."""
        alike = not self.is_vector or not np.ptp([self.l1[:-1], self.l2[:-1]], axis=1).any()
        return alike and not self.bounded

    def for_columns(self, n_columns: int) -> "Penalty":
        """The same, as vectors."""
        if self.is_vector:
            return self
        vectors = np.empty((4, n_columns + 1))
        vectors.T[:-1], vectors[:, -1] = self.vectors, _INTERCEPT
        same = object.__new__(Penalty)  # Its flags are known, and small fits would feel the search.
        flags = {"has_l1": self.has_l1, "has_l2": self.has_l2, "bounded": self.bounded}
        vars(same).update(flags, l1=vectors[0], l2=vectors[1], lower=vectors[2], upper=vectors[3])
        return same

    def value(self, theta: Array) -> float:
        """For theta[output, column + 1] within the bounds."""
        w = theta if self.is_vector else theta[:, :-1]
        absolute = float((self.l1 * np.abs(w)).sum()) if self.has_l1 else 0.0
        return absolute + (0.5 * inner(self.l2 * w, w) if self.has_l2 else 0.0)

    @property
    def vectors(self) -> tuple[Array, Array, Array, Array]:
        return self.l1, self.l2, self.lower, self.upper

    def values(self, theta: Array, factor: float = 1.0) -> Array:
        """The `value` of each output, at `factor` times theta."""
        absolute = np.einsum("cj,j->c", np.abs(theta), self.l1) if self.has_l1 else 0.0
        return factor * (absolute + 0.5 * factor * np.einsum("cj,cj,j->c", theta, theta, self.l2))

    @cached_property
    def unpenalized(self) -> Array:
        """The columns without L1 or L2, the intercept's among them."""
        return (self.l1 == 0) & (self.l2 == 0)

    @cached_property
    def smooth(self) -> Array:
        """The columns that can't stick."""
        return (self.l1 == 0) & np.isinf(self.lower) & np.isinf(self.upper)

    def allows_forever(self, direction: Array) -> Array:
        """The entries of a direction that can be followed without end, and at no cost."""
        return self.unpenalized & np.isinf(np.where(direction > 0, self.upper, self.lower))

    def take(self, parameters: Array) -> "Penalty":
        """For some entries of a flattened theta."""
        return Penalty(*(vector.take(parameters, mode="wrap") for vector in self.vectors))

    def projected(self, theta: Array) -> Array:
        return np.clip(theta, self.lower, self.upper) if self.bounded else theta

    def shrunk(self, theta: Array) -> Array:
        """L1's proximal step, before any bounds."""
        return theta - np.clip(theta, -self.l1, self.l1)

    def rescaled(self, units: Array, factor: float = 1.0) -> "Penalty":
        """`factor` times this, for parameters that are measured in `units`."""
        strengths = factor * self.l1 * units, factor * self.l2 * units**2
        return Penalty(*strengths, self.lower / units, self.upper / units)

    def moved(self, theta: Array, step: Array) -> Array:
        """theta + step. What the step takes to a bound lands on it exactly, despite rounding."""
        if not self.bounded:
            return theta + step
        end, rounding = theta + step, 2 * EPSILON * np.abs(step)
        end = np.where(end <= self.lower + rounding, self.lower, end)
        return np.where(end >= self.upper - rounding, self.upper, end)

    def nearest_shift(self, theta: Array, wanted: Array | float) -> Array:
        """Of what can be taken from all of a column's outputs alike, within its bounds."""
        return np.clip(wanted, theta.max(axis=0) - self.upper, theta.min(axis=0) - self.lower)

    def at_kink(self, theta: Array) -> Array:
        at_zero = (theta == 0) & (self.l1 > 0)
        return at_zero | (theta == self.lower) | (theta == self.upper) if self.bounded else at_zero

    def l1_slope(self, theta: Array, direction: Array) -> Array:
        """L1's gradient, just after leaving theta along `direction`."""
        return self.l1 * np.sign(np.where(theta != 0, theta, direction))

    def steepest(self, theta: Array, gradient: Array) -> Array:
        """The shortest subgradient, given the gradient of the loss and the L2 term."""
        if not self.kinked:
            return gradient
        slopes, slack = gradient + self.l1 * np.sign(theta), self.l1 * (theta == 0)
        rising, falling = np.minimum(slopes + slack, 0.0), np.maximum(slopes - slack, 0.0)
        if self.bounded:
            return rising * (theta < self.upper) + falling * (theta > self.lower)
        return rising + falling

    def room(self, theta: Array, direction: Array) -> tuple[Array, Array]:
        """The least and greatest steps that cross no kink. At zero, `direction` picks a side."""
        side = self.l1_slope(theta, direction)
        low = np.where(side > 0, np.maximum(self.lower, 0.0), self.lower)
        return low - theta, np.where(side < 0, np.minimum(self.upper, 0.0), self.upper) - theta
