"""Data on a cluster of two workers, and data ten times larger than the memory allowed."""

import sys
from functools import partial

import numpy as np
import pytest

import gdfast
from benchmarks import data, tuning
from benchmarks.beyond_memory import N_COLUMNS, SOURCES, fit_with_little_memory, two_workers
from benchmarks.harness import Suite, describe, needs
from benchmarks.problems import Problem
from benchmarks.rivals import Rival
from tests import reference

AGAINST_DASK_GLM = Suite("logistic regression on two workers", worst=10)
AGAINST_MEMORY = Suite("two workers against memory", worst=0.5)
LITTLE_MEMORY = Suite("ten times the memory allowed")

pytestmark = pytest.mark.full  # They take minutes, 10 GB of memory and 6 GB of disk.

CHUNK_ROWS = 125_000  # 100 MB.
#: Seconds after which a solver that has not arrived gets no tighter tolerance.
PATIENCE = 20


@pytest.fixture(scope="module")
def client():
    pytest.importorskip("distributed")
    with two_workers() as client:
        yield client


def on_workers(client, array, chunk_rows):
    """`array` as a Dask array whose chunks are dealt out to the workers in turn."""
    import dask.array as da

    workers, chunks = sorted(client.nthreads()), []
    for index, start in enumerate(range(0, len(array), chunk_rows)):
        chunk = array[start : start + chunk_rows]
        future = client.scatter(chunk, workers[index % len(workers)], direct=True, hash=False)
        chunks.append(da.from_delayed(future, chunk.shape, chunk.dtype))
    return persisted(da.concatenate(chunks))


def persisted(array):
    from distributed import wait

    wait(array := array.persist())
    return array


@pytest.fixture(scope="module")
def logistic(client, rows):
    X = data.gaussian(rows(8 * CHUNK_ROWS), N_COLUMNS, correlated=True)
    problem = Problem(X, data.targets(X, "log_loss"), "log_loss")
    return problem, partial(on_workers, client, chunk_rows=len(X) // 8)


def dask_glm_solver(name, tol, **options):
    return needs("dask_glm", name, tol, options, id=f"dask-glm-{name}")


@pytest.mark.filterwarnings("ignore")  # The gap is the judge.
@pytest.mark.parametrize(
    ("solver", "first_tol", "options"),
    [
        pytest.param(None, None, None, id="gdfast"),
        dask_glm_solver("lbfgs", 1e-4),
        dask_glm_solver("newton", 1e-1),
        dask_glm_solver("gradient_descent", 1e-7),
        dask_glm_solver("proximal_grad", 1e-7, lamduh=0.0),
        dask_glm_solver("admm", 1e-2, lamduh=0.0, max_iter=20),
    ],
)
def test_logistic_regression(race, smoke, logistic, solver, first_tol, options):
    problem, distribute = logistic
    name, y = describe(problem.X, "correlated", "8 chunks"), distribute(problem.y)
    if solver is None:
        fit = partial(gdfast.fit, distribute(problem.X), y, loss="log_loss")
        result = race(AGAINST_DASK_GLM, name, "gdfast", fit)
        gap = problem.gap(reference.parameters(result))
        race.note(gap=gap, setting=f"{result.n_passes} passes")
        assert gap <= problem.accuracy
        return

    from dask_glm import algorithms

    # It is spared adding the intercept's column and scaling the others.
    X = distribute(np.column_stack([problem.X, np.ones(len(y))]))
    algorithm = partial(getattr(algorithms, solver), X, y, normalize=False, **options)

    def solve(asked, _, tol):
        if asked is not problem:
            return algorithm(max_iter=1)  # The warm-up.
        limits = {"lbfgs": {"tol": tol * len(y)}, "admm": {"abstol": tol / 100, "reltol": tol}}
        theta = np.asarray(algorithm(**limits.get(solver, {"tol": tol})))
        return theta[:-1], theta[-1]

    rival = Rival(f"dask-glm {solver}", "dask_glm", solve, orders="C", tol=first_tol)
    best = tuning.best_attempt(rival, problem, 0 if smoke else PATIENCE, keep_layout=True)
    race(AGAINST_DASK_GLM, name, rival.name, best.call, first_round=best.first_round)
    race.note(gap=best.gap, counts=best.counts, setting=best.setting)


@pytest.fixture(scope="module")
def four_gigabytes(client, rows):
    X = data.gaussian(rows(40 * CHUNK_ROWS), N_COLUMNS)
    return X, on_workers(client, X, len(X) // 40)


@pytest.mark.parametrize("entrant", ["in memory", "gdfast on Dask"])
@pytest.mark.parametrize("loss", ["squared_error", "log_loss"])
def test_the_price_of_a_cluster(race, client, four_gigabytes, loss, entrant):
    X, chunked = four_gigabytes
    y = data.targets(X, loss)
    inputs = (X, y) if entrant == "in memory" else (chunked, on_workers(client, y, len(y) // 40))
    result = race(
        AGAINST_MEMORY,
        describe(X, loss, "40 chunks"),
        entrant,
        partial(gdfast.fit, *inputs, loss=loss, n_jobs=2),
        answer=lambda result: result.objective,
        tolerance=1e-8,
    )
    race.note(setting=f"{result.n_passes} passes")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the allowance")
@pytest.mark.parametrize("source", SOURCES)
def test_ten_times_the_memory(race, smoke, source, tmp_path):
    allowance, data_bytes = (64 << 20, 10**8) if smoke else (384 << 20, 6 * 10**9)
    n_rows = data_bytes // (N_COLUMNS * np.dtype(SOURCES[source]).itemsize)
    report = fit_with_little_memory(source, n_rows, allowance, tmp_path)
    race.enter(
        LITTLE_MEMORY,
        f"{n_rows:,} x {N_COLUMNS} from {source}",
        "gdfast",
        [report["seconds"]],
        peak_bytes=report["process_bytes"],
        data_bytes=report["data_bytes"],
        setting=f"{report['passes']} passes",
    )
    assert report["error"] < 0.02
    assert smoke or 10 * report["process_bytes"] <= report["data_bytes"]
