"""Data in this process's memory, for the CPU."""

from typing import Any

from gdfast.arrays import Array
from gdfast.backends.host import HostRows
from gdfast.backends.matrix import HostMatrix
from gdfast.backends.threads import thread_count
from gdfast.loading import inputs
from gdfast.loading.dataset import Dataset
from gdfast.losses import BaseLoss, BinaryLoss, Multinomial


def load(X: Any, y: Any, sample_weight: Any, loss: BaseLoss, n_jobs: int | None) -> Dataset:
    X = inputs.as_matrix(X)
    n_rows = X.shape[0]
    weights = inputs.as_weights(sample_weight, n_rows)
    classes: Array | None
    if isinstance(loss, Multinomial):
        classes, codes = inputs.as_classes(y, n_rows)
        targets, n_outputs = codes.astype(X.dtype)[:, None], len(classes)
    else:
        targets = inputs.as_targets(y, n_rows, loss, X.dtype, weights is not None)
        n_outputs = targets.shape[1]
        classes = inputs.binary_classes(y, targets) if isinstance(loss, BinaryLoss) else None
    matrix = HostMatrix(X, thread_count(n_jobs))
    return Dataset(HostRows(matrix, targets, weights), n_outputs, classes)


def scores(X: Any, theta: Array, dtype: Any) -> Array:
    X = inputs.as_matrix(X)
    inputs.check_columns(X.shape[1], theta)
    return HostMatrix(X, thread_count(None)).scores(theta, dtype)
