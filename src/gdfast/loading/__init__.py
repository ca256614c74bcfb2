"""The choice of back end, from where the data is and where the user wants it.

Each loader is a module with `load` and `scores`, imported when its kind of data first appears.
"""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from gdfast.arrays import Array
from gdfast.errors import check_choice
from gdfast.loading import frames, host, inputs
from gdfast.loading.dataset import Dataset, Names, RowInputs
from gdfast.loading.transfer import is_on_gpu, to_host
from gdfast.losses import BaseLoss


class NoWeightError(ValueError):
    """No row has any weight, which is an error in a data set but not in a chunk of a stream."""


def is_lazy(data: Any) -> bool:
    """Whether `data` is a Dask collection."""
    return hasattr(type(data), "__dask_graph__")


def uses_gpu(X: Any, device: str | None) -> bool:
    return device == "cuda" or (device is None and is_on_gpu(X))


def _loader(X: Any, device: str | None) -> Any:
    if device is not None:
        check_choice("device", device, {"cpu": None, "cuda": None})
    if is_lazy(X):
        if device == "cuda":
            raise ValueError("Dask input has no GPU path; leave device unset")
        return importlib.import_module("gdfast.loading.dask")
    if uses_gpu(X, device):
        return importlib.import_module("gdfast.loading.cuda")
    return host


def check_pairing(X: Any, y: Any, sample_weight: Any, offset: Any = None) -> None:
    """Refuse Dask collections whose rows may be in different orders. Pass what the user did."""
    if any(map(is_lazy, given := RowInputs(X, y, sample_weight, offset))):
        importlib.import_module("gdfast.loading.dask").check_pairing(given)


def placed(X: Any, device: str | None, columns: Names) -> Any:
    """X on the device that will use it, so that it crosses once however often it is loaded."""
    return _loader(X, device).placed(X, columns) if uses_gpu(X, device) else to_host(X)


def load(
    X: Any,
    y: Any,
    sample_weight: Any,
    loss: BaseLoss,
    n_jobs: int | None,
    device: str | None,
    columns: Names = None,
    offset: Any = None,
) -> Dataset:
    """Check the data for `loss`, and hand it to a back end, whose passes check X's values.

    `columns` is for an X that was a frame before it came here.
    """
    columns = columns or frames.column_names(X)
    given = RowInputs(X, y, sample_weight, offset)
    rows, classes = _loader(X, device).load(given, loss, n_jobs, columns)
    n_outputs = inputs.count_outputs(loss, rows.n_targets, classes, rows.n_columns)
    if rows.weights.n_rows == 0:
        raise NoWeightError("sample_weight must not be zero for every row")
    if not np.isfinite(rows.weights.total):
        raise ValueError("sample_weight adds up to more than float64 can hold")
    return Dataset(rows, n_outputs, classes, columns)


def scores(
    X: Any, theta: Array, dtype: Any = np.float64, columns: Names = None, offset: Any = None
) -> Any:
    """scores[row, output] for theta[output, column + 1]: a NumPy array, or lazy if X is."""
    if offset is None:
        return _loader(X, None).scores(X, theta, dtype, columns)
    check_pairing(X, None, None, offset)
    if is_lazy(X):
        return _loader(X, None).offset_scores(X, offset, theta, dtype, columns)
    return host.with_offset(scores(X, theta, dtype, columns), offset)


def computed(*values: Any) -> tuple[Any, ...]:
    """The values, with the lazy ones brought into memory."""
    return tuple(value.compute() if is_lazy(value) else value for value in values)


def map_rows(function: Callable[[Array], Array], scores: Any) -> Any:
    """Apply a NumPy function that treats each row by itself to what `scores` returned."""
    if is_lazy(scores):
        return _loader(scores, None).map_rows(function, scores)
    return function(scores)
