"""A sum of Huber functions plus a ridge, minimised by a primal-dual interior point method.

This is the Frisch-Newton method of Portnoy and Koenker (1997), with Mehrotra's predictor and
corrector. Each term's dual variable is a slope that stays strictly between the term's two limits.
The residual, less what the term's parabola explains, is split into its parts above and below zero.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy

from gdfast.arrays import EPSILON, Array, cholesky, inner
from gdfast.backends import blas
from gdfast.solvers.automatic import banded, design
from gdfast.solvers.automatic.elimination import LEAST_LEVELS, levels_of
from gdfast.solvers.automatic.probe import DENSE_SHARE
from gdfast.solvers.automatic.terms import Terms

_TO_BOUNDARY = 0.9995  # The share of the longest feasible step that is taken.
_SHORT_STEP, _MOST_SHORT_STEPS = 0.1, 4
_PATIENCE = 10  # Steps without a smaller barrier, after which only rounding is left.
_FAINTEST = 1e-9
_SMALL_PIVOT = 1e-6
_INFLATED = 30.0  # The root of a variance inflation factor.
_REFINEMENTS = 3
_RESERVE = 1e-8  # A relative gap that is good enough, should no better one be proved.
_WIDENING, _WIDEST = 100, 1e6
_CENTERING_SHARE = 0.9  # As `_TO_BOUNDARY`, for a step that only centres.


class Goal(NamedTuple):
    #: What a term may add to the gap, relative to a typical term's value.
    resolution: float
    #: What may be left of the gradient, relative to the terms that it sums.
    balance: float
    max_steps: int


class Result(NamedTuple):
    theta: Array
    #: The objective, and its duality gap.
    value: float
    gap: float
    #: A typical term's distance from its position.
    spread: float
    slopes: Array
    #: How firmly each term holds its residual where it is.
    weights: Array


class _Iterate(NamedTuple):
    """Parts and slacks are [side, term]: first for above zero and the rising limit."""

    theta: Array
    parts: Array  # Of the residuals.
    slacks: Array  # From the slopes to each limit.
    slopes: Array

    def moved(self, step: "_Iterate", primal: float, dual: float) -> "_Iterate":
        return _Iterate(
            self.theta + primal * step.theta,
            self.parts + primal * step.parts,
            self.slacks + dual * step.slacks,
            self.slopes + dual * step.slopes,
        )

    @property
    def barrier(self) -> float:
        return inner(self.parts, self.slacks) / self.parts.size


def minimize(
    terms: Terms, ridge: Array, centers: Array, start: Array, n_typical: int, goal: Goal
) -> Result:
    """The first `n_typical` terms set the scale. For `centers` see `design.evidence`."""
    X, typical = terms.X, slice(n_typical or None)
    dense = np.arange(X.shape[1])
    if not isinstance(X, np.ndarray):
        dense = np.flatnonzero(
            np.bincount(X.indices, minlength=len(dense)) > DENSE_SHARE * n_typical
        )
    with blas.threads_for(X.shape[1] - len(levels_of(X))):
        block = X if isinstance(X, np.ndarray) else X[:, dense].toarray()
        # Terms as faint as L1's can be must not hide that the others' columns are nearly equal.
        widths = terms.rising - terms.falling
        weights = np.clip(widths / _median(widths[typical]), _FAINTEST, 1.0)[:, None]
        if not len(chosen := _nearly_dependent(block * weights, ridge[dense])):
            return _follow_path(terms, ridge, centers, start, typical, goal)
        # The weights add a condition number of their own, and the two would multiply. The other
        # columns stay apart, or the rounding of one far-out value would reach every row.
        block, dense = block[:, chosen], dense[chosen]
        basis, own = design.whitening(block * weights, ridge[dense])
        rest = np.delete(np.arange(len(start)), dense)
        white = block @ basis
        first = (block @ start[dense]) @ (white * weights**2) + (ridge * start)[dense] @ basis
        parts = [X[:, rest], white]
        X = np.hstack(parts) if isinstance(X, np.ndarray) else scipy.sparse.hstack(parts, "csr")
        ridge, first = np.append(ridge[rest], own), np.append(start[rest], first)
        found = _follow_path(terms._replace(X=X), ridge, 0 * ridge, first, typical, goal)
    theta = np.empty_like(start)
    theta[rest], theta[dense] = found.theta[: len(rest)], basis @ found.theta[len(rest) :]
    return found._replace(theta=theta)


def on_kinks(
    terms: Terms, ridge: Array, centers: Array, found: Result, fixed: Array, values: Array
) -> Result:
    """Fix some parameters. If that costs anything, the others keep terms on their kinks."""
    theta, rest = found.theta.copy(), np.delete(np.arange(len(ridge)), fixed)
    theta[fixed] = values
    before = _value(terms, ridge, found.theta)
    if _value(terms, ridge, theta) > before * (1 + _RESERVE):
        X, lost = terms.X[:, rest], found.weights * (terms.X @ (found.theta - theta))
        inverse = _factoring(X, ridge[rest], centers[rest])(found.weights)
        theta[rest] += inverse.solve((lost @ X)[None])[0]
    rise = _value(terms, ridge, theta) - before
    return found._replace(theta=theta, gap=max(found.gap + rise, 0.0))


def _factoring(X: Any, ridge: Array, centers: Array) -> Callable[[Array], Any]:
    """From weights to a factor of X's Gram matrix."""
    band = banded.find(X, ridge) if X.shape[1] - len(levels_of(X)) > LEAST_LEVELS else None
    factor = functools.partial(design.factor, X) if band is None else band.factor
    return lambda weights: factor(weights, ridge, centers)


def _value(terms: Terms, ridge: Array, theta: Array) -> float:
    return terms.values(terms.X @ theta - terms.position).sum() + 0.5 * inner(ridge * theta, theta)


def _nearly_dependent(X: Array, ridge: Array) -> Array:
    """The columns that the others fit almost exactly, by their variance inflation."""
    gram = X.T @ X + np.diag(ridge)
    (live,) = np.nonzero(gram.diagonal())
    sizes = np.sqrt(gram.diagonal()[live])
    if cholesky(gram[np.ix_(live, live)] / sizes / sizes[:, None])[1] >= _SMALL_PIVOT:
        return live[:0]
    stacked = np.vstack([X, np.diag(np.sqrt(ridge))])[:, live] / sizes
    _, singular, rotation = np.linalg.svd(np.linalg.qr(stacked, mode="r"))
    inflation = np.linalg.norm(rotation.T / np.maximum(singular, EPSILON), axis=1)
    return live[inflation > _INFLATED]


def _follow_path(
    terms: Terms, ridge: Array, centers: Array, start: Array, typical: slice, goal: Goal
) -> Result:
    resolution, balance, max_steps = goal
    width = _median((terms.rising - terms.falling)[typical])
    now, widening, short_steps = _centered_start(terms, start, typical, 1.0), 1.0, 0
    rounding = EPSILON * width * _median(np.abs(terms.position[typical]))
    least = rounding / 100 + EPSILON**2 * now.barrier
    zeros, factor = np.zeros(len(terms.position)), _factoring(terms.X, ridge, centers)
    best, best_barrier = Result(start, 0.0, math.inf, 0.0, zeros, zeros), math.inf
    lowest, since, cautious = math.inf, 0, False
    for steps_left in reversed(range(max_steps + 1)):
        system = _System(terms, ridge, factor, now)
        spread = _median(np.abs(system.residuals[typical]))
        value = _value(terms, ridge, now.theta)
        if value == 0:
            return Result(now.theta, 0.0, 0.0, spread, zeros, system.weights)
        wanted = resolution * min(width * spread, value / len(terms.position)) + least
        near = now.barrier * math.sqrt(resolution) <= wanted
        # The proof can fail in the last steps, so earlier ones are kept in reserve.
        if near or now.barrier * len(terms.position) <= _RESERVE * value or not steps_left:
            gap, enough = min(system.gap(balance), value), _RESERVE * value + len(zeros) * least
            # The earlier slopes bound this point's gap too. Of two that are good enough, the one
            # further along the path is nearer, though the gap's own rounding may hide that.
            earlier = max(best.gap + (value - best.value), 0.0)
            bound, slopes = (gap, system.slopes) if gap <= earlier else (earlier, best.slopes)
            if gap < best.gap or (bound <= enough and now.barrier < best_barrier):
                best = Result(now.theta, value, bound, spread, slopes, system.weights)
                best_barrier = now.barrier
            if now.barrier <= wanted and gap <= enough:
                break
        falling = wanted < now.barrier < lowest / 2
        lowest, since = (now.barrier, 0) if falling else (lowest, since + 1)
        if since > _PATIENCE and not near:  # Mehrotra's steps can go round in a cycle.
            lowest, since, cautious = now.barrier, 0, True
        now, length = system.step(wanted / 4, cautious)
        cautious &= since > 0 or not falling
        short_steps = short_steps + 1 if length < _SHORT_STEP and not near else 0
        if short_steps > _MOST_SHORT_STEPS and widening < _WIDEST:
            # The optimum lies further off than the barrier allowed for.
            widening, short_steps = _WIDENING * widening, 0
            now, lowest = _centered_start(terms, now.theta, typical, widening), math.inf
        if since > _PATIENCE or not math.isfinite(now.barrier):
            break
    return best


def _median(values: Array) -> float:
    return float(np.partition(values, len(values) // 2)[len(values) // 2])


def _centered_start(terms: Terms, theta: Array, typical: slice, widening: float) -> _Iterate:
    """Each term on its own central path, at a barrier that spans the mean residual."""
    residuals, width = terms.X @ theta - terms.position, terms.rising - terms.falling
    barrier = float(np.mean((width * (np.abs(residuals) + terms.softness * width))[typical])) or 1.0
    barrier *= widening
    # The parts differ by the residual, and the slacks that they give add up to the width.
    sides, scaled = np.array([residuals, -residuals]), barrier / width
    linear, product = sides + 2 * scaled, -sides * scaled
    root = np.sqrt(linear**2 + 4 * product)
    parts = np.where(linear > 0, 0.5 * (linear + root), 2 * product / (root - linear))
    slacks = barrier / parts
    return _Iterate(theta, parts, slacks, terms.rising - slacks[0])


class _System:
    """Newton's equations at one iterate, reduced to weighted least squares."""

    def __init__(
        self, terms: Terms, ridge: Array, factor: Callable[[Array], Any], now: _Iterate
    ) -> None:
        self._terms, self._ridge, self._now = terms, ridge, now
        self.residuals = terms.X @ now.theta - terms.position
        above, below = now.slacks
        # Of a slope and its two slacks, the smallest is the most accurate.
        by_slack = np.where(above < below, terms.rising - above, terms.falling + below)
        self.slopes = np.where(np.abs(now.slopes) < np.minimum(above, below), now.slopes, by_slack)
        self._beyond = self.residuals - terms.softness * self.slopes
        self._gradient = self.slopes @ terms.X + ridge * now.theta
        self.weights = 1.0 / (terms.softness + (now.parts / now.slacks).sum(axis=0))
        self._inverse = factor(self.weights)

    def step(self, least_barrier: float, cautious: bool) -> tuple[_Iterate, float]:
        """The next iterate, and the share of the Newton step that leads there."""
        now = self._now
        products, barrier = now.parts * now.slacks, now.barrier
        predictor = self._solve(-products)
        reached = now.moved(predictor, *self._lengths(predictor, 1.0)).barrier
        wanted = max(barrier * min(reached / barrier, 1.0) ** 3, least_barrier)
        step = self._solve(wanted - products - predictor.parts * predictor.slacks)
        if min(lengths := self._lengths(step, _TO_BOUNDARY)) < _SHORT_STEP or cautious:
            # Far from the central path the corrector misleads, and centring does better.
            centering = self._solve(max(wanted, 0.5 * barrier) - products)
            if min(others := self._lengths(centering, _CENTERING_SHARE)) > min(lengths) * (
                not cautious
            ):
                step, lengths = centering, others
        return now.moved(step, *lengths), min(lengths)

    def gap(self, balance: float) -> float:
        """The duality gap, once the slopes are corrected to cancel the gradient, if they can be."""
        terms, (above, below) = self._terms, self._now.slacks
        move, changes, left = 0 * self._gradient, 0 * self.slopes, self._gradient
        # A slope that should be zero, far from both its limits, has the rounding of its slacks.
        sizes = np.abs(self.slopes) + EPSILON / balance * np.minimum(above, below)
        rounding = balance * (sizes @ abs(terms.X) + self._ridge * np.abs(self._now.theta))
        for _ in range(_REFINEMENTS):
            more = -self._inverse.solve(left[None])[0]
            move, changes = move + more, changes + self.weights * (terms.X @ more)
            changes = np.clip(changes, -below, above)
            left = self._gradient + changes @ terms.X + self._ridge * move
            if (balanced := np.abs(left) <= rounding).all():
                break
        # A ridge can make up for what is left of a column's gradient.
        move = move - np.divide(left, self._ridge, 0 * left, where=~balanced)
        if not np.isfinite(move).all():
            return math.inf
        shifted = terms._replace(falling=-(below + changes), rising=above - changes)
        gaps = shifted.values(self._beyond - terms.softness * changes)
        return float(gaps.sum()) + 0.5 * inner(self._ridge * move, move)

    def _solve(self, products: Array) -> _Iterate:
        """The step that changes each part times its slack by `products`, to first order."""
        X, now = self._terms.X, self._now
        ends = now.parts + products / now.slacks
        target = ends[0] - ends[1] - self._beyond
        theta = self._inverse.solve(((self.weights * target) @ X - self._gradient)[None])[0]
        changes = self.weights * (X @ theta - target)
        slacks = np.array([-changes, changes])
        return _Iterate(theta, (products - now.parts * slacks) / now.slacks, slacks, changes)

    def _lengths(self, step: _Iterate, share: float) -> tuple[float, float]:
        """For the primal and the dual variables. Any quadratic term ties the two together."""
        now = self._now
        primal = share / max(-float((step.parts / now.parts).min()), share)
        dual = share / max(-float((step.slacks / now.slacks).min()), share)
        if self._ridge.any() or self._terms.softness.any():
            return min(primal, dual), min(primal, dual)
        return primal, dual
