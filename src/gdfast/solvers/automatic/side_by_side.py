"""Several models that share their epochs, while each stops by itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from gdfast.arrays import Array
from gdfast.solvers.automatic.outcome import Algorithm, Outcome
from gdfast.solvers.automatic.problem import Point, Problem
from gdfast.solvers.monitor import Monitor, StopReason


class Part(ABC):
    """The descent for some consecutive outputs."""

    #: Centred parameters, a line for each output, and how far above its optimum they are.
    phi: Array
    gap: float
    #: Why it has stopped, once it has.
    reason: StopReason | None = None

    @abstractmethod
    def advance(self) -> None:
        """Take one epoch."""


def descend(
    algorithm: Algorithm,
    problem: Problem,
    parts: Sequence[Part],
    evaluate: Callable[[Array], Point],
    monitor: Monitor,
) -> Outcome:
    """Advance the parts until all have stopped, or the monitor stops them."""
    phi = np.vstack([part.phi for part in parts])
    while True:
        for part in parts:
            if part.reason is None:
                part.advance()
        before, phi = phi, np.vstack([part.phi for part in parts])
        point = evaluate(phi)
        reason = problem.record(monitor, point.value, before, phi)
        if all(part.reason for part in parts):
            reason = next((part.reason for part in parts if part.reason != "tol"), "tol")
        if reason:
            return Outcome(algorithm, point, reason, sum(part.gap for part in parts))
