"""`gradient`: the fused pass against the memory limit, and against array libraries."""

from functools import partial

import numpy as np
import pytest

import gdfast
from benchmarks import data, pure_python, streaming
from benchmarks.data import Shape
from benchmarks.harness import MEMORY_LIMIT, Suite, describe, full, needs, peak_bytes
from gdfast.baseline import squared_error_gradient

FUSED = Suite("fused gradient", against=("NumPy",), mean=2, limit=1.3, headline=True)
OTHER_INPUTS = Suite("gradient on other inputs", worst=1, mean=2)

DTYPES = ("float64", "float32")
SHAPES = [
    *(Shape(n, dtype, 256) for n in (8, 37, 100, 1000) for dtype in DTYPES),
    *(full(Shape(n, dtype, 256)) for n in (9, 13, 16, 50, 255, 999) for dtype in DTYPES),
]


INPUTS = {
    "tiny": lambda rows: data.gaussian(400, 12),
    "medium": lambda rows: data.gaussian(rows(10_000), 30),
    "wide": lambda rows: data.gaussian(200, rows(50_000)),
    "Fortran": lambda rows: np.asfortranarray(data.gaussian(rows(400_000), 40)),
    "DataFrame": lambda rows: data.data_frame(data.gaussian(rows(400_000), 40)),
    "sparse": lambda rows: data.text_like(rows(200_000), rows(100_000)),
}


def prepare(entrant, X, y):
    """The entrant's call, with the data already in the form that it likes."""
    w = np.linspace(-1, 1, X.shape[1], dtype=y.dtype) / X.shape[1] ** 0.5
    if entrant == "gdfast":
        return partial(gdfast.gradient, X, y, w)
    if entrant == "pure Python":
        return partial(pure_python.gradient, X.tolist(), y.tolist(), w.tolist())
    if entrant == "PyTorch":
        import torch

        return partial(squared_error_gradient, *map(torch.from_numpy, (w, X, y)))
    if hasattr(X, "to_numpy"):
        return lambda: squared_error_gradient(w, X.to_numpy(), y)
    return partial(squared_error_gradient, w, X, y)


def run(race, suite, problem, entrant, X, y):
    call = prepare(entrant, X, y)
    tolerance = 1e-3 if y.dtype == np.float32 else 1e-10
    race(suite, problem, entrant, call, answer=np.asarray, tolerance=tolerance)
    return call


@pytest.fixture(scope="module", params=SHAPES, ids=str)
def large(request, rows):
    return request.param.regression(rows)


@pytest.mark.parametrize("entrant", ["gdfast", MEMORY_LIMIT, "NumPy", needs("torch", "PyTorch")])
def test_fused(race, large, entrant):
    X, y = large
    if entrant == MEMORY_LIMIT:
        found = race(FUSED, describe(X), entrant, streaming.fastest_reader(X, y))
        assert found == streaming.checksum(X, y)
        return
    call = run(race, FUSED, describe(X), entrant, X, y)
    if entrant == "gdfast":
        race.note(peak_bytes=peak_bytes(call), data_bytes=X.nbytes + y.nbytes)


@pytest.fixture(scope="module", params=INPUTS)
def other(request, rows):
    X = INPUTS[request.param](rows)
    return describe(X, request.param), X, np.random.default_rng(1).normal(size=X.shape[0])


@pytest.mark.parametrize("entrant", ["gdfast", "NumPy"])
def test_other_inputs(race, other, entrant):
    problem, X, y = other
    run(race, OTHER_INPUTS, problem, entrant, X, y)


@pytest.mark.parametrize("entrant", ["gdfast", "NumPy", needs("torch", "PyTorch"), "pure Python"])
def test_beside_pure_python(race, rows, entrant):
    X, y = data.regression(rows(50_000), 20)
    suite = Suite("gradient beside pure Python", against=("pure Python",))
    run(race, suite, describe(X), entrant, X, y)
