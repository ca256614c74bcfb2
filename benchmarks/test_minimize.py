"""`minimize`, against the same steps in a NumPy loop and in `torch.optim`."""

from functools import partial

import numpy as np
import pytest

import gdfast
from benchmarks.harness import Suite, needs
from gdfast import baseline

MINIMIZE = Suite("minimize", against=("NumPy", "PyTorch"), worst=1, mean=2)
RATE = 0.01


def with_gdfast(function, x0, optimizer, steps):
    options = {"optimizer": optimizer, "learning_rate": RATE, "max_iter": steps, "tol": None}
    return gdfast.minimize(function, x0, **options).x


def with_numpy(function, x0, optimizer, steps):
    return baseline.descend(x0.copy(), [()] * steps, RATE, optimizer, lambda x: function(x)[1])


def with_pytorch(function, x0, optimizer, steps):
    import torch

    x = x0.copy()
    tensor = torch.from_numpy(x)
    rule = {"gd": torch.optim.SGD, "adam": torch.optim.Adam}[optimizer]([tensor], RATE, fused=True)
    for _ in range(steps):
        tensor.grad = torch.from_numpy(function(x)[1])
        rule.step()
    return x


MINIMIZERS = {"gdfast": with_gdfast, "NumPy": with_numpy, "PyTorch": with_pytorch}


@pytest.mark.parametrize("entrant", ["gdfast", "NumPy", needs("torch", "PyTorch")])
@pytest.mark.parametrize("optimizer", ["gd", "adam"])
@pytest.mark.parametrize(("size", "steps"), [(2, 200), (1000, 200), (1_000_000, 10)])
def test_minimize(race, rows, size, steps, optimizer, entrant):
    curvature = np.linspace(0.1, 1, rows(size))

    def bowl(x):
        slope = curvature * x
        # Not a BLAS call, whose threads would compete with the entrant's.
        return np.einsum("i,i", slope, x) / 2, slope

    call = partial(MINIMIZERS[entrant], bowl, np.full(len(curvature), 5.0), optimizer, steps)
    problem = f"{len(curvature):,} variables, {steps} steps of {optimizer}"
    race(MINIMIZE, problem, entrant, call, answer=np.asarray, tolerance=1e-9)
