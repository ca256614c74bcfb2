"""The curvature in use, and how it is built from a plan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gdfast.arrays import EPSILON, Array
from gdfast.backends import HostRows, Moments, MomentsRequest, blas
from gdfast.kernels.stepping import FIRST_DAMPING, gap_scale
from gdfast.losses import LogLinkLoss
from gdfast.solvers.automatic import hessians
from gdfast.solvers.automatic.active_set import ActiveSet
from gdfast.solvers.automatic.class_metrics import ClassBlocks, SharedCovariance
from gdfast.solvers.automatic.hessians import Hessian
from gdfast.solvers.automatic.lbfgs import QuasiNewton
from gdfast.solvers.automatic.metrics import Diagonal, Factored, RowSpace
from gdfast.solvers.automatic.model import Model, Step
from gdfast.solvers.automatic.plans import Plan, Planner, Shape
from gdfast.solvers.automatic.problem import Point, Problem
from gdfast.solvers.automatic.proximal import Proximal

_EASY_PASSES = 12
#: The rate of descent is that of so many estimates, within limits, or a guess without two.
_RATE_WINDOW, _BEST_RATE, _WORST_RATE, _FIRST_RATE = 4, 1e-6, 0.99, 0.1
#: An exact step is taken on trust if it leaves this share of the objective and this many times its
#: own rounding, rounds the scores by no more than this share of it, and is this well conditioned.
_KEPT_SHARE, _KEPT_ROUNDINGS, _SCORE_ERROR, _CONDITIONING = 1e-4, 1e11, 1e-25, 1e-5
_VALUE_ROUNDING = 64 * EPSILON
_RARE_ROW = 0.1  # The curvature of one row that a sample missed, over a typical one's.
_OUTDATED = 1e-3
_STALE_DAMPING = 10.0
_PATIENT_PASSES = 10
#: Drawn rows are renewed once the objective has fallen by this share, after steps worth this share
#: of the renewal, within limits.
_DRIFT, _RENEWAL_SHARE, _LEAST_AGE, _MOST_AGE = 0.02, 0.5, 4, 8
_SLIGHT_DRIFT = 1e-5  # That is enough once steps have cost far more than a renewal.


@dataclass
class Curvature:
    planner: Planner
    plan: Plan
    model: Model
    damping: float
    #: The point whose moments the model was built from.
    source: Point
    #: If the model's Hessians are just some rows' own: those, and the rows' share of the weight.
    hessians: tuple[Sequence[Hessian], float] | None = None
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
    def rate(self) -> float:
        """The factor by which each recent step shrank the gap."""
        recent = self.gaps[-_RATE_WINDOW:]
        if len(recent) < 2 or min(recent) <= 0:
            return _FIRST_RATE
        rate = (recent[-1] / recent[0]) ** (1 / (len(recent) - 1))
        return min(max(rate, _BEST_RATE), _WORST_RATE)

    def is_outdated(self, point: Point) -> bool:
        """An exponential's curvature falls with the loss, so that of a wild start says nothing.

        Nor do its slopes, by which a factor tells rounding from the pull of a faint ridge.
        """
        if not (point.value < _OUTDATED * self.source.value and self.age > 0):
            return False
        guarded = isinstance(self.model, Proximal) and not self.model.resolved
        if metric := self.factored:
            guarded = any(each.terms is not None for each in metric.factors)
        return (guarded and self.problem.penalty.has_l2) or isinstance(
            self.problem.loss, LogLinkLoss
        )

    def has_drifted(self, point: Point) -> bool:
        """Whether the classes' chances have changed enough to draw their rows again."""
        if not self.plan.shape.draws_rows:
            return False
        cost = self.planner.cost(self.planner.renewal(self.plan)) / self.planner.pass_cost
        due = self.age >= min(max(_RENEWAL_SHARE * cost, _LEAST_AGE), _MOST_AGE)
        drift = _SLIGHT_DRIFT if self.age > 2 * cost + _PATIENT_PASSES else _DRIFT
        return due and self.source.value > (1 + drift) * point.value

    def replacement(self, step: Step, target: float, epochs_left: int) -> Plan | None:
        """A plan whose cost is below that of the passes that it would save."""
        planner, candidate = self.planner, self.planner.after(self.plan)
        if candidate == self.plan and (self.problem.loss.quadratic or candidate.shape.draws_rows):
            return None
        cost = planner.cost(candidate) / planner.pass_cost + 1
        remaining = math.log(max(step.gap / max(target, 1e-300), 1.0)) / -math.log(self.rate)
        spent = self.problem.rows.n_passes - self.built_at
        # Early rates are unreliable, so spend half the cost on passes before trusting one.
        pays = spent >= (cost / 2 if remaining > cost + 2 else 2 * cost + _PATIENT_PASSES)
        # Whatever it costs, better curvature beats running out of epochs.
        needed = candidate != self.plan and spent > epochs_left / 2 and remaining > epochs_left
        return candidate if pays or needed else None

    def lands_exactly(self, point: Point, step: Step) -> bool:
        """Whether the model is the objective itself, with digits to spare."""
        if not (self.problem.loss.quadratic and self.plan == Plan(Shape.BLOCKS) and step.complete):
            return False
        if point.value - step.gap < max(_KEPT_SHARE * point.value, _KEPT_ROUNDINGS * step.rounding):
            return False
        if self.problem.score_rounding(step.direction) ** 2 > _SCORE_ERROR * point.value:
            return False
        return self.factored is None or self.factored.conditioning > _CONDITIONING

    def floor(self, point: Point) -> float:
        """The gap that rounding the scores leaves even at the optimum."""
        return self.mean * self.problem.score_error(point) ** 2

    def noise(self, point: Point) -> float:
        """The rounding error in the objective."""
        error = self.problem.score_error(point)
        noise = error * (math.sqrt(point.squared_slope) + self.mean * error)
        if isinstance(self.problem.loss, LogLinkLoss):  # Its terms cancel.
            noise += self.mean * (error + 4 * EPSILON)
        return noise + _VALUE_ROUNDING * abs(point.value)

    def scale(self, point: Point) -> float:
        """What the gap is relative to."""
        return gap_scale(point.value, point.loss, point.squared_slope, self.mean)


def build(
    planner: Planner, plan: Plan, point: Point, damping: float, previous: Curvature | None
) -> tuple[Curvature, Point]:
    """The curvature at `point`, and the point again with any moments gathered there."""
    problem = planner.problem

    def request(shape: Shape) -> MomentsRequest:
        return planner.request(shape, damping * point.typical_curvature)

    added, n = damping * point.typical_curvature, problem.rows.n_columns
    if plan.shape is Shape.ROW_SPACE:
        model = QuasiNewton(problem, RowSpace(problem, point, added))
        return Curvature(planner, plan, model, damping, point), point
    if plan.shape.draws_rows:
        kind = ClassBlocks if plan.shape is Shape.BY_CLASS else SharedCovariance
        rows = problem.rows
        at_hand = rows if isinstance(rows, HostRows) else rows.sample(rows.largest_sample())
        # Most rows have next to no curvature in most classes, and damping would bury the rest.
        faint = min(damping, FIRST_DAMPING) * point.typical_curvature / problem.n_outputs
        with blas.one_thread():  # Classes run side by side.
            drawable = at_hand.in_strides(planner.drawable_rows(plan.shape))
            model = QuasiNewton(problem, kind(problem, drawable, point.phi, faint))
        if previous and previous.plan == plan and isinstance(previous.model, QuasiNewton):
            model.pairs = previous.model.pairs
        return Curvature(planner, plan, model, damping, point), point
    if plan.shape is Shape.ELIMINATED:
        metric = _from_rows(problem, point.phi, added, problem.coupled)
        kinked = problem.penalty.kinked
        exact = ActiveSet(problem, metric.hessians) if kinked else QuasiNewton(problem, metric)
        return Curvature(planner, plan, exact, damping, point, (metric.hessians, 1.0)), point
    if plan.shape is Shape.DIAGONAL:
        point = _with_moments(problem, point, request(plan.shape))
        assert point.moments is not None
        # Two dense columns may be nearly equal, as the start and the end of a trip are.
        blocked = 1 < len(problem.dense_columns) < n and not problem.equal_scales
        # Their block costs passes at every rebuild, which an easy fit never repays.
        pays = problem.loss.quadratic or problem.rows.n_passes >= _EASY_PASSES
        block = _from_rows(problem, point.phi, added) if blocked and pays else None
        model = QuasiNewton(problem, Diagonal(problem, point.moments, block))
        curvature = Curvature(planner, plan, model, damping, point)
        if previous is not None and isinstance(previous.model, QuasiNewton):
            model.pairs = previous.model.pairs  # What earlier steps showed still holds.
            if previous.plan == plan:  # Its passes still count towards a better plan.
                curvature.built_at = previous.built_at
        return curvature, point
    if plan.sample_rows is None:
        point = _with_moments(problem, point, request(plan.shape))
        return from_moments(planner, plan, problem, point, damping), point
    sampled = problem.but(rows=problem.rows.sample(plan.sample_rows))
    source = sampled.evaluate(point.phi, request(plan.shape))
    point = _with_moments(problem, point, request(Shape.DIAGONAL))
    return from_moments(planner, plan, sampled, source, damping, point.moments), point


def from_moments(
    planner: Planner,
    plan: Plan,
    chosen: Problem,
    source: Point,
    damping: float,
    exact_diagonal: Moments | None = None,
) -> Curvature:
    """For the full moments at `source`, which `chosen`'s rows produced."""
    problem, n = planner.problem, chosen.rows.n_columns
    # What a sample shows as flat may hold a row that it missed, but no less than that.
    null_curvature = _RARE_ROW / plan.sample_rows if plan.sample_rows else 0.0
    formed = hessians.formed(chosen, source, null_curvature)
    repaired = False
    if exact_diagonal is not None:
        # Rare values and far-out rows that the sample missed act like columns of their own.
        exact = np.pad(exact_diagonal.second, ((0, 0), (0, 1))) + problem.penalty.l2
        for hessian, own in zip(formed, exact.reshape(len(formed), -1), strict=True):
            diagonal = np.einsum("ii->i", hessian.lower)
            missed = own > 2 * diagonal
            np.copyto(diagonal, own, where=missed)
            repaired |= bool(missed.any())
    side = (n + 1) * (problem.n_outputs if plan.shape is Shape.COUPLED else 1)
    model: Model
    if problem.penalty.kinked:
        model = Proximal(problem, formed)
    else:
        model = QuasiNewton(problem, Factored(formed, side))
    partial = problem.coupled and plan.shape is not Shape.COUPLED
    share = chosen.rows.weights.total / problem.rows.weights.total if plan.sample_rows else 1.0
    own_hessians = None if repaired or partial else (formed, share)
    return Curvature(planner, plan, model, damping, source, own_hessians)


def _from_rows(problem: Problem, phi: Array, damping: float, coupled: bool = False) -> Factored:
    rows = problem.rows.sample(problem.rows.largest_sample())
    side = phi.size if coupled else phi.shape[1]
    return Factored(hessians.unformed(problem, rows, phi, damping, 0.0, coupled), side)


def _with_moments(problem: Problem, point: Point, wanted: MomentsRequest) -> Point:
    held = point.request
    if held is not None and (held.full, len(held.pairs)) == (wanted.full, len(wanted.pairs)):
        low, high = sorted((held.damping, wanted.damping))
        if high <= _STALE_DAMPING * low:
            return point
    return problem.evaluate(point.phi, wanted)
