"""Inverting a curvature matrix that may be singular, or too ill-conditioned to trust."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from gdfast.arrays import EPSILON, Array
from gdfast.backends.threads import interruptibly

_TRUSTED = 1e-11  # Smaller scaled curvatures are lost in a Gram matrix's rounding.
_STRONG = 1e-4
_SUM_ROUNDING = 16 * EPSILON
_SLOW_FACTOR = 1000  # Columns from which LAPACK can hold up Ctrl-C.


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
        #: For each idle direction, the ridge's curvature and the gradient that rounding can fake.
        self._faint_ridge = self._faint_slope = np.zeros(0)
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
            step = self._weak @ (self._weak.T @ scaled)
            if len(strong):
                step[strong] += lapack.dpotrs(self._upper, scaled[strong])[0]
            step -= self._idle @ (self._idle.T @ step)
            if self._null_curvature:
                step += self._idle @ idle / self._null_curvature
            elif (real := np.abs(idle) > self._faint_slope[:, None]).any():
                step += self._idle @ np.divide(
                    idle, self._faint_ridge[:, None], 0 * idle, where=real
                )
        result[:, self._live] = step.T * self._scale
        return result

    def _decompose(self, hessian: Array, evidence: Callable[[], Evidence]) -> None:
        # LAPACK reads C order as the transpose, so our lower triangle is its upper one.
        upper, failed = lapack.dpotrf(self._scaled(hessian).T, overwrite_a=True, clean=False)
        if not failed:
            self.conditioning = lapack.dpocon(upper, np.sqrt(len(upper)))[0]
        self._upper = upper
        if self.conditioning < 100 * _TRUSTED:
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
        trusted = curvatures > _TRUSTED * np.maximum((basis**2).sum(axis=0) / 100, 1.0)
        self._weak = basis[:, trusted] / np.sqrt(curvatures[trusted])
        if not trusted.all():
            self._measure(basis[:, ~trusted], evidence())

    def _measure(self, doubtful: Array, evidence: Evidence) -> None:
        known, n_known = self._weak, self._weak.shape[1]
        roots = evidence.root(self._unscaled(np.hstack([known, doubtful])))
        known_roots, roots = roots[:, :n_known], roots[:, n_known:]
        # Rounding has mixed some of the weakest trusted directions in. Take them out again.
        gram = known_roots.T @ known_roots
        ridge = evidence.ridge[self._live] * self._scale**2
        gram += known.T @ (ridge[:, None] * known) + 1e-6 * np.eye(n_known)
        mixture = np.linalg.solve(gram, known_roots.T @ roots)
        doubtful, roots = doubtful - known @ mixture, roots - known_roots @ mixture

        _, singular, rotation = np.linalg.svd(np.linalg.qr(roots, mode="r"))
        singular = np.pad(singular, (0, len(rotation) - len(singular)))
        doubtful = doubtful @ rotation.T
        rounding = evidence.rounding[self._live] * self._scale
        noise = rounding + 30 * EPSILON / np.sqrt(_STRONG)
        real = singular > np.linalg.norm(doubtful * noise[:, None], axis=0)
        found = doubtful[:, real] / singular[real]
        extra, found = _principal_axes(found, ridge)
        found /= np.sqrt(1.0 + extra)

        # The ridge alone curves the null space. Where rounding could drown it, take care.
        extra, self._null = _principal_axes(np.linalg.qr(doubtful[:, ~real])[0], ridge)
        faked = np.linalg.norm(self._null * (rounding + EPSILON)[:, None], axis=0)
        drowned = extra <= 1e10 * faked**2
        self._idle, self._faint_ridge = self._null[:, drowned], extra[drowned]
        self.terms, self._faint_slope = evidence.terms, np.full(drowned.sum(), np.inf)
        if evidence.terms is not None:
            fake = _SUM_ROUNDING * (evidence.terms[self._live] * self._scale) @ np.abs(self._null)
            self._faint_slope = np.where(extra > 100 * faked**2, fake, np.inf)[drowned]
        self._weak = np.hstack([known, found, self._null[:, ~drowned] / np.sqrt(extra[~drowned])])


def _principal_axes(directions: Array, ridge: Array) -> tuple[Array, Array]:
    """Rotate directions so that the ridge does not couple them. Return its curvatures too."""
    if not (ridge.any() and directions.size):
        return np.zeros(directions.shape[1]), directions
    _, roots, rotation = np.linalg.svd(np.sqrt(ridge)[:, None] * directions, full_matrices=False)
    return (roots * (roots > 100 * EPSILON * roots[0])) ** 2, directions @ rotation.T
