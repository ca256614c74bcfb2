"""How a benchmark enters a race, and what the report learns from it.

A suite is one kind of work, with its targets. A problem is one input, and a group in pytest's
tables. An entrant is gdfast, a rival or the memory limit, and each is one test:

    PREDICT = Suite("predict", mean=2)

    @pytest.fixture(scope="module", params=[8, 100])  # Built once, and freed before the next.
    def X(request, rows):
        return np.ones((rows(1_000_000), request.param))

    @pytest.mark.parametrize("entrant", ["gdfast", "NumPy", needs("torch", "PyTorch")])
    def test_predict(race, X, entrant):
        race(PREDICT, describe(X), entrant, lambda: PREDICTORS[entrant](X), answer=np.asarray)

Import rivals inside tests, never at the top: plain `pytest` collects these files too. Mark what the
default run has no time for with `pytest.mark.full`, or wrap a parameter in `full`.
"""

import importlib.util
import time
import tracemalloc
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import pytest

#: The entrant that only reads the data.
MEMORY_LIMIT = "streaming read"

_SLOW_SECONDS = 1.0
_MIN_ROUNDS, _MAX_ROUNDS = 3, 2000


@dataclass(frozen=True)
class Suite:
    """A kind of work, and the speed-ups wanted on it. The report shows them; no test fails."""

    name: str
    #: On each problem the rival is the fastest whose name starts with one of these; by default any.
    against: tuple[str, ...] = ()
    #: The least speed-up wanted on every problem, and as the geometric mean.
    worst: float | None = None
    mean: float | None = None
    #: The most time wanted on every problem, as a multiple of `MEMORY_LIMIT`'s.
    limit: float | None = None
    #: Whether the report's headline chart shows it.
    headline: bool = False


class Timed(NamedTuple):
    result: Any
    seconds: float


@dataclass
class Race:
    """The `race` fixture. Call it once in a test."""

    benchmark: Any
    #: For each group, its first entrant and that one's answer.
    answers: dict[str, tuple[str, np.ndarray]]
    seconds_per_entry: float

    def __call__(
        self,
        suite: Suite,
        problem: str,
        entrant: str,
        call: Callable[[], Any],
        *,
        answer: Callable[[Any], Any] | None = None,
        tolerance: float = 1e-6,
        warm_up: Callable[[], Any] | None = None,
        first_round: Timed | None = None,
        role: str | None = None,
        **facts: Any,
    ) -> Any:
        """Time `call`, and return its result.

        `answer` turns the result into numbers, untimed. They must match the first entrant's within
        `tolerance` of the largest. `warm_up` runs untimed in place of a first `call`, and must
        compile the same code; `first_round` is a warm call that was `timed` already. A call that
        takes over a second gets one round. `role` is "subject", "rival" or "limit", and by default
        follows from the entrant's name. For `facts`, see `note`.
        """
        if first_round is None:
            (warm_up or call)()
            first_round = timed(call)
        self.enter(suite, problem, entrant, self._rounds(call, first_round.seconds), role, **facts)
        if answer is not None:
            numbers = np.array(answer(first_round.result), float)
            self._compare(self.benchmark.group, entrant, numbers, tolerance)
        return first_round.result

    def enter(
        self,
        suite: Suite,
        problem: str,
        entrant: str,
        seconds: list[float],
        role: str | None = None,
        **facts: Any,
    ) -> None:
        """Record rounds, which may have been timed elsewhere, such as in another process."""
        self.benchmark.group = f"{suite.name}: {problem}"
        self._record(seconds)
        role = role or _role(entrant)
        self.note(suite=asdict(suite), problem=problem, entrant=entrant, role=role, **facts)

    def note(self, **facts: Any) -> None:
        """Store JSON values with the entry. The report reads these:

        gap         the objective's relative distance above the optimum
        counts      False for an entrant that missed the accuracy that the race asks for
        setting     a few words on how the entrant ran, such as "tol=1e-4"
        peak_bytes  memory beyond the data, from `peak_bytes`
        data_bytes  the size of the data
        """
        self.benchmark.extra_info.update(facts)

    def _rounds(self, call: Callable[[], Any], first: float) -> list[float]:
        seconds = [first]
        deadline = time.perf_counter() + self.seconds_per_entry - first
        while first < _SLOW_SECONDS and len(seconds) < _MAX_ROUNDS:
            start = time.perf_counter()
            if start > deadline and len(seconds) >= _MIN_ROUNDS:
                break
            call()
            seconds.append(time.perf_counter() - start)
        return seconds

    def _record(self, seconds: list[float]) -> None:
        # The plugin would fix the rounds beforehand, at the price of another call of a slow rival.
        self.benchmark.pedantic(lambda: None)
        self.benchmark.stats.stats.data[:] = seconds

    def _compare(self, group: str, entrant: str, answer: np.ndarray, tolerance: float) -> None:
        first, expected = self.answers.setdefault(group, (entrant, answer))
        self.benchmark.has_error = True  # Keeps a wrong answer's time out of the report.
        assert np.isfinite(answer).all(), f"{entrant}'s answer is not finite"
        np.testing.assert_allclose(
            answer,
            expected,
            rtol=0,
            atol=tolerance * np.abs(expected).max(),
            err_msg=f"{entrant} disagrees with {first}",
        )
        self.benchmark.has_error = False


def _role(entrant: str) -> str:
    if entrant == MEMORY_LIMIT:
        return "limit"
    return "subject" if entrant.startswith("gdfast") else "rival"


def timed(call: Callable[[], Any]) -> Timed:
    """Time one call, once the threads of earlier ones have gone to sleep."""
    _wait_until_idle()
    start = time.perf_counter()
    result = call()
    return Timed(result, time.perf_counter() - start)


def _wait_until_idle(nap: float = 0.01, naps: int = 50) -> None:
    """BLAS and OpenMP threads spin after a call, and would take cores from the next."""
    for _ in range(naps):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 10:
            return


def peak_bytes(call: Callable[[], Any]) -> int:
    """The most that `call` holds at once in arrays and objects. Kernels allocate nothing."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def describe(X: Any, *details: str) -> str:
    """A problem's name, such as "500,000 x 100 float64, correlated"."""
    dtype = f" {X.dtype}" if hasattr(X, "dtype") else ""
    return ", ".join([f"{X.shape[0]:,} x {X.shape[1]:,}{dtype}", *details])


def needs(module: str, *values: Any, marks: Sequence[Any] = (), **options: Any) -> Any:
    """A parameter that is skipped where the top-level `module` is not installed."""
    missing = importlib.util.find_spec(module) is None
    skip = pytest.mark.skipif(missing, reason=f"{module} is not installed")
    return pytest.param(*values, marks=[skip, *marks], **options)


def full(*values: Any, **options: Any) -> Any:
    """A parameter that only `--full` runs."""
    return pytest.param(*values, marks=pytest.mark.full, **options)
