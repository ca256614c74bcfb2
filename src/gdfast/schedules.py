"""Learning rates as formulas of the updates and the epochs completed so far, both from 0."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from gdfast.errors import check_count, check_number
from gdfast.jit.elementary import exp, log

__all__ = ["Constant", "Cosine", "Exponential", "InverseScaling", "Schedule", "Step", "resolve"]


@dataclass(frozen=True)
class Schedule(ABC):
    """A learning rate. Subclasses are frozen dataclasses of numbers, and give `rate`.

    Parameters
    ----------
    initial : float
        The first rate, which must be positive and finite.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> from gdfast.schedules import Schedule
    >>> @dataclass(frozen=True)
    ... class Harmonic(Schedule):
    ...     def rate(self, step, epoch):
    ...         return self.initial / (1 + epoch)
    >>> Harmonic(1.0).rate(300, 3)
    0.25
    """

    initial: float

    def __post_init__(self) -> None:
        check_number("learning_rate", self.initial, ends="()")

    @abstractmethod
    def rate(self, step: float, epoch: float) -> float:
        """Compute the learning rate for one update.

        Parameters
        ----------
        step, epoch : float
            The updates and the whole epochs that came before it.

        Returns
        -------
        float
            The formula in the class's description.

        Examples
        --------
        >>> from gdfast.schedules import Exponential
        >>> Exponential(1.0, decay=0.5).rate(step=200, epoch=2)
        0.25
        """


@dataclass(frozen=True)
class Constant(Schedule):
    """The same rate throughout, which is what a number as `learning_rate` means.

    Parameters
    ----------
    initial : float
        The rate.

    Examples
    --------
    >>> from gdfast.schedules import Constant
    >>> Constant(0.1).rate(500, 5)
    0.1
    """

    def rate(self, step: float, epoch: float) -> float:
        return self.initial


@dataclass(frozen=True)
class InverseScaling(Schedule):
    """initial / (offset + step)^power, which changes at every update.

    Parameters
    ----------
    initial : float
        The first rate, if `offset` is 1.
    power : float, default=0.25
        How fast the rate falls.
    offset : float, default=1.0
        A positive head start on the count of updates, which flattens the early fall.

    Examples
    --------
    >>> from gdfast.schedules import InverseScaling
    >>> round(InverseScaling(1.0, power=0.5).rate(99, 0), 6)
    0.1
    """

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
    """initial * decay^epoch

    Parameters
    ----------
    initial : float
        The first rate.
    decay : float, default=0.95
        The factor after each epoch, above 0 and at most 1.

    Examples
    --------
    >>> from gdfast.schedules import Exponential
    >>> [Exponential(1.0, decay=0.5).rate(0, epoch) for epoch in range(3)]
    [1.0, 0.5, 0.25]
    """

    decay: float = 0.95

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("decay", self.decay, high=1.0, ends="(]")

    def rate(self, step: float, epoch: float) -> float:
        return self.initial * self.decay**epoch


@dataclass(frozen=True)
class Step(Schedule):
    """initial * decay^floor(epoch / every)

    Parameters
    ----------
    initial : float
        The first rate.
    every : int
        The epochs between two drops.
    decay : float, default=0.1
        The factor at each drop, above 0 and at most 1.

    Examples
    --------
    >>> from gdfast.schedules import Step
    >>> [Step(1.0, every=2).rate(0, epoch) for epoch in range(4)]
    [1.0, 1.0, 0.1, 0.1]
    """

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
    """Half a cosine wave from initial down to final over `epochs`, and final from then on.

    Parameters
    ----------
    initial : float
        The first rate.
    epochs : int
        The length of the fall.
    final : float, default=0.0
        The last rate, from 0 to `initial`.

    Examples
    --------
    >>> from gdfast.schedules import Cosine
    >>> [Cosine(1.0, epochs=2).rate(0, epoch) for epoch in range(4)]
    [1.0, 0.5, 0.0, 0.0]
    """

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
    """Find the schedule that a `learning_rate` argument stands for.

    Parameters
    ----------
    learning_rate : float or Schedule
        A number stands for `Constant`.

    Returns
    -------
    Schedule
        The argument itself, unless it is a number.

    Examples
    --------
    >>> from gdfast.schedules import resolve
    >>> resolve(0.1)
    Constant(initial=0.1)
    """
    return learning_rate if isinstance(learning_rate, Schedule) else Constant(learning_rate)
