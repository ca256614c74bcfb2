"""The epoch loop for a given step: when it has settled, and when it has blown up."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from gdfast.arrays import EPSILON, Array
from gdfast.backends import Descent, Epochs, Rows
from gdfast.errors import DivergenceError
from gdfast.optimizers import GD
from gdfast.solvers.monitor import Monitor, Solution
from gdfast.solvers.stable_step import stable_step

_FIRST_BURST, _BURST_GROWTH = 32, 4
#: Rises, as multiples of the objective before any training: no run comes back from the first, and
#: a run that can run away has done so if it ends above the second.
_CERTAIN_DIVERGENCE, _LIKELY_DIVERGENCE = 1e15, 100.0
_RISING_EPOCHS = 5
_FEW_ROWS = 256
_LEAST_RISE = 1e-9  # Of the objective. A smaller one may be rounding.


class Run(ABC):
    """Something to descend on."""

    def __init__(self, descent: Descent) -> None:
        self.descent = descent
        self.start = descent.theta.copy()

    @abstractmethod
    def epochs(self, limit: int) -> Epochs:
        """Advance by at least one epoch and at most `limit`."""

    @abstractmethod
    def objective(self, theta: Array) -> float:
        """The exact objective. NaN if anything about it is not finite."""

    @abstractmethod
    def stable_step(self) -> float | None:
        """A learning rate to suggest after a blow-up."""

    @cached_property
    def untrained(self) -> float:
        """The objective before any training."""
        return self.objective(self.start)

    @property
    def scale(self) -> float:
        """The size against which a rise above `untrained` is judged."""
        return abs(self.untrained)

    def plainly_trained(self, objective: float) -> bool:
        """A cheap test that saves working out `untrained`."""
        return False

    def diverged(self, epoch: int) -> DivergenceError:
        step = self.stable_step()
        step = step and min(step, self.descent.schedule.initial / 2)
        advice = "a smaller learning_rate" if step is None else f"learning_rate={step:.3g}"
        return DivergenceError(
            f"the run diverged at epoch {epoch} with learning_rate="
            f"{self.descent.schedule.initial:g}; {advice} would be stable",
            epoch,
            step,
        )


class RowsRun(Run):
    def __init__(self, rows: Rows, descent: Descent) -> None:
        super().__init__(descent)
        self.rows = rows

    def epochs(self, limit: int) -> Epochs:
        return self.rows.epochs(self.descent, limit)

    def objective(self, theta: Array) -> float:
        sums = self.rows.sums(self.descent.loss, theta)
        value = sums.loss / self.rows.weights.total + self.descent.penalty.value(theta)
        return value if np.isfinite(sums.gradient).all() else np.nan

    @cached_property
    def untrained(self) -> float:
        # A start near the optimum must not make ordinary noise look like a blow-up.
        at_zero = self.objective(np.zeros_like(self.start))
        return max(at_zero, self.objective(self.start)) if self.start.any() else at_zero

    def plainly_trained(self, objective: float) -> bool:
        if self.rows.weights.n_rows <= _FEW_ROWS:
            return False
        few = self.rows.sample(_FEW_ROWS)
        return objective <= few.sums(self.descent.loss, 0 * self.start).loss / few.weights.total

    def stable_step(self) -> float:
        return stable_step(self.rows, self.descent, self.start)

    def diverged(self, epoch: int) -> DivergenceError:
        self.rows.check_finite()  # Bad data looks just like a blow-up.
        return super().diverged(epoch)


def solve(run: Run, tol: float | None, monitor: Monitor) -> Solution:
    """Run epochs until the monitor stops them, or the objective changes by under `tol` of itself.

    Short epochs run in growing bursts, and those after the one that stops the run are dropped.
    """
    theta, recent, burst, reason = run.start, np.empty(0), _FIRST_BURST, None
    first = None
    while reason is None:
        objectives, thetas = run.epochs(min(burst, monitor.epochs_ahead()))
        burst *= _BURST_GROWTH
        first = objectives[0] if first is None else first

        stable = _count_stable(run, objectives, thetas, first)
        if stable == 0:
            raise run.diverged(monitor.n_iter + 1)
        settled = _count_until_settled(recent[-2:], objectives[:stable], tol, first)
        count, reason = monitor.record_many(
            objectives[: settled or stable], theta, thetas[: settled or stable]
        )
        if count == settled and reason in (None, "max_iter"):
            reason = "tol"
        if reason is None and stable < len(objectives):
            raise run.diverged(monitor.n_iter + 1)
        theta = thetas[count - 1]
        recent = np.concatenate([recent, objectives[:count]])[-_RISING_EPOCHS:]

    theta = theta.copy()
    objective = run.objective(theta)
    if _ended_badly(run, objective, recent):
        raise run.diverged(monitor.n_iter)
    return Solution(theta, objective, reason, reason in ("tol", "target_loss", "step_tol"))


def _count_stable(run: Run, objectives: Array, thetas: Array, first: float) -> int:
    """How many epochs come before the first that blew up."""
    stable = np.isfinite(objectives) & np.isfinite(thetas).reshape(len(thetas), -1).all(axis=1)
    if (objectives > _CERTAIN_DIVERGENCE * abs(first)).any() and run.scale > 0:
        stable &= objectives - run.untrained <= _CERTAIN_DIVERGENCE * run.scale
    return len(stable) if stable.all() else int(np.argmin(stable))


def _count_until_settled(
    earlier: Array, objectives: Array, tol: float | None, first: float
) -> int | None:
    """Two small changes in a row count; one alone may be the turning point of a swing."""
    if tol is None:
        return None
    values = np.concatenate([earlier, objectives])
    # An objective that falls to zero never settles relative to itself.
    small = np.abs(np.diff(values)) <= tol * np.maximum(np.abs(values[1:]), EPSILON * abs(first))
    twice = small[1:] & small[:-1]
    return int(np.argmax(twice)) + 3 - len(earlier) if twice.any() else None


def _ended_badly(run: Run, objective: float, recent: Array) -> bool:
    """A blow-up that `max_iter` cut short is still one."""
    if not np.isfinite(objective):
        return True
    descent = run.descent
    shrinks = descent.schedule.initial * np.max(descent.penalty.l2) < 2
    capped_loss = descent.loss.bounded_slope and shrinks
    capped = descent.optimizer.adaptive or capped_loss
    rises = np.diff([*recent, objective])
    rising = not capped and len(rises) == _RISING_EPOCHS and bool((rises > 0).all())
    # Plain batch descent never rises at a stable step. Momentum and noise do, for a while.
    monotone = type(descent.optimizer) is GD and descent.steps_done == descent.epochs_done
    if (
        rising
        and monotone
        and rises[-1] > max(rises[0], _LEAST_RISE * max(abs(objective), run.scale))
    ):
        return True
    if run.plainly_trained(objective) or objective <= run.untrained or run.scale == 0:
        return False
    limit = _CERTAIN_DIVERGENCE if capped else _LIKELY_DIVERGENCE
    return rising or objective - run.untrained > limit * run.scale
