"""The order in which epochs visit the rows. It is the same on every back end."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.threads import fold
from gdfast.kernels.shuffle import draw_round_keys, fill_order


class RowOrder(NamedTuple):
    n_rows: int
    #: The rows that take part, unless that is all of them.
    visited: Array | None = None
    #: From `draw_round_keys`. None visits the rows as they lie.
    keys: Array | None = None

    def shuffled(self, rng: np.random.Generator | None, n_epochs: int = 1) -> "RowOrder":
        keys = None if rng is None else draw_round_keys(rng, self.n_rows, n_epochs)
        return self._replace(keys=keys)

    def rows(self, start: int, stop: int, n_epochs: int = 1, split: tuple = (1, 1)) -> Array:
        """rows[epoch, i] from position `start` to `stop`. `split` is the parts and the threads."""
        order = np.empty((n_epochs, min(stop, self.n_rows) - start), np.int64)

        def task(first: int, end: int) -> None:
            fill_order(keys, self.n_rows, start + first, order[:, first:end])  # type: ignore[arg-type]

        if (keys := self.keys) is None:
            order[:] = np.arange(start, start + order.shape[1])
        else:
            fold(task, order.shape[1], *split)
        return order if self.visited is None else self.visited[order]

    def pieces(self, length: int) -> Iterator[Array]:
        """One epoch's rows, `length` at a time."""
        return (self.rows(start, start + length)[0] for start in range(0, self.n_rows, length))
