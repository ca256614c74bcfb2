"""Keeping BLAS to one thread. After a call its threads spin, on the cores that a pass needs.

Some libraries have a limit for each thread, and others one for the whole process. threadpoolctl
lets only the thread that set the process's limit lift it, and meanwhile ignores all others. Fits
on a pool of threads end in any order, so one more thread holds that limit for them all.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import ThreadpoolController

_THREADED_SIDE = 2000


class _SharedLimit:
    """The first fit in has it set the limit, and the last one out has it lift it."""

    def __init__(self) -> None:
        self._holders, self._limit = 0, contextlib.ExitStack()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="blas-limit")

    def __enter__(self) -> None:
        if self._holders == 0:
            self._thread.submit(_set_limit, self._limit).result()
        self._holders += 1

    def __exit__(self, *_: object) -> None:
        self._holders -= 1
        if self._holders == 0:
            self._thread.submit(self._limit.close).result()


@functools.cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _thread_counts() -> list[int]:
    return [library.num_threads for library in _libraries().lib_controllers]


def _set_limit(stack: contextlib.ExitStack) -> None:
    """Limit the libraries that this thread can, until `stack` is closed."""
    before = _thread_counts()
    with contextlib.ExitStack() as attempt:
        attempt.enter_context(_libraries().limit(limits=1))
        # Otherwise the counts are another thread's, and restoring them later would undo its exit.
        if _thread_counts() != before:
            stack.push(attempt.pop_all())


def _reset() -> None:
    global _lock, _shared_limit
    _lock, _shared_limit = threading.Lock(), _SharedLimit()


_lock, _shared_limit = threading.Lock(), _SharedLimit()
if hasattr(os, "register_at_fork"):  # A child inherits none of the threads.
    os.register_at_fork(after_in_child=_reset)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    stack = contextlib.ExitStack()
    try:
        with _lock:
            # Waking that thread takes 0.1 ms, which a plain loop of small fits would notice.
            if threading.current_thread() is not threading.main_thread():
                stack.enter_context(_shared_limit)
            _set_limit(stack)
        yield
    finally:
        with _lock:
            stack.close()


def threads_for(side: int) -> contextlib.AbstractContextManager[None]:
    """One thread, unless matrices of this side are large enough to repay more."""
    return one_thread() if side < _THREADED_SIDE else contextlib.nullcontext()
