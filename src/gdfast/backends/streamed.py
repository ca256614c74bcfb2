"""A mapped file that the kernels cannot read as it is, converted a few rows at a time."""

import copy
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.descent import Descent, Epochs
from gdfast.backends.host_epochs import EpochRunner
from gdfast.backends.matrices import Matrix, host_matrix
from gdfast.backends.rows import HostRows, IndexedRows
from gdfast.backends.sums import MomentsRequest, Sums
from gdfast.backends.threads import fold
from gdfast.errors import check_finite
from gdfast.losses import BaseLoss

T = TypeVar("T")

_PIECE_BYTES = 2 << 20  # A piece is still in the cache when the kernel reads it.


class StreamedMatrix:
    """A 2-d array of any real type and any strides, read as `dtype`."""

    def __init__(self, X: Array, dtype: np.dtype, n_threads: int) -> None:
        self.X, self.dtype, self.n_threads = X, dtype, n_threads
        self.n_rows, self.n_columns = self.shape = X.shape
        self.piece_length = max(_PIECE_BYTES // (self.n_columns * dtype.itemsize), 1)

    def read(self, rows: slice | Array, n_threads: int = 1) -> Matrix:
        return host_matrix(self.X[rows].astype(self.dtype), n_threads)

    def fold_pieces(
        self, task: Callable[[slice], T], combine: Callable[[T, T], T], least_rows: int = 1
    ) -> T:
        """Threads take the pieces in order, so the file is read from its start to its end."""
        n_pieces = -(-self.n_rows // max(self.piece_length, least_rows))
        return fold(
            lambda *ends: task(slice(*ends)), self.n_rows, n_pieces, self.n_threads, combine
        )

    def check_finite(self) -> None:
        check_finite("X", self.X)

    def scores(self, theta: Array, dtype: Any) -> Array:
        out = np.empty((self.n_rows, len(theta)), dtype)

        def task(rows: slice) -> None:
            out[rows] = self.read(rows).scores(theta, dtype)

        try:
            self.fold_pieces(task, lambda *_: None)
        except ValueError:
            self.check_finite()  # Name the row in the file, not in its piece.
            raise
        return out


class StreamedRows(IndexedRows):
    matrix: StreamedMatrix

    def sums(
        self,
        loss: BaseLoss,
        theta: Array,
        request: MomentsRequest | None = None,
        coarse: bool = False,
    ) -> Sums:
        self.count_passes()
        # Every piece fills a Gram matrix of its own, which must not outweigh its rows.
        least_rows = self.n_columns if request and request.full else 1
        return self.matrix.fold_pieces(
            lambda rows: self._read(rows).sums(loss, theta, request, coarse), Sums.plus, least_rows
        )

    def take(self, rows: Array) -> HostRows:
        return self._read(rows, self.matrix.n_threads)

    def map(self, task: Callable[[HostRows], T]) -> list[T]:
        self.count_passes()
        return self.matrix.fold_pieces(lambda rows: [task(self._read(rows))], operator.iadd)

    def pieces(self) -> Iterator[HostRows]:
        return self.in_order()

    def in_order(self) -> Iterator[HostRows]:
        return map(self._read, self.responses.row_order.pieces(self.matrix.piece_length))

    def epochs(self, descent: Descent, limit: int) -> Epochs:
        """Steps meet the same rows in the same order as they would in memory."""
        if descent.is_batch_descent(self.weights):
            return super().epochs(descent, limit)
        order, batch_size = descent.row_order(self.responses), descent.batch_size or 1
        length = max(self.matrix.piece_length // batch_size, 1) * batch_size
        in_turn = copy.copy(descent)  # It shares the parameters and the rule's state.
        in_turn.rng, objective = None, 0.0
        for piece in map(self.take, order.shuffled(descent.rng).pieces(length)):
            in_turn.epochs_done = descent.epochs_done
            runner = EpochRunner(piece.matrix, piece.responses, in_turn, self.weights)
            objective += len(piece.y) * runner.run(1).objectives[0]
        descent.steps_done = in_turn.steps_done
        self.count_passes()
        return descent.end_epoch(objective / order.n_rows)

    def _read(self, rows: slice | Array, n_threads: int = 1) -> HostRows:
        return HostRows(self.matrix.read(rows, n_threads), self.responses.take(rows))
