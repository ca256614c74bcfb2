"""Epochs of mini-batches under any update rule."""

from typing import NamedTuple

from gdfast.arrays import Array
from gdfast.jit.formulas import Compiled
from gdfast.jit.policy import inline, inline_reduction, kernel
from gdfast.jit.simd import get, put
from gdfast.kernels.fused import LOSS, Data, add_block
from gdfast.kernels.selection import Listed
from gdfast.kernels.update import Update, apply_update


class Stretch(NamedTuple):
    """Work for one call of an epoch kernel: several short epochs, or a part of a long one."""

    rows: Listed  # The epochs' rows, one epoch after another.
    batch_size: int
    rates: Array  # [epoch, batch]
    steps_done: int
    mean_weight: float
    #: Out: for each epoch, the sum over its rows of the objective as they met it.
    objectives: Array
    #: Out: the parameters after each epoch.
    thetas: Array


@inline_reduction
def norms(theta: Array, n_columns: int) -> tuple[float, float]:
    """The L1 norm and the squared L2 norm of all coefficients."""
    absolute = square = 0.0
    for c in range(theta.shape[0]):
        for j in range(n_columns):
            value = get(theta[c], j)
            absolute += abs(value)
            square += value * value
    return absolute, square


@inline
def record_epoch(stretch: Stretch, epoch: int, objective: float, theta: Array) -> None:
    stretch.objectives[epoch] = objective
    for j in range(theta.size):
        put(stretch.thetas[epoch], j, get(theta, j))


@kernel
def mini_batch_epochs(
    data: Data,
    stretch: Stretch,
    loss: Compiled,
    update: Update,
    theta: Array,
    state: Array,
    block: Array,
    gradient: Array,
    totals: Array,
) -> None:
    n_epochs, n_batches = stretch.rates.shape
    length = stretch.rows.rows.size // n_epochs
    for epoch in range(n_epochs):
        totals[LOSS] = penalty = 0.0
        for batch in range(n_batches):
            start = epoch * length + batch * stretch.batch_size
            stop = min(start + stretch.batch_size, (epoch + 1) * length)
            first = start
            while first < stop:
                count = min(block.shape[2], stop - first)
                add_block(data, stretch.rows, first, count, loss, theta, block, gradient, totals)
                first += count
            if update.l1 > 0.0 or update.l2 > 0.0:
                absolute, square = norms(theta, data.X.n_columns)
                penalty += (stop - start) * (update.l1 * absolute + 0.5 * update.l2 * square)
            step = stretch.steps_done + epoch * n_batches + batch + 1
            weight = (stop - start) * stretch.mean_weight
            apply_update(update, theta, gradient, state, step, stretch.rates[epoch, batch], weight)
        record_epoch(stretch, epoch, totals[LOSS] / stretch.mean_weight + penalty, theta)
