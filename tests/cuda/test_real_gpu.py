"""What only hardware can show: scale, races between threads, and other libraries' streams."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gdfast
from gdfast import losses
from tests.cuda.examples import example
from tests.cuda.machine import needs_gpu

pytestmark = needs_gpu


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    return torch


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("n", [8, 37, 1000, 5000])
def test_a_full_grid_agrees_and_repeats(n, order, dtype):
    X, y, weights = example(losses.LogLoss(), 20_000_003 // n, n)
    X, theta = X.astype(dtype, order=order), np.linspace(-1, 1, n) / np.sqrt(n)
    cpu, first, second = (
        gdfast.gradient(X, y, theta, loss="log_loss", sample_weight=weights, device=device)
        for device in ("cpu", "cuda", "cuda")
    )
    assert_allclose(first, cpu, atol=1e-12)
    assert_array_equal(first, second)


@pytest.mark.parametrize("n", [8, 150])
@pytest.mark.parametrize("name", ["squared_error", "poisson", "multinomial"])
def test_the_automatic_solver_reaches_the_optimum(name, n):
    X, y, _ = example(losses.BY_NAME[name], 200_003, n)
    cpu, gpu = (gdfast.fit(X, y, loss=name, alpha=1e-3, device=d) for d in ("cpu", "cuda"))
    assert gpu.converged
    assert gpu.objective == pytest.approx(cpu.objective, rel=1e-8)


@pytest.mark.parametrize("order", "CF")
def test_more_than_2_to_the_31_entries(cupy, order):
    m, n = 2**25 + 5, 64
    if cupy.cuda.Device().mem_info[0] < 5 * m * n:
        pytest.skip("needs 11 GB of GPU memory")
    X, y = cupy.zeros((m, n), np.float32, order), cupy.ones(m, np.float32)
    X[-1, -1] = m
    assert_allclose(gdfast.gradient(X, y, np.zeros(n)), -np.eye(n)[-1], rtol=1e-6)
    del X
    cupy.get_default_memory_pool().free_all_blocks()


def test_cupy_views_filled_on_another_stream(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        table = cupy.zeros((4_000_000, 9))
        for _ in range(200):  # Still under way when gdfast is called.
            table += 1
        result = gdfast.gradient(table[::-1, :8], table[:, 8], np.zeros(8))
    assert_allclose(result, np.full(8, -(200.0**2)))


def test_tensors_filled_on_another_stream(torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        table = torch.zeros((4_000_000, 9), device="cuda")
        for _ in range(200):
            table += 1
        table.requires_grad_()
        result = gdfast.gradient(table[:, :8], table[:, 8], np.zeros(8))
    assert_allclose(result, np.full(8, -(200.0**2)))


@pytest.mark.parametrize("device", [None, "cpu"])
def test_an_estimator_takes_tensors(torch, device):
    X, y, _ = example(losses.LogLoss(), 5000, 6)
    expected = gdfast.LogisticRegression().fit(X, y).predict_proba(X)
    X, y = torch.from_numpy(X).cuda(), torch.from_numpy(y).cuda()
    model = gdfast.LogisticRegression(device=device).fit(X, y)
    assert_allclose(model.predict_proba(X), expected, atol=1e-4)


def test_too_little_memory():
    from gdfast.backends.cuda.device import Gpu

    gpu = Gpu.current()
    with gpu.active(), pytest.raises(MemoryError, match="too little"):
        gpu.empty((1 << 42,))
