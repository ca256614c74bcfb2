"""A chunk, cut into the runs of rows that are tallied and then stepped on together."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from gdfast.arrays import Array
from gdfast.backends.matrices import host_matrix
from gdfast.backends.online.state import Stream
from gdfast.backends.responses import Responses
from gdfast.backends.rows import HostRows
from gdfast.kernels.block import SCORE, TARGET, VALUE, apply_once, compile_slopes, new_block
from gdfast.kernels.sparse import Csr
from gdfast.losses import BaseLoss

FIRST_PIECE = 32
_COPIED_ENTRIES, _UNCOPIED_ENTRIES = 1 << 18, 1 << 22  # In a piece.
_ENTRIES_PER_MOMENT = 8


class Piece(NamedTuple):
    X: Any  # An array or, for a stream without a covariance, maybe a `Csr`.
    y: Array
    weights: Array
    loss: BaseLoss
    n_threads: int

    def part(self, start: int, stop: int) -> "Piece":
        X, rows = self.X, slice(start, stop)
        X = X._replace(indptr=X.indptr[start : stop + 1]) if isinstance(X, Csr) else X[rows]
        return Piece(X, self.y[rows], self.weights[rows], self.loss, self.n_threads)

    def as_rows(self, n_targets: int) -> HostRows:
        y = np.ascontiguousarray(self.y[:, :n_targets])
        return HostRows(host_matrix(self.X, self.n_threads), Responses(y, self.weights))

    def scores(self, model: Array) -> Array:
        """For theta in the user's units."""
        return self.matrix() @ model[:, :-1].T + model[:, -1]

    def total_loss(self, scores: Array) -> float:
        return float(self.weights @ row_losses(self.loss, scores, self.y))

    def matrix(self) -> Any:
        """X as a NumPy or SciPy array."""
        if not isinstance(self.X, Csr):
            return self.X
        values, indices, indptr, n_columns = self.X
        stored = slice(indptr[0], indptr[-1])
        parts = (values[stored], indices[stored], indptr - indptr[0])
        return sparse.csr_array(parts, shape=(len(self.y), n_columns))

    def centered_rows(self, rows: Array, center: Array) -> tuple[Array, Array]:
        """The columns that some rows less the center may fill, and a dense copy of those."""
        if not isinstance(self.X, Csr):
            return np.arange(len(center)), self.X[rows] - center
        values, indices, indptr, _ = self.X
        stored = [slice(indptr[row], indptr[row + 1]) for row in rows]
        columns = np.unique(np.concatenate([np.flatnonzero(center), *(indices[s] for s in stored)]))
        X = np.tile(-center[columns], (len(rows), 1))
        for x, entries in zip(X, stored, strict=True):
            x[columns.searchsorted(indices[entries])] += values[entries]
        return columns, X


def leading_row(X: Array | Csr) -> Array:
    if not isinstance(X, Csr):
        return X[0].astype(np.float64)
    row, stored = np.zeros(X.n_columns), slice(*X.indptr[:2])
    row[X.indices[stored]] = X.values[stored]
    return row


def shortest_piece(stream: Stream) -> int:
    """Enough rows for a first estimate of the moments."""
    return max(FIRST_PIECE, 2 * len(stream.center) if stream.knows_covariance else 0)


def pieces(chunk: HostRows, stream: Stream, loss: BaseLoss) -> Iterator[Piece]:
    """Pieces are short at first, while the coordinates change fast."""
    n, matrix, start = chunk.n_columns, chunk.matrix, 0
    # Each must outweigh the work on the state, and a copy should otherwise stay in the cache.
    entries = n if stream.knows_covariance else max(matrix.row_entries, 1)
    copied = matrix.is_sparse or not stream.knows_covariance
    budget = max(
        _COPIED_ENTRIES if copied else _UNCOPIED_ENTRIES,
        _ENTRIES_PER_MOMENT * stream.moments.second.size,
    )
    X = matrix.layout if matrix.is_sparse and not stream.knows_covariance else matrix.X
    whole = Piece(X, np.asarray(chunk.y, np.float64), chunk.row_weights, loss, matrix.n_threads)
    while start < matrix.n_rows:
        stop = start + max(min(stream.n_rows, int(budget / entries)), shortest_piece(stream))
        piece, start = whole.part(start, stop), stop
        yield piece._replace(X=piece.X.toarray()) if sparse.issparse(piece.X) else piece


def evaluated(loss: BaseLoss, scores: Array, y: Array) -> Array:
    """A block (see `kernels.block`) of the losses at scores[row, output] for y[row, target]."""
    block = new_block(scores.shape[1], len(y))
    block[SCORE, :, : len(y)], block[TARGET, : y.shape[1], : len(y)] = scores.T, y.T
    apply_once(compile_slopes(loss), block, len(y))
    return block[:, :, : len(y)]


def row_losses(loss: BaseLoss, scores: Array, y: Array) -> Array:
    """Each row's loss, summed over the outputs. It is infinite where the formula overflows."""
    return np.fmin(evaluated(loss, scores, y)[VALUE].sum(axis=0), np.inf)
