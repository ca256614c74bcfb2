"""Update rules, as scalar formulas with `torch.optim`'s constants.

A rule turns one parameter's gradient and two numbers of state into a direction and the new state.
The kernels then move the parameter by `-rate * direction`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from gdfast.errors import check_choice, check_number

__all__ = ["GD", "Adagrad", "Adam", "Momentum", "Nesterov", "Optimizer", "RMSprop", "resolve"]

Pair = tuple[float, float]
#: The direction, and the two numbers of state.
Move = tuple[float, float, float]


@dataclass(frozen=True)
class Optimizer(ABC):
    """An update rule. Subclasses are frozen dataclasses of numbers, and give `move`.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> from gdfast.optimizers import Optimizer
    >>> @dataclass(frozen=True)
    ... class Clipped(Optimizer):
    ...     limit: float = 1.0
    ...
    ...     def move(self, gradient, first, second, corrections):
    ...         return min(max(gradient, -self.limit), self.limit), first, second
    >>> Clipped().move(5.0, 0.0, 0.0, (1.0, 1.0))
    (1.0, 0.0, 0.0)
    """

    #: The direction is divided by the gradient's size, so the rate is a distance.
    adaptive: ClassVar[bool] = False

    @abstractmethod
    def move(self, gradient: float, first: float, second: float, corrections: Pair) -> Move:
        """Compute one parameter's direction and its new state.

        Parameters
        ----------
        gradient : float
            The parameter's gradient, g.
        first, second : float
            Its state, which starts at zero: v and s in the built-in rules.
        corrections : tuple of two floats
            What `corrections` returned for this update.

        Returns
        -------
        direction : float
            The parameter moves by minus the learning rate times this.
        first, second : float
            The state for the next update.

        Examples
        --------
        >>> from gdfast.optimizers import Momentum
        >>> Momentum(0.5).move(1.0, 4.0, 0.0, (1.0, 1.0))
        (3.0, 3.0, 0.0)
        """

    def corrections(self, step: int) -> Pair:
        """Compute the numbers that all parameters share at one update.

        Parameters
        ----------
        step : int
            The update, counted from 1.

        Returns
        -------
        tuple of two floats
            For `Adam`, the factors that take the bias out of v and sqrt(s). Otherwise ones.

        Examples
        --------
        >>> from gdfast.optimizers import Adam
        >>> Adam(beta1=0.5, beta2=0.75).corrections(1)
        (2.0, 2.0)
        """
        return 1.0, 1.0

    def gain(self, second: float, corrections: Pair) -> float:
        """Compute the direction that a steady gradient of 1 leads to.

        Parameters
        ----------
        second : float
            The parameter's second number of state, after `move`.
        corrections : tuple of two floats
            As for `move`.

        Returns
        -------
        float
            The factor on the parameter's L1 threshold.

        Examples
        --------
        >>> from gdfast.optimizers import Momentum
        >>> Momentum(0.75).gain(0.0, (1.0, 1.0))
        4.0
        """
        return 1.0


@dataclass(frozen=True)
class GD(Optimizer):
    """Plain gradient descent: direction = g.

    Examples
    --------
    >>> from gdfast.optimizers import GD
    >>> GD().move(2.0, 0.0, 0.0, (1.0, 1.0))
    (2.0, 0.0, 0.0)
    """

    def move(self, gradient: float, first: float, second: float, corrections: Pair) -> Move:
        return gradient, first, second


@dataclass(frozen=True)
class Momentum(Optimizer):
    """The heavy ball: v = momentum v + g; direction = v.

    Parameters
    ----------
    momentum : float, default=0.9
        The share of the velocity v that each update keeps, from 0 to below 1.

    Examples
    --------
    >>> from gdfast.optimizers import Momentum
    >>> Momentum(momentum=0.5).move(2.0, 2.0, 0.0, (1.0, 1.0))
    (3.0, 3.0, 0.0)
    """

    momentum: float = 0.9

    def __post_init__(self) -> None:
        check_number("momentum", self.momentum, high=1.0)

    def move(self, gradient: float, first: float, second: float, corrections: Pair) -> Move:
        velocity = self.momentum * first + gradient
        return velocity, velocity, second

    def gain(self, second: float, corrections: Pair) -> float:
        return 1.0 / (1.0 - self.momentum)


@dataclass(frozen=True)
class Nesterov(Momentum):
    """Momentum that looks ahead: v = momentum v + g; direction = g + momentum v.

    Parameters
    ----------
    momentum : float, default=0.9
        As for `Momentum`.

    Examples
    --------
    >>> from gdfast.optimizers import Nesterov
    >>> Nesterov(momentum=0.5).move(2.0, 2.0, 0.0, (1.0, 1.0))
    (3.5, 3.0, 0.0)
    """

    def move(self, gradient: float, first: float, second: float, corrections: Pair) -> Move:
        velocity = self.momentum * first + gradient
        return gradient + self.momentum * velocity, velocity, second


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """s = s + g^2; direction = g / (sqrt(s) + eps)

    Parameters
    ----------
    eps : float, default=1e-10
        A positive number that keeps the divisor above zero.

    Examples
    --------
    >>> from gdfast.optimizers import Adagrad
    >>> direction, _, s = Adagrad().move(3.0, 0.0, 16.0, (1.0, 1.0))
    >>> round(direction, 6), s
    (0.6, 25.0)
    """

    eps: float = 1e-10
    adaptive = True

    def __post_init__(self) -> None:
        check_number("eps", self.eps, ends="()")

    def move(self, gradient: float, first: float, second: float, corrections: Pair) -> Move:
        second += gradient * gradient
        return gradient * self.gain(second, corrections), first, second

    def gain(self, second: float, corrections: Pair) -> float:
        return 1.0 / (math.sqrt(second) + self.eps)


@dataclass(frozen=True)
class RMSprop(Optimizer):
    """s = alpha s + (1 - alpha) g^2; direction = g / (sqrt(s) + eps)

    Parameters
    ----------
    alpha : float, default=0.99
        The share of s that each update keeps, from 0 to below 1.
    eps : float, default=1e-08
        A positive number that keeps the divisor above zero.

    Examples
    --------
    >>> from gdfast.optimizers import RMSprop
    >>> direction, _, s = RMSprop(alpha=0.75).move(4.0, 0.0, 0.0, (1.0, 1.0))
    >>> round(direction, 6), s
    (2.0, 4.0)
    """

    alpha: float = 0.99
    eps: float = 1e-8
    adaptive = True

    def __post_init__(self) -> None:
        check_number("alpha", self.alpha, high=1.0)
        check_number("eps", self.eps, ends="()")

    def move(self, gradient: float, first: float, second: float, corrections: Pair) -> Move:
        second = self.alpha * second + (1.0 - self.alpha) * gradient * gradient
        return gradient * self.gain(second, corrections), first, second

    def gain(self, second: float, corrections: Pair) -> float:
        return 1.0 / (math.sqrt(second) + self.eps)


@dataclass(frozen=True)
class Adam(Optimizer):
    """v and s average g and g^2; direction = v / (sqrt(s) + eps), both corrected for bias.

    Parameters
    ----------
    beta1 : float, default=0.9
        The share of v that each update keeps, from 0 to below 1.
    beta2 : float, default=0.999
        The same for s.
    eps : float, default=1e-08
        A positive number that keeps the divisor above zero.

    Examples
    --------
    >>> from gdfast.optimizers import Adam
    >>> rule = Adam()
    >>> round(rule.move(250.0, 0.0, 0.0, rule.corrections(1))[0], 6)  # Whatever g's size.
    1.0
    """

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    adaptive = True

    def __post_init__(self) -> None:
        check_number("beta1", self.beta1, high=1.0)
        check_number("beta2", self.beta2, high=1.0)
        check_number("eps", self.eps, ends="()")

    def corrections(self, step: int) -> Pair:
        t = float(step)
        return 1.0 / (1.0 - self.beta1**t), 1.0 / math.sqrt(1.0 - self.beta2**t)

    def move(self, gradient: float, first: float, second: float, corrections: Pair) -> Move:
        first = self.beta1 * first + (1.0 - self.beta1) * gradient
        second = self.beta2 * second + (1.0 - self.beta2) * gradient * gradient
        return first * corrections[0] * self.gain(second, corrections), first, second

    def gain(self, second: float, corrections: Pair) -> float:
        return 1.0 / (math.sqrt(second) * corrections[1] + self.eps)


BY_NAME: dict[str, Optimizer] = {
    "auto": GD(),
    "gd": GD(),
    "momentum": Momentum(),
    "nesterov": Nesterov(),
    "adagrad": Adagrad(),
    "rmsprop": RMSprop(),
    "adam": Adam(),
}


def resolve(optimizer: str | Optimizer) -> Optimizer:
    """Find the rule that an `optimizer` argument stands for, once there is a step to take.

    Parameters
    ----------
    optimizer : str or Optimizer
        A name, which stands for its class with the default constants, or a rule. "auto" is "gd".

    Returns
    -------
    Optimizer
        The argument itself, unless it is a name.

    Examples
    --------
    >>> from gdfast.optimizers import resolve
    >>> resolve("nesterov")
    Nesterov(momentum=0.9)
    """
    if isinstance(optimizer, Optimizer):
        return optimizer
    return check_choice("optimizer", optimizer, BY_NAME)
