"""A local model of the objective, which proposes a step and learns from the steps taken."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from gdfast.arrays import Array
from gdfast.solvers.automatic.problem import Point


class Step(NamedTuple):
    direction: Array
    gap: float  # The model's estimate of how much the objective can still fall.
    complete: bool = True  # Whether the direction leads all the way to the model's minimum.
    rounding: float = 0.0  # In `gap`, from terms of the matrix that cancel.


class Model(ABC):
    @abstractmethod
    def step(self, point: Point) -> Step: ...

    def learn(self, move: Array, gradient_change: Array) -> None:  # noqa: B027
        """A model that is renewed at each step, or never changes, has nothing to learn."""
