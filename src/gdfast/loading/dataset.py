"""What every loader takes and returns."""

from typing import Any, NamedTuple, TypeAlias

from gdfast.arrays import Array
from gdfast.backends import Rows

#: The names of X's columns, if it had any.
Names: TypeAlias = list[str] | None


class RowInputs(NamedTuple):
    """The arguments that go row by row, or some rows of them, as the user made them."""

    X: Any = None
    y: Any = None
    sample_weight: Any = None
    offset: Any = None

    def beside_X(self) -> dict[str, Any]:
        """By name: y, and those of the others that were given."""
        optional = zip(self._fields[2:], self[2:], strict=True)
        return {"y": self.y} | {name: each for name, each in optional if each is not None}


#: From a loader: the rows, and the labels that a classification loss's outputs stand for.
Loaded: TypeAlias = tuple[Rows, Array | None]


class Dataset(NamedTuple):
    rows: Rows
    n_outputs: int
    #: For a classification loss, the labels that the model's outputs stand for.
    classes: Array | None
    columns: Names = None
