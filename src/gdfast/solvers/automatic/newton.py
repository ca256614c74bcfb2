"""Damped Newton and quasi-Newton descent on a smooth loss (Nocedal and Wright, 2006).

It steps with the curvature at hand, and buys better when that is slow. On tall data the curvature
is a sample's (Byrd, Chin, Neveitt and Nocedal, 2011).
"""

import contextlib
import math

import numpy as np

from gdfast.arrays import EPSILON, Array
from gdfast.backends import MomentsRequest, blas
from gdfast.kernels.stepping import FIRST_DAMPING, HARMLESS_DAMPING, LEAST_DAMPING, damping_after
from gdfast.solvers.automatic import compiled_newton, line_search, recession
from gdfast.solvers.automatic.curvature import Curvature, build, from_moments
from gdfast.solvers.automatic.lbfgs import QuasiNewton
from gdfast.solvers.automatic.model import Step
from gdfast.solvers.automatic.outcome import Algorithm, Outcome
from gdfast.solvers.automatic.plans import Plan, Planner, Shape
from gdfast.solvers.automatic.problem import Arithmetic, Point, Problem
from gdfast.solvers.automatic.proof import MISJUDGED, Prover, Verdict
from gdfast.solvers.automatic.witnesses import Progress
from gdfast.solvers.monitor import Monitor, StopReason

_WARM_START_STEPS = 30
_BAD_START = 10.0  # Times the sample's own objective.
_REUSABLE_DAMPING = 1e-4
_MAX_FAILURES, _FAILED_LENGTH = 12, 1e-3
_UNTHREADED_SIDE = 32  # A factor this small wakes no threads.
_SINGLE_STEP_EPOCHS = 100
_SLOW_NEWTON = 60  # Steps.
#: Steps between fresh diagonals. That of sparse columns, which few rows decide, moves far more.
_DENSE_RENEWAL, _SPARSE_RENEWAL = 16, 4
_CHEAP_PASS_CYCLES = 3e6
#: Steps near the optimum that fail to shrink the estimate by this factor, after which only noise is
#: left; and the same at the floor that rounding sets.
_PROGRESS, _PATIENCE, _PATIENCE_AT_FLOOR = 0.9, 40, 2
_FAR = math.inf, math.inf, 0
_STUCK_SLACK = 10.0  # Once no step helps, a proof is tried from this many times as far.
_KINK_STEPS = 5  # That are spent on reaching kinks exactly, even without progress.
_NEWTON_RATE = 1e-4  # The least by which a step with fresh curvature shrinks a small gap.
_REAL_GAIN = 1 / 4  # Of the predicted one.
_IMPOSSIBLE_GAIN = 1e6  # Times the objective.
_FARTHEST_CENTER = 10.0  # In the columns' deviations.
_LAST_RISE = 0.1  # Of the tolerance: what rounding may add in the last step.


def descend(
    problem: Problem,
    start: Array | None,
    tol: float,
    monitor: Monitor,
    plan: Plan | None = None,
    rough: bool = False,
) -> Outcome:
    """As `Newton.run`, but in compiled code for as far as that goes."""
    reason = None
    if compiled_newton.suits(problem):
        result = compiled_newton.descend(problem, start, tol, monitor, rough)
        if isinstance(result, Outcome):
            return result
        start, reason = result
    return Newton(problem, tol, monitor, rough).run(start, plan, reason)


def _stays_well_scaled(problem: Problem) -> bool:
    """Whether float32 products can bring the descent near the optimum, and none ends early."""
    spread = np.sqrt(np.maximum(problem.magnitude**2 - problem.center**2, 0.0))
    ridged = problem.penalty.l2[:-1].all() and not (
        problem.loss.quadratic or problem.loss.piecewise
    )
    return bool(ridged and np.abs(problem.center).sum() < _FARTHEST_CENTER * spread.sum())


class Newton:
    """One descent, from `start` or else from a sample's optimum, to a relative gap of `tol`."""

    point: Point
    curvature: Curvature

    def __init__(self, problem: Problem, tol: float, monitor: Monitor, rough: bool = False) -> None:
        """A `rough` descent only provides another one's start, and spends nothing on a proof."""
        if problem.rows.has_coarse_passes(problem.n_outputs) and _stays_well_scaled(problem):
            problem = problem.but(arithmetic=Arithmetic(coarse=True))
        self.problem, self.tol, self.monitor, self.rough = problem, tol, monitor, rough
        self.planner = Planner(problem)
        self.prover = Prover(self.planner)
        self.damping = 0.0 if problem.loss.quadratic else FIRST_DAMPING
        self._most_damping = 1.0
        self.failures, self._passes_paid = 0, problem.rows.n_passes
        self._steps, self._unrecorded = monitor.n_iter, 0
        self.separation: recession.Separation | None = None
        #: The estimate, the objective and the step at the last progress below the target.
        self._closest = _FAR

    def run(
        self, start: Array | None, plan: Plan | None = None, reason: StopReason | None = None
    ) -> Outcome:
        """With a `reason` to stop already, this only measures the gap."""
        problem, plan = self.problem, plan or self.planner.first()
        joint = problem.coupled and self.planner.exact() and not plan.shape.draws_rows
        side = (problem.rows.n_columns + 1) * (problem.n_outputs if joint else 1)
        small = problem.n_outputs * (problem.rows.n_columns + 1) <= _UNTHREADED_SIDE
        with contextlib.nullcontext() if small else blas.threads_for(side):
            return self._descend(start, plan, reason)

    def _descend(self, start: Array | None, plan: Plan, reason: StopReason | None) -> Outcome:
        # A sparse sample tends to miss columns, so solving it first would mean factoring twice.
        problem = self.problem
        direct = (problem.loss.quadratic or problem.penalty.absent) and problem.rows.sparse_entries
        warm_up = start is None and plan.sample_rows and not direct
        if not (warm_up and self._start_from_sample(plan)):
            self._start_from(start, plan)
        stuck = False  # The last line search found nothing lower.
        while True:
            if self.curvature.is_outdated(self.point):
                self._rebuild(self.curvature.plan, None)
            point = self.point = self.problem.with_least_penalty(self.point)
            curvature = self.curvature
            step = curvature.model.step(point)
            curvature.gaps.append(step.gap)
            noise = curvature.noise(point) if self.failures > _MAX_FAILURES // 2 else 0.0
            if separated := recession.of_all_rows(problem, point, curvature, noise):
                self.point = separated
                return self._outcome("no_finite_optimum", step.gap)
            if not reason and curvature.lands_exactly(point, step):
                return self._land(step)

            target = self.tol * curvature.scale(point) + curvature.floor(point)
            near = _STUCK_SLACK * (target + curvature.noise(point)) if stuck else target
            close = step.gap <= near
            if problem.coarse and (close or stuck or reason):
                self._leave_coarse_passes()
                stuck = False
                continue
            stuck = stuck or (close and not self.rough and self._is_exhausted(step))
            if close and reason in (None, "max_iter") and (stuck or not self._reaches_kinks(step)):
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

    def _leave_coarse_passes(self) -> None:
        assert self.problem.arithmetic
        self.problem.arithmetic.coarse = False
        self.point = self.problem.evaluate(self.point.phi.copy())
        self.curvature.gaps.pop()

    def _start_from(self, start: Array | None, plan: Plan) -> None:
        problem, request, typical = self.problem, None, 0.0
        if plan.sample_rows is None and plan.shape.needs_moments:
            if self.damping:  # It is relative to a curvature for which the probe's will do.
                phi = problem.constant_model() if start is None else start
                typical = problem.but(rows=problem.probe).evaluate(phi).typical_curvature
            request = self.planner.request(plan.shape, self.damping * typical)
        self.point = problem.starting_point(start, request)
        self._rebuild(plan, None)

    def _start_from_sample(self, plan: Plan) -> bool:
        """Start from the sample's optimum, with its curvature. False if that is a bad start."""
        assert plan.sample_rows
        problem, quadratic = self.problem, self.problem.loss.quadratic
        sampled = problem.but(rows=problem.rows.sample(plan.sample_rows))
        # Its optimum is about parameters / rows from ours, so going closer only overfits.
        tol = 0.5 * problem.n_outputs * problem.rows.n_columns / plan.sample_rows
        nested = Monitor(_WARM_START_STEPS), Plan(plan.shape) if quadratic else None
        try:
            rough = descend(sampled, None, tol, *nested, rough=True)
        except ValueError:
            problem.rows.check_finite()  # Name the row in the user's numbering.
            raise
        if rough.reason == "no_finite_optimum":
            return False

        found, phi = rough.curvature, rough.point.phi
        self.point, self.damping = rough.point, min(self.damping, rough.damping, HARMLESS_DAMPING)
        if found and (found.plan != Plan(plan.shape) or found.damping > _REUSABLE_DAMPING):
            found = None
        source = found.source if found else sampled.evaluate(phi, self._request(plan.shape))
        assert source.moments is not None
        # Only all the rows can give the scale of a column that is constant in the sample.
        complete = np.einsum("pii->pi", source.moments.second).all()
        self.point = problem.evaluate(phi, None if complete else self._request(Shape.DIAGONAL))
        # Far-out rows that the sample missed can make its optimum worse than no start at all.
        if not self.point.value < (math.inf if quadratic else _BAD_START * abs(rough.point.value)):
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
        curvature, plan = self.curvature, self.curvature.plan
        if curvature.age == 0:
            return None
        if curvature.renewed_each_step:
            # What is not formed whole can overstate the curvature along its flattest directions.
            return self.planner.after(plan) if self.monitor.n_iter > _SLOW_NEWTON else plan
        if step.gap > _IMPOSSIBLE_GAIN * abs(self.point.value) and not self.problem.loss.quadratic:
            return plan  # Rows that had no curvature have come back, and would be flung far off.
        if curvature.has_drifted(self.point):
            return self.planner.renewal(plan)
        if better := curvature.replacement(step, target, self.monitor.epochs_left):
            return better
        # A diagonal is cheap enough to keep current while waiting for something better.
        fresh = plan.shape is Shape.DIAGONAL and self.point.moments is not None
        return plan if fresh and not self.problem.loss.quadratic else None

    def _advance(self, step: Step) -> bool:
        """Move along the step. False if nothing along it is lower."""
        curvature, before, damping = self.curvature, self.point, self.damping
        shape, steps, request = curvature.plan.shape, self._steps, None
        if damping:
            self.damping = damping_after(damping, 1.0)
            due = (steps + 1) % _DENSE_RENEWAL == 0
            if self.problem.rows.sparse_entries is not None:
                due = steps < _SPARSE_RENEWAL - 1 or steps % _SPARSE_RENEWAL == 0
            renewed = curvature.renewed_each_step and shape.needs_moments
            request = self._request(shape) if renewed or (due and shape is Shape.DIAGONAL) else None
        noise = curvature.noise(before)
        found = line_search.search(self.problem, before, step.direction, noise, request)
        if found is None:
            self.damping = damping
            return False
        self.point, length = found
        self.damping = min(damping_after(damping, length), self._most_damping)
        if not curvature.renewed_each_step:
            moved = self.point.phi - before.phi, self.point.gradient - before.gradient
            curvature.model.learn(*moved)
        curvature.age += 1
        return True

    def _recover(self) -> bool:
        """After a failed step, try fresh curvature, then better, then more damped."""
        self.failures += 1
        better = self.planner.after(self.curvature.plan)
        if self.curvature.age == 0 and better == self.curvature.plan:
            if not 0 < self.damping < 1:
                return False
            self.damping = damping_after(self.damping, _FAILED_LENGTH)
        self._rebuild(better, None)
        self._closest = _FAR
        return self.failures <= _MAX_FAILURES

    def _has_overspent(self) -> bool:
        """Whether the problem's other method would have been cheaper."""
        if (allowance := self.problem.allowance) is None:
            return False
        passes, self._passes_paid = self._passes_paid, self.problem.rows.n_passes
        cycles = (self._passes_paid - passes) * self.planner.pass_cost
        late = self.monitor.n_iter > self.monitor.max_iter // 2 > _WARM_START_STEPS
        overspent = allowance.is_overspent(cycles + self.planner.step_cost(self.curvature.plan))
        return self.problem.has_alternative if late else overspent

    # Near the optimum

    def _is_exhausted(self, step: Step) -> bool:
        """Whether the estimates are down to rounding, or they and the objective fall no more."""
        curvature, point, steps = self.curvature, self.point, self._steps
        gap, value, _ = self._closest
        if step.gap < _PROGRESS * gap or point.value < value - curvature.noise(point):
            self._closest = min(step.gap, gap), point.value, steps
        if step.gap <= EPSILON**2 * curvature.scale(point):
            return True
        patience = _PATIENCE if step.gap > curvature.floor(point) else _PATIENCE_AT_FLOOR
        return steps > self._closest[2] + patience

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
        known, found = self.separation, recession.within(self.problem, self.point, verdict.bound)
        if found is None or (known and known.n_terms >= found.n_terms):
            return False
        moved = self.problem.evaluate(self.point.phi + self.problem.centered(found.theta))
        curvature, point = self.curvature, self.point
        harmless = moved.value <= point.value + curvature.noise(point)
        if verdict.proved:  # Rounding may have excused what is left of those rows' loss.
            unfinished = curvature.gaps[-1] > self.tol * curvature.scale(point)
            self.separation, self.point = found, moved if harmless and unfinished else point
        elif harmless:
            self.separation, self.point = found, moved
            self._restart(curvature.plan)
        return harmless and not verdict.proved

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
        penalty, phi, noise = self.problem.penalty, before.phi, curvature.noise(before)
        clipped = np.clip(bound.step, *penalty.room(phi, bound.step))
        # Nearly equal columns can gain only together, and then one may have to change its sign.
        flipped = np.clip(bound.step, penalty.lower - phi, penalty.upper - phi)
        for direction in [clipped, flipped][: misjudged * (2 - np.array_equal(clipped, flipped))]:
            found = line_search.search(self.problem, before, direction, noise, None)
            # `noise` is a worst case. A fall about as large as was predicted is real.
            least = self.tol * curvature.scale(before) + min(noise, _REAL_GAIN * bound.gain)
            if found and found[0].value < before.value - least:
                self.point, self.failures = found[0], 0
                self._restart(self.planner.after(curvature.plan))
                return True
        better, stale = self.planner.after(curvature.plan), not self.problem.loss.quadratic
        if better != curvature.plan or (stale and curvature.age):
            self._rebuild(better, curvature)
        return False

    def _restart(self, plan: Plan) -> None:
        self._rebuild(plan, None)
        self._closest = _FAR
        self.prover.witnesses.forget_caution()

    def _record(self, before: Point, last: bool = False) -> StopReason | None:
        """A long descent takes ever more steps in an epoch, so that epochs do not run out."""
        self._steps, self._unrecorded = self._steps + 1, self._unrecorded + 1
        if self._unrecorded <= self.monitor.n_iter // _SINGLE_STEP_EPOCHS and not last:
            return None
        self._unrecorded = 0
        return self.problem.record(self.monitor, self.point.value, before.phi, self.point.phi)

    def _land(self, step: Step) -> Outcome:
        """An exact model gives the optimum and its value without another pass."""
        before, phi = self.point, self.problem.penalty.moved(self.point.phi, step.direction)
        value = before.value - step.gap
        self.point = before._replace(
            phi=phi, value=value, loss=value - self.problem.penalty.value(phi)
        )
        self._record(before, last=True)
        return self._outcome("tol", 0.0)._replace(exact=True)

    def _finish(self, step: Step, verdict: Verdict | None, may_step: bool) -> Outcome:
        """Take the last, small step where a pass is cheap: it doubles the correct digits."""
        before, direction, gap = self.point, step.direction, step.gap
        if verdict and (bound := verdict.bound):
            newton = verdict.all_rows and verdict.all_columns and not self.problem.penalty.kinked
            direction = bound.step if newton and bound.step is not None else direction
            gap = bound.gap
        cheap = self.planner.pass_cost < _CHEAP_PASS_CYCLES
        if may_step and cheap and step.gap > EPSILON**1.5 * before.value:
            after = self.problem.evaluate(self.problem.penalty.moved(before.phi, direction))
            noise = min(
                self.curvature.noise(before), _LAST_RISE * self.tol * self.curvature.scale(before)
            )
            if after.value <= before.value + noise:
                self.point = after
        if self.point is not before or self._unrecorded or self.monitor.n_iter == 0:
            self._record(before, last=True)
        return self._outcome("tol", gap)

    def _outcome(self, reason: StopReason, gap: float) -> Outcome:
        state = self.curvature, False, self.separation and self.separation.theta, self.damping
        return Outcome(Algorithm.NEWTON, self.point, reason, gap, *state)

    def _reaches_kinks(self, step: Step) -> bool:
        """Whether one more step is needed to make zeros or bounds exact."""
        penalty, phi, curvature = self.problem.penalty, self.point.phi, self.curvature
        if not penalty.kinked or (curvature.age > _KINK_STEPS and curvature.rate > _PROGRESS):
            return False
        reached = penalty.at_kink(penalty.moved(phi, step.direction))
        return bool((reached > penalty.at_kink(phi)).any())
