"""Learning rates as formulas of the updates and the epochs completed so far, both from 0."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from gdfast.errors import check_count, check_number
from gdfast.jit.elementary import exp, log

__all__ = ["Constant", "Cosine", "Exponential", "InverseScaling", "Schedule", "Step", "resolve"]


@dataclass(frozen=True)
class Schedule(ABC):
    """A learning rate that starts at `initial`. Subclasses are frozen dataclasses of numbers."""

    initial: float

    def __post_init__(self) -> None:
        check_number("learning_rate", self.initial, ends="()")

    @abstractmethod
    def rate(self, step: float, epoch: float) -> float:
        """The rate for the update that follows `step` updates and `epoch` whole epochs."""


@dataclass(frozen=True)
class Constant(Schedule):
    """initial"""

    def rate(self, step: float, epoch: float) -> float:
        return self.initial


@dataclass(frozen=True)
class InverseScaling(Schedule):
    """initial / (offset + step)^power, which changes at every update."""

    power: float = 0.25
    offset: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("power", self.power, low=-math.inf, ends="()")
        check_number("offset", self.offset, ends="()")

    def rate(self, step: float, epoch: float) -> float:
        return self.initial * exp(-self.power * log(self.offset + step))


@dataclass(frozen=True)
class Exponential(Schedule):
    """initial * decay^epoch"""

    decay: float = 0.95

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("decay", self.decay, high=1.0, ends="(]")

    def rate(self, step: float, epoch: float) -> float:
        return self.initial * self.decay**epoch


@dataclass(frozen=True)
class Step(Schedule):
    """initial * decay^floor(epoch / every)"""

    every: int
    decay: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("every", self.every)
        check_number("decay", self.decay, high=1.0, ends="(]")

    def rate(self, step: float, epoch: float) -> float:
        return self.initial * self.decay ** (epoch // self.every)


@dataclass(frozen=True)
class Cosine(Schedule):
    """Half a cosine wave from initial down to final over `epochs`, and final from then on."""

    epochs: int
    final: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("epochs", self.epochs)
        check_number("final", self.final, high=self.initial, ends="[]")

    def rate(self, step: float, epoch: float) -> float:
        wave = math.cos(math.pi * min(epoch / self.epochs, 1.0))
        return self.final + 0.5 * (self.initial - self.final) * (1.0 + wave)


def resolve(learning_rate: float | Schedule) -> Schedule:
    """The schedule that a `learning_rate` argument stands for."""
    return learning_rate if isinstance(learning_rate, Schedule) else Constant(learning_rate)
