"""Which rows a kernel visits, and which it should prefetch."""

from typing import NamedTuple

from gdfast.arrays import Array
from gdfast.jit.policy import inline_methods
from gdfast.jit.simd import get, prefetch, put

Two = tuple[int, int]
Four = tuple[int, int, int, int]
_LEAD = 256  # Entries, which cover the latency of memory when a block is only a few rows.


@inline_methods
class Consecutive(NamedTuple):
    """Position i is row i."""

    n_rows: int

    def row(self, position: int) -> int:
        return position

    def adjacent(self, count: int) -> int:
        """How many of the next `count` positions are known to be the next rows in memory."""
        return count

    def four_starts(self, position: int, stride: int) -> Four:
        """Where the rows at four positions start in memory."""
        start = position * stride
        return start, start + stride, start + 2 * stride, start + 3 * stride

    def two_upcoming(self, first: int, group: int, gap: int, stream: int, stride: int) -> Two:
        """Where to prefetch, maybe past the end, during one group of four rows of a block.

        The next block is four streams of `gap` rows. This is for `stream` and the one after it.
        """
        position = first + (4 + stream) * gap + group
        return position * stride, (position + gap) * stride

    def fetch(self, array: Array, first: int, count: int, ahead: int, out: Array) -> None:
        """Copy the selected entries of a vector, and prefetch those `ahead` positions on."""
        for i in range(0, count, 8):
            prefetch(array, first + ahead + i)
        for i in range(count):
            put(out, i, get(array, first + i))


@inline_methods
class Quarters(NamedTuple):
    """One row from each quarter of a run in turn: memory serves four streams faster than one."""

    start: int
    quarter: int

    def row(self, position: int) -> int:
        return self.start + (position & 3) * self.quarter + (position >> 2)

    def four_starts(self, position: int, stride: int) -> Four:
        start, gap = (self.start + (position >> 2)) * stride, self.quarter * stride
        return start, start + gap, start + 2 * gap, start + 3 * gap

    def two_upcoming(self, first: int, group: int, gap: int, stream: int, stride: int) -> Two:
        a = (self.start + stream * self.quarter + (first >> 2) + group + gap) * stride + _LEAD
        return a, a + self.quarter * stride

    def fetch(self, array: Array, first: int, count: int, ahead: int, out: Array) -> None:
        i = 0
        while i + 4 <= count:
            a, b, c, d = self.four_starts(first + i, 1)
            put(out, i, get(array, a))
            put(out, i + 1, get(array, b))
            put(out, i + 2, get(array, c))
            put(out, i + 3, get(array, d))
            i += 4
        while i < count:
            put(out, i, get(array, self.row(first + i)))
            i += 1


@inline_methods
class Listed(NamedTuple):
    """Position i is row `rows[i]`."""

    rows: Array
    #: How much further on than it seems the rows to prefetch lie.
    lead: int = 0

    def row(self, position: int) -> int:
        return get(self.rows, position)

    def adjacent(self, count: int) -> int:
        return 0

    def upcoming(self, position: int) -> int:
        return get(self.rows, min(position + self.lead, self.rows.size - 1))

    def four_starts(self, position: int, stride: int) -> Four:
        a, b = get(self.rows, position), get(self.rows, position + 1)
        c, d = get(self.rows, position + 2), get(self.rows, position + 3)
        return a * stride, b * stride, c * stride, d * stride

    def two_upcoming(self, first: int, group: int, gap: int, stream: int, stride: int) -> Two:
        position = first + (4 + stream) * gap + group
        return self.upcoming(position) * stride, self.upcoming(position + gap) * stride

    def fetch(self, array: Array, first: int, count: int, ahead: int, out: Array) -> None:
        for i in range(count):
            prefetch(array, self.upcoming(first + ahead + i))
            put(out, i, get(array, get(self.rows, first + i)))


Selection = Consecutive | Quarters | Listed
