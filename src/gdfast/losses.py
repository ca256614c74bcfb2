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
_TRUE_OF_THE_VALUE = {"recession", "huber_terms"}
_TRUE_OF_THE_DERIVATIVE = {"quadratic", "unattained_minimum", "bounded_slope", "max_curvature"}


class HuberTerm(NamedTuple):
    """The largest u r - softness u^2 / 2 over slopes u from `falling` to `rising`.

    r is the score less `position`. `Loss.huber_terms` returns a list of these.

    Parameters
    ----------
    position : float or ndarray shaped like the targets
        The score at which the term is zero.
    falling, rising : float or ndarray shaped like the targets
        The slopes far below and far above `position`. They may be infinite.
    softness : float, default=0.0
        The reciprocal of the curvature between those slopes. At zero the term is a V.

    Examples
    --------
    >>> from gdfast.losses import HuberTerm
    >>> HuberTerm(3.0, -1.0, 1.0)  # |z - 3|
    HuberTerm(position=3.0, falling=-1.0, rising=1.0, softness=0.0)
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
        """Tell which targets are valid. The class attribute `domain` says the same in words.

        Parameters
        ----------
        y : ndarray of shape (rows, outputs)
            The targets.

        Returns
        -------
        ndarray of bool shaped like y, or None
            None if all finite targets are valid.

        Examples
        --------
        >>> import numpy as np
        >>> from gdfast.losses import Gamma
        >>> Gamma().accepts(np.array([[0.0], [2.0]])).tolist()
        [[False], [True]]
        """
        return None

    def mean(self, z: Any) -> Any:
        """Turn scores into predictions, by the inverse of the link function.

        Parameters
        ----------
        z : ndarray of any shape
            The scores.

        Returns
        -------
        ndarray shaped like z
            exp(z) under a log link, and otherwise z.

        Examples
        --------
        >>> import numpy as np
        >>> from gdfast.losses import Poisson
        >>> Poisson().mean(np.zeros(2))
        array([1., 1.])
        """
        return z

    def constant_score(self, y: Array) -> Array:
        """Suggest an intercept to start from. It need only be of about the right size.

        Parameters
        ----------
        y : ndarray of shape (rows, outputs)
            The targets.

        Returns
        -------
        ndarray of shape (outputs,)
            A score for each column of y: its mean, unless the loss knows better.

        Examples
        --------
        >>> import numpy as np
        >>> from gdfast.losses import Huber
        >>> Huber().constant_score(np.array([[1.0], [2.0], [90.0]]))
        array([2.])
        """
        return y.mean(axis=0, dtype=np.float64)

    def recession(self, y: Array) -> Array | None:
        """Tell which rows' losses have no minimum, so that separation can be found.

        Parameters
        ----------
        y : ndarray of shape (rows, outputs)
            The targets.

        Returns
        -------
        ndarray shaped like y, or None
            For each target, the r for which the loss ends up falling as exp(-r z), or else zero.
            None if every row's loss has a minimum.

        Examples
        --------
        >>> import numpy as np
        >>> from gdfast.losses import Poisson
        >>> Poisson().recession(np.array([[0.0], [3.0]])).tolist()
        [[-1.0], [0.0]]
        """
        return None

    def huber_terms(self, y: Array) -> list[HuberTerm] | None:
        """Write the loss as a sum of `HuberTerm`s, which allows an exact solution.

        Parameters
        ----------
        y : ndarray of shape (rows, outputs)
            The targets.

        Returns
        -------
        list of HuberTerm, or None
            None if the loss is no such sum.

        Examples
        --------
        >>> import numpy as np
        >>> from gdfast.losses import Quantile
        >>> Quantile(0.75).huber_terms(np.array([[3.0]]))
        [HuberTerm(position=array([[3.]]), falling=-0.75, rising=0.25, softness=0.0)]
        """
        return None


@dataclass(frozen=True)
class Loss(BaseLoss, ABC):
    """A convex loss of one score. Subclasses give `value` and `derivative`.

    docs/own-loss.md has the rules for writing one.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> from gdfast.losses import Loss
    >>> @dataclass(frozen=True)
    ... class Quartic(Loss):
    ...     def value(self, z, y):
    ...         return (z - y) ** 4 / 4
    ...
    ...     def derivative(self, z, y):
    ...         return (z - y) ** 3
    >>> round(Quartic().curvature(3.0, 1.0), 6)
    12.0
    """

    def __init_subclass__(cls) -> None:
        """A new formula inherits nothing that was only true of the one that it replaces."""
        replaced = {
            name
            for name, method in vars(cls).items()
            if inspect.isfunction(method) and hasattr(super(cls, cls), name)
        }
        stale = _TRUE_OF_THE_VALUE if replaced - _APART_FROM_THE_FORMULA else set()
        inherited = getattr(super(cls, cls), "derivative", None)
        if "derivative" in vars(cls) and not getattr(inherited, "__isabstractmethod__", False):
            stale = stale | {"curvature"} | _TRUE_OF_THE_DERIVATIVE
        for name in stale - vars(cls).keys():
            setattr(cls, name, getattr(Loss, name))

    @abstractmethod
    def value(self, z: float, y: float) -> float:
        """Compute one row's loss.

        Parameters
        ----------
        z, y : float
            One row's score and target.

        Returns
        -------
        float
            The formula in the class's description.

        Examples
        --------
        >>> from gdfast.losses import SquaredError
        >>> SquaredError().value(4.0, 1.0)
        4.5
        """

    @abstractmethod
    def derivative(self, z: float, y: float) -> float:
        """Differentiate `value` in z.

        Parameters
        ----------
        z, y : float
            One row's score and target.

        Returns
        -------
        float
            The slope or, on a kink, a subgradient.

        Examples
        --------
        >>> from gdfast.losses import SquaredError
        >>> SquaredError().derivative(4.0, 1.0)
        3.0
        """

    def curvature(self, z: float, y: float) -> float:
        """Differentiate `value` twice in z.

        It only steers steps, so the default, a central difference of `derivative`, usually does.

        Parameters
        ----------
        z, y : float
            One row's score and target.

        Returns
        -------
        float
            The second derivative.

        Examples
        --------
        >>> from gdfast.losses import LogLoss
        >>> LogLoss().curvature(0.0, 1.0)
        0.25
        """
        step = 1e-6 * (abs(z) + abs(y)) + 1e-100
        return (self.derivative(z + step, y) - self.derivative(z - step, y)) / (2.0 * step)


@dataclass(frozen=True)
class SquaredError(Loss):
    """(z - y)^2 / 2

    Examples
    --------
    >>> from gdfast.losses import SquaredError
    >>> SquaredError().value(3.0, 1.0)
    2.0
    """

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
    """r^2 / 2 where |r| = |z - y| <= delta, and delta (|r| - delta / 2) beyond.

    Parameters
    ----------
    delta : float, default=1.0
        The size of residual, in the units of y, beyond which the loss is linear. Positive.

    Examples
    --------
    >>> from gdfast.losses import Huber
    >>> Huber(delta=2.0).value(10.0, 0.0)
    18.0
    """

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
    """max(0, |z - y| - epsilon)^2

    Parameters
    ----------
    epsilon : float, default=0.1
        Residuals up to this size cost nothing.

    Examples
    --------
    >>> from gdfast.losses import SquaredEpsilonInsensitive
    >>> SquaredEpsilonInsensitive(epsilon=1.0).value(4.0, 0.0)
    9.0
    """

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

    Parameters
    ----------
    smoothing : float, default=0.0
        Above zero, a ramp is its Moreau envelope: the largest u t - smoothing u^2 / 2 over u from
        0 to the slope. The automatic solver sets it, and shrinks it until the kinks no longer
        matter.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> from gdfast.losses import KinkedLoss
    >>> @dataclass(frozen=True)
    ... class Absolute(KinkedLoss):
    ...     def value(self, z, y):
    ...         return self.ramp(z - y, 1.0) + self.ramp(y - z, 1.0)
    ...
    ...     def derivative(self, z, y):
    ...         return self.ramp_slope(z - y, 1.0) - self.ramp_slope(y - z, 1.0)
    >>> Absolute().value(1.0, 3.0), Absolute(smoothing=1.0).value(1.0, 3.0)
    (2.0, 1.5)
    """

    smoothing: float = field(default=0.0, kw_only=True, repr=False)
    piecewise = True
    bounded_slope = True

    def ramp_slope(self, t: float, slope: float) -> float:
        """Differentiate `ramp` in t.

        Parameters
        ----------
        t, slope : float
            As for `ramp`.

        Returns
        -------
        float
            A number from 0 to `slope`.

        Examples
        --------
        >>> from gdfast.losses import Hinge
        >>> Hinge(smoothing=4.0).ramp_slope(1.0, 2.0)
        0.25
        """
        if self.smoothing == 0.0:
            return slope if t > 0.0 else 0.0
        return min(max(t * (1.0 / self.smoothing), 0.0), slope)

    def ramp(self, t: float, slope: float) -> float:
        """Compute max(0, slope * t), with its kink rounded by `smoothing`.

        Parameters
        ----------
        t : float
            The distance past the kink.
        slope : float
            The ramp's slope there, which is positive.

        Returns
        -------
        float
            The ramp's height.

        Examples
        --------
        >>> from gdfast.losses import Hinge
        >>> Hinge().ramp(3.0, 2.0)
        6.0
        """
        u = self.ramp_slope(t, slope)
        return u * (t - 0.5 * self.smoothing * u)

    def ramp_curvature(self, t: float, slope: float) -> float:
        """Differentiate `ramp` twice in t.

        Parameters
        ----------
        t, slope : float
            As for `ramp`.

        Returns
        -------
        float
            1 / `smoothing` within the rounded kink, and zero elsewhere.

        Examples
        --------
        >>> from gdfast.losses import Hinge
        >>> Hinge(smoothing=0.5).ramp_curvature(0.1, 1.0)
        2.0
        """
        return 1.0 / self.smoothing if (t >= 0.0) & (t < self.smoothing * slope) else 0.0


@dataclass(frozen=True)
class EpsilonInsensitive(KinkedLoss):
    """max(0, |z - y| - epsilon)

    Parameters
    ----------
    epsilon : float, default=0.1
        Residuals up to this size cost nothing.
    smoothing : float, default=0.0
        See `KinkedLoss`.

    Examples
    --------
    >>> from gdfast.losses import EpsilonInsensitive
    >>> EpsilonInsensitive(epsilon=1.0).value(4.0, 0.0)
    3.0
    """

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
    """quantile (y - z) where y is above z, and (1 - quantile) (z - y) where it is below.

    Parameters
    ----------
    quantile : float, default=0.5
        The share of targets that should lie below the fit, strictly between 0 and 1.
    smoothing : float, default=0.0
        See `KinkedLoss`.

    Examples
    --------
    >>> from gdfast.losses import Quantile
    >>> Quantile(0.75).value(0.0, 4.0), Quantile(0.75).value(4.0, 0.0)
    (3.0, 1.0)
    """

    quantile: float = 0.5

    def __post_init__(self) -> None:
        check_number("quantile", self.quantile, high=1.0, ends="()")

    def constant_score(self, y: Array) -> Array:
        return np.quantile(y, self.quantile, axis=0, method="inverted_cdf")

    def huber_terms(self, y: Array) -> list[HuberTerm]:
        return [HuberTerm(y, -self.quantile, 1.0 - self.quantile, self.smoothing)]

    def side_slope(self, z: float, y: float) -> float:
        """Give the loss's steepness on z's side of y.

        Parameters
        ----------
        z, y : float
            One row's score and target.

        Returns
        -------
        float
            `quantile` if y is above z, and otherwise 1 - `quantile`.

        Examples
        --------
        >>> from gdfast.losses import Quantile
        >>> Quantile(0.75).side_slope(0.0, 4.0)
        0.75
        """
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

    domain = "zero or positive"

    def accepts(self, y: Array) -> Array:
        return y >= 0

    def mean(self, z: Any) -> Any:
        return np.exp(z)

    def constant_score(self, y: Array) -> Array:
        mean = y.mean(axis=0, dtype=np.float64)
        return np.log(np.where(mean > 0, mean, 1.0))


@dataclass(frozen=True)
class Poisson(LogLinkLoss):
    """y log(y / mu) - y + mu, for mu = exp(z) and y >= 0.

    Examples
    --------
    >>> from gdfast.losses import Poisson
    >>> Poisson().value(0.0, 0.0), Poisson().value(0.0, 1.0)
    (1.0, 0.0)
    """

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
    """log(mu / y) + y / mu - 1, for mu = exp(z) and y > 0.

    Examples
    --------
    >>> from gdfast.losses import Gamma
    >>> round(Gamma().value(0.0, 2.0), 4)
    0.3069
    """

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
    """y^(2-p) / ((1-p) (2-p)) - y mu^(1-p) / (1-p) + mu^(2-p) / (2-p), for mu = exp(z), y >= 0.

    Parameters
    ----------
    power : float, default=1.5
        p, strictly between 1 and 2. The ends are `Poisson` and `Gamma`, and beyond them the loss
        is not convex.

    Examples
    --------
    >>> from gdfast.losses import Tweedie
    >>> round(Tweedie(power=1.5).value(0.0, 4.0), 6)
    2.0
    """

    power: float = 1.5

    def __post_init__(self) -> None:
        check_number("power (use Poisson for 1, Gamma for 2)", self.power, 1.0, 2.0, "()")

    def recession(self, y: Array) -> Array:
        return np.where(y > 0, 0.0, self.power - 2.0)

    def target_term(self, z: float, y: float) -> float:
        """Compute y mu^(1-p), which the value and both derivatives share.

        Parameters
        ----------
        z, y : float
            One row's score and target.

        Returns
        -------
        float
            Zero for a zero target, however small mu is.

        Examples
        --------
        >>> from gdfast.losses import Tweedie
        >>> Tweedie().target_term(0.0, 3.0)
        3.0
        """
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
    """A loss of the margin s z, where s is 1 for a positive label and -1 for the other.

    Labels are 0 and 1, -1 and 1, or boolean.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> from gdfast.losses import BinaryLoss, exp
    >>> @dataclass(frozen=True)
    ... class Exponential(BinaryLoss):
    ...     def value(self, z, y):
    ...         return exp(-self.sign(y) * z)
    ...
    ...     def derivative(self, z, y):
    ...         return -self.sign(y) * self.value(z, y)
    >>> Exponential().derivative(0.0, 0.0)
    1.0
    """

    domain = "0 or 1 throughout, -1 or 1 throughout, or boolean"

    def accepts(self, y: Array) -> Array:
        return (y == 1) | (y == (-1 if y.min() == -1 else 0))

    def constant_score(self, y: Array) -> Array:
        return np.zeros(y.shape[1])

    def sign(self, y: float) -> float:
        """Turn a label into s.

        Parameters
        ----------
        y : float
            One row's label.

        Returns
        -------
        float
            1 for a positive label, and -1 for the other.

        Examples
        --------
        >>> from gdfast.losses import LogLoss
        >>> LogLoss().sign(0.0)
        -1.0
        """
        return 1.0 if y > 0.0 else -1.0

    def _shortfall(self, y: Array, margin: float, slope: float, softness: float) -> list[HuberTerm]:
        """The term that rises, up to `slope`, as s z falls below `margin`."""
        falling, rising = np.where(y > 0, -slope, 0.0), np.where(y > 0, 0.0, slope)
        return [HuberTerm(np.where(y > 0, margin, -margin), falling, rising, softness)]


@dataclass(frozen=True)
class LogLoss(BinaryLoss):
    """log(1 + exp(-s z)), where s is the label's `sign`.

    Examples
    --------
    >>> from gdfast.losses import LogLoss
    >>> round(LogLoss().value(0.0, 1.0), 4)
    0.6931
    """

    unattained_minimum = True
    bounded_slope = True
    max_curvature = 0.25

    def recession(self, y: Array) -> Array:
        return np.where(y > 0, 1.0, -1.0)

    def probabilities(self, z: Array) -> Array:
        """Turn scores into probabilities, by the logistic function.

        Parameters
        ----------
        z : ndarray of any shape
            The scores.

        Returns
        -------
        ndarray of shape (*z.shape, 2)
            The probabilities of the negative and the positive label.

        Examples
        --------
        >>> import numpy as np
        >>> from gdfast.losses import LogLoss
        >>> LogLoss().probabilities(np.log([3.0]))
        array([[0.25, 0.75]])
        """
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
    """max(0, threshold - s z), where s is the label's `sign`.

    Parameters
    ----------
    threshold : float, default=1.0
        The margin from which a row costs nothing.
    smoothing : float, default=0.0
        See `KinkedLoss`.

    Examples
    --------
    >>> from gdfast.losses import Hinge
    >>> Hinge().value(0.25, 1.0), Hinge().value(0.25, -1.0)
    (0.75, 1.25)
    """

    threshold: float = 1.0

    def huber_terms(self, y: Array) -> list[HuberTerm]:
        return self._shortfall(y, self.threshold, 1.0, self.smoothing)

    def value(self, z: float, y: float) -> float:
        return self.ramp(self.threshold - self.sign(y) * z, 1.0)

    def derivative(self, z: float, y: float) -> float:
        shortfall = self.threshold - self.sign(y) * z
        # A row on the kink has a slope, or the perceptron would never leave zero.
        on_kink = (shortfall == 0.0) & (self.smoothing == 0.0)
        return -self.sign(y) * (1.0 if on_kink else self.ramp_slope(shortfall, 1.0))

    def curvature(self, z: float, y: float) -> float:
        return self.ramp_curvature(self.threshold - self.sign(y) * z, 1.0)


@dataclass(frozen=True)
class Perceptron(Hinge):
    """max(0, -s z). Zero minimises it, so without a named step it runs per sample.

    Parameters
    ----------
    smoothing : float, default=0.0
        See `KinkedLoss`.

    Examples
    --------
    >>> from gdfast.losses import Perceptron
    >>> Perceptron().value(-2.0, 1.0)
    2.0
    """

    threshold: float = field(default=0.0, init=False, repr=False)


@dataclass(frozen=True)
class SquaredHinge(BinaryLoss):
    """max(0, 1 - s z)^2, where s is the label's `sign`.

    Examples
    --------
    >>> from gdfast.losses import SquaredHinge
    >>> SquaredHinge().value(-3.0, 1.0)
    16.0
    """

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
    """max(0, 1 - s z)^2 where s z >= -1, and -4 s z below. s is the label's `sign`.

    Examples
    --------
    >>> from gdfast.losses import ModifiedHuber
    >>> ModifiedHuber().value(-3.0, 1.0)
    12.0
    """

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
    """log(sum_c exp(z_c)) - z_y, with one score for each class.

    Examples
    --------
    >>> import gdfast
    >>> loss = gdfast.losses.Multinomial()
    >>> gdfast.fit([[0.0], [1.0], [2.0]], ["a", "b", "c"], loss=loss, alpha=0.1).coef.shape
    (3, 1)
    """

    unattained_minimum = True
    bounded_slope = True
    max_curvature = 0.5

    def constant_score(self, y: Array) -> Array:
        return np.zeros(1)

    def probabilities(self, z: Array) -> Array:
        """Turn scores into probabilities, by the softmax function.

        Parameters
        ----------
        z : ndarray of shape (rows, classes)
            The scores.

        Returns
        -------
        ndarray of shape (rows, classes)
            Each row sums to one.

        Examples
        --------
        >>> import numpy as np
        >>> from gdfast.losses import Multinomial
        >>> Multinomial().probabilities(np.log([[1.0, 1.0, 2.0]]))
        array([[0.25, 0.25, 0.5 ]])
        """
        odds = np.exp(z - z.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def softmax(self, z: Array, y: Array, values: Array, spare: Array, count: int) -> None:
        """Compute probabilities and losses in place, as the kernels need them.

        Rows are the inner loop, which vectorises.

        Parameters
        ----------
        z : ndarray of shape (classes, rows)
            The scores, which are replaced by probabilities.
        y : ndarray of shape (rows,)
            Each row's position among the classes.
        values : ndarray of shape (rows,)
            Receives the losses.
        spare : ndarray of shape (rows,)
            Scratch space.
        count : int
            How many of the rows to do.

        Examples
        --------
        >>> import numpy as np
        >>> from gdfast.losses import Multinomial
        >>> z, values = np.zeros((2, 1)), np.empty(1)
        >>> Multinomial().softmax(z, np.zeros(1), values, np.empty(1), 1)
        >>> z.ravel(), values.round(4)
        (array([0.5, 0.5]), array([0.6931]))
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
    """Find the loss that a `loss` argument stands for.

    Parameters
    ----------
    loss : str or loss
        A name, which stands for its class with the default constants, or a loss.

    Returns
    -------
    Loss or Multinomial
        The argument itself, unless it is a name.

    Examples
    --------
    >>> from gdfast.losses import resolve
    >>> resolve("huber")
    Huber(delta=1.0)
    """
    return loss if isinstance(loss, BaseLoss) else check_choice("loss", loss, BY_NAME)
