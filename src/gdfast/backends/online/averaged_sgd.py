"""Averaged SGD (Polyak and Juditsky, 1992) on a piece, in the stream's coordinates.

Both kinds of step return how far out each row lay; see `kernels.online.Pace.excess`.
"""

from typing import Any

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.matrices import host_matrix
from gdfast.backends.online import far_out
from gdfast.backends.online.pieces import Piece
from gdfast.backends.online.state import Stream
from gdfast.jit.simd import padded
from gdfast.kernels import online as kernels
from gdfast.kernels.block import compile_slopes, new_block
from gdfast.kernels.dense import RowMajor
from gdfast.kernels.fused import Data
from gdfast.kernels.sparse import Csr


def row_steps(stream: Stream, piece: Piece, centered: RowMajor | Csr) -> Array:
    data, block = _step_data(stream, centered, piece), new_block(len(stream.theta), 1)
    pace = _pace(stream, piece)
    kernels.row_steps(data, compile_slopes(piece.loss), block, pace, stream.theta, stream.lag)
    return pace.excess


def batch_steps(stream: Stream, piece: Piece) -> Array:
    n, n_outputs, layout = len(stream.center), len(stream.theta), host_matrix(piece.X, 1).layout
    pace = _pace(stream, piece)
    length = min(kernels.batch_length(stream.age, stream.dimension), len(piece.y))
    batch = kernels.Batch(
        length,
        stream.center,
        stream.precision,
        stream.stiffness,
        rows=RowMajor(np.empty(length * n), n, n),
        vectors=np.zeros((kernels.BATCH_VECTORS, n_outputs, padded(n + 1))),
    )
    strides = (layout.stride, 1) if isinstance(layout, RowMajor) else (1, layout.stride)
    data, block = _step_data(stream, layout.values, piece), new_block(n_outputs, length)
    slopes = compile_slopes(piece.loss)
    kernels.batch_steps(data, strides, slopes, block, pace, batch, stream.theta, stream.lag)
    return pace.excess


def _step_data(stream: Stream, X: Any, piece: Piece) -> Data:
    """Weights average 1 over the stream."""
    return Data(X, piece.y, piece.weights * (stream.n_rows / stream.moments.weight))


def _pace(stream: Stream, piece: Piece) -> kernels.Pace:
    return kernels.Pace(
        age=stream.age,
        rows_met=min(stream.age, stream.n_rows - len(piece.y)),
        n_rows=stream.n_rows,
        dimension=stream.dimension,
        intercept=float(stream.fit_intercept),
        scale=stream.scale,
        decay=stream.decay,
        recent=stream.recent,
        visits=stream.visits,
        far_out=far_out.threshold(stream),
        excess=np.empty(len(piece.y)),
    )
