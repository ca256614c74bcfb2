"""One pool of threads for kernels that release the GIL.

Numba's own `prange` aborts under concurrent callers or after a fork, depending on its threading
layer. Callers work alongside the pool, so a busy pool delays nobody and adds no threads.
"""

import contextvars
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral
from typing import Any, TypeVar

import joblib

T = TypeVar("T")


@functools.cache
def _usable_cores() -> int:
    """Within the process's affinity, and within a container's CPU quota."""
    return int(joblib.cpu_count())


def _allowed_threads() -> int:
    """joblib and Dask tell their workers' share of the cores through the environment."""
    limits = (os.environ.get(name, "") for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"))
    return max(min([_usable_cores(), *(int(n) for n in limits if n.isdigit())]), 1)


# Read once, as OpenMP does: starting a Dask cluster leaves its workers' limit set in the parent.
_DEFAULT_THREADS = _allowed_threads()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(_usable_cores() - 1, 1), thread_name_prefix="gdfast")


if hasattr(os, "register_at_fork"):  # A child inherits the pool but none of its threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)


def thread_count(n_jobs: Any) -> int:
    """The threads that `n_jobs` stands for. Negative values count back from all, as in joblib."""
    if n_jobs is None:
        return _DEFAULT_THREADS
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs must be None or an integer other than 0, not {n_jobs!r}")
    count = int(n_jobs)
    return min(count, _usable_cores()) if count > 0 else max(_usable_cores() + 1 + count, 1)


def fold(
    task: Callable[[int, int], T],
    n_items: int,
    n_parts: int,
    n_threads: int,
    combine: Callable[[T, T], T] = lambda first, _: first,
) -> T:
    """Run `task(start, stop)` on equal parts of a range, and combine the results in order.

    The parts and the order are fixed, so the bits of a sum do not depend on the threads.
    """
    n_parts = max(min(n_parts, n_items), 1)
    if n_parts == 1:
        return task(0, n_items)
    waiting = list(range(n_parts))[::-1]
    finished: dict[int, T] = {}
    combined: list[T] = []
    n_combined = 0
    lock = threading.Lock()

    def work() -> None:
        nonlocal n_combined
        while True:
            with lock:
                while n_combined in finished:
                    result = finished.pop(n_combined)
                    combined[:] = [combine(combined[0], result) if combined else result]
                    n_combined += 1
                if not waiting:
                    return
                part = waiting.pop()
            finished[part] = task(part * n_items // n_parts, (part + 1) * n_items // n_parts)

    helpers = [_pool().submit(work) for _ in range(min(n_threads, n_parts) - 1)]
    try:
        work()
    finally:
        with lock:
            waiting.clear()  # After Ctrl-C, the helpers finish their parts unwatched.
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return combined[0]


def interruptibly(work: Callable[[], T]) -> T:
    """Run long library calls on a thread of their own, so that Ctrl-C need not wait for them."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(contextvars.copy_context().run, work)  # NumPy keeps its errstate there.
    pool.shutdown(wait=False)
    return future.result()
