"""Inverting a curvature matrix that may be singular, or too ill-conditioned to trust."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from gdfast.arrays import EPSILON, Array

_TRUSTED = 1e-11  # Smaller scaled curvatures are lost in a Gram matrix's rounding.
_STRONG = 1e-4


class Evidence(NamedTuple):
    """What the rows themselves say about directions that their Gram matrix cannot resolve."""

    #: Maps directions (columns) to a matrix whose Gram matrix is the data's curvature along them.
    root: Callable[[Array], Array]
    #: For each parameter, the root curvature that rounding its column's values could fake.
    rounding: Array
    #: For each parameter, the penalty's curvature.
    ridge: Array

    def restricted(self, kept: Array) -> "Evidence":
        """The same, for a matrix of only some parameters."""

        def root(directions: Array) -> Array:
            whole = np.zeros((len(self.ridge), directions.shape[1]))
            whole[kept] = directions
            return self.root(whole)

        return Evidence(root, self.rounding[kept], self.ridge[kept])


class Factor:
    """Solves H x = g, for the lower triangle of H. Rank is decided after scaling its diagonal.

    Cholesky handles the strong directions. If others remain, they are measured on the rows, which
    resolves twice as many digits, and those that are zero even there form `null_space`. They get
    `null_curvature`, or no step at all if that is zero.
    """

    def __init__(
        self, hessian: Array, evidence: Callable[[], Evidence], null_curvature: float
    ) -> None:
        diagonal = hessian.diagonal()
        self._live = np.flatnonzero(diagonal > 0)
        self._scale = 1.0 / np.sqrt(diagonal[self._live])
        if len(self._live) < len(diagonal):
            hessian = hessian[np.ix_(self._live, self._live)]
        self._size, self._order = len(diagonal), np.arange(len(self._live))
        self._weak = self._null = self._idle = np.zeros((len(self._live), 0))
        self._null_curvature = null_curvature
        #: The reciprocal of the scaled condition number; zero if it was too small to estimate.
        self.conditioning = 0.0
        if not len(self._live):
            return

        # LAPACK reads C order as the transpose, so our lower triangle is its upper one.
        upper, failed = lapack.dpotrf(self._scaled(hessian).T, overwrite_a=True, clean=False)
        if not failed:
            self.conditioning = lapack.dpocon(upper, np.sqrt(len(upper)))[0]
        self._upper = upper
        if self.conditioning < 100 * _TRUSTED:
            self.conditioning = 0.0
            self._split(self._scaled(hessian), evidence)

    @property
    def null_space(self) -> Array:
        """Directions, as columns, along which no score changes."""
        return self._unscaled(np.where(np.abs(self._null) > 1e-11, self._null, 0.0))

    def solve(self, gradient: Array) -> Array:
        """For one right-hand side in each row of `gradient`."""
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
            step[strong] += lapack.dpotrs(self._upper, scaled[strong])[0]
            step -= self._idle @ (self._idle.T @ step)
            if self._null_curvature:
                step += self._idle @ idle / self._null_curvature
        result[:, self._live] = step.T * self._scale
        return result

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

        # The ridge alone curves the null space. Where rounding would drown it, stay put.
        extra, self._null = _principal_axes(np.linalg.qr(doubtful[:, ~real])[0], ridge)
        drowned = extra <= 1e10 * ((self._null * (rounding + EPSILON)[:, None]) ** 2).sum(axis=0)
        self._idle = self._null[:, drowned]
        self._weak = np.hstack([known, found, self._null[:, ~drowned] / np.sqrt(extra[~drowned])])


def _principal_axes(directions: Array, ridge: Array) -> tuple[Array, Array]:
    """Rotate directions so that the ridge does not couple them. Return its curvatures too."""
    curvatures, rotation = np.linalg.eigh(directions.T @ (ridge[:, None] * directions))
    reliable = curvatures > 100 * EPSILON * curvatures.max(initial=0.0)
    return curvatures * reliable, directions @ rotation
