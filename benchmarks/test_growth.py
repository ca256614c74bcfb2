"""One job of ten times the size against ten usual jobs: at 1x, the growth is linear."""

import pytest

from benchmarks import data
from benchmarks.harness import Suite, describe, peak_bytes
from benchmarks.problems import Problem, n_bytes

GROWTH = Suite("ten times the job", worst=1)
FACTOR = 10


def classification(X, classes=2):
    loss = "log_loss" if classes == 2 else "multinomial"
    return Problem(X, data.targets(X, loss, classes), loss, alpha=1e-4)


JOBS = {
    "rows": lambda rows, k: classification(data.gaussian(k * rows(200_000), 20)),
    "columns": lambda rows, k: classification(data.gaussian(rows(200_000), k * 20)),
    "classes": lambda rows, k: classification(data.gaussian(rows(100_000), 20), k * 3),
    "non-zeros": lambda rows, k: classification(data.text_like(rows(50_000), 20_000, k * 15)),
}


@pytest.fixture(scope="module", params=JOBS)
def jobs(request, rows):
    usual, large = (JOBS[request.param](rows, k) for k in (1, FACTOR))
    return f"{request.param}, from {describe(usual.X)}", usual, large


@pytest.mark.parametrize("entrant", ["gdfast", "ten usual jobs"])
def test_growth(race, jobs, entrant):
    name, usual, large = jobs
    job, repeats = (large, 1) if entrant == "gdfast" else (usual, FACTOR)
    results = race(
        GROWTH, name, entrant, lambda: [job.fit() for _ in range(repeats)], warm_up=job.fit
    )
    race.note(peak_bytes=peak_bytes(job.fit), data_bytes=n_bytes(job.X, job.y))
    race.note(setting=f"{results[0].n_passes} passes a fit")
    assert results[0].converged
