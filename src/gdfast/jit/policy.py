"""How gdfast compiles: the flags, the disk cache and the choice of specialisation.

Compiled code allocates nothing and counts no references, so callers pass in scratch space. It
lives only in `_COMPILED_SOURCES`, whose hash names every cache entry.
"""

import functools
import hashlib
import inspect
from collections.abc import Callable, Hashable
from pathlib import Path
from types import FunctionType
from typing import Any, Generic, ParamSpec, TypeVar

import numba
import numpy as np
from numba import types
from numba.core.ccallback import CFunc
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, register_jitable

from gdfast.jit.cache import enable_caching

P = ParamSpec("P")
R = TypeVar("R")
Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)

_COMPILED_SOURCES = ("jit/*.py", "kernels/*.py", "losses.py", "optimizers.py", "schedules.py")

# Full fast-math would assume that NaN never occurs, and NaN is how bad input shows itself.
FLAGS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}, "_nrt": False}
INLINE_FLAGS = {**FLAGS, "forceinline": True, "no_cfunc_wrapper": True}
_REORDERED_SUMS = {"fastmath": {"contract", "reassoc"}}

_METHODS: dict[tuple[type, str], Callable[..., Any]] = {}


@functools.cache
def _register(function: Any) -> None:
    register_jitable(**INLINE_FLAGS)(function)


def inline(function: Function) -> Function:
    """Let compiled code call `function`, which stays a plain Python function."""
    _register(function)
    return function


def shared(function: Function) -> Function:
    """Like `inline`, for long code that a kernel calls from several places."""
    register_jitable(**{**INLINE_FLAGS, "forceinline": False})(function)
    return function


def inline_reduction(function: Function) -> Function:
    """Like `inline`, for a loop whose sums may be reordered so that it vectorises."""
    register_jitable(**{**INLINE_FLAGS, **_REORDERED_SUMS})(function)
    return function


def inline_methods(cls: Class) -> Class:
    """Let compiled code call the public methods of a named tuple class."""
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_"):
            _METHODS[cls, name] = inline(method)
    return cls


class _BoundMethod(types.BoundFunction):
    """`instance.method` as a call of the plain function, with the instance first.

    `overload_method` would demand one signature for all named tuples that share a method name.
    """

    def __init__(self, function: Any, this: Any) -> None:
        types.Callable.__init__(self, f"{function} of {this}")
        self.function, self.this = function, this

    @property
    def key(self) -> Any:
        return self.function, self.this

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        args = (self.this, *map(types.unliteral, args))
        return self.function.get_call_type(context, args, kws).as_method()

    def get_impl_key(self, signature: Any) -> Any:
        return self.function.get_impl_key(signature)


@infer_getattr
class MethodLookup(AttributeTemplate):
    key = types.BaseNamedTuple

    def generic_resolve(self, this: Any, name: str) -> Any:
        method = _METHODS.get((this.instance_class, name))
        return method and _BoundMethod(self.context.resolve_value_type(method), this)


class kernel(Generic[P, R]):
    """A function that Python calls and that runs compiled, without the GIL.

    Arguments are numbers, None, C-contiguous arrays, and named tuples of those. Read-only and
    writable arrays share one specialisation.
    """

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._entry_points: dict[Hashable, Callable[..., R]] = {}

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.specialised(*args)(*args, **kwargs)

    def specialised(self, *args: Any) -> Callable[..., R]:
        """The machine code for arguments like these. It checks nothing, so loops call it faster."""
        kinds = _kinds(args)
        if (entry_point := self._entry_points.get(kinds)) is None:
            signature = tuple(map(_numba_type, args))
            function = _renamed(self._function, repr(signature))
            dispatcher = numba.njit(nogil=True, no_cfunc_wrapper=True, **FLAGS)(function)
            enable_caching(dispatcher, function)
            entry_point = self._entry_points.setdefault(kinds, dispatcher.compile(signature))
        return entry_point


def compile_c_function(
    template: Callable[..., Any], signature: Any, owner: type, **names: Any
) -> Any:
    """Compile `template` for the formula class `owner`, with `names` added to its globals."""
    function = _renamed(template, f"{owner.__module__}.{owner.__qualname__}", **names)
    c_function = CFunc(function, (signature.args, signature.return_type), {}, dict(FLAGS))
    if owner.__module__.startswith("gdfast."):  # The source hash says nothing about a user's class.
        enable_caching(c_function, function)
    c_function.compile()
    return c_function


def _renamed(function: Any, identity: str, **names: Any) -> FunctionType:
    """Copy `function` under a name of its own, which gives it its own cache files.

    Under a shared name Numba would miss edits to callees in other files, and processes that
    compile different signatures at once could write into each other's slots.
    """
    key = f"{_source_hash()} {numba.config.BOUNDSCHECK} {identity}"
    copy = FunctionType(function.__code__, {**function.__globals__, **names}, function.__name__)
    copy.__qualname__ = f"{function.__name__}_{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    return copy


@functools.cache
def _source_hash() -> str:
    package = Path(__file__).parents[1]
    paths = sorted(path for pattern in _COMPILED_SOURCES for path in package.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _kinds(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Tell apart values of different Numba types, much faster than `numba.typeof` does."""
    kinds: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is int or kind is float:
            kinds.append(kind)
        elif isinstance(value, np.ndarray):
            kinds += value.dtype, value.ndim, value.flags.c_contiguous
        else:
            kinds += kind, isinstance(value, tuple) and _kinds(value)
    return tuple(kinds)


def _numba_type(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        if not value.flags.c_contiguous:
            raise TypeError("kernels take C-contiguous arrays only")
        return types.Array(numba.from_dtype(value.dtype), value.ndim, "C")
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_numba_type(item) for item in value], type(value))
    return types.int64 if type(value) is int else numba.typeof(value)
