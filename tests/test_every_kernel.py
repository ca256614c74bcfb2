"""Work that runs every CPU kernel, for CI's run under NUMBA_BOUNDSCHECK=1.

Kernels check no index in normal use. A new one fails here until some work below reaches it.
"""

import importlib

import numpy as np
import pytest
from scipy import sparse

import gdfast
from gdfast.backends import gram
from gdfast.jit.policy import kernel
from gdfast.solvers.automatic import banded, routes
from gdfast.solvers.automatic.outcome import Algorithm
from gdfast.solvers.monitor import Monitor
from tests.test_imports import MODULES
from tests.test_routes import posed


def table(m, n):
    """Sizes should leave remainders after whole vectors and blocks."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(m, n)) * (rng.random((m, n)) < 0.7)
    return X, X[:, 0] + rng.normal(size=m), rng.normal(size=(m, 3))


def solve(algorithm, *case):
    with np.errstate(all="ignore"):
        assert routes.descend(posed(*case)[0], None, 1e-9, Monitor(1000), algorithm).reason == "tol"


def passes():
    X, y, offset = table(131, 9)
    for data in (X, sparse.csr_array(X)):
        for given in (offset, offset[:, 0]):
            model = gdfast.fit(data, np.digitize(y, [-1, 1]), loss="multinomial", offset=given)
        model.predict(data)
    gram(sparse.csr_array(X), np.ones(len(X)))


def steps():
    X, y, offset = table(20_011, 9)
    gdfast.minimize(lambda x: (x @ x, 2 * x), np.ones(9), learning_rate=0.1)
    for batch_size in (None, 1, 7):
        for targets, given in [(y, offset[:, 0]), (offset, offset[::-1])]:
            for bounds in (None, (0, 1)):
                method = {"learning_rate": 1e-3, "batch_size": batch_size, "max_iter": 1}
                gdfast.fit(X.copy("F"), targets, offset=given, alpha=0.1, bounds=bounds, **method)


def newton():
    solve(Algorithm.COMPILED_NEWTON, "small", "multinomial", 0.01, 0.5)
    solve(Algorithm.COMPILED_NEWTON, "small", "poisson", 0.0, 0.0)
    solve(Algorithm.NEWTON, "small", "log_loss", 0.01, 0.5)
    solve(Algorithm.NEWTON, "text", "log_loss", 0.01, 0.0)


def dual_ascent():
    for kind in ("text", "medium"):
        solve(Algorithm.DUAL_ASCENT, kind, "hinge", 0.1, 0.0)
    solve(Algorithm.DUAL_ASCENT, "text", "multinomial", 0.01, 0.5)


def band():
    X = sparse.diags_array([1.0, 2.0, -1.0], offsets=[0, 1, 2], shape=(699, 701), format="csr")
    banded.find(X, np.ones(701)).factor(np.ones(699), np.ones(701), np.zeros(701))


def streams():
    for n in (9, 1027):  # With and without a covariance matrix.
        X, y, _ = table(301, n)
        X[-5, 1] = 1e4
        for layout in (np.asarray, sparse.csr_array):
            for loss in ("squared_error", "huber"):
                model = gdfast.SGDRegressor(loss=loss)
                for rows in (slice(200), slice(200, None)):
                    model.partial_fit(layout(X[rows]), y[rows])


#: By the module that defines the kernels, work that between it runs them all.
WORK = {
    "kernels.block": [newton, streams],
    "kernels.coordinates": [newton],
    "kernels.curvature": [newton],
    "kernels.dual": [dual_ascent],
    "kernels.dual_rows": [dual_ascent],
    "kernels.fused": [passes],
    "kernels.gather": [steps],
    "kernels.givens": [band],
    "kernels.mini_batch": [steps],
    "kernels.online": [streams],
    "kernels.per_sample": [steps],
    "kernels.shuffle": [steps],
    "kernels.small_newton": [newton],
    "kernels.sparse": [passes],
    "kernels.update": [steps],
}


def kernels_of(name):
    values = vars(importlib.import_module(name)).values()
    return {value for value in values if isinstance(value, kernel) and value.__module__ == name}


def test_each_module_with_kernels_has_work():
    on_cpu = [name for name in MODULES if ".cuda" not in name]
    assert {name for name in on_cpu if kernels_of(name)} == {f"gdfast.{name}" for name in WORK}


@pytest.mark.parametrize("name", WORK)
def test_the_work_runs_each_of_the_modules_kernels(name, monkeypatch):
    missed, specialised = kernels_of(f"gdfast.{name}"), kernel.specialised

    def noted(self, *args):
        missed.discard(self)
        return specialised(self, *args)

    monkeypatch.setattr(kernel, "specialised", noted)
    for work in WORK[name]:
        work()
    assert not [each.__name__ for each in missed]
