"""Products with X of any width, for several outputs at a time, and the sum of blocks' parts."""

from numba import cuda
from numba.cuda import float64

from gdfast.backends.cuda.blocks import (
    THREADS,
    DeviceArray,
    Kernel,
    Split,
    lane_and_slot,
    sum_over_lanes,
    sum_over_slots,
)
from gdfast.backends.cuda.data import Span, row_at

#: The outputs that one load from X serves.
GROUP = 4


@Kernel
def score_rows(
    X: DeviceArray, span: Span, split: Split, theta: DeviceArray, scores: DeviceArray
) -> None:
    """Write scores[output, position in the span]."""
    scratch = cuda.shared.array(THREADS, float64)
    sums = cuda.local.array(GROUP, float64)
    n, n_outputs, slots = X.shape[1], theta.shape[0], THREADS // split.lanes
    lane, slot = lane_and_slot(split.lanes, split.by_row)
    for first in range(cuda.blockIdx.x * slots, span.length, cuda.gridDim.x * slots):
        row = row_at(span, first + slot)
        for group in range(0, n_outputs, GROUP):
            for c in range(GROUP):
                sums[c] = 0.0
            for j in range(lane, n, split.lanes):
                x = X[row, j]
                for c in range(GROUP):
                    sums[c] += x * theta[min(group + c, n_outputs - 1), j]
            for c in range(GROUP):
                if group + c < n_outputs:
                    total = sum_over_lanes(scratch, sums[c], split.lanes, split.by_row)
                    if lane == 0 and first + slot < span.length:
                        scores[group + c, first + slot] = total + theta[group + c, n]


@Kernel
def sum_columns(
    X: DeviceArray,
    span: Span,
    split: Split,
    center: DeviceArray,
    squared: bool,
    factors: DeviceArray,
    partials: DeviceArray,
    n_parts: int,
) -> None:
    """Sum factors[output, position] times x - center, or its square, and then times 1.

    partials[part] gets [output, column + 1], flattened.
    """
    scratch = cuda.shared.array(THREADS, float64)
    sums = cuda.local.array(GROUP, float64)
    n, n_outputs, slots = X.shape[1], factors.shape[0], THREADS // split.lanes
    lane, slot = lane_and_slot(split.lanes, split.by_row)
    n_strips, n_groups = n // split.lanes + 1, (n_outputs + GROUP - 1) // GROUP
    for job in range(cuda.blockIdx.x, n_parts * n_strips * n_groups, cuda.gridDim.x):
        group = job % n_groups * GROUP
        j = job // n_groups % n_strips * split.lanes + lane
        part = job // (n_groups * n_strips)
        for c in range(GROUP):
            sums[c] = 0.0
        for i in range(part * slots + slot, span.length if j <= n else 0, n_parts * slots):
            x = X[row_at(span, i), j] - center[j] if j < n else 1.0
            x *= x if squared else 1.0
            for c in range(GROUP):
                sums[c] += x * factors[min(group + c, n_outputs - 1), i]
        for c in range(GROUP):
            if group + c < n_outputs:
                total = sum_over_slots(scratch, sums[c], split.lanes, split.by_row)
                if slot == 0 and j <= n:
                    partials[part, (group + c) * (n + 1) + j] = total


@Kernel
def add_parts(
    partials: DeviceArray, n_parts: int, lanes: int, out: DeviceArray, offset: int, fresh: bool
) -> None:
    """Add the first `n_parts` rows of `partials` to out[offset:] or, if `fresh`, replace it."""
    scratch = cuda.shared.array(THREADS, float64)
    size = partials.shape[1]
    lane, slot = lane_and_slot(lanes, True)
    for first in range(cuda.blockIdx.x * lanes, size, cuda.gridDim.x * lanes):
        j, total = first + lane, 0.0
        for part in range(slot, n_parts if j < size else 0, THREADS // lanes):
            total += partials[part, j]
        total = sum_over_slots(scratch, total, lanes, True)
        if slot == 0 and j < size:
            out[offset + j] = total if fresh else out[offset + j] + total
