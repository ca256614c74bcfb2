"""The descent loop for a smooth loss: step with the curvature at hand, and buy better when slow."""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from gdfast.arrays import EPSILON, Array
from gdfast.backends import blas
from gdfast.backends.base import MomentsRequest
from gdfast.kernels.stepping import FIRST_DAMPING, HARMLESS_DAMPING, damping_after
from gdfast.losses import LogLinkLoss
from gdfast.solvers.automatic import line_search, small
from gdfast.solvers.automatic.curvature import Curvature, build
from gdfast.solvers.automatic.hessians import factored_model
from gdfast.solvers.automatic.models import Model, QuasiNewton, Step
from gdfast.solvers.automatic.plans import Plan, Planner, Shape
from gdfast.solvers.automatic.problem import Point, Problem
from gdfast.solvers.monitor import Monitor, StopReason

_WARM_START_STEPS = 30
_MAX_FAILURES = 12
_CHEAP_PASS_CYCLES = 3e6


class Outcome(NamedTuple):
    point: Point
    reason: StopReason
    gap: float
    curvature: Curvature | None  # None if the compiled solver for small problems did it all.
    #: The last step was known to land on the optimum, with digits to spare.
    exact: bool = False


class Newton:
    """One descent, from `start` or else from a sample's optimum, to a relative gap of `tol`."""

    planner: Planner
    point: Point
    curvature: Curvature

    def __init__(self, problem: Problem, tol: float, monitor: Monitor, rough: bool = False) -> None:
        """A `rough` descent only provides another one's start, and spends nothing on certainty."""
        self.problem, self.tol, self.monitor, self.rough = problem, tol, monitor, rough
        self.damping = 0.0 if problem.loss.quadratic else FIRST_DAMPING
        self.failures = 0

    def run(self, start: Array | None, plan: Plan | None = None) -> Outcome:
        start, optimum, reason = small.descend(self.problem, start, self.tol, self.monitor)
        if optimum is not None:
            return Outcome(optimum, "tol", 0.0, None, exact=self.problem.loss.quadratic)
        self.planner = Planner(self.problem)
        side = (self.problem.rows.n_columns + 1) * (
            self.problem.n_outputs if self.problem.coupled else 1
        )
        # Smaller factors wake no threads, and larger ones repay them.
        with blas.one_thread() if 32 < side < 2000 else contextlib.nullcontext():
            return self._descend(start, plan or self.planner.first(), reason)

    def _descend(self, start: Array | None, plan: Plan, reason: StopReason | None) -> Outcome:
        """With a `reason` to stop already, this only measures the gap."""
        # A sparse sample tends to miss columns, so solving it first would mean factoring twice.
        direct = self.problem.loss.quadratic and self.problem.rows.sparse_entries is not None
        warm_up = start is None and plan.sample_rows and not direct
        if not (warm_up and self._start_from_sample(plan)):
            self._start_from(start, plan)
        first_value = self.monitor.history[0] if self.monitor.n_iter else self.point.value
        while True:
            curvature, point = self.curvature, self.point
            step = curvature.model.step(point)
            curvature.gaps.append(step.gap)
            if self._has_no_optimum(first_value):
                return self._outcome("no_finite_optimum", step)
            target = self.tol * abs(point.value) + curvature.floor(point)
            gap = step.gap if self.rough else curvature.likely_gap(point, step)
            if reason:
                return self._outcome(
                    "tol" if gap <= target and reason == "max_iter" else reason, step
                )
            if curvature.lands_exactly(point, step):
                return self._land(step)
            if gap <= target and not self._creates_zeros(step):
                return self._finish(step)

            if (better := self._better_plan(step, gap, target)) is not None:
                self._rebuild(better, self.curvature)
            elif self._advance(step):
                reason = self._record(point)
            elif gap <= 10 * (target + curvature.noise(point)):
                return self._finish(step)
            elif not self._recover():
                return self._outcome("stalled", step)

    def _start_from(self, start: Array | None, plan: Plan) -> None:
        problem = self.problem
        phi = problem.constant_model() if start is None else start
        request = None
        if plan.sample_rows is None and plan.shape is not Shape.ROW_SPACE:
            # Damping is relative to a curvature that only a pass reveals; the probe's will do.
            typical = (
                self.damping and problem.but(rows=problem.probe).evaluate(phi).typical_curvature
            )
            request = self.planner.request(plan.shape, self.damping * typical)
        self.point = problem.evaluate(phi, request)
        if math.isfinite(self.point.value):
            self._rebuild(plan, None)
        elif start is not None:
            self._start_from(None, plan)
        else:
            problem.rows.check_finite()
            raise ValueError("X or y has values too large to square in float64; rescale them")

    def _start_from_sample(self, plan: Plan) -> bool:
        """Start from the sample's optimum, with its curvature. False if that is a bad start."""
        assert plan.sample_rows
        problem, quadratic = self.problem, self.problem.loss.quadratic
        sampled = problem.but(rows=problem.rows.sample(plan.sample_rows))
        # Its optimum is about parameters / rows from ours, so going closer only overfits.
        tol = 0.5 * problem.n_outputs * problem.rows.n_columns / plan.sample_rows
        nested = Newton(sampled, tol, Monitor(_WARM_START_STEPS), rough=True)
        try:
            rough = nested.run(None, Plan(plan.shape) if quadratic else None)
        except ValueError:
            problem.rows.check_finite()  # Name the row in the user's numbering.
            raise
        if rough.reason == "no_finite_optimum":
            return False

        found, phi = rough.curvature, rough.point.phi
        self.point, self.damping = rough.point, min(nested.damping, HARMLESS_DAMPING)
        if found is not None and (found.plan != Plan(plan.shape) or found.damping > 1e-4):
            found = None
        source = found.source if found else sampled.evaluate(phi, self._request(plan.shape))
        assert source.moments is not None
        # Only all the rows can give the scale of a column that is constant in the sample.
        complete = np.einsum("pii->pi", source.moments.second).all()
        self.point = problem.evaluate(phi, None if complete else self._request(Shape.DIAGONAL))
        # Far-out rows that the sample missed can make its optimum worse than no start at all.
        if not self.point.value < (math.inf if quadratic else 10 * abs(rough.point.value)):
            return False
        if found and complete and found.factored and found.factored.conditioning:
            model: Model = QuasiNewton(problem, found.factored)
        else:
            model = factored_model(sampled, source, self.point.moments, is_sample=True)
        self.curvature = Curvature(self.planner, plan, model, self.damping, source)
        return True

    def _request(self, shape: Shape) -> MomentsRequest:
        return self.planner.request(shape, self.damping * self.point.typical_curvature)

    def _rebuild(self, plan: Plan, previous: Curvature | None) -> None:
        self.curvature, self.point = build(self.planner, plan, self.point, self.damping, previous)

    def _better_plan(self, step: Step, likely_gap: float, target: float) -> Plan | None:
        """A plan whose cost is below that of the passes that it would save."""
        planner, curvature, plan = self.planner, self.curvature, self.curvature.plan
        only_doubt_remains = step.gap <= target
        if curvature.age == 0:
            if only_doubt_remains and curvature.overdamped:
                self.damping = min(self.damping / 1e4, HARMLESS_DAMPING / 100)
                return plan
            if not only_doubt_remains or plan.sample_rows or curvature.sees_every_direction:
                return None
        if curvature.renewed_each_step:
            return plan if curvature.age else None
        if only_doubt_remains and plan.shape is Shape.DIAGONAL:
            if step.gap > target / 4:  # The check's own estimate runs high.
                return None
            candidate = planner.cheapest_check() or plan
        else:
            candidate = planner.after(plan)
        if candidate == plan and (self.problem.loss.quadratic or curvature.age == 0):
            return None

        cost = planner.cost(candidate) / planner.pass_cost + 1
        gap = likely_gap if only_doubt_remains else step.gap
        remaining = math.log(max(gap / max(target, 1e-300), 1.0)) / -math.log(curvature.rate)
        spent = self.problem.rows.n_passes - curvature.built_at
        # Early rates are unreliable, so spend half the cost on passes before trusting one.
        proven_slow = spent >= (cost / 2 if remaining > cost + 2 else 2 * cost + 10)
        if proven_slow or (only_doubt_remains and remaining > cost):
            return candidate
        # A diagonal is cheap enough to keep current while waiting for something better.
        gathered = plan.shape is Shape.DIAGONAL and self.point.moments is not None
        return plan if gathered and curvature.age else None

    def _advance(self, step: Step) -> bool:
        """Move along the step. False if nothing along it is lower."""
        curvature, before, damping = self.curvature, self.point, self.damping
        shape, n_iter, request = curvature.plan.shape, self.monitor.n_iter, None
        if damping:
            self.damping = damping_after(damping, 1.0)
            # The diagonal of sparse columns, which few rows decide, moves far more.
            sparse = self.problem.rows.sparse_entries is not None
            due = (n_iter < 3 or n_iter % 4 == 0) if sparse else n_iter % 16 == 15
            if (due and shape is Shape.DIAGONAL) or (
                curvature.renewed_each_step and shape is not Shape.ROW_SPACE
            ):
                request = self._request(shape)
        noise = curvature.noise(before)
        found = line_search.search(self.problem, before, step.direction, noise, request)
        if found is None:
            self.damping = damping
            return False
        self.point, length = found
        self.damping = damping_after(damping, length)
        if not curvature.renewed_each_step:
            curvature.model.learn(
                self.point.phi - before.phi, self.point.gradient - before.gradient
            )
        curvature.age += 1
        return True

    def _recover(self) -> bool:
        """After a failed step, try fresh curvature, then better, then more damped."""
        self.failures += 1
        better = self.planner.after(self.curvature.plan)
        if self.curvature.age == 0 and better == self.curvature.plan:
            if not 0 < self.damping < 1:
                return False
            self.damping = damping_after(self.damping, 1e-3)
        self._rebuild(better, None)
        return self.failures <= _MAX_FAILURES

    def _record(self, before: Point) -> StopReason | None:
        watched = self.monitor.watches_parameters
        ends = [self.problem.uncentered(p.phi) if watched else p.phi for p in (before, self.point)]
        return self.monitor.record(self.point.value, *ends)

    def _land(self, step: Step) -> Outcome:
        """An exact model gives the optimum and its value without another pass."""
        before, phi = self.point, self.point.phi + step.direction
        value = before.value - step.gap
        self.point = before._replace(
            phi=phi, value=value, loss=value - self.problem.penalty.value(phi)
        )
        self._record(before)
        return self._outcome("tol", step)._replace(exact=True)

    def _finish(self, step: Step) -> Outcome:
        """Take the last, small step where a pass is cheap: it doubles the correct digits."""
        before = self.point
        cheap = self.planner.pass_cost < _CHEAP_PASS_CYCLES and not self.rough
        if cheap and step.gap > EPSILON**1.5 * before.value:
            after = self.problem.evaluate(before.phi + step.direction)
            if after.value <= before.value + self.curvature.noise(before):
                self.point = after
        if self.point is not before or self.monitor.n_iter == 0:
            self._record(before)
        return self._outcome("tol", step)

    def _outcome(self, reason: StopReason, step: Step) -> Outcome:
        return Outcome(self.point, reason, step.gap, self.curvature)

    def _creates_zeros(self, step: Step) -> bool:
        """Whether one more step is needed to make the zeros exact."""
        if not self.problem.penalty.kinked or (
            self.curvature.age > 5 and self.curvature.rate > 0.9
        ):
            return False
        w, move = self.point.phi[:, :-1], step.direction[:, :-1]
        return bool(((w != 0) & (w + move == 0)).any())

    def _has_no_optimum(self, first_value: float) -> bool:
        problem, point = self.problem, self.point
        if isinstance(problem.loss, LogLinkLoss):  # Every target is zero.
            return (
                0 < point.loss < 1e-20 * first_value and self.curvature.mean < 1e-10 * first_value
            )
        weights = problem.rows.weights
        # A row on the wrong side would alone cost more than this.
        separated = point.loss * weights.total < 0.5 * math.log(2.0) * weights.least
        if not (problem.loss.unattained_minimum and separated):
            return False
        unpenalized = problem.penalty.l1 == problem.penalty.l2 == 0
        one_class = point.loss < 1e-12 and point.value - point.loss < 1e-3 * point.loss
        return unpenalized or one_class
