"""Threads, processes, signals and the compile cache."""

import multiprocessing
import operator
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
from threadpoolctl import ThreadpoolController, threadpool_limits

import gdfast
from gdfast.backends import blas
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


def blas_threads():
    return {info["num_threads"] for info in ThreadpoolController().select(user_api="blas").info()}


@pytest.fixture
def threads():
    """Two threads that stay alive, as a pool's do, in a process whose BLAS has three."""
    with ThreadPoolExecutor(1) as setter:  # Its hold on the limit ends with it.
        limit = setter.submit(threadpool_limits, 3, "blas").result()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        yield [lambda *call, pool=pool: pool.submit(*call).result() for pool in (first, second)]
    with ThreadPoolExecutor(1) as setter:
        setter.submit(limit.restore_original_limits).result()


def limit_can_be_set():
    with threadpool_limits(2, "blas"):
        return blas_threads() == {2}


@pytest.mark.parametrize("on_main_thread", [False, True])
def test_a_fit_leaves_blas_limits_to_other_threads(threads, on_main_thread):
    X = np.random.default_rng(0).normal(size=(20_000, 100))
    run = operator.call if on_main_thread else threads[0]
    run(lambda: gdfast.fit(X, X[:, 0] > 0, loss="log_loss", alpha=0.01))
    assert blas_threads() == {3}
    assert threads[1](limit_can_be_set)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_overlapping_fits_hold_blas_until_the_last_ends(threads, order):
    holds = [blas.one_thread() for _ in threads]
    for run, hold in zip(threads, holds, strict=True):
        run(hold.__enter__)
    for k in order:
        assert threads[k](blas_threads) == {1}
        threads[k](holds[k].__exit__, None, None, None)
    assert blas_threads() == {3}
    assert limit_can_be_set()


def test_another_threads_limit_ends_during_a_fit(threads):
    limit = threads[0](lambda: threadpool_limits(2, "blas").__enter__())
    with blas.one_thread():
        threads[0](limit.__exit__, None, None, None)
    assert blas_threads() == {3}


def test_a_cpu_quota_limits_the_threads():
    # joblib takes the least of this variable, the affinity and the container's quota.
    program = "from gdfast.backends.threads import thread_count as n; print(n(None), n(-1), n(8))"
    assert answers(start(program=program, LOKY_MAX_CPU_COUNT=1)) == ["1 1 1\n"]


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


def start(dtype="float64", program=PROGRAM, **environment):
    environment.setdefault("PYTHONPATH", Path(gdfast.__file__).parents[1])
    return subprocess.Popen(
        [sys.executable, "-B", "-c", program, dtype],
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


def test_damaged_cache_files_are_repaired(tmp_path):
    def files():
        return {path: path.read_bytes() for path in sorted(tmp_path.rglob("*.nb?"))}

    def zero_machine_code(data):
        at = len(data) // 8
        return data[:at] + bytes(512) + data[at + 512 :]

    assert answers(start(NUMBA_CACHE_DIR=tmp_path)) == [ANSWER]
    for suffix, damage in [
        (".nbi", lambda data: data[: len(data) // 2]),
        (".nbc", lambda data: b""),
        (".nbc", zero_machine_code),
    ]:
        damaged = {path: damage(data) for path, data in files().items() if path.suffix == suffix}
        assert damaged
        for path, data in damaged.items():
            path.write_bytes(data)
        assert answers(start(NUMBA_CACHE_DIR=tmp_path)) == [ANSWER]
        repaired = files()
        assert all(repaired[path] != data for path, data in damaged.items())
    assert answers(start(NUMBA_CACHE_DIR=tmp_path)) == [ANSWER]
    assert files() == repaired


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
