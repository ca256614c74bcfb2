"""Dual coordinate ascent, for a piecewise linear loss with a penalty and many columns.

Each row in turn gets the slope that is best for the dual problem (Hsieh et al., 2008). That is
quick where rows are short beside the ridge or nearly orthogonal, as in text. Where the ridge is
missing or too faint, as for the intercept and any free or dense columns, a proximal term stands in,
whose centre follows the parameters (Rockafellar, 1976).
"""

import math

import numpy as np

from gdfast.arrays import EPSILON, Array, inner
from gdfast.backends import Dual, HostRows, Rows, gram, pad_columns
from gdfast.penalty import Penalty
from gdfast.solvers.automatic import design
from gdfast.solvers.automatic.outcome import Algorithm, Outcome
from gdfast.solvers.automatic.problem import Problem
from gdfast.solvers.automatic.terms import Terms, of_rows
from gdfast.solvers.monitor import Monitor, StopReason

_LEAST_COLUMNS, _LEAST_DENSE_COLUMNS = 500, 200  # Fewer are quickly factored.
#: A row's squared length over the summed ridge: the most at which steps get anywhere, and what a
#: proximal term brings it down to under L1.
_LONGEST_ROWS, _PROXIMAL_ROWS = 1e5, 3.0
_MOST_FREE_COLUMNS = 100
_BLOCK_SHARE = 0.1  # Of a row's squared length, for the dense columns.
_ROUND_PASSES, _AMPLE_PASSES = 3, 300
_MOST_SHRINKAGE = 10  # Sweeps over the unsettled rows that may stand for one pass.
_PATIENCE = 30  # Rounds in which the gap must halve.
_NEAR = 1e-4  # A relative gap from which any other method would be slower still.
_PENALTY_SCALE = 3.0
_NEAREST = 0.1  # The share of rows that are taken to be no outliers.
_BALANCED = 1e-12
#: A rare column's coefficient hardly shows in the gap. So a proved regression goes on to this share
#: of the gap, for at most this many times its rounds so far.
_SHARPER, _SHARPENING_ROUNDS = 1e-4, 2
_ROUNDS_PER_PASS = 10  # Rounds grow longer, so that a slow ascent still arrives.


def suits(problem: Problem) -> bool:
    rows, penalty = problem.rows, problem.penalty
    if not (problem.has_kinks and problem.has_huber_terms):
        return False
    if not (isinstance(rows, HostRows) or rows.weights.n_rows <= Rows.largest_sample(rows)):
        return False  # Each step waits for the last, so the rows must be in one place.
    least_dense = max(rows.weights.n_rows, _LEAST_DENSE_COLUMNS)
    if rows.n_columns < (_LEAST_COLUMNS if rows.sparse_entries else least_dense):
        return False
    if penalty.has_l1 and rows.sparse_entries is None:
        return False
    if np.count_nonzero(penalty.unpenalized) > _MOST_FREE_COLUMNS:
        return False
    units, _, l2 = _units(problem)
    length = float(np.sum((problem.magnitude * units[:-1]) ** 2))
    return length > 0 and (
        _needs_no_ridge(problem) or length < _LONGEST_ROWS * l2 * rows.weights.n_rows
    )


def _needs_no_ridge(problem: Problem) -> bool:
    """A proximal term can stand in, but converges too slowly for a linear program's last digits."""
    return problem.penalty.has_l1 and not problem.is_linear_regression


def descend(
    problem: Problem, start: Array | None, gap: float, most_passes: float, monitor: Monitor
) -> Outcome:
    """To a relative `gap`, or "stalled" once it is slow. An epoch is a round of a few passes.

    A `start` gives no slopes to start from. So its run is never a short one, and never ends higher.
    """
    point, rows = problem.starting_point(None), problem.rows
    rows = rows if isinstance(rows, HostRows) else rows.in_memory()
    problem = problem.but(rows=rows)
    shared = _Columns(problem, rows)
    ascents = [_Ascent(problem, shared, c, phi[-1]) for c, phi in enumerate(point.phi)]
    least = max(_ROUND_PASSES, 0 if start is None else _AMPLE_PASSES // monitor.max_iter)
    estimates: list[float] = []
    reason: StopReason | None = None
    while reason is None:
        passes = least + len(estimates) // _ROUNDS_PER_PASS
        before, phi = point.phi, np.array([ascent.advance(gap, passes) for ascent in ascents])
        problem.rows.count_passes(passes + 1)
        point = point._replace(phi=phi, value=sum(ascent.value for ascent in ascents))
        reason = problem.record(monitor, point.value, before, phi)
        estimates.append(min([sum(ascent.estimate for ascent in ascents), *estimates[-1:]]))
        slow = len(estimates) > _PATIENCE and estimates[-1] > estimates[-_PATIENCE] / 2
        slow = slow and not all(each.proved or each.is_near(gap) for each in ascents)
        if all(ascent.proved for ascent in ascents):
            reason = "tol" if reason or all(ascent.finished for ascent in ascents) else None
        elif slow or problem.rows.n_passes > most_passes:
            reason = reason or "stalled"
    ends = [point.phi] if start is None or reason == "tol" else [point.phi, start]
    point = min(map(problem.evaluate, ends), key=lambda end: end.value)
    return Outcome(Algorithm.DUAL_ASCENT, point, reason, sum(a.estimate for a in ascents))


def _units(problem: Problem) -> tuple[Array, Array, float]:
    """Units in which all columns have one ridge, and that ridge. The block's columns have none."""
    l1, l2, *_ = problem.penalty.vectors
    strengths = l1 + l2
    units = np.sqrt(strengths.max() / np.where(strengths > 0, strengths, np.inf))
    units[problem.dense_columns] = 0.0
    return units, np.flatnonzero(units == 0), float(l2.max())


class _Columns:
    """X in `units`, without its dense and unpenalised columns, and those as a rescaled `block`.

    All have the same `ridge`, on the summed loss. Some share of it is the proximal term's.
    """

    def __init__(self, problem: Problem, rows: HostRows) -> None:
        X, m, total, penalty = rows.array(), len(rows.y), rows.weights.total, problem.penalty
        units, self.blocked, l2 = _units(problem)
        if isinstance(X, np.ndarray):
            X = np.ascontiguousarray(X if (units[:-1] == 1).all() else X * units[:-1])
        elif (units[:-1] != 1).any():
            X = type(X)((X.data * units[X.indices], X.indices, X.indptr), X.shape)
        self.rest, self.units = rows if X is rows.array() else rows.with_array(X), units
        length = float(np.sum((problem.magnitude * units[:-1]) ** 2))
        least = length * total / (m * _PROXIMAL_ROWS) if _needs_no_ridge(problem) else 0.0
        self.ridge = max(l2 * total, least)
        self.proximal = 1 - l2 * total / self.ridge
        vectors = np.array(penalty.rescaled(units, total / self.ridge).vectors)
        self.penalty = Penalty(*pad_columns(np.where(units > 0, vectors, 0.0)))

        dense, own = self.blocked[:-1], penalty.take(self.blocked)
        self.dense = design.centered(
            rows.array(dense), problem.center[dense], problem.fit_intercept
        )
        self.dense = self.dense if isinstance(self.dense, np.ndarray) else self.dense.toarray()
        if own.kinked:  # Its kinks need each column to stay apart.
            squares = np.einsum("ij,ij->j", self.dense, self.dense)
            basis = np.diag(1 / np.sqrt(np.where(squares > 0, squares, 1.0)))
            ridges = own.l2 * total * basis.diagonal() ** 2
        else:
            basis, ridges = design.whitening(self.dense, own.l2 * total)
        proximal = self.ridge * len(ridges) / (_BLOCK_SHARE * length * m)
        #: Maps the block's parameters to the centred ones.
        self.basis = basis * np.sqrt(self.ridge / (ridges + proximal))
        self.block = np.ascontiguousarray(self.dense @ self.basis)
        self.block_proximal = proximal / (ridges + proximal)
        self.block_penalty = own.take(np.full(len(ridges), -1))  # As for the intercept.
        if own.kinked:
            self.block_penalty = own.rescaled(self.basis.diagonal(), total / self.ridge)


class _Ascent:
    """For one target, whose scores are measured from `origin`."""

    def __init__(self, problem: Problem, columns: _Columns, target: int, origin: float) -> None:
        rows = problem.rows
        assert isinstance(rows, HostRows)
        self._problem = problem
        self._columns, self._origin, weights = columns, origin, rows.row_weights
        fields = [
            (term.position - origin, weights * term.falling, weights * term.rising, 0 * weights)
            for term in of_rows(rows, problem.loss, target)
        ]
        terms = np.ascontiguousarray(np.array(fields).transpose(2, 0, 1))
        self._phi = np.zeros(rows.n_columns + 1)
        free, block_free = pad_columns(self._phi), np.zeros(columns.block.shape[1])
        w, limits = free, np.empty((0, 3))
        if problem.penalty.kinked:
            w, limits = _proximal(columns.penalty, free), _limits(columns.penalty)
        self._beta = _proximal(columns.block_penalty, block_free)
        own = free, w, limits, block_free, _limits(columns.block_penalty)
        self._dual = Dual(columns.block, terms, columns.ridge, *own)
        self._center, self._rng = 0 * w, np.random.default_rng(0)
        self._unsettled = np.flatnonzero(weights)
        self.value = self.estimate = self._scale = math.inf
        self.proved = self.finished = False
        self._rounds, self._last_round, self._least_scale = 0, 0, math.inf
        distances = np.abs(terms[:, :, 0])
        if problem.is_linear_regression and distances.any():
            self._least_scale = float(np.quantile(distances[distances > 0], _NEAREST)) / 10

    def advance(self, gap: float, passes: int) -> Array:
        """One round, unless it has finished. Returns the centred parameters."""
        if self.finished:
            return self._phi
        phi, value = self._phi, self.value
        self._rounds += 1
        values, residuals = self._round(passes)
        # The proof holds only for points that are no higher.
        if self.proved and self.value > value:
            self._phi, self.value = phi, value
        if not self.proved and self.estimate <= gap * self._scale:
            proved = self._gap(values, residuals)
            self.proved = proved <= gap * self._scale
            if self._problem.penalty.has_l1 and proved < math.inf:
                self.estimate = proved
            self._last_round = self._rounds * (1 + _SHARPENING_ROUNDS)
        sharp = self.estimate <= _SHARPER * gap * self._scale or self._rounds >= self._last_round
        self.finished = self.proved and (sharp or not self._problem.is_linear_regression)
        return self._phi

    def _round(self, passes: int) -> tuple[Array, Array]:
        """Sweep, and measure the new point. Returns its terms' values and residuals."""
        problem, columns, dual = self._problem, self._columns, self._dual
        shrinkage = min(len(dual.terms) / max(len(self._unsettled), 1), _MOST_SHRINKAGE)
        for _ in range(int(passes * shrinkage)):
            columns.rest.dual_sweep(dual, self._rng.permutation(self._unsettled))
            self._recenter()

        w = (self._center if columns.proximal else dual.w)[: len(self._phi)]
        scores = columns.rest.product(w[None]).T + (columns.block @ self._beta)[:, None]
        position, falling, rising, slopes = np.moveaxis(dual.terms, -1, 0)
        residuals = scores - position
        settled = np.where(residuals > 0, slopes == rising, slopes == falling)
        self._unsettled = np.flatnonzero(~settled.all(axis=1))

        phi = w * columns.units
        intercept = self._origin + inner(phi[:-1], problem.center)
        phi[columns.blocked] = columns.basis @ self._beta
        phi[-1] += intercept
        self._phi = problem.penalty.moved(0 * phi, phi)
        values = Terms(None, position, falling, rising, np.zeros(1)).values(residuals)
        total, penalty = problem.rows.weights.total, problem.penalty.value(self._phi[None])
        self.value = values.sum() / total + penalty
        self.estimate = float(np.sum(values - slopes * residuals)) / total
        # Outliers inflate the objective but not the penalty, which however may end at zero.
        self._scale = min(self.value, _PENALTY_SCALE * penalty + self._least_scale)
        return values, residuals

    def is_near(self, gap: float) -> bool:
        """An estimate that is low enough, but can't be proved, is not."""
        return gap / 4 * self._scale < self.estimate < _NEAR * self.value

    def _recenter(self) -> None:
        """Move the proximal term's centre to the present parameters."""
        columns, dual = self._columns, self._dual
        before, self._beta = self._beta, _proximal(columns.block_penalty, dual.block_free)
        dual.block_free[:] += columns.block_proximal * (self._beta - before)
        if columns.proximal:
            dual.free[:] += columns.proximal * (dual.w - self._center)
            self._center[:], dual.w[:] = dual.w, _proximal(columns.penalty, dual.free)

    def _gap(self, values: Array, residuals: Array) -> float:
        """The duality gap of the mean objective."""
        problem, columns, total = self._problem, self._columns, self._problem.rows.weights.total
        slopes, phi, penalty = self._balanced_slopes(), self._phi, problem.penalty
        summed = slopes.sum(axis=1) / total
        gradient = columns.rest.transposed_product(summed[None])[0] / columns.units
        gradient[columns.blocked] = summed @ columns.dense
        left = np.abs(penalty.steepest(phi, gradient) * penalty.unpenalized)[columns.blocked]
        if (left > _BALANCED * (np.abs(summed) @ np.abs(columns.dense))).any():
            return math.inf

        def gap_at(share: float) -> float:
            """With the slopes scaled down, as L1 alone needs where a gradient exceeds it."""
            excess = penalty.shrunk(-share * gradient)
            best = penalty.projected(np.divide(excess, penalty.l2, 0 * phi, where=excess != 0))
            best = np.where(penalty.unpenalized, phi, best)
            own = penalty.value(phi) - penalty.value(best) + share * inner(gradient, phi - best)
            own = own if np.isfinite(best).all() else math.inf
            return float(np.sum(values - share * slopes * residuals)) / total + own

        endless = np.isinf(np.where(gradient < 0, penalty.upper, penalty.lower)) & (penalty.l1 > 0)
        within = np.min(penalty.l1 / np.abs(gradient), where=endless, initial=1.0)
        return min(gap_at(within * (1 - 4 * EPSILON)), gap_at(1.0))

    def _balanced_slopes(self) -> Array:
        """With those that are free to move doing the work of the block's proximal term."""
        columns, dual = self._columns, self._dual
        _, falling, rising, slopes = np.moveaxis(dual.terms, -1, 0)
        block, room = columns.block, np.minimum(rising - slopes, slopes - falling)
        gradient = (
            slopes.sum(axis=1) @ block / dual.ridge + (1 - columns.block_proximal) * self._beta
        )
        gradient = columns.block_penalty.steepest(self._beta, gradient)
        move = np.linalg.lstsq(gram(block, room.sum(axis=1)), -dual.ridge * gradient)[0]
        return slopes + room * np.clip(block @ move, -1.0, 1.0)[:, None]


def _proximal(penalty: Penalty, values: Array) -> Array:
    return penalty.projected(penalty.shrunk(values))


def _limits(penalty: Penalty) -> Array:
    return np.column_stack([penalty.l1, penalty.lower, penalty.upper])
