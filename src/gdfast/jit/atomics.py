"""Atomic operations on int64 arrays, for threads that meet inside a kernel."""

from typing import Any

from numba import types
from numba.extending import intrinsic

from gdfast.jit.simd import element_pointer


@intrinsic
def acquire(typing_context: Any, array: Any, position: Any) -> Any:
    """Read an element, and with it all that its writer wrote before."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = element_pointer(context, builder, array, args, 1)
        return builder.load_atomic(pointer, "acquire", 8)

    return types.int64(array, types.intp), generate


@intrinsic
def release(typing_context: Any, array: Any, position: Any, value: Any) -> Any:
    """Write an element, after all that this thread wrote before."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = element_pointer(context, builder, array, args, 1)
        builder.store_atomic(args[2], pointer, "release", 8)

    return types.void(array, types.intp, types.int64), generate


@intrinsic
def advance(typing_context: Any, array: Any, position: Any, value: Any) -> Any:
    """Raise an element from `value - 1` to `value`. True for the one thread that does."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = element_pointer(context, builder, array, args, 1)
        before = builder.sub(args[2], args[2].type(1))
        return builder.extract_value(builder.cmpxchg(pointer, before, args[2], "monotonic"), 1)

    return types.boolean(array, types.intp, types.int64), generate
