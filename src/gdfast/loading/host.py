"""Data in this process's memory, or mapped into it, for the CPU."""

import mmap
from typing import Any

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.matrices import host_matrix
from gdfast.backends.responses import Responses
from gdfast.backends.rows import HostRows, Rows
from gdfast.backends.streamed import StreamedMatrix, StreamedRows
from gdfast.backends.threads import thread_count
from gdfast.loading import inputs, labels
from gdfast.loading.dataset import Dataset, Names
from gdfast.loading.transfer import to_host
from gdfast.losses import BaseLoss, BinaryLoss, Multinomial


def load(
    X: Any, y: Any, sample_weight: Any, loss: BaseLoss, n_jobs: int | None, columns: Names
) -> Dataset:
    n_threads, (X, streamed_as) = thread_count(n_jobs), _checked(X)
    n_rows, dtype = X.shape[0], X.dtype if streamed_as is None else streamed_as
    weights = inputs.as_weights(sample_weight, n_rows)
    targets, n_outputs, classes = encode_targets(y, n_rows, loss, dtype, weights is not None)
    inputs.check_parameter_count(n_outputs, X.shape[1])
    rows: Rows
    if streamed_as is None:
        rows = HostRows(host_matrix(X, n_threads, columns), Responses(targets, weights))
    else:
        rows = StreamedRows(StreamedMatrix(X, dtype, n_threads), Responses(targets, weights))
    return Dataset(rows, n_outputs, classes, columns)


def encode_targets(
    y: Any, n_rows: int, loss: BaseLoss, dtype: np.dtype, weighted: bool
) -> tuple[Array, int, Array | None]:
    """y[row, target] as kernels take it, the number of outputs, and the classes if any."""
    y = to_host(y)
    if isinstance(loss, Multinomial):
        classes, codes = labels.encode(labels.as_labels("y", y))
        inputs.check_length("y", len(codes), n_rows)
        labels.check_count("y", len(classes))
        return codes.astype(dtype)[:, None], len(classes), classes
    targets = inputs.as_targets(y, n_rows, loss, dtype, weighted)
    both = labels.binary_classes(y, targets) if isinstance(loss, BinaryLoss) else None
    return targets, targets.shape[1], both


def scores(X: Any, theta: Array, dtype: Any, columns: Names, n_jobs: int | None = None) -> Array:
    n_threads, (X, streamed_as) = thread_count(n_jobs), _checked(X)
    inputs.check_columns(X.shape[1], theta)
    if streamed_as is None:
        return host_matrix(X, n_threads, columns).scores(theta, dtype)
    return StreamedMatrix(X, streamed_as, n_threads).scores(theta, dtype)


def _checked(X: Any) -> tuple[Any, np.dtype | None]:
    """X as a matrix and, if it is a file to convert piece by piece, the type to convert it to."""
    if _is_mapped(X) and X.ndim > 0:
        # Two rows show whether the kernels can read the file as it is.
        head = host_matrix(inputs.as_matrix(X[:2]), 1).X
        if not np.may_share_memory(head, X):
            return np.asarray(X).reshape(len(X), -1), head.dtype
    return inputs.as_matrix(X), None


def _is_mapped(X: Any) -> bool:
    """Whether X is an array over a file. A view of a map need not be an `np.memmap` itself."""
    if not isinstance(X, np.ndarray) or isinstance(X, np.ma.MaskedArray):
        return False
    owner: Any = X
    while getattr(owner, "base", None) is not None:
        owner = owner.base
    return isinstance(owner.obj if isinstance(owner, memoryview) else owner, mmap.mmap)
