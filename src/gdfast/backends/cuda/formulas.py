"""The CPU's losses and update rules, compiled for the GPU.

A kernel is built for each formula class, and makes the formula with `tuple_class(cls)(*constants)`.
"""

import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

from numba.cuda import config

from gdfast.backends.cuda.blocks import device_function
from gdfast.jit import elementary
from gdfast.jit.formulas import constants_of
from gdfast.jit.policy import MethodLookup


def constants(formula: Any) -> tuple[float, ...]:
    """The fields of the formula's `tuple_class`, whose last is padding."""
    return (*constants_of(formula).tolist(), 0.0)


def for_device(function: Any, **names: Any) -> Any:
    """A CPU kernel's function as a device function, with `names` in place of its intrinsics."""
    return device_function(FunctionType(function.__code__, {**function.__globals__, **names}))


def _use_device_library(ours: Callable[[float], float], theirs: Callable[[float], float]) -> None:
    from numba.cuda.extending import overload

    overload(ours, target="cuda")(lambda x: lambda x: theirs(x))


if not config.ENABLE_CUDASIM:  # The simulator runs formulas as the Python that they are.
    from numba.cuda.cudadecl import registry

    registry.register_attr(MethodLookup)
    _use_device_library(elementary.exp, math.exp)
    _use_device_library(elementary.log, math.log)
    _use_device_library(elementary.log1p, math.log1p)
