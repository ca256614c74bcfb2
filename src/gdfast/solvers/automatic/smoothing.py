"""Piecewise linear losses: solve ever sharper smooth versions until duality bounds the gap.

With slopes u at the optimum F_s of the version smoothed by s, F_s + s mean(u^2) / 2 is the value
of the original problem's dual at u, and so lies below its optimum (Nesterov, 2005).
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.backends import HostRows
from gdfast.losses import KinkedLoss
from gdfast.solvers.automatic import compiled_newton, side_by_side, working_set
from gdfast.solvers.automatic.outcome import Algorithm, Outcome
from gdfast.solvers.automatic.plans import Plan
from gdfast.solvers.automatic.problem import HARMLESS_ROUNDING, Point, Problem
from gdfast.solvers.monitor import Monitor

_CHEAP_ENTRIES = 2_000_000
_TIED_TOL = 1e-12
_SURVEYED_ROWS = 4096
_SHARPENING, _MOST_LEVELS = 6.0, 8
_FIRST_TOL, _DEFAULT_SMOOTHING = 0.01, 0.25
_SPARE_ROWS = 3  # Times the rows that are wanted on the kinks.
#: In roundings of a score: an objective that counts as zero, and a smoothing that hides them.
_EXACT_FIT, _WIDE = 16, 100
_MOST_HALVINGS, _OVERSHOOT = 3, 1.5


class Approach(NamedTuple):
    outcome: Outcome
    n_on_kinks: int
    #: The last smoothing, if ties keep more rows than wanted on the kinks, and otherwise zero.
    tied_smoothing: float


def descend(problem: Problem, start: Array | None, gap: float, monitor: Monitor) -> Outcome:
    """To a relative `gap`. Each smoothing is one epoch, so the monitor sees the true objective.

    Where passes are cheap, each target is solved alone: a shared step is only as long as the
    nearest kink of any of them allows.
    """
    phi = problem.constant_model() if start is None else start
    targets = _targets(problem)
    starts = zip(targets, np.split(phi, len(targets)), strict=True)
    parts = [_Sharpening(*each, gap, start is not None, monitor) for each in starts]
    phi, reason = side_by_side.descend(problem, parts, monitor)
    if len(targets) > 1:
        problem.rows.count_passes(sum(target.rows.n_passes for target in targets))
    point = parts[0].point._replace(phi=phi, value=sum(part.value for part in parts))
    return Outcome(Algorithm.SMOOTHING, point, reason, sum(part.gap for part in parts))


def approach(
    problem: Problem, start: Array | None, rows_for: Callable[[int], int], monitor: Monitor
) -> Approach:
    """Sharpen until the smoothed kinks hold about `rows_for` the columns in use."""
    phi = problem.constant_model() if start is None else start
    width, plan, share = _first_smoothing(problem, phi), None, 1.0
    for level in range(_MOST_LEVELS):
        # The scores must be right to a small part of the width.
        smooth, tol = _smoothed(problem, width), _FIRST_TOL * _SHARPENING ** (-2 * level)
        found = working_set.descend(smooth, start, tol, monitor.nested(), plan, rough=True)
        start, plan = found.point.phi, _own_plan(found, smooth)
        point = problem.evaluate(start)
        reason = problem.record(monitor, point.value, phi, start)
        n_rows = rows_for(int(np.count_nonzero(start[:, :-1].any(axis=0))))
        # Only rows on a smoothed kink have slopes that differ from the loss's own.
        sample = problem.rows.sample(min(_SURVEYED_ROWS, problem.rows.largest_sample()))
        slopes = [sample.pointwise(p.loss, p.uncentered(start)).slope for p in (problem, smooth)]
        phi, before, share = start, share, float(np.mean(slopes[0] != slopes[1]))
        tied = level > 1 and share > before / 2
        if reason or tied or share * problem.rows.weights.n_rows <= _SPARE_ROWS * n_rows:
            break
        width /= _SHARPENING
    if tied and not reason:  # Most tied rows are to keep their slopes, which must then balance.
        found = working_set.descend(smooth, start, _TIED_TOL, monitor.nested(), plan, rough=True)
        point = problem.evaluate(found.point.phi)
    n_on_kinks = int(share * problem.rows.weights.n_rows)
    outcome = Outcome(Algorithm.PIECEWISE, point, reason or "tol", found.gap)
    return Approach(outcome, n_on_kinks, width * tied)


def _smoothed(problem: Problem, smoothing: float) -> Problem:
    assert isinstance(problem.loss, KinkedLoss)
    return problem.but(loss=dataclasses.replace(problem.loss, smoothing=smoothing))


def _first_smoothing(problem: Problem, phi: Array) -> float:
    """Half a typical row's distance from its kink, over the loss's steepest slope."""
    at = problem.probe.pointwise(problem.loss, problem.uncentered(phi))
    losses, slopes = at.value, np.abs(at.slope)
    if not (sloped := (losses > 0) & (slopes > 0)).any():
        return _DEFAULT_SMOOTHING
    distance = float(np.median(losses[sloped] / slopes[sloped]))
    # For an extreme quantile, no row of the probe need lie on the steep side.
    limits = [(t.falling, t.rising) for t in problem.loss.huber_terms(np.zeros(1)) or []]
    return 0.5 * distance / np.abs(limits).max(initial=slopes.max())


def _own_plan(outcome: Outcome, problem: Problem) -> Plan | None:
    """A working set's plan suits only its columns."""
    curvature = outcome.curvature
    return curvature.plan if curvature and curvature.problem is problem else None


def _targets(problem: Problem) -> list[Problem]:
    rows = problem.rows
    cheap = rows.weights.n_rows * rows.row_entries <= _CHEAP_ENTRIES
    if not (isinstance(rows, HostRows) and rows.n_targets > 1 and cheap):
        return [problem]
    return list(map(problem.select_target, range(rows.n_targets)))


class _Sharpening(side_by_side.Part):
    """The sequence of smooth problems for one set of targets."""

    point: Point

    def __init__(
        self, problem: Problem, phi: Array, target: float, warm: bool, monitor: Monitor
    ) -> None:
        self.problem, self.phi, self.target, self.monitor = problem, phi, target, monitor
        self.smoothing = _first_smoothing(problem, phi)
        self.start = phi if warm else None
        self.plan: Plan | None = None
        self.tight = compiled_newton.suits(problem)  # There, more digits cost next to nothing.

    def advance(self) -> None:
        problem, target, monitor = self.problem, self.target, self.monitor.nested()
        smooth = _smoothed(problem, self.smoothing)
        # The dual value errs by the root of the smooth problem's gap, so the last solve is tight.
        tol = target**2 if self.tight else target / 4
        outcome = working_set.descend(smooth, self.start, tol, monitor, self.plan, not self.tight)
        self.start, point = outcome.point.phi, problem.evaluate(outcome.point.phi)
        self.plan = _own_plan(outcome, smooth) or self.plan

        # The slopes that prove the smooth gap lie within its root of the present ones.
        lift = math.sqrt(0.5 * self.smoothing * outcome.point.squared_slope)
        lift = max(lift - math.sqrt(outcome.gap) * self.tight, 0.0) ** 2
        gap, size = point.value - outcome.point.value - lift + outcome.gap, abs(point.value)
        rounding = problem.score_rounding(self.start)
        if rounding > HARMLESS_ROUNDING and self.smoothing > _WIDE * rounding:
            rounding = 0.0  # It may be only a far-out row's, and is no excuse yet.
        elif rounding > HARMLESS_ROUNDING and problem.has_alternative:
            # The other method works on centred rows, which round less.
            rounding, outcome = 0.0, outcome._replace(reason="stalled")
        fits_exactly = size <= _EXACT_FIT * rounding
        allowed = math.inf if fits_exactly else target * size + rounding
        reason = "tol" if fits_exactly else outcome.reason
        self.point, self.phi, self.value, self.gap = point, point.phi, point.value, gap
        if reason != "tol" or fits_exactly or (gap <= allowed and self.tight):
            self.reason = reason
        if gap <= allowed or (not self.tight and gap - outcome.gap <= allowed):
            self.tight = True
        else:
            # The gap shrinks with the square of the smoothing while many rows sit on the kinks.
            # Whole halvings let routes that differ in their rounding end at the same smoothing.
            halvings = math.ceil(0.5 * math.log2(_OVERSHOOT * gap / max(target * size, 1e-300)))
            self.smoothing /= 2 ** min(max(halvings, 1), _MOST_HALVINGS)
