"""Gradient descent for linear models, at the speed of memory."""

from gdfast import losses, optimizers, schedules
from gdfast.errors import ConvergenceWarning, DivergenceError
from gdfast.fitting import fit, gradient
from gdfast.minimizing import minimize
from gdfast.result import FitResult, FitState, MinimizeResult, MinimizeState

__version__ = "0.1.0"

__all__ = [
    "ConvergenceWarning",
    "DivergenceError",
    "FitResult",
    "FitState",
    "MinimizeResult",
    "MinimizeState",
    "fit",
    "gradient",
    "losses",
    "minimize",
    "optimizers",
    "schedules",
]
