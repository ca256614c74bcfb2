"""What a pass over the rows is asked for, and what it returns."""

import operator
from typing import NamedTuple

import numpy as np

from gdfast.arrays import Array


class MomentsRequest(NamedTuple):
    """Asks a pass for the moments of x - center, each row weighted by its curvature h.

    For a pair (a, a), h is the row's weight times `damping` plus the loss's second derivative in
    output a. A pair (a, b) is the multinomial's cross term, -weight p_a p_b.

    A `budget` above zero asks for a minorant's curvature instead: that of a parabola which stays
    below the row's weighted loss until it has risen this far above the tangent.
    """

    center: Array
    full: bool  # The whole matrix of second moments, or only its diagonal.
    pairs: Array = np.zeros((1, 2), np.int64)  # [pair, 2]
    damping: float = 0.0
    budget: float = 0.0


class Moments(NamedTuple):
    first: Array  # [pair, column + 1]: the sums of h (x - center), and last the sum of h.
    second: Array  # [pair, column, column], valid on and below the diagonal; or [pair, column].


class Sums(NamedTuple):
    """Weighted sums over rows."""

    loss: float
    squared_slope: float  # Of the loss's derivative.
    gradient: Array  # [output, column + 1], the intercept's last.
    moments: Moments | None = None

    def plus(self, other: "Sums") -> "Sums":
        """The sums over both sets of rows."""
        with np.errstate(all="ignore"):
            moments = None
            if self.moments and other.moments:
                moments = Moments(*map(np.add, self.moments, other.moments))
            return Sums._make([*map(operator.add, self[:3], other[:3]), moments])


class Pointwise(NamedTuple):
    """The loss at each [output, row], without the rows' weights.

    For the multinomial, the whole of a row's `value` stands under the first output, and the
    products of two classes' `score` are minus the curvatures between them.
    """

    score: Array
    value: Array
    slope: Array
    curvature: Array
