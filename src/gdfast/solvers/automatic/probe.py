"""A few rows, and what they say about each column before any pass is spent."""

from typing import NamedTuple

import numpy as np

from gdfast.arrays import EPSILON, Array
from gdfast.backends import HostRows, Rows

_MOST_ROWS, _LEAST_ROWS, _ENTRIES = 256, 64, 200_000
_FEW_ENTRIES = 20_000  # Reading all of these is cheaper than choosing some.
_SHARE_OF_A_SAMPLE = 8
#: A column's mean is no centre for it if it is this many times some value's size.
_UNTYPICAL = 1e4
#: The share of a sparse column that must be filled for it to count as dense, and be centred.
DENSE_SHARE = 0.9
_HARMLESS_CONSTANT, SAME_SIZE = 100.0, 1 + 1e-13
_SMALLEST_SQUARED = 1e-150
_NO_COLUMNS = np.zeros(0, np.int64)


class Survey(NamedTuple):
    probe: HostRows
    #: Where each column lies, and its root mean square.
    center: Array
    magnitude: Array
    #: Large columns that only repeat the intercept. Their gradient is all rounding.
    constant: Array


def survey(rows: Rows, centered: bool) -> Survey:
    """A constant column's centre is exact."""
    entries = rows.row_entries + 1
    count = int(min(max(_ENTRIES / entries, _LEAST_ROWS), _MOST_ROWS))
    count = rows.weights.n_rows if rows.weights.n_rows * entries < _FEW_ENTRIES else count
    probe = rows.sample(max(min(count, rows.largest_sample() // _SHARE_OF_A_SAMPLE), 2))
    mean, square, first, least = probe.column_statistics()
    magnitude = np.sqrt(square)
    if not ((largest := magnitude.max()) < np.inf and np.isfinite(probe.y).all()):
        rows.check_finite()
        raise ValueError("X has values too large to square in float64; rescale them")
    faint = magnitude < _SMALLEST_SQUARED
    if np.count_nonzero(faint) and abs(probe.array()[:, faint]).sum() > 0:
        raise ValueError("X has a column too small to square in float64; rescale it")

    center = np.where(np.abs(first - mean) <= len(probe.y) * EPSILON * np.abs(mean), first, mean)
    if rows.sparse_entries is not None:  # Centring fills a column in.
        center[mean**2 <= DENSE_SHARE * square] = 0.0
    # Less a mean that a few huge values have set, the ordinary ones would lose their digits.
    center[np.abs(mean) > _UNTYPICAL * least] = 0.0
    center = center if centered else np.zeros_like(center)
    harmless = largest <= _HARMLESS_CONSTANT
    constant = _NO_COLUMNS if harmless else _constant_columns(rows, center, magnitude)
    return Survey(probe, center, magnitude, constant)


def _constant_columns(rows: Rows, center: Array, magnitude: Array) -> Array:
    """A pass confirms those that are constant in the probe, unless they are too small to harm."""
    size = np.abs(center)
    (columns,) = np.nonzero((size > _HARMLESS_CONSTANT) & (magnitude <= size * SAME_SIZE))
    return columns[rows.column_moments(center).second[columns] == 0] if len(columns) else columns
