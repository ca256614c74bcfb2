"""One GPU: its context, its memory, and the arrays that other libraries keep there.

All work goes on the default stream and ends in a copy to the host that waits for it, so nothing is
still reading a caller's array when a public function returns.
"""

import contextlib
import math
import sys
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda.cudadrv import driver
from numba.cuda.cudadrv.error import CudaSupportError

from gdfast.arrays import Array
from gdfast.backends.cuda.blocks import RESIDENT_BLOCKS, THREADS, DeviceArray, ceil_div
from gdfast.backends.cuda.requirements import INSTALL

_OUT_OF_MEMORY = 2  # The driver's code for it.


class Gpu:
    """Allocate and launch only inside `with gpu.active()`."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._scratch: dict[Hashable, DeviceArray] = {}
        with self.active():
            # The simulator's device has none to count.
            processors = getattr(cuda.current_context().device, "MULTIPROCESSOR_COUNT", 1)
        #: How many blocks run at once.
        self.n_blocks: int = RESIDENT_BLOCKS * processors

    @classmethod
    def current(cls) -> "Gpu":
        """The one that this thread has selected, or else the first."""
        _check_system()
        selected = cuda.gpus.current
        return cls(0 if selected is None else int(selected.id))

    @classmethod
    def holding(cls, data: Any) -> "Gpu":
        _check_system()
        return cls(ordinal_of(data))

    def active(self) -> contextlib.AbstractContextManager[None]:
        """Make this the thread's GPU, and restore the caller's afterwards."""
        context: contextlib.AbstractContextManager[None] = cuda.gpus[self.ordinal]
        return context

    def blocks_for(self, n_items: int, per_block: int = THREADS) -> int:
        """Kernels loop over their items, so a grid need never be larger than the GPU."""
        return min(ceil_div(n_items, per_block), self.n_blocks)

    def empty(self, shape: tuple[int, ...], dtype: Any = np.float64) -> DeviceArray:
        with _allocating(math.prod(shape) * np.dtype(dtype).itemsize):
            return cuda.device_array(shape, dtype)

    def upload(self, array: Array) -> DeviceArray:
        """A copy in the same order, C or Fortran."""
        if not (array.flags.forc and array.flags.aligned):
            array = array.copy(order="K")
        with _allocating(array.nbytes):
            return cuda.to_device(array)

    def scratch(self, name: str, *shape: int, dtype: Any = np.float64) -> DeviceArray:
        """An array that is kept from pass to pass, since allocating may wait for the GPU."""
        key = (name, shape, np.dtype(dtype))
        if key not in self._scratch:
            self._scratch[key] = self.empty(shape, dtype)
        return self._scratch[key]

    def put(self, name: str, array: Array) -> DeviceArray:
        """`scratch` that holds a copy of `array`."""
        copy = self.scratch(name, *array.shape, dtype=array.dtype)
        copy.copy_to_device(np.ascontiguousarray(array))
        return copy


def describe(data: Any) -> dict[str, Any]:
    """Another library's array as its CUDA array interface. A vector becomes one column."""
    description = dict((data.detach() if _is_tensor(data) else data).__cuda_array_interface__)
    if description.get("mask") is not None:
        raise ValueError("masked arrays have no GPU path")
    if len(description["shape"]) == 1:
        strides = description.get("strides")
        description["shape"] = (*description["shape"], 1)
        description["strides"] = strides and (*strides, np.dtype(description["typestr"]).itemsize)
    return description


def ordinal_of(data: Any) -> int:
    """Which GPU holds an array that is not empty."""
    attribute = driver.binding.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(driver.driver.cuPointerGetAttribute(attribute, describe(data)["data"][0]))


def borrow(data: Any) -> DeviceArray:
    """A view of another library's array, once the work that fills it has finished."""
    if _is_tensor(data):  # PyTorch's interface names no stream.
        sys.modules["torch"].cuda.current_stream(data.device).synchronize()
    # Numba waits for a stream that is named, and would then go on using it for this array.
    return cuda.from_cuda_array_interface(describe(data), owner=data, sync=True).bind(0)


def download(data: Any) -> Array:
    """A copy on the host of another library's array."""
    with Gpu.holding(data).active():
        copy: Array = borrow(data).copy_to_host()
    return copy.reshape(data.__cuda_array_interface__["shape"])


def _is_tensor(data: Any) -> bool:
    return "torch" in sys.modules and isinstance(data, sys.modules["torch"].Tensor)


def _check_system() -> None:
    try:
        n_gpus = len(cuda.gpus)
    except CudaSupportError as error:
        reason = " ".join(str(error).split())
        missing = "no GPU is visible" if "NO_DEVICE" in reason else "no NVIDIA driver can be used"
        raise RuntimeError(f'{missing}, so use device="cpu" ({reason})') from None
    if n_gpus == 0:
        raise RuntimeError('no GPU is visible, so use device="cpu"')
    if not cuda.is_available():
        raise RuntimeError(f"the CUDA compiler (NVVM) is missing: {INSTALL}")


@contextlib.contextmanager
def _allocating(n_bytes: int) -> Iterator[None]:
    try:
        yield
    except driver.CudaAPIError as error:
        if error.code != _OUT_OF_MEMORY:
            raise
        free = cuda.current_context().get_memory_info().free
        raise MemoryError(
            f"the GPU has {free / 1e6:,.0f} MB free, too little for an array of "
            f'{n_bytes / 1e6:,.0f} MB; use float32, fewer rows or device="cpu"'
        ) from None
