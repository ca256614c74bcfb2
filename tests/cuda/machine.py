"""What this process can run CUDA code on."""

import importlib.util
import os

import pytest

HAS_NUMBA_CUDA = importlib.util.find_spec("numba_cuda") is not None
SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"


def _has_device():
    if not HAS_NUMBA_CUDA:
        return False
    from numba import cuda

    return cuda.is_available()


HAS_DEVICE = _has_device()

needs_numba_cuda = pytest.mark.skipif(not HAS_NUMBA_CUDA, reason="numba-cuda is not installed")
needs_gpu = pytest.mark.skipif(SIMULATED or not HAS_DEVICE, reason="there is no GPU")
