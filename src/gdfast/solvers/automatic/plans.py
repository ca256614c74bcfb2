"""Which curvature to pay for. Prices come from the back end's `Costs`."""

import enum
import functools
import math
from typing import NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.backends import MomentsRequest
from gdfast.solvers.automatic.elimination import LEAST_LEVELS, exclusive_columns
from gdfast.solvers.automatic.problem import Problem

#: The longest side of a matrix that is formed and factored.
MAX_FACTOR = 8192
#: Up to this many columns, one dense product gives their Hessian over all classes.
FEW_COUPLED_COLUMNS = 4
_MAX_MOMENT_ENTRIES = MAX_FACTOR**2
_DIGITS = math.log(1e9)  # How far the gap has to fall.

# Forecasts, in passes unless they say otherwise.
_NEWTON_STEPS = 7
_PROXIMAL_FACTORS, _FACTORS_PER_STEP = 6, 2  # With kinks, each change of the set in use takes one.
_SPARSE_DIAGONAL_PASSES, _TAMED_PASSES = 20.0, 200.0
_CLASS_PASSES = 25  # Leaving out how classes compete slows the multinomial to a linear rate.
#: Drawing rows: the passes that it takes, how often it is repeated, and the most that a matrix for
#: each class may cost.
_DRAWING_PASSES, _RENEWALS, _BY_CLASS_PASSES = 1.5, 3, 60
_EIGENBASIS_FACTORS = 12
_WARM_START_PASSES = 6  # Over the sample.
#: A factor this cheap, in passes or in cycles, is taken without looking at the alternatives.
_CHEAP_PASSES, _CHEAP_CYCLES = 12, 1.5e7
_RENEWAL_STEPS = 3  # Curvature that costs fewer steps than this is renewed at each.

# Samples hold at least these rows, for each parameter and in all, and at most this share.
_ROWS_PER_PARAMETER, _LEAST_SAMPLE, _SAMPLE_SHARE = 6, 2000, 1 / 4
ENLARGEMENT = 4  # Of a sample that has proved too small.
_ROWS_PER_CLASS, _DRAWABLE_PER_COLUMN, _CLASS_BYTES = 50, 16, 96 << 20
_LEAST_ROW_SPACE_COLUMNS = 200  # A full factor of fewer is more robust.
_FULL_COLUMNS_PER_ENTRY = 8  # Sparse rows' Gram matrix costs as much as so many dense columns.
_PROBE_LAGS, _LEAST_PROBE_ROWS = 6, 64
_BEST_RATE, _WORST_RATE, _NONLINEAR_EXPONENT = 0.02, 0.999, 0.6
_CHECK_SPARE_ROWS = 64
_DESIGN_PASSES = 3  # Copying the rows, their curvatures, and one product.
#: The classes that take one more row for each column: in a coupled matrix, and in separate ones.
_CLASSES_PER_ROW = {True: 2, False: 8}


class Shape(enum.Enum):
    DIAGONAL = enum.auto()
    ROW_SPACE = enum.auto()  # Through the rows' own Gram matrix, when columns outnumber them.
    BLOCKS = enum.auto()  # One matrix for each output.
    COUPLED = enum.auto()  # One matrix over all the multinomial's outputs.
    ELIMINATED = enum.auto()  # As exact, but with the levels of a one-hot group eliminated.
    SHARED = enum.auto()  # One covariance for all classes.
    BY_CLASS = enum.auto()  # A matrix for each class, from the rows that it curves along.

    @property
    def needs_moments(self) -> bool:
        return self in (Shape.DIAGONAL, Shape.BLOCKS, Shape.COUPLED)

    @property
    def draws_rows(self) -> bool:
        return self in (Shape.SHARED, Shape.BY_CLASS)


DRAWS_PER_COLUMN = {Shape.SHARED: 8, Shape.BY_CLASS: 8}


class Plan(NamedTuple):
    shape: Shape
    sample_rows: int | None = None  # None for all rows.


class Planner:
    def __init__(self, problem: Problem) -> None:
        self.problem, rows = problem, problem.rows
        self._m, self._n, self._k = rows.weights.n_rows, rows.n_columns, problem.n_outputs
        self._sparse, self._entries = rows.sparse_entries is not None, rows.row_entries
        self.costs = costs = rows.costs
        self._row = costs.row(self._entries, self._k, problem.loss.quadratic)
        self._row *= costs.coarse_share if problem.coarse else 1.0
        self.pass_cost = costs.pass_overhead + self._m * self._row
        self.pass_cost += costs.parameter * self._k * self._n
        self.largest_sample = min(int(self._m * _SAMPLE_SHARE), rows.largest_sample())
        self._shapes = [shape for shape in (Shape.BLOCKS, Shape.COUPLED) if self._fits(shape)]

    def request(self, shape: Shape, damping: float, budget: float = 0.0) -> MomentsRequest:
        if shape is Shape.COUPLED:
            pairs = np.column_stack(np.tril_indices(self._k))
        else:
            pairs = np.arange(self._n_pairs(shape)).repeat(2).reshape(-1, 2)
        full = shape in (Shape.BLOCKS, Shape.COUPLED)
        return MomentsRequest(self.problem.center, full, pairs.astype(np.int64), damping, budget)

    @functools.cached_property
    def levels(self) -> range:
        """A one-hot group that makes up most of the columns, if all rows can be had at once."""
        rows, least = self.problem.rows, max(self._n // 2, LEAST_LEVELS)
        if not self._sparse or self._n < least or self._m > rows.largest_sample():
            return range(0)
        X = self.problem.probe.array()
        first = np.sort(np.append(X.indices[: X.indptr[1]], [-1, -1, self._n]))
        # The first row alone rules out most data, at no cost.
        if (first[2:] - first[:-2]).max() < least or len(exclusive_columns(X)) < least:
            return range(0)
        levels = exclusive_columns(rows.in_memory().array())
        return levels if len(levels) >= least else range(0)

    @property
    def eliminates(self) -> bool:
        return bool(self.levels) and self.unformed_cost(None, None) < math.inf

    def unformed_cost(self, n_rows: int | None, kept: Array | None) -> float:
        """Of factoring the block for the `kept` parameters, or for all, from rows in memory."""
        m, k = n_rows or self._m, self._n_pairs(Shape.BLOCKS)
        columns = np.arange(self._n) if kept is None else np.flatnonzero(kept[:, :-1].any(axis=0))
        entries, side = float(len(columns)), len(columns) + 1
        if self._sparse:
            entries = min(entries, self._entries)
            if len(columns) > LEAST_LEVELS:
                side -= int(np.sum((columns >= self.levels.start) & (columns < self.levels.stop)))
        pairs, count = k, k
        if self.problem.coupled:
            pairs, count, side = self._n_pairs(Shape.COUPLED), 1, k * side
        if side > MAX_FACTOR or m > self.problem.rows.largest_sample():
            return math.inf
        costs = self.costs
        per_row = (entries + 1) * (costs.design_product * entries + costs.design_entry)
        calls = costs.design_call + pairs * costs.design_call_per_pair
        if self.problem.coupled and len(columns) < FEW_COUPLED_COLUMNS:
            per_row, calls = costs.gram_entry * (len(columns) + 1) ** 2, costs.design_call
        return (
            m * (_DESIGN_PASSES * self._row + pairs * per_row) + calls + count * costs.factor(side)
        )

    def cost(self, plan: Plan) -> float:
        """Of gathering and factoring a plan's curvature, beyond the pass that it rides on."""
        m, n, pairs = plan.sample_rows or self._m, self._n, self._n_pairs(plan.shape)
        costs = self.costs
        if plan.shape is Shape.ELIMINATED:
            return self.unformed_cost(None, None)
        if plan.shape.draws_rows:
            shared, size = plan.shape is Shape.SHARED, self.problem.rows.dtype.itemsize / 8
            drawn = (
                min(DRAWS_PER_COLUMN[plan.shape] * n, m)
                * n
                * (costs.design_product * n * size + costs.design_entry)
            )
            factor = (
                costs.factor(n + 1) * (_EIGENBASIS_FACTORS if shared else size)
                + costs.factor_call * 2
            )
            curvatures = _DRAWING_PASSES * self.drawable_rows(plan.shape) * self._row
            return curvatures + (1 if shared else self._k) * (drawn + factor)
        if plan.shape is Shape.ROW_SPACE:
            full = min(n, _FULL_COLUMNS_PER_ENTRY * self._entries)
            gram = m * full * (costs.row_space_product * m + costs.row_space_entry)
            return pairs * (gram + costs.factor_cube * m**3)
        cycles = m * pairs * costs.moments(self._entries, n, full=plan.shape is not Shape.DIAGONAL)
        if plan.shape is Shape.DIAGONAL:
            return cycles + pairs * costs.diagonal_parameter * n
        if plan.sample_rows:
            cycles += m * (costs.copy_entry * self._entries + costs.copy_row + self._row)
        side, count = (self._k * (n + 1), 1) if plan.shape is Shape.COUPLED else (n + 1, pairs)
        factors = _PROXIMAL_FACTORS if self.problem.penalty.kinked else 1
        return cycles + count * (factors * costs.factor(side) + costs.factor_call)

    def first(self) -> Plan:
        """The plan with the least expected cost to the optimum."""
        if not (plans := self._factored_plans):
            return Plan(Shape.DIAGONAL)
        best = min(plans, key=self._total)
        affordable = self._total(best) < max(_CHEAP_PASSES * self.pass_cost, _CHEAP_CYCLES)
        if affordable or self.problem.minimum_norm:
            return best
        check, penalty = self.cheapest_check(), self.problem.penalty
        diagonal = self._diagonal_passes() * self.pass_cost
        # With a penalty, going on for up to as long again proves the gap without a check.
        proof = diagonal / 2 if penalty.has_l2 else diagonal if penalty.has_l1 else math.inf
        # Without one, it takes twice as long again to get down to rounding.
        diagonal += min(self.cost(check) if check else math.inf, proof, 2 * diagonal)
        return best if self._total(best) <= diagonal else Plan(Shape.DIAGONAL)

    def after(self, plan: Plan) -> Plan:
        """What to try when `plan` makes slow progress. At the top, the same at the new point."""
        if plan.shape is Shape.DIAGONAL:
            return min(self._factored_plans, key=self._total, default=plan)
        if plan.shape.draws_rows:
            coupled = self._samples(Shape.COUPLED) if Shape.COUPLED in self._shapes else []
            return min(coupled, key=self._total, default=self.renewal(plan))
        if not plan.shape.needs_moments:
            helps = plan.shape is Shape.ROW_SPACE or self.problem.coupled
            return (self.exact() if helps else None) or plan
        options = []
        if plan.sample_rows:
            more = ENLARGEMENT * plan.sample_rows
            options.append(Plan(plan.shape, more if more <= self.largest_sample else None))
        if plan.shape is Shape.BLOCKS and Shape.COUPLED in self._shapes:
            options += [option for option in self._samples(Shape.COUPLED) if option][:1]
        return min(options, key=self.cost, default=plan)

    def renewal(self, plan: Plan) -> Plan:
        """For drawn rows. At the start all classes curve alike, and later each in its own way."""
        size = self._k * self._n**2 * self.problem.rows.dtype.itemsize
        cheap = self.cost(Plan(Shape.BY_CLASS)) < _BY_CLASS_PASSES * self.pass_cost
        return Plan(Shape.BY_CLASS) if size <= _CLASS_BYTES and cheap else plan

    def drawable_rows(self, shape: Shape) -> int:
        """Those among which a class's rows are drawn. Their curvatures may all be held at once."""
        wanted = max(_ROWS_PER_CLASS * self._k, _DRAWABLE_PER_COLUMN * self._n)
        if shape is Shape.BY_CLASS:
            wanted = min(
                wanted * self._k, _CLASS_BYTES // (self._k * self.problem.rows.dtype.itemsize)
            )
        return min(wanted, self._m)

    def suits_newton(self, plan: Plan, struggling: bool) -> bool:
        """Whether to rebuild this plan at every step."""
        if (
            self.problem.loss.quadratic
            or plan.sample_rows
            or plan.shape is Shape.DIAGONAL
            or plan.shape.draws_rows
        ):
            return False
        cheap = self.cost(plan) < _RENEWAL_STEPS * (self.pass_cost + self.step_cost(plan))
        return (struggling or cheap) and (not plan.shape.needs_moments or self.after(plan) == plan)

    def step_cost(self, plan: Plan) -> float:
        """Of aiming one step. With kinks that factors the columns in use."""
        if not self.problem.penalty.kinked or plan.shape is Shape.DIAGONAL:
            return 0.0
        if plan.shape is Shape.ELIMINATED:
            return self.cost(plan)
        side = self._n * (self._k if plan.shape is Shape.COUPLED else 1)
        return _FACTORS_PER_STEP * self.costs.factor(side)

    def exact(self) -> Plan | None:
        """The matrix of all second derivatives, if it can be formed."""
        shape = Shape.COUPLED if self.problem.coupled else Shape.BLOCKS
        return Plan(shape) if shape in self._shapes else None

    def cheapest_check(self) -> Plan | None:
        """The cheapest curvature that sees every direction, to confirm a diagonal's verdict."""
        plans = list(self._factored_plans)
        if self._shapes and (few := 2 * self._n + _CHECK_SPARE_ROWS) <= self.largest_sample:
            plans.append(Plan(self._shapes[0], few))
        return min(plans, key=self.cost, default=None)

    def _fits(self, shape: Shape) -> bool:
        if shape is Shape.COUPLED:
            return self.problem.coupled and self._k * (self._n + 1) <= MAX_FACTOR
        if self.problem.coupled and self.problem.penalty.kinked:
            return False  # The proximal step learns nothing about what blocks leave out.
        return self._n < MAX_FACTOR and self._n_pairs(shape) * self._n**2 <= _MAX_MOMENT_ENTRIES

    def _n_pairs(self, shape: Shape) -> int:
        if shape is Shape.COUPLED:
            return self._k * (self._k + 1) // 2
        return 1 if self.problem.loss.quadratic else self._k

    @functools.cached_property
    def _factored_plans(self) -> list[Plan]:
        plans = [plan for shape in self._shapes for plan in self._samples(shape)]
        if self.eliminates:
            plans.append(Plan(Shape.ELIMINATED))
        penalty, tall = (
            self.problem.penalty,
            not self._sparse and self._n < min(self._m, MAX_FACTOR),
        )
        if self.problem.coupled and tall and penalty.l2[:-1].all() and not penalty.kinked:
            plans = [plan for plan in plans if plan.shape is not Shape.BLOCKS]
            plans.append(Plan(Shape.SHARED))
        if (not plans or self._n > _LEAST_ROW_SPACE_COLUMNS) and self._fits_row_space():
            plans.append(Plan(Shape.ROW_SPACE))
        return plans

    def _fits_row_space(self) -> bool:
        problem, pairs = self.problem, self._n_pairs(Shape.ROW_SPACE)
        if self._m >= min(self._n, MAX_FACTOR) or problem.penalty.kinked:
            return False
        if self._sparse and (problem.coupled or not problem.penalty.l2[:-1].all()):
            return False
        copies = self._m * pairs * (8 // problem.rows.dtype.itemsize)
        return copies <= problem.rows.largest_sample() and pairs * self._m**2 <= _MAX_MOMENT_ENTRIES

    def _samples(self, shape: Shape) -> list[Plan]:
        """Plans of one shape, from the smallest useful sample to all rows."""
        sizes = []
        size = max(_ROWS_PER_PARAMETER * self.rows_per_hessian(shape), _LEAST_SAMPLE)
        while size <= self.largest_sample:
            sizes.append(size)
            size += size // 2
        return [*(Plan(shape, size) for size in sizes), Plan(shape)]

    def rows_per_hessian(self, shape: Shape) -> int:
        """The parameters whose curvature a sample has to pin down, in rows that each takes."""
        classes = self._k if self.problem.coupled else 1
        return (self._n + 1) * max(classes // _CLASSES_PER_ROW[shape is Shape.COUPLED], 1)

    def _total(self, plan: Plan) -> float:
        quadratic, cost = self.problem.loss.quadratic, self.cost(plan)
        if plan.shape.draws_rows:
            return cost + _RENEWALS * self.cost(self.renewal(plan)) + _CLASS_PASSES * self.pass_cost
        partial = self.problem.coupled and plan.shape in (Shape.BLOCKS, Shape.ROW_SPACE)
        floor = _CLASS_PASSES * self.pass_cost * partial
        if plan.sample_rows is None:
            return (1 if quadratic else _NEWTON_STEPS) * (cost + self.pass_cost) + floor
        # Each pass divides the gap by about the sample's rows per parameter.
        useful = plan.sample_rows / self.rows_per_hessian(plan.shape) / (1 if quadratic else 2)
        passes = 0.5 + _DIGITS / math.log(useful)
        sample_pass = plan.sample_rows * self._row + self.problem.probe.costs.pass_overhead
        warm_up = 0 if quadratic else 0.5 * cost + _WARM_START_PASSES * sample_pass
        return cost + warm_up + passes * self.pass_cost + floor

    def _diagonal_passes(self) -> float:
        """From how unevenly the probe's columns share their variance among directions."""
        X = self.problem.probe.array()
        if self._sparse or len(X) < _LEAST_PROBE_ROWS:
            return _SPARSE_DIAGONAL_PASSES
        X = X - self.problem.center
        X /= np.sqrt(np.einsum("ij,ij->j", X, X) / len(X)) + 1e-300
        # For independent rows, the variance of a product is the sum of the squared eigenvalues.
        lags = range(1, _PROBE_LAGS + 1)
        products = np.concatenate([np.einsum("ij,ij->i", X[lag:], X[:-lag]) for lag in lags])
        variance = max(float(np.var(products)) / self._n - 1.0, 0.0)
        aspect = min(self._n / self._m, self._m / self._n)
        rate = min(max(variance / (1.0 + variance), aspect, _BEST_RATE), _WORST_RATE)
        if not self.problem.loss.quadratic:  # Curvature that changes spoils what L-BFGS has learnt.
            rate **= _NONLINEAR_EXPONENT
        passes = 2.0 + _DIGITS / -math.log(rate) + _CLASS_PASSES * self.problem.coupled
        # Near a square shape the estimate explodes, while a ridge or a saturating loss tames the
        # real count. A factor can still follow.
        tamed = self._m * _SAMPLE_SHARE < self._n and not self.problem.loss.quadratic
        return min(passes, _TAMED_PASSES) if tamed else passes
