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


class FitState(NamedTuple):
    """What `fit`'s callback receives after each epoch."""

    epoch: int
    objective: float
    coef: Array
    intercept: Any


class MinimizeState(NamedTuple):
    """What `minimize`'s callback receives after each step."""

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
    #: The objective at the returned parameters.
    objective: float
    #: The objective for each epoch.
    history: Array
    n_iter: int
    converged: bool
    stop_reason: StopReason

    def plot(self, ax: Any = None, *, optimum: float | None = None, **line: Any) -> Any:
        """Draw the objective by epoch on Matplotlib axes, and return them.

        With `optimum`, draw the distance above it. Other keywords, such as `label`, style the line.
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
            lines.append(label + (f"{value:.9g}" if isinstance(value, float) else str(value)))
        return "\n".join(lines)


@dataclass(kw_only=True, repr=False, eq=False)
class FitResult(Result):
    """A linear model. `coef` is (columns,), or (outputs, columns) for several outputs."""

    coef: Array
    intercept: Any
    loss: BaseLoss
    #: The labels, for a classification loss.
    classes: Array | None
    #: How often all of X was read.
    n_passes: int
    #: The names of X's columns, if it had any.
    columns: list[str] | None = None

    def decision_function(self, X: Any, *, offset: Any = None) -> Any:
        """The scores X @ coef.T + intercept."""
        names = frames.column_names(X)
        if self.columns and names and names != self.columns:
            raise ValueError(f"X has the columns {names} but the model has {self.columns}")
        theta = np.column_stack([np.atleast_2d(self.coef), np.atleast_1d(self.intercept)])
        scores = loading.scores(X, theta, columns=names, offset=offset)
        return scores[:, 0] if len(theta) == 1 else scores

    def predict(self, X: Any, *, offset: Any = None) -> Any:
        """The predicted mean or, for a classification loss, the predicted label."""
        return loading.map_rows(self._predictions, self.decision_function(X, offset=offset))

    def predict_proba(self, X: Any, *, offset: Any = None) -> Any:
        """For `log_loss` and `multinomial`, the chance of each of `classes`, in the last axis."""
        if not isinstance(self.loss, LogLoss | Multinomial):
            raise TypeError(f"{type(self.loss).__name__} does not model probabilities")
        return loading.map_rows(self.loss.probabilities, self.decision_function(X, offset=offset))

    def _predictions(self, scores: Array) -> Array:
        if self.classes is None:
            return self.loss.mean(scores)
        choice = scores.argmax(axis=1) if isinstance(self.loss, Multinomial) else scores > 0
        return self.classes.take(choice)

    def __repr__(self) -> str:
        return self._describe(loss=self.loss, coef=self.coef, intercept=self.intercept)


@dataclass(kw_only=True, repr=False, eq=False)
class MinimizeResult(Result):
    x: Array

    def __repr__(self) -> str:
        return self._describe(x=self.x)
