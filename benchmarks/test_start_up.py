"""A new process that imports gdfast and fits, against one that only imports scikit-learn."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import pytest

from benchmarks.harness import Suite

SUITES = {
    "warm": Suite("start-up, warm cache", worst=1),
    "cold": Suite("start-up, cold cache", worst=1 / 5),
}
PROBLEM = "import, and fit 5,000 x 9"
FIT = """
import numpy as np, gdfast
X = np.random.default_rng(0).normal(size=(5000, 9))
assert np.allclose(gdfast.fit(X, X.sum(axis=1)).coef, 1)
"""


def run(script, cache):
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(cache)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.parametrize("entrant", ["gdfast", "import sklearn.linear_model"])
@pytest.mark.parametrize("cache", SUITES)
def test_start_up(race, tmp_path, cache, entrant):
    script = FIT if entrant == "gdfast" else entrant

    def start():
        run(script, tmp_path if cache == "warm" else tempfile.mkdtemp(dir=tmp_path))

    # Even with a cold cache, the modules' files have been read before.
    warm_up = partial(run, "import gdfast", tmp_path) if (cache, script) == ("cold", FIT) else start
    race(SUITES[cache], PROBLEM, entrant, start, warm_up=warm_up)
