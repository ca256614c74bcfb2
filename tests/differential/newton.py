"""The judge's solver: Newton's method with a line search, along the central path of a barrier.

The barrier rounds the corners of the loss and of the L1 term, and keeps coefficients in bounds. Its
weight mu falls until it is negligible (Boyd and Vandenberghe, 2004, chapter 11).
"""

import numpy as np
from scipy import sparse

from tests.differential import linear
from tests.differential.losses import step

_MAX_STEPS = 400
_SHRINK = 0.05


def minimize(objective, start, first_gap, last_gap):
    """The point reached, and whether it is shown to be within `last_gap` of the optimum."""
    path = _Path(objective, start)
    barrier = objective.loss.has_corners or objective.l1.any() or path.bounded
    mu, last_mu = first_gap if barrier else 0, last_gap / 4
    mu = max(mu, last_mu)
    for _ in range(_MAX_STEPS):
        slope, curvature, own_slope, own_curvature = path.derivatives(path.z, path.phi, mu)
        if not np.isfinite(curvature).all():
            break
        solve = path.factor(curvature, own_curvature)
        gradient = path.gradient(slope, own_slope)
        direction = -solve(gradient)
        move = path.product(direction)
        # The decrement alone proves nothing: a far-out row's curvature can hide any gap. It
        # counts only if no curvature fades over the step.
        _, after, _, own_after = path.derivatives(path.z + move, path.phi + direction, mu)
        steady = (after >= 0.6 * curvature - 1e-150).all() and (
            own_after >= 0.6 * own_curvature
        ).all()
        centered = steady and -np.vdot(gradient, direction) < mu / 2
        if centered and mu == last_mu:
            path.advance(direction, move, mu)
            return path.theta(), True
        if centered:  # Follow the path's tangent, which the same factor gives.
            slope, _, own_slope, _ = path.derivatives(path.z, path.phi, 0.999 * mu)
            shrunk = max(_SHRINK * mu, last_mu)
            change = (path.gradient(slope, own_slope) - gradient) * (1 - shrunk / mu) / 0.001
            direction, mu = -solve(gradient + change), shrunk
            move = path.product(direction)
        if not path.advance(direction, move, mu) and not centered:
            if mu == last_mu:
                break
            mu = max(_SHRINK * mu, last_mu)
    return path.theta(), False


class _Path:
    """A point phi, on centred columns, and its scores z.

    The scores are updated and never recomputed, so that cancellation between large coefficients
    adds no fresh noise at each step.
    """

    def __init__(self, objective, start):
        self.objective, self.is_sparse = objective, objective.is_sparse
        self.weights = objective.weights * ~objective.gone
        self.masks = objective.vanished.any()
        self.z = objective.scores(start).astype(float)
        self.phi = start.astype(float)
        self.phi[-1] = objective.center @ start[~self.is_sparse] + start[-1]
        self.norms = np.empty((len(start), 1))
        self.norms[~self.is_sparse, 0] = np.sqrt((objective.centered**2).sum(axis=0))
        self.norms[self.is_sparse, 0] = np.sqrt((objective.sparse**2).sum(axis=0))
        # Without an end in sight, the barrier would push dependent columns to infinity.
        self.pull = (self.norms + 1e-30) / (1e3 * np.linalg.norm(objective.y) + 1)
        lower, upper = objective.lower, objective.upper
        self.bounded = np.isfinite([lower, upper]).any()
        # The barrier needs a start inside.
        margin = np.minimum(1e-6 / (1 + self.norms) + 1e-12 * abs(self.phi), (upper - lower) / 4)
        inside = np.clip(self.phi, lower + margin, upper - margin)
        self.z, self.phi = self.z + self.product(inside - self.phi), inside

    def theta(self):
        # A constant column moves no score, but any coefficient on it would swamp the intercept.
        theta = self.objective.feasible(np.where(self.norms > 0, self.phi, 0).astype(np.longdouble))
        theta[-1] -= self.objective.center @ theta[~self.is_sparse]
        return theta

    def product(self, direction):
        z = self.objective.centered @ direction[~self.is_sparse]
        return z + self.objective.sparse @ direction[self.is_sparse] if self.is_sparse.any() else z

    def gradient(self, slope, own_slope):
        gradient, slope = own_slope.copy(), self.weights * slope
        gradient[~self.is_sparse] += self.objective.centered.T @ slope
        if self.is_sparse.any():
            gradient[self.is_sparse] += self.objective.sparse.T @ slope
        return gradient

    def derivatives(self, z, phi, mu):
        """The slope and curvature of each row's loss, then those of each parameter's penalty."""
        objective, share = self.objective, mu / phi.size
        l1, l2 = objective.l1, objective.l2
        slope, curvature = l2 * phi, l2 + 0 * phi
        if self.bounded:
            for side, room in ((1, phi - objective.lower), (-1, objective.upper - phi)):
                own = np.where(room > 0, side * share * (self.pull - 1 / room), np.nan)
                slope += np.where(np.isfinite(room), own, 0)
                curvature += share / room**2
        if l1.any():
            rising, bend = step(2 * l1 * phi, share)
            slope += l1 * (2 * rising - 1)
            curvature += 4 * l1 * l1 * bend
        z = objective.masked(z) if self.masks else z
        return *objective.loss.derivatives(z, objective.y, mu), slope, curvature

    def factor(self, curvature, own_curvature):
        S, D, k = self.objective.sparse, self.objective.centered, self.objective.n_outputs
        root = np.sqrt(self.weights * np.maximum(curvature, 0))
        if k == 1:
            S, D = S.multiply(root).tocsr() if S.shape[1] else S, D * root
        else:
            # diag(p) - pp' is the sum over classes c of p_c (e_c - p)(e_c - p)'.
            roots = root[:, :, None] * (np.eye(k) - curvature[:, None, :])
            D = np.einsum("ij,ica->icja", D, roots).reshape(len(D) * k, -1)
            if S.shape[1]:
                blocks = sparse.bsr_array((roots, np.arange(len(roots)), np.arange(len(roots) + 1)))
                S = blocks.tocsr() @ sparse.kron(S, sparse.eye_array(k), format="csr")
        solve = linear.factor(S, D, own_curvature.ravel(), self.is_sparse.repeat(k))
        return lambda b: solve(b.ravel()).reshape(b.shape)

    def advance(self, direction, move, mu):
        weighted_move = self.weights * move

        def slope_at(t):
            slope, _, own, _ = self.derivatives(self.z + t * move, self.phi + t * direction, mu)
            total = np.vdot(slope, weighted_move) + np.vdot(own, direction)
            return total if np.isfinite(total) else np.inf

        if length := _line_search(slope_at):
            self.z, self.phi = self.z + length * move, self.phi + length * direction
        return length > 0


def _line_search(slope_at):
    """A length just short of a convex function's minimum. Slopes resolve what values cannot."""
    first = slope_at(0.0)
    if not first < 0:
        return 0.0
    low, at_low, high, at_high, t = 0.0, first, np.inf, np.inf, 1.0
    for count in range(80):
        slope = slope_at(t)
        if 0.05 * first <= slope <= 0:
            return t
        if slope < 0:
            low, at_low = t, slope
        else:
            high, at_high = t, slope
        if high == np.inf:
            t *= 3
        elif count % 2 == 0 and at_high < -100 * first:
            t = low + (high - low) * (at_low - 1e-3 * first) / (at_low - at_high)
        else:
            t = (low + high) / 2 if low else high / 4 ** (1 + count // 4)
    return low
