"""`minimize`: the update rules, schedules and stopping rules on any function."""

import math
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from gdfast import optimizers, schedules
from gdfast.arrays import Array, inner
from gdfast.backends.descent import Descent, Epochs
from gdfast.errors import check_number
from gdfast.kernels.update import update_once
from gdfast.loading import inputs
from gdfast.losses import BaseLoss
from gdfast.optimizers import Optimizer
from gdfast.penalty import Penalty
from gdfast.progress import monitoring
from gdfast.result import MinimizeResult, MinimizeState
from gdfast.schedules import Schedule
from gdfast.solvers import explicit
from gdfast.solvers.automatic import DEFAULT_TOL

ValueAndGradient = Callable[[Any], tuple[Any, Any]]
_BURST_ENTRIES, _BURST_SECONDS = 1 << 16, 1e-3
_NUDGE = 1e-4
_POWER_ITERATIONS = 10


def minimize(
    value_and_grad: ValueAndGradient,
    x0: Any,
    *,
    optimizer: str | Optimizer = "auto",
    learning_rate: float | Schedule | None = None,
    max_iter: int = 1000,
    tol: float | None = DEFAULT_TOL,
    target_loss: float | None = None,
    step_tol: float | None = None,
    callback: Callable[[MinimizeState], Any] | None = None,
    verbose: bool = False,
) -> MinimizeResult:
    """Descend on a function that returns its value and its gradient at an array shaped like `x0`.

    The other arguments are `fit`'s, and an epoch is one step. Without a `learning_rate`, the step
    comes from the curvature at `x0`, which suits functions that curve no more sharply elsewhere.
    """
    x0 = inputs.as_numbers("x0", x0)
    if not x0.size:
        raise ValueError("x0 is empty")
    theta = np.append(inputs.as_parameters("x0", x0.ravel(), (x0.size,)), 0.0)[None]
    rule = optimizers.resolve(optimizer)
    schedule = schedules.resolve(1.0 if learning_rate is None else learning_rate)
    tol = None if tol is None else check_number("tol", tol)
    descent = Descent(BaseLoss(), Penalty(), False, rule, schedule, theta)
    run = _FunctionRun(value_and_grad, x0.shape, descent)

    def state(epoch: int, objective: float, theta: Array) -> MinimizeState:
        return MinimizeState(epoch, objective, run.point(theta))

    with monitoring(max_iter, target_loss, step_tol, callback, verbose, state) as monitor:
        if learning_rate is None:
            descent.schedule = run.derived_schedule(max_iter)
        with np.errstate(over="ignore", invalid="ignore"):
            solution = explicit.solve(run, tol, monitor)
    return MinimizeResult(
        x=run.point(solution.theta),
        objective=solution.objective,
        history=monitor.history,
        n_iter=monitor.n_iter,
        converged=solution.converged,
        stop_reason=solution.stop_reason,
    )


class _FunctionRun(explicit.Run):
    """The function's argument is held as one output's coefficients, without an intercept."""

    def __init__(
        self, function: ValueAndGradient, shape: tuple[int, ...], descent: Descent
    ) -> None:
        super().__init__(descent)
        self._function, self._shape = function, shape
        self._gradient = np.zeros_like(descent.theta)

    def point(self, theta: Array) -> Array:
        return theta[0, :-1].reshape(self._shape).copy()

    def evaluate(self, theta: Array, gradient: Array) -> float:
        returned = self._function(self.point(theta))
        try:
            value, slopes = returned
            value = value if isinstance(value, float) else float(np.asarray(value).item())
        except (TypeError, ValueError):
            raise TypeError("value_and_grad must return one number and its gradient") from None
        slopes = np.asarray(slopes)
        if slopes.shape != self._shape and not slopes.size == gradient.size - 1 == 1:
            raise ValueError(f"the gradient has shape {slopes.shape} but x0 has {self._shape}")
        gradient[0, :-1] = slopes.ravel()
        return value

    def epochs(self, limit: int) -> Epochs:
        """Steps of a cheap function run in bursts, whose checks then cost little."""
        descent, theta = self.descent, self.descent.theta
        rates = descent.rates(min(limit, max(_BURST_ENTRIES // theta.size, 1)), 1)[:, 0].tolist()
        gradient, thetas = self._gradient, np.empty((len(rates), *theta.shape))
        values: list[float] = []
        fixed = descent.update, theta, gradient, descent.state
        update = update_once.specialised(*fixed, 1, 1.0, 1.0)
        deadline = time.perf_counter() + _BURST_SECONDS
        for rate in rates:
            try:
                value = self.evaluate(theta, gradient)
            except OverflowError:  # Python's own floats raise where NumPy's give infinity.
                value = math.inf
            descent.steps_done = descent.epochs_done = descent.steps_done + 1
            update(*fixed, descent.steps_done, rate, 1.0)
            thetas[len(values)] = theta
            values.append(value)
            if not math.isfinite(value) or time.perf_counter() > deadline:
                break
        return Epochs(np.array(values), thetas[: len(values)])

    def gradient(self, theta: Array) -> Array:
        """NaN where the value is not finite."""
        gradient = np.zeros_like(theta)
        return gradient if math.isfinite(self.evaluate(theta, gradient)) else gradient * np.nan

    @cached_property
    def scale(self) -> float:
        """A function may be zero at its start. Its first step shows how much it changes."""
        gradient, rate = self.gradient(self.start), self.descent.schedule.initial
        change = (
            np.abs(gradient).sum() if self.descent.optimizer.adaptive else inner(gradient, gradient)
        )
        return max(abs(self.untrained), rate * float(change))

    def objective(self, theta: Array) -> float:
        return float(self.evaluate(theta, np.zeros_like(theta)))

    def stable_step(self) -> float | None:
        """The reciprocal of the sharpest curvature at the start."""
        origin = self.gradient(self.start)
        if not np.isfinite(origin).all():
            raise ValueError("value_and_grad returns NaN or infinity at x0")
        nudge = _NUDGE * max(float(np.abs(self.start).max()), 1.0)
        direction = np.random.default_rng(0).normal(size=origin.shape)
        direction[0, -1] = 0.0
        for _ in range(_POWER_ITERATIONS):
            moved = self.start + direction * (nudge / np.linalg.norm(direction))
            direction = (self.gradient(moved) - origin) / nudge
            if not 0 < np.linalg.norm(direction) < np.inf:
                return None
        step = 1.0 / float(np.linalg.norm(direction))
        # A step that blew up although it suits the start met sharper curvature somewhere else.
        return step if step < self.descent.schedule.initial or not self.descent.steps_done else None

    def derived_schedule(self, max_iter: int) -> Schedule:
        if (step := self.stable_step()) is None:
            raise ValueError("the function shows no curvature at x0; give a learning_rate")
        if not self.descent.optimizer.adaptive:
            return schedules.Constant(step)
        # Their rate is a distance: that of a plain step, decaying so that the run can settle.
        distance = step * float(np.abs(self.gradient(self.start)).max())
        return schedules.Cosine(distance or step, max_iter)
