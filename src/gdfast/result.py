"""What `fit` and `minimize` return, and what their callbacks receive."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gdfast import loading
from gdfast.arrays import Array
from gdfast.loading import frames
from gdfast.losses import BaseLoss, LogLoss, Multinomial
from gdfast.persistence import Storable
from gdfast.plot import plot_history
from gdfast.solvers.monitor import StopReason
from gdfast.summary import Summary, printable, summarize

_MOST_SHOWN = 20  # Coefficients in a printed result.


class FitState(NamedTuple):
    """What `fit`'s callback receives after each epoch.

    Attributes
    ----------
    epoch : int
        The epochs so far, this one included.
    objective : float
        This epoch's entry in `FitResult.history`.
    coef : array of shape (columns,) or (outputs, columns)
        A copy of the coefficients after the epoch.
    intercept : float or array of shape (outputs,)
        The intercept after the epoch.

    Examples
    --------
    >>> import gdfast
    >>> def report(state):
    ...     print(state.epoch, state.coef, state.intercept)
    ...     return state.epoch == 2
    >>> gdfast.fit([[-1], [1]], [0, 4], learning_rate=0.5, callback=report).stop_reason
    1 [1.] 1.0
    2 [1.5] 1.5
    'callback'
    """

    epoch: int
    objective: float
    coef: Array
    intercept: Any


class MinimizeState(NamedTuple):
    """What `minimize`'s callback receives after each step.

    Attributes
    ----------
    epoch : int
        The steps so far, this one included.
    objective : float
        The function's value before the step.
    x : array in the shape of `x0`
        A copy of the point after the step.

    Examples
    --------
    >>> import gdfast
    >>> states = []
    >>> def square(x):
    ...     return x @ x, 2 * x
    >>> result = gdfast.minimize(square, [4], learning_rate=0.25, callback=states.append)
    >>> states[0]
    MinimizeState(epoch=1, objective=16.0, x=array([2.]))
    """

    epoch: int
    objective: float
    x: Array


def split(theta: Array) -> tuple[Array, Any]:
    """Copies of the coefficients and the intercept, without an axis for a single output."""
    if len(theta) == 1:
        return theta[0, :-1].copy(), float(theta[0, -1])
    return theta[:, :-1].copy(), theta[:, -1].copy()


@dataclass(kw_only=True, repr=False, eq=False)
class Result(Storable):
    objective: float
    history: Array
    n_iter: int
    converged: bool
    stop_reason: StopReason

    def plot(self, ax: Any = None, *, optimum: float | None = None, **line: Any) -> Any:
        """Draw `history`, the objective by epoch. This needs Matplotlib.

        Parameters
        ----------
        ax : matplotlib.axes.Axes or None, default=None
            Where to draw. None is the current axes.
        optimum : float or None, default=None
            If given, draw the objective's distance above it.
        **line
            Keywords for `Axes.plot`, which style the line. A `label` also adds a legend.

        Returns
        -------
        matplotlib.axes.Axes
            The axes, with a logarithmic scale if the curves span more than a decade.

        Examples
        --------
        >>> import gdfast
        >>> result = gdfast.fit([[0], [1], [2]], [1, 3, 5], learning_rate=0.3, max_iter=50)
        >>> result.plot(optimum=0, label="batch descent").get_xlabel()
        'epoch'
        """
        return plot_history(self.history, ax, optimum, line)

    def _describe(self, **parameters: Any) -> str:
        verdict = "converged" if self.converged else "not converged"
        epochs = f"{self.n_iter} epoch{'s' * (self.n_iter != 1)}"
        lines = [f"{type(self).__name__}: {verdict} after {epochs} ({self.stop_reason})"]
        for name, value in {"objective": self.objective, **parameters}.items():
            label = f"  {name:<10} "
            if isinstance(value, np.ndarray):
                value = np.array2string(value, precision=6, threshold=12, prefix=label)
            elif isinstance(value, str):
                value = value.replace("\n", "\n" + " " * len(label))
            lines.append(label + (f"{value:.9g}" if isinstance(value, float) else str(value)))
        return "\n".join(lines)


@dataclass(kw_only=True, repr=False, eq=False)
class FitResult(Result):
    """A fitted linear model with the record of its run, as `fit` returns it.

    Attributes
    ----------
    coef : array of shape (columns,) or (outputs, columns)
        The coefficients, in float64. Several targets, or the classes of "multinomial", each have
        an output.
    intercept : float or array of shape (outputs,)
        Zero if `fit_intercept` was False.
    objective : float
        The objective at the returned parameters.
    history : array of shape (n_iter,)
        The objective for each epoch. With the automatic solver it is exact, after the epoch. With
        a named method it is the mean over the epoch's rows, each at the parameters that it was
        visited with; for batch descent that is the exact objective before the update.
    n_iter : int
        The epochs that ran.
    n_passes : int
        How often all of X was read.
    converged : bool
        Without a `learning_rate`, whether the optimum was reached. With one, whether `tol`,
        `target_loss` or `step_tol` stopped the run.
    stop_reason : str
        "tol", "max_iter", "target_loss", "step_tol" or "callback" if that argument stopped the run.
        "no_finite_optimum" if unpenalised columns separate the classes or hold a level with one
        class or no events, or if y has one value that the loss only approaches. "stalled" if no
        step lowers the objective any further, and the gap could not be proved.
    loss : Loss
        The loss that was fitted.
    classes : array of shape (classes,) or None
        The sorted labels, if the loss classifies.
    columns : list of str or None
        The names of X's columns, if it had any. A frame to predict from must have the same.
    coef_names : list of str
        A name for each coefficient: its column's, or else "x0", "x1" and so on.
    covariance : array of shape (columns + 1, columns + 1) or None
        Of the coefficients and, last, the intercept, if `fit` was asked for it and it exists.
        The entries of aliased parameters are NaN.
    coef_se : array of shape (columns,) or None
        The coefficients' standard errors, from `covariance`.
    intercept_se : float or None
        The intercept's, which is zero if none was fitted.
    statistics : dict or None
        What `summary` needs besides. Read them from there.

    Examples
    --------
    >>> import gdfast
    >>> result = gdfast.fit([[0], [1], [2]], [1, 3, 5])
    >>> result.coef.round(6), result.converged, result.stop_reason
    (array([2.]), True, 'tol')
    """

    coef: Array
    intercept: Any
    loss: BaseLoss
    classes: Array | None
    n_passes: int
    columns: list[str] | None = None
    covariance: Array | None = None
    statistics: dict[str, Any] | None = None

    @property
    def coef_names(self) -> list[str]:
        return list(self.columns or (f"x{j}" for j in range(self.coef.shape[-1])))

    @property
    def coef_se(self) -> Array | None:
        return None if self.covariance is None else _errors(self.covariance)[:-1]

    @property
    def intercept_se(self) -> float | None:
        return None if self.covariance is None else float(_errors(self.covariance)[-1])

    def summary(self, level: float = 0.95) -> Summary:
        """Tabulate the estimates with their standard errors, tests and confidence intervals.

        Parameters
        ----------
        level : float, default=0.95
            The intervals' confidence level, strictly between 0 and 1.

        Returns
        -------
        Summary
            It prints as a table, in a terminal or a notebook, and converts to a frame.

        Raises
        ------
        ValueError
            If there is no `covariance`, saying why.

        Examples
        --------
        >>> import gdfast
        >>> result = gdfast.fit([[0], [1], [2], [3]], [1, 2, 5, 6], covariance="model")
        >>> result.summary().table["std error"].round(4)
        array([0.5292, 0.2828])
        """
        known = self.statistics or {"missing": "fit was not given covariance='model' or 'robust'"}
        if self.covariance is None:
            raise ValueError(f"there are no standard errors, since {known['missing']}")
        theta, errors = np.append(self.coef, self.intercept), _errors(self.covariance)
        return summarize(repr(self.loss), self.coef_names, theta, errors, known, level)

    def decision_function(self, X: Any, *, offset: Any = None) -> Any:
        """Compute the scores `X @ coef.T + intercept + offset`.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (rows, columns)
            Of any kind that `fit` takes. For a Dask collection, the result is a lazy array.
        offset : array of shape (rows,) or (rows, outputs) or None, default=None
            Added to the scores. None is zero, even if the model was fitted with an offset.

        Returns
        -------
        array of shape (rows,) or (rows, outputs)
            The scores, in float64.

        Examples
        --------
        >>> import gdfast
        >>> result = gdfast.fit([[0], [1], [2]], [1, 3, 5])
        >>> result.decision_function([[3], [4]], offset=[0, 100]).round(6)
        array([  7., 109.])
        """
        names = frames.column_names(X)
        if self.columns and names and names != self.columns:
            raise ValueError(f"X has the columns {names} but the model has {self.columns}")
        theta = np.column_stack([np.atleast_2d(self.coef), np.atleast_1d(self.intercept)])
        scores = loading.scores(X, theta, columns=names, offset=offset)
        return scores[:, 0] if len(theta) == 1 else scores

    def predict(self, X: Any, *, offset: Any = None) -> Any:
        """Predict the mean or, for a classification loss, the label.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (rows, columns)
            Of any kind that `fit` takes. For a Dask collection, the result is a lazy array.
        offset : array of shape (rows,) or (rows, outputs) or None, default=None
            Added to the scores. None is zero, even if the model was fitted with an offset.

        Returns
        -------
        array of shape (rows,) or (rows, targets)
            The mean that the loss gives each score, or an entry of `classes`.

        Examples
        --------
        >>> import numpy as np
        >>> import gdfast
        >>> result = gdfast.fit([[0], [1]], [2, 6], loss="poisson")
        >>> result.predict([[0], [1]], offset=np.log([10, 0.5])).round(3)
        array([20.,  3.])
        """
        return loading.map_rows(self._predictions, self.decision_function(X, offset=offset))

    def predict_proba(self, X: Any, *, offset: Any = None) -> Any:
        """Predict the probability of each class, for "log_loss" and "multinomial".

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (rows, columns)
            Of any kind that `fit` takes. For a Dask collection, the result is a lazy array.
        offset : array of shape (rows,) or (rows, outputs) or None, default=None
            Added to the scores. None is zero, even if the model was fitted with an offset.

        Returns
        -------
        array of shape (rows, classes) or (rows, targets, 2)
            The last axis is in the order of `classes`.

        Raises
        ------
        TypeError
            For any other loss.

        Examples
        --------
        >>> import gdfast
        >>> result = gdfast.fit([[0], [0], [1], [1], [1], [1]], [0, 1, 0, 1, 1, 1], loss="log_loss")
        >>> result.predict_proba([[0], [1]]).round(3)
        array([[0.5 , 0.5 ],
               [0.25, 0.75]])
        """
        if not isinstance(self.loss, LogLoss | Multinomial):
            raise TypeError(f"{type(self.loss).__name__} does not model probabilities")
        return loading.map_rows(self.loss.probabilities, self.decision_function(X, offset=offset))

    def _predictions(self, scores: Array) -> Array:
        if self.classes is None:
            return self.loss.mean(scores)
        choice = scores.argmax(axis=1) if isinstance(self.loss, Multinomial) else scores > 0
        return self.classes.take(choice)

    def __repr__(self) -> str:
        coef: Any = self.coef
        if self.columns and coef.ndim == 1:
            names = list(map(printable, self.columns[:_MOST_SHOWN]))
            width, rest = max(map(len, names)), len(coef) - len(names)
            lines = [f"{name:<{width}}  {w: .6g}" for name, w in zip(names, coef, strict=False)]
            coef = "\n".join(lines + [f"and {rest:,} more"] * (rest > 0))
        return self._describe(loss=self.loss, coef=coef, intercept=self.intercept)


def _errors(covariance: Array) -> Array:
    return np.sqrt(np.maximum(covariance.diagonal(), 0.0))


@dataclass(kw_only=True, repr=False, eq=False)
class MinimizeResult(Result):
    """The last point of a run with its record, as `minimize` returns it.

    Attributes
    ----------
    x : array in the shape of `x0`
        The point after the last step, in float64.
    objective : float
        The function's value at `x`.
    history : array of shape (n_iter,)
        The function's value before each step.
    n_iter : int
        The steps taken.
    converged : bool
        Whether `tol`, `target_loss` or `step_tol` stopped the run.
    stop_reason : str
        The argument that stopped it: "tol", "max_iter", "target_loss", "step_tol" or "callback".

    Examples
    --------
    >>> import gdfast
    >>> result = gdfast.minimize(lambda x: (x @ x, 2 * x), [4], learning_rate=0.25, max_iter=2)
    >>> result.x, result.history, result.stop_reason
    (array([1.]), array([16.,  4.]), 'max_iter')
    """

    x: Array

    def __repr__(self) -> str:
        return self._describe(x=self.x)
