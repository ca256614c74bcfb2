"""Rows in this process's memory, passed over by CPU threads."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.base import (
    COPY_BYTES,
    Moments,
    MomentsRequest,
    Rows,
    Sums,
    Weights,
    spread_positions,
)
from gdfast.backends.descent import Descent, Epochs
from gdfast.backends.host_epochs import EpochRunner
from gdfast.backends.matrix import HostMatrix, check_finite, pad_columns, stack_rows
from gdfast.backends.threads import fold
from gdfast.jit.simd import padded
from gdfast.kernels import curvature
from gdfast.kernels.block import (
    SCORE,
    TARGET,
    WEIGHT,
    compile_curvatures,
    compile_slopes,
    differentiate,
    new_block,
)
from gdfast.kernels.dense import RowMajor
from gdfast.kernels.fused import LOSS, SQUARED_SLOPE, Data, fused_pass
from gdfast.kernels.selection import Consecutive, Listed
from gdfast.losses import BaseLoss, SquaredError

T = TypeVar("T")

_GRAM_BLOCK = 128  # Rows that each visit to a tile of the Gram matrix must serve.
_CALL_CYCLES = 3e8  # Ctrl-C is noticed between calls.
_PARTIAL_SUM_BYTES = 512 << 20  # For all threads together.


class RowArrays(NamedTuple):
    """Some rows as plain arrays, which can travel between processes."""

    X: Any
    y: Array
    sample_weight: Array | None


class HostRows(Rows):
    """`y` is a C-contiguous float [row, target]; `sample_weight` is float64, or None."""

    def __init__(self, matrix: HostMatrix, y: Array, sample_weight: Array | None) -> None:
        self.matrix, self.y, self.sample_weight = matrix, y, sample_weight
        self.n_columns, self.n_targets = matrix.n_columns, y.shape[1]
        self.dtype = matrix.X.dtype
        self.sparse_entries = matrix.row_entries if matrix.is_sparse else None
        self.weights = Weights.of(sample_weight, matrix.n_rows)
        self.data = Data(matrix.layout, y, np.empty(0) if sample_weight is None else sample_weight)

    @classmethod
    def stacked(cls, parts: Iterable[RowArrays], n_threads: int) -> "HostRows":
        matrices, y, weights = zip(*parts, strict=True)
        sample_weight = None if weights[0] is None else np.concatenate(weights)
        return cls(HostMatrix(stack_rows(matrices), n_threads), np.concatenate(y), sample_weight)

    @property
    def row_weights(self) -> Array:
        return np.ones(len(self.y)) if self.sample_weight is None else self.sample_weight

    @cached_property
    def weighted_rows(self) -> Array | None:
        """The rows of positive weight, unless that is all of them."""
        everyone = self.weights.n_rows == self.matrix.n_rows
        return None if everyone else np.flatnonzero(self.data.weights)

    def sums(self, loss: BaseLoss, theta: Array, request: MomentsRequest | None = None) -> Sums:
        self.n_passes += 1
        if request is None:
            return self.sums_over(None, loss, theta)
        return self._sums_with_moments(loss, theta, request)

    def sums_over(self, rows: Array | None, loss: BaseLoss, theta: Array) -> Sums:
        """The fused pass over the listed rows, or over all."""
        slopes, padded_theta = compile_slopes(loss), pad_columns(theta)
        n_rows = self.matrix.n_rows if rows is None else len(rows)
        length = self.matrix.block_length(len(theta), in_quarters=rows is None)

        def task(start: int, stop: int, totals: Array, gradient: Array) -> None:
            block = new_block(len(theta), length)
            for run in (
                self.matrix.runs(start, stop) if rows is None else [(Listed(rows), start, stop)]
            ):
                fused_pass(self.data, *run, slopes, padded_theta, block, gradient, totals)

        cycles = self.matrix.row_cycles(len(theta))
        totals, gradient = self._add_up(task, n_rows, cycles, [(2,), padded_theta.shape])
        return self._as_sums(totals, gradient)

    def sample(self, count: int) -> "HostRows":
        if count >= self.weights.n_rows and self.weighted_rows is None:
            return self
        rows = spread_positions(self.weights.n_rows, count)
        return self.take(rows if self.weighted_rows is None else self.weighted_rows[rows])

    def thinned(self, count: int) -> "HostRows":
        stride = self.matrix.n_rows // count
        if stride < 4 or self.weighted_rows is not None or not isinstance(self.data.X, RowMajor):
            return self.sample(count)
        rows = slice(0, stride * count, stride)
        weights = None if self.sample_weight is None else self.sample_weight[rows].copy()
        matrix = HostMatrix(self.matrix.X[rows], self.matrix.n_threads)
        return HostRows(matrix, self.y[rows].copy(), weights)

    def take(self, rows: Array) -> "HostRows":
        """A copy of some rows."""
        X, y, weights = self.arrays(rows)
        return HostRows(HostMatrix(X, self.matrix.n_threads), y, weights)

    def arrays(self, rows: Array) -> RowArrays:
        weights = None if self.sample_weight is None else self.sample_weight[rows]
        return RowArrays(self.matrix.take(rows), self.y.take(rows, axis=0), weights)

    def map(self, task: Callable[["HostRows"], T]) -> list[T]:
        self.n_passes += 1
        return [task(self)]

    def pieces(self) -> Iterator["HostRows"]:
        length = max(self.largest_sample() // 32, 1)
        for start in range(0, self.matrix.n_rows, length):
            yield self.take(np.arange(start, min(start + length, self.matrix.n_rows)))

    def pointwise(self, loss: BaseLoss, theta: Array, budget: float = 0.0) -> Array:
        """All rows as one block (see `kernels.block`), so for small samples only."""
        return self.at_scores(loss, self.matrix.scores(theta).T, budget)

    def at_scores(self, loss: BaseLoss, scores: Array, budget: float = 0.0) -> Array:
        """`pointwise`, for any scores[output, row]."""
        count = self.matrix.n_rows
        block = new_block(len(scores), count)
        block[SCORE, :, :count] = scores
        block[TARGET, : self.n_targets, :count] = self.y.T
        block[WEIGHT, :, :count] = 1.0 if self.sample_weight is None else self.sample_weight
        differentiate(compile_slopes(loss), compile_curvatures(loss), block, count, float(budget))
        return block[:, :, :count]

    def transposed_product(self, factors: Array) -> Array:
        """The unweighted sums of factors[output, row] times (x, 1), as [output, column + 1]."""
        rows = HostRows(self.matrix, np.ascontiguousarray(-factors.T), None)
        zeros = np.zeros((len(factors), self.n_columns + 1))
        return rows.sums(SquaredError(), zeros).gradient  # At zero, each slope is -y.

    def select_columns(self, columns: Array) -> "HostRows | None":
        X = self.matrix.X
        if self.matrix.is_sparse:
            size = 12 * np.bincount(X.indices[: X.nnz], minlength=self.n_columns)[columns].sum()
        else:
            size = len(X) * len(columns) * X.itemsize
        if size > COPY_BYTES:
            return None
        # `take` is the faster, but would first copy all of X into C order.
        selected = (
            X[:, columns]
            if self.matrix.is_sparse or not X.flags.c_contiguous
            else X.take(columns, 1)
        )
        return HostRows(HostMatrix(selected, self.matrix.n_threads), self.y, self.sample_weight)

    def select_target(self, target: int) -> "HostRows":
        return HostRows(self.matrix, self.y[:, target, None].copy(), self.sample_weight)

    def check_finite(self) -> None:
        self.matrix.check_finite()
        check_finite("y", self.y)

    def epochs(self, descent: Descent, limit: int) -> Epochs:
        runner = EpochRunner(self, descent)
        if runner.is_threaded_batch_descent:
            return super().epochs(descent, limit)
        return runner.run(limit)

    def _sums_with_moments(self, loss: BaseLoss, theta: Array, request: MomentsRequest) -> Sums:
        n, n_pairs, matrix = self.n_columns, len(request.pairs), self.matrix
        tiled, width = padded(n), padded(n + 1)
        slopes, curvatures = compile_slopes(loss), compile_curvatures(loss)
        padded_theta, center = pad_columns(theta), pad_columns(request.center, width)
        rows, length = Consecutive(matrix.n_rows), matrix.block_length(len(theta))
        if request.full:
            length = padded(min(_GRAM_BLOCK, matrix.n_rows))

        def task(start: int, stop: int, totals: Array, gradient: Array, *sums: Array) -> None:
            block = new_block(len(theta), length)
            moments = curvature.Moments(
                curvatures,
                float(request.damping),
                float(request.budget),
                request.pairs,
                center,
                sums[0],
                sums[1],
                np.zeros(length),
            )
            common = (self.data, rows, start, stop, slopes, padded_theta, block, gradient, totals)
            if matrix.is_sparse:
                row = curvature.SparseRow(
                    np.flatnonzero(center), np.full(n, -1), np.empty(n, np.int64), np.empty(n)
                )
                curvature.sparse_curvature_pass(*common, moments, row)
            else:
                curvature.dense_curvature_pass(*common, moments, curvature.new_panels(n, length))

        cycles = matrix.row_cycles(len(theta) + n_pairs)
        if request.full:
            cycles += n_pairs * matrix.row_entries**2 * (1.5 if matrix.is_sparse else 0.08)
        second_shape = (n_pairs, tiled if request.full else 1, tiled)
        totals, gradient, first, second = self._add_up(
            task, matrix.n_rows, cycles, [(2,), padded_theta.shape, (n_pairs, width), second_shape]
        )
        second = second[:, :n, :n] if request.full else second[:, 0, :n]
        return self._as_sums(totals, gradient, Moments(first[:, : n + 1], second))

    def _add_up(
        self, task: Callable[..., None], n_rows: int, row_cycles: float, shapes: list[Any]
    ) -> list[Array]:
        """Run `task(start, stop, *sums)` on threads, each part with zeroed sums of its own."""

        def part(start: int, stop: int) -> list[Array]:
            sums = [np.zeros(shape) for shape in shapes]
            length = max(int(_CALL_CYCLES / row_cycles), _GRAM_BLOCK)
            for first in range(start, stop, length):
                task(first, min(first + length, stop), *sums)
            return sums

        def combine(totals: list[Array], sums: list[Array]) -> list[Array]:
            with np.errstate(all="ignore"):
                return list(map(operator.iadd, totals, sums))

        size = sum(map(math.prod, shapes))
        n_threads = min(self.matrix.n_threads, max(_PARTIAL_SUM_BYTES // (8 * size), 2))
        n_parts = self.matrix.n_parts(n_rows * row_cycles, cycles_per_part=3.0 * size)
        return fold(part, n_rows, n_parts, n_threads, combine)

    def _as_sums(self, totals: Array, gradient: Array, moments: Moments | None = None) -> Sums:
        gradient = np.ascontiguousarray(gradient[:, : self.n_columns + 1])
        return Sums(float(totals[LOSS]), float(totals[SQUARED_SLOPE]), gradient, moments)
