"""Parameters in the layout that suits a matrix and their number of outputs, and scratch space."""

from typing import Any

import numpy as np

from gdfast.arrays import Array
from gdfast.jit.simd import LANES, LINE_BYTES, aligned_zeros, padded
from gdfast.kernels.products import PACKED_COLUMNS, ByOutput, Interleaved, Products, Tiled

_TRANSPOSED_ENTRIES = 1 << 14


class Multiplier:
    """For a matrix-vector product with each output. Gradients have the shape of `theta`."""

    #: A block's rows must be a multiple of this.
    lanes = LANES

    def __init__(self, theta: Array) -> None:
        self.n_outputs, self.width = theta.shape
        self.theta = self._laid_out(theta)

    def _laid_out(self, theta: Array) -> Array:
        return pad_columns(theta)

    def products(self, length: int) -> Products:
        """For one thread, and blocks of `length` rows."""
        return ByOutput()

    def restored(self, gradient: Array) -> Array:
        """As [output, column + 1]."""
        return np.ascontiguousarray(gradient[:, : self.width])


class TiledMultiplier(Multiplier):
    def __init__(self, theta: Array, dtype: np.dtype) -> None:
        self.dtype, self.lanes = dtype, LINE_BYTES // dtype.itemsize
        super().__init__(theta)

    def _laid_out(self, theta: Array) -> Array:
        return pad_columns(theta, padded(self.width, self.lanes), self.dtype)

    def products(self, length: int) -> Tiled:
        n, lanes = padded(min(self.width, PACKED_COLUMNS), self.lanes), self.lanes
        # A spare line keeps panels from landing on the same sets of the cache.
        shapes = (length // lanes, n + 1, lanes), (n // lanes, length + 1, lanes)
        by_row, by_column = (aligned_zeros(shape, self.dtype) for shape in shapes)
        return Tiled(by_row, by_column, np.empty((self.n_outputs, length), self.dtype))


class InterleavedMultiplier(Multiplier):
    def _laid_out(self, theta: Array) -> Array:
        result = aligned_zeros((self.width, padded(self.n_outputs)))
        return _transposed(theta, result)

    def products(self, length: int) -> Interleaved:
        return Interleaved(aligned_zeros(self.theta.shape[1:]))

    def restored(self, gradient: Array) -> Array:
        result = np.empty((self.n_outputs, self.width))
        _transposed(gradient[:, : self.n_outputs].T, result.T)
        return result


def _transposed(by_output: Array, by_column: Array) -> Array:
    """Copy the one into the other, in pieces that stay in the cache."""
    step = _TRANSPOSED_ENTRIES // len(by_output) + 1
    for start in range(0, len(by_column), step):
        by_column[start : start + step, : len(by_output)] = by_output[:, start : start + step].T
    return by_column


def pad_columns(array: Array, width: int | None = None, dtype: Any = np.float64) -> Array:
    """A copy with zeros after the last axis, up to `width` or else to whole vectors."""
    result = np.zeros((*array.shape[:-1], width or padded(array.shape[-1])), dtype)
    result[..., : array.shape[-1]] = array
    return result
