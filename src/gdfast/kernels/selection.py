"""Which rows a kernel visits: a run of consecutive ones, or a list in any order."""

from typing import NamedTuple

from gdfast.arrays import Array
from gdfast.jit.policy import inline_methods
from gdfast.jit.simd import get


@inline_methods
class Consecutive(NamedTuple):
    """Position i is row i."""

    n_rows: int

    def row(self, position: int) -> int:
        return position

    def upcoming(self, position: int) -> int:
        """The row to prefetch for a position that may lie past the end."""
        return position


@inline_methods
class Listed(NamedTuple):
    """Position i is row `rows[i]`."""

    rows: Array

    def row(self, position: int) -> int:
        return get(self.rows, position)

    def upcoming(self, position: int) -> int:
        return get(self.rows, min(position, self.rows.size - 1))


Selection = Consecutive | Listed
