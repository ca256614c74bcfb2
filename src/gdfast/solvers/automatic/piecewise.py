"""Piecewise linear or quadratic losses, solved exactly as the programs that they are.

A piecewise linear loss's optimum passes through only about as many rows as there are parameters.
So on tall data, smoothing first finds the rows near the fit. The others, which have fixed slopes,
are merged, and a pass confirms that none has changed sides (Portnoy and Koenker, 1997).
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from gdfast.arrays import Array, inner
from gdfast.backends import HostRows
from gdfast.losses import BaseLoss, BinaryLoss
from gdfast.penalty import Penalty
from gdfast.solvers.automatic import banded, design, interior_point, side_by_side, smoothing
from gdfast.solvers.automatic.interior_point import Goal
from gdfast.solvers.automatic.outcome import Algorithm, Outcome
from gdfast.solvers.automatic.plans import Planner
from gdfast.solvers.automatic.problem import Problem
from gdfast.solvers.automatic.terms import Terms, of_penalty, of_rows, stacked
from gdfast.solvers.monitor import Monitor, StopReason

T = TypeVar("T")

#: A regression's slopes are tilted by up to this share, which costs no more of the objective. Among
#: equally good fits that singles out one which does not depend on how far out any outlier lies.
_TILT = 1e-7
_RESOLUTION = 2e-5 * _TILT
#: For a regression, and for classes: there a far-out row can lose its slope, and then the others'
#: gradient is all that is left of a far larger sum.
_BALANCE = 1e-9, 1e-13
_NEAR_ROWS, _NEAR_ROWS_PER_COLUMN = 300, 4
_FEW_COLUMNS = 50
_TIED_SAMPLE = 10  # Times the usual number of rows near the fit.
_SUM_ROUNDING = 1e-12
_HELD, _HELD_SCALE, _INTERCEPT_SHARE = 0.99999, 10.0, 1e-6
_MOST_STEPS, _USUAL_STEPS = 800, 25
_USUAL_ROUNDS = 3  # Of letting columns in.
_ZERO = 1e-9  # A penalised coefficient's effect on the scores, relative to a typical residual.
#: Merging pays on this many times the rows near the fit, and a band that was too narrow grows so.
_GROWTH = 3
_MOST_NEAR, _SURVEYED_NEAR_ROWS = 0.7, 100  # A share of the rows; and those that set the radius.
_MERGED_KINK = 3  # Radii from the fit.
_EXACT_FIT, _ZERO_OPTIMUM = 16, 10  # Roundings of a score, and resolutions, that count as no gap.


def cost(problem: Problem, kept: Array | None = None, seek_band: bool = True) -> float:
    """Of the program on all rows and the `kept` parameters, in the planner's units, or infinite."""
    if not problem.has_huber_terms:
        return math.inf
    rows, step = problem.rows, Planner(problem).unformed_cost(None, kept)
    step = banded.cost(problem, step) if seek_band else step
    step += rows.costs.barrier_call + rows.costs.barrier_row * rows.weights.n_rows
    return _USUAL_STEPS * step


def suits(problem: Problem) -> bool:
    """Whether this is the first choice, rather than what is left when Newton steps are slow."""
    if not problem.is_linear_regression:
        return False
    rows = problem.rows
    n_rows = min(rows.weights.n_rows, _near_rows(rows.n_columns), rows.largest_sample())
    return problem.penalty.has_l1 or Planner(problem).unformed_cost(n_rows, None) < math.inf


def descend(problem: Problem, start: Array | None, gap: float, monitor: Monitor) -> Outcome:
    """To a relative `gap`. Each level of smoothing and each program solved counts as one epoch."""
    point = problem.starting_point(start)
    n_near = m = problem.rows.weights.n_rows
    n, tied = problem.rows.n_columns, 0.0
    large = m > _GROWTH * _near_rows(n) or (problem.penalty.has_l1 and n >= _FEW_COLUMNS)
    if large and problem.is_linear_regression:
        outcome, n_near, tied = smoothing.approach(problem, start, _near_rows, monitor)
        if outcome.reason != "tol":
            return outcome
        point = outcome.point
        if Planner(problem).unformed_cost(1, point.phi != 0) == math.inf == cost(problem):
            return smoothing.descend(problem, point.phi, gap, monitor)
    elif start is not None and problem.has_kinks and m > _GROWTH * _near_rows(n):
        n_near = 0  # The start shows which rows lie near the margin.

    limits = gap, monitor.max_iter
    programs = [
        _Program(problem, c, phi, point.value, n_near, tied, *limits)
        for c, phi in enumerate(point.phi)
    ]
    points = [point]

    def objective(phi: Array) -> float:
        points.append(problem.evaluate(phi))
        return points[-1].value

    _, reason = side_by_side.descend(problem, programs, monitor, objective)
    point = points[-1] if points[-1].value <= point.value * (1 + gap * (reason == "tol")) else point
    # No loss is negative, so the penalty that bounds force is a lower bound too.
    least = problem.penalty.value(problem.penalty.projected(0 * point.phi))
    if reason == "stalled" and 0 <= point.value - least <= gap * least:
        return Outcome(Algorithm.PIECEWISE, point, "tol", point.value - least)
    return Outcome(Algorithm.PIECEWISE, point, reason, sum(each.gap for each in programs))


def _near_rows(n_columns: int) -> int:
    return _NEAR_ROWS + _NEAR_ROWS_PER_COLUMN * n_columns


class _Program(side_by_side.Part):
    """One target's program, over the terms near their kinks. `value` is above its optimum."""

    def __init__(
        self,
        problem: Problem,
        target: int,
        phi: Array,
        value: float,
        n_near: int,
        tied: float,
        wanted: float,
        max_steps: int,
    ) -> None:
        self._problem = problem.but(probe=problem.probe.select_target(target))
        self._target, self._value, self._start = target, value, phi
        self.phi, self.gap, self._reached = phi, math.inf, 0.0
        self._wanted, self._max_steps = wanted, min(max_steps, _MOST_STEPS)
        self._failure: StopReason = "stalled" if max_steps > _MOST_STEPS else "max_iter"
        self._columns, m = np.arange(len(phi) - 1), problem.rows.weights.n_rows
        if len(phi) > _FEW_COLUMNS:
            planner, count = Planner(problem), min(m, n_near)
            whole, part = (planner.unformed_cost(count, kept) for kept in (None, phi[None] != 0))
            step = min(whole, _USUAL_ROUNDS * part) if problem.penalty.has_l1 else whole
            limit = step - planner.costs.barrier_row * (m - count)
            apart = planner.eliminates and planner.unformed_cost(None, None) < planner.costs.factor(
                len(phi)
            )
            if (apart and step == whole) or banded.cost(problem, limit) < limit:
                n_near, tied = m, 0.0  # Merged rows would join the levels, or fill the band.
            elif step < whole:
                # Most columns stay at zero, and are let in only when their gradient demands it.
                self._columns = np.flatnonzero(phi[:-1])
        self._n_near = max(_near_rows(len(self._columns)), 3 * n_near // 2)
        self._thetas = [problem.uncentered(phi[None])[0]]
        self._radius = self._radius_for(self._n_near)
        # A sample of tied rows can pin the fit as well as all of them do.
        self._tied = tied
        self._share = _TIED_SAMPLE * _near_rows(len(self._columns)) / max(n_near, 1)
        if tied and self._share < 0.5:
            self._radius = max(tied, self._radius if self._radius < math.inf else 0.0)
        else:
            self._tied = 0.0

    def advance(self) -> None:
        problem = self._problem
        near, merged = self._terms()
        terms = stacked([near, merged])
        while len(wanting := self._solve(terms, len(near.position))):
            self._columns = np.union1d(self._columns, wanting)

        allowed = self._wanted * self._reached + _EXACT_FIT * problem.score_rounding(self.phi[None])
        finished = self._radius == math.inf
        if not finished:
            theta = problem.uncentered(self.phi[None])[0]
            self._thetas.append(theta)
            move = theta - self._thetas[0]
            n_crossed, excess = np.sum(self._over_rows(_review), axis=0)
            self.gap += excess / problem.rows.weights.total
            held = (np.abs(merged.X @ move[:-1] + move[-1]) < 2 * self._radius).all()
            finished = held and n_crossed == 0 and self.gap <= allowed
            if self._tied and not finished:
                self._tied, self._thetas = 0.0, self._thetas[:1]
            elif not (finished or (held and 0 < n_crossed <= len(near.position))):
                self._n_near = _GROWTH * max(self._n_near, len(near.position))
                self._radius, self._thetas = self._radius_for(self._n_near), self._thetas[:1]
        if finished:
            self.reason = "tol" if self.gap <= allowed else self._failure

    def _solve(self, terms: Terms, n_near: int) -> Array:
        """Over the chosen columns. Returns those of the others that most want to be chosen."""
        problem, columns, total = self._problem, self._columns, self._problem.rows.weights.total
        X = terms.X if len(columns) == terms.X.shape[1] else terms.X[:, columns]
        X = design.centered(X, problem.center[columns], problem.fit_intercept)
        data, sizes = terms._replace(X=X), np.sqrt((X * X).sum(axis=0) / X.shape[0])
        empty, sizes = sizes == 0, np.where(sizes == 0, 1.0, sizes)
        kept = np.append(columns, len(self.phi) - 1)
        l1, l2, *bounds = problem.penalty.take(kept).vectors
        penalty = Penalty(l1 * total, l2 * total, *bounds)
        own, owners, kinks = of_penalty(penalty, data, sizes)
        program = stacked([data, own]), penalty.l2, np.append(problem.center[columns], 0.0)
        goal = Goal(_RESOLUTION, _BALANCE[isinstance(problem.loss, BinaryLoss)], self._max_steps)
        found = interior_point.minimize(*program, self._start[kept], n_near, goal)
        if len(kinks):
            # A coefficient on a kink is one that less than the kink's full slope holds there.
            held = np.abs(found.slopes[X.shape[0] :]) < _HELD * np.maximum(own.rising, -own.falling)
            extent = np.median(np.abs(terms.position - np.median(terms.position)))
            extent = _HELD_SCALE * extent + _INTERCEPT_SHARE * abs(found.theta[-1])
            distances = np.abs(penalty.projected(found.theta)[owners] - kinks) * sizes[owners]
            on = distances <= _ZERO * (found.spread + extent * held)
            found = interior_point.on_kinks(*program, found, owners[on], kinks[on])
        self.phi, self.gap = np.zeros_like(self.phi), found.gap / total
        self.gap = max(self.gap - _ZERO_OPTIMUM * _RESOLUTION * found.spread, 0.0)
        # A barrier pushes an empty column's coefficient anywhere, which its centre would magnify.
        self.phi[kept], self._reached = penalty.projected(found.theta * ~empty), found.value / total
        if len(kept) == len(self.phi) or found.gap == math.inf:
            return columns[:0]
        slopes = found.slopes[: X.shape[0]] / total
        gradient = problem.center_gradient(np.append(slopes @ terms.X, slopes.sum())[None])[0]
        excess = np.abs(problem.penalty.steepest(self.phi, gradient)) / problem.penalty.l1
        excess[kept] = 0.0
        (wanting,) = np.nonzero(excess > _TILT)
        return wanting[np.argsort(-excess[wanting])[: max(len(columns), _FEW_COLUMNS)]]

    def _radius_for(self, count: int) -> float:
        """The distance from a kink within which about this many rows lie."""
        rows = self._problem.rows
        if (share := count / rows.weights.n_rows) > _MOST_NEAR:
            return math.inf
        sample = rows.sample(min(math.ceil(_SURVEYED_NEAR_ROWS / share), rows.largest_sample()))
        scores = sample.product(self._thetas[0][None])[0]
        terms = of_rows(sample, self._problem.loss, self._target)
        return float(np.quantile(np.min([abs(scores - t.position) for t in terms], axis=0), share))

    def _over_rows(self, task: Callable[..., T]) -> list[T]:
        tilt = _TILT if self._problem.is_linear_regression else 0.0
        fit = self._problem.loss, self._target, np.array(self._thetas)
        band = _Band(*fit, self._radius, tilt, self._tied, self._share)
        return self._problem.rows.map(functools.partial(task, band=band))

    def _terms(self) -> tuple[Terms, Terms]:
        """Those near their kinks, and one for each kink and side whose far rows have any slope."""
        problem = self._problem
        parts, each_sums = zip(*self._over_rows(_split), strict=True)
        near, sums = stacked(parts), np.sum(each_sums, axis=0)
        # No term alone exceeds the objective, which limits even a parabola's slope.
        most = 2 * np.sqrt(2 * self._value * problem.rows.weights.total / near.softness)
        near = near._replace(
            falling=np.fmax(near.falling, -most), rising=np.fmin(near.rising, most)
        )
        # The merged rows' own kink keeps the program bounded. It is not reached if they are far.
        sums = sums[sums[:, -1] != 0]
        means, slopes = sums / sums[:, -1:], sums[:, -1]
        # A constant column must stay one, or its rounding would pass for a column of its own.
        constant = np.isclose(means[:, :-1], problem.center, rtol=_SUM_ROUNDING, atol=0)
        np.copyto(means[:, :-1], problem.center, where=constant)
        position = means @ self._thetas[0] - np.sign(slopes) * _MERGED_KINK * self._radius
        return near, Terms(
            means[:, :-1], position, -np.abs(slopes), np.abs(slopes), np.zeros(len(slopes))
        )


class _Band(NamedTuple):
    """The terms within `radius` of their kink at the first theta, or past it at a later one."""

    loss: BaseLoss
    target: int
    thetas: Array
    radius: float
    tilt: float
    #: If above zero, only a `share` of them are kept, and the rest have their smoothed slopes.
    tied: float
    share: float

    def excludes(self, residuals: Array) -> Array:
        far = np.abs(residuals[0]) > self.radius
        for later in residuals[1:]:
            far &= later * residuals[0] >= 0
        return far


def _fingerprints(rows: HostRows) -> Array:
    """For each row a number from 0 to 1 that only its values decide, and no order of rows."""
    generic = np.random.default_rng(0).uniform(1, 9, (1, rows.n_columns + 1))
    scores = rows.product(generic)[0]
    return 2 * np.abs(scores - np.rint(scores))


def _split(rows: HostRows, band: _Band) -> tuple[Terms, Array]:
    """The band's terms, and for each other term and side the sum of its slope times (x, 1)."""
    scores, weights, prints = (
        rows.product(band.thetas),
        rows.row_weights,
        _fingerprints(rows),
    )
    tilt = (prints + 1) * (weights * (0.5 * band.tilt))
    near, far_slopes = [], []
    for term in of_rows(rows, band.loss, band.target):
        rising, falling = (weights + tilt) * term.rising, (weights - tilt) * term.falling
        residuals = scores - term.position
        far, above = band.excludes(residuals), residuals[0] > 0
        (kept,) = np.nonzero(~far & (weights > 0))
        if band.tied:
            fixed, kept = kept[prints[kept] > band.share], kept[prints[kept] <= band.share]
            slopes = np.clip(residuals[0, fixed] / band.tied, term.falling, term.rising)
            far[fixed] = True
            rising[fixed] = falling[fixed] = weights[fixed] * slopes
        vectors = term.position[kept], falling[kept], rising[kept], term.softness / weights[kept]
        near.append(_without_repeats(Terms(rows.arrays(kept).X, *vectors), prints[kept]))
        if band.radius < math.inf:
            far_slopes += [rising * (far & above), falling * (far & ~above)]
    none = np.zeros((0, rows.n_columns + 1))
    return stacked(near), rows.transposed_product(np.array(far_slopes)) if far_slopes else none


def _without_repeats(terms: Terms, prints: Array) -> Terms:
    """Equal rows with a kink in the same place are one term. Tables of categories have many."""
    if len(prints) < _TIED_SAMPLE * _NEAR_ROWS or terms.softness.any():
        return terms
    _, first, same = np.unique(prints + terms.position, return_index=True, return_inverse=True)
    if len(first) > len(same) / 2:
        return terms
    X, position = terms.X[first], terms.position[first]
    if (X[same] != terms.X).sum() or (position[same] != terms.position).any():
        return terms
    limits = (np.bincount(same, limit) for limit in (terms.falling, terms.rising))
    return Terms(X, position, next(limits), next(limits), terms.softness[first])


def _review(rows: HostRows, band: _Band) -> tuple[int, float]:
    """How many merged terms the last theta takes past their kinks, and the tied ones' gap."""
    scores, weights, count, excess = rows.product(band.thetas), rows.row_weights, 0, 0.0
    for term in of_rows(rows, band.loss, band.target):
        residuals = scores - term.position
        (crossed,) = np.nonzero(residuals[-1] * residuals[0] < 0)
        count += int(
            np.count_nonzero(band.excludes(residuals[:-1, crossed]) & (weights[crossed] > 0))
        )
        if band.tied:
            fixed = ~band.excludes(residuals[:1]) & (_fingerprints(rows) > band.share)
            slopes = np.clip(residuals[0, fixed] / band.tied, term.falling, term.rising)
            now = residuals[-1, fixed]
            excess += inner(
                weights[fixed], now * (np.where(now > 0, term.rising, term.falling) - slopes)
            )
    return count, excess
