"""How kernels are compiled and launched, and how the threads of a block work together.

Every sum is taken in an order that the launch fixes, so results repeat from run to run.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import cuda
from numba.cuda import config

#: In a block. A power of four, so that they also form a square.
THREADS = 256
#: Blocks on one multiprocessor: one loads while the other computes, with 128 registers a thread.
RESIDENT_BLOCKS = 2

DeviceArray = Any

device_function = cuda.jit(device=True)


class Kernel:
    """`kernel(n_blocks, *args)` queues a launch on the default stream, and does not wait."""

    def __init__(self, function: Callable[..., None]) -> None:
        bounds = {} if config.ENABLE_CUDASIM else {"launch_bounds": (THREADS, RESIDENT_BLOCKS)}
        self.dispatcher = cuda.jit(**bounds)(function)

    def __call__(self, n_blocks: int, *args: Any) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Grid size")  # Small work is meant to be.
            launch = self.dispatcher[n_blocks, THREADS]
        launch(*args)


class Split(NamedTuple):
    """A block's threads as `lanes` across the columns times slots down the rows."""

    lanes: int
    #: Neighbouring threads share a row, because its entries are neighbours in memory.
    by_row: bool

    @property
    def slots(self) -> int:
        return THREADS // self.lanes


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two_from(count: int) -> int:
    """The least one that is not below `count`."""
    return 1 << (count - 1).bit_length()


@device_function
def thread_index() -> int:
    """The mask shows the compiler its range, so indices made from it need no test for a sign."""
    return cuda.threadIdx.x & (THREADS - 1)


@device_function
def lane_and_slot(lanes: int, by_row: bool) -> tuple[int, int]:
    thread, slots = thread_index(), THREADS // lanes
    return (thread % lanes, thread // lanes) if by_row else (thread // slots, thread % slots)


@device_function
def _sum_over_group(scratch: DeviceArray, value: float, size: int, stride: int) -> float:
    """The first of each `size` threads, `stride` apart, gets their sum. All threads must call."""
    thread = thread_index()
    member, half = thread // stride % size, size // 2
    scratch[thread] = value
    while half:
        cuda.syncthreads()
        if member < half:
            scratch[thread] += scratch[thread + half * stride]
        half //= 2
    total: float = scratch[thread]
    cuda.syncthreads()
    return total


@device_function
def sum_over_lanes(scratch: DeviceArray, value: float, lanes: int, by_row: bool) -> float:
    """Valid in lane 0."""
    return _sum_over_group(scratch, value, lanes, 1 if by_row else THREADS // lanes)


@device_function
def sum_over_slots(scratch: DeviceArray, value: float, lanes: int, by_row: bool) -> float:
    """Valid in slot 0."""
    return _sum_over_group(scratch, value, THREADS // lanes, lanes if by_row else 1)


@device_function
def sum_over_block(scratch: DeviceArray, value: float) -> float:
    """Valid in thread 0."""
    return _sum_over_group(scratch, value, THREADS, 1)


@device_function
def own_items(count: int) -> tuple[int, int, int]:
    """The range of this thread's items, when the whole grid shares `count` of them."""
    return cuda.blockIdx.x * THREADS + cuda.threadIdx.x, count, cuda.gridDim.x * THREADS
