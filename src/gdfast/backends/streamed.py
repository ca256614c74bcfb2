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
from gdfast.backends.responses import Responses
from gdfast.backends.rows import HostRows, Rows, spread
from gdfast.backends.sums import MomentsRequest, Sums
from gdfast.backends.threads import fold
from gdfast.errors import check_finite
from gdfast.kernels.shuffle import draw_slides, fill_order
from gdfast.losses import BaseLoss

T = TypeVar("T")

_PIECE_BYTES = 2 << 20  # A piece is still in the cache when the kernel reads it.


class StreamedMatrix:
    """A 2-d array of any real type and any strides, read as `dtype`."""

    def __init__(self, X: Array, dtype: np.dtype, n_threads: int) -> None:
        self.X, self.dtype, self.n_threads = X, dtype, n_threads
        self.n_rows, self.n_columns = X.shape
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

    def scores(self, theta: Array, dtype: Any) -> Array:
        out = np.empty((self.n_rows, len(theta)), dtype)

        def task(rows: slice) -> None:
            out[rows] = self.read(rows).scores(theta, dtype)

        try:
            self.fold_pieces(task, lambda *_: None)
        except ValueError:
            check_finite("X", self.X)  # Name the row in the file, not in its piece.
            raise
        return out


class StreamedRows(Rows):
    def __init__(self, matrix: StreamedMatrix, responses: Responses) -> None:
        self.matrix, self.responses, self.weights = matrix, responses, responses.summary
        self.n_columns, self.n_targets = matrix.n_columns, responses.y.shape[1]
        self.dtype = matrix.dtype

    def sums(self, loss: BaseLoss, theta: Array, request: MomentsRequest | None = None) -> Sums:
        self.count_passes()
        # Every piece fills a Gram matrix of its own, which must not outweigh its rows.
        least_rows = self.n_columns if request and request.full else 1
        return self.matrix.fold_pieces(
            lambda rows: self._read(rows).sums(loss, theta, request), Sums.plus, least_rows
        )

    def sample(self, count: int) -> HostRows:
        rows = self.responses.among_weighted(spread(self.weights.n_rows, count))
        return self._read(rows, self.matrix.n_threads)

    def map(self, task: Callable[[HostRows], T]) -> list[T]:
        self.count_passes()
        return self.matrix.fold_pieces(lambda rows: [task(self._read(rows))], operator.iadd)

    def pieces(self) -> Iterator[HostRows]:
        return self.in_order()

    def in_order(self) -> Iterator[HostRows]:
        for order in _orders(self.weights.n_rows, self.matrix.piece_length, None):
            yield self._read(self.responses.among_weighted(order))

    def check_finite(self) -> None:
        check_finite("X", self.matrix.X)
        check_finite("y", self.responses.y)

    def epochs(self, descent: Descent, limit: int) -> Epochs:
        """Steps meet the same rows in the same order as they would in memory."""
        if descent.is_batch_descent(self.weights):
            return super().epochs(descent, limit)
        visited, batch_size = descent.visited(self.responses), descent.batch_size or 1
        n_rows = self.matrix.n_rows if visited is None else len(visited)
        length = max(self.matrix.piece_length // batch_size, 1) * batch_size
        in_turn = copy.copy(descent)  # It shares the parameters and the rule's state.
        in_turn.rng, objective = None, 0.0
        for order in _orders(n_rows, length, descent.rng):
            rows = order if visited is None else visited[order]
            piece = self.matrix.read(rows, self.matrix.n_threads), self.responses.take(rows)
            in_turn.epochs_done = descent.epochs_done
            objective += len(rows) * EpochRunner(*piece, in_turn, self.weights).run(1).objectives[0]
        descent.steps_done, descent.epochs_done = in_turn.steps_done, in_turn.epochs_done
        self.count_passes()
        return Epochs(np.array([objective / n_rows]), descent.theta[None].copy())

    def _read(self, rows: slice | Array, n_threads: int = 1) -> HostRows:
        return HostRows(self.matrix.read(rows, n_threads), self.responses.take(rows))


def _orders(n_rows: int, length: int, rng: np.random.Generator | None) -> Iterator[Array]:
    """One epoch's order, `length` rows at a time."""
    slides = None if rng is None else draw_slides(rng, n_rows, 1)
    for start in range(0, n_rows, length):
        order = np.arange(start, min(start + length, n_rows))
        if slides is not None:
            fill_order(slides, n_rows, start, order[None])
        yield order
