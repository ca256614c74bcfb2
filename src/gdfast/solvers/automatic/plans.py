"""Which curvature to pay for. Costs are rough counts of CPU cycles; only their ratios matter."""

import enum
import functools
import math
from typing import NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.base import MomentsRequest
from gdfast.solvers.automatic.elimination import LEAST_LEVELS, exclusive_columns
from gdfast.solvers.automatic.problem import Problem

#: The longest side of a matrix that is formed and factored.
MAX_FACTOR = 8192
_MAX_MOMENT_ENTRIES = MAX_FACTOR**2
_DIGITS = math.log(1e9)  # How far the gap has to fall.
_NEWTON_STEPS = 7
_UNFORMED_CYCLES = 1.5e6  # Python's share of one product of sparse matrices.


class Shape(enum.Enum):
    DIAGONAL = enum.auto()
    ROW_SPACE = enum.auto()  # Through the rows' own Gram matrix, when columns outnumber them.
    BLOCKS = enum.auto()  # One matrix for each output.
    COUPLED = enum.auto()  # One matrix over all the multinomial's outputs.
    ELIMINATED = enum.auto()  # As exact, but with the levels of a one-hot group eliminated.

    @property
    def needs_moments(self) -> bool:
        return self not in (Shape.ROW_SPACE, Shape.ELIMINATED)


class Plan(NamedTuple):
    shape: Shape
    sample_rows: int | None = None  # None for all rows.


class Planner:
    def __init__(self, problem: Problem) -> None:
        self.problem, rows = problem, problem.rows
        self._m, self._n, self._k = rows.weights.n_rows, rows.n_columns, problem.n_outputs
        self._sparse = rows.sparse_entries is not None
        self._entries = self._n if rows.sparse_entries is None else rows.sparse_entries
        per_entry = 2.0 + 4.0 * self._k if self._sparse else 0.8 + 0.5 * self._k
        self._row = per_entry * self._entries + self._k * (4 if problem.loss.quadratic else 20)
        self.pass_cost = rows.pass_overhead + self._m * self._row + 60 * self._k * self._n
        self.largest_sample = min(self._m // 4, rows.largest_sample())
        self._shapes = [shape for shape in (Shape.BLOCKS, Shape.COUPLED) if self._fits(shape)]

    def request(self, shape: Shape, damping: float, budget: float = 0.0) -> MomentsRequest:
        if shape is Shape.COUPLED:
            pairs = np.column_stack(np.tril_indices(self._k))
        else:
            pairs = np.arange(self._n_pairs(shape)).repeat(2).reshape(-1, 2)
        full = shape in (Shape.BLOCKS, Shape.COUPLED)
        return MomentsRequest(self.problem.center, pairs.astype(np.int64), full, damping, budget)

    @functools.cached_property
    def levels(self) -> range:
        """A one-hot group that makes up most of the columns, if all rows can be had at once."""
        rows, least = self.problem.rows, max(self._n // 2, LEAST_LEVELS)
        if not self._sparse or self._n < least or self._m > rows.largest_sample():
            return range(0)
        X = self.problem.probe.matrix.X
        first = np.sort(np.append(X.indices[: X.indptr[1]], [-1, -1, self._n]))
        # The first row alone rules out most data, at no cost.
        if (first[2:] - first[:-2]).max() < least or len(exclusive_columns(X)) < least:
            return range(0)
        levels = exclusive_columns(rows.sample(self._m).matrix.X)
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
        per_row = (entries + 1) * (12 * entries + 60 if self._sparse else 0.15 * entries + 10)
        gather = m * (3 * self._row + pairs * per_row) + _UNFORMED_CYCLES * (
            1 + self._sparse * pairs
        )
        return gather + count * _factor_cost(side)

    def cost(self, plan: Plan) -> float:
        """Of gathering and factoring a plan's curvature, beyond the pass that it rides on."""
        m, n, pairs = plan.sample_rows or self._m, self._n, self._n_pairs(plan.shape)
        if plan.shape is Shape.DIAGONAL:
            return pairs * (m * self._entries * (4.0 if self._sparse else 0.7) + 30 * n)
        if plan.shape is Shape.ELIMINATED:
            return self.unformed_cost(None, None)
        if plan.shape is Shape.ROW_SPACE:
            return pairs * (m * n * (0.08 * m + 50) + m**3 / 15)
        # Sparse products land all over a matrix, which outgrows the cache at a few hundred columns.
        per_product = min(1.5 + n / 400, 5.0) if self._sparse else 0.05
        per_pair = per_product * self._entries**2 + 1.5 * self._entries + 8
        side, count = (self._k * (n + 1), 1) if plan.shape is Shape.COUPLED else (n + 1, pairs)
        copy = m * (4 * self._entries + self._row + 100) if plan.sample_rows else 0
        factors = count * (6 if self.problem.penalty.kinked else 1)
        return m * pairs * per_pair + factors * _factor_cost(side) + 1e5 * count + copy

    def first(self) -> Plan:
        """The plan with the least expected cost to the optimum."""
        if not (plans := self._factored_plans()):
            return Plan(Shape.DIAGONAL)
        best = min(plans, key=self._total)
        affordable = self._total(best) < max(12 * self.pass_cost, 1.5e7)
        if affordable or self.problem.minimum_norm:
            return best
        check, penalty = self.cheapest_check(), self.problem.penalty
        diagonal = self._diagonal_passes() * self.pass_cost
        # With a penalty, going on for up to as long again proves the gap without a check.
        proof = diagonal * (0.5 if penalty.l2 else 1.0) if penalty.l1 or penalty.l2 else math.inf
        # Without one, it takes twice as long again to get down to rounding.
        diagonal += min(self.cost(check) if check else math.inf, proof, 2 * diagonal)
        return best if self._total(best) <= diagonal else Plan(Shape.DIAGONAL)

    def after(self, plan: Plan) -> Plan:
        """What to try when `plan` makes slow progress. At the top, the same at the new point."""
        if plan.shape is Shape.DIAGONAL:
            return min(self._factored_plans(), key=self._total, default=plan)
        if not plan.shape.needs_moments:
            helps = plan.shape is Shape.ROW_SPACE or self.problem.coupled
            return (self.exact() if helps else None) or plan
        options = []
        if plan.sample_rows:
            more = 4 * plan.sample_rows
            options.append(Plan(plan.shape, more if more <= self.largest_sample else None))
        if plan.shape is Shape.BLOCKS and Shape.COUPLED in self._shapes:
            options += [option for option in self._samples(Shape.COUPLED) if option][:1]
        return min(options, key=self.cost, default=plan)

    def suits_newton(self, plan: Plan, struggling: bool) -> bool:
        """Whether to rebuild this plan at every step."""
        if self.problem.loss.quadratic or plan.sample_rows or plan.shape is Shape.DIAGONAL:
            return False
        cheap = self.cost(plan) < 3 * (self.pass_cost + self.step_cost(plan))
        return (struggling or cheap) and (not plan.shape.needs_moments or self.after(plan) == plan)

    def step_cost(self, plan: Plan) -> float:
        """Of aiming one step. With L1 that factors the columns in use."""
        if not self.problem.penalty.kinked or plan.shape is Shape.DIAGONAL:
            return 0.0
        if plan.shape is Shape.ELIMINATED:
            return self.cost(plan)
        return 2 * _factor_cost(self._n * (self._k if plan.shape is Shape.COUPLED else 1))

    def exact(self) -> Plan | None:
        """The matrix of all second derivatives, if it can be formed."""
        shape = Shape.COUPLED if self.problem.coupled else Shape.BLOCKS
        return Plan(shape) if shape in self._shapes else None

    def cheapest_check(self) -> Plan | None:
        """The cheapest curvature that sees every direction, to confirm a diagonal's verdict."""
        plans = self._factored_plans()
        if self._shapes and (few := 2 * self._n + 64) <= self.largest_sample:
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

    def _factored_plans(self) -> list[Plan]:
        plans = [plan for shape in self._shapes for plan in self._samples(shape)]
        if self.eliminates:
            plans.append(Plan(Shape.ELIMINATED))
        wide = not self._sparse and self._m < min(self._n, MAX_FACTOR)
        if wide and not self.problem.penalty.kinked:
            copies = (
                self._m * self._n_pairs(Shape.ROW_SPACE) * 8 // self.problem.rows.dtype.itemsize
            )
            worthwhile = not plans or self._n > 200  # A small full factor is more robust.
            if worthwhile and copies <= self.problem.rows.largest_sample():
                plans.append(Plan(Shape.ROW_SPACE))
        return plans

    def _samples(self, shape: Shape) -> list[Plan]:
        """Plans of one shape, from the smallest useful sample to all rows."""
        sizes = []
        size = max(6 * self.rows_per_hessian(shape), 2000)
        while size <= self.largest_sample:
            sizes.append(size)
            size += size // 2
        return [*(Plan(shape, size) for size in sizes), Plan(shape)]

    def rows_per_hessian(self, shape: Shape) -> int:
        """The parameters whose curvature a sample has to pin down, in rows that each takes."""
        classes = self._k if self.problem.coupled else 1
        return (self._n + 1) * max(classes // (2 if shape is Shape.COUPLED else 8), 1)

    def _total(self, plan: Plan) -> float:
        quadratic, cost = self.problem.loss.quadratic, self.cost(plan)
        # Leaving out how classes compete slows the multinomial to a linear rate.
        partial = self.problem.coupled and plan.shape in (Shape.BLOCKS, Shape.ROW_SPACE)
        floor = 25 * self.pass_cost * partial
        if plan.sample_rows is None:
            return (1 if quadratic else _NEWTON_STEPS) * (cost + self.pass_cost) + floor
        # Each pass divides the gap by about the sample's rows per parameter.
        useful = plan.sample_rows / self.rows_per_hessian(plan.shape) / (1 if quadratic else 2)
        passes = 0.5 + _DIGITS / math.log(useful)
        warm_up = 0 if quadratic else 0.5 * cost + 6 * (plan.sample_rows * self._row + 3e5)
        return cost + warm_up + passes * self.pass_cost + floor

    def _diagonal_passes(self) -> float:
        """From how unevenly the probe's columns share their variance among directions."""
        X = self.problem.probe.matrix.X
        if self.problem.probe.matrix.is_sparse or len(X) < 64:
            return 20.0
        X = X - self.problem.center
        X /= np.sqrt(np.einsum("ij,ij->j", X, X) / len(X)) + 1e-300
        # For independent rows, the variance of a product is the sum of the squared eigenvalues.
        products = np.concatenate([np.einsum("ij,ij->i", X[lag:], X[:-lag]) for lag in range(1, 7)])
        variance = max(float(np.var(products)) / self._n - 1.0, 0.0)
        aspect = min(self._n / self._m, self._m / self._n)
        rate = min(max(variance / (1.0 + variance), aspect, 0.02), 0.999)
        if not self.problem.loss.quadratic:
            rate = rate**0.6
        passes = 2.0 + _DIGITS / -math.log(rate) + 25 * self.problem.coupled
        # Near a square shape the estimate explodes, while a ridge or a saturating loss tames the
        # real count. A factor can still follow.
        tamed = self._m < 4 * self._n and not self.problem.loss.quadratic
        return min(passes, 200.0) if tamed else passes


def _factor_cost(side: int) -> float:
    return side**3 / 15 + 40 * side**2
