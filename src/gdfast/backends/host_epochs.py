"""Explicit-step epochs on the CPU: which kernel runs them, and in what pieces.

Steps follow one another, but fetching their rows need not wait. So a long epoch is cut into
stretches, and while one thread steps through a stretch the others gather the next.
"""

import math

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.descent import Descent, Epochs
from gdfast.backends.matrices import DenseMatrix, Matrix, host_matrix, pad_columns
from gdfast.backends.matrices.products import Multiplier
from gdfast.backends.passes import fused_sums
from gdfast.backends.responses import Responses, Weights
from gdfast.backends.threads import fold
from gdfast.jit.simd import padded
from gdfast.kernels.block import compile_single_slope, compile_slopes, new_block
from gdfast.kernels.dense import ColumnMajor, RowMajor
from gdfast.kernels.fused import Data, Evaluation
from gdfast.kernels.gather import gather_rows
from gdfast.kernels.mini_batch import Stretch, Team, mini_batch_epochs
from gdfast.kernels.per_sample import ManyScores, OneScore, plain_epochs
from gdfast.kernels.selection import Listed
from gdfast.optimizers import GD

_STRETCH_CYCLES = 3e7  # Ctrl-C is noticed between stretches.
_STRETCH_BYTES = 6 << 20  # Two stretches stay in the cache that the threads share.
_THREADED_BATCH_CYCLES = 1e7
_WAKING_CYCLES = 5e5
_PART_CYCLES = 3000  # Threads that meet more often than this mostly wait for each other.
_MISS_CYCLES, _ORDER_CYCLES = 80, 15
_GATHER_PARTS = 5
_MOST_BATCH_PARTS = 16
_MOST_RECORDED = 1 << 20  # Parameters, over all the epochs of one call.
_TILED_ROWS = 16
_SHORT_ROW_BYTES = 160


class EpochRunner:
    """`weights` are those of the whole data set, whose mean scales the steps."""

    def __init__(
        self, matrix: Matrix, responses: Responses, descent: Descent, weights: Weights
    ) -> None:
        self.matrix, self.responses, self.descent = matrix, responses, descent
        self.data = responses.beside(matrix.layout)
        self.order = descent.row_order(responses)
        self.n_rows = self.order.n_rows
        self.batch_size = min(descent.batch_size or self.n_rows, self.n_rows)
        self.mean_weight = descent.mean_weight(weights)
        self.row_cycles = self.matrix.row_cycles(len(descent.theta))
        self.plain = self._is_plain()
        least = 2 * _WAKING_CYCLES if self.batch_size == self.n_rows else _THREADED_BATCH_CYCLES
        self.threaded = not self.plain and self.batch_size * self.row_cycles > least
        self.by_column = isinstance(self.matrix.layout, ColumnMajor)
        self.row_bytes = self.matrix.row_entries * self.matrix.X.dtype.itemsize
        # Short rows wait on memory's latency, of which each thread can hide only so much.
        scattered = descent.rng is not None and not self.matrix.is_sparse
        cycles = self.batch_size * (self.row_cycles + _MISS_CYCLES * scattered)
        shares = cycles / (_PART_CYCLES + 3 * descent.theta.size)
        n_parts = 1 if self.plain or shares < 2 else 2 ** (1 + int(math.log(shares / 2, 8)))
        self.batch_parts = min(n_parts, _MOST_BATCH_PARTS)
        short = self.row_bytes <= _SHORT_ROW_BYTES and self.batch_parts == 1
        self.gathers = self.by_column or (scattered and short)

    def run(self, limit: int) -> Epochs:
        """Run one long epoch in stretches, or up to `limit` short ones at once."""
        descent, length = self.descent, self._stretch_length()
        n_epochs = max(min(length // self.n_rows, limit, _MOST_RECORDED // descent.theta.size), 1)
        n_epochs = 1 if self.threaded else n_epochs
        if self.batch_size < self.n_rows:
            self.order = self.order.shuffled(descent.rng, n_epochs)

        if self.threaded or length < self.n_rows:
            return descent.end_epoch(self._long_epoch(length) / self.n_rows)
        matrix = self._copied(np.arange(self.matrix.n_rows)) if self.by_column else self.matrix
        data = self.responses.beside(matrix.layout)
        objectives, thetas = self._step_through(data, self._order(0, self.n_rows, n_epochs))
        descent.epochs_done += n_epochs
        return Epochs(objectives / self.n_rows, thetas)

    def _long_epoch(self, length: int) -> float:
        """The sum over the rows of the objective as they met it."""
        if self.threaded:
            return sum(map(self._threaded_batch, range(0, self.n_rows, self.batch_size)))
        if self.gathers:
            return self._gathered_stretches(length)
        orders = (self._order(start, start + length) for start in range(0, self.n_rows, length))
        return sum(self._step_through(self.data, order).objectives[0] for order in orders)

    def _is_plain(self) -> bool:
        """Whether to add rows straight to the parameters, without a pass over all of those."""
        descent = self.descent
        if type(descent.optimizer) is not GD or descent.standardization is not None:
            return False
        if descent.penalty.is_vector:  # One lazy factor cannot shrink the columns differently.
            return False
        few_entries = self.batch_size * self.matrix.row_entries < self.matrix.n_columns
        partial = self.batch_size < self.n_rows
        return descent.batch_size == 1 or (few_entries and partial and descent.penalty.l1 == 0)

    def _stretch_length(self) -> int:
        size = self.descent.theta.size
        row_cycles = self.row_cycles + (0 if self.plain else 5 * size / self.batch_size)
        row_bytes = 24 + self.row_bytes * self.gathers
        length = min(_STRETCH_CYCLES / row_cycles, _STRETCH_BYTES / row_bytes)
        # A stretch also copies the parameters a few times, which must not outweigh its rows.
        length = max(length, 100 * size / row_cycles)
        return max(int(length) // self.batch_size, 1) * self.batch_size

    def _order(self, start: int, stop: int, n_epochs: int = 1) -> Array:
        """order[epoch, i], the rows at positions `start` to `stop`."""
        alone = n_epochs > 1 or self.gathers  # Gathering is already spread over the threads.
        n_parts = 1 if alone else self.matrix.n_parts(_ORDER_CYCLES * (stop - start))
        return self.order.rows(start, stop, n_epochs, (n_parts, self.matrix.n_threads))

    def _threaded_batch(self, start: int) -> float:
        descent, matrix, responses = self.descent, self.matrix, self.responses
        count = min(self.batch_size, self.n_rows - start)
        batch = None if count == self.n_rows else self._order(start, start + count)[0]
        if self.by_column and batch is not None:
            batch.sort()
            matrix, responses, batch = self._copied(batch), responses.take(batch), None
        sums = fused_sums(matrix, responses, descent.loss, descent.theta, batch)
        return count * descent.step(sums, count * self.mean_weight)

    def _copied(self, rows: Array) -> Matrix:
        return host_matrix(self.matrix.take(rows), self.matrix.n_threads)

    def _gathered_stretches(self, length: int) -> float:
        n, dtype = self.matrix.n_columns, self.matrix.dtype
        current, upcoming = (
            self.responses.empty(length).beside(RowMajor(np.empty(length * n, dtype), n, n))
            for _ in range(2)
        )
        in_turn, objectives = np.arange(length)[None], np.zeros(1)
        part_length = math.ceil(length / _GATHER_PARTS)

        def task(part: int, _: int) -> None:
            if part == 0 and start > 0:
                count = min(length, self.n_rows - (start - length))
                objectives[:] += self._step_through(current, in_turn[:, :count]).objectives
            elif part > 0:
                first = (part - 1) * part_length
                stop = min(first + part_length, length, self.n_rows - start)
                if first < stop:
                    self._gather(self._order(start + first, start + stop)[0], upcoming, first)

        for start in range(0, self.n_rows + length, length):  # noqa: B007
            fold(task, _GATHER_PARTS + 1, _GATHER_PARTS + 1, self.matrix.n_threads)
            current, upcoming = upcoming, current
        return float(objectives[0])

    def _gather(self, order: Array, into: Data, first: int) -> None:
        place = slice(first, first + len(order))
        assert isinstance(self.matrix, DenseMatrix)
        self.matrix.gather(order, into.X.values.reshape(len(into.y), -1)[place])
        for source, copy in zip(self.data[1:], into[1:], strict=True):
            if source.size:
                table = copy.reshape(len(copy), -1)
                gather_rows(source.ravel(), table.shape[1], 1, order, table[place])

    def _step_through(self, data: Data, order: Array) -> Epochs:
        descent, batch_size = self.descent, self.batch_size
        n_epochs, width = len(order), descent.theta.shape[1]
        rates = descent.rates(n_epochs, -(-order.shape[1] // batch_size))
        theta = pad_columns(descent.theta)
        stretch = Stretch(
            Listed(order.ravel()),
            order.size,
            batch_size,
            rates,
            descent.steps_done,
            self.mean_weight,
            np.empty(n_epochs),
            np.empty((n_epochs, *theta.shape)),
        )
        if self.plain:
            step = descent.plain_step()
            plain_epochs(data, stretch, self._plain_batch(), step, theta)
            descent.iterate_sum[:] = step.iterate_sum[:, :width]
            descent.l1_paid[:] = step.l1_paid[:, :width]
        else:
            self._share_batches(data, stretch, theta)
        descent.theta[:] = theta[:, :width]
        descent.steps_done += rates.size
        return Epochs(stretch.objectives, stretch.thetas[:, :, :width])

    def _share_batches(self, data: Data, stretch: Stretch, theta: Array) -> None:
        descent, n_parts = self.descent, self.batch_parts
        worth_waking = stretch.n_rows * self.row_cycles > _WAKING_CYCLES and not self.gathers
        n_threads = min(self.matrix.n_threads, n_parts) if worth_waking else 1
        team, slopes = Team.of(n_threads, n_parts, theta), compile_slopes(descent.loss)
        # Updates need the parameters by output, and a few rows would not fill a tile.
        part_length = padded(-(-self.batch_size // n_parts))
        tiled = not self.matrix.is_sparse and part_length >= _TILED_ROWS
        multiplier = (self.matrix.multiplier if tiled else Multiplier)(descent.theta)
        length = min(part_length, self.matrix.block_length(multiplier))

        def task(thread: int, _: int) -> None:
            sums = team.gradients[0], team.totals[0], multiplier.products(length)
            evaluation = Evaluation(data, slopes, theta, new_block(len(theta), length), *sums)
            mini_batch_epochs(evaluation, stretch, descent.update, descent.state, team, thread)

        fold(task, n_threads, n_threads, n_threads)

    def _plain_batch(self) -> OneScore | ManyScores:
        loss, n_outputs = self.descent.loss, len(self.descent.theta)
        if n_outputs == self.batch_size == 1:
            return OneScore(compile_single_slope(loss), np.empty(1))
        return ManyScores(compile_slopes(loss), new_block(n_outputs, self.batch_size))
