"""Data in this process's memory, or mapped into it, for the CPU."""

import mmap
from typing import Any

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.matrices import host_matrix
from gdfast.backends.responses import Responses
from gdfast.backends.rows import HostRows
from gdfast.backends.streamed import StreamedMatrix, StreamedRows
from gdfast.backends.threads import thread_count
from gdfast.loading import inputs, labels
from gdfast.loading.dataset import Loaded, Names, RowInputs
from gdfast.loading.transfer import to_host
from gdfast.losses import BaseLoss, BinaryLoss, Multinomial


def load(given: RowInputs, loss: BaseLoss, n_jobs: int | None, columns: Names) -> Loaded:
    n_threads = thread_count(n_jobs)
    X = _checked(given.X, n_threads)
    weights = inputs.as_weights(given.sample_weight, X.shape[0])
    y, classes = encode_targets(given.y, X.shape[0], loss, X.dtype, weights is not None)
    # Before the matrix is made, since checking a sparse X takes memory for each column.
    n_outputs = inputs.count_outputs(loss, y.shape[1], classes, X.shape[1])
    responses = Responses(y, weights, inputs.as_offset(given.offset, len(y), n_outputs))
    if isinstance(X, StreamedMatrix):
        return StreamedRows(X, responses), classes
    return HostRows(host_matrix(X, n_threads, columns), responses), classes


def encode_targets(
    y: Any, n_rows: int, loss: BaseLoss, dtype: np.dtype, weighted: bool
) -> tuple[Array, Array | None]:
    """y[row, target] as kernels take it, and the classes if any."""
    y = to_host(y)
    if isinstance(loss, Multinomial):
        classes, codes = labels.encode(labels.as_labels("y", y))
        inputs.check_length("y", len(codes), n_rows)
        labels.check_count("y", len(classes))
        return codes.astype(dtype)[:, None], classes
    targets = inputs.as_targets(y, n_rows, loss, dtype, weighted)
    return targets, labels.binary_classes(y, targets) if isinstance(loss, BinaryLoss) else None


def scores(X: Any, theta: Array, dtype: Any, columns: Names, n_jobs: int | None = None) -> Array:
    n_threads = thread_count(n_jobs)
    X = _checked(X, n_threads)
    inputs.check_columns(X.shape[1], theta)
    if isinstance(X, StreamedMatrix):
        return X.scores(theta, dtype)
    # Coefficients that were rounded to float32 have lost as much as its products will.
    coarse = dtype == np.float32 and np.array_equal(theta, theta.astype(np.float32))
    return host_matrix(X, n_threads, columns).scores(theta, dtype, coarse)


def with_offset(scores: Array, offset: Any) -> Array:
    """Add the user's offset to scores[row, output], in place."""
    scores += inputs.as_offset(offset, len(scores), scores.shape[1])
    return scores


def _checked(X: Any, n_threads: int) -> Any:
    """An array or CSR matrix or, for a file to convert piece by piece, a `StreamedMatrix`."""
    if _is_mapped(X) and X.ndim > 0:
        # Two rows show whether the kernels can read the file as it is.
        head = host_matrix(inputs.as_matrix(X[:2]), 1).X
        if not np.may_share_memory(head, X):
            return StreamedMatrix(np.asarray(X).reshape(len(X), -1), head.dtype, n_threads)
    return inputs.as_matrix(X)


def _is_mapped(X: Any) -> bool:
    """Whether X is an array over a file. A view of a map need not be an `np.memmap` itself."""
    if not isinstance(X, np.ndarray) or isinstance(X, np.ma.MaskedArray):
        return False
    owner: Any = X
    while getattr(owner, "base", None) is not None:
        owner = owner.base
    return isinstance(owner.obj if isinstance(owner, memoryview) else owner, mmap.mmap)
