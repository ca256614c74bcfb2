"""Kernels that fetch rows, or find one, for the host."""

import math

from numba import cuda

from gdfast.backends.cuda.blocks import DeviceArray, Kernel, own_items


@Kernel
def gather_rows(table: DeviceArray, rows: DeviceArray, out: DeviceArray) -> None:
    n = table.shape[1]
    for entry in range(*own_items(rows.size * n)):
        out[entry // n, entry % n] = table[rows[entry // n], entry % n]


@Kernel
def find_not_finite(table: DeviceArray, found: DeviceArray) -> None:
    """Lower found[0] to the first entry, counted row by row, that is NaN or infinite."""
    n = table.shape[1]
    for entry in range(*own_items(table.size)):
        if not math.isfinite(table[entry // n, entry % n]):
            cuda.atomic.min(found, 0, entry)
            return
