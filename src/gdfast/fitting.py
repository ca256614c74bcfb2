"""`fit` and `gradient`: argument checks, and the choice of solver."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gdfast import inference, loading, losses, optimizers, schedules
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
from gdfast.summary import listed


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
    """Compute the gradient of the weighted mean loss, in one pass over X.

    By default that is `X.T @ (X @ theta - y) / rows`. There is no intercept and no penalty.

    Parameters
    ----------
    X : array, sparse matrix or frame of shape (rows, columns)
        As for `fit`.
    y : array of shape (rows,) or (rows, targets)
        As for `fit`.
    theta : array of shape (columns,) or (outputs, columns)
        The coefficients. There is an output for each target or, with "multinomial", each class.
    loss : str or Loss, default="squared_error"
        A loss from `gdfast.losses`, or its name.
    sample_weight : array of shape (rows,) or None, default=None
        A non-negative weight for each row.
    offset : array of shape (rows,) or (rows, outputs) or None, default=None
        Added to the scores `X @ theta`, as for `fit`.
    n_jobs : int or None, default=None
        The threads, as for `fit`.
    device : "cpu", "cuda" or None, default=None
        Where to compute. None is where the data lies.

    Returns
    -------
    array in the shape of `theta`
        It is float32 only if X and `theta` both are.

    Raises
    ------
    OverflowError
        If the gradient at `theta` is too large for that type.

    Examples
    --------
    >>> import gdfast
    >>> X, y = [[1, 0], [0, 2]], [1, 1]
    >>> gdfast.gradient(X, y, [3, 3])
    array([1., 5.])
    >>> gdfast.gradient(X, y, [3, 3], offset=[-2, -1])
    array([0., 4.])
    """
    loss = losses.resolve(loss)
    loading.check_pairing(X, y, sample_weight, offset)
    with np.errstate(all="ignore"):
        rows, n_outputs, *_ = loading.load(X, y, sample_weight, loss, n_jobs, device, offset=offset)
        theta = inputs.as_numbers("theta", theta)
        parameters = np.zeros((n_outputs, rows.n_columns + 1))
        parameters[:, :-1] = inputs.as_parameters("theta", theta, (n_outputs, rows.n_columns))
        sums = (rows.single_precision_sums if theta.dtype == np.float32 else rows.sums)(
            loss, parameters
        )
        result = sums.gradient[:, :-1] / rows.weights.total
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
    covariance: str | None = None,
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
    """Fit a linear model, by the automatic solver or by a method that you name.

    It minimises, over the coefficients w within `bounds` and the unpenalised intercept b::

        weighted mean of loss(x·w + b + offset, y)
        + alpha * sum of penalty_factor * (l1_ratio * |w| + (1 - l1_ratio) / 2 * w²)

    With several targets, their objectives add up. With a `learning_rate`, this runs exactly the
    textbook method that `optimizer` and `batch_size` name. Without one it returns the optimum, on
    unscaled data too, or says why not in a `ConvergenceWarning`.

    Parameters
    ----------
    X : array, sparse matrix or frame of shape (rows, columns)
        A NumPy array or memory map, a SciPy sparse matrix, a pandas, Polars or Arrow frame, a Dask
        array or frame, or an array on a GPU. float32 and float64 are read in place if the rows or
        the columns are contiguous, and so is CSR; other input is converted once. The arithmetic is
        float64 for both.
    y : array of shape (rows,) or (rows, targets)
        The targets, within the loss's domain. For "multinomial", one label for each row.
    loss : str or Loss, default="squared_error"
        A loss from `gdfast.losses`, or its name.
    alpha : float, default=0.0
        The strength of the penalty.
    l1_ratio : float, default=0.0
        The penalty's share of L1, from 0 (ridge) to 1 (lasso).
    penalty_factor : array of shape (columns,), mapping or None, default=None
        Multiplies each column's L1 and L2 terms, and is not rescaled; 0 leaves a column free. A
        mapping, or a pandas Series indexed by name, goes by the names of a frame's columns, and
        the columns that it leaves out get 1.
    bounds : (lower, upper) or None, default=None
        Limits on the coefficients, the same for every output. Each side is None, a number, one
        value for each column, or a mapping as for `penalty_factor`. A column that has None, or is
        left out, is unbounded on that side. A coefficient that rests on a bound equals it exactly.
    fit_intercept : bool, default=True
        False keeps b at zero.
    sample_weight : array of shape (rows,) or None, default=None
        A non-negative weight for each row.
    offset : array of shape (rows,) or (rows, outputs) or None, default=None
        Added to each row's score: a log exposure, say, or another model's scores. One of shape
        (rows,) applies to every output. The model does not keep it, so pass one to predict too.
    covariance : "model", "robust" or None, default=None
        Also estimate the parameters' covariance, for standard errors and `FitResult.summary`.
        "model" trusts the loss's family of distributions, and "robust" is the sandwich (HC0).
        docs/standard-errors.md has the formulas, and says where they hold.
    learning_rate : float, Schedule or None, default=None
        The step, or a schedule from `gdfast.schedules`. None leaves it to gdfast.
    optimizer : str or Optimizer, default="auto"
        A rule from `gdfast.optimizers`, or its name. "auto" is "gd" if a `learning_rate` or a
        `batch_size` is given, and otherwise the automatic solver.
    batch_size : int or None, default=None
        The rows for each update. None is all of them. With `penalty_factor` or `bounds`, every
        update visits every coefficient, which is slow for small batches of wide sparse rows.
    shuffle : bool, default=True
        Whether each epoch takes the rows in a new order. False visits them as they lie.
    random_state : int, NumPy generator or None, default=None
        For the shuffling. None is a fixed seed.
    max_iter : int, default=1000
        The most epochs.
    tol : float or None, default=1e-09
        The automatic solver stops once it has proved the objective this near the optimum,
        relatively. A named method stops once the objective has changed by at most `tol` times
        itself, twice in a row. None runs exactly `max_iter` epochs.
    target_loss : float or None, default=None
        Also stop once an epoch's objective is this small.
    step_tol : float or None, default=None
        Also stop once no parameter moves further than this in an epoch.
    coef_init : array of shape (columns,) or (outputs, columns) or None, default=None
        The coefficients to start from, which are not modified. The start is clipped to `bounds`.
        With a `learning_rate`, None is zeros.
    intercept_init : float, array of shape (outputs,) or None, default=None
        The intercept to start from, likewise.
    callback : callable or None, default=None
        Called with a `FitState` after each epoch. A true result stops the run.
    verbose : bool, default=False
        Show a progress bar in a terminal or notebook, and plain lines elsewhere, on standard error.
    n_jobs : int or None, default=None
        The threads, which never change the result. None is every core that `joblib.cpu_count`
        finds within a container's CPU quota, capped by NUMBA_NUM_THREADS and OMP_NUM_THREADS as
        they stood at import. Negative values count back from all. Factors of over 2,000 columns
        use BLAS's own threads.
    device : "cpu", "cuda" or None, default=None
        Where to compute. None is where the data lies.

    Returns
    -------
    FitResult
        The model, with the record of the run.

    Raises
    ------
    ValueError, TypeError
        For bad input, naming the argument and, for data, the first bad row and its column.
    DivergenceError
        If a run with a `learning_rate` blows up.

    Warns
    -----
    ConvergenceWarning
        If a run without a `learning_rate` misses the optimum, and no rule of yours stopped it.
    UserWarning
        If some or all of the standard errors that `covariance` asks for do not exist.

    Examples
    --------
    >>> import numpy as np
    >>> import gdfast
    >>> result = gdfast.fit([[0], [1], [2]], [1, 3, 5])
    >>> result.coef.round(6), round(result.intercept, 6)
    (array([2.]), 1.0)

    Claims for each year of exposure, where the second column must not lower the rate:

    >>> X = [[0, 0], [1, 0], [0, 1], [1, 1]]
    >>> claims, years = [3, 12, 1, 4], [1, 2, 1, 2]
    >>> lower = [None, 0]
    >>> result = gdfast.fit(X, claims, loss="poisson", offset=np.log(years), bounds=(lower, None))
    >>> np.exp(result.coef).round(4)
    array([2., 1.])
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
    if covariance is not None:
        inference.check(covariance, loss, penalty, shape)
        if method.schedule or method.optimizer or method.batch_size:
            raise ValueError(
                "covariance needs the optimum: leave learning_rate, optimizer and batch_size unset"
            )
        if method.tol and not loss.quadratic:
            method = method._replace(tol=min(method.tol, inference.TOL))
    start = starting_point(shape, coef_init, intercept_init, fit_intercept)
    with monitoring(max_iter, target_loss, step_tol, callback, verbose, state) as monitor:
        solution = solve(dataset, loss, penalty, bool(fit_intercept), method, start, monitor)
    if solution.complaint:
        warnings.warn(solution.complaint, ConvergenceWarning, stacklevel=2)
    coef, intercept = split(solution.theta)
    result = FitResult(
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
    if covariance is not None:
        with np.errstate(all="ignore"):
            problem = Problem.of(dataset.rows, loss, penalty, bool(fit_intercept), 1)
            _add_covariance(result, covariance, problem, solution.theta)
    return result


def _add_covariance(result: FitResult, kind: str, problem: Problem, theta: Array) -> None:
    """A fit that has none is still returned, with the reason."""
    names, missing = np.array([*result.coef_names, "intercept"], object), None
    if result.stop_reason == "no_finite_optimum":
        missing = "no finite optimum exists"
    elif not result.converged:
        missing = f"the fit stopped short of the optimum ({result.stop_reason})"
    elif held := names[problem.penalty.at_kink(theta[0])].tolist():
        missing = f"a bound holds {listed(held)}"
    if missing:
        result.statistics = {"missing": missing}
        return warnings.warn(f"there are no standard errors, since {missing}", stacklevel=3)
    result.covariance, result.statistics = inference.infer(kind, problem, theta)
    result.n_passes = problem.rows.n_passes
    if aliased := names[result.statistics["aliased"]].tolist():
        reason = "being aliased, other values would give the same scores"
        warnings.warn(f"there is no standard error for {listed(aliased)}: {reason}", stacklevel=3)
    elif np.isnan(result.covariance).all():
        warnings.warn("there are no standard errors, since the model fits every row", stacklevel=3)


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

    posed = rows, loss, penalty, fit_intercept, n_outputs, method.minimum_norm
    # Solvers look for overflow in their results, where they can tell its cause.
    with np.errstate(all="ignore"):
        if method.schedule is None and method.optimizer is None and method.batch_size is None:
            problem = Problem.compact(*posed)
            solution = automatic.solve(problem, start, method.tol, monitor, dataset.columns)
            rows.count_passes(0 if problem.rows is rows else problem.rows.n_passes)
            return solution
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
            return derived.solve(Problem.of(*posed), descent, start, method.tol, monitor)
        return explicit.solve(explicit.RowsRun(rows, descent), method.tol, monitor)
