"""What each row holds besides its x."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.row_order import RowOrder
from gdfast.kernels.fused import NO_OFFSET, Data

_NONE = np.empty(0)


class Weights(NamedTuple):
    """A summary of the rows whose weight is above zero."""

    n_rows: int
    total: float
    least: float

    @classmethod
    def of(cls, weights: Array | None, n_rows: int) -> "Weights":
        if weights is None:
            return cls(n_rows, float(n_rows), 1.0)
        positive = weights > 0
        least = float(weights.min(where=positive, initial=np.inf))
        return cls(int(np.count_nonzero(positive)), float(weights.sum()), least)


@dataclass(frozen=True)
class Responses:
    y: Array  # A C-contiguous float [row, target].
    weights: Array | None = None  # float64 [row]
    offset: Array | None = None  # C-contiguous float64 [row, output], or one column for all.

    @classmethod
    def stacked(cls, parts: Sequence["Responses"]) -> "Responses":
        fields = zip(*(part._arrays for part in parts), strict=True)
        return cls(*(None if each[0] is None else np.concatenate(each) for each in fields))  # type: ignore[arg-type]

    @property
    def _arrays(self) -> tuple[Array | None, ...]:
        return self.y, self.weights, self.offset

    @cached_property
    def summary(self) -> Weights:
        return Weights.of(self.weights, len(self.y))

    @cached_property
    def row_order(self) -> RowOrder:
        """The rows of positive weight, as they lie."""
        every_row = self.weights is None or self.summary.n_rows == len(self.y)
        return RowOrder(self.summary.n_rows, None if every_row else np.flatnonzero(self.weights))  # type: ignore[arg-type]

    def among_weighted(self, positions: Array) -> Array:
        """The rows at these positions among those of positive weight."""
        visited = self.row_order.visited
        return positions if visited is None else visited[positions]

    def take(self, rows: Array | slice) -> "Responses":
        if isinstance(rows, slice):
            return self._map(lambda array: array[rows].copy())
        return self._map(lambda array: array.take(rows, axis=0))

    def empty(self, n_rows: int) -> "Responses":
        """Room for so many rows like these."""
        return self._map(lambda array: np.empty((n_rows, *array.shape[1:]), array.dtype))

    def _map(self, function: Callable[[Array], Array]) -> "Responses":
        return Responses(*(each if each is None else function(each) for each in self._arrays))  # type: ignore[arg-type]

    def select_target(self, target: int) -> "Responses":
        offset = self.offset
        if offset is not None and offset.shape[1] > 1:
            offset = offset[:, target, None].copy()
        return Responses(self.y[:, target, None].copy(), self.weights, offset)

    def beside(self, layout: Any) -> Data:
        """As the kernels take them."""
        weights = _NONE if self.weights is None else self.weights
        return Data(layout, self.y, weights, NO_OFFSET if self.offset is None else self.offset)
