"""Which algorithm descends, and which takes over if that one gives up."""

import functools
import math

from gdfast.arrays import Array
from gdfast.backends import HostRows
from gdfast.solvers.automatic import compiled_newton, dual_ascent, piecewise, smoothing, working_set
from gdfast.solvers.automatic.newton import Newton
from gdfast.solvers.automatic.outcome import Algorithm, Outcome
from gdfast.solvers.automatic.plans import Planner, Shape
from gdfast.solvers.automatic.problem import Allowance, Problem
from gdfast.solvers.automatic.witnesses import ATTAINABLE, MARGIN
from gdfast.solvers.monitor import Monitor

_PATIENT_SHARE = 1 / 3  # Of the interior point method's cost, that dual ascent may spend.
_LEAST_NORM_TOL = 1e-13
_SMOOTHING_PASSES = 2000  # What smoothing costs where dual ascent is slow.


def choose(
    problem: Problem, given_up: Outcome | None = None, warm: bool = False
) -> Algorithm | None:
    """The first algorithm to try or, after one has given up, the next if there is any."""
    # Newton's method can use a start, which gives dual ascent no slopes.
    if given_up is None and (problem.has_kinks or not warm) and dual_ascent.suits(problem):
        return Algorithm.DUAL_ASCENT
    smooth_ascent = (
        given_up and given_up.algorithm is Algorithm.DUAL_ASCENT and not problem.has_kinks
    )
    if given_up is not None and not smooth_ascent:
        # Newton steps find kinks a few at a time, and an interior point method all at once.
        cost = piecewise.cost(problem, given_up.point.phi != 0 if problem.penalty.has_l1 else None)
        if given_up.algorithm is not Algorithm.DUAL_ASCENT:
            untried = given_up.algorithm is not Algorithm.PIECEWISE
            return Algorithm.PIECEWISE if untried and cost < math.inf else None
        if cost < _SMOOTHING_PASSES * Planner(problem).pass_cost:
            return Algorithm.PIECEWISE
    if problem.has_kinks:
        return Algorithm.PIECEWISE if piecewise.suits(problem) else Algorithm.SMOOTHING
    if working_set.suits(problem):
        return Algorithm.WORKING_SET
    return Algorithm.COMPILED_NEWTON if compiled_newton.suits(problem) else Algorithm.NEWTON


def relative_gap(problem: Problem, tol: float) -> float:
    """What `tol` stands for. By default 9e-9; with kinks 5e-7 for a regression, or else 5e-4."""
    if not problem.has_kinks:
        return MARGIN * tol
    return max(0.5 * tol ** (2 / 3 if problem.is_linear_regression else 1 / 3), tol)


def descend(
    problem: Problem,
    start: Array | None,
    tol: float,
    monitor: Monitor,
    algorithm: Algorithm | None = None,
) -> Outcome:
    """With the given `algorithm` first, or else with the one that `choose` picks."""
    algorithm = algorithm or choose(problem, warm=start is not None)
    assert algorithm is not None
    first = _run(algorithm, problem, start, tol, monitor, None)
    return _follow_up(problem, start, tol, monitor, first)


def _follow_up(
    problem: Problem, start: Array | None, tol: float, monitor: Monitor, last: Outcome
) -> Outcome:
    """Let other algorithms take over for as long as each gives up."""
    while last.reason in ("stalled", "max_iter") and monitor.epochs_left > 0:
        several = problem.has_kinks and problem.n_outputs > 1
        if last.unfinished and several and isinstance(problem.rows, HostRows):
            return _finish_apart(problem, tol, monitor, last)
        if (algorithm := choose(problem, last)) is None:
            break
        last = _run(algorithm, problem, start, tol, monitor, last)
    return last


def _finish_apart(problem: Problem, tol: float, monitor: Monitor, last: Outcome) -> Outcome:
    """Only the unfinished targets go on, each by itself, and all within one epoch."""
    phi, outcomes = last.point.phi.copy(), []
    for c in last.unfinished:
        own = problem.select_target(c)
        given_up = last._replace(point=own.evaluate(last.point.phi[[c]]))
        outcomes.append(_follow_up(own, None, tol, monitor.nested(), given_up))
        phi[c] = outcomes[-1].point.phi
        problem.rows.count_passes(own.rows.n_passes)
    point, worst = problem.evaluate(phi), max(outcomes, key=lambda each: each.reason != "tol")
    problem.record(monitor, point.value, last.point.phi, phi)
    return Outcome(worst.algorithm, point, worst.reason, sum(each.gap for each in outcomes))


def _run(
    algorithm: Algorithm,
    problem: Problem,
    start: Array | None,
    tol: float,
    monitor: Monitor,
    given_up: Outcome | None,
) -> Outcome:
    gap = max(relative_gap(problem, tol), ATTAINABLE)
    if algorithm is Algorithm.PIECEWISE:
        return piecewise.descend(problem, given_up.point.phi if given_up else start, gap, monitor)
    if algorithm is Algorithm.DUAL_ASCENT:
        alone = problem.but(n_outputs=1) if problem.has_kinks else problem
        most = _PATIENT_SHARE * piecewise.cost(alone, seek_band=False)
        return dual_ascent.descend(
            problem, start, gap, most / dual_ascent.pass_cost(problem), monitor
        )
    if given_up and not problem.has_kinks:
        start = given_up.point.phi
    if problem.loss.piecewise:
        # Dual ascent finds which coefficients are zero long before it converges.
        limit = functools.partial(piecewise.cost, problem, given_up and given_up.point.phi != 0)
        problem = problem.but(allowance=Allowance(functools.cache(limit)))
    if algorithm is Algorithm.SMOOTHING:
        return smoothing.descend(problem, start, gap, monitor)

    cold = problem.minimum_norm and start is None and algorithm is Algorithm.NEWTON
    if cold and Planner(problem).first().shape in (Shape.DIAGONAL, Shape.ROW_SPACE):
        # No factor will show the null space, so stay out of it for as long as that works.
        alike = Newton(problem.but(equal_scales=True), _LEAST_NORM_TOL, monitor, rough=True)
        if (outcome := alike.run(None)).reason not in ("tol", "stalled"):
            return outcome
        start = outcome.point.phi
    if algorithm is Algorithm.NEWTON:
        outcome = Newton(problem, tol, monitor).run(start)
    else:  # Each of the other two hands over to the next where it stops paying.
        outcome = working_set.descend(problem, start, tol, monitor)
    if problem.minimum_norm and outcome.reason == "tol" and _may_be_singular(outcome):
        outcome = Newton(problem, tol, monitor).run(outcome.point.phi, Planner(problem).exact())
    return outcome


def _may_be_singular(outcome: Outcome) -> bool:
    """Only all the rows can tell which directions are flat."""
    metric = (curvature := outcome.curvature) and curvature.factored
    return bool(curvature and curvature.plan.sample_rows and metric and not metric.conditioning)
