"""The choice of back end, from where the data is and where the user wants it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gdfast import inputs
from gdfast.arrays import Array
from gdfast.backends.base import Rows
from gdfast.backends.host import HostRows
from gdfast.backends.matrix import HostMatrix
from gdfast.backends.threads import thread_count
from gdfast.errors import check_choice
from gdfast.losses import BaseLoss, BinaryLoss, Multinomial


class Dataset(NamedTuple):
    rows: Rows
    n_outputs: int
    #: For a classification loss, the labels that the model's outputs stand for.
    classes: Array | None


def load(
    X: Any, y: Any, sample_weight: Any, loss: BaseLoss, n_jobs: int | None, device: str | None
) -> Dataset:
    """Check the data for `loss`, and hand it to a back end. X's values are checked by its passes."""
    if device is not None:
        check_choice("device", device, {"cpu": None})
    dataset = load_on_host(X, y, sample_weight, loss, thread_count(n_jobs))
    rows = dataset.rows
    if rows.weights.n_rows == 0:
        raise ValueError("sample_weight must not be zero for every row")
    if not np.isfinite(rows.weights.total):
        raise ValueError("sample_weight adds up to more than float64 can hold")
    if dataset.n_outputs * (rows.n_columns + 1) > inputs.MAX_PARAMETERS:
        raise ValueError(
            f"{dataset.n_outputs} outputs times {rows.n_columns} columns is past the limit of "
            f"{inputs.MAX_PARAMETERS:,} parameters"
        )
    return dataset


def load_on_host(X: Any, y: Any, sample_weight: Any, loss: BaseLoss, n_threads: int) -> Dataset:
    X = inputs.as_matrix(X)
    n_rows = X.shape[0]
    weights = inputs.as_weights(sample_weight, n_rows)
    if isinstance(loss, Multinomial):
        classes, codes = inputs.as_classes(y, n_rows)
        targets, n_outputs = codes.astype(X.dtype)[:, None], len(classes)
    else:
        targets = inputs.as_targets(y, n_rows, loss, X.dtype, weights is not None)
        n_outputs = targets.shape[1]
        classes = inputs.binary_classes(y, targets) if isinstance(loss, BinaryLoss) else None
    return Dataset(HostRows(HostMatrix(X, n_threads), targets, weights), n_outputs, classes)


def scores(X: Any, theta: Array, dtype: Any = np.float64) -> Any:
    """scores[row, output] for theta[output, column + 1], kept where X is."""
    X = inputs.as_matrix(X)
    check_columns(X.shape[1], theta)
    return HostMatrix(X, thread_count(None)).scores(theta, dtype)


def map_rows(function: Callable[[Array], Array], scores: Any) -> Any:
    """Apply a NumPy function that treats each row by itself to what `scores` returned."""
    return function(scores)


def check_columns(n_columns: int, theta: Array) -> None:
    if n_columns != theta.shape[1] - 1:
        raise ValueError(f"X has {n_columns} columns but the model has {theta.shape[1] - 1}")
