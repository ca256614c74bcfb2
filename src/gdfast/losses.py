"""Losses, as scalar formulas of a row's score z = x·w + b and its target y.

To add one, subclass `Loss` as a frozen dataclass whose fields are numbers. Its methods are
compiled; `exp`, `log` and `log1p` from this module run several times faster there than `math`'s.
"""

import inspect
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.errors import check_choice, check_number
from gdfast.jit.elementary import exp, log, log1p

__all__ = [
    "BinaryLoss",
    "EpsilonInsensitive",
    "Gamma",
    "Hinge",
    "Huber",
    "HuberTerm",
    "KinkedLoss",
    "LogLoss",
    "Loss",
    "ModifiedHuber",
    "Multinomial",
    "Perceptron",
    "Poisson",
    "Quantile",
    "SquaredEpsilonInsensitive",
    "SquaredError",
    "SquaredHinge",
    "Tweedie",
    "exp",
    "log",
    "log1p",
    "resolve",
]


#: The methods that a subclass can replace and still be the same function of the score.
_APART_FROM_THE_FORMULA = {"__post_init__", "accepts", "constant_score", "curvature", "mean"}


class HuberTerm(NamedTuple):
    """The largest u r - softness u^2 / 2 over slopes u from `falling` to `rising`.

    r is the score less `position`. Without softness it is a V. Fields are numbers, or hold one for
    each target.
    """

    position: Any
    falling: Any
    rising: Any
    softness: float = 0.0


@dataclass(frozen=True)
class BaseLoss:
    """What solvers know about a loss besides its formulas. Python calls these; kernels don't."""

    #: The targets that `accepts` lets through, in words.
    domain: ClassVar[str] = "finite"
    #: The curvature is the same everywhere, so one Newton step is exact.
    quadratic: ClassVar[bool] = False
    #: The loss falls forever as a row moves further to the right side.
    unattained_minimum: ClassVar[bool] = False
    #: The derivative is bounded, so no step can set off a runaway.
    bounded_slope: ClassVar[bool] = False
    #: The largest second derivative, where there is one.
    max_curvature: ClassVar[float | None] = None
    #: The curvature jumps, so that it says little about any other point.
    piecewise: ClassVar[bool] = False

    def accepts(self, y: Array) -> Array | None:
        """Which targets are valid; None if all finite ones are."""
        return None

    def mean(self, z: Any) -> Any:
        """The predictions for an array of scores."""
        return z

    def constant_score(self, y: Array) -> Array:
        """For each column of `y`, a score of about the right size to start from."""
        return y.mean(axis=0, dtype=np.float64)

    def recession(self, y: Array) -> Array | None:
        """For each target, the r for which the loss ends up falling as exp(-r z), or else zero.

        None if every row's loss has a minimum.
        """
        return None

    def huber_terms(self, y: Array) -> list[HuberTerm] | None:
        """The loss as a sum of such terms, if it is one. They allow an exact solution."""
        return None


@dataclass(frozen=True)
class Loss(BaseLoss, ABC):
    """A convex loss of one score. Subclasses give `value` and `derivative`."""

    def __init_subclass__(cls) -> None:
        """A new formula inherits nothing that was only true of the one that it replaces."""
        replaced = {
            name
            for name, method in vars(cls).items()
            if inspect.isfunction(method) and hasattr(super(cls, cls), name)
        }
        if replaced - _APART_FROM_THE_FORMULA:
            for name in ("recession", "huber_terms"):
                setattr(cls, name, vars(cls).get(name, getattr(Loss, name)))
        inherited = getattr(super(cls, cls), "derivative", None)
        if "derivative" in vars(cls) and not getattr(inherited, "__isabstractmethod__", False):
            for name in (
                "curvature",
                "quadratic",
                "unattained_minimum",
                "bounded_slope",
                "max_curvature",
            ):
                setattr(cls, name, vars(cls).get(name, getattr(Loss, name)))

    @abstractmethod
    def value(self, z: float, y: float) -> float:
        """The loss of one row."""

    @abstractmethod
    def derivative(self, z: float, y: float) -> float:
        """The derivative of `value` in z."""

    def curvature(self, z: float, y: float) -> float:
        """The second derivative in z. It only steers steps, so this difference usually does."""
        step = 1e-6 * (abs(z) + abs(y)) + 1e-100
        return (self.derivative(z + step, y) - self.derivative(z - step, y)) / (2.0 * step)


@dataclass(frozen=True)
class SquaredError(Loss):
    """(z - y)^2 / 2"""

    quadratic = True
    max_curvature = 1.0

    def value(self, z: float, y: float) -> float:
        return 0.5 * (z - y) * (z - y)

    def derivative(self, z: float, y: float) -> float:
        return z - y

    def curvature(self, z: float, y: float) -> float:
        return 1.0


@dataclass(frozen=True)
class Huber(Loss):
    """r^2 / 2 where |r| = |z - y| <= delta, and delta (|r| - delta / 2) beyond."""

    delta: float = 1.0
    piecewise = True
    bounded_slope = True
    max_curvature = 1.0

    def __post_init__(self) -> None:
        check_number("delta", self.delta, ends="()")

    def constant_score(self, y: Array) -> Array:
        return np.median(y, axis=0)

    def huber_terms(self, y: Array) -> list[HuberTerm]:
        return [HuberTerm(y, -self.delta, self.delta, 1.0)]

    def value(self, z: float, y: float) -> float:
        slope = self.derivative(z, y)
        return slope * (z - y - 0.5 * slope)

    def derivative(self, z: float, y: float) -> float:
        return min(max(z - y, -self.delta), self.delta)

    def curvature(self, z: float, y: float) -> float:
        return 1.0 if abs(z - y) <= self.delta else 0.0


@dataclass(frozen=True)
class SquaredEpsilonInsensitive(Loss):
    """max(0, |z - y| - epsilon)^2"""

    epsilon: float = 0.1
    piecewise = True
    max_curvature = 2.0

    def __post_init__(self) -> None:
        check_number("epsilon", self.epsilon)

    def huber_terms(self, y: Array) -> list[HuberTerm]:
        below, above = y - self.epsilon, y + self.epsilon
        return [HuberTerm(below, -math.inf, 0.0, 0.5), HuberTerm(above, 0.0, math.inf, 0.5)]

    def value(self, z: float, y: float) -> float:
        excess = max(abs(z - y) - self.epsilon, 0.0)
        return excess * excess

    def derivative(self, z: float, y: float) -> float:
        return math.copysign(2.0 * max(abs(z - y) - self.epsilon, 0.0), z - y)

    def curvature(self, z: float, y: float) -> float:
        return 2.0 if abs(z - y) >= self.epsilon else 0.0


@dataclass(frozen=True)
class KinkedLoss(Loss):
    """A piecewise linear loss, built from ramps t -> max(0, slope * t).

    With `smoothing`, a ramp is its Moreau envelope: the largest u t - smoothing u^2 / 2 over u
    from 0 to the slope. The automatic solver shrinks it until the kinks no longer matter.
    """

    smoothing: float = field(default=0.0, kw_only=True, repr=False)
    piecewise = True
    bounded_slope = True

    def ramp_slope(self, t: float, slope: float) -> float:
        if self.smoothing == 0.0:
            return slope if t > 0.0 else 0.0
        return min(max(t * (1.0 / self.smoothing), 0.0), slope)

    def ramp(self, t: float, slope: float) -> float:
        u = self.ramp_slope(t, slope)
        return u * (t - 0.5 * self.smoothing * u)

    def ramp_curvature(self, t: float, slope: float) -> float:
        return 1.0 / self.smoothing if (t >= 0.0) & (t < self.smoothing * slope) else 0.0


@dataclass(frozen=True)
class EpsilonInsensitive(KinkedLoss):
    """max(0, |z - y| - epsilon)"""

    epsilon: float = 0.1

    def __post_init__(self) -> None:
        check_number("epsilon", self.epsilon)

    def constant_score(self, y: Array) -> Array:
        return np.median(y, axis=0)

    def huber_terms(self, y: Array) -> list[HuberTerm]:
        below, above, softness = y - self.epsilon, y + self.epsilon, self.smoothing
        return [HuberTerm(below, -1.0, 0.0, softness), HuberTerm(above, 0.0, 1.0, softness)]

    def value(self, z: float, y: float) -> float:
        return self.ramp(abs(z - y) - self.epsilon, 1.0)

    def derivative(self, z: float, y: float) -> float:
        return math.copysign(self.ramp_slope(abs(z - y) - self.epsilon, 1.0), z - y)

    def curvature(self, z: float, y: float) -> float:
        return self.ramp_curvature(abs(z - y) - self.epsilon, 1.0)


@dataclass(frozen=True)
class Quantile(KinkedLoss):
    """quantile (y - z) where y is above z, and (1 - quantile) (z - y) where it is below."""

    quantile: float = 0.5

    def __post_init__(self) -> None:
        check_number("quantile", self.quantile, high=1.0, ends="()")

    def constant_score(self, y: Array) -> Array:
        return np.quantile(y, self.quantile, axis=0, method="inverted_cdf")

    def huber_terms(self, y: Array) -> list[HuberTerm]:
        return [HuberTerm(y, -self.quantile, 1.0 - self.quantile, self.smoothing)]

    def side_slope(self, z: float, y: float) -> float:
        return self.quantile if y > z else 1.0 - self.quantile

    def value(self, z: float, y: float) -> float:
        return self.ramp(abs(z - y), self.side_slope(z, y))

    def derivative(self, z: float, y: float) -> float:
        return math.copysign(self.ramp_slope(abs(z - y), self.side_slope(z, y)), z - y)

    def curvature(self, z: float, y: float) -> float:
        return self.ramp_curvature(abs(z - y), self.side_slope(z, y))


@dataclass(frozen=True)
class LogLinkLoss(Loss):
    """Half the deviance of a distribution whose mean is mu = exp(z)."""

    def mean(self, z: Any) -> Any:
        return np.exp(z)

    def constant_score(self, y: Array) -> Array:
        mean = y.mean(axis=0, dtype=np.float64)
        return np.log(np.where(mean > 0, mean, 1.0))


@dataclass(frozen=True)
class Poisson(LogLinkLoss):
    """y log(y / mu) - y + mu"""

    domain = "zero or positive"

    def accepts(self, y: Array) -> Array:
        return y >= 0

    def recession(self, y: Array) -> Array:
        return np.where(y > 0, 0.0, -1.0)

    def value(self, z: float, y: float) -> float:
        return y * (log(y if y > 0.0 else 1.0) - z) + (exp(z) - y)

    def derivative(self, z: float, y: float) -> float:
        return exp(z) - y

    def curvature(self, z: float, y: float) -> float:
        return exp(z)


@dataclass(frozen=True)
class Gamma(LogLinkLoss):
    """log(mu / y) + y / mu - 1"""

    domain = "positive"

    def accepts(self, y: Array) -> Array:
        return y > 0

    def value(self, z: float, y: float) -> float:
        return (z - log(y)) + (y * exp(-z) - 1.0)

    def derivative(self, z: float, y: float) -> float:
        return 1.0 - y * exp(-z)

    def curvature(self, z: float, y: float) -> float:
        return y * exp(-z)


@dataclass(frozen=True)
class Tweedie(LogLinkLoss):
    """y^(2-p) / ((1-p) (2-p)) - y mu^(1-p) / (1-p) + mu^(2-p) / (2-p), for 1 < p = power < 2.

    The ends are `Poisson` and `Gamma`. Beyond them the loss is not convex.
    """

    power: float = 1.5
    domain = "zero or positive"

    def __post_init__(self) -> None:
        check_number("power (use Poisson for 1, Gamma for 2)", self.power, 1.0, 2.0, "()")

    def accepts(self, y: Array) -> Array:
        return y >= 0

    def recession(self, y: Array) -> Array:
        return np.where(y > 0, 0.0, self.power - 2.0)

    def target_term(self, z: float, y: float) -> float:
        """y mu^(1-p), which is zero for a zero target however small mu is."""
        term = y * exp((1.0 - self.power) * z)
        return term if y > 0.0 else 0.0

    def value(self, z: float, y: float) -> float:
        a, b = 1.0 - self.power, 2.0 - self.power
        return (exp(b * log(y)) - b * self.target_term(z, y) + a * exp(b * z)) * (1.0 / (a * b))

    def derivative(self, z: float, y: float) -> float:
        return exp((2.0 - self.power) * z) - self.target_term(z, y)

    def curvature(self, z: float, y: float) -> float:
        a, b = 1.0 - self.power, 2.0 - self.power
        return b * exp(b * z) - a * self.target_term(z, y)


@dataclass(frozen=True)
class BinaryLoss(Loss):
    """A loss of the margin s z, where s is 1 for a positive label and -1 for the other."""

    domain = "0 or 1 throughout, -1 or 1 throughout, or boolean"

    def accepts(self, y: Array) -> Array:
        return (y == 1) | (y == (-1 if y.min() == -1 else 0))

    def constant_score(self, y: Array) -> Array:
        return np.zeros(y.shape[1])

    def sign(self, y: float) -> float:
        return 1.0 if y > 0.0 else -1.0

    def _shortfall(self, y: Array, margin: float, slope: float, softness: float) -> list[HuberTerm]:
        """The term that rises, up to `slope`, as s z falls below `margin`."""
        falling, rising = np.where(y > 0, -slope, 0.0), np.where(y > 0, 0.0, slope)
        return [HuberTerm(np.where(y > 0, margin, -margin), falling, rising, softness)]


@dataclass(frozen=True)
class LogLoss(BinaryLoss):
    """log(1 + exp(-s z))"""

    unattained_minimum = True
    bounded_slope = True
    max_curvature = 0.25

    def recession(self, y: Array) -> Array:
        return np.where(y > 0, 1.0, -1.0)

    def probabilities(self, z: Array) -> Array:
        """For an array of scores, the chances of the negative and the positive label."""
        with np.errstate(over="ignore"):
            return 1.0 / (1.0 + np.exp(np.stack([z, -z], axis=-1)))

    def value(self, z: float, y: float) -> float:
        return log1p(exp(-abs(z))) + max(-self.sign(y) * z, 0.0)

    def derivative(self, z: float, y: float) -> float:
        odds, s = exp(-abs(z)), self.sign(y)
        return -s * (odds if s * z > 0.0 else 1.0) * (1.0 / (1.0 + odds))

    def curvature(self, z: float, y: float) -> float:
        odds = exp(-abs(z))
        return odds * (1.0 / (1.0 + odds)) * (1.0 / (1.0 + odds))


@dataclass(frozen=True)
class Hinge(KinkedLoss, BinaryLoss):
    """max(0, threshold - s z)"""

    threshold: float = 1.0

    def huber_terms(self, y: Array) -> list[HuberTerm]:
        return self._shortfall(y, self.threshold, 1.0, self.smoothing)

    def value(self, z: float, y: float) -> float:
        return self.ramp(self.threshold - self.sign(y) * z, 1.0)

    def derivative(self, z: float, y: float) -> float:
        shortfall = self.threshold - self.sign(y) * z
        # A row on the kink pulls, or the perceptron would never leave zero.
        on_kink = (shortfall == 0.0) & (self.smoothing == 0.0)
        return -self.sign(y) * (1.0 if on_kink else self.ramp_slope(shortfall, 1.0))

    def curvature(self, z: float, y: float) -> float:
        return self.ramp_curvature(self.threshold - self.sign(y) * z, 1.0)


@dataclass(frozen=True)
class Perceptron(Hinge):
    """max(0, -s z). Zero minimises it, so without a named step it runs per sample."""

    threshold: float = field(default=0.0, init=False, repr=False)


@dataclass(frozen=True)
class SquaredHinge(BinaryLoss):
    """max(0, 1 - s z)^2"""

    piecewise = True
    max_curvature = 2.0

    def huber_terms(self, y: Array) -> list[HuberTerm]:
        return self._shortfall(y, 1.0, math.inf, 0.5)

    def value(self, z: float, y: float) -> float:
        shortfall = max(1.0 - self.sign(y) * z, 0.0)
        return shortfall * shortfall

    def derivative(self, z: float, y: float) -> float:
        return -2.0 * self.sign(y) * max(1.0 - self.sign(y) * z, 0.0)

    def curvature(self, z: float, y: float) -> float:
        return 2.0 if self.sign(y) * z <= 1.0 else 0.0


@dataclass(frozen=True)
class ModifiedHuber(BinaryLoss):
    """max(0, 1 - s z)^2 where s z >= -1, and -4 s z below."""

    bounded_slope = True
    piecewise = True
    max_curvature = 2.0

    def huber_terms(self, y: Array) -> list[HuberTerm]:
        return self._shortfall(y, 1.0, 4.0, 0.5)

    def value(self, z: float, y: float) -> float:
        shortfall = max(1.0 - self.sign(y) * z, 0.0)
        return shortfall * shortfall if shortfall <= 2.0 else 4.0 * (shortfall - 1.0)

    def derivative(self, z: float, y: float) -> float:
        return -2.0 * self.sign(y) * min(max(1.0 - self.sign(y) * z, 0.0), 2.0)

    def curvature(self, z: float, y: float) -> float:
        return 2.0 if abs(z) <= 1.0 else 0.0


@dataclass(frozen=True)
class Multinomial(BaseLoss):
    """log(sum_c exp(z_c)) - z_y, with one score for each class."""

    unattained_minimum = True
    bounded_slope = True
    max_curvature = 0.5

    def constant_score(self, y: Array) -> Array:
        return np.zeros(1)

    def probabilities(self, z: Array) -> Array:
        """For scores z[row, class], the chance of each class."""
        odds = np.exp(z - z.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def softmax(self, z: Array, y: Array, values: Array, spare: Array, count: int) -> None:
        """For `count` rows, turn scores z[class, row] into probabilities and write the losses.

        Rows are the inner loop, which vectorises.
        """
        for i in range(count):
            spare[i] = z[0, i]
        for c in range(1, z.shape[0]):
            for i in range(count):
                spare[i] = max(spare[i], z[c, i])
        for i in range(count):
            values[i] = spare[i] - z[int(y[i]), i]
        for c in range(z.shape[0]):
            for i in range(count):
                z[c, i] = exp(z[c, i] - spare[i])
        for i in range(count):
            spare[i] = 0.0
        for c in range(z.shape[0]):
            for i in range(count):
                spare[i] += z[c, i]
        for i in range(count):
            values[i] += log(spare[i])
            spare[i] = 1.0 / spare[i]
        for c in range(z.shape[0]):
            for i in range(count):
                z[c, i] *= spare[i]


BY_NAME: dict[str, BaseLoss] = {
    "squared_error": SquaredError(),
    "huber": Huber(),
    "epsilon_insensitive": EpsilonInsensitive(),
    "squared_epsilon_insensitive": SquaredEpsilonInsensitive(),
    "quantile": Quantile(),
    "poisson": Poisson(),
    "gamma": Gamma(),
    "tweedie": Tweedie(),
    "log_loss": LogLoss(),
    "hinge": Hinge(),
    "squared_hinge": SquaredHinge(),
    "modified_huber": ModifiedHuber(),
    "perceptron": Perceptron(),
    "multinomial": Multinomial(),
}


def resolve(loss: str | BaseLoss) -> BaseLoss:
    """The loss that a `loss` argument stands for."""
    return loss if isinstance(loss, BaseLoss) else check_choice("loss", loss, BY_NAME)
