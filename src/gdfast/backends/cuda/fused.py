"""The fused pass for one output: scores, loss and gradient from one reading of X.

A block holds a tile of whole rows in its threads' registers, 128 bytes each. The threads pool their
shares of each score in shared memory, one thread takes each row's loss, and all of them then add
their entries, times the slopes, to the columns' sums, which also stay in registers.
"""

import functools
from typing import Any, NamedTuple

from numba import cuda
from numba.cuda import float64, uint64

from gdfast.backends.cuda.blocks import (
    THREADS,
    DeviceArray,
    Kernel,
    Split,
    ceil_div,
    lane_and_slot,
    power_of_two_from,
    sum_over_block,
    sum_over_slots,
    thread_index,
)
from gdfast.backends.cuda.data import (
    Data,
    Span,
    lies_by_row,
    offset_reader,
    row_at,
    weigh,
    weight_of,
)
from gdfast.jit.formulas import tuple_class

_THREAD_BYTES = 128
_MOST_COLUMNS, _MOST_ROWS = 16, 8  # For one thread: more would spill registers.
_LEAST_SLOTS = 4  # Down a stored column, so that a tile takes whole 32-byte sectors from it.
_MOST_POOLS = 16


class Tile(NamedTuple):
    """A thread holds `depth` rows, a slot apart, of `width` columns, a lane apart."""

    split: Split
    width: int
    depth: int

    @classmethod
    def of(cls, X: DeviceArray) -> "Tile | None":
        """None if the rows are too long."""
        n_columns, itemsize, by_row = X.shape[1], X.dtype.itemsize, lies_by_row(X)
        # Neighbouring threads should be many in the direction in which X is stored.
        if by_row:
            lanes = min(power_of_two_from(ceil_div(n_columns, 4)), THREADS)
        else:
            lanes = power_of_two_from(ceil_div(n_columns, _MOST_COLUMNS))
            lanes = min(lanes, THREADS // _LEAST_SLOTS)
        width = ceil_div(n_columns, lanes)
        if width > _MOST_COLUMNS:
            return None
        depth = min(_THREAD_BYTES // itemsize // power_of_two_from(width), _MOST_ROWS)
        return cls(Split(lanes, by_row), width, depth)

    @property
    def n_rows(self) -> int:
        return self.split.slots * self.depth


@functools.cache
def fused_pass(loss_class: Any, tile: Tile, listed: bool, has_offset: bool) -> Kernel:
    formula, offset_of = tuple_class(loss_class), offset_reader(has_offset)
    (lanes, by_row), slots = tile.split, tile.split.slots
    width, depth, n_rows = tile.width, tile.depth, tile.n_rows
    n_coefficients = lanes * width
    turns = ceil_div(n_rows, THREADS)  # The losses that one thread takes.
    # With few rows and many lanes, spare threads first add the lanes up into fewer pools.
    pools = min(THREADS // n_rows, _MOST_POOLS) if n_rows < THREADS else lanes
    pitch = n_rows + 1  # Odd, so that lanes fall in different banks.

    def kernel(
        data: Data, span: Span, constants: Any, theta: DeviceArray, partials: DeviceArray
    ) -> None:
        """partials[block] gets the gradient, then the sums of the loss and its squared slope."""
        coefficients = cuda.shared.array(n_coefficients, float64)
        shares = cuda.shared.array((lanes, pitch), float64)
        slopes = cuda.shared.array(n_rows, float64)
        scratch = cuda.shared.array(THREADS, float64)
        x = cuda.local.array((depth, width), data.X.dtype)
        gradient = cuda.local.array(width, float64)
        targets = cuda.local.array(turns, data.y.dtype)
        weights = cuda.local.array(turns, float64)
        offsets = cuda.local.array(turns, float64)

        loss, n, thread = formula(*constants), data.X.shape[1], thread_index()
        span = Span(span.rows, listed, span.start, span.length)  # A constant, so no branch.
        lane, slot = lane_and_slot(lanes, by_row)
        for j in range(thread, n_coefficients, THREADS):
            coefficients[j] = theta[0, j] if j < n else 0.0
        for k in range(width):
            gradient[k] = 0.0
        intercept = theta[0, n]
        # Only a thread's last column can lie past the end. It repeats one, with coefficient zero.
        last_column = min(lane + (width - 1) * lanes, n - 1)
        slope_sum = loss_sum = square_sum = 0.0
        cuda.syncthreads()

        for first in range(cuda.blockIdx.x * n_rows, span.length, cuda.gridDim.x * n_rows):
            # All loads come before any use, so that they are in flight together.
            for r in range(depth):
                row = row_at(span, first + slot + r * slots)
                for k in range(width):
                    column = lane + k * lanes if k < width - 1 else last_column
                    x[r, k] = data.X[row, uint64(column)]
            for turn in range(turns):
                row = row_at(span, first + (thread + turn * THREADS) % n_rows)
                targets[turn], weights[turn] = data.y[row, 0], weight_of(data, row)
                offsets[turn] = offset_of(data, row, 0)

            for r in range(depth):
                share = 0.0
                for k in range(width):
                    share += x[r, k] * coefficients[lane + k * lanes]
                shares[lane, slot + r * slots] = share
            cuda.syncthreads()
            if pools < lanes:
                pool, i = thread // n_rows, thread % n_rows
                if pool < pools:
                    share = 0.0
                    for k in range(lanes // pools):
                        share += shares[pool + k * pools, i]
                    shares[pool, i] = share
                cuda.syncthreads()

            for turn in range(turns):
                i = thread + turn * THREADS
                if i < n_rows:
                    z = intercept + offsets[turn] if has_offset else intercept
                    y = float64(targets[turn])
                    weight = weights[turn] if first + i < span.length else 0.0
                    for pool in range(pools):
                        z += shares[pool, i]
                    slope = loss.derivative(z, y)
                    slopes[i] = weigh(slope, weight)
                    slope_sum += weigh(slope, weight)
                    loss_sum += weigh(loss.value(z, y), weight)
                    square_sum += weigh(slope * slope, weight)
            cuda.syncthreads()

            for r in range(depth):
                slope = slopes[slot + r * slots]
                for k in range(width):
                    gradient[k] += x[r, k] * slope

        for k in range(width):
            total = sum_over_slots(scratch, gradient[k], lanes, by_row)
            if slot == 0 and lane + k * lanes < n:
                partials[cuda.blockIdx.x, lane + k * lanes] = total
        for k, own in enumerate((slope_sum, loss_sum, square_sum)):
            total = sum_over_block(scratch, own)
            if thread == 0:
                partials[cuda.blockIdx.x, n + k] = total

    return Kernel(kernel)
