"""What only pandas has, and narwhals does not read: blocks, sparse columns and objects."""

from typing import Any

import numpy as np
from narwhals.dependencies import get_pandas

from gdfast.arrays import Array

# With fewer sparse columns, the indices of the others would cost more than these save.
_LEAST_SPARSE_SHARE = 1 / 3


def as_matrix(name: str, frame: Any, keep_sparse: bool) -> Any:
    """An array or CSR: float32 if every column is, and float64 otherwise."""
    dtypes = frame.dtypes.tolist()
    distinct = set(dtypes)
    single = bool(distinct) and all(map(_is_float32, distinct))
    dtype = np.float32 if single else np.float64
    if all(isinstance(each, np.dtype) and each.kind in "biuf" for each in distinct):
        return frame.to_numpy(dtype)
    if keep_sparse and is_sparse(dtypes):
        return _as_csr(name, frame, dtype)
    array = np.empty(frame.shape, dtype, order="F")
    for j, (_, column) in enumerate(frame.items()):
        array[:, j] = _numbers(name, column)
    return array


def is_sparse(dtypes: list[Any]) -> bool:
    """The types alone decide, so that all chunks of one table are read alike."""
    return sum(map(_omits_zeros, dtypes)) > _LEAST_SPARSE_SHARE * len(dtypes)


def not_numeric(name: str, label: Any, dtype: Any) -> ValueError:
    return ValueError(
        f"column {label!r} of {name} holds {dtype} values, not numbers; encode it or leave it out"
    )


def _is_float32(dtype: Any) -> bool:
    return dtype.kind == "f" and str(getattr(dtype, "subtype", dtype)).lower() == "float32"


def _omits_zeros(dtype: Any) -> bool:
    """A sparse column may leave out another value, such as NaN."""
    is_sparse = isinstance(dtype, get_pandas().SparseDtype) and dtype.kind in "biuf"
    return is_sparse and dtype.fill_value is not get_pandas().NA and dtype.fill_value == 0


def _numbers(name: str, column: Any) -> Array:
    values = column
    if column.dtype.kind not in "biuf":  # Objects and categories may still be numbers.
        if column.dtype.kind != "O" or any(isinstance(value, str | bytes) for value in column):
            raise not_numeric(name, column.name, column.dtype)
        values = column.astype(object).where(column.notna(), np.nan)
    try:
        return values.to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError):
        raise not_numeric(name, column.name, column.dtype) from None


def _as_csr(name: str, frame: Any, dtype: type) -> Any:
    """Each column is dealt out to its rows, since building CSC first would be a second copy."""
    from scipy import sparse

    columns = [column for _, column in frame.items()]
    stored = [c.array.sp_index.indices if _omits_zeros(c.dtype) else slice(None) for c in columns]
    lengths = np.zeros(len(frame), np.int64)
    for rows in stored:
        lengths[rows] += 1
    n_stored = lengths.sum()
    index_type = sparse.get_index_dtype(maxval=max(n_stored, *frame.shape))
    indptr = np.concatenate([[0], lengths.cumsum()]).astype(index_type)
    values, indices = np.empty(n_stored, dtype), np.empty(n_stored, index_type)
    free = indptr[:-1].copy()
    for j, (column, rows) in enumerate(zip(columns, stored, strict=True)):
        at = free[rows]
        values[at] = _numbers(name, column) if isinstance(rows, slice) else column.array.sp_values
        indices[at] = j
        free[rows] += 1
    return sparse.csr_array((values, indices, indptr), shape=frame.shape)
