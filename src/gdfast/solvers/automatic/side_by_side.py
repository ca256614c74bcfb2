"""Several models that share their epochs, while each stops by itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from gdfast.arrays import Array
from gdfast.backends import fold
from gdfast.solvers.automatic.problem import Problem
from gdfast.solvers.monitor import Monitor, StopReason


class Part(ABC):
    """The descent for some consecutive outputs."""

    #: Centred parameters with a line for each output, their objective, and its gap.
    phi: Array
    value: float
    gap: float
    #: Why it has stopped, once it has.
    reason: StopReason | None = None

    @abstractmethod
    def advance(self) -> None:
        """Take one epoch."""


def descend(
    problem: Problem,
    parts: Sequence[Part],
    monitor: Monitor,
    objective: Callable[[Array], float] | None = None,
    n_threads: int = 1,
) -> tuple[Array, StopReason]:
    """Advance the parts until all have stopped, or the monitor stops them.

    `objective` is for parts that do not know their own values.
    """

    def advance(part: Part) -> None:
        with np.errstate(all="ignore"):
            part.advance()

    def parameters() -> Array:
        return (
            np.vstack([part.phi for part in parts])
            if len(parts) > 1
            else np.atleast_2d(parts[0].phi)
        )

    watched = monitor.watches_parameters or objective is not None
    phi = parameters() if watched else np.empty((0, 0))
    while True:
        running = [part for part in parts if part.reason is None]
        fold(lambda i, _: advance(running[i]), len(running), len(running), n_threads)  # noqa: B023
        before, phi = phi, parameters() if watched else phi
        value = objective(phi) if objective else sum(part.value for part in parts)
        reason = problem.record(monitor, value, before, phi)
        if all(part.reason for part in parts):
            reason = next((part.reason for part in parts if part.reason != "tol"), "tol")
        if reason:
            return phi if watched else parameters(), reason
