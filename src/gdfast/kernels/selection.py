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

    def run_length(self) -> int:
        """How many positions share one cache line of y."""
        return 8


@inline_methods
class Listed(NamedTuple):
    """Position i is row `rows[i]`."""

    rows: Array
    #: How much further on than it seems the rows to prefetch lie.
    lead: int = 0

    def row(self, position: int) -> int:
        return get(self.rows, position)

    def upcoming(self, position: int) -> int:
        return get(self.rows, min(position + self.lead, self.rows.size - 1))

    def run_length(self) -> int:
        return 1


Selection = Consecutive | Listed
