"""`fit` with a named step: shuffled epochs, per sample and in mini-batches.

Entrants shuffle differently, so what must agree is how far they brought the loss down. The step
leaves them part of the way to the optimum, where an epoch too few or a wrong step would show.
"""

from functools import partial

import numpy as np
import pytest

import gdfast
from benchmarks import data, pure_python
from benchmarks.data import Shape
from benchmarks.harness import Suite, describe, full, needs, peak_bytes
from gdfast import baseline

PER_SAMPLE = Suite("per-sample SGD", against=("scikit-learn",), worst=4, mean=7, headline=True)
MINI_BATCH = Suite(
    "mini-batch epochs", against=("NumPy", "PyTorch"), worst=2, mean=5, headline=True
)
SMALL = Suite("epochs beside pure Python", against=("pure Python",))

EPOCHS = 3
MEGABYTES = 96


def shapes(*usual):
    """The `usual` pairs of columns and dtype, and the rest of the grid for `--full`."""
    grid = [(n, dtype) for n in (8, 37, 101, 1000) for dtype in ("float64", "float32")]
    return [(pytest.param if pair in usual else full)(Shape(*pair, MEGABYTES)) for pair in grid]


def with_gdfast(X, y, rate, batch_size, optimizer):
    options = {"batch_size": batch_size, "optimizer": optimizer, "max_iter": EPOCHS, "tol": None}
    return gdfast.fit(X, y, fit_intercept=False, learning_rate=rate, **options).coef


def with_scikit_learn(X, y, rate, batch_size, optimizer):
    from sklearn.linear_model import SGDRegressor

    options = {"learning_rate": "constant", "max_iter": EPOCHS, "tol": None, "random_state": 0}
    return SGDRegressor(penalty=None, fit_intercept=False, eta0=rate, **options).fit(X, y).coef_


def with_numpy(X, y, rate, batch_size, optimizer):
    if batch_size == 1:
        return baseline.per_sample_sgd(X, y, rate, EPOCHS)
    batches = baseline.shuffled_batches(X, y, batch_size, EPOCHS)
    return baseline.descend(np.zeros_like(X[0]), batches, rate, optimizer)


def with_pytorch(X, y, rate, batch_size, optimizer):
    """Written by hand: autograd, `torch.optim` and a `DataLoader` would each slow it down."""
    import torch

    def take(tensor, rows):
        return tensor.index_select(0, torch.from_numpy(rows))

    X, y = torch.from_numpy(X), torch.from_numpy(y)
    batches = baseline.shuffled_batches(X, y, batch_size, EPOCHS, take)
    with torch.inference_mode():
        return baseline.descend(torch.zeros_like(X[0]), batches, rate, optimizer).numpy()


def with_pure_python(X, y, rate, batch_size, optimizer):
    return pure_python.descend(X, y, rate, batch_size, EPOCHS)


TRAINERS = {
    "gdfast": with_gdfast,
    "scikit-learn": with_scikit_learn,
    "NumPy": with_numpy,
    "PyTorch": with_pytorch,
    "pure Python": with_pure_python,
}


def run(race, suite, entrant, X, y, batch_size, optimizer="gd"):
    m, n = X.shape
    # An epoch covers a quarter of the way or so. Adam's rate is a distance in each coefficient.
    rate = 0.25 / -(-m // batch_size) / (n**0.5 if optimizer == "adam" else 1)
    problem = describe(X) if batch_size == 1 else describe(X, f"{optimizer} by {batch_size:,}")
    inputs = (X.tolist(), y.tolist()) if entrant == "pure Python" else (X, y)
    train = partial(TRAINERS[entrant], rate=rate, batch_size=batch_size, optimizer=optimizer)
    call = partial(train, *inputs)
    # gdfast picks its kernels by the size of the data, so only the call itself compiles them.
    warm_up = call if entrant == "gdfast" else partial(train, *(part[:100] for part in inputs))

    def fall_in_loss(coef):
        return np.mean(y**2 - (X @ coef - y) ** 2)

    race(suite, problem, entrant, call, answer=fall_in_loss, tolerance=0.05, warm_up=warm_up)
    if entrant == "gdfast":
        race.note(peak_bytes=peak_bytes(call), data_bytes=X.nbytes + y.nbytes)


@pytest.fixture(
    scope="module",
    params=shapes((8, "float64"), (37, "float32"), (101, "float64"), (1000, "float32")),
    ids=str,
)
def per_sample_table(request, rows):
    return request.param.regression(rows)


@pytest.mark.parametrize("entrant", ["gdfast", "scikit-learn"])
def test_per_sample(race, per_sample_table, entrant):
    run(race, PER_SAMPLE, entrant, *per_sample_table, batch_size=1)


@pytest.fixture(
    scope="module", params=shapes((8, "float64"), (101, "float32"), (1000, "float64")), ids=str
)
def mini_batch_table(request, rows):
    return request.param.regression(rows)


@pytest.mark.parametrize(
    ("batch_size", "entrant"),
    [
        *((size, entrant) for size in (32, 256, 4096) for entrant in ("gdfast", "NumPy")),
        # On batches this small its overhead makes it several times slower than NumPy.
        needs("torch", 32, "PyTorch", marks=[pytest.mark.full]),
        *(needs("torch", size, "PyTorch") for size in (256, 4096)),
    ],
)
@pytest.mark.parametrize("optimizer", ["gd", "adam"])
def test_mini_batch(race, mini_batch_table, optimizer, batch_size, entrant):
    run(race, MINI_BATCH, entrant, *mini_batch_table, batch_size, optimizer)


@pytest.mark.parametrize(
    ("batch_size", "entrant"),
    [
        *((1, entrant) for entrant in ("gdfast", "scikit-learn", "NumPy", "pure Python")),
        *((32, entrant) for entrant in ("gdfast", "NumPy", "pure Python")),
        needs("torch", 32, "PyTorch"),
    ],
)
def test_beside_pure_python(race, rows, batch_size, entrant):
    run(race, SMALL, entrant, *data.regression(rows(20_000), 20), batch_size)
