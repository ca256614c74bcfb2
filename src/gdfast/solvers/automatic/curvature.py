"""The curvature in use: how it is built from a plan, and how far its estimates can be trusted."""

import math
from dataclasses import dataclass, field

import numpy as np

from gdfast.arrays import EPSILON, inner
from gdfast.backends.base import MomentsRequest
from gdfast.kernels.stepping import FIRST_DAMPING, HARMLESS_DAMPING
from gdfast.losses import LogLinkLoss
from gdfast.solvers.automatic.hessians import factored_model
from gdfast.solvers.automatic.metrics import Diagonal, Factored, RowSpace
from gdfast.solvers.automatic.models import Model, QuasiNewton, Step
from gdfast.solvers.automatic.plans import Plan, Planner, Shape
from gdfast.solvers.automatic.problem import Point, Problem


@dataclass
class Curvature:
    planner: Planner
    plan: Plan
    model: Model
    damping: float
    #: The point whose moments the model was built from.
    source: Point
    #: The steps taken with the model, and its estimate of the gap before each.
    age: int = 0
    gaps: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.problem = self.planner.problem
        self.built_at = self.problem.rows.n_passes
        moments = self.source.moments
        self.mean = (
            self.source.typical_curvature if moments is None else float(moments.first[0, -1])
        )
        #: Newton's method proper: fresh curvature costs little more than the pass it rides on.
        self.renewed_each_step = self.planner.suits_newton(self.plan, self.damping > FIRST_DAMPING)

    @property
    def factored(self) -> Factored | None:
        metric = self.model.metric if isinstance(self.model, QuasiNewton) else None
        return metric if isinstance(metric, Factored) else None

    @property
    def sees_every_direction(self) -> bool:
        if self.problem.coupled and self.plan.shape is not Shape.COUPLED:
            return False
        return not isinstance(self.model, QuasiNewton) or self.model.metric.sees_every_direction

    @property
    def overdamped(self) -> bool:
        harmless = HARMLESS_DAMPING * (1e-4 if self.renewed_each_step else 1.0)
        return self.plan.shape is not Shape.DIAGONAL and self.damping > harmless

    @property
    def rate(self) -> float:
        """The factor by which each recent step shrank the gap."""
        recent = self.gaps[-4:]
        if len(recent) < 2 or min(recent) <= 0:
            return 0.1
        return min(max((recent[-1] / recent[0]) ** (1 / (len(recent) - 1)), 1e-6), 0.99)

    def likely_gap(self, point: Point, step: Step) -> float:
        """The model's estimate, raised by how much the model may overstate the curvature."""
        if self.overdamped:
            doubt = 1e6 if self.renewed_each_step else 1e3
        elif not self.sees_every_direction:
            if self.plan.shape is Shape.BLOCKS:
                doubt = 100.0
            else:  # Leave the verdict to a fuller model wherever there is one.
                doubt = 1e4 if self.planner.cheapest_check() is None else 1e12
        elif self.model.repair > 30:  # A far-out row stiffens one direction, its repair all.
            doubt = 1e12
        elif self.age == 0 or (self.plan.sample_rows is None and self.problem.loss.quadratic):
            return step.gap
        elif self.problem.loss.piecewise and self.plan.sample_rows is None:
            doubt = 1e6  # One row that changed sides can take a direction's curvature with it.
        else:  # Slow progress shows that a sampled or stale model is off.
            doubt = min(max(5 * self.rate, 1.0) ** 3, 100.0)
        # `tol` leaves estimates a tenfold margin to the promised gap, which a proof does not need.
        return min(doubt * step.gap, max(self.proven_gap(point) / 8, step.gap))

    def lands_exactly(self, point: Point, step: Step) -> bool:
        """Whether the model is the objective itself, with digits to spare."""
        if not (self.problem.loss.quadratic and self.plan == Plan(Shape.BLOCKS) and step.complete):
            return False
        if point.value - step.gap < 1e-4 * point.value:
            return False
        if self.problem.score_rounding(step.direction) ** 2 > 1e-25 * point.value:
            return False
        return self.factored is None or self.factored.conditioning > 1e-5

    def floor(self, point: Point) -> float:
        """The gap that rounding the scores leaves even at the optimum."""
        return 16 * self.mean * self.problem.score_rounding(point.phi) ** 2

    def noise(self, point: Point) -> float:
        """The rounding error in the objective."""
        rounding = self.problem.score_rounding(point.phi)
        noise = 4 * rounding * (math.sqrt(point.squared_slope) + 4 * self.mean * rounding)
        if isinstance(self.problem.loss, LogLinkLoss):  # Its terms cancel.
            noise += 4 * self.mean * (rounding + EPSILON)
        return noise + 64 * EPSILON * abs(point.value)

    def proven_gap(self, point: Point) -> float:
        """What a penalty proves about the gap, whatever the data's curvature is."""
        l1, l2, _ = self.problem.penalty
        if not (l1 or l2):
            return math.inf
        steepest = self.problem.steepest(point)
        slopes, intercepts = steepest[:, :-1], steepest[:, -1]
        bound = inner(slopes, slopes) / (2 * l2) if l2 else math.inf
        if l1:  # The optimum's L1 norm is at most the objective over l1.
            distance = np.abs(point.phi[:, :-1]).sum() + abs(point.value) / l1
            bound = min(bound, float(np.abs(slopes).max() * distance))
        # No penalty holds the intercept, so its share rests on the curvature that the rows gave it.
        damping = self.source.request.damping if self.source.request else 0.0
        stale = 100.0 if self.age and self.problem.loss.piecewise else 1.0
        return bound + stale * inner(intercepts, intercepts) / max(self.mean - 2 * damping, 1e-300)


def build(
    planner: Planner, plan: Plan, point: Point, damping: float, previous: Curvature | None
) -> tuple[Curvature, Point]:
    """The curvature at `point`, and the point again with any moments gathered there."""
    problem = planner.problem

    def request(shape: Shape) -> MomentsRequest:
        return planner.request(shape, damping * point.typical_curvature)

    model: Model
    if plan.shape is Shape.ROW_SPACE:
        source = point
        model = QuasiNewton(problem, RowSpace(problem, point, damping * point.typical_curvature))
    elif plan.shape is Shape.DIAGONAL:
        source = point = _with_moments(problem, point, request(plan.shape))
        assert source.moments is not None
        model = QuasiNewton(problem, Diagonal(problem, source.moments))
        if previous is not None and isinstance(previous.model, QuasiNewton):
            model.pairs = previous.model.pairs  # What earlier steps showed still holds.
    elif plan.sample_rows is None:
        source = point = _with_moments(problem, point, request(plan.shape))
        model = factored_model(problem, source, None, is_sample=False)
    else:
        small = problem.but(rows=problem.rows.sample(plan.sample_rows))
        source = small.evaluate(point.phi, request(plan.shape))
        point = _with_moments(problem, point, request(Shape.DIAGONAL))
        model = factored_model(small, source, point.moments, is_sample=True)
    curvature = Curvature(planner, plan, model, damping, source)
    if previous is not None and previous.plan == plan == Plan(Shape.DIAGONAL):
        curvature.built_at = previous.built_at  # Its passes still count towards a better plan.
    return curvature, point


def _with_moments(problem: Problem, point: Point, wanted: MomentsRequest) -> Point:
    held = point.request
    alike = held is not None and (held.full, len(held.pairs)) == (wanted.full, len(wanted.pairs))
    if held is not None and alike and 0.1 * held.damping <= wanted.damping <= 10 * held.damping:
        return point
    return problem.evaluate(point.phi, wanted)
