"""`minimize`: the update rules, schedules and stopping rules on any function."""

import itertools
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
from gdfast.kernels.update import FREE_RULES, update_freely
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
_DIFFERENCE_STEP = 1e-4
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
    """Descend on any function, with `fit`'s update rules, schedules and stopping rules.

    An epoch is one step.

    Parameters
    ----------
    value_and_grad : callable
        Takes a float64 array shaped like `x0`, which it may keep or change. Returns the function's
        value there, and its gradient in the same shape.
    x0 : float or array of any shape
        The starting point, which is not modified.
    optimizer : str or Optimizer, default="auto"
        A rule from `gdfast.optimizers`, or its name. "auto" is "gd".
    learning_rate : float, Schedule or None, default=None
        None takes the step from the curvature at `x0`, which suits functions that curve no more
        sharply elsewhere.
    max_iter : int, default=1000
        The most steps.
    tol : float or None, default=1e-09
        As for `fit` with a named step.
    target_loss, step_tol : float or None, default=None
        As for `fit`.
    callback : callable or None, default=None
        Called with a `MinimizeState` after each step. A true result stops the run.
    verbose : bool, default=False
        As for `fit`.

    Returns
    -------
    MinimizeResult
        The last point as `x`, shaped like `x0`, with the record of the run.

    Raises
    ------
    DivergenceError
        If the run blows up.

    Examples
    --------
    >>> import gdfast
    >>> def bowl(x):
    ...     return ((x - 3) ** 2).sum(), 2 * (x - 3)
    >>> result = gdfast.minimize(bowl, [0, 0], learning_rate=0.1)
    >>> result.x.round(9), result.converged
    (array([3., 3.]), True)
    """
    x0 = inputs.as_numbers("x0", x0)
    if not x0.size:
        raise ValueError("x0 is empty")
    theta = inputs.as_parameters("x0", x0.ravel(), (1, x0.size))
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
        self._rule = FREE_RULES.bind(descent.optimizer)
        self._x = self.point(descent.theta)  # The function may keep or change what it is given.
        # Fresh memory costs more than a step, so bursts take turns with two arrays.
        burst = max(_BURST_ENTRIES // descent.theta.size, 1)
        self._records = itertools.cycle(np.empty((2, burst, descent.theta.size)))

    def point(self, theta: Array) -> Array:
        return theta.reshape(self._shape).copy()

    def evaluate(self, x: Array) -> tuple[float, Array]:
        """The value and the flat gradient, which the function's next call may overwrite."""
        returned = self._function(x)
        try:
            value, slopes = returned
            value = value if isinstance(value, float) else float(np.asarray(value).item())
            slopes = np.asarray(slopes, np.float64)
        except (TypeError, ValueError):
            raise TypeError("value_and_grad must return one number and its gradient") from None
        if slopes.shape != self._shape and not slopes.size == self.start.size == 1:
            raise ValueError(f"the gradient has shape {slopes.shape} but x0 has {self._shape}")
        return value, slopes.ravel()

    def epochs(self, limit: int) -> Epochs:
        """Steps of a cheap function run in bursts, whose checks then cost little."""
        descent, before = self.descent, self.descent.theta[0]
        thetas, fixed = next(self._records)[:limit], (self._rule, descent.state)
        rates = descent.rates(len(thetas), 1)[:, 0].tolist()
        values: list[float] = []
        update = update_freely.specialised(*fixed, before, before, before, self._x, 1, 1.0)
        deadline = time.perf_counter() + _BURST_SECONDS
        for step, (rate, after) in enumerate(zip(rates, thetas, strict=True), descent.steps_done):
            try:
                value, gradient = self.evaluate(self._x)
            except OverflowError:  # Python's own floats raise where NumPy's give infinity.
                value, gradient = math.inf, np.zeros_like(before)
            del self._x  # Lets the allocator hand the same memory back.
            self._x = np.empty(self._shape)
            update(*fixed, before, gradient, after, self._x, step + 1, rate)
            before = after
            values.append(value)
            if not math.isfinite(value) or time.perf_counter() > deadline:
                break
        if descent.steps_done == 0:
            self.untrained = values[0]
        descent.theta = before[None]
        descent.steps_done = descent.epochs_done = descent.steps_done + len(values)
        return Epochs(np.array(values), thetas[: len(values), None])

    def gradient(self, theta: Array) -> Array:
        """NaN where the value is not finite."""
        value, gradient = self.evaluate(self.point(theta))
        return gradient[None] * (1.0 if math.isfinite(value) else math.nan)

    @cached_property
    def scale(self) -> float:
        """A function may be zero at its start. Its first step shows how much it changes."""
        gradient, rate = self.gradient(self.start), self.descent.schedule.initial
        change = (
            np.abs(gradient).sum() if self.descent.optimizer.adaptive else inner(gradient, gradient)
        )
        return max(abs(self.untrained), rate * float(change))

    def objective(self, theta: Array) -> float:
        return float(self.evaluate(self.point(theta))[0])

    def stable_step(self) -> float | None:
        """The reciprocal of the sharpest curvature at the start."""
        origin = self.gradient(self.start)
        if not np.isfinite(origin).all():
            raise ValueError("value_and_grad returns NaN or infinity at x0")
        spacing = _DIFFERENCE_STEP * max(float(np.abs(self.start).max()), 1.0)
        direction = np.random.default_rng(0).normal(size=origin.shape)
        for _ in range(_POWER_ITERATIONS):
            moved = self.start + direction * (spacing / np.linalg.norm(direction))
            direction = (self.gradient(moved) - origin) / spacing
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
