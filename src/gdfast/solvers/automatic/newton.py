"""The descent loop for a smooth loss: step with the curvature at hand, and buy better when slow."""

import math
from typing import NamedTuple

import numpy as np

from gdfast.arrays import EPSILON, Array, inner
from gdfast.backends.base import MomentsRequest
from gdfast.losses import LogLinkLoss
from gdfast.solvers.automatic import line_search
from gdfast.solvers.automatic.curvature import factored_model
from gdfast.solvers.automatic.metrics import Diagonal, Factored, RowSpace
from gdfast.solvers.automatic.models import Model, QuasiNewton, Step
from gdfast.solvers.automatic.plans import Plan, Planner, Shape
from gdfast.solvers.automatic.problem import Point, Problem
from gdfast.solvers.monitor import Monitor, StopReason

# Damping adds this share of the typical curvature to every row, so that flat stretches of a loss
# give finite steps. It falls while full steps succeed.
_FIRST_DAMPING, _HARMLESS_DAMPING, _LEAST_DAMPING = 1e-3, 1e-6, 1e-12
_WARM_START_STEPS = 30


class Outcome(NamedTuple):
    point: Point
    reason: StopReason
    gap: float
    plan: Plan
    model: Model
    #: The last step was known to land on the optimum, with digits to spare.
    exact: bool = False


class Newton:
    """One descent, from `start` or else from a sample's optimum, to a relative gap of `tol`."""

    def __init__(self, problem: Problem, tol: float, monitor: Monitor) -> None:
        self.problem, self.tol, self.monitor = problem, tol, monitor
        self.planner = Planner(problem)
        self.damping = 0.0 if problem.loss.quadratic else _FIRST_DAMPING
        self.mean_curvature, self.failures = 1.0, 0
        #: The latest point whose pass gathered full moments, and the problem that it belongs to.
        self.gathered: tuple[Problem, Point] | None = None

    def run(self, start: Array | None, plan: Plan | None = None) -> Outcome:
        self._begin(start, plan or self.planner.first())
        self.first_value = self.point.value
        while True:
            step = self.model.step(self.point)
            self.gaps.append(step.gap)
            if self._has_no_optimum():
                return self._outcome("no_finite_optimum", step)
            target = self.tol * abs(self.point.value) + self._floor()
            likely_gap = self._likely_gap(step)
            if likely_gap <= target and not self._changes_zeros(step):
                return self._finish(step)
            if self._lands_exactly(step):
                return self._finish(step)
            if (better := self._better_plan(step, likely_gap, target)) is not None:
                self._build(better)
                continue

            before = self.point
            if not self._advance(step):
                if likely_gap <= 10 * target + 10 * self._noise():
                    return self._finish(step)
                if not self._recover():
                    return self._outcome("stalled", step)
            elif reason := self._record(before):
                step = self.model.step(self.point)
                done = self._likely_gap(step) <= self.tol * abs(self.point.value) + self._floor()
                return self._outcome("tol" if done and reason == "max_iter" else reason, step)

    # Curvature

    def _begin(self, start: Array | None, plan: Plan) -> None:
        problem = self.problem
        if start is None and plan.sample_rows and self._warm_start(plan):
            return
        phi = problem.constant_model() if start is None else start
        # Damping is relative to a curvature that only a pass reveals, and the probe's will do.
        self.point = self._rough_point(phi)
        rides_along = plan.sample_rows is None and plan.shape is not Shape.ROW_SPACE
        self.point = problem.evaluate(phi, self._request(plan.shape) if rides_along else None)
        if not math.isfinite(self.point.value):
            problem.rows.check_finite()
            if start is None:
                raise ValueError("the objective overflows float64; rescale X or y")
            return self._begin(None, plan)
        self._build(plan)

    def _rough_point(self, phi: Array) -> Point:
        if self.problem.loss.quadratic:
            return Point(phi, 0.0, 0.0, 0.0, phi)
        return self.problem.but(rows=self.problem.probe).evaluate(phi)

    def _warm_start(self, plan: Plan) -> bool:
        """Start from the sample's optimum, with its curvature. False if that is a bad start."""
        assert plan.sample_rows
        problem = self.problem
        small = problem.but(rows=problem.rows.sample(plan.sample_rows))
        # Its optimum differs from ours by about parameters / rows, so more digits would be wasted.
        tol = 0.05 * problem.n_outputs * problem.rows.n_columns / plan.sample_rows
        nested = Newton(small, min(tol, 1e-3), Monitor(_WARM_START_STEPS))
        nested.damping = self.damping / 100
        try:
            rough = nested.run(None, Plan(plan.shape) if problem.loss.quadratic else None)
        except ValueError:
            problem.rows.check_finite()  # Name the row in the user's numbering.
            raise
        if rough.reason == "no_finite_optimum":
            return False
        self.point, self.damping = rough.point, min(nested.damping, _HARMLESS_DAMPING)
        if nested.plan == Plan(plan.shape) and nested.gathered is not None:
            source = nested.gathered[1]
        else:
            source = small.evaluate(rough.point.phi, self._request(plan.shape))
        assert source.moments is not None
        unseen = not np.einsum("pii->pi", source.moments.second).all()
        request = self._request(Shape.DIAGONAL) if unseen else None
        self.point = problem.evaluate(rough.point.phi, request)
        # Far-out rows that the sample missed can make its optimum worse than no start at all.
        ceiling = math.inf if problem.loss.quadratic else 10 * abs(rough.point.value)
        if not self.point.value < ceiling:
            return False
        reusable = not unseen and source is (nested.gathered or (None, None))[1]
        metric = getattr(nested.model, "metric", None)
        if (
            reusable
            and isinstance(metric, Factored)
            and all(f.conditioning for f in metric.factors)
        ):
            self._adopt(plan, QuasiNewton(problem, metric), source)
        else:
            self._adopt(plan, factored_model(small, source, self.point.moments, True), source)
        return True

    def _request(self, shape: Shape) -> MomentsRequest:
        return self.planner.request(shape, self.damping * self.point.typical_curvature)

    def _gather(self, shape: Shape) -> Point:
        """The current point with moments of this shape, by a new pass unless it has them."""
        wanted, held = self._request(shape), self.point.request
        same = held and held.full == wanted.full and len(held.pairs) == len(wanted.pairs)
        if not (held and same and 0.1 * held.damping <= wanted.damping <= 10 * held.damping):
            self.point = self.problem.evaluate(self.point.phi, wanted)
        return self.point

    def _build(self, plan: Plan) -> None:
        problem = self.problem
        if plan.shape is Shape.ROW_SPACE:
            metric = RowSpace(problem, self.point, self.damping * self.point.typical_curvature)
            self._adopt(plan, QuasiNewton(problem, metric), None)
        elif plan.shape is Shape.DIAGONAL:
            source = self._gather(plan.shape)
            assert source.moments is not None
            diagonal = Diagonal(problem, source.moments)
            previous = getattr(self, "model", None)
            model = (
                previous if isinstance(previous, QuasiNewton) else QuasiNewton(problem, diagonal)
            )
            model.metric = diagonal  # The steps already learnt from still hold.
            self._adopt(plan, model, source)
        elif plan.sample_rows is None:
            source = self._gather(plan.shape)
            self._adopt(plan, factored_model(problem, source, None, is_sample=False), source)
        else:
            small = problem.but(rows=problem.rows.sample(plan.sample_rows))
            source = small.evaluate(self.point.phi, self._request(plan.shape))
            exact = self._gather(Shape.DIAGONAL).moments
            self._adopt(plan, factored_model(small, source, exact, is_sample=True), source)

    def _adopt(self, plan: Plan, model: Model, source: Point | None) -> None:
        self.plan, self.model, self.model_damping = plan, model, self.damping
        self.age, self.built_at = 0, self.problem.rows.n_passes
        self.gaps: list[float] = []
        if source is not None and source.moments is not None:
            self.mean_curvature = float(source.moments.first[0, -1])
            self.gathered = self.problem, source

    def _better_plan(self, step: Step, likely_gap: float, target: float) -> Plan | None:
        """A plan whose cost is below that of the passes that it would save."""
        planner, plan = self.planner, self.plan
        nearly_done = step.gap <= target
        if self.age == 0:
            if nearly_done and self.model_damping > _HARMLESS_DAMPING:
                self.damping = _HARMLESS_DAMPING / 100
                return plan
            if not nearly_done or plan.sample_rows or self._is_faithful():
                return None
        if nearly_done and plan.shape is Shape.DIAGONAL:
            if step.gap > target / 4:  # The check's own estimate runs high.
                return None
            candidate = planner.cheapest_check() or plan
        else:
            candidate = planner.after(plan)
        if candidate == plan and (self.problem.loss.quadratic or self.age == 0):
            return None
        if self._rebuilds_every_step() and candidate == plan:
            return plan
        cost = planner.cost(candidate) + planner.pass_cost
        gap = likely_gap if nearly_done else step.gap
        remaining = math.log(max(gap / max(target, 1e-300), 1.0)) / -math.log(self._rate())
        spent = (self.problem.rows.n_passes - self.built_at) * planner.pass_cost
        saves = (remaining - 2 * (not nearly_done)) * planner.pass_cost > cost
        if saves and (nearly_done or spent >= 0.5 * cost):
            return candidate
        # A diagonal is cheap enough to keep current while waiting for something better.
        stale = plan.shape is Shape.DIAGONAL and self.point.moments is not None and self.age
        return plan if stale else None

    def _rebuilds_every_step(self) -> bool:
        """Newton's method proper, where curvature costs little more than the pass it rides on."""
        if self.problem.loss.quadratic or self.plan.sample_rows:
            return False
        if self.plan.shape is Shape.DIAGONAL or self.planner.after(self.plan) != self.plan:
            return False
        return self.planner.cost(self.plan) < 3 * self.planner.pass_cost or self.damping > 1e-3

    # Steps

    def _advance(self, step: Step) -> bool:
        request, damping = None, self.damping
        if not self.problem.loss.quadratic:
            self.damping = max(damping / 30, _LEAST_DAMPING)  # If the full step succeeds.
            n_iter = self.monitor.n_iter
            if self._rebuilds_every_step() and self.plan.shape is not Shape.ROW_SPACE:
                request = self._request(self.plan.shape)
            elif self.plan.shape is Shape.DIAGONAL and (n_iter < 3 or n_iter % 4 == 0):
                request = self._request(Shape.DIAGONAL)
        found = line_search.search(self.problem, self.point, step.direction, self._noise(), request)
        if found is None:
            self.damping = damping
            return False
        point, length = found
        if length < 0.5 and not self.problem.loss.quadratic:
            self.damping = min(max(damping, 1e-9) * min(1.0 / length, 1e3), 1.0)
        if not self._rebuilds_every_step():
            self.model.learn(point.phi - self.point.phi, point.gradient - self.point.gradient)
        self.point = point
        self.age += 1
        return True

    def _recover(self) -> bool:
        """After a failed step, try fresh curvature, then better, then more damped."""
        better = self.planner.after(self.plan)
        if self.age == 0 and better == self.plan:
            if self.problem.loss.quadratic or self.damping >= 1.0 or self.failures > 8:
                return False
            self.damping = min(max(self.damping, 1e-9) * 1e3, 1.0)
        self.failures += 1
        self.model = None  # type: ignore[assignment]
        self._build(better)
        return self.failures <= 20

    def _record(self, before: Point) -> StopReason | None:
        watched = self.monitor.observer or self.monitor.step_tol is not None
        ends = [self.problem.uncentered(p.phi) if watched else p.phi for p in (before, self.point)]
        return self.monitor.record(self.point.value, *ends)

    def _finish(self, step: Step) -> Outcome:
        """Take the last, small step where that is free or cheap: it doubles the correct digits."""
        before, phi = self.point, self.point.phi + step.direction
        if exact := self._lands_exactly(step):
            value = before.value - step.gap
            loss = value - self.problem.penalty.value(phi)
            self.point = before._replace(phi=phi, value=value, loss=loss)
        elif step.gap > EPSILON**1.5 * before.value and self.planner.pass_cost < 3e6:
            after = self.problem.evaluate(phi)
            self.point = after if after.value <= before.value + self._noise() else before
        if self.point is not before or self.monitor.n_iter == 0:
            self._record(before)
        return self._outcome("tol", step)._replace(exact=exact)

    def _outcome(self, reason: StopReason, step: Step) -> Outcome:
        return Outcome(self.point, reason, step.gap, self.plan, self.model)

    # Judging the gap

    def _lands_exactly(self, step: Step) -> bool:
        """Whether the model is the objective itself, with digits to spare."""
        if not self.problem.loss.quadratic or self.plan != Plan(Shape.BLOCKS):
            return False
        if self.point.value - step.gap < 1e-4 * self.point.value:
            return False
        if self.problem.score_rounding(step.direction) ** 2 > 1e-25 * self.point.value:
            return False
        metric = getattr(self.model, "metric", None)
        return metric is None or all(factor.conditioning > 1e-5 for factor in metric.factors)

    def _changes_zeros(self, step: Step) -> bool:
        """Whether a last step is needed to make the zeros exact."""
        if not self.problem.penalty.kinked or (self.age > 5 and self._rate() > 0.9):
            return False
        w, move = self.point.phi[:, :-1], step.direction[:, :-1]
        return bool(((w != 0) & (w + move == 0)).any())

    def _is_faithful(self) -> bool:
        """Whether the model sees every direction."""
        if self.problem.coupled and self.plan.shape is not Shape.COUPLED:
            return False
        return not isinstance(self.model, QuasiNewton) or self.model.metric.sees_every_direction

    def _likely_gap(self, step: Step) -> float:
        """The model's estimate, raised by how much it may overstate the curvature."""
        if self.model_damping > _HARMLESS_DAMPING and self.plan.shape is not Shape.DIAGONAL:
            doubt = 1e3
        elif self._is_faithful():
            exact = self.plan.sample_rows is None and (self.age == 0 or self.problem.loss.quadratic)
            doubt = 1.0 if exact or self.age == 0 else min(max(5 * self._rate(), 1.0) ** 3, 100.0)
        elif self.plan.shape is Shape.BLOCKS:
            doubt = 100.0
        else:
            doubt = 1e4 if self.planner.cheapest_check() is None else 1e12
        return step.gap if doubt == 1.0 else min(doubt * step.gap, self._convexity_bound())

    def _convexity_bound(self) -> float:
        """A ridge bounds the gap whatever the data's curvature is."""
        if not self.problem.penalty.l2:
            return math.inf
        steepest = self.problem.steepest(self.point)
        slopes, intercepts = steepest[:, :-1], steepest[:, -1]
        bound = inner(slopes, slopes) / (2 * self.problem.penalty.l2)
        return bound + inner(intercepts, intercepts) / max(self.mean_curvature, 1e-300)

    def _rate(self) -> float:
        """The factor by which each recent step shrank the gap."""
        recent = self.gaps[-4:]
        if len(recent) < 2 or min(recent) <= 0:
            return 0.1
        return min(max((recent[-1] / recent[0]) ** (1 / (len(recent) - 1)), 1e-6), 0.99)

    def _floor(self) -> float:
        """The gap that rounding the scores leaves even at the optimum."""
        return 16 * self.mean_curvature * self.problem.score_rounding(self.point.phi) ** 2

    def _noise(self) -> float:
        """The rounding error in the objective."""
        rounding = self.problem.score_rounding(self.point.phi)
        noise = 4 * math.sqrt(self.point.squared_slope) * rounding + self._floor()
        if isinstance(self.problem.loss, LogLinkLoss):  # Its terms cancel.
            noise += 4 * self.mean_curvature * (rounding + EPSILON)
        return noise + 64 * EPSILON * abs(self.point.value)

    def _has_no_optimum(self) -> bool:
        problem, point = self.problem, self.point
        if isinstance(problem.loss, LogLinkLoss):  # Every target is zero.
            return (
                0 < point.loss < 1e-20 * self.first_value
                and self.mean_curvature < 1e-10 * self.first_value
            )
        weights = problem.rows.weights
        # A row on the wrong side would alone cost more than this.
        separated = point.loss * weights.total < 0.5 * math.log(2.0) * weights.least
        if not (problem.loss.unattained_minimum and separated):
            return False
        unpenalized = problem.penalty.l1 == problem.penalty.l2 == 0
        one_class = point.loss < 1e-12 and point.value - point.loss < 1e-3 * point.loss
        return unpenalized or one_class
