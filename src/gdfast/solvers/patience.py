"""scikit-learn's stopping rule: so many epochs in a row that fail to beat the best by `tol`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from gdfast.arrays import Array
from gdfast.solvers.monitor import Monitor, StopReason


@dataclass
class PatientMonitor(Monitor):
    tol: float | None = None
    patience: int = 5
    #: Judges the parameters in place of the running objective. Higher is better.
    score: Callable[[Array], float] | None = None
    #: Called when patience runs out. True grants as many epochs again.
    reprieve: Callable[[], bool] | None = None
    #: Epochs that may run past the last one, to be dropped. Short ones are cheaper in bulk.
    overrun: int = 0

    _best: float = field(default=math.inf, init=False)
    _no_change: int = field(default=0, init=False)

    def epochs_ahead(self) -> int:
        if self.tol is None:
            return super().epochs_ahead()
        return min(self.patience - self._no_change + self.overrun, super().epochs_ahead())

    def restart(self) -> None:
        super().restart()
        self._best, self._no_change = math.inf, 0

    def record_many(
        self, objectives: Array, before: Array, thetas: Array
    ) -> tuple[int, StopReason | None]:
        for count, (objective, theta) in enumerate(zip(objectives, thetas, strict=True), 1):
            if self._gives_up(objective, theta):
                super().record_many(objectives[:count], before, thetas[:count])
                return count, "callback"
        return super().record_many(objectives, before, thetas)

    def _gives_up(self, objective: float, theta: Array) -> bool:
        if self.tol is None:
            return False
        value = -self.score(theta) if self.score else objective
        self._no_change = self._no_change + 1 if value > self._best - self.tol else 0
        self._best = min(self._best, value)
        if self._no_change >= self.patience and self.reprieve and self.reprieve():
            self._no_change = 0
        return self._no_change >= self.patience
