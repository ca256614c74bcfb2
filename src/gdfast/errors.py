"""What gdfast raises and warns with, and the checks that name a bad value."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np

from gdfast.arrays import Array, first_row

T = TypeVar("T")


class DivergenceError(ArithmeticError):
    """A run blew up. It keeps `epoch` and `stable_step` as attributes.

    Parameters
    ----------
    message : str
        What happened, and what to do.
    epoch : int, default=0
        The epoch in which it did.
    stable_step : float or None, default=None
        A learning rate that would not blow up, where one is known.

    Examples
    --------
    >>> import gdfast
    >>> try:
    ...     gdfast.minimize(lambda x: (x @ x, 2 * x), [1.0], learning_rate=1.5)
    ... except gdfast.DivergenceError as error:
    ...     print(round(error.stable_step, 6))
    0.5
    """

    def __init__(self, message: str, epoch: int = 0, stable_step: float | None = None) -> None:
        super().__init__(message)
        self.epoch = epoch
        self.stable_step = stable_step


class ConvergenceWarning(UserWarning):
    """The result is not the optimum. The message says why.

    Examples
    --------
    >>> import warnings
    >>> import gdfast
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     result = gdfast.fit([[-1.0], [1.0]], [0, 1], loss="log_loss")
    >>> caught[0].category.__name__, result.stop_reason
    ('ConvergenceWarning', 'no_finite_optimum')
    """


def check_number(
    name: str, value: Any, low: float = 0.0, high: float = math.inf, ends: str = "[)"
) -> float:
    """Return `value` as a float if it lies in the interval, whose brackets are `ends`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    above = number >= low if ends[0] == "[" else number > low
    below = number <= high if ends[1] == "]" else number < high
    if not (above and below):
        if (low, high) == (0.0, math.inf):
            wanted = "finite and " + ("not negative" if ends[0] == "[" else "positive")
        else:
            wanted = f"in {ends[0]}{low:g}, {high:g}{ends[1]}"
        raise ValueError(f"{name} must be {wanted}, not {value!r}")
    return number


def check_count(name: str, value: Any) -> int:
    """Return `value` as an int if it is a positive integer."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value!r}")
    return int(value)


def check_choice(name: str, value: Any, choices: Mapping[str, T]) -> T:
    """Look `value` up among the named `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {value!r}; the names are {', '.join(choices)}")
    return choices[value]


def check_finite(name: str, array: Array, columns: list[str] | None = None) -> None:
    """Raise a ValueError that names the first row with NaN or infinity, using little memory."""
    table = array.reshape(len(array), -1) if array.ndim != 2 else array
    step = max((1 << 20) // max(table.shape[1], 1), 1)
    for start in range(0, len(table), step):
        finite = np.isfinite(table[start : start + step])
        if not finite.all():
            row = start + first_row(~finite)
            column = int(np.argmin(finite[row - start]))
            where = place(row, column, columns) if columns or table.shape[1] > 1 else f"row {row}"
            raise not_finite(name, table[row, column], where)


def place(row: Any, column: int, columns: list[str] | None) -> str:
    return f"row {row}, column {repr(columns[column]) if columns else column}"


def not_finite(name: str, value: float, where: str) -> ValueError:
    return ValueError(f"{name} contains {'NaN' if np.isnan(value) else 'infinity'} at {where}")
