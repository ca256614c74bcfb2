"""The record of a run, and the user's reasons to stop it. Every solver reports here."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from gdfast.arrays import Array

StopReason = Literal[
    "tol", "max_iter", "target_loss", "step_tol", "callback", "no_finite_optimum", "stalled"
]

#: Called with the epoch (from 1), the objective and the parameters. True stops the run.
Observer = Callable[[int, float, Array], bool]


class Solution(NamedTuple):
    theta: Array
    objective: float
    stop_reason: StopReason
    converged: bool
    #: Why the optimum that the user is owed was not reached.
    complaint: str | None = None


@dataclass
class Monitor:
    max_iter: int
    target_loss: float | None = None
    step_tol: float | None = None
    observer: Observer | None = None

    n_iter: int = field(default=0, init=False)
    _history: list[Array] = field(default_factory=list, init=False)

    @property
    def history(self) -> Array:
        return np.concatenate([np.empty(0), *self._history])

    @property
    def epochs_left(self) -> int:
        return self.max_iter - self.n_iter

    def epochs_ahead(self) -> int:
        """How many epochs may run before the next is recorded."""
        return 1 if self.observer else self.epochs_left

    @property
    def watches_parameters(self) -> bool:
        return self.observer is not None or self.step_tol is not None

    def nested(self) -> "Monitor":
        """For the steps within one epoch, which the user does not see."""
        return Monitor(self.max_iter)

    def restart(self) -> None:
        self.n_iter, self._history = 0, []

    def record(self, objective: float, before: Array, after: Array) -> StopReason | None:
        """Note one epoch, which moved the parameters from `before` to `after`."""
        return self.record_many(np.array([objective]), before, after[None])[1]

    def record_many(
        self, objectives: Array, before: Array, thetas: Array
    ) -> tuple[int, StopReason | None]:
        """Note epochs up to the first that ends the run. Return how many count, and the reason.

        With an observer, epochs must come one at a time.
        """
        rules: list[tuple[StopReason, Array]] = []
        if self.target_loss is not None:
            rules.append(("target_loss", objectives <= self.target_loss))
        if self.step_tol is not None:
            moves = np.diff(thetas, axis=0, prepend=before[None]).reshape(len(thetas), -1)
            rules.append(("step_tol", np.abs(moves).max(axis=1) <= self.step_tol))
        stops = [(int(np.argmax(met)) + 1, reason) for reason, met in rules if met.any()]
        count, reason = min(stops, key=lambda stop: stop[0]) if stops else (len(objectives), None)

        self._history.append(objectives[:count])
        self.n_iter += count
        if self.observer and self.observer(self.n_iter, float(objectives[0]), thetas[0]):
            reason = reason or "callback"
        return count, reason or ("max_iter" if self.n_iter >= self.max_iter else None)
