"""A block: the scores, targets and losses of a few rows, indexed [plane, output, row].

Taking the loss of many rows at once lets it vectorise. Where it is computed is all that losses and
matrices share.
"""

from typing import Any

import numpy as np

from gdfast.arrays import Array
from gdfast.jit.formulas import INTEGER, POINTER, REAL, Compiled, Template, call, unpack, view
from gdfast.jit.policy import inline, kernel
from gdfast.jit.simd import padded
from gdfast.losses import BaseLoss, Multinomial

SCORE, TARGET, VALUE, SLOPE, CURVATURE, WEIGHT = range(6)
PLANES = 6


def new_block(n_outputs: int, n_rows: int) -> Array:
    return np.zeros((PLANES, n_outputs, padded(n_rows)))


def compile_slopes(loss: BaseLoss) -> Compiled:
    """The formula that fills a block's VALUE and SLOPE."""
    return (_SOFTMAX_SLOPES if isinstance(loss, Multinomial) else _SLOPES).bind(loss)


def compile_single_slope(loss: BaseLoss) -> Compiled:
    """The formula (z, y, out) -> slope for one score, which leaves the loss in out[0]."""
    return _SINGLE_SLOPE.bind(loss)


def compile_curvatures(loss: BaseLoss) -> Compiled:
    """The formula that fills a block's CURVATURE, after its slopes."""
    return (_SOFTMAX_CURVATURES if isinstance(loss, Multinomial) else _CURVATURES).bind(loss)


@inline
def apply(formula: Compiled, block: Array, count: int) -> None:
    call(formula, (block, block.shape[1], block.shape[2], count))


apply_once = kernel(apply)


def _slopes(constants: Any, data: Any, n_outputs: int, length: int, count: int) -> float:
    loss, block = unpack(constants), view(data, (PLANES, n_outputs, length))
    for c in range(n_outputs):
        for i in range(count):
            z, y = block[SCORE, c, i], block[TARGET, c, i]
            block[VALUE, c, i] = loss.value(z, y)
            block[SLOPE, c, i] = loss.derivative(z, y)
    return 0.0


def _single_slope(constants: Any, z: float, y: float, out: Any) -> float:
    loss = unpack(constants)
    slope = loss.derivative(z, y)
    out[0] = loss.value(z, y)
    return slope


def _curvatures(constants: Any, data: Any, n_outputs: int, length: int, count: int) -> float:
    loss, block = unpack(constants), view(data, (PLANES, n_outputs, length))
    for c in range(n_outputs):
        for i in range(count):
            block[CURVATURE, c, i] = loss.curvature(block[SCORE, c, i], block[TARGET, c, i])
    return 0.0


def _softmax_slopes(constants: Any, data: Any, n_outputs: int, length: int, count: int) -> float:
    """Leaves the probabilities in SCORE, and each row's whole loss under the first output."""
    loss, block = unpack(constants), view(data, (PLANES, n_outputs, length))
    loss.softmax(block[SCORE], block[TARGET, 0], block[VALUE, 0], block[SLOPE, 0], count)
    for c in range(n_outputs):
        for i in range(count):
            block[SLOPE, c, i] = block[SCORE, c, i] - (1.0 if block[TARGET, 0, i] == c else 0.0)
    return 0.0


def _softmax_curvatures(_: Any, data: Any, n_outputs: int, length: int, count: int) -> float:
    block = view(data, (PLANES, n_outputs, length))
    for c in range(n_outputs):
        for i in range(count):
            block[CURVATURE, c, i] = block[SCORE, c, i] * (1.0 - block[SCORE, c, i])
    return 0.0


_SINGLE_SLOPE = Template(_single_slope, REAL, REAL, POINTER)
_SLOPES, _CURVATURES, _SOFTMAX_SLOPES, _SOFTMAX_CURVATURES = (
    Template(function, POINTER, INTEGER, INTEGER, INTEGER)
    for function in (_slopes, _curvatures, _softmax_slopes, _softmax_curvatures)
)
