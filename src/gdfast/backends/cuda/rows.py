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
from gdfast.backends.matrices import host_matrix, pad_columns
from gdfast.backends.responses import Responses
from gdfast.backends.rows import HostRows, IndexedRows
from gdfast.backends.sums import MomentsRequest, Sums
from gdfast.kernels.shuffle import draw_round_keys
from gdfast.kernels.update import Update
from gdfast.losses import BaseLoss

T = TypeVar("T")


class CudaRows(IndexedRows):
    """The responses' `y` lies beside X. `n_threads` is for the samples on the host."""

    costs = DENSE._replace(pass_overhead=1e6)  # A few launches from Python, and a copy each way.

    def __init__(self, matrix: CudaMatrix, responses: Responses, n_threads: int) -> None:
        super().__init__(matrix, responses)
        self.gpu, self.n_threads = matrix.gpu, n_threads
        self.targets = CudaMatrix(matrix.gpu, responses.y)
        weights = np.ones(1) if responses.weights is None else responses.weights
        offset = 0.0 if responses.offset is None else self.gpu.upload(responses.offset)
        self.data = Data(matrix.X, responses.y, self.gpu.upload(weights), offset)

    def sums(
        self,
        loss: BaseLoss,
        theta: Array,
        request: MomentsRequest | None = None,
        coarse: bool = False,
    ) -> Sums:
        if request is not None and request.budget:  # Seldom wanted of more rows than a sample.
            return reduce(Sums.plus, self.map(lambda part: part.sums(loss, theta, request)))
        self.count_passes()
        with self.gpu.active():
            work = Pass(self.matrix, self.data, loss, theta, request)
            work.run(self.matrix.all_rows())
            return work.result()

    def map(self, task: Callable[[HostRows], T]) -> list[T]:
        self.count_passes()
        return [task(part) for part in self.in_order()]

    def in_order(self) -> Iterator[HostRows]:
        return map(self.take, self.responses.row_order.pieces(max(self.largest_sample(), 1)))

    def take(self, rows: Array) -> HostRows:
        with self.gpu.active():
            X, y = self.matrix.take(rows), self.targets.take(rows)
        on_host = self.responses.weights, self.responses.offset
        weights, offset = (None if each is None else each[rows] for each in on_host)
        y = y.astype(np.result_type(X, y), copy=False)
        return HostRows(host_matrix(X, self.n_threads), Responses(y, weights, offset))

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
        update, mean_weight = self._update(descent), descent.mean_weight(self.weights)
        common = (update, mean_weight, work.theta, state, objectives, work.sums)
        take_step = steps.take_step(type(descent.optimizer))
        rates = descent.rates(1, ceil_div(n_rows, batch_size))[0].tolist()
        for batch, rate in zip(stretches(self._order(descent), batch_size), rates, strict=True):
            descent.steps_done += 1
            work.run(batch)
            take_step(gpu.blocks_for(n_outputs, 1), *common, batch.length, descent.steps_done, rate)
        descent.theta[:], descent.state[:] = work.theta.copy_to_host(), state.copy_to_host()
        return descent.end_epoch(objectives.copy_to_host().sum() / n_rows)

    def _update(self, descent: Descent) -> Update:
        """With the rule as its constants, and zeros where there is no `center`."""
        update = descent.update
        return update._replace(
            rule=constants(descent.optimizer),  # type: ignore[arg-type]
            penalty=self.gpu.put("penalty", update.penalty),
            center=self.gpu.put("center", pad_columns(update.center, self.n_columns)),
            inverse_scale=self.gpu.put("inverse scale", update.inverse_scale),
        )

    def _order(self, descent: Descent) -> Span:
        n_rows = self.weights.n_rows
        if descent.rng is None:
            return self._visited
        keys = self.gpu.put("keys", draw_round_keys(descent.rng, n_rows, 1))
        order = self.gpu.scratch("order", n_rows, dtype=np.int64)
        steps.shuffle_rows(self.gpu.blocks_for(n_rows), keys, self._visited, order)
        return Span(order, True, 0, n_rows)

    @cached_property
    def _visited(self) -> Span:
        n_rows, rows, _ = self.responses.row_order
        return (
            self.matrix.all_rows() if rows is None else Span(self.gpu.upload(rows), True, 0, n_rows)
        )
