"""A stand-in for NVIDIA's driver, under the real numba-cuda.

Its memory is the host's. A launch is typed, compiled to PTX for sm_90 and has its arguments packed
just as on an H100, and is then recorded instead of run.
"""

import ctypes
import logging
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from cuda.bindings import driver as binding
from numba.cuda import codegen, dispatcher
from numba.cuda.cudadrv import driver


class Launch(NamedTuple):
    name: str
    library: codegen.CUDACodeLibrary
    ptx: str
    ordinal: int
    n_blocks: int
    #: Those of its arrays: addresses, shapes and strides.
    integers: list[int]


class Driver:
    """Two GPUs. `log` lists the launches, copies and waits in order."""

    def __init__(self):
        self.log, self.launches, self.contexts, self.memory = [], [], [], {}
        self.free_bytes = 1 << 30

    def install(self):
        driver.Driver._cuda_python_wrap_fn = lambda _, name: getattr(self, name)
        driver.Driver.__init__(driver.driver)
        driver.driver.is_initialized, driver.driver.initialization_error = True, None
        driver._logger = logging.getLogger(__name__)
        driver._to_core_stream = lambda stream: stream
        driver.ExperimentalDevice = _h100
        dispatcher._Kernel.bind = lambda kernel: None
        dispatcher.LaunchConfig = SimpleNamespace
        dispatcher.launch = self._launch
        codegen.CUDACodeLibrary.get_cufunc = lambda library: SimpleNamespace(kernel=library)
        return self

    def _launch(self, stream, config, library, *arguments):
        assert not stream
        assert self.contexts, "no GPU is active"
        assert all(isinstance(a, int | ctypes._SimpleCData) for a in arguments)
        integers = [argument for argument in arguments if isinstance(argument, int)]
        ptx, ordinal = library.get_asm_str(), self.cuCtxGetDevice()
        self.log.append(("launch", library.name))
        self.launches.append(Launch(library.name, library, ptx, ordinal, config.grid[0], integers))

    def cuDeviceGetCount(self):
        return 2

    def cuDeviceGetAttribute(self, code, device):
        assert code == binding.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        return 132

    def cuCtxPushCurrent(self, context):
        self.contexts.append(int(context))

    def cuCtxPopCurrent(self):
        return binding.CUcontext(self.contexts.pop())

    def cuCtxGetCurrent(self):
        return binding.CUcontext(self.contexts[-1] if self.contexts else 0)

    def cuCtxGetDevice(self):
        return self.contexts[-1] - 1

    def cuMemGetInfo(self):
        return self.free_bytes, 1 << 30

    def cuMemAlloc(self, size):
        if size > self.free_bytes:
            raise driver.CudaAPIError(binding.CUresult.CUDA_ERROR_OUT_OF_MEMORY, "no memory")
        block = np.zeros(size, np.uint8)
        self.memory[block.ctypes.data] = block, self.cuCtxGetDevice()
        return binding.CUdeviceptr(block.ctypes.data)

    def cuMemFree(self, pointer):
        del self.memory[int(pointer)]

    def cuPointerGetAttribute(self, attribute, pointer):
        assert attribute == binding.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        [ordinal] = [
            ordinal
            for start, (block, ordinal) in self.memory.items()
            if start <= pointer < start + block.size
        ]
        return ordinal

    def cuMemcpyHtoD(self, to, source, size):
        self.log.append(("upload", size))
        ctypes.memmove(to, source, size)

    def cuMemcpyDtoH(self, to, source, size):
        self.log.append(("download", size))
        ctypes.memmove(to, source, size)

    def cuStreamSynchronize(self, stream):
        self.log.append(("wait", stream))


def _h100(ordinal):
    return SimpleNamespace(
        device_id=ordinal,
        name="stand-in",
        uuid=ordinal,
        compute_capability=(9, 0),
        context=SimpleNamespace(handle=binding.CUcontext(ordinal + 1)),
        set_current=lambda: None,
    )
