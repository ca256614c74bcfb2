"""What every loader returns."""

from typing import NamedTuple

from gdfast.arrays import Array
from gdfast.backends.base import Rows


class Dataset(NamedTuple):
    rows: Rows
    n_outputs: int
    #: For a classification loss, the labels that the model's outputs stand for.
    classes: Array | None
    #: The names of X's columns, if it had any.
    columns: list[str] | None = None
