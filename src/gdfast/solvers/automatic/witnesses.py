"""The rows and columns that a proof could rest on, with forecasts of its cost and its bound."""

import enum
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.kernels.stepping import LARGEST_BUDGET, gap_scale
from gdfast.solvers.automatic import minorant
from gdfast.solvers.automatic.hessians import Hessian
from gdfast.solvers.automatic.plans import ENLARGEMENT, Plan, Planner
from gdfast.solvers.automatic.problem import Point, Problem

#: The proved gap may be this many times `tol`, which is what the estimate has to reach.
MARGIN = 9.0
#: What is left to gain, relative to the objective, once gradients have 13 digits.
STATIONARY_GAIN = 1e-26
#: A factor that costs more passes gives way to descending until only rounding is left.
DEAR_PASSES = 50
#: Where no step helps any more, a `tol` that asks for a smaller gap than this is not held to.
ATTAINABLE = 1e-9
_SPARE_ROWS = 500  # So that a sample of a few columns has their rarer values too.
_UNEVEN = 1.25  # How much less than its share of the curvature a sample is expected to hold.
_PENALTY_SHARE, _LEAST_PENALTY_ROWS = 1 / 32, 64
_UNREPRESENTATIVE = 10.0  # A sample's bound over its forecast, from which more rows are wanted.
_MOST_CAUTION = 1e3  # That one failure adds.


class Method(enum.Enum):
    HELD = enum.auto()  # The solver's own Hessian, which for least squares is a minorant's.
    FORMED = enum.auto()  # A Hessian over all columns, gathered in a pass.
    UNFORMED = enum.auto()  # One over the columns in use, or with a one-hot group eliminated.
    PENALTY = enum.auto()  # One over the unpenalised columns and a few dense ones only.
    STATIONARY = enum.auto()  # Only a diagonal is affordable.


class Progress(NamedTuple):
    """What the solver knows at the point to be checked."""

    tol: float
    #: What gaps are relative to, and the gap that rounding the scores leaves at the optimum.
    scale: float
    floor: float
    #: Its estimate of the gap, and whether no step can do better.
    estimate: float
    final: bool
    #: Otherwise, the factor by which a step shrinks the estimate, and a step's cost.
    rate: float = 0.1
    step_cost: float = 0.0
    #: Hessians for `Method.HELD`, and their rows' share of the weight.
    held: tuple[Sequence[Hessian], float] | None = None

    @classmethod
    def at(
        cls, problem: Problem, point: Point, tol: float, estimate: float, final: bool
    ) -> "Progress":
        """For a solver that holds no curvature."""
        scale = gap_scale(point.value, point.loss, point.squared_slope, point.typical_curvature)
        floor = point.typical_curvature * problem.score_error(point) ** 2
        return cls(tol, scale, floor, min(estimate, tol * scale) if final else estimate, final)

    def allowed(self, method: Method | None = None) -> float:
        """The largest bound that counts as converged. Rounding is an excuse only at the end."""
        if method is Method.STATIONARY:
            return max(STATIONARY_GAIN * self.scale + self.floor * self.final, 1e-300)
        gap = max(MARGIN * self.tol, ATTAINABLE * self.final)
        return max(gap * self.scale + self.floor * self.final, 1e-300)


class Witness(NamedTuple):
    method: Method
    n_rows: int | None  # None for all rows.
    cost: float
    #: The likely Newton decrement, and the likely bound over what is allowed.
    decrement: float
    excess: float


class Witnesses:
    """It remembers how far off its forecasts were, so as not to repeat a failure."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._problem = planner, planner.problem
        self._caution: dict[Method, float] = defaultdict(lambda: 1.0)
        self._least_rows: dict[Method, int] = defaultdict(int)
        self._waiting_since: int | None = None
        self.any_failed = self._all_rows_failed = False

    def available(self, point: Point, progress: Progress) -> list[Witness]:
        problem, planner = self._problem, self._planner
        found = list(self._over_all_columns(point, progress))
        dear = all(each.cost > DEAR_PASSES * planner.pass_cost for each in found)
        if dear and not (found and progress.final):
            excess = progress.estimate / progress.allowed(Method.STATIONARY)
            excess *= self._caution[Method.STATIONARY]
            cost = 2 * planner.pass_cost
            found.append(Witness(Method.STATIONARY, None, cost, progress.estimate, excess))
        if problem.penalty.has_l1 or problem.penalty.has_l2:
            found.append(self._by_penalty(point, progress))
        return found

    def cost_to_go(self, witness: Witness, progress: Progress) -> tuple[bool, float]:
        """Of the proof, and of the steps before it can pass. One that never will comes last."""
        if witness.excess <= 1 or progress.final:
            return witness.excess > 1, witness.cost
        passes = self._problem.rows.n_passes
        self._waiting_since = self._waiting_since or passes
        steps = math.ceil(math.log(min(witness.excess, 1e300)) / -math.log(progress.rate))
        # The longer the wait has been, the less its forecast is worth.
        steps += (passes - self._waiting_since) // 2
        return False, witness.cost + steps * progress.step_cost

    def note_failure(self, witness: Witness, excess: float) -> None:
        """`excess` is the bound that it gave, over what is allowed."""
        self.any_failed, miss = True, excess / max(min(witness.excess, 1.0), 1e-300)
        self._all_rows_failed |= witness.n_rows is None
        if witness.n_rows and not miss < _UNREPRESENTATIVE:
            self._least_rows[witness.method] = ENLARGEMENT * witness.n_rows
        else:
            caution = self._caution[witness.method] * min(_MOST_CAUTION, max(2 * miss, 4.0))
            self._caution[witness.method] = min(caution, 1e100)

    def forget_caution(self) -> None:
        """For after a step that the solver's estimates had not foreseen."""
        self._caution.clear()

    def largest_budget(self, progress: Progress) -> float:
        if self._problem.loss.quadratic:
            return progress.allowed()
        typical = LARGEST_BUDGET * progress.scale / self._problem.rows.weights.n_rows
        return min(progress.allowed(), typical + progress.floor + 1e-300)

    def kept(self, method: Method, point: Point) -> Array | None:
        """The parameters that a method's Hessian covers, if not all."""
        problem = self._problem
        if not (problem.penalty.kinked or method is Method.PENALTY):
            return None
        kept = ~problem.penalty.at_kink(point.phi)
        if method is Method.PENALTY:
            unabsorbed = problem.penalty.unpenalized.copy()
            unabsorbed[problem.dense_columns] = True
            kept &= unabsorbed
        return kept

    def _over_all_columns(self, point: Point, progress: Progress) -> Iterator[Witness]:
        """Or over all that are not at a kink."""
        problem, planner, largest = self._problem, self._planner, self.largest_budget(progress)

        def witness(method: Method, n_rows: int | None, cost: float, factor: float) -> Witness:
            excess = self._caution[method] * factor * progress.estimate / largest
            return Witness(method, n_rows, cost, factor * progress.estimate, excess)

        if progress.held:
            share = progress.held[1]
            yield witness(Method.HELD, None if share == 1 else 0, 0.0, 1 / share)
        if exact := planner.exact():
            side = planner.rows_per_hessian(exact.shape)
            for size, factor in self._sizes(Method.FORMED, side, progress):
                cost = planner.cost(Plan(exact.shape, size)) + planner.pass_cost * (size is None)
                yield witness(Method.FORMED, size, cost, factor)
        if problem.penalty.kinked or planner.eliminates or self._all_rows_failed:
            kept = self.kept(Method.UNFORMED, point)
            side = problem.rows.n_columns if kept is None else int(kept.any(axis=0).sum())
            for size, factor in self._sizes(Method.UNFORMED, side, progress):
                if (cost := planner.unformed_cost(size, kept)) < math.inf:
                    yield witness(Method.UNFORMED, size, cost, factor)

    def _sizes(
        self, method: Method, side: int, progress: Progress
    ) -> Iterator[tuple[int | None, float]]:
        """Counts of rows, each with the factor by which it overstates the gap."""
        whole = _UNEVEN * self._problem.rows.weights.n_rows
        least = max(2 * side + _SPARE_ROWS, self._least_rows[method])
        enough = whole * progress.estimate * self._caution[method] / self.largest_budget(progress)
        # Enough for now, or after one more step, or the fewest that will ever do.
        for wanted in (enough, enough * progress.rate, 0.0):
            if (size := max(side + 1 + wanted, least)) <= self._planner.largest_sample:
                yield int(size), whole / (int(size) - side)
            if size == least:
                break
        yield None, 1.0

    def _by_penalty(self, point: Point, progress: Progress) -> Witness:
        problem, m = self._problem, self._problem.rows.weights.n_rows
        size = max(int(m * _PENALTY_SHARE), _LEAST_PENALTY_ROWS, self._least_rows[Method.PENALTY])
        size = min(size, problem.rows.largest_sample())
        kept, steepest = self.kept(Method.PENALTY, point), problem.steepest(point)
        assert kept is not None
        decrement = progress.estimate
        if not kept[:, :-1].any():
            intercepts = steepest[:, -1]
            decrement = min(decrement, float(intercepts @ intercepts) / point.typical_curvature)
        decrement *= max(m / size, 1.0)
        forecast = decrement + minorant.absorbed(problem, point, np.where(kept, 0.0, steepest))
        excess = self._caution[Method.PENALTY] * forecast / progress.allowed()
        if not problem.penalty.has_l2:  # L1's bound falls with the gradient, not with its square.
            excess *= excess
        n_rows = size if size < m else None
        cost = self._planner.unformed_cost(n_rows, kept)
        return Witness(Method.PENALTY, n_rows, cost, decrement, excess)
