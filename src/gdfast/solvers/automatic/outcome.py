"""What each of the automatic solver's algorithms returns."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from gdfast.arrays import Array
from gdfast.solvers.automatic.curvature import Curvature
from gdfast.solvers.automatic.problem import Point
from gdfast.solvers.monitor import StopReason


class Algorithm(enum.Enum):
    """Each is the module of that name."""

    COMPILED_NEWTON = enum.auto()
    NEWTON = enum.auto()
    WORKING_SET = enum.auto()
    SMOOTHING = enum.auto()
    PIECEWISE = enum.auto()
    DUAL_ASCENT = enum.auto()


class Outcome(NamedTuple):
    #: The one that took the last step.
    algorithm: Algorithm
    point: Point
    reason: StopReason
    #: How far above the optimum the point is: proved for "tol" unless rough, and else estimated.
    gap: float
    curvature: Curvature | None = None
    #: The last step was known to land on the optimum, with digits to spare.
    exact: bool = False
    #: A direction, found on the way, along which the objective falls forever.
    recession: Array | None = None
    #: What Newton's method had come down to.
    damping: float = 1.0
    #: If each target was proved by itself, those that were not.
    unfinished: Sequence[int] = ()
