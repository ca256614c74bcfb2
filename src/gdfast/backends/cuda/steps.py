"""The kernels of a mini-batch epoch: the order of its rows, and one update of the parameters."""

import functools
import inspect
from typing import Any

from numba import cuda
from numba.cuda import float64, int64

from gdfast.backends.cuda.blocks import (
    THREADS,
    DeviceArray,
    Kernel,
    device_function,
    own_items,
    sum_over_block,
)
from gdfast.backends.cuda.data import Span, row_at
from gdfast.backends.cuda.formulas import for_device
from gdfast.jit.formulas import tuple_class
from gdfast.kernels.shuffle import fill_order
from gdfast.kernels.update import Update, moved


@device_function
def _get(array: DeviceArray, position: int) -> Any:
    return array.flat[position]


@device_function
def _put(array: DeviceArray, position: int, value: Any) -> None:
    array.flat[position] = value


_fill_order = for_device(inspect.unwrap(fill_order), get=_get, put=_put)
_moved = for_device(moved)


@Kernel
def shuffle_rows(keys: DeviceArray, visited: Span, order: DeviceArray) -> None:
    """Put the visited rows in the order that the CPU would take for these keys."""
    position = cuda.local.array((1, 1), int64)
    for i in range(*own_items(visited.length)):
        _fill_order(keys, visited.length, i, position)
        order[i] = row_at(visited, position[0, 0])


@functools.cache
def take_step(rule_class: Any) -> Kernel:
    formula = tuple_class(rule_class)

    def kernel(
        update: Update,
        mean_weight: float,
        theta: DeviceArray,
        state: DeviceArray,
        objectives: DeviceArray,
        sums: DeviceArray,
        n_rows: int,
        step: int,
        rate: float,
    ) -> None:
        """Move `theta` by a batch's `Pass.sums`, with one block for each output.

        The objective as the batch's rows met it is added to objectives[output].
        """
        scratch = cuda.shared.array(THREADS, float64)
        rule, n, table = formula(*update.rule), theta.shape[1] - 1, update.penalty
        corrections, per_weight = rule.corrections(step), 1.0 / (n_rows * mean_weight)
        for c in range(cuda.blockIdx.x, theta.shape[0], cuda.gridDim.x):
            slope_sum, penalty, shift = sums[c * (n + 1) + n], 0.0, 0.0
            for j in range(cuda.threadIdx.x, n, THREADS):
                before, memory = theta[c, j], (state[c, 0, j], state[c, 1, j])
                slope = (sums[c * (n + 1) + j] - update.center[j] * slope_sum) * per_weight
                k, scale = min(j, table.shape[1] - 1), update.inverse_scale[j]
                terms = table[0, k], table[1, k], table[2, k], table[3, k]
                theta[c, j], state[c, 0, j], state[c, 1, j] = _moved(
                    rule, before, slope, memory, corrections, rate, terms, scale
                )
                penalty += terms[0] * abs(before) + 0.5 * terms[1] * before * before
                shift += update.center[j] * (before - theta[c, j])
            penalty, shift = sum_over_block(scratch, penalty), sum_over_block(scratch, shift)
            if cuda.threadIdx.x == 0:
                loss = sums[theta.size] / mean_weight if c == 0 else 0.0
                objectives[c] += loss + n_rows * penalty
                if update.fit_intercept:
                    direction, state[c, 0, n], state[c, 1, n] = rule.move(
                        slope_sum * per_weight, state[c, 0, n], state[c, 1, n], corrections
                    )
                    theta[c, n] += shift - rate * direction

    return Kernel(kernel)
