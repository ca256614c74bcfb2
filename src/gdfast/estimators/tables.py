"""X and y by scikit-learn's rules. Its validation costs more than a small fit, so it only sees
input that is unusual or wrong, for which it has the conversions and the messages.
"""

from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.validation import check_array, validate_data

from gdfast import loading
from gdfast.loading import frames, inputs
from gdfast.loading.dataset import Names

FEW_PRODUCTS = 8192  # NumPy has finished this many before a kernel has been chosen.


class Table(NamedTuple):
    #: An array of numbers or a CSR matrix; or a Dask collection or GPU array, as it came.
    X: Any
    names: Names

    @property
    def n_columns(self) -> int:
        return int(_shape(self.X)[1])

    @property
    def is_local(self) -> bool:
        return isinstance(self.X, np.ndarray) or inputs.is_sparse(self.X)

    @property
    def dtype(self) -> type:
        """The type of the coefficients, which follow float32 input."""
        return np.float32 if self.is_local and self.X.dtype == np.float32 else np.float64


def read(X: Any) -> Table:
    names = _feature_names(X)
    return Table(_matrix(X), names)


def read_like_training(model: Any, X: Any) -> Table:
    """`read`, for a fitted `model` whose columns X must have."""
    names, expected = _feature_names(X), getattr(model, "feature_names_in_", None)
    if names != (None if expected is None else expected.tolist()):
        validate_data(model, _header(X, names), reset=False, skip_check_array=True, ensure_2d=False)
    table = Table(_matrix(X), names)
    if table.n_columns != getattr(model, "n_features_in_", table.n_columns):
        raise ValueError(
            f"X has {table.n_columns} features, but {type(model).__name__} is expecting "
            f"{model.n_features_in_} features as input"
        )
    return table


def read_targets(y: Any) -> Any:
    """A regressor's y, with its one or two dimensions."""
    require_targets(y)
    if isinstance(y, np.ndarray) and y.dtype.kind == "c":
        check_array(y, ensure_2d=False)
    return y if loading.is_lazy(y) else inputs.as_numbers("y", y)


def require_targets(y: Any) -> None:
    if y is None:
        raise ValueError("fitting requires y to be passed, but the target y is None")


def target_columns(y: Any) -> list[Any]:
    """A regressor's targets, one by one."""
    if len(y.shape) != 2:
        return [y]
    if hasattr(y, "columns"):
        return [y[name] for name in y.columns]
    return [y[:, j] for j in range(y.shape[1])] or [y]


def _matrix(X: Any) -> Any:
    if type(X) in (np.ndarray, np.memmap) and X.ndim == 2 and X.size and X.dtype.kind in "biuf":
        return X
    if frames.is_frame(X):
        return _matrix(frames.as_matrix(X))
    if loading.is_lazy(X) or loading.is_on_gpu(X):
        if len(_shape(X)) != 2:
            raise ValueError(f"X must have two dimensions, not {len(_shape(X))}")
        return X
    if not (np.ma.is_masked(X) or (inputs.is_sparse(X) and X.ndim == 2 and 0 not in X.shape)):
        X = check_array(X, accept_sparse=True, ensure_all_finite=False, input_name="X")
    return inputs.as_matrix(X)


def _shape(X: Any) -> tuple[Any, ...]:
    """An array on a GPU need offer nothing but its interface."""
    return X.shape if hasattr(X, "shape") else X.__cuda_array_interface__["shape"]


def _feature_names(X: Any) -> Names:
    if isinstance(X, np.ndarray):
        return None
    names = frames.column_names(X)
    if names is None and any(isinstance(label, str) for label in frames.column_labels(X)):
        raise TypeError("column names must be all strings or none; use X.columns.astype(str)")
    return names


def _header(X: Any, names: Names) -> Any:
    """Something with X's column names that scikit-learn can look at without computing it."""
    if names is None:
        return np.empty((0, 0))
    return X._meta if loading.is_lazy(X) else frames.wrapped(X)
