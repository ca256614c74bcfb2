"""Makes Numba's simulator quick, and strict about memory that was never written."""

import os
import sys
import threading

import numpy as np

from tests.cuda.machine import HAS_DEVICE, SIMULATED


def _poisoned(shape, dtype):
    dtype = np.dtype(getattr(dtype, "name", dtype))  # Numba's types have NumPy's names.
    return np.full(shape, np.nan if dtype.kind == "f" else np.iinfo(dtype).max, dtype)


def _shared_array(memory, shape, dtype):
    # The simulator's own can give two threads different arrays, if they ask at once.
    caller = sys._getframe(1)
    key = caller.f_code, caller.f_lineno
    return memory._allocations.setdefault(key, _poisoned(shape, dtype))


def _meet(thread):
    block = vars(thread._manager)
    if "barrier" not in block:
        block.setdefault("barrier", threading.Barrier(block["block_state"].size, timeout=60))
    block["barrier"].wait()


def _is_still_alive(thread):
    thread.join(0.05)
    return threading.Thread.is_alive(thread)


def _prepare_simulator():
    from numba import cuda
    from numba.cuda.simulator import kernel, kernelapi

    from gdfast.backends.cuda import blocks
    from gdfast.jit import elementary

    # Each simulated thread is a real one. Small blocks keep them few, and a barrier saves the
    # simulator from polling them; it also times out if some of them never reach it.
    blocks.THREADS = int(os.environ.get("SIMULATED_THREADS", "16"))
    kernel.BlockThread.syncthreads = _meet
    kernel.BlockThread.is_alive = _is_still_alive

    kernelapi.FakeCUDAShared.array = _shared_array
    kernelapi.FakeCUDALocal.array = lambda _, shape, dtype: _poisoned(shape, dtype)
    cuda.device_array = lambda shape, dtype: cuda.to_device(_poisoned(shape, dtype))
    elementary.math = np  # Like a GPU, it gives infinity where `math` raises.


if SIMULATED and HAS_DEVICE:
    _prepare_simulator()
