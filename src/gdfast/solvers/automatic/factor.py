"""Inverting a curvature matrix that may be singular, or too ill-conditioned to trust."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from gdfast.arrays import EPSILON, Array, cholesky
from gdfast.backends import interruptibly

_TRUSTED = 1e-11  # Smaller scaled curvatures are lost in a Gram matrix's rounding.
_WELL_CONDITIONED = 100 * _TRUSTED
_STRONG = 1e-4  # Pivots that a Cholesky factor resolves with digits to spare.
#: A ridge's root curvature over what rounding could fake: the least that is measurable, and the
#: least at which rounding in the gradient makes no large step.
_FAINT_RIDGE, _CLEAR_RIDGE = 10.0, 1e5
_SUM_ROUNDING = 16 * EPSILON
_SLOW_FACTOR = 1000  # Columns from which LAPACK can hold up Ctrl-C.
_LONG_DIRECTION = 100.0  # The squared length from which a direction gathers more rounding.
_JITTER = 1e-6  # For a sample that misses a trusted direction.
_BASIS_ROUNDING = 30 * EPSILON / np.sqrt(_STRONG)


class Evidence(NamedTuple):
    """What the rows themselves say about directions that their Gram matrix cannot resolve."""

    #: Maps directions (columns) to a matrix whose Gram matrix is the data's curvature along them.
    root: Callable[[Array], Array]
    #: For each parameter, the root curvature that rounding its column's values could fake.
    rounding: Array
    #: For each parameter, the penalty's curvature.
    ridge: Array
    #: For each parameter, the size of the terms that its gradient adds up, if the slopes are known.
    terms: Array | None = None

    def restricted(self, kept: Array) -> "Evidence":
        """The same, for a matrix of only some parameters."""

        def root(directions: Array) -> Array:
            whole = np.zeros((len(self.ridge), directions.shape[1]))
            whole[kept] = directions
            return self.root(whole)

        terms = None if self.terms is None else self.terms[kept]
        return Evidence(root, self.rounding[kept], self.ridge[kept], terms)


class Inverse(ABC):
    """Solves H x = g."""

    diagonal: Array
    #: The reciprocal of the scaled condition number; zero if it was too small to estimate.
    conditioning = 0.0
    #: See `Evidence`. It is known wherever there is a null space.
    terms: Array | None = None

    @abstractmethod
    def solve(self, gradient: Array) -> Array:
        """For one right-hand side in each row of `gradient`."""

    @property
    @abstractmethod
    def null_space(self) -> Array:
        """Directions, as columns, along which no score changes, but for empty columns' own."""

    @property
    @abstractmethod
    def idle_space(self) -> Array:
        """The part of the null space that no ridge curves measurably either."""


class Factor(Inverse):
    """Solves H x = g, for the lower triangle of H. Rank is decided after scaling its diagonal.

    Cholesky handles the strong directions. If others remain, they are measured on the rows, which
    resolves twice as many digits, and those that are zero even there form `null_space`. They get
    `null_curvature`, or no step at all if that is zero. For a Schur complement, `diagonal` is that
    of the matrix which it came from.
    """

    def __init__(
        self,
        hessian: Array,
        evidence: Callable[[], Evidence],
        null_curvature: float = 0.0,
        diagonal: Array | None = None,
    ) -> None:
        self.diagonal = diagonal = hessian.diagonal().copy() if diagonal is None else diagonal
        self._live = np.flatnonzero(diagonal > 0)
        self._scale = 1.0 / np.sqrt(diagonal[self._live])
        if len(self._live) < len(diagonal):
            hessian = hessian[np.ix_(self._live, self._live)]
        self._size, self._order = len(diagonal), np.arange(len(self._live))
        self._weak = self._null = self._idle = np.zeros((len(self._live), 0))
        self._null_curvature = null_curvature
        #: For each weak direction, the slope that rounding can fake, and that gets no step.
        self._fake_slopes = np.zeros(0)
        if len(self._live) > _SLOW_FACTOR:
            interruptibly(lambda: self._decompose(hessian, evidence))
        elif len(self._live):
            self._decompose(hessian, evidence)

    @property
    def null_space(self) -> Array:
        return self._unscaled(np.where(np.abs(self._null) > _TRUSTED, self._null, 0.0))

    @property
    def idle_space(self) -> Array:
        return self._unscaled(self._idle)

    def solve(self, gradient: Array) -> Array:
        if self.conditioning and len(self._live) == self._size:
            return lapack.dpotrs(self._upper, (gradient * self._scale).T)[0].T * self._scale
        result = np.zeros_like(gradient)
        if not len(self._live):
            return result
        scaled = (gradient[:, self._live] * self._scale).T
        if self.conditioning:
            step = lapack.dpotrs(self._upper, scaled)[0]
        else:
            idle = self._idle.T @ scaled
            scaled = scaled - self._idle @ idle
            strong = self._order[: len(self._upper)]
            slopes = self._weak.T @ scaled
            step = self._weak @ (slopes * (np.abs(slopes) > self._fake_slopes[:, None]))
            if len(strong):
                step[strong] += lapack.dpotrs(self._upper, scaled[strong])[0]
            step -= self._idle @ (self._idle.T @ step)
            if self._null_curvature:
                step += self._idle @ idle / self._null_curvature
        result[:, self._live] = step.T * self._scale
        return result

    def _decompose(self, hessian: Array, evidence: Callable[[], Evidence]) -> None:
        self._upper, pivot = cholesky(self._scaled(hessian))
        if pivot:
            self.conditioning = lapack.dpocon(self._upper, np.sqrt(len(self._upper)))[0]
        if self.conditioning < _WELL_CONDITIONED:
            self.conditioning = 0.0
            self._split(self._scaled(hessian), evidence)

    def _scaled(self, hessian: Array) -> Array:
        scaled = hessian * self._scale
        scaled *= self._scale[:, None]
        return scaled

    def _unscaled(self, directions: Array) -> Array:
        result = np.zeros((self._size, directions.shape[1]))
        result[self._live] = directions * self._scale[:, None]
        return result

    def _split(self, scaled: Array, evidence: Callable[[], Evidence]) -> None:
        scaled = np.tril(scaled) + np.tril(scaled, -1).T
        upper, pivots, rank, _ = lapack.dpstrf(scaled, tol=_STRONG)
        rank *= scaled.diagonal().max() > _STRONG  # LAPACK takes any first pivot above zero.
        self._order, self._upper = pivots - 1, np.asfortranarray(upper[:rank, :rank])
        strong, rest, cross = self._order[:rank], self._order[rank:], upper[:rank, rank:]
        # Each remaining column, less its best fit by the strong ones.
        basis = np.zeros((len(scaled), len(rest)))
        basis[strong] = -solve_triangular(self._upper, cross, check_finite=False)
        basis[rest, np.arange(len(rest))] = 1.0
        curvatures, rotation = np.linalg.eigh(scaled[np.ix_(rest, rest)] - cross.T @ cross)
        basis = basis @ rotation
        trusted = curvatures > _TRUSTED * np.maximum((basis**2).sum(axis=0) / _LONG_DIRECTION, 1.0)
        self._weak = basis[:, trusted] / np.sqrt(curvatures[trusted])
        self._fake_slopes = np.zeros(trusted.sum())
        if not trusted.all():
            self._measure(basis[:, ~trusted], evidence())

    def _measure(self, unresolved: Array, evidence: Evidence) -> None:
        """Add these directions to the weak ones, conjugate to all of them, or call them idle."""
        known, n_known = self._weak, self._weak.shape[1]
        ridge = np.sqrt(evidence.ridge[self._live])[:, None] * self._scale[:, None]
        both = np.hstack([known, unresolved])
        roots = np.vstack([evidence.root(self._unscaled(both)), ridge * both])
        known_roots, roots = roots[:, :n_known], roots[:, n_known:]
        # Rounding has mixed some of the weakest trusted directions in. Take them out again.
        gram = known_roots.T @ known_roots + _JITTER * np.eye(n_known)
        mixture = np.linalg.solve(gram, known_roots.T @ roots)
        unresolved, roots = unresolved - known @ mixture, roots - known_roots @ mixture

        singular, unresolved = _principal_axes(unresolved, roots[: -len(ridge)])
        rounding = evidence.rounding[self._live] * self._scale
        noise = rounding + _BASIS_ROUNDING
        real = singular > np.linalg.norm(unresolved * noise[:, None], axis=0)
        found = unresolved[:, real] / singular[real]
        self._null = self._idle = np.linalg.qr(unresolved[:, ~real])[0]
        self.terms, fakes = evidence.terms, np.zeros(real.sum())
        if ridge.any():
            found, fakes = self._under_ridge(found, ridge, rounding)
        self._weak = np.hstack([known, found])
        self._fake_slopes = np.append(self._fake_slopes, fakes)

    def _under_ridge(self, found: Array, ridge: Array, rounding: Array) -> tuple[Array, Array]:
        """Weak directions and their fake slopes, from the null space and the rows' own `found`."""
        extra, found = _principal_axes(found, ridge * found)
        lengths = np.sqrt(1.0 + extra**2)
        found /= lengths
        # The ridge couples the two, and may leave far less curvature than a null direction shows.
        mixture = (ridge * found).T @ (ridge * self._null)
        null = self._null - found @ mixture
        roots, null = _principal_axes(null, np.vstack([mixture / lengths[:, None], ridge * null]))

        faked = np.linalg.norm(null * (rounding + EPSILON)[:, None], axis=0)
        clear = roots > _CLEAR_RIDGE * faked
        guarded = self.terms is not None and not self._null_curvature
        curved = roots > _FAINT_RIDGE * faked if guarded else clear
        self._idle, null = np.linalg.qr(null[:, ~curved])[0], null[:, curved] / roots[curved]
        fakes = np.zeros(null.shape[1])
        if self.terms is not None:
            fakes = _SUM_ROUNDING * (self.terms[self._live] * self._scale) @ np.abs(null)
        return np.hstack([found, null]), np.append(0 * lengths, fakes * ~clear[curved])


def _principal_axes(directions: Array, roots: Array) -> tuple[Array, Array]:
    """The root curvatures and their axes. The curvature of `directions` is rootsᵀ roots."""
    _, singular, rotation = np.linalg.svd(np.linalg.qr(roots, mode="r"))
    singular = singular * (singular > 100 * EPSILON * singular[:1])
    return np.pad(singular, (0, len(rotation) - len(singular))), directions @ rotation.T
