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
    """An update rule. Subclasses are frozen dataclasses whose fields are numbers."""

    #: The direction is divided by the gradient's size, so the rate is a distance.
    adaptive: ClassVar[bool] = False

    @abstractmethod
    def move(self, gradient: float, first: float, second: float, corrections: Pair) -> Move:
        """The direction for one parameter, and its new state."""

    def corrections(self, step: int) -> Pair:
        """Numbers that all parameters share at update `step`, counted from 1."""
        return 1.0, 1.0

    def gain(self, second: float, corrections: Pair) -> float:
        """The direction that a steady gradient of 1 leads to. It scales the L1 threshold."""
        return 1.0


@dataclass(frozen=True)
class GD(Optimizer):
    """direction = g"""

    def move(self, gradient: float, first: float, second: float, corrections: Pair) -> Move:
        return gradient, first, second


@dataclass(frozen=True)
class Momentum(Optimizer):
    """v = momentum v + g; direction = v"""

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
    """v = momentum v + g; direction = g + momentum v"""

    def move(self, gradient: float, first: float, second: float, corrections: Pair) -> Move:
        velocity = self.momentum * first + gradient
        return gradient + self.momentum * velocity, velocity, second


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """s = s + g^2; direction = g / (sqrt(s) + eps)"""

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
    """s = alpha s + (1 - alpha) g^2; direction = g / (sqrt(s) + eps)"""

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
    """v and s average g and g^2; direction = v / (sqrt(s) + eps), both corrected for bias."""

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
    """The rule that an `optimizer` argument stands for, once there is a step to take."""
    if isinstance(optimizer, Optimizer):
        return optimizer
    return check_choice("optimizer", optimizer, BY_NAME)
