"""Explicit-step epochs on the CPU: which kernel runs them, and in what pieces."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.descent import Descent, Epochs, ScikitLearnVariant
from gdfast.backends.matrix import pad_columns
from gdfast.jit.simd import padded
from gdfast.kernels.block import compile_slopes, new_block
from gdfast.kernels.dense import ColumnMajor, RowMajor
from gdfast.kernels.fused import Data
from gdfast.kernels.mini_batch import Stretch, mini_batch_epochs
from gdfast.kernels.per_sample import PlainStep, plain_epochs
from gdfast.kernels.selection import Listed
from gdfast.kernels.shuffle import draw_slides, fill_order
from gdfast.optimizers import GD

if TYPE_CHECKING:
    from gdfast.backends.host import HostRows

_STRETCH_CYCLES = 3e7  # Ctrl-C is noticed between stretches.
_STRETCH_ROWS = 1 << 16  # Their order and rates stay in cache.
_THREADED_BATCH_CYCLES = 6e5


def is_threaded_batch_descent(rows: "HostRows", descent: Descent) -> bool:
    n_rows = rows.weights.n_rows
    whole = descent.variant is None and (descent.batch_size or n_rows) >= n_rows
    return whole and _deserves_threads(rows, descent, n_rows)


def run(rows: "HostRows", descent: Descent, limit: int) -> Epochs:
    """Run one long epoch in pieces, or up to `limit` short ones at once."""
    visited = None if descent.variant else rows.weighted_rows
    n_rows = rows.matrix.n_rows if visited is None else len(visited)
    batch_size = min(descent.batch_size or n_rows, n_rows)
    plain = _is_plain(rows, descent, batch_size, n_rows)
    row_cycles = rows.matrix.row_cycles(len(descent.theta)) + 30
    if not plain:
        row_cycles += 5 * descent.theta.size / batch_size
    # A stretch also copies the parameters a few times, which must not outweigh its rows.
    cycles = max(_STRETCH_CYCLES, 100 * descent.theta.size)
    length = int(min(cycles / row_cycles, max(_STRETCH_ROWS, descent.theta.size)))
    length = max(length // batch_size, 1) * batch_size
    n_epochs = max(min(length // n_rows, limit, (1 << 20) // descent.theta.size), 1)

    shuffled = descent.rng is not None and batch_size < n_rows
    objectives = np.zeros(n_epochs)
    for order in _orders(descent.rng if shuffled else None, n_rows, n_epochs, length):
        order = order if visited is None else visited[order]
        if not plain and _deserves_threads(rows, descent, batch_size):
            piece = _threaded_batches(rows, descent, order[0], batch_size)
        else:
            piece = _compiled_batches(rows, descent, order, batch_size, plain)
        objectives += piece.objectives
    descent.epochs_done += n_epochs
    rows.n_passes += n_epochs
    return Epochs(objectives / n_rows, piece.thetas)


def _deserves_threads(rows: "HostRows", descent: Descent, batch_size: int) -> bool:
    return batch_size * rows.matrix.row_cycles(len(descent.theta)) >= _THREADED_BATCH_CYCLES


def _is_plain(rows: "HostRows", descent: Descent, batch_size: int, n_rows: int) -> bool:
    """Whether to add rows straight to the parameters, without a pass over all of those."""
    if type(descent.optimizer) is not GD or descent.standardization is not None:
        return False
    if batch_size == 1:
        return n_rows > 1 or descent.batch_size == 1
    few_entries = batch_size * rows.matrix.row_entries < rows.n_columns
    return few_entries and descent.penalty.l1 == 0 and batch_size < n_rows


def _orders(
    rng: np.random.Generator | None, n_rows: int, n_epochs: int, length: int
) -> Iterator[Array]:
    """Pieces order[epoch, position] of at most `length` positions."""
    slides = None if rng is None else draw_slides(rng, n_rows, n_epochs)
    for start in range(0, n_rows, length):
        order = np.empty((n_epochs, min(length, n_rows - start)), np.int64)
        if slides is None:
            order[:] = np.arange(start, start + order.shape[1])
        else:
            fill_order(slides, n_rows, start, order)
        yield order


def _mean_weight(rows: "HostRows", descent: Descent) -> float:
    return 1.0 if descent.variant else rows.weights.total / rows.weights.n_rows


def _threaded_batches(rows: "HostRows", descent: Descent, order: Array, batch_size: int) -> Epochs:
    objective, mean_weight = 0.0, _mean_weight(rows, descent)
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        source = rows
        if isinstance(rows.matrix.layout, ColumnMajor):
            source, batch = rows.take(np.sort(batch)), np.arange(len(batch))
        sums = source.sums_over(Listed(batch), len(batch), descent.loss, descent.theta)
        objective += sums.loss / mean_weight + len(batch) * descent.penalty.value(descent.theta)
        descent.step(sums.gradient, len(batch) * mean_weight)
    return Epochs(np.array([objective]), descent.theta[None].copy())


def _by_rows(rows: "HostRows", order: Array) -> tuple[Data, Listed]:
    """Column-major data is regrouped into rows, a stretch at a time."""
    layout, n = rows.matrix.layout, rows.n_columns
    if not isinstance(layout, ColumnMajor):
        return rows.data, Listed(order.ravel())
    if n == 1:
        return rows.data._replace(X=RowMajor(layout.values, 1, 1)), Listed(order.ravel())
    if len(order) > 1:
        return rows.take(np.arange(rows.matrix.n_rows)).data, Listed(order.ravel())
    ascending = np.argsort(order[0])
    positions = np.empty_like(ascending)
    positions[ascending] = np.arange(len(ascending))
    return rows.take(order[0, ascending]).data, Listed(positions)


def _compiled_batches(
    rows: "HostRows", descent: Descent, order: Array, batch_size: int, plain: bool
) -> Epochs:
    data, listed = _by_rows(rows, order)
    n_epochs, n_outputs, width = len(order), *descent.theta.shape
    rates = descent.rates(n_epochs, -(-order.shape[1] // batch_size))
    theta, slopes = pad_columns(descent.theta), compile_slopes(descent.loss)
    stretch = Stretch(
        listed,
        batch_size,
        rates,
        descent.steps_done,
        _mean_weight(rows, descent),
        np.empty(n_epochs),
        np.empty((n_epochs, *theta.shape)),
    )
    if plain:
        step = _plain_step(descent)
        plain_epochs(data, stretch, slopes, step, theta, new_block(n_outputs, batch_size))
        descent.iterate_sum[:] = step.iterate_sum[:, :width]
        descent.l1_paid[:] = step.l1_paid[:, :width]
    else:
        block = new_block(n_outputs, min(padded(batch_size), rows.matrix.block_length(n_outputs)))
        scratch = (block, np.zeros_like(theta), np.zeros(2))
        mini_batch_epochs(data, stretch, slopes, descent.update, theta, descent.state, *scratch)
    descent.theta[:] = theta[:, :width]
    descent.steps_done += rates.size
    return Epochs(stretch.objectives, stretch.thetas[:, :, :width])


def _plain_step(descent: Descent) -> PlainStep:
    variant = descent.variant or ScikitLearnVariant()
    return PlainStep(
        l1=descent.penalty.l1,
        l2=descent.penalty.l2,
        least_shrink=0.0 if descent.variant else -np.inf,
        intercept_rate=variant.intercept_rate * descent.fit_intercept,
        length_rule=variant.length_rule,
        weigh_objective=descent.variant is None,
        average_from=variant.average_from,
        iterate_sum=pad_columns(descent.iterate_sum),
        l1_paid=pad_columns(descent.l1_paid),
    )
