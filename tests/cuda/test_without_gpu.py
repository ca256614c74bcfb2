"""What happens where the GPU cannot be used, or is not wanted."""

import importlib
import sys
from importlib import metadata
from types import SimpleNamespace

import numpy as np
import pytest

import gdfast
from tests.cuda.machine import HAS_DEVICE, SIMULATED, needs_numba_cuda

X, Y = np.arange(6.0).reshape(3, 2), np.arange(3.0)


@pytest.fixture
def fit_with_numba_cuda(monkeypatch):
    """Fit on the GPU as if for the first time, with this version installed, or none."""

    def fit(version):
        def installed(name):
            if version is None:
                raise metadata.PackageNotFoundError(name)
            return version

        for name in [name for name in sys.modules if name.startswith("gdfast") and "cuda" in name]:
            monkeypatch.delitem(sys.modules, name)
        monkeypatch.setattr(metadata, "version", installed)
        gdfast.fit(X, Y, device="cuda")

    return fit


def test_no_extra(fit_with_numba_cuda):
    with pytest.raises(ImportError, match=r'needs numba-cuda: .* pip install ".\[cu12\]"'):
        fit_with_numba_cuda(None)


def test_a_numpy_that_is_too_new(fit_with_numba_cuda, monkeypatch):
    monkeypatch.setattr(np, "__version__", "2.5.0rc1")
    with pytest.raises(ImportError, match=r"0\.30\.4 cannot compile under NumPy 2\.5\.0rc1"):
        fit_with_numba_cuda("0.30.4")


@needs_numba_cuda
@pytest.mark.skipif(HAS_DEVICE, reason="there is a GPU")
def test_this_machine_does_not_fall_back_to_the_cpu():
    with pytest.raises(RuntimeError, match=r"no NVIDIA driver can be used|no GPU is visible"):
        gdfast.fit(X, Y, device="cuda")


@needs_numba_cuda
@pytest.mark.skipif(SIMULATED, reason="the simulator has no driver")
@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("Call to cuInit results in CUDA_ERROR_NO_DEVICE (100)", "no GPU is visible"),
        ("CUDA driver library cannot be found.", "no NVIDIA driver can be used"),
        (None, r"the CUDA compiler \(NVVM\) is missing"),
    ],
)
def test_a_system_that_lacks_something(monkeypatch, failure, message):
    cuda = importlib.import_module("numba.cuda")

    class Gpus:
        def __len__(self):
            if failure:
                raise cuda.CudaSupportError(failure)
            return 1

    monkeypatch.setattr(cuda, "gpus", Gpus())
    monkeypatch.setattr(cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match=message):
        gdfast.fit(X, Y, device="cuda")


class OnGpu:
    """Copies itself to the host as PyTorch's tensors do, and as CuPy's arrays do."""

    is_cuda = True

    def __init__(self, values):
        self._values = values

    def numpy(self, *, force):
        return self._values

    def get(self, order):
        return self._values


@pytest.mark.parametrize(("library", "cls"), [("torch", "Tensor"), ("cupy", "ndarray")])
def test_the_cpu_asks_a_library_for_its_own_copy(monkeypatch, library, cls):
    monkeypatch.setitem(sys.modules, library, SimpleNamespace(**{cls: OnGpu}))
    theta, weights, labels = np.ones((3, 2)), Y + 1, Y.astype(int)
    expected = gdfast.gradient(X, labels, theta, loss="multinomial", sample_weight=weights)
    *arrays, weights = map(OnGpu, (X, labels, theta, weights))
    actual = gdfast.gradient(*arrays, loss="multinomial", sample_weight=weights, device="cpu")
    np.testing.assert_array_equal(actual, expected)


def test_score_takes_targets_and_weights_on_a_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=OnGpu))
    model = gdfast.Ridge().fit(X, Y)
    assert model.score(X, OnGpu(Y), OnGpu(Y + 1)) == model.score(X, Y, Y + 1)
