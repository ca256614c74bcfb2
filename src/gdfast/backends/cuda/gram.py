"""The matrix of second moments: the sum over rows of h (x - center)(x - center)^T.

A block makes one square tile of it from two panels of X in shared memory, and each thread a patch
of 4 by 4 in registers. Where the tile is small, the spare threads share out the panels' rows.
"""

import math

from numba import cuda
from numba.cuda import float64

from gdfast.backends.cuda.blocks import (
    THREADS,
    DeviceArray,
    Kernel,
    device_function,
    lane_and_slot,
    power_of_two_from,
    sum_over_slots,
)
from gdfast.backends.cuda.data import Span, row_at

_PATCH = 4
#: Entries of X in a panel.
PANEL = 8 * THREADS
_PADDED_PANEL = PANEL + PANEL // _PATCH  # Each row has one more, against bank conflicts.


def tile_side(n_columns: int) -> int:
    return min(max(power_of_two_from(n_columns), _PATCH), _PATCH * math.isqrt(THREADS))


@device_function
def _centered(X: DeviceArray, row: int, column: int, center: DeviceArray) -> float:
    return float64(X[row, column] - center[column]) if column < X.shape[1] else 0.0


@Kernel
def sum_outer_products(
    X: DeviceArray,
    span: Span,
    side: int,
    by_row: bool,
    center: DeviceArray,
    h: DeviceArray,
    partials: DeviceArray,
    n_parts: int,
) -> None:
    """partials[part] gets [pair, column, column], flattened. Tiles above the diagonal are zero."""
    left = cuda.shared.array(_PADDED_PANEL, float64)
    right = cuda.shared.array(_PADDED_PANEL, float64)
    scratch = cuda.shared.array(THREADS, float64)
    sums = cuda.local.array((_PATCH, _PATCH), float64)
    n, n_pairs = X.shape[1], h.shape[0]
    n_tiles, depth, pitch, step = (n + side - 1) // side, PANEL // side, side + 1, side // _PATCH
    patch, slot = lane_and_slot(step * step, True)
    patch_down, patch_across = patch // step, patch % step
    load_column, load_row = lane_and_slot(side, by_row)

    for job in range(cuda.blockIdx.x, n_parts * n_pairs * n_tiles * n_tiles, cuda.gridDim.x):
        across, down = job % n_tiles * side, job // n_tiles % n_tiles * side
        pair, part = job // n_tiles // n_tiles % n_pairs, job // n_tiles // n_tiles // n_pairs
        for a in range(_PATCH):
            for b in range(_PATCH):
                sums[a, b] = 0.0
        for first in range(part * depth, span.length if across <= down else 0, n_parts * depth):
            count = min(depth, span.length - first)
            for i in range(load_row, count, THREADS // side):
                row, at = row_at(span, first + i), i * pitch + load_column
                left[at] = _centered(X, row, down + load_column, center) * h[pair, first + i]
                right[at] = _centered(X, row, across + load_column, center)
            cuda.syncthreads()
            for i in range(slot, count, THREADS // (step * step)):
                for a in range(_PATCH):
                    factor = left[i * pitch + patch_down + a * step]
                    for b in range(_PATCH):
                        sums[a, b] += factor * right[i * pitch + patch_across + b * step]
            cuda.syncthreads()
        for a in range(_PATCH):
            for b in range(_PATCH):
                total = sum_over_slots(scratch, sums[a, b], step * step, True)
                j, k = down + patch_down + a * step, across + patch_across + b * step
                if slot == 0 and j < n and k < n:
                    partials[part, (pair * n + j) * n + k] = total
