"""Passes with several outputs against NumPy's and SciPy's two products, and a linear probe."""

import time

import numpy as np
import pytest

import gdfast
from benchmarks import data, real_data
from benchmarks.harness import Suite, describe, needs

FEW = Suite("pass with 2 to 16 outputs", worst=2, headline=True)
MANY = Suite("pass with more outputs", worst=0.9)
SPARSE = Suite("sparse pass with several outputs", worst=2)
PROBE = Suite("linear probe, to a gap of 1e-4", worst=5)

DENSE = [(60_000, 784, 2), (60_000, 784, 10), (200_000, 100, 4), (100_000, 200, 16)]
DENSE += [(50_000, 384, 45), (20_000, 768, 256), (10_000, 768, 1000)]
PASSES = [
    *((data.gaussian, (m, n, dtype), k) for m, n, k in DENSE for dtype in ("float32", "float64")),
    *((real_data.wordnet, (), k) for k in (3, 45)),
    *((real_data.linux_documents, ("counts",), k) for k in (8, 29)),
    (real_data.flights, (), 10),
]


@pytest.fixture(scope="module", params=PASSES, ids=lambda p: f"{p[0].__name__}{p[1]}-{p[2]}")
def outputs(request, rows):
    load, arguments, k = request.param
    dense = load is data.gaussian
    X = load(rows(arguments[0]), *arguments[1:]) if dense else load(*arguments)[0]
    rng, (m, n) = np.random.default_rng(1), X.shape
    y, theta = rng.standard_normal((m, k), X.dtype), rng.standard_normal((k, n), X.dtype) / n**0.5
    return (FEW if k <= 16 else MANY) if dense else SPARSE, X, y, theta


@pytest.mark.parametrize("entrant", ["gdfast", "NumPy or SciPy"])
def test_pass(race, outputs, entrant):
    suite, X, y, theta = outputs

    def two_products():
        errors = X @ theta.T
        errors -= y
        return errors.T @ X / len(y)

    call = (lambda: gdfast.gradient(X, y, theta)) if entrant == "gdfast" else two_products
    race(
        suite,
        describe(X, f"{len(theta)} outputs"),
        entrant,
        call,
        answer=np.asarray,
        tolerance=1e-4,
    )


@pytest.fixture(scope="module")
def probe(rows, smoke):
    """The data, and gdfast's objective and seconds after each epoch."""
    X, y = data.embeddings(rows(200_000), *((32, 20) if smoke else (768, 1000)))
    options = {"loss": "multinomial", "alpha": 1 / len(y)}
    gdfast.fit(X[:5000, :100].copy(), y[:5000] % 20, **options)  # Compiles.
    start, trace = time.perf_counter(), []

    def note(state):
        trace.append((state.objective, time.perf_counter() - start))

    result = gdfast.fit(X, y, callback=note, **options)
    assert result.converged
    return X, y, result.objective * (1 + 1e-4), trace, time.perf_counter() - start


def pytorch_trace(X, y, target, patience):
    """L-BFGS's objective and seconds at each pass, until it reaches `target` or time is up."""
    import torch

    start, trace, (X, y) = time.perf_counter(), [], map(torch.from_numpy, (X, y))
    w, b = (torch.zeros(*size, int(y.max()) + 1, requires_grad=True) for size in [X.shape[1:], ()])
    steps = torch.optim.LBFGS(
        [w, b],
        max_iter=10_000,
        history_size=10,
        line_search_fn="strong_wolfe",
        tolerance_grad=0,
        tolerance_change=0,
    )

    def objective():
        steps.zero_grad()
        value = torch.nn.functional.cross_entropy(torch.addmm(b, X, w), y) + w.square().sum() / (
            2 * len(y)
        )
        trace.append((value.item(), time.perf_counter() - start))
        if trace[-1][0] <= target or trace[-1][1] > patience:
            raise TimeoutError
        value.backward()
        return value

    with pytest.raises(TimeoutError):
        steps.step(objective)
    return trace


@pytest.mark.full
@pytest.mark.parametrize("entrant", ["gdfast", needs("torch", "PyTorch L-BFGS")])
def test_linear_probe(race, probe, entrant):
    """A rival that runs out of patience is entered with the time that it had taken by then."""
    X, y, target, trace, whole = probe
    seconds = next(seconds for value, seconds in trace if value <= target)
    setting = f"{whole:.0f} s to the optimum"
    if entrant != "gdfast":
        value, seconds = pytorch_trace(X, y, target, max(1.2 * PROBE.worst * seconds, 10))[-1]
        setting = "arrived" if value <= target else f"stopped {value / target - 1:.0e} short"
        assert value > target * (1 - 2e-4), "PyTorch found a better optimum"
    race.enter(PROBE, describe(X, f"{y.max() + 1:,} classes"), entrant, [seconds], setting=setting)
