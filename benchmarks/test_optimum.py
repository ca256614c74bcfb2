"""`fit` with no step: the time to the optimum, checks included, against the exact solvers."""

import math

import pytest

from benchmarks import tuning
from benchmarks.cases import CASES
from benchmarks.harness import describe, needs, peak_bytes
from benchmarks.problems import n_bytes
from tests import reference

#: A rival that has not arrived in this multiple of the fastest rival's time is given up on.
PATIENCE = 2
#: Below this many seconds, trying again costs too little to give up.
LEAST_PATIENCE = 0.1


def entries():
    for case in CASES:
        for rival in [None, *case.rivals]:
            full_only = case.full_only or (rival and rival.slow and not case.small)
            yield needs(
                rival.module if rival else "gdfast",
                case,
                rival,
                marks=[pytest.mark.full] if full_only else [],
                id=f"{case.id}-{rival.name.replace(' ', '_') if rival else 'gdfast'}",
            )


@pytest.fixture(scope="module")
def arena(rows):
    """Gives a case's problem, and the seconds of the rivals that have solved it so far.

    It keeps one case at a time. Given module-scoped parameters, pytest would sort the tests by
    rival, and build each problem many times.
    """
    current = {}

    def enter(case):
        if case.id not in current:
            current.clear()
            problem = case.build(rows)
            assert problem.optimum.objective > 0, "a gap is relative to the optimum"
            current[case.id] = problem, []
        return current[case.id]

    return enter


@pytest.mark.filterwarnings("ignore")  # Loose tolerances draw complaints; the gap is the judge.
@pytest.mark.parametrize(("case", "rival"), list(entries()))
def test_fit(race, smoke, arena, case, rival):
    problem, arrivals = arena(case)
    name = describe(problem.X, *case.details)
    if rival is None:
        gap = problem.gap(reference.parameters(race(case.suite, name, "gdfast", problem.fit)))
        race.note(gap=gap, counts=gap <= problem.accuracy)
        race.note(peak_bytes=peak_bytes(problem.fit), data_bytes=n_bytes(problem.X, problem.y))
        assert gap <= problem.accuracy
        return

    patience = max(PATIENCE * min(arrivals, default=0 if smoke else math.inf), LEAST_PATIENCE)
    best = tuning.best_attempt(rival, problem, patience, case.keep_layout)
    race(case.suite, name, rival.name, best.call, first_round=best.first_round)
    race.note(gap=best.gap, counts=best.counts, setting=best.setting)
    if best.counts:
        arrivals.append(best.seconds)
    assert best.gap >= -problem.accuracy, f"{rival.name} found a better optimum than gdfast"
