"""Dual coordinate ascent (Hsieh et al., 2008; Shalev-Shwartz and Zhang, 2013).

Each row in turn gets the slopes that are best for the dual problem. That is quick where rows are
short beside the ridge or nearly orthogonal, as in text, and where few rows lie near a kink.
"""

import math
from collections.abc import Sequence

import numpy as np

from gdfast.arrays import Array
from gdfast.backends import HostRows, Rows, blas
from gdfast.solvers.automatic import dual_form, side_by_side
from gdfast.solvers.automatic.dual_form import DualForm
from gdfast.solvers.automatic.dual_rounds import ROUND_PASSES, Ascent, KinkedAscent, SmoothAscent
from gdfast.solvers.automatic.outcome import Algorithm, Outcome
from gdfast.solvers.automatic.plans import Planner, Shape
from gdfast.solvers.automatic.problem import Point, Problem
from gdfast.solvers.automatic.proof import Prover
from gdfast.solvers.automatic.witnesses import MARGIN, Progress
from gdfast.solvers.monitor import Monitor

_LEAST_COLUMNS, _LEAST_DENSE_COLUMNS = 500, 50  # Fewer are quickly factored.
#: A row's squared length over the summed ridge: the most at which steps get anywhere, on tall dense
#: data, and on sparse or wide, whose rows are more nearly orthogonal.
_LONGEST_ROWS = {False: 1e5, True: 1e8}
_FAINT_L1 = 1e-3  # Of the least that leaves every coefficient at zero.
_MOST_FREE_COLUMNS = 100
_AMPLE_PASSES = 300
#: A margin that is just missed costs the hinge far more than this share of the gap, by which all
#: parameters are stretched.
_STRETCH = 1 / 8
_MOST_PROOFS = 4


def suits(problem: Problem) -> bool:
    rows, penalty = problem.rows, problem.penalty
    sparse = rows.sparse_entries is not None
    if rows.n_columns < (_LEAST_COLUMNS if sparse else _LEAST_DENSE_COLUMNS) or problem.recessions:
        return False
    if not (isinstance(rows, HostRows) or rows.weights.n_rows <= Rows.largest_sample(rows)):
        return False  # Each step waits for the last, so the rows must be in one place.
    if not (penalty.has_l2 or (sparse and dual_form.needs_no_ridge(problem))):
        return False
    if np.count_nonzero(penalty.unpenalized) > _MOST_FREE_COLUMNS or not dual_form.steps(problem):
        return False
    squares = problem.magnitude**2 - problem.center**2 * (not sparse)
    length = float(np.sum(squares * dual_form.units(problem)[:-1] ** 2))
    spread = sparse or rows.weights.n_rows < rows.n_columns
    longest = _LONGEST_ROWS[spread] * float(penalty.l2.max()) * rows.weights.n_rows
    if not 0 < length < (math.inf if dual_form.needs_no_ridge(problem) else longest):
        return False
    if problem.has_kinks:
        return spread or not penalty.has_l1
    alone, wide = problem.n_outputs == 1, rows.weights.n_rows < rows.n_columns
    # On tall data, L-BFGS needs few passes for one smooth output, and takes them on every core.
    easy = not wide and (problem.loss.quadratic or (alone and not problem.loss.piecewise))
    if sparse and not (easy or (alone and penalty.kinked)):
        planner = Planner(problem)
        return not planner.eliminates and planner.first().shape is Shape.DIAGONAL
    return alone and wide and _has_faint_l1(problem)


def _has_faint_l1(problem: Problem) -> bool:
    """Then more columns than rows are in use, and working sets gain nothing."""
    if not problem.penalty.has_l1:
        return False
    steepest = np.abs(problem.starting_point(None).gradient[:, :-1]).max()
    return bool(problem.penalty.l1.max() < _FAINT_L1 * steepest)


def pass_cost(problem: Problem) -> float:
    """Of a visit to each row, in the planner's units."""
    rows = problem.rows
    return rows.weights.n_rows * (rows.costs.visit + rows.costs.row(rows.row_entries, 1))


def descend(
    problem: Problem, start: Array | None, gap: float, most_passes: float, monitor: Monitor
) -> Outcome:
    """To a relative `gap`, or "stalled" once it is slow. An epoch is a round of a few passes.

    A `start` gives no slopes to start from. So its run is never a short one, and never ends higher.
    """
    rows = problem.rows if isinstance(problem.rows, HostRows) else problem.rows.in_memory()
    problem = problem.but(rows=rows)
    stretches = dual_form.is_hinge(problem) and not (problem.has_offset or problem.penalty.bounded)
    passes = (
        max(ROUND_PASSES, 0 if start is None else _AMPLE_PASSES // monitor.max_iter),
        most_passes,
    )
    with blas.one_thread():
        form = DualForm(problem, 1 + _STRETCH * gap * stretches)
        ascend = _to_duality_gap if problem.has_kinks else _to_proof
        outcome, ascents = ascend(form, gap, passes, monitor)
    visits = sum(each.passes * len(each.outputs) for each in ascents)
    rows.count_passes(math.ceil(visits / problem.n_outputs))
    if start is None or outcome.reason == "tol":
        return outcome
    given = problem.evaluate(start)
    lower = outcome._replace(point=given, unfinished=range(problem.n_outputs))
    return lower if given.value < outcome.point.value else outcome


def _to_duality_gap(
    form: DualForm, gap: float, passes: tuple[int, float], monitor: Monitor
) -> tuple[Outcome, Sequence[Ascent]]:
    ascents = [KinkedAscent(form, outputs, gap, *passes) for outputs in form.groups]
    phi, reason = side_by_side.descend(
        form.problem, ascents, monitor, n_threads=form.rows.n_threads
    )
    value, loss, found = map(float, np.sum([(a.value, a.losses.sum(), a.gap) for a in ascents], 0))
    point = Point(phi, value, loss, math.nan, phi[:0])  # Nothing asks for its slopes.
    left = [c for each in ascents for c in np.compress(each.running, each.outputs)]
    return Outcome(Algorithm.DUAL_ASCENT, point, reason, found, unfinished=left), ascents


def _to_proof(
    form: DualForm, gap: float, passes: tuple[int, float], monitor: Monitor
) -> tuple[Outcome, Sequence[Ascent]]:
    problem, planner, tol = form.problem, Planner(form.problem), gap / MARGIN
    ascents = [SmoothAscent(form, outputs, tol, *passes) for outputs in form.groups]
    prover, round_cost = Prover(planner), ROUND_PASSES * planner.pass_cost
    for _ in range(_MOST_PROOFS):
        phi, reason = side_by_side.descend(problem, ascents, monitor, n_threads=form.rows.n_threads)
        point, estimate = problem.evaluate(phi), sum(ascent.gap for ascent in ascents)
        if reason != "tol":
            break
        progress = Progress.at(problem, point, tol, estimate, final=False)
        verdict = prover.check(point, progress._replace(step_cost=round_cost))
        if verdict.proved and verdict.bound:
            estimate = verdict.bound.gap
            break
        reason = "stalled" if monitor.epochs_left else "max_iter"
        if not (monitor.epochs_left and estimate):
            break
        for ascent in ascents:
            ascent.tighten(verdict.wanted / estimate)
    return Outcome(Algorithm.DUAL_ASCENT, point, reason, estimate), ascents
