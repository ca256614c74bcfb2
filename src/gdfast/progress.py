"""Watching a run: the user's callback, and a progress bar or log lines."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from gdfast.arrays import Array
from gdfast.errors import check_count, check_number
from gdfast.solvers.monitor import Monitor

Report = Callable[[int, float], None]
_SECONDS_BETWEEN_LINES = 1.0


@contextlib.contextmanager
def monitoring(
    max_iter: int,
    target_loss: float | None,
    step_tol: float | None,
    callback: Callable[[Any], Any] | None,
    verbose: bool,
    state: Callable[[int, float, Array], Any],
) -> Iterator[Monitor]:
    """A monitor for these arguments of `fit` or `minimize`. `state` builds the callback's input."""
    monitor = Monitor(check_count("max_iter", max_iter))
    if target_loss is not None:
        monitor.target_loss = check_number("target_loss", target_loss, -float("inf"))
    if step_tol is not None:
        monitor.step_tol = check_number("step_tol", step_tol)
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be callable, not {callback!r}")
    if callback is None and not verbose:
        yield monitor
        return

    interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    display = (_bar if interactive else _lines)(max_iter) if verbose else contextlib.nullcontext()
    with display as report:

        def observe(epoch: int, objective: float, theta: Array) -> bool:
            if report:
                report(epoch, objective)
            return callback is not None and bool(callback(state(epoch, objective, theta)))

        monitor.observer = observe
        yield monitor


@contextlib.contextmanager
def _bar(max_iter: int) -> Iterator[Report]:
    from tqdm import tqdm  # Its plain text bar needs no widgets in a notebook.

    with tqdm(total=max_iter, desc="gdfast", unit="epoch") as bar:

        def report(epoch: int, objective: float) -> None:
            bar.set_postfix_str(f"objective={objective:.9g}", refresh=False)
            bar.update(epoch - bar.n)

        yield report
        bar.total = bar.n  # A run that stopped early is finished, not abandoned.


@contextlib.contextmanager
def _lines(max_iter: int) -> Iterator[Report]:
    """The first epoch, one line a second from then on, and the last."""
    pending, due = "", 0.0

    def report(epoch: int, objective: float) -> None:
        nonlocal pending, due
        pending = f"gdfast: epoch {epoch}/{max_iter}, objective={objective:.9g}\n"
        if time.monotonic() >= due:
            print(pending, end="", file=sys.stderr, flush=True)
            pending, due = "", time.monotonic() + _SECONDS_BETWEEN_LINES

    try:
        yield report
    finally:
        print(pending, end="", file=sys.stderr, flush=True)
