"""What every loader returns."""

from typing import NamedTuple, TypeAlias

from gdfast.arrays import Array
from gdfast.backends import Rows

#: The names of X's columns, if it had any.
Names: TypeAlias = list[str] | None


class Dataset(NamedTuple):
    rows: Rows
    n_outputs: int
    #: For a classification loss, the labels that the model's outputs stand for.
    classes: Array | None
    columns: Names = None
