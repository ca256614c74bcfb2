"""Running a solver on an estimator's behalf, and joining the runs for several outputs."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import sklearn.exceptions

from gdfast import errors
from gdfast.arrays import Array
from gdfast.loading import Dataset
from gdfast.progress import monitoring
from gdfast.solvers.automatic import DEFAULT_TOL
from gdfast.solvers.monitor import Monitor, Solution

_AMPLE_EPOCHS = 10_000


class ConvergenceWarning(errors.ConvergenceWarning, sklearn.exceptions.ConvergenceWarning):
    """Caught by filters for either library's warning."""


class Fit(NamedTuple):
    theta: Array
    history: Array
    complaint: str | None = None

    @classmethod
    def of(cls, solution: Solution, monitor: Monitor) -> "Fit":
        return cls(solution.theta, monitor.history, solution.complaint)

    @classmethod
    def at_start(cls, dataset: Dataset, start: Array | None) -> "Fit":
        """What no iterations leave."""
        dataset.rows.check_finite()
        zeros = np.zeros((dataset.n_outputs, dataset.rows.n_columns + 1))
        complaint = "max_iter=0 leaves the coefficients where they started; raise it"
        return cls(zeros if start is None else start, np.empty(0), complaint)

    @classmethod
    def joined(cls, fits: Sequence["Fit"]) -> "Fit":
        """One model from separate runs. A run that ended early keeps its last objective."""
        if len(fits) == 1:
            return fits[0]
        epochs = np.arange(max(fit.n_iter for fit in fits))
        history = np.sum([fit.history.take(epochs, mode="clip") for fit in fits if fit.n_iter], 0)
        complaint = next((fit.complaint for fit in fits if fit.complaint), None)
        return cls(np.concatenate([fit.theta for fit in fits]), history, complaint)

    @property
    def n_iter(self) -> int:
        return len(self.history)

    def warn(self, stacklevel: int) -> None:
        """Pass on the complaint, if any. `stacklevel` counts from the caller."""
        if self.complaint:
            warnings.warn(self.complaint, ConvergenceWarning, stacklevel=stacklevel + 1)


def tolerance(tol: float | None) -> float:
    """scikit-learn's tolerances suit its own solvers, so here they can only tighten."""
    return DEFAULT_TOL if tol is None else min(tol, DEFAULT_TOL)


def epoch_limit(max_iter: int | None, default: int = 1000) -> int:
    """A limit below scikit-learn's default is meant to bite. No other may cost the optimum."""
    if max_iter is not None and max_iter < default:
        return max_iter
    return max(max_iter or 0, _AMPLE_EPOCHS)


def watching(max_iter: int, verbose: int) -> contextlib.AbstractContextManager[Monitor]:
    return monitoring(max_iter, None, None, None, bool(verbose), lambda *state: state)
