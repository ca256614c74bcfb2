"""What the workers do with a chunk. Each task takes one thread."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.chunks import naming_chunk
from gdfast.backends.matrices import host_matrix
from gdfast.backends.responses import Responses, Weights
from gdfast.backends.rows import HostRows
from gdfast.loading import frames, host, inputs, labels
from gdfast.loading.dataset import Names, RowInputs
from gdfast.losses import BaseLoss, BinaryLoss, Multinomial, SquaredError


class Survey(NamedTuple):
    """What a chunk reports before the first pass."""

    n_rows: int
    weights: Weights
    n_targets: int
    labels: Array | None
    n_stored: int | None  # If X is sparse.
    offset_width: int


def named_chunk(names: tuple[str, ...], *values: Any) -> RowInputs:
    return RowInputs(**dict(zip(names, values, strict=True)))


def map_partition(function: Callable[[Array], Array], partition: Any) -> Any:
    import pandas as pd

    result = function(np.asarray(partition))
    return (pd.Series if result.ndim == 1 else pd.DataFrame)(result, index=partition.index)


def _from_block(X: Any) -> Any:
    """Dask's own sparse chunks come from the `sparse` package."""
    return X.to_scipy_sparse() if hasattr(X, "to_scipy_sparse") else X


def distinct_labels(y: Any) -> Array:
    classes, _ = labels.encode(labels.as_labels("y", y))
    if len(classes) > labels.MAX_CLASSES:
        labels.check_count("y", len(classes))
    return classes


def chunk_labels(chunk: RowInputs) -> Array | None:
    return distinct_labels(chunk.y) if len(chunk.y) else None


def survey(chunk: RowInputs, loss: BaseLoss) -> Survey | None:
    """Check y, the weights and the offset, once. None for an empty chunk."""
    n_rows = len(chunk.y)
    if n_rows == 0:
        return None
    weights = Weights.of(inputs.as_weights(chunk.sample_weight, n_rows), n_rows)
    offset = inputs.as_offset(chunk.offset, n_rows, None)
    width, X = 1 if offset is None else offset.shape[1], _from_block(chunk.X)
    X = frames.as_matrix(X) if frames.is_sparse(X) else X
    n_stored = X.nnz if inputs.is_sparse(X) else None
    if isinstance(loss, Multinomial):
        return Survey(n_rows, weights, 1, distinct_labels(chunk.y), n_stored, width)
    targets = inputs.as_targets(chunk.y, n_rows, loss, np.dtype(np.float32), weighted=True)
    found = None
    if isinstance(loss, BinaryLoss):
        dtype = labels.binary_classes(chunk.y, targets).dtype
        found = np.array([targets.min(), targets.max()], dtype)
    return Survey(n_rows, weights, targets.shape[1], found, n_stored, width)


def host_rows(
    read: Callable[..., RowInputs],
    n_columns: int,
    n_targets: int,
    classes: Array | None,
    columns: Names,
    *values: Any,
) -> HostRows:
    X, y, sample_weight, offset = read(*values)
    X = inputs.as_matrix(_from_block(X))
    if classes is not None:  # Without the last class, no code can lie past it.
        y = np.searchsorted(classes[:-1], np.asarray(y)).astype(X.dtype)
    # The survey has checked y against the loss, which leaves its shape.
    y = inputs.as_targets(y, X.shape[0], SquaredError(), X.dtype, weighted=False)
    if (X.shape[1], y.shape[1]) != (n_columns, n_targets):
        raise ValueError(
            f"X and y have {X.shape[1]} and {y.shape[1]} columns, not {n_columns} and {n_targets}"
        )
    offset = inputs.as_offset(offset, len(y), n_targets if classes is None else len(classes), False)
    responses = Responses(y, inputs.as_weights(sample_weight, len(y)), offset)
    return HostRows(host_matrix(X, 1, columns), responses)


def scored(
    theta: Array, columns: Names, read_y: Callable[[Any], Array], chunk: RowInputs
) -> tuple[Array, Array, Array | None] | None:
    """The scores, y and the weights. None for an empty chunk."""
    if (n_rows := len(chunk.y)) == 0:
        return None
    scores = host.scores(_from_block(chunk.X), theta, np.float64, columns, n_jobs=1)
    return scores, read_y(chunk.y), inputs.as_weights(chunk.sample_weight, n_rows)


def scores(
    theta: Array,
    dtype: Any,
    columns: Names,
    X: Any,
    offset: Any = None,
    block_id: tuple[int, ...] = (0,),
) -> Array:
    if X.shape[0] == 0:
        return np.empty((0, len(theta)), dtype)
    with naming_chunk(block_id[0]):
        result = host.scores(_from_block(X), theta, dtype, columns, n_jobs=1)
        return result if offset is None else host.with_offset(result, offset)


def partition_scores(
    score: Callable[..., Array], X: Any, offset: Any, partition_info: Any
) -> Array:
    """Dask passes `partition_info` to a function that names it."""
    return score(X, offset, block_id=(partition_info["number"],))
