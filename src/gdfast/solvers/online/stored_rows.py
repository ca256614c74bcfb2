"""A few rows in a stream's state: plain arrays, without the columns that are zero in all."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from gdfast.arrays import Array
from gdfast.kernels.sparse import Csr
from gdfast.solvers.online.pieces import Piece


class StoredRows(NamedTuple):
    columns: Array  # Sorted.
    X: Array  # [row, stored column], as given.
    y: Array
    weights: Array

    @classmethod
    def of(cls, piece: Piece, rows: Array) -> "StoredRows":
        """A copy of some rows."""
        X = piece.matrix()[rows]
        if isinstance(piece.X, Csr):
            columns, positions = np.unique(X.indices, return_inverse=True)
            X = sparse.csr_array((X.data, positions, X.indptr), (len(rows), len(columns))).toarray()
        else:
            columns = np.arange(X.shape[1])
        return cls(columns, X.astype(np.float64), piece.y[rows], piece.weights[rows])

    def over(self, columns: Array) -> Array:
        """X with these columns, which include the stored ones."""
        X = np.zeros((len(self.y), len(columns)))
        X[:, columns.searchsorted(self.columns)] = self.X
        return X

    def scores(self, model: Array) -> Array:
        return self.X @ model[:, self.columns].T + model[:, -1]

    def take(self, rows: Array) -> "StoredRows":
        used = self.X[rows].any(axis=0)
        return StoredRows(
            self.columns[used], self.X[rows][:, used], self.y[rows], self.weights[rows]
        )

    def followed_by(self, other: "StoredRows") -> "StoredRows":
        columns = np.union1d(self.columns, other.columns)
        pairs = zip((self.over(columns), *self[2:]), (other.over(columns), *other[2:]), strict=True)
        return StoredRows(columns, *map(np.concatenate, pairs))

    def as_piece(self, like: Piece) -> Piece:
        """In the layout of another piece."""
        if isinstance(like.X, Csr):
            X = sparse.csr_array(self.X)
            indices = self.columns[X.indices].astype(like.X.indices.dtype)
            X = like.X._replace(values=X.data, indices=indices, indptr=X.indptr)
        else:
            X = self.over(np.arange(like.X.shape[1]))
        return Piece(X, self.y, self.weights, like.n_threads)
