"""What a back end offers the solvers: a few passes over rows that they never see."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.descent import Descent, Epochs
from gdfast.losses import BaseLoss

if TYPE_CHECKING:
    from gdfast.backends.host import HostRows

T = TypeVar("T")

#: The most memory that a copy of some rows or some columns may take.
COPY_BYTES = 128 << 20


class MomentsRequest(NamedTuple):
    """Asks a pass for the moments of x - center, each row weighted by its curvature h.

    For a pair (a, a), h is the row's weight times `damping` plus the loss's second derivative in
    output a. A pair (a, b) is the multinomial's cross term, -weight p_a p_b.

    A `budget` above zero asks for a minorant's curvature instead: that of a parabola which stays
    below the row's weighted loss until it has risen this far above the tangent.
    """

    center: Array
    pairs: Array  # int64 [pair, 2]
    full: bool  # The whole matrix of second moments, or only its diagonal.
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
            return Sums(
                self.loss + other.loss,
                self.squared_slope + other.squared_slope,
                self.gradient + other.gradient,
                moments,
            )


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


class Rows(ABC):
    """X, y and the weights. Parameters are float64 theta[output, column + 1] on the host."""

    n_columns: int
    n_targets: int
    weights: Weights
    dtype: np.dtype
    #: The stored entries in an average row, if X is sparse.
    sparse_entries: float | None = None
    #: What a pass costs beyond its arithmetic, in CPU cycles. Solvers trade passes against it.
    pass_overhead: float = 3e5
    #: The passes over all rows so far.
    n_passes: int = 0

    @abstractmethod
    def sums(self, loss: BaseLoss, theta: Array, request: MomentsRequest | None = None) -> Sums:
        """One fused pass. NaN or infinity in X must leave the gradient not finite."""

    @abstractmethod
    def sample(self, count: int) -> "HostRows":
        """About `count` rows of positive weight, from all over, and the same on every call.

        A count of at least `weights.n_rows` gives all of them.
        """

    def thinned(self, count: int) -> "HostRows":
        """Like `sample`, but maybe evenly spaced, where that saves a copy."""
        return self.sample(count)

    @abstractmethod
    def map(self, task: Callable[["HostRows"], T]) -> list[T]:
        """One pass on the CPU, in parts: what `task`, which must pickle, returns for each."""

    @abstractmethod
    def check_finite(self) -> None:
        """Raise a ValueError that names the first NaN or infinity in X or y, if there is one."""

    def pieces(self) -> Iterator["HostRows"]:
        """The rows in small pieces or, where fetching them all is dear, a large sample."""
        yield from self.sample(self.largest_sample()).pieces()

    def in_order(self) -> Iterator["HostRows"]:
        """Every row of positive weight, in as few parts as memory allows."""
        yield self.sample(self.weights.n_rows)

    def check_small_batches(self) -> None:  # noqa: B027
        """Raise a ValueError if steps on fewer than all rows cannot be taken."""

    def largest_sample(self) -> int:
        """The most rows that `sample` should be asked for."""
        entries = self.n_columns if self.sparse_entries is None else 2 * self.sparse_entries
        return int(COPY_BYTES // (entries * self.dtype.itemsize + 8 * self.n_targets + 8))

    def select_columns(self, columns: Array) -> "Rows | None":
        """The same rows with only these columns, where that is cheap."""
        return None

    def epochs(self, descent: Descent, limit: int) -> Epochs:
        """Advance `descent` by at least one epoch and at most `limit`.

        This one is batch descent. Back ends that take smaller batches extend it.
        """
        sums = self.sums(descent.loss, descent.theta)
        objective = sums.loss / self.weights.total + descent.penalty.value(descent.theta)
        descent.step(sums.gradient, self.weights.total)
        descent.epochs_done += 1
        return Epochs(np.array([objective]), descent.theta[None].copy())


def spread_positions(n_rows: int, count: int) -> Array:
    """One position from each of `count` equal runs of rows, which suits sorted data too."""
    if count >= n_rows:
        return np.arange(n_rows)
    edges = (np.arange(count + 1) * (n_rows / count)).astype(np.int64)
    return edges[:-1] + (np.random.default_rng(0).random(count) * np.diff(edges)).astype(np.int64)
