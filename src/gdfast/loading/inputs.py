"""From what users hold to checked arrays."""

import sys
from typing import Any

import numpy as np
from narwhals.dependencies import is_pyarrow_chunked_array

from gdfast.arrays import Array, first_row
from gdfast.errors import check_finite
from gdfast.loading import frames
from gdfast.loading.transfer import to_host
from gdfast.losses import BaseLoss, Multinomial

MAX_PARAMETERS = 100_000_000
_FLOATS = np.dtype(np.float64), np.dtype(np.float32)


def is_sparse(X: Any) -> bool:
    if isinstance(X, np.ndarray):
        return False
    # Whoever holds a sparse matrix has imported the module, and others need not wait for it.
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(X)


def as_numbers(name: str, values: Any) -> Array:
    """A float32 or float64 array, which is `values` itself where possible."""
    if type(values) is np.ndarray and values.dtype in _FLOATS:
        return values
    values = unmasked(name, values)
    if frames.is_frame(values):
        array = frames.as_array(name, values)
        check_finite(name, array, frames.column_names(values))  # While the names are at hand.
        return array
    if is_sparse(values):
        raise TypeError(f"{name} must be dense, not a sparse matrix")
    try:
        array = np.asarray(values)
        if array.dtype.kind not in "biufO" or (array.dtype == object and _holds_text(array)):
            raise TypeError(f"it holds {'text' if array.dtype.kind in 'OSUT' else array.dtype}")
        return array if array.dtype in _FLOATS else _as_float64(array)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None


def unmasked(name: str, values: Any) -> Any:
    """`values` on the host, unless one is masked or null, which `np.asarray` may hide."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(
            f"{name} has a masked value at row {first_row(np.atleast_1d(values.mask))}"
        )
    if is_pyarrow_chunked_array(values) and values.null_count:
        raise ValueError(
            f"{name} has a missing value at row {first_row(np.asarray(values.is_null()))}"
        )
    return to_host(values)


def is_missing(value: Any) -> bool:
    """Whether `value` is None, NaN, NaT or pandas' NA."""
    try:
        return value is None or bool(value != value)
    except TypeError:  # NA is neither equal to itself nor unequal.
        return True


def _as_float64(array: Array) -> Array:
    try:
        return array.astype(np.float64)
    except TypeError:  # pandas' NA has no float.
        missing = np.vectorize(is_missing, otypes=[bool])(array)
        return np.where(missing, np.nan, array).astype(np.float64)


def _holds_text(array: Array) -> bool:
    return any(isinstance(value, str | bytes) for value in array.flat)


def as_matrix(X: Any) -> Any:
    """A 2-d float array or CSR matrix. A vector is one column."""
    if len(shape := getattr(X, "shape", ())) == 2:
        check_shape(shape)  # Before any copy.
    if is_sparse(X):
        X = _as_csr(X)
    elif frames.is_frame(X):
        X = frames.as_matrix(X)
    else:
        X = as_numbers("X", X)
        X = X[:, None] if X.ndim == 1 else X
    check_shape(X.shape)
    return X


def check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(f"X must have one or two dimensions, not {len(shape)}")
    if 0 in shape:
        raise ValueError(f"X has no {'rows' if shape[0] == 0 else 'columns'}: its shape is {shape}")
    check_parameter_count(1, shape[1])


def _as_csr(X: Any) -> Any:
    if X.dtype.kind not in "biuf":
        raise ValueError(f"X must hold real numbers, not {X.dtype}")
    X = X.reshape(-1, 1) if X.ndim == 1 else X
    check_shape(X.shape)
    try:  # SciPy converts without checking, and its check edits the matrix that it is called on.
        if X.format in ("csc", "bsr"):
            type(X)((X.data, X.indices, X.indptr), shape=X.shape).check_format()
        elif X.format == "coo":
            type(X)((X.data, X.coords), shape=X.shape)
    except ValueError as error:
        raise ValueError(f"X is a malformed sparse matrix: {error}") from None
    X = X.tocsr()
    if X.dtype in _FLOATS:
        return X
    return type(X)((X.data.astype(np.float64), X.indices, X.indptr), shape=X.shape)


def check_length(name: str, length: int, n_rows: int) -> None:
    if length != n_rows:
        raise ValueError(f"X has {n_rows} rows but {name} has {length}")


def as_targets(y: Any, n_rows: int, loss: BaseLoss, dtype: np.dtype, weighted: bool) -> Array:
    """y[row, target], within the loss's domain."""
    y = as_numbers("y", y)
    if y.ndim not in (1, 2) or (y.ndim == 2 and y.shape[1] == 0):
        raise ValueError(f"y must have shape (rows,) or (rows, targets), not {y.shape}")
    check_length("y", len(y), n_rows)
    y = y.reshape(n_rows, -1)
    # The squared error hands NaN on to the sums, where it costs nothing to notice.
    if (weighted or not loss.quadratic) and not np.isfinite(y.sum()):
        check_finite("y", y)
    accepted = loss.accepts(y)
    if accepted is not None and not accepted.all():
        raise ValueError(
            f"y must be {loss.domain} for {type(loss).__name__}, but row {first_row(~accepted)} "
            f"holds {y[~accepted][0]:g}"
        )
    return np.require(y, np.result_type(y, dtype), ["C", "A", "E"])


def check_parameter_count(n_outputs: int, n_columns: int) -> None:
    if n_outputs * (n_columns + 1) > MAX_PARAMETERS:
        outputs = f" and {n_outputs:,} outputs" if n_outputs > 1 else ""
        raise ValueError(
            f"a model with {n_columns:,} columns{outputs} is past the limit of "
            f"{MAX_PARAMETERS:,} parameters"
        )


def count_outputs(loss: BaseLoss, n_targets: int, classes: Any, n_columns: int) -> int:
    n_outputs = len(classes) if isinstance(loss, Multinomial) else n_targets
    check_parameter_count(n_outputs, n_columns)
    return n_outputs


def as_weights(sample_weight: Any, n_rows: int) -> Array | None:
    """One float64 weight for each row. Some may be zero."""
    if sample_weight is None:
        return None
    weights = as_numbers("sample_weight", sample_weight)
    if weights.ndim == 0:
        weights = np.full(n_rows, weights)
    if weights.shape[1:] not in ((), (1,)):
        raise ValueError(f"sample_weight must have one dimension, not shape {weights.shape}")
    check_length("sample_weight", len(weights), n_rows)
    weights = np.require(weights.reshape(n_rows), np.float64, ["C", "A", "E"])
    if not (weights.min() >= 0 and np.isfinite(weights.max())):
        check_finite("sample_weight", weights)
        row = first_row(weights < 0)
        raise ValueError(
            f"sample_weight must not be negative, but row {row} holds {weights[row]:g}"
        )
    return weights


def as_offset(offset: Any, n_rows: int, n_outputs: int | None, check: bool = True) -> Array | None:
    """float64 [row, output], or one column for all outputs. With `check`, it must be finite."""
    if offset is None:
        return None
    array = as_numbers("offset", offset)
    if array.ndim == 0:
        array = np.full(n_rows, array)
    check_offset_shape(array.shape, n_outputs)
    check_length("offset", len(array), n_rows)
    array = np.require(array.reshape(n_rows, -1), np.float64, ["C", "A", "E"])
    with np.errstate(all="ignore"):
        if check and not np.isfinite(array.sum()):
            check_finite("offset", array)
    return array


def check_offset_shape(shape: tuple[int, ...], n_outputs: int | None) -> None:
    """`n_outputs` is None where it is not known yet."""
    if shape[1:] in ((), (1,), (n_outputs,)) or (
        n_outputs is None and len(shape) == 2 and shape[1]
    ):
        return
    several = "" if n_outputs == 1 else f" or (rows, {n_outputs or 'outputs'})"
    raise ValueError(f"offset must have shape (rows,){several}, not {shape}")


def as_parameters(name: str, values: Any, shape: tuple[int, ...]) -> Array:
    """A finite float64 copy of the given shape. Axes of length one may be missing or extra."""
    array = as_numbers(name, values)
    if [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
        expected = shape[1:] if shape[0] == 1 else shape
        raise ValueError(f"{name} must have shape {expected}, not {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} contains NaN or infinity")
    return array.astype(np.float64).reshape(shape)


def check_columns(n_columns: int, theta: Array) -> None:
    if n_columns != theta.shape[1] - 1:
        raise ValueError(f"X has {n_columns} columns but the model has {theta.shape[1] - 1}")
