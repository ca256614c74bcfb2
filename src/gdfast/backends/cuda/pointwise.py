"""From stored scores to the loss, its slopes and its curvatures, with one thread for each row."""

import functools
from typing import Any, NamedTuple

from numba import cuda
from numba.cuda import float64

from gdfast.backends.cuda.blocks import (
    THREADS,
    DeviceArray,
    Kernel,
    device_function,
    own_items,
    sum_over_block,
)
from gdfast.backends.cuda.data import Data, Span, offset_reader, row_at, weigh, weight_of
from gdfast.jit.formulas import tuple_class
from gdfast.losses import Multinomial


class Curvatures(NamedTuple):
    """Asks for the h of `MomentsRequest`, for the first `n_pairs` pairs."""

    n_pairs: int
    pairs: DeviceArray
    damping: float
    h: DeviceArray  # Out: [pair, position]


@device_function
def _own_value(loss: Any, scores: DeviceArray, i: int, y: DeviceArray) -> float:
    total = 0.0
    for c in range(scores.shape[0]):
        total += loss.value(scores[c, i], float64(y[c]))
    return total


@device_function
def _own_slope(loss: Any, z: float, y: DeviceArray, c: int) -> float:
    return loss.derivative(z, float64(y[c]))


@device_function
def _own_curvature(loss: Any, z: float, y: DeviceArray, c: int) -> float:
    return loss.curvature(z, float64(y[c]))


@device_function
def _softmax_value(loss: Any, scores: DeviceArray, i: int, y: DeviceArray) -> float:
    """Leaves the probabilities in place of the scores."""
    value = cuda.local.array(1, float64)
    spare = cuda.local.array(1, float64)
    loss.softmax(scores[:, i : i + 1], y, value, spare, 1)
    return value[0]


@device_function
def _softmax_slope(loss: Any, probability: float, y: DeviceArray, c: int) -> float:
    return probability - (1.0 if y[0] == c else 0.0)


@device_function
def _softmax_curvature(loss: Any, probability: float, y: DeviceArray, c: int) -> float:
    return probability * (1.0 - probability)


@functools.cache
def apply_loss(loss_class: Any, has_offset: bool) -> Kernel:
    formula, offset_of = tuple_class(loss_class), offset_reader(has_offset)
    value_of, slope_of, curvature_of = (
        (_softmax_value, _softmax_slope, _softmax_curvature)
        if issubclass(loss_class, Multinomial)
        else (_own_value, _own_slope, _own_curvature)
    )

    def kernel(
        data: Data,
        span: Span,
        constants: Any,
        scores: DeviceArray,
        curvatures: Curvatures,
        partials: DeviceArray,
    ) -> None:
        """Weighted slopes replace the scores. partials[block] gets the loss and squared slope."""
        scratch = cuda.shared.array(THREADS, float64)
        loss, loss_sum, square_sum = formula(*constants), 0.0, 0.0
        for i in range(*own_items(span.length)):
            row = row_at(span, i)
            y, weight = data.y[row], weight_of(data, row)
            for c in range(scores.shape[0] if has_offset else 0):
                scores[c, i] += offset_of(data, row, c)
            loss_sum += weigh(value_of(loss, scores, i, y), weight)
            for pair in range(curvatures.n_pairs):
                a, b = curvatures.pairs[pair, 0], curvatures.pairs[pair, 1]
                if a == b:
                    h = curvature_of(loss, scores[a, i], y, a) + curvatures.damping
                else:
                    h = -scores[a, i] * scores[b, i]
                curvatures.h[pair, i] = weigh(h, weight)
            for c in range(scores.shape[0]):
                slope = slope_of(loss, scores[c, i], y, c)
                scores[c, i] = weigh(slope, weight)
                square_sum += weigh(slope * slope, weight)
        for k, own in enumerate((loss_sum, square_sum)):
            total = sum_over_block(scratch, own)
            if cuda.threadIdx.x == 0:
                partials[cuda.blockIdx.x, k] = total

    return Kernel(kernel)
