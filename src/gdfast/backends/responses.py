"""What each row holds besides its x."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.kernels.fused import Data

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

    @classmethod
    def stacked(cls, parts: Sequence["Responses"]) -> "Responses":
        fields = zip(*(part._arrays for part in parts), strict=True)
        return cls(*(None if each[0] is None else np.concatenate(each) for each in fields))  # type: ignore[arg-type]

    @property
    def _arrays(self) -> tuple[Array | None, ...]:
        return self.y, self.weights

    @cached_property
    def summary(self) -> Weights:
        return Weights.of(self.weights, len(self.y))

    @cached_property
    def weighted_rows(self) -> Array | None:
        """The rows of positive weight, unless that is all of them."""
        everyone = self.weights is None or self.summary.n_rows == len(self.y)
        return None if everyone else np.flatnonzero(self.weights)  # type: ignore[arg-type]

    def among_weighted(self, positions: Array) -> Array:
        """The rows at these positions among those of positive weight."""
        return positions if self.weighted_rows is None else self.weighted_rows[positions]

    def take(self, rows: Array | slice) -> "Responses":
        def taken(array: Any) -> Any:
            return array[rows].copy() if isinstance(rows, slice) else array.take(rows, axis=0)

        return Responses(*(array if array is None else taken(array) for array in self._arrays))  # type: ignore[arg-type]

    def select_target(self, target: int) -> "Responses":
        return Responses(self.y[:, target, None].copy(), self.weights)

    def beside(self, layout: Any) -> Data:
        """As the kernels take them."""
        return Data(layout, self.y, _NONE if self.weights is None else self.weights)
