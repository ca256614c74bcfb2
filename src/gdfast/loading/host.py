"""Data in this process's memory, or mapped into it, for the CPU."""

import mmap
from typing import Any

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.host import HostRows
from gdfast.backends.matrix import HostMatrix
from gdfast.backends.streamed import StreamedMatrix, StreamedRows
from gdfast.backends.threads import thread_count
from gdfast.loading import inputs
from gdfast.loading.dataset import Dataset
from gdfast.loading.transfer import to_host
from gdfast.losses import BaseLoss, BinaryLoss, Multinomial


def load(X: Any, y: Any, sample_weight: Any, loss: BaseLoss, n_jobs: int | None) -> Dataset:
    matrix = _matrix(X, thread_count(n_jobs))
    n_rows = matrix.n_rows
    dtype = matrix.dtype if isinstance(matrix, StreamedMatrix) else matrix.X.dtype
    weights = inputs.as_weights(sample_weight, n_rows)
    targets, n_outputs, classes = encode_targets(y, n_rows, loss, dtype, weights is not None)
    if isinstance(matrix, StreamedMatrix):
        return Dataset(StreamedRows(matrix, targets, weights), n_outputs, classes)
    return Dataset(HostRows(matrix, targets, weights), n_outputs, classes)


def encode_targets(
    y: Any, n_rows: int, loss: BaseLoss, dtype: np.dtype, weighted: bool
) -> tuple[Array, int, Array | None]:
    """y[row, target] as kernels take it, the number of outputs, and the classes if any."""
    y = to_host(y)
    if isinstance(loss, Multinomial):
        classes, codes = inputs.as_classes(y, n_rows)
        return codes.astype(dtype)[:, None], len(classes), classes
    targets = inputs.as_targets(y, n_rows, loss, dtype, weighted)
    labels = inputs.binary_classes(y, targets) if isinstance(loss, BinaryLoss) else None
    return targets, targets.shape[1], labels


def scores(X: Any, theta: Array, dtype: Any, n_jobs: int | None = None) -> Array:
    matrix = _matrix(X, thread_count(n_jobs))
    inputs.check_columns(matrix.n_columns, theta)
    return matrix.scores(theta, dtype)


def _matrix(X: Any, n_threads: int) -> HostMatrix | StreamedMatrix:
    if _is_mapped(X) and X.ndim > 0:
        # Two rows show whether the kernels can read the file as it is.
        head = HostMatrix(inputs.as_matrix(X[:2]), n_threads).X
        if not np.may_share_memory(head, X):
            return StreamedMatrix(np.asarray(X).reshape(len(X), -1), head.dtype, n_threads)
    return HostMatrix(inputs.as_matrix(X), n_threads)


def _is_mapped(X: Any) -> bool:
    """Whether X is an array over a file. A view of a map need not be an `np.memmap` itself."""
    if not isinstance(X, np.ndarray) or isinstance(X, np.ma.MaskedArray):
        return False
    owner: Any = X
    while getattr(owner, "base", None) is not None:
        owner = owner.base
    return isinstance(owner.obj if isinstance(owner, memoryview) else owner, mmap.mmap)
