"""Data frames as matrices, with at most one copy. No library of frames is imported here."""

import math
import re
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals import dependencies

from gdfast.arrays import Array
from gdfast.loading import pandas_frames

_SLAB_ENTRIES = 1 << 18  # Columns are converted this many entries at a time.
_NUMPY_TYPE = re.compile("Boolean|(Float|U?Int)(8|16|32|64)")


def is_frame(data: Any) -> bool:
    """Whether `data` is a frame in memory."""
    return hasattr(type(data), "columns") and (
        _is_pandas_or_polars(data) or dependencies.is_into_dataframe(data) or _is_batch(data)
    )


def column_labels(data: Any) -> list[Any]:
    """Those of a frame, Dask's included. Other data has none."""
    if not hasattr(type(data), "columns"):
        return []
    if not _is_pandas_or_polars(data) and is_frame(data):
        return wrapped(data).columns
    labels: Any = getattr(data, "columns", ())
    return labels.tolist() if hasattr(labels, "tolist") else list(labels)


def column_names(data: Any) -> list[str] | None:
    """The labels, if they are all text."""
    labels = column_labels(data)
    textual = labels and all(issubclass(kind, str) for kind in set(map(type, labels)))
    return list(map(str, labels)) if textual else None


def is_sparse(data: Any) -> bool:
    """Whether `data` is a frame that `as_matrix` turns into CSR."""
    return dependencies.is_pandas_dataframe(data) and pandas_frames.is_sparse(data.dtypes.tolist())


def as_matrix(frame: Any) -> Any:
    """X as CSR if enough of its columns are sparse, and otherwise as `as_array` gives it."""
    if dependencies.is_pandas_dataframe(frame):
        return pandas_frames.as_matrix("X", frame, keep_sparse=True)
    return as_array("X", frame)


def as_array(name: str, frame: Any) -> Array:
    """float32 if every column is, and float64 otherwise. Missing values become NaN."""
    if dependencies.is_pandas_dataframe(frame):
        return np.asarray(pandas_frames.as_matrix(name, frame, keep_sparse=False))
    if dependencies.is_polars_dataframe(frame) and _converts_itself(frame):
        return frame.to_numpy()
    return _copied(name, wrapped(frame))


def wrapped(frame: Any) -> nw.DataFrame[Any]:
    if _is_batch(frame):
        return nw.from_arrow(frame, backend="pyarrow")
    return nw.from_native(frame, eager_only=True)


def _copied(name: str, frame: nw.DataFrame[Any]) -> Array:
    schema = frame.schema
    dtypes: set[Any] = set(map(type, schema.values()))
    if refused := {dtype for dtype in dtypes if not (dtype.is_numeric() or dtype is nw.Boolean)}:
        label = next(label for label, dtype in schema.items() if type(dtype) in refused)
        raise pandas_frames.not_numeric(name, label, schema[label])
    array = np.empty(frame.shape, np.float32 if dtypes == {nw.Float32} else np.float64, order="F")
    n_rows, n_columns = array.shape
    width = max(_SLAB_ENTRIES // max(n_rows, 1), 1)
    for start in range(0, n_columns, width):
        slab = frame if width >= n_columns else frame[:, start : start + width]
        if dtypes & {nw.Decimal, nw.Int128}:  # NumPy has no such types.
            slab = slab.select(nw.all().cast(nw.Float64))
        array[:, start : start + width] = slab.to_numpy()
    return array


def _is_pandas_or_polars(data: Any) -> bool:
    """Wrapping a small frame takes longer than predicting from it, so these two are asked first."""
    return dependencies.is_pandas_dataframe(data) or dependencies.is_polars_dataframe(data)


def _converts_itself(frame: Any) -> bool:
    """Polars needs no copy for one float type. For a mixture it needs two, so it must be small."""
    dtypes = set(map(str, set(frame.dtypes)))
    if dtypes in ({"Float32"}, {"Float64"}):
        return True
    is_small = math.prod(frame.shape) <= _SLAB_ENTRIES
    return is_small and "Float64" in dtypes and all(map(_NUMPY_TYPE.fullmatch, dtypes))


def _is_batch(data: Any) -> bool:
    """Arrow streams its tables as record batches, which narwhals must be told to read."""
    return isinstance(data, getattr(dependencies.get_pyarrow(), "RecordBatch", ()))
