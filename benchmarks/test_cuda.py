"""The GPU against its memory limit, against CuPy and PyTorch, and against the CPU.

Every entrant ends with its answer on the host, so none is timed before the GPU has finished.
"""

from functools import partial

import numpy as np
import pytest

import gdfast
from benchmarks import data
from benchmarks.harness import MEMORY_LIMIT, Suite, describe, needs
from gdfast.baseline import squared_error_gradient
from tests.cuda.machine import needs_gpu

pytestmark = needs_gpu

RESIDENT = Suite("fused gradient on a GPU", against=("CuPy", "PyTorch"), mean=2, limit=1.3)
GRADIENT_BY_SIZE = Suite("gradient on a GPU, against the CPU")
FIT_BY_SIZE = Suite("fit on a GPU, against the CPU")

ENTRIES = 1_000_000_000
LAYOUTS = [(n, dtype, order) for n in (8, 100, 1000) for dtype in ("f4", "f8") for order in "CF"]


@pytest.fixture(scope="module")
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture(scope="module", params=LAYOUTS, ids=str)
def resident(request, cupy, rows):
    n, dtype, order = request.param
    cupy.get_default_memory_pool().free_all_blocks()
    # A smaller GPU gets what fits in half its memory. The problem's name shows the size.
    room = cupy.cuda.Device().mem_info[1] // 2 // np.dtype(dtype).itemsize
    m, rng = rows(min(ENTRIES, room) // n), cupy.random.default_rng(0)
    X = rng.random((m, n), dtype) if order == "C" else rng.random((n, m), dtype).T
    return describe(X, f"{order} order"), X, rng.random(m, dtype)


@pytest.mark.parametrize("entrant", ["gdfast", MEMORY_LIMIT, "CuPy", needs("torch", "PyTorch")])
def test_resident(race, resident, cupy, entrant):
    problem, X, y = resident
    if entrant == MEMORY_LIMIT:
        flat = X.ravel(order="K")
        race(RESIDENT, problem, entrant, lambda: float(flat.sum() + y.sum()))
        return
    call = _gradient_call(entrant, cupy, X, y, np.ones(X.shape[1], X.dtype))
    tolerance = 1e-2 if X.dtype == np.float32 else 1e-9
    race(RESIDENT, problem, entrant, call, answer=np.asarray, tolerance=tolerance)


def _gradient_call(entrant, cupy, X, y, w):
    if entrant == "gdfast":
        return partial(gdfast.gradient, X, y, w)
    arrays = cupy.asarray(w), X, y
    if entrant == "CuPy":
        return lambda: squared_error_gradient(*arrays).get()
    import torch

    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    tensors = [torch.from_dlpack(array) for array in arrays]
    return lambda: squared_error_gradient(*tensors).cpu()


@pytest.fixture(scope="module", params=[10**power for power in range(3, 8)])
def growing(request, rows, smoke):
    if smoke and rows(request.param) < request.param:
        pytest.skip("shrunk sizes would repeat")
    return data.regression(request.param, 100)


@pytest.mark.parametrize("entrant", ["gdfast, resident", "gdfast, with transfer", "CPU"])
@pytest.mark.parametrize("suite", [GRADIENT_BY_SIZE, FIT_BY_SIZE], ids=["gradient", "fit"])
def test_against_the_cpu(race, growing, suite, entrant):
    """Shows the size at which the GPU overtakes the CPU."""
    from numba import cuda

    X, y = map(cuda.to_device, growing) if "resident" in entrant else growing
    device = "cpu" if entrant == "CPU" else "cuda"

    def call():
        if suite is FIT_BY_SIZE:
            return gdfast.fit(X, y, device=device).coef
        return gdfast.gradient(X, y, np.ones(X.shape[1]), device=device)

    race(suite, describe(X), entrant, call, answer=np.asarray, tolerance=1e-3)
