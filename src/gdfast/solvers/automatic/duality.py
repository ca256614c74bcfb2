"""The duality gap that proves dual ascent's result for a kinked loss. Arrays have a line for each
output, but for the rows' slopes[row, output].
"""

from typing import NamedTuple

import numpy as np

from gdfast.arrays import EPSILON, Array
from gdfast.backends import HuberSteps, Sweeps
from gdfast.solvers.automatic.dual_form import DualForm

_BALANCED = 1e-12


class Balanced(NamedTuple):
    """Other slopes for some rows, and the `Sweeps` that hold the rest."""

    sweeps: Sweeps
    rows: Array
    slopes: Array


def balanced_slopes(form: DualForm, sweeps: Sweeps, outputs: range) -> Balanced:
    """With those that are free to move doing the work of the block's proximal term."""
    dual, slopes, active = form.dual, sweeps.slopes, sweeps.active_rows.copy()
    assert isinstance(dual.steps, HuberSteps)
    weights, beta = form.rows.row_weights[:, None], sweeps.block_coefficients
    gradient = slopes.T @ (dual.block * weights) / dual.ridge + (1 - dual.beside.proximal) * beta
    gradient = dual.ridge * dual.beside.penalty.steepest(beta, gradient)

    own, block = slopes[active], dual.block[active]
    positive, room = form.rows.y[active, outputs.start : outputs.stop] > 0, 0 * own
    for term in dual.steps.terms.transpose(1, 2, 0):
        falling, rising = (np.where(positive, *limits[::-1]) for limits in term[1:])
        room += np.maximum(np.minimum(rising - own, own - falling), 0.0)
    grams = np.array([(block * line[:, None]).T @ block for line in (room * weights[active]).T])
    moves = np.einsum("cjk,ck->jc", np.linalg.pinv(grams, hermitian=True), -gradient)
    return Balanced(sweeps, active, own + room * np.clip(block @ moves, -1.0, 1.0))


def gaps(form: DualForm, phi: Array, balanced: Balanced, losses: Array, row_gaps: Array) -> Array:
    """Of the mean objective, from the rows' mean `losses` and their gaps for these slopes."""
    rows, penalty, blocked = form.rows, form.problem.penalty, form.blocked
    slopes = balanced.sweeps.slopes.copy()
    slopes[balanced.rows] = balanced.slopes
    support = np.flatnonzero(np.einsum("ic->i", slopes != 0))
    means = slopes[support] * (rows.row_weights[support] / rows.weights.total)[:, None]
    dense = form.dense[support]
    gradient = form.gradient(balanced.sweeps.transposed_product(support, means), means.T @ dense)
    left = np.abs(penalty.take(blocked).steepest(phi[:, blocked], gradient[:, blocked]))
    rounding = _BALANCED * (np.abs(means).T @ np.abs(dense))
    feasible = (left * penalty.unpenalized[blocked] <= rounding).all(axis=1)
    if not penalty.kinked:
        gradient += penalty.l2 * phi
        halves = np.where(penalty.unpenalized, 0.0, 0.5 / penalty.l2)
        return np.where(
            feasible, row_gaps + np.einsum("cj,cj,j->c", gradient, gradient, halves), np.inf
        )

    def gaps_at(shares: Array) -> Array:
        """With the slopes scaled down, as L1 alone needs where a gradient exceeds it."""
        excess = penalty.shrunk(-shares[:, None] * gradient)
        best = penalty.projected(np.divide(excess, penalty.l2, 0 * phi, where=excess != 0))
        best = np.where(penalty.unpenalized, phi, best)
        own = penalty.values(phi) - penalty.values(best)
        own += shares * np.einsum("cj,cj->c", gradient, phi - best)
        found = shares * row_gaps + (1 - shares) * losses + own
        return np.where(feasible & np.isfinite(best).all(axis=1), found, np.inf)

    endless = np.isinf(np.where(gradient < 0, penalty.upper, penalty.lower)) & (penalty.l1 > 0)
    within = np.min(penalty.l1 / np.abs(gradient), axis=1, where=endless, initial=1.0)
    return np.minimum(gaps_at(within * (1 - 4 * EPSILON)), gaps_at(np.ones(len(phi))))
