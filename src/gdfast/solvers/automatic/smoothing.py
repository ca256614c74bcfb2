"""Piecewise linear losses: solve ever sharper smooth versions until duality bounds the gap.

With slopes u at the optimum F_s of the version smoothed by s, F_s + s mean(u^2) / 2 is the value
of the original problem's dual at u, and so lies below its optimum.
"""

import dataclasses
import math

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.host import HostRows
from gdfast.losses import KinkedLoss
from gdfast.solvers.automatic import small, working_set
from gdfast.solvers.automatic.newton import Outcome
from gdfast.solvers.automatic.plans import Plan
from gdfast.solvers.automatic.problem import Problem
from gdfast.solvers.monitor import Monitor

_CHEAP_ENTRIES = 2_000_000


def tolerance(tol: float) -> float:
    """The gap that stands for `tol` on a kinked loss: 5e-4 for the default."""
    return max(0.5 * tol ** (1 / 3), tol)


def descend(problem: Problem, start: Array | None, tol: float, monitor: Monitor) -> Outcome:
    """Each smoothing counts as one epoch, so that the monitor sees only the true objective.

    Where passes are cheap, each target is solved alone: a shared step is only as long as the
    nearest kink of any of them allows.
    """
    phi = problem.constant_model() if start is None else start
    targets = _targets(problem)
    parts = [
        _Sharpening(part, rows, tolerance(tol), start is not None)
        for part, rows in zip(targets, np.split(phi, len(targets)), strict=True)
    ]
    while True:
        for part in parts:
            if not part.finished:
                part.advance(monitor.max_iter)
        outcomes = [part.outcome for part in parts if part.outcome is not None]
        before, phi = phi, np.vstack([outcome.point.phi for outcome in outcomes])
        value = sum(outcome.point.value for outcome in outcomes)
        reason = monitor.record(value, problem.uncentered(before), problem.uncentered(phi))
        if all(part.finished for part in parts):
            reason = next(
                (outcome.reason for outcome in outcomes if outcome.reason != "tol"), "tol"
            )
        if reason:
            if len(targets) > 1:
                problem.rows.n_passes += sum(target.rows.n_passes for target in targets)
            point = outcomes[0].point._replace(phi=phi, value=value)
            return Outcome(point, reason, sum(o.gap for o in outcomes), outcomes[0].curvature)


def _targets(problem: Problem) -> list[Problem]:
    rows = problem.rows
    if not isinstance(rows, HostRows) or rows.n_targets == 1 or rows.matrix.X.size > _CHEAP_ENTRIES:
        return [problem]
    return [
        problem.but(rows=rows.select_target(c), probe=problem.probe.select_target(c), n_outputs=1)
        for c in range(rows.n_targets)
    ]


class _Sharpening:
    """The sequence of smooth problems for one set of targets."""

    def __init__(self, problem: Problem, phi: Array, target: float, warm: bool) -> None:
        self.problem, self.target = problem, target
        self.smoothing = 0.25 / problem.but(rows=problem.probe).evaluate(phi).typical_curvature
        self.start = phi if warm else None
        self.plan: Plan | None = None
        self.outcome: Outcome | None = None
        self.finished = False
        self.tight = small.suits(problem)  # There, more digits cost next to nothing.

    def advance(self, max_iter: int) -> None:
        problem, target = self.problem, self.target
        assert isinstance(problem.loss, KinkedLoss)
        smooth = problem.but(loss=dataclasses.replace(problem.loss, smoothing=self.smoothing))
        # The dual value errs by the root of the smooth problem's gap, so the last solve is tight.
        tol = 4 * target**2 if self.tight else target / 4
        outcome = working_set.descend(smooth, self.start, tol, Monitor(max_iter), self.plan)
        self.start, point = outcome.point.phi, problem.evaluate(outcome.point.phi)
        curvature = outcome.curvature
        whole = curvature is not None and curvature.problem is smooth
        if curvature and whole:  # A working set's plan suits only its columns.
            self.plan = curvature.plan

        dual = outcome.point.value + 0.5 * self.smoothing * outcome.point.squared_slope
        gap = min(point.value - dual + outcome.gap, point.value)
        rounding = problem.score_rounding(self.start)
        fits_exactly = point.value <= 16 * rounding
        allowed = math.inf if fits_exactly else target * point.value + rounding
        reason = "tol" if fits_exactly else outcome.reason
        self.outcome = outcome._replace(point=point, gap=gap, reason=reason)
        proven = curvature and whole and gap + curvature.proven_gap(outcome.point) <= allowed
        self.finished = reason != "tol" or bool(gap <= allowed and (self.tight or proven))
        if gap <= allowed:
            self.tight = True
        else:
            # The gap shrinks with the square of the smoothing while many rows sit on the kinks.
            self.smoothing *= min(max(0.7 * math.sqrt(target * point.value / gap), 0.1), 0.5)
