"""`penalty_factor` and `bounds`, from what users write to a `Penalty` of vectors."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from narwhals.dependencies import is_pandas_series, is_polars_series

from gdfast.arrays import Array
from gdfast.loading import inputs
from gdfast.loading.dataset import Names
from gdfast.penalty import Penalty

_ENDLESS = 1e150


def for_columns(
    uniform: Penalty, penalty_factor: Any, bounds: Any, n_columns: int, columns: Names
) -> Penalty:
    """It stays a penalty of numbers if it treats all columns alike, since those step faster."""
    if penalty_factor is None and bounds is None:
        return uniform

    def refuse(bad: Array, demand: str, *found: Array) -> None:
        if bad.any():
            j = int(np.argmax(bad))
            values = " and ".join(f"{each[j]}" for each in found)
            raise ValueError(
                f"{demand}, but column {repr(columns[j]) if columns else j} has {values}"
            )

    factors = np.ones(n_columns)
    if penalty_factor is not None:
        factors = _by_column("penalty_factor", penalty_factor, 1.0, n_columns, columns)
    sound = np.isfinite(factors) & (factors >= 0)
    refuse(~sound, "penalty_factor must be finite and not negative", factors)

    pair = (None, None) if bounds is None else bounds
    is_sequence = isinstance(pair, tuple | list) or (isinstance(pair, np.ndarray) and pair.ndim)
    if not is_sequence or len(pair) != 2:
        raise ValueError("bounds must be a pair (lower, upper)")
    lower = _by_column("bounds[0]", pair[0], -math.inf, n_columns, columns)
    upper = _by_column("bounds[1]", pair[1], math.inf, n_columns, columns)
    refuse(~(lower < math.inf), "the lower bounds must not be NaN or +inf", lower)
    refuse(~(upper > -math.inf), "the upper bounds must not be NaN or -inf", upper)
    refuse(lower > upper, "bounds must have lower <= upper", lower, upper)

    # Such as the largest float, which people write for infinity, and whose square overflows.
    lower, upper = (
        np.where(lower < -_ENDLESS, -np.inf, lower),
        np.where(upper > _ENDLESS, np.inf, upper),
    )

    vectors = np.array(uniform.for_columns(n_columns).vectors)
    vectors[:, :-1] = uniform.l1 * factors, uniform.l2 * factors, lower, upper
    penalty = Penalty(*vectors)
    return Penalty(*vectors[:2, 0].tolist()) if penalty.is_uniform else penalty


def _by_column(name: str, values: Any, default: float, n_columns: int, columns: Names) -> Array:
    """One float64 for each column. A bound may also be one for all, and None where it is absent."""
    is_bound = math.isinf(default)
    if is_bound and is_pandas_series(values):
        values = values.astype(object).where(values.notna(), None)
    elif is_polars_series(values):
        values = values.to_list()
    # A series whose index merely counts is a list.
    is_labelled = is_pandas_series(values) and list(values.index) != list(range(len(values)))
    if is_labelled or isinstance(values, Mapping):
        values = _in_column_order(name, values, default, columns)
    if is_bound and values is None:
        values = default
    elif is_bound and (isinstance(values, list | tuple) or _holds_objects(values)):
        values = [default if value is None else value for value in values]
    array = inputs.as_numbers(name, values).astype(np.float64)
    if array.shape != (n_columns,) and not (is_bound and array.ndim == 0):
        raise ValueError(
            f"{name} must have one value for each of X's {n_columns} columns, not shape "
            f"{array.shape}"
        )
    return np.broadcast_to(array, n_columns)


def _in_column_order(name: str, values: Any, default: float, columns: Names) -> list[Any]:
    if columns is None:
        raise ValueError(
            f"{name} goes by column names, but X has none: pass a frame whose names are all text, "
            "or one value for each column"
        )
    known, by_name = set(columns), {}
    for key, value in values.items():
        if key not in known or key in by_name:
            fault = " twice" if key in by_name else ", which X does not have"
            raise ValueError(f"{name} names the column {key!r}{fault}")
        by_name[key] = value
    return [by_name.get(column, default) for column in columns]


def _holds_objects(values: Any) -> bool:
    """Whether it is an array or a pandas series that may hold None."""
    is_array = isinstance(values, np.ndarray) or is_pandas_series(values)
    return is_array and values.ndim == 1 and values.dtype == object
