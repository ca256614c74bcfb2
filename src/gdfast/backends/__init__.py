"""Where the rows live, and the passes over them. Solvers import only the names below."""

from gdfast.backends import blas
from gdfast.backends.costs import Costs
from gdfast.backends.descent import Descent, Epochs, Standardization
from gdfast.backends.matrices import pad_columns, stack_rows
from gdfast.backends.matrices.gram import gram
from gdfast.backends.rows import HostRows, RowArrays, Rows
from gdfast.backends.sums import Moments, MomentsRequest
from gdfast.backends.threads import interruptibly
from gdfast.kernels.dual import Dual
from gdfast.kernels.small_newton import Goal

__all__ = [
    "Costs",
    "Descent",
    "Dual",
    "Epochs",
    "Goal",
    "HostRows",
    "Moments",
    "MomentsRequest",
    "RowArrays",
    "Rows",
    "Standardization",
    "blas",
    "gram",
    "interruptibly",
    "pad_columns",
    "stack_rows",
]
