"""Where the rows live, and the passes over them. Solvers import only the names below."""

from gdfast.backends import blas
from gdfast.backends.costs import Costs
from gdfast.backends.descent import Descent, Epochs, Standardization
from gdfast.backends.host_dual import DualProblem, Regularizer, Sweeps
from gdfast.backends.matrices import pad_columns, stack_rows
from gdfast.backends.matrices.gram import gram, row_gram
from gdfast.backends.rows import HostRows, RowArrays, Rows
from gdfast.backends.sums import Moments, MomentsRequest
from gdfast.backends.threads import fold, interruptibly
from gdfast.kernels.dual_steps import HuberSteps, LogisticSteps, SoftmaxSteps, Steps
from gdfast.kernels.small_newton import Goal

__all__ = [
    "Costs",
    "Descent",
    "DualProblem",
    "Epochs",
    "Goal",
    "HostRows",
    "HuberSteps",
    "LogisticSteps",
    "Moments",
    "MomentsRequest",
    "Regularizer",
    "RowArrays",
    "Rows",
    "SoftmaxSteps",
    "Standardization",
    "Steps",
    "Sweeps",
    "blas",
    "fold",
    "gram",
    "interruptibly",
    "pad_columns",
    "row_gram",
    "stack_rows",
]
