"""Losses, update rules and schedules reach the kernels as pointers to small C functions.

A kernel is therefore compiled once for each kind of matrix, not once for each combination of
formulas, and a user's own loss runs in the cached kernels.
"""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gdfast.arrays import Array
from gdfast.jit.policy import compile_c_function, inline_methods

POINTER = types.CPointer(types.float64)
INTEGER = types.int64
REAL = types.float64


class Compiled(NamedTuple):
    """A formula as kernels take it. Pass it to `call`."""

    address: int
    constants: Array


def constants_of(formula: Any) -> Array:
    """The fields of a formula, which is a dataclass of numbers."""
    cls: Any = type(formula)
    return np.array([getattr(formula, name) for name in _field_names(cls)], np.float64)


@functools.cache
def tuple_class(cls: Any) -> Any:
    """What `self` is in compiled code: a named tuple with the fields and methods of `cls`."""
    fields = collections.namedtuple(cls.__name__, [*_field_names(cls), "never_empty"])  # type: ignore[misc]
    methods = {
        name: method
        for name, method in inspect.getmembers(cls, inspect.isfunction)
        if not name.startswith("_")
    }
    return inline_methods(type(cls.__name__, (fields,), {**methods, "__module__": cls.__module__}))


class Template:
    """A loop around a formula's methods, to be compiled for each formula class.

    `function` takes a pointer to the constants, which `unpack` turns into the formula, and then
    arguments of `argument_types`. It returns a float.
    """

    def __init__(self, function: Callable[..., float], *argument_types: Any) -> None:
        self._function = function
        self._signature = REAL(POINTER, *argument_types)
        self._c_functions: dict[type, Any] = {}

    def bind(self, formula: Any) -> Compiled:
        cls: Any = type(formula)
        if cls not in self._c_functions:
            unpacker = _unpacker(tuple_class(cls))
            c_function = compile_c_function(self._function, self._signature, cls, unpack=unpacker)
            self._c_functions.setdefault(cls, c_function)
        return Compiled(self._c_functions[cls].address, constants_of(formula))


def unpack(constants: Any) -> Any:
    """Inside a `Template`, the formula that it is being compiled for."""
    raise TypeError("unpack only works in a compiled Template")


@intrinsic
def call(typing_context: Any, formula: Any, arguments: Any) -> Any:
    """Run a `Compiled` formula on a tuple of arguments. Arrays go as pointers."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = [builder.extract_value(args[0], 1)]
        values += [builder.extract_value(args[1], i) for i in range(len(arguments))]
        operands = [
            context.make_array(kind)(context, builder, value).data
            if isinstance(kind, types.Array)
            else value
            for kind, value in zip([formula[1], *arguments], values, strict=True)
        ]
        function = ir.FunctionType(ir.DoubleType(), [operand.type for operand in operands])
        address = builder.extract_value(args[0], 0)
        return builder.call(builder.inttoptr(address, function.as_pointer()), operands)

    return REAL(formula, arguments), generate


@intrinsic
def view(typing_context: Any, pointer: Any, shape: Any) -> Any:
    """`numba.carray` for float64, which itself needs reference counting switched on."""
    array = types.Array(REAL, len(shape), "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lengths = cgutils.unpack_tuple(builder, args[1])
        strides = [lengths[0].type(8)]
        for length in lengths[:0:-1]:
            strides.insert(0, builder.mul(strides[0], length))
        result = context.make_array(array)(context, builder)
        context.populate_array(
            result, data=args[0], shape=lengths, strides=strides, itemsize=8, meminfo=None
        )
        return result._getvalue()

    return array(pointer, types.UniTuple(INTEGER, len(shape))), generate


@functools.cache
def _field_names(cls: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


def _unpacker(cls: Any) -> Any:
    formula = types.NamedUniTuple(REAL, len(cls._fields), cls)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        index = ir.IntType(64)
        fields = [builder.load(builder.gep(args[0], [index(i)])) for i in range(formula.count - 1)]
        return context.make_tuple(builder, formula, [*fields, ir.DoubleType()(0)])

    return intrinsic(lambda typing_context, constants: (formula(constants), generate))
