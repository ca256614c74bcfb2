"""Epochs of mini-batches under any update rule."""

from typing import NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.jit.atomics import acquire, advance, release
from gdfast.jit.policy import inline, inline_reduction, kernel
from gdfast.jit.simd import get, put
from gdfast.kernels.fused import LOSS, Evaluation, add_block
from gdfast.kernels.selection import Listed
from gdfast.kernels.update import Update, apply_update

_LINE = 16  # Entries that keep two threads' counters off one pair of cache lines.
_TAKEN, _DONE = range(2)
_MOST_SPINS = 2_000_000  # About a millisecond of spinning.


class Stretch(NamedTuple):
    """Work for one call of an epoch kernel: several short epochs, or a part of a long one."""

    rows: Listed  # The epochs' rows, one epoch after another.
    n_rows: int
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


@inline_reduction
def _penalty_value(penalty: Array, theta: Array, n_columns: int) -> float:
    """For `Update.penalty`."""
    l1, l2, total = penalty[0], penalty[1], 0.0
    if l1.size > 1:
        for c in range(theta.shape[0]):
            for j in range(n_columns):
                size = abs(get(theta[c], j))
                total += size * (get(l1, j) + 0.5 * get(l2, j) * size)
    elif l1[0] > 0.0 or l2[0] > 0.0:
        absolute, square = norms(theta, n_columns)
        total = l1[0] * absolute + 0.5 * l2[0] * square
    return total


@inline
def record_epoch(stretch: Stretch, epoch: int, objective: float, theta: Array) -> None:
    stretch.objectives[epoch] = objective
    for j in range(theta.size):
        put(stretch.thetas[epoch], j, get(theta, j))


class Team(NamedTuple):
    """What the threads that share each batch have in common.

    A batch is cut into fixed parts with sums of their own, so the result does not depend on who
    adds up which. Threads take their own parts first, and the leader then takes any that are left:
    it never waits for a helper that has not started.
    """

    n_threads: int
    gradients: Array  # [part, output, column]
    totals: Array  # [part, a cache line]
    #: [part, a cache line], then the leader's line. Entries are numbers of batches, from 1.
    flags: Array

    @classmethod
    def of(cls, n_threads: int, n_parts: int, theta: Array) -> "Team":
        flags = np.zeros((n_parts + 1, _LINE), np.int64)
        return cls(n_threads, np.zeros((n_parts, *theta.shape)), np.zeros((n_parts, _LINE)), flags)


@inline
def _batch_span(stretch: Stretch, number: int) -> tuple[int, int]:
    n_epochs, n_batches = stretch.rates.shape
    length, epoch = stretch.n_rows // n_epochs, (number - 1) // n_batches if n_epochs > 1 else 0
    start = epoch * length + (number - 1 - epoch * n_batches) * stretch.batch_size
    return start, min(start + stretch.batch_size, (epoch + 1) * length)


@inline
def _next_batch(team: Team, last: int, leads: bool) -> int:
    """The leader opens it and helpers wait for it. Zero if the leader is held up."""
    opened = len(team.totals) * _LINE
    if leads:
        release(team.flags, opened, last + 1)
        return last + 1
    for _ in range(_MOST_SPINS):
        number = acquire(team.flags, opened)
        if number != last:
            return number
    return 0


@kernel
def mini_batch_epochs(
    evaluation: Evaluation, stretch: Stretch, update: Update, state: Array, team: Team, thread: int
) -> None:
    """Thread 0 leads: it opens each batch, and updates the parameters once all parts are in.

    Each part's sums stand in for the evaluation's own.
    """
    data, loss, theta, block, _, _, products = evaluation
    n_parts, n_batches, leads = len(team.totals), stretch.rates.shape[1], thread == 0
    own_start, own_stop = (
        thread * n_parts // team.n_threads,
        (thread + 1) * n_parts // team.n_threads,
    )
    number, epoch, objective = 0, 0, 0.0
    while number < stretch.rates.size:
        number = _next_batch(team, number, leads)
        if number == 0:
            return
        start, stop = _batch_span(stretch, number)
        part_length = (stop - start + 4 * n_parts - 1) // (4 * n_parts) * 4

        for part in range(own_start, n_parts if leads else own_stop):
            if n_parts > 1 and not advance(team.flags, part * _LINE + _TAKEN, number):
                continue
            first = start + part * part_length
            end = min(first + part_length, stop)
            while first < end:
                count = min(block.shape[2], end - first)
                # After its own last rows of this batch, a thread goes on to its first of the next.
                moves_on = part == own_stop - 1 and first + count == end
                skip = stop - end + own_start * part_length if moves_on else 0
                rows = Listed(stretch.rows.rows, skip + count - block.shape[2])
                sums = (team.gradients[part], team.totals[part], products)
                add_block(Evaluation(data, loss, theta, block, *sums), rows, first, count)
                first += count
            release(team.flags, part * _LINE + _DONE, number)
        if not leads:
            continue

        gradient = team.gradients[0]
        for part in range(n_parts):
            while acquire(team.flags, part * _LINE + _DONE) != number:
                pass
            objective += team.totals[part, LOSS] / stretch.mean_weight
            team.totals[part, LOSS] = 0.0
            for j in range(gradient.size if part else 0):
                put(gradient, j, get(gradient, j) + get(team.gradients[part], j))
                put(team.gradients[part], j, 0.0)
        objective += (stop - start) * _penalty_value(update.penalty, theta, data.X.n_columns)
        rate, weight = get(stretch.rates, number - 1), (stop - start) * stretch.mean_weight
        apply_update(update, theta, gradient, state, stretch.steps_done + number, rate, weight)
        if number == (epoch + 1) * n_batches:
            record_epoch(stretch, epoch, objective, theta)
            epoch, objective = epoch + 1, 0.0
