"""Class labels: checking them, and finding the classes that they stand for."""

import math
from numbers import Number
from typing import Any

import numpy as np
from narwhals.dependencies import is_pyarrow_table

from gdfast.arrays import Array, first_row
from gdfast.errors import check_finite
from gdfast.loading import inputs

MAX_CLASSES = 10_000


def as_array(name: str, values: Any) -> Array:
    """Like `np.asarray`, which would drop a mask, and turn a NaN among strings into "nan"."""
    if is_pyarrow_table(values) and values.num_columns == 1:
        return as_array(name, values.column(0))[:, None]
    array = np.asarray(inputs.unmasked(name, values))
    if array.dtype.kind in "SU" and isinstance(values, list | tuple):
        _checked_objects(name, np.array(values, object).ravel())
    return array


def as_labels(name: str, values: Any) -> Array:
    """A vector of labels of one type, none of them missing or continuous."""
    labels = as_array(name, values)
    labels = labels[:, 0] if labels.ndim == 2 and labels.shape[1] == 1 else labels
    if labels.ndim != 1:
        raise ValueError(f"{name} must hold one class label for each row, not shape {labels.shape}")
    if labels.dtype.kind in "OT":
        return _checked_objects(name, labels)
    if labels.dtype.kind in "mM" and (missing := np.isnat(labels)).any():
        raise _missing(name, first_row(missing))
    if labels.dtype.kind == "f":
        check_finite(name, labels)
        if (fractional := labels != np.floor(labels)).any():
            raise _continuous(name, first_row(fractional), labels[fractional][0])
    return labels


def encode(labels: Array) -> tuple[Array, Array]:
    """The sorted distinct labels, and each row's position among them."""
    small = labels.dtype.kind in "iuf" and labels.size
    if small and labels.min() >= 0 and labels.max() < MAX_CLASSES:
        integers = labels.astype(np.intp, copy=False)  # Counting beats sorting.
        present = np.bincount(integers) > 0
        return np.flatnonzero(present).astype(labels.dtype), (np.cumsum(present) - 1)[integers]
    try:
        return np.unique(labels, return_inverse=True)
    except TypeError as error:
        raise ValueError(f"the class labels cannot be sorted: {error}") from None


def binary_classes(y: Any, targets: Array) -> Array:
    """The two labels, in the coding and type that `y` uses."""
    dtype = np.asarray(y[:1]).dtype
    return np.array([-1 if targets.min() < 0 else 0, 1], dtype if dtype.kind in "biuf" else float)


def check_count(name: str, count: int) -> None:
    if not 2 <= count <= MAX_CLASSES:
        reason = ": one class leaves nothing to tell apart" if count == 1 else ""
        raise ValueError(f"{name} must hold from 2 to {MAX_CLASSES} classes, not {count}{reason}")


def _checked_objects(name: str, labels: Array) -> Array:
    """Numbers come back as an array of numbers, as if they had never been objects."""
    objects = labels.tolist()
    try:
        distinct = list(dict.fromkeys(objects))  # In the order of their first rows.
    except TypeError as error:
        raise ValueError(f"{name} must hold one class label for each row: {error}") from None

    def row_of(label: Any) -> int:
        return next(row for row, other in enumerate(objects) if other is label)

    for label in distinct:
        if inputs.is_missing(label):
            raise _missing(name, row_of(label))
        if _is_number(label) and not (math.isfinite(label) and label == int(label)):
            raise _continuous(name, row_of(label), label)
        if _is_number(label) != _is_number(distinct[0]):
            raise ValueError(
                f"{name} mixes labels of different types: row 0 holds {distinct[0]!r}, and row "
                f"{row_of(label)} holds {label!r}"
            )
    if distinct and _is_number(distinct[0]):
        return labels.astype(np.array(distinct).dtype)
    return labels


def _is_number(label: Any) -> bool:
    return isinstance(label, Number | np.bool_) and not isinstance(label, complex)


def _missing(name: str, row: int) -> ValueError:
    return ValueError(f"{name} has a missing label at row {row}")


def _continuous(name: str, row: int, value: Any) -> ValueError:
    return ValueError(
        f"{name} must hold class labels, but row {row} holds {float(value):g}, a continuous value"
    )
