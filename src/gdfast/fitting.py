"""`fit` and `gradient`: argument checks, and the choice of solver."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gdfast import loading, losses, optimizers, schedules
from gdfast.arrays import Array
from gdfast.backends.descent import Descent
from gdfast.errors import ConvergenceWarning, check_count, check_number
from gdfast.loading import Dataset, column_penalties, inputs
from gdfast.losses import BaseLoss, Perceptron
from gdfast.optimizers import Optimizer
from gdfast.penalty import Penalty
from gdfast.progress import monitoring
from gdfast.result import FitResult, FitState, split
from gdfast.schedules import Schedule
from gdfast.solvers import automatic, derived, explicit
from gdfast.solvers.automatic import DEFAULT_TOL
from gdfast.solvers.automatic.problem import Problem
from gdfast.solvers.monitor import Monitor, Solution


def gradient(
    X: Any,
    y: Any,
    theta: Any,
    *,
    loss: str | BaseLoss = "squared_error",
    sample_weight: Any = None,
    offset: Any = None,
    n_jobs: int | None = None,
    device: str | None = None,
) -> Array:
    """The gradient of the weighted mean loss: X.T @ (X @ theta - y) / m by default, in one pass.

    `theta` is (columns,), or (outputs, columns) for several outputs; there is no intercept. The
    result has its shape, and is float32 only if X and `theta` both are.
    """
    loss = losses.resolve(loss)
    loading.check_pairing(X, y, sample_weight, offset)
    with np.errstate(all="ignore"):
        rows, n_outputs, *_ = loading.load(X, y, sample_weight, loss, n_jobs, device, offset=offset)
        theta = inputs.as_numbers("theta", theta)
        parameters = np.zeros((n_outputs, rows.n_columns + 1))
        parameters[:, :-1] = inputs.as_parameters("theta", theta, (n_outputs, rows.n_columns))
        result = rows.sums(loss, parameters).gradient[:, :-1] / rows.weights.total
        result = result.astype(np.result_type(rows.dtype, theta), copy=False)
    if not np.isfinite(result).all():
        rows.check_finite()
        raise OverflowError(f"the gradient overflows {result.dtype} at this theta")
    return result.reshape(theta.shape)


def fit(
    X: Any,
    y: Any,
    *,
    loss: str | BaseLoss = "squared_error",
    alpha: float = 0.0,
    l1_ratio: float = 0.0,
    penalty_factor: Any = None,
    bounds: Any = None,
    fit_intercept: bool = True,
    sample_weight: Any = None,
    offset: Any = None,
    learning_rate: float | Schedule | None = None,
    optimizer: str | Optimizer = "auto",
    batch_size: int | None = None,
    shuffle: bool = True,
    random_state: int | np.random.Generator | np.random.RandomState | None = None,
    max_iter: int = 1000,
    tol: float | None = DEFAULT_TOL,
    target_loss: float | None = None,
    step_tol: float | None = None,
    coef_init: Any = None,
    intercept_init: Any = None,
    callback: Callable[[FitState], Any] | None = None,
    verbose: bool = False,
    n_jobs: int | None = None,
    device: str | None = None,
) -> FitResult:
    """Minimise mean(loss) + alpha * (l1_ratio * |w|_1 + (1 - l1_ratio) / 2 * |w|_2^2).

    With a `learning_rate`, this runs exactly the textbook method that `optimizer` and `batch_size`
    name, and raises `DivergenceError` if that blows up. Without one it returns the optimum, on
    unscaled data too, or says why not in a `ConvergenceWarning`. docs/api.md lists every argument.
    """
    loss = losses.resolve(loss)
    penalty = Penalty.elastic_net(alpha, l1_ratio)
    method = Method.of(learning_rate, optimizer, batch_size, shuffle, random_state, tol)

    def state(epoch: int, objective: float, theta: Array) -> FitState:
        return FitState(epoch, objective, *split(theta))

    loading.check_pairing(X, y, sample_weight, offset)
    with np.errstate(all="ignore"):
        dataset = loading.load(X, y, sample_weight, loss, n_jobs, device, offset=offset)
    shape = (dataset.n_outputs, dataset.rows.n_columns)
    penalty = column_penalties.for_columns(
        penalty, penalty_factor, bounds, shape[1], dataset.columns
    )
    start = starting_point(shape, coef_init, intercept_init, fit_intercept)
    with monitoring(max_iter, target_loss, step_tol, callback, verbose, state) as monitor:
        solution = solve(dataset, loss, penalty, bool(fit_intercept), method, start, monitor)
    if solution.complaint:
        warnings.warn(solution.complaint, ConvergenceWarning, stacklevel=2)
    coef, intercept = split(solution.theta)
    return FitResult(
        coef=coef,
        intercept=intercept,
        loss=loss,
        classes=dataset.classes,
        columns=dataset.columns,
        objective=solution.objective,
        history=monitor.history,
        n_iter=monitor.n_iter,
        n_passes=dataset.rows.n_passes,
        converged=solution.converged,
        stop_reason=solution.stop_reason,
    )


class Method(NamedTuple):
    """How the user wants to descend. What is None is left to gdfast."""

    schedule: Schedule | None = None
    optimizer: Optimizer | None = None
    batch_size: int | None = None
    shuffle: bool = True
    random_state: Any = None
    tol: float | None = DEFAULT_TOL
    #: See `Problem.minimum_norm`.
    minimum_norm: bool = False

    @classmethod
    def of(
        cls,
        learning_rate: float | Schedule | None,
        optimizer: str | Optimizer,
        batch_size: int | None,
        shuffle: bool,
        random_state: Any,
        tol: float | None,
    ) -> "Method":
        return cls(
            None if learning_rate is None else schedules.resolve(learning_rate),
            None if optimizer == "auto" else optimizers.resolve(optimizer),
            None if batch_size is None else check_count("batch_size", batch_size),
            bool(shuffle),
            random_state,
            None if tol is None else check_number("tol", tol),
        )


def generator(random_state: Any) -> np.random.Generator:
    """None is a fixed seed, so that the same call gives the same model."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31)
    try:
        return np.random.default_rng(0 if random_state is None else random_state)
    except (TypeError, ValueError) as error:
        raise ValueError(f"random_state must be a seed or a NumPy generator: {error}") from None


def starting_point(
    shape: tuple[int, int], coef_init: Any, intercept_init: Any, fit_intercept: bool
) -> Array | None:
    """theta[output, column + 1], or None if the user gave neither part."""
    if coef_init is None and intercept_init is None:
        return None
    n_outputs, n_columns = shape
    theta = np.zeros((n_outputs, n_columns + 1))
    if coef_init is not None:
        theta[:, :-1] = inputs.as_parameters("coef_init", coef_init, (n_outputs, n_columns))
    if intercept_init is not None:
        count = n_outputs if np.ndim(intercept_init) else 1
        theta[:, -1] = inputs.as_parameters("intercept_init", intercept_init, (count,))
    if not fit_intercept and theta[:, -1].any():
        raise ValueError("intercept_init must be zero when fit_intercept is False")
    return theta


def solve(
    dataset: Dataset,
    loss: BaseLoss,
    penalty: Penalty,
    fit_intercept: bool,
    method: Method,
    start: Array | None,
    monitor: Monitor,
) -> Solution:
    """Run the solver that `method` calls for."""
    rows, n_outputs = dataset.rows, dataset.n_outputs
    if isinstance(loss, Perceptron) and method.schedule is None:
        method = method._replace(batch_size=method.batch_size or 1)
    if method.batch_size and method.batch_size < rows.weights.n_rows:
        rows.check_small_batches()  # Before any pass is spent on finding a step.

    def problem() -> Problem:
        return Problem.of(rows, loss, penalty, fit_intercept, n_outputs, method.minimum_norm)

    # Solvers look for overflow in their results, where they can tell its cause.
    with np.errstate(all="ignore"):
        if method.schedule is None and method.optimizer is None and method.batch_size is None:
            return automatic.solve(problem(), start, method.tol, monitor, dataset.columns)
        descent = Descent(
            loss,
            penalty,
            fit_intercept,
            method.optimizer or optimizers.GD(),
            method.schedule or schedules.Constant(1.0),
            np.zeros((n_outputs, rows.n_columns + 1)) if start is None else start.copy(),
            method.batch_size,
            generator(method.random_state) if method.shuffle and method.batch_size else None,
        )
        if method.schedule is None:
            return derived.solve(problem(), descent, start, method.tol, monitor)
        return explicit.solve(explicit.RowsRun(rows, descent), method.tol, monitor)
