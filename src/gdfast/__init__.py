"""Gradient descent for linear models, at the speed of memory."""

from typing import TYPE_CHECKING, Any

from gdfast import losses, optimizers, schedules
from gdfast.errors import ConvergenceWarning, DivergenceError
from gdfast.fitting import fit, gradient
from gdfast.minimizing import minimize
from gdfast.persistence import empty_model
from gdfast.result import FitResult, FitState, MinimizeResult, MinimizeState
from gdfast.summary import Summary

if TYPE_CHECKING:
    from gdfast.estimators import (
        ElasticNet,
        Lasso,
        LinearRegression,
        LogisticRegression,
        Ridge,
        SGDClassifier,
        SGDRegressor,
    )

__version__ = "0.1.0"

__all__ = [
    "ConvergenceWarning",
    "DivergenceError",
    "ElasticNet",
    "FitResult",
    "FitState",
    "Lasso",
    "LinearRegression",
    "LogisticRegression",
    "MinimizeResult",
    "MinimizeState",
    "Ridge",
    "SGDClassifier",
    "SGDRegressor",
    "Summary",
    "empty_model",
    "fit",
    "gradient",
    "losses",
    "minimize",
    "optimizers",
    "schedules",
]


def __getattr__(name: str) -> Any:
    """Only the estimators need scikit-learn, so its slow import waits for the first of them."""
    if name not in __all__:
        raise AttributeError(f"module 'gdfast' has no attribute {name!r}")
    from gdfast import estimators

    return getattr(estimators, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
