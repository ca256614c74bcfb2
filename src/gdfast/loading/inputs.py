"""From what users hold to checked arrays."""

import sys
from typing import Any

import numpy as np

from gdfast.arrays import Array, first_row
from gdfast.backends.matrix import check_finite
from gdfast.loading import frames
from gdfast.loading.transfer import to_host
from gdfast.losses import BaseLoss

MAX_CLASSES = 10_000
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
    values = to_host(values)
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(
            f"{name} has a masked value at row {first_row(np.atleast_1d(values.mask))}"
        )
    if frames.is_frame(values):
        return frames.as_array(name, values)
    if is_sparse(values):
        raise TypeError(f"{name} must be dense, not a sparse matrix")
    try:
        array = np.asarray(values)
        if array.dtype.kind not in "biufO" or (array.dtype == object and _holds_text(array)):
            raise TypeError(f"it holds {'text' if array.dtype.kind in 'OSUT' else array.dtype}")
        return array if array.dtype in _FLOATS else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None


def _holds_text(array: Array) -> bool:
    return any(isinstance(value, str | bytes) for value in array.flat)


def as_matrix(X: Any) -> Any:
    """A 2-d float array or CSR matrix. A vector is one column."""
    if is_sparse(X):
        X = _as_csr(X)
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


def binary_classes(y: Any, targets: Array) -> Array:
    """The two labels, in the coding and type that `y` uses."""
    dtype = np.asarray(y[:1]).dtype
    return np.array([-1 if targets.min() < 0 else 0, 1], dtype if dtype.kind in "biuf" else float)


def as_classes(y: Any, n_rows: int) -> tuple[Array, Array]:
    """The sorted distinct labels, and each row's position among them."""
    classes, codes = find_classes(y, n_rows)
    check_class_count(len(classes))
    return classes, codes


def find_classes(y: Any, n_rows: int) -> tuple[Array, Array]:
    """Like `as_classes`, for a part of y, which may hold a single class."""
    y = np.asarray(y)
    y = y[:, 0] if y.ndim == 2 and y.shape[1] == 1 else y
    if y.ndim != 1:
        raise ValueError(f"y must hold one class label for each row, not shape {y.shape}")
    check_length("y", len(y), n_rows)
    if y.dtype.kind == "f":
        check_finite("y", y)
        if (fractional := y != np.floor(y)).any():
            row = first_row(fractional)
            raise ValueError(
                f"y must hold class labels, but row {row} holds {y[row]:g}, a continuous value"
            )
    if y.dtype.kind in "iuf" and y.size and y.min() >= 0 and y.max() < MAX_CLASSES:
        small = y.astype(np.intp, copy=False)  # Counting beats sorting.
        present = np.bincount(small) > 0
        classes, codes = np.flatnonzero(present).astype(y.dtype), (np.cumsum(present) - 1)[small]
    else:
        try:
            classes, codes = np.unique(y, return_inverse=True)
        except TypeError:
            raise ValueError("y mixes labels of different types, or has missing ones") from None
    return classes, codes


def check_class_count(count: int) -> None:
    if not 2 <= count <= MAX_CLASSES:
        reason = ": one class leaves nothing to tell apart" if count == 1 else ""
        raise ValueError(f"y must hold from 2 to {MAX_CLASSES} classes, not {count}{reason}")


def check_parameter_count(n_outputs: int, n_columns: int) -> None:
    if n_outputs * (n_columns + 1) > MAX_PARAMETERS:
        raise ValueError(
            f"{n_outputs} outputs times {n_columns} columns is past the limit of "
            f"{MAX_PARAMETERS:,} parameters"
        )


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
