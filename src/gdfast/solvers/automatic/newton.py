"""The descent loop for a smooth loss: step with the curvature at hand, and buy better when slow."""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from gdfast.arrays import EPSILON, Array
from gdfast.backends import blas
from gdfast.backends.base import MomentsRequest
from gdfast.kernels.stepping import FIRST_DAMPING, HARMLESS_DAMPING, LEAST_DAMPING, damping_after
from gdfast.losses import LogLinkLoss
from gdfast.solvers.automatic import line_search, separation, small
from gdfast.solvers.automatic.curvature import Curvature, build, from_moments
from gdfast.solvers.automatic.models import QuasiNewton, Step
from gdfast.solvers.automatic.plans import Plan, Planner, Shape
from gdfast.solvers.automatic.problem import Point, Problem
from gdfast.solvers.automatic.proof import MISJUDGED, Prover, Verdict
from gdfast.solvers.automatic.witnesses import Progress
from gdfast.solvers.monitor import Monitor, StopReason

_WARM_START_STEPS = 30
_MAX_FAILURES = 12
_UNTHREADED_SIDE = 32  # A factor this small wakes no threads.
_SLOW_NEWTON = 60  # Steps.
_LEAST_STEPS = 20
_CHEAP_PASS_CYCLES = 3e6
_PATIENCE = 40  # Steps near the optimum without a smaller estimate, after which only noise is left.
_PATIENCE_AT_FLOOR = 2
_NEWTON_RATE = 1e-4  # The least by which a step with fresh curvature shrinks a small gap.


class Outcome(NamedTuple):
    point: Point
    reason: StopReason
    #: How far above the optimum the point is: proved for "tol" unless rough, and else estimated.
    gap: float
    curvature: Curvature | None  # None if the compiled solver for small problems did it all.
    #: The last step was known to land on the optimum, with digits to spare.
    exact: bool = False
    #: A direction, found on the way, along which the objective falls forever.
    recession: Array | None = None


class Newton:
    """One descent, from `start` or else from a sample's optimum, to a relative gap of `tol`."""

    planner: Planner
    prover: Prover
    point: Point
    curvature: Curvature

    def __init__(self, problem: Problem, tol: float, monitor: Monitor, rough: bool = False) -> None:
        """A `rough` descent only provides another one's start, and spends nothing on a proof."""
        self.problem, self.tol, self.monitor, self.rough = problem, tol, monitor, rough
        self.damping = 0.0 if problem.loss.quadratic else FIRST_DAMPING
        self._most_damping = 1.0
        self.failures, self._passes_paid = 0, problem.rows.n_passes
        self.separation: separation.Separation | None = None
        #: The smallest estimate below the target so far, and the epoch that it was made in.
        self._closest = math.inf, 0

    def run(self, start: Array | None, plan: Plan | None = None) -> Outcome:
        start, optimum, reason, gap = small.descend(
            self.problem, start, self.tol, self.monitor, self.rough
        )
        if optimum is not None:
            return Outcome(optimum, "tol", gap, None, exact=self.problem.loss.quadratic)
        self.planner = Planner(self.problem)
        self.prover = Prover(self.planner)
        side = (self.problem.rows.n_columns + 1) * (
            self.problem.n_outputs if self.problem.coupled else 1
        )
        with blas.threads_for(side) if side > _UNTHREADED_SIDE else contextlib.nullcontext():
            return self._descend(start, plan or self.planner.first(), reason)

    def _descend(self, start: Array | None, plan: Plan, reason: StopReason | None) -> Outcome:
        """With a `reason` to stop already, this only measures the gap."""
        # A sparse sample tends to miss columns, so solving it first would mean factoring twice.
        direct = self.problem.loss.quadratic and self.problem.rows.sparse_entries is not None
        warm_up = start is None and plan.sample_rows and not direct
        if not (warm_up and self._start_from_sample(plan)):
            self._start_from(start, plan)
        stuck = False  # The last line search found nothing lower.
        while True:
            point = self.point = self.problem.with_least_penalty(self.point)
            curvature = self.curvature
            step = curvature.model.step(point)
            curvature.gaps.append(step.gap)
            if self._fits_every_row():
                return self._outcome("no_finite_optimum", step.gap)
            if not reason and curvature.lands_exactly(point, step):
                return self._land(step)

            target = self.tol * curvature.scale(point) + curvature.floor(point)
            close = step.gap <= (10 * (target + curvature.noise(point)) if stuck else target)
            stuck = stuck or (close and not self.rough and self._is_exhausted(step))
            if close and reason in (None, "max_iter") and (stuck or not self._creates_zeros(step)):
                if self.rough:
                    return self._finish(step, None, may_step=False)
                verdict = self.prover.check(point, self._progress(step, stuck))
                receded = self._separate(verdict)
                if verdict.proved:
                    return self._finish(step, verdict, may_step=not reason)
                if not reason and (receded or self._correct(verdict, step)):
                    reason, stuck = self._record(point), False
                    continue
                target = min(verdict.wanted, target) or target
            if reason:
                return self._outcome(reason, step.gap)

            if self._has_overspent():
                return self._outcome("stalled", step.gap)
            if stuck:
                if not self._recover():
                    return self._outcome("stalled", step.gap)
                stuck = False
            elif self.curvature is not curvature:
                continue
            elif (better := self._better_plan(step, target)) is not None:
                self._rebuild(better, curvature)
            elif self._advance(step):
                reason = self._record(point)
            else:
                stuck = True

    def _start_from(self, start: Array | None, plan: Plan) -> None:
        problem = self.problem
        phi = problem.constant_model() if start is None else start
        request = None
        if plan.sample_rows is None and plan.shape.needs_moments:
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
            problem.refuse_overflow()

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
            share = sampled.rows.weights.total / problem.rows.weights.total
            model, own = QuasiNewton(problem, found.factored), (found.factored.hessians, share)
            self.curvature = Curvature(self.planner, plan, model, self.damping, source, own)
        else:
            self.curvature = from_moments(
                self.planner, plan, sampled, source, self.damping, self.point.moments
            )
        return True

    def _request(self, shape: Shape) -> MomentsRequest:
        return self.planner.request(shape, self.damping * self.point.typical_curvature)

    def _rebuild(self, plan: Plan, previous: Curvature | None) -> None:
        self.curvature, self.point = build(self.planner, plan, self.point, self.damping, previous)
        if self.problem.allowance:
            self.problem.allowance.spent += self.planner.cost(plan)

    def _better_plan(self, step: Step, target: float) -> Plan | None:
        """A plan whose cost is below that of the passes that it would save."""
        planner, curvature, plan = self.planner, self.curvature, self.curvature.plan
        if curvature.age == 0:
            return None
        if curvature.renewed_each_step:
            # What is not formed whole can overstate the curvature along its flattest directions.
            return planner.after(plan) if self.monitor.n_iter > _SLOW_NEWTON else plan
        candidate = planner.after(plan)
        if candidate == plan and self.problem.loss.quadratic:
            return None

        cost = planner.cost(candidate) / planner.pass_cost + 1
        remaining = math.log(max(step.gap / max(target, 1e-300), 1.0)) / -math.log(curvature.rate)
        spent = self.problem.rows.n_passes - curvature.built_at
        # Early rates are unreliable, so spend half the cost on passes before trusting one.
        if spent >= (cost / 2 if remaining > cost + 2 else 2 * cost + 10):
            return candidate
        # Whatever it costs, better curvature beats running out of epochs.
        epochs_left = self.monitor.max_iter - self.monitor.n_iter
        if candidate != plan and spent > epochs_left / 2 and remaining > epochs_left:
            return candidate
        # A diagonal is cheap enough to keep current while waiting for something better.
        return plan if plan.shape is Shape.DIAGONAL and self.point.moments is not None else None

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
                curvature.renewed_each_step and shape.needs_moments
            ):
                request = self._request(shape)
        noise = curvature.noise(before)
        found = line_search.search(self.problem, before, step.direction, noise, request)
        if found is None:
            self.damping = damping
            return False
        self.point, length = found
        self.damping = min(damping_after(damping, length), self._most_damping)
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
        self._closest = math.inf, 0
        return self.failures <= _MAX_FAILURES

    def _has_overspent(self) -> bool:
        """Whether the problem's other method would have been cheaper."""
        if (allowance := self.problem.allowance) is None:
            return False
        passes = self.problem.rows.n_passes
        allowance.spent += (passes - self._passes_paid) * self.planner.pass_cost
        allowance.spent += self.planner.step_cost(self.curvature.plan)
        allowance.n_steps, self._passes_paid = allowance.n_steps + 1, passes
        if self.monitor.n_iter > self.monitor.max_iter // 2 > _WARM_START_STEPS:
            return self.problem.has_alternative
        return allowance.n_steps > _LEAST_STEPS and allowance.spent > allowance.limit()

    # Near the optimum

    def _is_exhausted(self, step: Step) -> bool:
        """Whether the estimates are down to rounding, or have stopped falling."""
        curvature, point, epoch = self.curvature, self.point, self.monitor.n_iter
        if step.gap < 0.9 * self._closest[0]:
            self._closest = step.gap, epoch
        if step.gap <= EPSILON**2 * curvature.scale(point):
            return True
        patience = _PATIENCE if step.gap > curvature.floor(point) else _PATIENCE_AT_FLOOR
        return epoch > self._closest[1] + patience

    def _progress(self, step: Step, stuck: bool) -> Progress:
        curvature, point, planner = self.curvature, self.point, self.planner
        renewed = curvature.renewed_each_step
        return Progress(
            self.tol,
            curvature.scale(point),
            curvature.floor(point),
            step.gap,
            stuck,
            _NEWTON_RATE if renewed else curvature.rate,
            planner.pass_cost + (planner.cost(curvature.plan) if renewed else 0.0),
            curvature.hessians if self.problem.loss.quadratic else None,
        )

    def _separate(self, verdict: Verdict) -> bool:
        """Look for separated rows where a proof found no curvature. True if they were moved on."""
        if not (verdict.bound and verdict.bound.flat and (verdict.proved or verdict.all_rows)):
            return False
        known, found = self.separation, separation.within(self.problem, self.point, verdict.bound)
        if found is None or (known and known.n_terms >= found.n_terms):
            return False
        moved = self.problem.evaluate(self.point.phi + self.problem.centered(found.theta))
        if verdict.proved:
            self.separation = found
        elif moved.value <= self.point.value + self.curvature.noise(self.point):
            self.separation, self.point = found, moved
            self._restart(self.curvature.plan)
            return True
        return False

    def _correct(self, verdict: Verdict, step: Step) -> bool:
        """Where a proof has shown the model to be wrong, take its step. True if that helped."""
        bound, before, curvature = verdict.bound, self.point, self.curvature
        if bound is None or bound.step is None:
            return False
        misjudged = bool(bound.gain > MISJUDGED * step.gap)
        if not (misjudged or (verdict.all_rows and (bound.gap == math.inf or not bound.holds))):
            return False
        # Even faint damping on a far-out row outweighs all the other rows' curvature.
        self.damping = self.damping and max(self.damping**2, LEAST_DAMPING)
        if not self.problem.loss.piecewise:
            self.damping = self._most_damping = min(self.damping, LEAST_DAMPING)
        noise, clipped = (
            curvature.noise(before),
            self.problem.within_orthant(before.phi, bound.step),
        )
        # Nearly equal columns can gain only together, and then one may have to change its sign.
        flips = not (self.problem.penalty.positive or np.array_equal(clipped, bound.step))
        for direction in [clipped, bound.step][: misjudged * (1 + flips)]:
            found = line_search.search(self.problem, before, direction, noise, None)
            # `noise` is a worst case. A fall about as large as was predicted is real.
            least = self.tol * curvature.scale(before) + min(noise, bound.gain / 4)
            if found and found[0].value < before.value - least:
                self.point = found[0]
                self._restart(self.planner.after(curvature.plan))
                return True
        better, stale = self.planner.after(curvature.plan), not self.problem.loss.quadratic
        if better != curvature.plan or (stale and curvature.age):
            self._rebuild(better, curvature)
        return False

    def _restart(self, plan: Plan) -> None:
        self._rebuild(plan, None)
        self._closest = math.inf, 0
        self.prover.witnesses.forget_caution()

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
        return self._outcome("tol", 0.0)._replace(exact=True)

    def _finish(self, step: Step, verdict: Verdict | None, may_step: bool) -> Outcome:
        """Take the last, small step where a pass is cheap: it doubles the correct digits."""
        before, direction, gap = self.point, step.direction, step.gap
        if verdict and (bound := verdict.bound):
            newton = verdict.all_rows and verdict.all_columns and not self.problem.penalty.kinked
            direction, gap = (
                bound.step if newton and bound.step is not None else direction,
                bound.gap,
            )
        cheap = self.planner.pass_cost < _CHEAP_PASS_CYCLES
        if may_step and cheap and step.gap > EPSILON**1.5 * before.value:
            after = self.problem.evaluate(before.phi + direction)
            noise = min(self.curvature.noise(before), self.tol * self.curvature.scale(before) / 10)
            if after.value <= before.value + noise:
                self.point = after
        if self.point is not before or self.monitor.n_iter == 0:
            self._record(before)
        return self._outcome("tol", gap)

    def _outcome(self, reason: StopReason, gap: float) -> Outcome:
        recession = self.separation and self.separation.theta
        return Outcome(self.point, reason, gap, self.curvature, recession=recession)

    def _creates_zeros(self, step: Step) -> bool:
        """Whether one more step is needed to make the zeros exact."""
        if not self.problem.penalty.kinked or (
            self.curvature.age > 5 and self.curvature.rate > 0.9
        ):
            return False
        w, move = self.point.phi[:, :-1], step.direction[:, :-1]
        return bool(((w != 0) & (w + move == 0)).any())

    def _fits_every_row(self) -> bool:
        """Whether the loss can be made to vanish, though never quite."""
        problem, point, weights = self.problem, self.point, self.problem.rows.weights
        if problem.recession is not None and problem.recession[:, -1].all():
            return True
        if not problem.penalty.absent:
            return False
        if isinstance(problem.loss, LogLinkLoss):
            if problem.probe.y.any():
                noise = self.curvature.noise(point) if self.failures > _MAX_FAILURES // 2 else 0.0
                vanished = point.loss < 1e-10 * self.curvature.mean + noise
                return vanished and not problem.probe.y.all()
            return point.loss < 1e-20
        # A row on the wrong side would alone cost more than this.
        separated = point.loss * weights.total < 0.5 * math.log(2.0) * weights.least
        return problem.loss.unattained_minimum and separated
