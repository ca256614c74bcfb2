"""pandas and Polars frames as arrays, with at most one copy. Neither library is imported here."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from gdfast.arrays import Array


def _belongs_to(library: str, data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get(library), "DataFrame", ()))


def is_frame(data: Any) -> bool:
    return _belongs_to("pandas", data) or _belongs_to("polars", data)


def column_names(data: Any) -> list[str] | None:
    """Those of a frame, Dask's included, if they are all text."""
    names = list(getattr(data, "columns", ()))
    return [str(n) for n in names] if names and all(isinstance(n, str) for n in names) else None


def as_array(name: str, frame: Any) -> Array:
    """float32 if every column is, and float64 otherwise. Missing values become NaN."""
    dtypes = set(frame.dtypes)
    single = bool(dtypes) and all(str(dtype).lower() == "float32" for dtype in dtypes)
    dtype = np.float32 if single else np.float64
    if _belongs_to("polars", frame):
        if len(dtypes) == 1 and str(*dtypes) in ("Float32", "Float64"):
            return frame.to_numpy()
        columns = _polars_columns(name, frame)
    elif all(isinstance(each, np.dtype) and each.kind in "biuf" for each in dtypes):
        return frame.to_numpy(dtype)
    else:
        columns = _pandas_columns(name, frame)
    array = np.empty(frame.shape, dtype, order="F")
    for j, column in enumerate(columns):
        array[:, j] = column
    return array


def _polars_columns(name: str, frame: Any) -> Iterator[Array]:
    for column in frame.iter_columns():
        if not (column.dtype.is_numeric() or str(column.dtype) == "Boolean"):
            raise _not_numeric(name, column.name, column.dtype)
        yield column.cast(float).to_numpy()


def _pandas_columns(name: str, frame: Any) -> Iterator[Array]:
    for label, column in frame.items():
        if column.dtype.kind not in "biuf":  # Objects and categories may still be numbers.
            if column.dtype.kind != "O" or any(isinstance(value, str | bytes) for value in column):
                raise _not_numeric(name, label, column.dtype)
            column = column.astype(object).where(column.notna(), np.nan)
        try:
            yield column.to_numpy(np.float64, na_value=np.nan)
        except (TypeError, ValueError):
            raise _not_numeric(name, label, column.dtype) from None


def _not_numeric(name: str, label: Any, dtype: Any) -> ValueError:
    return ValueError(
        f"column {label!r} of {name} holds {dtype} values, not numbers; encode it or leave it out"
    )
