"""A local cluster, and regressions in a process that may use a tenth of the memory they need.

    python -m benchmarks.beyond_memory SOURCE ROWS ALLOWANCE FOLDER

fits from "file", "int16 file" or "chunks", and prints a JSON report. Once the kernels are loaded,
Linux refuses the process more than ALLOWANCE further bytes of private memory. Pages of a mapped
file are not private: the kernel drops them as it needs.
"""

import contextlib
import json
import logging
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

import gdfast

N_COLUMNS = 100
COEF, INTERCEPT = np.linspace(-1, 1, N_COLUMNS), 3.0
SOURCES = {"file": np.float64, "int16 file": np.int16, "chunks": np.float64}
_CHUNKS_PER_ALLOWANCE = 16


@contextlib.contextmanager
def two_workers():
    """A client of two worker processes, with one thread each."""
    from distributed import Client, LocalCluster

    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        worker_dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.CRITICAL,
    )
    with cluster, Client(cluster) as client:
        yield client


def fit_with_little_memory(source, n_rows, allowance, folder):
    """The report of this module's command."""
    arguments = map(str, (source, n_rows, allowance, folder))
    command = [sys.executable, "-m", __name__, *arguments]
    # With these, address space that the allocator has reserved but not used stays small.
    settings = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": str(1 << 20)}
    output = subprocess.check_output(
        command, cwd=Path(__file__).parents[1], env=os.environ | settings
    )
    return json.loads(output)


def _chunk(index, length, dtype):
    """Whole numbers, which every type of file can hold, and noisy targets."""
    rng = np.random.default_rng(index)
    X = rng.integers(-100, 100, (length, N_COLUMNS), np.int16).astype(dtype)
    return X, np.einsum("ij,j", X, COEF) + INTERCEPT + rng.normal(size=length)


def _data(source, n_chunks, length, folder):
    dtype = SOURCES[source]
    if source == "chunks":
        import dask
        import dask.array as da

        chunks = [dask.delayed(_chunk)(index, length, dtype) for index in range(n_chunks)]
        X = da.concatenate([da.from_delayed(c[0], (length, N_COLUMNS), dtype) for c in chunks])
        return X, da.concatenate([da.from_delayed(c[1], (length,), float) for c in chunks])
    paths = [folder / f"{name}-{n_chunks}" for name in "Xy"]
    with paths[0].open("wb") as X_file, paths[1].open("wb") as y_file:
        for index in range(n_chunks):
            for array, file in zip(_chunk(index, length, dtype), (X_file, y_file), strict=True):
                array.tofile(file)
    X, y = np.memmap(paths[0], dtype, "r"), np.memmap(paths[1], float, "r")
    for path in paths:
        path.unlink()
    return X.reshape(-1, N_COLUMNS), y


def _status(field):
    """A size in bytes from the kernel's account of this process."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def _main(source, n_rows, allowance, folder):
    import resource

    row_bytes = N_COLUMNS * np.dtype(SOURCES[source]).itemsize
    length = allowance // _CHUNKS_PER_ALLOWANCE // (8 * N_COLUMNS)
    X, y = _data(source, -(-n_rows // length), length, folder)
    gdfast.fit(*_data(source, 4, 5000, folder), n_jobs=2)  # Loads the kernels, starts the threads.
    resident, done = [_status("RssAnon")], threading.Event()

    def watch():
        while not done.wait(0.002):
            resident.append(_status("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    limit = _status("VmData") + allowance
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    start = time.perf_counter()
    result = gdfast.fit(X, y, n_jobs=2)
    seconds = time.perf_counter() - start
    done.set()
    report = {
        "seconds": seconds,
        "passes": result.n_passes,
        "error": float(np.abs(np.append(result.coef - COEF, result.intercept - INTERCEPT)).max()),
        "data_bytes": len(X) * row_bytes,
        "peak_bytes": max(resident) - resident[0],
        "process_bytes": max(resident),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))
