"""Rows in a GPU's memory, as the solvers see them."""

from collections.abc import Callable, Iterator
from functools import cached_property, reduce
from typing import TypeVar

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.costs import DENSE
from gdfast.backends.cuda import steps
from gdfast.backends.cuda.blocks import ceil_div
from gdfast.backends.cuda.data import Data, Span
from gdfast.backends.cuda.formulas import constants
from gdfast.backends.cuda.matrix import CudaMatrix, stretches
from gdfast.backends.cuda.passes import Pass
from gdfast.backends.descent import Descent, Epochs
from gdfast.backends.matrices import host_matrix
from gdfast.backends.responses import Responses
from gdfast.backends.rows import HostRows, Rows, spread
from gdfast.backends.sums import MomentsRequest, Sums
from gdfast.kernels.shuffle import draw_slides
from gdfast.losses import BaseLoss

T = TypeVar("T")


class CudaRows(Rows):
    """The responses' `y` lies beside X. `n_threads` is for the samples on the host."""

    costs = DENSE._replace(pass_overhead=1e6)  # A few launches from Python, and a copy each way.

    def __init__(self, matrix: CudaMatrix, responses: Responses, n_threads: int) -> None:
        self.matrix, self.responses, self.n_threads = matrix, responses, n_threads
        self.gpu, self.targets = matrix.gpu, CudaMatrix(matrix.gpu, responses.y)
        self.n_columns, self.n_targets = matrix.n_columns, self.targets.n_columns
        self.dtype, self.weights = matrix.X.dtype, responses.summary
        weights = np.ones(1) if responses.weights is None else responses.weights
        self.data = Data(matrix.X, responses.y, self.gpu.upload(weights))

    def sums(self, loss: BaseLoss, theta: Array, request: MomentsRequest | None = None) -> Sums:
        if request is not None and request.budget:  # Seldom wanted of more rows than a sample.
            return reduce(Sums.plus, self.map(lambda part: part.sums(loss, theta, request)))
        self.count_passes()
        with self.gpu.active():
            work = Pass(self.matrix, self.data, loss, theta, request)
            work.run(self.matrix.all_rows())
            return work.result()

    def sample(self, count: int) -> HostRows:
        return self._download(spread(self.weights.n_rows, count))

    def map(self, task: Callable[[HostRows], T]) -> list[T]:
        self.count_passes()
        return [task(part) for part in self.in_order()]

    def in_order(self) -> Iterator[HostRows]:
        n_rows, length = self.weights.n_rows, max(self.largest_sample(), 1)
        for start in range(0, n_rows, length):
            yield self._download(np.arange(start, min(start + length, n_rows)))

    def _download(self, rows: Array) -> HostRows:
        """The rows at these positions among those of positive weight."""
        rows = self.responses.among_weighted(rows)
        with self.gpu.active():
            X, y = self.matrix.take(rows), self.targets.take(rows)
        weights = None if self.responses.weights is None else self.responses.weights[rows]
        y = y.astype(np.result_type(X, y), copy=False)
        return HostRows(host_matrix(X, self.n_threads), Responses(y, weights))

    def check_finite(self) -> None:
        with self.gpu.active():
            self.matrix.check_finite("X")
            self.targets.check_finite("y")

    def epochs(self, descent: Descent, limit: int) -> Epochs:
        if descent.batch_size == 1:
            raise ValueError(
                "per-sample SGD has no GPU path, because each step waits for the one before: "
                'use a large batch_size, or device="cpu"'
            )
        if descent.batch_size is None or descent.is_batch_descent(self.weights):
            return super().epochs(descent, limit)
        self.count_passes()
        with self.gpu.active():
            return self._mini_batch_epoch(descent, descent.batch_size)

    def _mini_batch_epoch(self, descent: Descent, batch_size: int) -> Epochs:
        """Every batch is queued before the host waits for any."""
        gpu, n_outputs, n_rows = self.gpu, len(descent.theta), self.weights.n_rows
        work = Pass(self.matrix, self.data, descent.loss, descent.theta)
        state, objectives = gpu.put("state", descent.state), gpu.put("met", np.zeros(n_outputs))
        common = (self._update(descent), work.theta, state, objectives, work.sums)
        take_step = steps.take_step(type(descent.optimizer))
        rates = descent.rates(1, ceil_div(n_rows, batch_size))[0].tolist()
        for batch, rate in zip(stretches(self._order(descent), batch_size), rates, strict=True):
            descent.steps_done += 1
            work.run(batch)
            take_step(gpu.blocks_for(n_outputs, 1), *common, batch.length, descent.steps_done, rate)
        descent.theta[:], descent.state[:] = work.theta.copy_to_host(), state.copy_to_host()
        descent.epochs_done += 1
        objective = objectives.copy_to_host().sum() / n_rows
        return Epochs(np.array([objective]), descent.theta[None].copy())

    def _update(self, descent: Descent) -> steps.Update:
        update = descent.update
        return steps.Update(
            constants(descent.optimizer),
            float(update.l1),
            float(update.l2),
            bool(update.fit_intercept),
            self.gpu.put(
                "center", update.center if update.center.size else np.zeros(self.n_columns)
            ),
            self.gpu.put("inverse scale", update.inverse_scale),
            descent.mean_weight(self.weights),
        )

    def _order(self, descent: Descent) -> Span:
        n_rows = self.weights.n_rows
        if descent.rng is None:
            return self._visited
        slides = self.gpu.put("slides", draw_slides(descent.rng, n_rows, 1))
        order = self.gpu.scratch("order", n_rows, dtype=np.int64)
        steps.shuffle_rows(self.gpu.blocks_for(n_rows), slides, self._visited, order)
        return Span(order, True, 0, n_rows)

    @cached_property
    def _visited(self) -> Span:
        if self.responses.weighted_rows is None:
            return self.matrix.all_rows()
        return Span(self.gpu.upload(self.responses.weighted_rows), True, 0, self.weights.n_rows)
