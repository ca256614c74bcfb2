"""A block: the scores, targets and losses of a few rows, indexed [plane, output, row].

Taking the loss of many rows at once lets it vectorise. Where it is computed is all that losses and
matrices share.
"""

import math
from typing import Any

import numpy as np

from gdfast.arrays import Array
from gdfast.jit.formulas import INTEGER, POINTER, REAL, Compiled, Template, call, unpack, view
from gdfast.jit.policy import inline, kernel
from gdfast.jit.simd import padded
from gdfast.losses import BaseLoss, Multinomial

SCORE, TARGET, VALUE, SLOPE, CURVATURE, WEIGHT = range(6)
PLANES = 6
_NEARLY_SURE = 1e-5
_LEAST_RADIUS = 1e-14  # Relative to the score. A difference of slopes any closer is rounding.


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


@inline
def apply_curvatures(formula: Compiled, block: Array, count: int, budget: float) -> None:
    """With a `budget` above zero these are the minorant's curvatures: see `MomentsRequest`."""
    call(formula, (block, block.shape[1], block.shape[2], count, budget))


@kernel
def differentiate(
    slopes: Compiled, curvatures: Compiled, block: Array, count: int, budget: float
) -> None:
    """Fill in a block that has its scores, targets and weights."""
    apply(slopes, block, count)
    apply_curvatures(curvatures, block, count, budget)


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


@inline
def _minorant_curvature(loss: Any, z: float, y: float, h: float, budget: float) -> float:
    """That of a parabola which stays below the loss until it has risen `budget` above the tangent.

    It is zero for a row whose curvature `h` fades sooner than that: one near a kink, or far out
    where the loss has flattened.
    """
    radius = math.sqrt(2.0 * budget / h) + _LEAST_RADIUS * abs(z)
    slope = loss.derivative(z, y)
    rise, fall = loss.derivative(z + radius, y) - slope, slope - loss.derivative(z - radius, y)
    share = min(min(rise, fall) / (radius * h), 1.0)
    return h * share * share if (rise >= 0.5 * radius * h) & (fall >= 0.5 * radius * h) else 0.0


def _curvatures(
    constants: Any, data: Any, n_outputs: int, length: int, count: int, budget: float
) -> float:
    loss, block = unpack(constants), view(data, (PLANES, n_outputs, length))
    for c in range(n_outputs):
        for i in range(count):
            block[CURVATURE, c, i] = loss.curvature(block[SCORE, c, i], block[TARGET, c, i])
        for i in range(count if budget > 0.0 else 0):
            z, y, h = block[SCORE, c, i], block[TARGET, c, i], block[CURVATURE, c, i]
            block[CURVATURE, c, i] = _minorant_curvature(
                loss, z, y, h, budget / block[WEIGHT, 0, i]
            )
    return 0.0


def _softmax_slopes(constants: Any, data: Any, n_outputs: int, length: int, count: int) -> float:
    """Leaves the probabilities in SCORE, and each row's whole loss under the first output."""
    loss, block = unpack(constants), view(data, (PLANES, n_outputs, length))
    loss.softmax(block[SCORE], block[TARGET, 0], block[VALUE, 0], block[SLOPE, 0], count)
    # The other classes' chances add up to 1 - p without its cancellation.
    others = block[CURVATURE, 0]
    for i in range(count):
        others[i] = 0.0
    for c in range(n_outputs):
        for i in range(count):
            chance = block[SLOPE, c, i] = block[SCORE, c, i]
            others[i] += 0.0 if block[TARGET, 0, i] == c else chance
    for i in range(count):
        rest = others[i]
        block[SLOPE, int(block[TARGET, 0, i]), i] = -rest
        if rest < _NEARLY_SURE:  # There -log(1 - rest) has more digits as a series.
            block[VALUE, 0, i] = rest * (1.0 + rest * (0.5 + rest / 3.0))
    return 0.0


def _softmax_curvatures(
    _: Any, data: Any, n_outputs: int, length: int, count: int, budget: float
) -> float:
    """Leaves in SCORE the factors whose products are minus the curvatures between classes.

    A minorant leaves out the classes whose chances a step within the budget could halve.
    """
    block = view(data, (PLANES, n_outputs, length))
    largest, rest = block[TARGET, 1], block[VALUE, 1]
    for i in range(count):
        largest[i] = 0.0
    for c in range(n_outputs):
        chances = block[SCORE, c]
        for i in range(count):
            chance = chances[i] if chances[i] * block[WEIGHT, 0, i] >= 8.0 * budget else 0.0
            chances[i], rest[i] = chance, rest[i] + min(chance, largest[i])
            largest[i] = max(chance, largest[i])
    per_root = block[CURVATURE, n_outputs - 1]  # It is overwritten last.
    for i in range(count):
        per_root[i] = 1.0 / math.sqrt(largest[i] + rest[i] + 1e-100)
    for c in range(n_outputs):
        chances, curvatures = block[SCORE, c], block[CURVATURE, c]
        for i in range(count):
            factor, others = chances[i] * per_root[i], (largest[i] - chances[i]) + rest[i]
            chances[i], curvatures[i] = factor, factor * others * per_root[i]
    for i in range(count):
        rest[i] = 0.0
    return 0.0


_SINGLE_SLOPE = Template(_single_slope, REAL, REAL, POINTER)
_BLOCK = POINTER, INTEGER, INTEGER, INTEGER
_SLOPES, _SOFTMAX_SLOPES = (Template(each, *_BLOCK) for each in (_slopes, _softmax_slopes))
_CURVATURES, _SOFTMAX_CURVATURES = (
    Template(each, *_BLOCK, REAL) for each in (_curvatures, _softmax_curvatures)
)
