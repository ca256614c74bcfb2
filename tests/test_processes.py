"""Threads, processes, signals and the compile cache."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import pytest

import gdfast
from gdfast.backends.threads import thread_count

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


def large_problem(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(60_000, 20))
    return X, X[:, seed] + rng.normal(size=len(X))


def coefficients(seed):
    X, y = large_problem(seed)
    in_batches = gdfast.fit(X, y, learning_rate=0.01, batch_size=500, max_iter=2)
    return np.array([gdfast.fit(X, y).coef, in_batches.coef])


def test_many_python_threads_share_one_pool():
    expected = [coefficients(seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_array_equal(list(pool.map(coefficients, range(6))), expected)
    ours = [thread for thread in threading.enumerate() if thread.name.startswith("gdfast")]
    assert len(ours) <= max(thread_count(-1) - 1, 1)


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_after_fork():
    expected = coefficients(0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(coefficients, [0]).get(60), expected)


def test_joblib_workers_keep_to_their_share(monkeypatch):
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    X, y = large_problem(0)
    calls = [joblib.delayed(gdfast.fit)(X, y), joblib.delayed(thread_count)(None)]
    result, threads = joblib.Parallel(n_jobs=2)(calls)
    np.testing.assert_allclose(result.coef, gdfast.fit(X, y).coef, rtol=1e-12)
    assert threads <= max(joblib.cpu_count() // 2, 1)


@posix_only
@pytest.mark.parametrize("batch_size", [None, 1, 500])
@pytest.mark.parametrize("n_rows", [10, 60_000])
def test_ctrl_c(batch_size, n_rows):
    X, y = (array[:n_rows] for array in large_problem(0))
    settings = {"learning_rate": 1e-3, "batch_size": batch_size, "tol": None}
    before = gdfast.fit(X, y, max_iter=2, **settings)
    sent = []

    def interrupt():
        sent.append(time.process_time())  # Unlike the clock, this stands still on a busy machine.
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        gdfast.fit(X, y, max_iter=10**9, **settings)
    assert time.process_time() - sent[0] < 1
    signal.signal(signal.SIGINT, previous)
    np.testing.assert_array_equal(gdfast.fit(X, y, max_iter=2, **settings).coef, before.coef)


PROGRAM = """
import sys
# An editable install's import hook would overrule PYTHONPATH.
sys.meta_path[:] = [finder for finder in sys.meta_path if isinstance(finder, type)]
import numpy, gdfast
print(gdfast.gradient(numpy.array([[1, 2], [3, 4]], sys.argv[1]), [0, 1], [1, 1]).tolist())
"""
ANSWER = "[10.5, 15.0]\n"


def start(dtype="float64", **environment):
    environment.setdefault("PYTHONPATH", Path(gdfast.__file__).parents[1])
    return subprocess.Popen(
        [sys.executable, "-B", "-c", PROGRAM, dtype],
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        stdout=subprocess.PIPE,
        text=True,
    )


def answers(*processes):
    return [process.communicate(timeout=300)[0] for process in processes]


@pytest.fixture
def installation(tmp_path):
    package = tmp_path / "site" / "gdfast"
    shutil.copytree(Path(gdfast.__file__).parent, package, ignore=lambda *_: ["__pycache__"])
    return package


def test_processes_starting_together_on_a_cold_cache(tmp_path):
    dtypes = ["float64", "float32", "float64"]
    assert answers(*(start(dtype, NUMBA_CACHE_DIR=tmp_path) for dtype in dtypes)) == [ANSWER] * 3
    stored = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb?")}
    assert (
        answers(*(start(dtype, NUMBA_CACHE_DIR=tmp_path) for dtype in dtypes[:2])) == [ANSWER] * 2
    )
    assert stored
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb?")} == stored


def test_an_upgrade_over_an_old_cache(installation, tmp_path):
    environment = {"PYTHONPATH": installation.parent, "NUMBA_CACHE_DIR": tmp_path / "cache"}
    assert answers(start(**environment)) == [ANSWER]
    # Numba watches only the file of the cached function, and this is one of its callees.
    source = installation / "losses.py"
    source.write_text(source.read_text().replace("return z - y\n", "return 2 * (z - y)\n"))
    assert answers(start(**environment)) == ["[21.0, 30.0]\n"]


def test_no_cache_can_be_written(installation, tmp_path):
    # A file where each folder should be stops even root, which permissions would not.
    for blocker in (tmp_path / "home", installation / "kernels" / "__pycache__"):
        blocker.touch()
    nowhere = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], tmp_path / "home")
    assert answers(start(PYTHONPATH=installation.parent, **nowhere)) == [ANSWER]
    assert not list(tmp_path.rglob("*.nbi"))
