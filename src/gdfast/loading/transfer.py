"""Telling arrays on a GPU from the rest, and copying them to the host."""

import importlib
import sys
from typing import Any


def is_on_gpu(data: Any) -> bool:
    # PyTorch refuses the interface, with another error, for a tensor that requires gradients.
    return getattr(data, "is_cuda", None) is True or hasattr(data, "__cuda_array_interface__")


def to_host(data: Any) -> Any:
    """A NumPy copy of an array on a GPU, and anything else as it is.

    PyTorch and CuPy make their own copies, on their own streams and without numba-cuda.
    """
    if not is_on_gpu(data):
        return data
    if "torch" in sys.modules and isinstance(data, sys.modules["torch"].Tensor):
        return data.numpy(force=True)
    if "cupy" in sys.modules and isinstance(data, sys.modules["cupy"].ndarray):
        return data.get(order="A")
    return importlib.import_module("gdfast.backends.cuda.device").download(data)
