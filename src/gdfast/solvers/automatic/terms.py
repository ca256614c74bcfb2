"""A piecewise loss, L1 and bounds, all as sums of Huber functions of linear residuals."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from gdfast.arrays import Array
from gdfast.backends import HostRows, stack_rows
from gdfast.losses import BaseLoss, HuberTerm
from gdfast.penalty import Penalty


class Terms(NamedTuple):
    """Term i is the largest u r - softness u^2 / 2 over slopes u from `falling` to `rising`.

    Its residual r is x·θ - position. Without softness it is a V.
    """

    X: Any
    position: Array
    falling: Array
    rising: Array
    softness: Array

    def values(self, residuals: Array) -> Array:
        slopes = np.fmax(np.fmin(residuals / self.softness, self.rising), self.falling)
        return slopes * (residuals - 0.5 * self.softness * slopes)


def stacked(parts: Sequence[Terms]) -> Terms:
    matrices, *vectors = zip(*parts, strict=True)
    return Terms(stack_rows(matrices), *map(np.concatenate, vectors))


def of_rows(rows: HostRows, loss: BaseLoss, target: int) -> list[HuberTerm]:
    """One target's loss without the weights, as terms in x·w + b."""
    own = rows.select_target(target) if rows.n_targets > 1 else rows
    terms = loss.huber_terms(own.y[:, 0].astype(np.float64, copy=False)) or []
    return [term._replace(position=term.position - np.ravel(own.offset)) for term in terms]


def of_penalty(penalty: Penalty, data: Terms, sizes: Array) -> tuple[Terms, Array, Array]:
    """The terms for L1 and the bounds, and for each its column and the coefficient at its kink.

    L1 is a V. A bound is a wall, steeper than anything that the `data` or the penalty could push
    against it with, which makes it exact. Residuals are coefficients times `sizes`.
    """
    l1, l2, lower, upper = penalty.vectors
    columns = [np.flatnonzero(mask) for mask in (l1 > 0, lower > -np.inf, upper < np.inf)]
    side, chosen = np.repeat([0, -1, 1], list(map(len, columns))), np.concatenate(columns)
    kinks = np.select([side < 0, side > 0], [lower[chosen], upper[chosen]])
    slopes = l1[chosen]
    if side.any():
        push = np.maximum(-data.falling, data.rising) @ abs(data.X) + l1
        walls = 2 * (push[chosen] + l2[chosen] * np.abs(kinks)) + sizes[chosen]
        slopes = np.where(side == 0, slopes, walls)
    count, slopes = len(chosen), slopes / sizes[chosen]
    X = scipy.sparse.csr_array((sizes[chosen], chosen, np.arange(count + 1)), (count, len(l1)))
    X = X.toarray() if isinstance(data.X, np.ndarray) else X
    limits = -slopes * (side <= 0), slopes * (side >= 0)
    return Terms(X, kinks * sizes[chosen], *limits, np.zeros(count)), chosen, kinks
