"""exp, log and log1p that LLVM can vectorise.

Numba calls the C library for these, one value at a time. Here compiled CPU code gets branch-free
arithmetic instead, within a few units in the last place; Python gets the standard library's.
"""

import math
from collections.abc import Callable
from typing import Any

from numba import types
from numba.extending import intrinsic, overload

from gdfast.jit.policy import INLINE_FLAGS, inline

_LN2 = math.log(2.0)
_LN2_HIGH = float.fromhex("0x1.62e42feep-1")  # Few enough bits to multiply by an integer exactly.
_LN2_LOW = float.fromhex("0x1.a39ef35793c76p-33")
_ROUNDER = 1.5 * 2.0**52  # Adding it leaves the nearest integer in the low bits.
_ROUNDER_BITS = 0x4338000000000000
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_ONE_BITS = 0x3FF0000000000000
_MANTISSA = (1 << 52) - 1
_EXP_SERIES = tuple(1.0 / math.factorial(power) for power in range(14))
_ATANH_SERIES = tuple(2.0 / (2 * power + 1) for power in range(10))


def exp(x: float) -> float:
    """Compute e^x, in a form that vectorises in a compiled loss.

    Parameters
    ----------
    x : float
        Any number.

    Returns
    -------
    float
        `math.exp(x)`. Compiled, it is zero below -707 and infinite above 709.78.

    Examples
    --------
    >>> from gdfast.losses import exp
    >>> exp(0.0)
    1.0
    """
    return math.exp(x)


def log(x: float) -> float:
    """Compute the natural logarithm, in a form that vectorises in a compiled loss.

    Parameters
    ----------
    x : float
        A positive number.

    Returns
    -------
    float
        `math.log(x)`. Compiled, it is -inf at zero and NaN below.

    Examples
    --------
    >>> from gdfast.losses import log
    >>> log(1.0)
    0.0
    """
    return math.log(x)


def log1p(x: float) -> float:
    """Compute log(1 + x), in a form that vectorises in a compiled loss.

    Parameters
    ----------
    x : float
        A number above -1.

    Returns
    -------
    float
        `math.log1p(x)`, which stays accurate for tiny x.

    Examples
    --------
    >>> from gdfast.losses import log1p
    >>> log1p(1e-20)
    1e-20
    """
    return math.log1p(x)


@intrinsic
def _bits(typing_context: Any, x: Any) -> Any:
    return types.int64(types.float64), _reinterpret


@intrinsic
def _from_bits(typing_context: Any, bits: Any) -> Any:
    return types.float64(types.int64), _reinterpret


def _reinterpret(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(args[0], context.get_value_type(signature.return_type))


@intrinsic
def _polynomial(typing_context: Any, coefficients: Any, x: Any) -> Any:
    """Estrin's scheme, whose chain of dependent operations is much shorter than Horner's."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        terms = [builder.extract_value(args[0], i) for i in range(coefficients.count)]
        power, fuse = args[1], ("contract",)
        while len(terms) > 1:
            terms = [
                builder.fadd(low, builder.fmul(high, power, flags=fuse), flags=fuse)
                for low, high in zip(terms[::2], terms[1::2], strict=False)
            ] + terms[len(terms) & ~1 :]
            power = builder.fmul(power, power)
        return terms[0]

    return types.float64(coefficients, types.float64), generate


@inline
def _log_with_correction(x: float, lost: float) -> float:
    """log(x + lost) for a normal positive x = 2^k m, from log(m) = 2 atanh((m - 1) / (m + 1))."""
    shifted = _bits(x) + (_ONE_BITS - _SQRT_HALF_BITS)
    k = _from_bits(_ROUNDER_BITS | ((shifted >> 52) & 0x7FF)) - (_ROUNDER + 1023.0)
    m = _from_bits((shifted & _MANTISSA) + _SQRT_HALF_BITS)
    s = (m - 1.0 + (lost if k == 0.0 else 0.0)) / (m + 1.0)
    regular = k * _LN2 + s * _polynomial(_ATANH_SERIES, s * s)
    special = -math.inf if x == 0.0 else (x if x > 0.0 else math.nan)
    return regular if (x > 0.0) & (x < math.inf) else special


@overload(exp, jit_options=INLINE_FLAGS, strict=False)
def _compiled_exp(x: Any) -> Callable[[float], float]:
    def from_series(x: float) -> float:
        rounded = x * (1.0 / _LN2) + _ROUNDER
        k = rounded - _ROUNDER
        remainder = x - k * _LN2_HIGH - k * _LN2_LOW
        half_power = _from_bits((_bits(rounded) + 1022) << 52)
        regular = 2.0 * _polynomial(_EXP_SERIES, remainder) * half_power
        return 0.0 if x < -707.0 else (math.inf if x > 709.78 else regular)

    return from_series


@overload(log, jit_options=INLINE_FLAGS, strict=False)
def _compiled_log(x: Any) -> Callable[[float], float]:
    def from_series(x: float) -> float:
        lift = 64.0 if x < 1e-300 else 0.0  # Makes a subnormal number normal.
        return _log_with_correction(x * (2.0**64 if lift else 1.0), 0.0) - lift * _LN2

    return from_series


@overload(log1p, jit_options=INLINE_FLAGS, strict=False)
def _compiled_log1p(x: Any) -> Callable[[float], float]:
    def from_series(x: float) -> float:
        rounded = 1.0 + x
        return _log_with_correction(rounded, x - (rounded - 1.0))

    return from_series
