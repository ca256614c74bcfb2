"""Dual coordinate ascent (Hsieh et al., 2008; Shalev-Shwartz and Zhang, 2013).

Each row in turn gets the slopes that are best for the dual problem. That is quick where rows are
short beside the ridge or nearly orthogonal, as in text, and where few rows lie near a kink.
"""

import math

import numpy as np

from gdfast.arrays import Array
from gdfast.backends import HostRows, Rows, Sweeps, blas
from gdfast.kernels.stepping import gap_scale
from gdfast.losses import BinaryLoss
from gdfast.solvers.automatic import dual_form, duality, side_by_side
from gdfast.solvers.automatic.dual_form import DualForm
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
_ROUND_PASSES, _AMPLE_PASSES = 6, 300
_ROUNDS_PER_PASS = 3  # Rounds grow longer, so that a slow ascent still arrives.
#: A round ends early once its rows' gap is this share of that before it, or of the wanted one.
_ROUND_GAIN, _LAST_GAIN = 0.03, 0.25
#: Rounds, and the factor by which they must shrink the gap: with kinks, and under a smooth loss.
_PATIENCE = {True: (25, 2.0), False: (8, 4.0)}
_NEAR = 1e-4  # A relative gap from which any other method would be slower still.
_PENALTY_SCALE = 3.0
_NEAREST = 0.1  # The share of rows that are taken to be no outliers.
#: A rare column's coefficient hardly shows in the gap. So a regression goes on to this share of
#: the gap, for at most this many times its rounds so far.
_SHARPER, _SHARPENING_ROUNDS = 1e-4, 2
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
    return (
        (spread or not penalty.has_l1) if problem.has_kinks else spread and _beats_newton(problem)
    )


def _beats_newton(problem: Problem) -> bool:
    """Under a smooth loss, on rows that are sparse or fewer than the columns."""
    rows, penalty = problem.rows, problem.penalty
    if (
        rows.sparse_entries is None
        or problem.loss.quadratic
        or (penalty.kinked and problem.n_outputs == 1)
    ):
        # Working sets do better unless L1 is so faint that far more columns than rows are in use.
        if not (penalty.has_l1 and problem.n_outputs == 1 and rows.weights.n_rows < rows.n_columns):
            return False
        gradient = problem.starting_point(None).gradient
        return bool(penalty.l1.max() < _FAINT_L1 * np.abs(gradient[:, :-1]).max())
    planner = Planner(problem)
    return not planner.eliminates and planner.first().shape is Shape.DIAGONAL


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
    stretches = problem.has_kinks and isinstance(problem.loss, BinaryLoss)
    stretch = 1 + _STRETCH * gap * (
        stretches and not (problem.has_offset or problem.penalty.bounded)
    )
    rule = dual_form.steps(problem, stretch)
    assert rule is not None
    with blas.one_thread():
        form, k = DualForm(problem, rule), problem.n_outputs
        least = max(_ROUND_PASSES, 0 if start is None else _AMPLE_PASSES // monitor.max_iter)
        intercepts = problem.constant_scores()
        ascents = [
            _Ascent(form, outputs, intercepts[outputs], gap, stretch, least, most_passes)
            for outputs in form.groups
        ]
        outcome = _ascend(problem, ascents, gap, monitor)
    rows.count_passes(math.ceil(sum(each.passes * len(each.outputs) for each in ascents) / k))
    if start is not None and outcome.reason != "tol":
        lowest = min(outcome.point, problem.evaluate(start), key=lambda point: point.value)
        return outcome._replace(point=lowest)
    return outcome


def _ascend(problem: Problem, ascents: list["_Ascent"], gap: float, monitor: Monitor) -> Outcome:
    """Under a smooth loss their gaps are only estimates, and the common proof decides."""
    assert isinstance(problem.rows, HostRows)
    prover, n_threads = None, problem.rows.n_threads
    for _ in range(_MOST_PROOFS):
        phi, reason = side_by_side.descend(problem, ascents, monitor, n_threads=n_threads)
        estimate = sum(ascent.gap for ascent in ascents)
        if problem.has_kinks:  # Nothing asks for its slopes.
            value, loss = np.sum([(each.value, each.losses.sum()) for each in ascents], axis=0)
            point = Point(phi, float(value), float(loss), math.nan, phi[:0])
            left = [c for each in ascents for c in np.compress(each.running, each.outputs)]
            return Outcome(Algorithm.DUAL_ASCENT, point, reason, estimate, unfinished=left)
        point = problem.evaluate(phi)
        if reason != "tol":
            return Outcome(Algorithm.DUAL_ASCENT, point, reason, estimate)
        prover = prover or Prover(Planner(problem))
        verdict = prover.check(point, _progress(problem, point, gap / MARGIN, estimate))
        if verdict.proved and verdict.bound:
            return Outcome(Algorithm.DUAL_ASCENT, point, reason, verdict.bound.gap)
        if not monitor.epochs_left:
            return Outcome(Algorithm.DUAL_ASCENT, point, "max_iter", estimate)
        for ascent in ascents:
            ascent.tighten(min(verdict.wanted / estimate, _LAST_GAIN) if estimate else 0.0)
    return Outcome(Algorithm.DUAL_ASCENT, point, "stalled", estimate)


def _progress(problem: Problem, point: Point, tol: float, estimate: float) -> Progress:
    scale = gap_scale(point.value, point.loss, point.squared_slope, point.typical_curvature)
    floor = point.typical_curvature * problem.score_error(point) ** 2
    return Progress(
        tol, scale, floor, estimate, False, step_cost=_ROUND_PASSES * Planner(problem).pass_cost
    )


class _Ascent(side_by_side.Part):
    """For a group of outputs. Those of independent losses each stop at their own gap."""

    def __init__(
        self,
        form: DualForm,
        outputs: range,
        intercepts: Array,
        wanted: float,
        stretch: float,
        round_passes: int,
        most_passes: float,
    ) -> None:
        self._form, self.outputs, self._stretch = form, outputs, stretch
        problem, k = form.problem, len(outputs)
        self._wanted = wanted if problem.has_kinks else wanted / MARGIN
        self._sweeps = Sweeps(form.dual, outputs, form.block_parameters(intercepts))
        self._round_passes, self._most_passes, self.passes = round_passes, most_passes, 0.0
        self.running, self._lowest = self._sweeps.running, [math.inf]
        self.losses, self._values, self._gaps, self._scales = np.zeros((4, k))
        self._last_rounds, self._least_scales = np.full((2, k), math.inf)
        if problem.is_linear_regression:
            distances = np.abs((form.rows.y.T - form.rows.offset)[outputs] - intercepts[:, None])
            self._least_scales[:] = [
                np.quantile(d[d > 0], _NEAREST) / 10 if d.any() else math.inf for d in distances
            ]

    @property
    def phi(self) -> Array:  # type: ignore[override]
        return self._form.centered(*self._parameters())

    def advance(self) -> None:
        form, sweeps, running = self._form, self._sweeps, self.running
        problem, (m, total, _), rounds = form.problem, form.rows.weights, len(self._lowest)
        sharp = self._wanted * self._scales * (_SHARPER if problem.is_linear_regression else 1)
        goals = (
            np.maximum(_ROUND_GAIN * self._gaps, _LAST_GAIN * sharp) if problem.has_kinks else sharp
        )
        budget = m * (self._round_passes + rounds // _ROUNDS_PER_PASS)
        # At first only the loss gives a scale, unless outliers can inflate it.
        classifies = isinstance(problem.loss, BinaryLoss) or problem.coupled
        share = _LAST_GAIN * self._wanted * (rounds == 1 and classifies)
        met_losses, met, visits = sweeps.ascend(goals * total, share, budget)
        penalties = form.penalties(*self._parameters())
        if rounds == 1:
            self._note(met_losses / total, penalties, met / total)

        due = self._is_due(met / total, rounds)
        balanced = None
        if problem.has_kinks and due.any():
            balanced = duality.balanced_slopes(form, sweeps, self.outputs)
        losses, gaps = (sums / total for sums in sweeps.measure(balanced and balanced.slopes))
        self._note(losses, penalties, gaps)
        self.passes += visits / m + 1
        done = self._is_due(gaps, rounds) & (due | (not problem.has_kinks))
        if balanced and done.any():
            proved = duality.gaps(form, self.phi, balanced, losses, gaps)
            self._gaps = np.where(done & (proved < math.inf), proved, self._gaps)
            done &= proved <= self._wanted * self._scales
        near = running & (gaps <= self._wanted * self._scales)
        self._last_rounds[near] = np.minimum(
            self._last_rounds[near], rounds * (1 + _SHARPENING_ROUNDS)
        )
        if problem.has_kinks:
            running &= ~done
        self.value, self.gap = float(self._values.sum()), float(self._gaps.sum())
        self._lowest.append(min(self.gap, self._lowest[-1]))
        if (done | ~running).all():
            self.reason = "tol"
        elif self._is_slow():
            self.reason = "stalled"

    def tighten(self, factor: float) -> None:
        self._wanted, self.reason = factor * self.gap / max(self.value, 1e-300), None

    def _parameters(self) -> tuple[Array, Array, float]:
        return self._sweeps.coefficients, self._sweeps.block_coefficients, self._stretch

    def _note(self, losses: Array, penalties: Array, gaps: Array) -> None:
        self.losses = np.where(self.running, losses, self.losses)
        if self._form.problem.coupled:  # Its sums stand under the first output.
            penalties = penalties.sum() * (np.arange(len(losses)) == 0)
        self._values = np.where(self.running, losses + penalties, self._values)
        self._gaps = np.where(self.running, gaps, self._gaps)
        # Outliers inflate the objective but not the penalty, which however may end at zero.
        self._scales = np.minimum(self._values, _PENALTY_SCALE * penalties + self._least_scales)

    def _is_due(self, gaps: Array, rounds: int) -> Array:
        """The outputs for which these gaps of the rows are small enough to stop at."""
        sharpens = self._form.problem.is_linear_regression & (rounds < self._last_rounds)
        return self.running & (
            gaps <= self._wanted * self._scales * np.where(sharpens, _SHARPER, 1)
        )

    def _is_slow(self) -> bool:
        """A gap that is low enough, but can't be proved, is no reason to go on."""
        lowest, wanted = self._lowest, self._wanted * self._scales
        near = (wanted / 4 < self._gaps) & (self._gaps < _NEAR * self._values)
        near |= (self._last_rounds > len(lowest)) & (self._last_rounds < math.inf)
        kinked = self._form.problem.has_kinks
        patience, gain = _PATIENCE[kinked]
        stuck = len(lowest) > patience and lowest[-1] > lowest[-patience] / gain
        waits = kinked and near[self.running].all()
        return (stuck and not waits) or self.passes > self._most_passes
