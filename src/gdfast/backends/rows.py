"""What a back end offers the solvers: passes over rows that they never see, and samples of them.

Every sample is a `HostRows`, which is itself the back end for data in this process's memory.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gdfast.arrays import Array
from gdfast.backends import passes
from gdfast.backends.costs import DENSE, JOINT_OUTPUTS, Costs
from gdfast.backends.descent import Descent, Epochs
from gdfast.backends.host_dual import DualMatrix
from gdfast.backends.host_epochs import EpochRunner
from gdfast.backends.host_newton import NewtonSteps, newton_steps
from gdfast.backends.matrices import Matrix, host_matrix, stack_rows
from gdfast.backends.matrices.base import ColumnStatistics
from gdfast.backends.responses import Responses, Weights
from gdfast.backends.row_order import RowOrder
from gdfast.backends.sums import Moments, MomentsRequest, Pointwise, Sums
from gdfast.errors import check_finite
from gdfast.kernels import block as blocks
from gdfast.kernels.dense import RowMajor
from gdfast.losses import BaseLoss, BinaryLoss, SquaredError

T = TypeVar("T")

#: The most memory that a copy of some rows or some columns may take.
COPY_BYTES = 128 << 20
_PIECES_PER_COPY = 32
#: Rows that show the size of a score's terms, and how far those may exceed a slope in float32.
_FEW_ROWS, _MOST_CANCELLED = 16, 1e3
_LEAST_STRIDE = 4  # Between rows that are sampled in place.


class Rows(ABC):
    """X with its `Responses`. Parameters are float64 theta[output, column + 1] on the host."""

    n_columns: int
    n_targets: int
    weights: Weights
    dtype: np.dtype
    costs: Costs = DENSE
    #: The stored entries in an average row, if X is sparse.
    sparse_entries: float | None = None
    _n_passes = 0

    @abstractmethod
    def sums(
        self,
        loss: BaseLoss,
        theta: Array,
        request: MomentsRequest | None = None,
        coarse: bool = False,
    ) -> Sums:
        """One fused pass. NaN or infinity in X must leave the gradient not finite.

        A `coarse` one may multiply float32 rows in float32, where that is faster.
        """

    @abstractmethod
    def sample(self, count: int) -> "HostRows":
        """About `count` rows of positive weight, from all over, and the same on every call."""

    @abstractmethod
    def map(self, task: Callable[["HostRows"], T]) -> list[T]:
        """One pass on the CPU, in parts: what `task`, which must pickle, returns for each."""

    @abstractmethod
    def check_finite(self) -> None:
        """Raise a ValueError that names the first NaN or infinity in X or y, if there is one."""

    @property
    def row_entries(self) -> float:
        return self.n_columns if self.sparse_entries is None else self.sparse_entries

    @property
    def n_passes(self) -> int:
        """How often all rows have been read."""
        return self._n_passes

    def has_coarse_passes(self, n_outputs: int) -> bool:
        """Whether a `coarse` pass is any different."""
        return (
            self.dtype == np.float32 and self.sparse_entries is None and n_outputs >= JOINT_OUTPUTS
        )

    def single_precision_sums(self, loss: BaseLoss, theta: Array) -> Sums:
        """For a result in float32: `coarse`, where that can be seen to lose few of its digits."""
        return self.sums(loss, theta)

    def count_passes(self, count: int = 1) -> None:
        """A solver calls this only for its passes over a copy of all the rows."""
        self._n_passes += count

    def column_moments(self, center: Array, full: bool = False) -> Moments:
        """One pass: the weighted means of x - center, and of its squares or all its products."""
        zeros = np.zeros((self.n_targets, self.n_columns + 1))
        moments = self.sums(SquaredError(), zeros, MomentsRequest(center, full)).moments
        assert moments is not None
        return Moments(*(part / self.weights.total for part in (moments[0][0, :-1], moments[1][0])))

    def in_memory(self) -> "HostRows":
        """All rows of positive weight."""
        return self.sample(self.weights.n_rows)

    def thinned(self, count: int) -> "HostRows":
        """Like `sample`, but maybe evenly spaced, where that saves a copy."""
        return self.sample(count)

    def pieces(self) -> Iterator["HostRows"]:
        """The rows in small pieces or, where fetching them all is dear, a large sample."""
        yield from self.sample(self.largest_sample()).pieces()

    def in_order(self) -> Iterator["HostRows"]:
        """Every row of positive weight, in as few parts as memory allows."""
        yield self.in_memory()

    def check_small_batches(self) -> None:  # noqa: B027
        """Raise a ValueError if steps on fewer than all rows cannot be taken."""

    def largest_sample(self) -> int:
        """The most rows that `sample` should be asked for."""
        entries = self.row_entries * (1 if self.sparse_entries is None else 2)
        return int(COPY_BYTES // (entries * self.dtype.itemsize + 8 * self.n_targets + 8))

    def compacted(self) -> tuple["Rows", Array | None]:
        """Without the columns that no row stores, if that is most of them, as with hashed words.

        With it come the places of its parameters among these rows', or None if it is these rows.
        """
        return self, None

    def select_columns(self, columns: Array) -> "Rows | None":
        """The same rows with only these columns, where that is cheap."""
        return None

    def epochs(self, descent: Descent, limit: int) -> Epochs:
        """Advance `descent` by at least one epoch and at most `limit`.

        This one is batch descent. Back ends that take smaller batches extend it.
        """
        if not descent.is_batch_descent(self.weights):
            self.check_small_batches()
        sums = self.sums(descent.loss, descent.theta)
        return descent.end_epoch(descent.step(sums, self.weights.total))


class IndexedRows(Rows):
    """Rows that this process can fetch by their numbers."""

    def __init__(self, matrix: Any, responses: Responses) -> None:
        self.matrix, self.responses, self.weights = matrix, responses, responses.summary
        self.n_columns, self.n_targets = matrix.n_columns, responses.y.shape[1]
        self.dtype = matrix.dtype

    @abstractmethod
    def take(self, rows: Array) -> "HostRows":
        """A copy of some rows."""

    def sample(self, count: int) -> "HostRows":
        return self.take(self.responses.among_weighted(stratified(self.weights.n_rows, count)))

    def check_finite(self) -> None:
        self.matrix.check_finite()
        check_finite("y", self.responses.y)


class RowArrays(NamedTuple):
    """Some rows as plain arrays, which can travel between processes."""

    X: Any
    responses: Responses


class HostRows(IndexedRows):
    """Rows in this process's memory, passed over by CPU threads.

    Beyond `Rows`, it answers for each row. Such arrays are [output, row].
    """

    matrix: Matrix

    def __init__(self, matrix: Matrix, responses: Responses) -> None:
        super().__init__(matrix, responses)
        self.y, self.costs, self.n_threads = responses.y, matrix.costs, matrix.n_threads
        self.sparse_entries = matrix.row_entries if matrix.is_sparse else None

    @classmethod
    def stacked(cls, parts: Iterable[RowArrays], n_threads: int) -> "HostRows":
        matrices, responses = zip(*parts, strict=True)
        return cls(host_matrix(stack_rows(matrices), n_threads), Responses.stacked(responses))

    @property
    def row_weights(self) -> Array:
        return np.ones(len(self.y)) if self.responses.weights is None else self.responses.weights

    @property
    def offset(self) -> Array | float:
        """It broadcasts against [output, row]."""
        return 0.0 if self.responses.offset is None else self.responses.offset.T

    def sums(
        self,
        loss: BaseLoss,
        theta: Array,
        request: MomentsRequest | None = None,
        coarse: bool = False,
    ) -> Sums:
        self.count_passes()
        if request is None:
            return passes.fused_sums(self.matrix, self.responses, loss, theta, coarse=coarse)
        return passes.sums_with_moments(self.matrix, self.responses, loss, theta, request)

    def single_precision_sums(self, loss: BaseLoss, theta: Array) -> Sums:
        if self.has_coarse_passes(len(theta)):
            sums = self.sums(loss, theta, coarse=True)
            few = np.abs(self.array()[:: len(self.y) // _FEW_ROWS + 1]).max(axis=0)
            terms = np.einsum("cj,j->c", np.abs(theta[:, :-1]), few).max()
            # Large terms in other rows show in the targets that they cancel.
            if self.n_targets > 1 and not isinstance(loss, BinaryLoss):
                terms = max(terms, self.y.max(), -self.y.min())
            slope = math.sqrt(sums.squared_slope / (len(theta) * self.weights.total))
            if terms < _MOST_CANCELLED * slope and np.isfinite(sums.gradient).all():
                return sums
        return self.sums(loss, theta)

    def map(self, task: Callable[["HostRows"], T]) -> list[T]:
        self.count_passes()
        return [task(self)]

    def epochs(self, descent: Descent, limit: int) -> Epochs:
        epochs = EpochRunner(self.matrix, self.responses, descent, self.weights).run(limit)
        self.count_passes(len(epochs.objectives))
        return epochs

    def newton_steps(self, *arguments: Any) -> NewtonSteps:
        """Newton's method in one compiled call, for dense rows: see `host_newton.newton_steps`."""
        steps = newton_steps(self.matrix, self.responses, *arguments)
        self.count_passes(steps.n_passes)
        return steps

    def for_dual_ascent(self, center: Array, units: Array) -> DualMatrix:
        return DualMatrix(self.matrix, self.responses, center, units)

    # Other rows made from these

    def sample(self, count: int) -> "HostRows":
        return self if count >= len(self.y) == self.weights.n_rows else super().sample(count)

    def thinned(self, count: int) -> "HostRows":
        stride, by_rows = len(self.y) // count, isinstance(self.matrix.layout, RowMajor)
        if stride < _LEAST_STRIDE or self.weights.n_rows < len(self.y) or not by_rows:
            return self.sample(count)
        return self._sliced(slice(0, stride * count, stride), self.n_threads)

    def in_strides(self, count: int) -> "HostRows":
        """At least `count` evenly spaced rows or, where those would have to be copied, a sample."""
        stride = len(self.y) // count
        if stride > 1 and not isinstance(self.matrix.layout, RowMajor):
            return self.sample(min(count, self.largest_sample()))
        return self._sliced(slice(0, None, stride), self.n_threads) if stride > 1 else self

    def between(self, start: int, stop: int) -> "HostRows":
        """For one thread. Dense rows are not copied."""
        return self._sliced(slice(start, stop), 1)

    def _sliced(self, rows: slice, n_threads: int) -> "HostRows":
        return HostRows(host_matrix(self.matrix.X[rows], n_threads), self.responses.take(rows))

    def take(self, rows: Array) -> "HostRows":
        return self.with_array(*self.arrays(rows))

    def arrays(self, rows: Array) -> RowArrays:
        """A copy of some rows."""
        return RowArrays(self.matrix.take(rows), self.responses.take(rows))

    def pieces(self) -> Iterator["HostRows"]:
        length = max(self.largest_sample() // _PIECES_PER_COPY, 1)
        return map(self.take, RowOrder(len(self.y)).pieces(length))

    def compacted(self) -> tuple["HostRows", Array | None]:
        costs, n = self.costs, self.n_columns
        if costs.parameter * n > costs.entry * len(self.y) * self.row_entries:  # Worth a look.
            used = self.full_columns(0.5 / len(self.y))
            if 0 < 2 * len(used) < n and (part := self.select_columns(used)):
                return part, np.append(used, n)
        return self, None

    def select_columns(self, columns: Array) -> "HostRows | None":
        fits = self.matrix.column_bytes(columns) <= COPY_BYTES
        return self.with_array(self.array(columns)) if fits else None

    def select_target(self, target: int) -> "HostRows":
        return HostRows(self.matrix, self.responses.select_target(target))

    def with_array(self, X: Any, responses: Responses | None = None) -> "HostRows":
        return HostRows(host_matrix(X, self.matrix.n_threads), responses or self.responses)

    # Linear algebra

    def array(self, columns: Array | None = None) -> Any:
        """X or some of its columns, for NumPy or SciPy to read: an array, or CSR."""
        whole = columns is None or len(columns) == self.n_columns
        return self.matrix.X if whole else self.matrix.take_columns(columns)  # type: ignore[arg-type]

    def product(self, theta: Array, coarse: bool = False) -> Array:
        """x·w + b."""
        return self.matrix.scores(theta, coarse=coarse).T

    def scores(self, theta: Array, coarse: bool = False) -> Array:
        """x·w + b + offset."""
        scores = self.product(theta, coarse)
        return scores if self.responses.offset is None else scores + self.offset

    def transposed_product(self, factors: Array) -> Array:
        """The unweighted sums of `factors` times (x, 1), as [output, column + 1]."""
        negated = Responses(np.ascontiguousarray(-factors.T))  # At zero, each slope is -y.
        zeros = np.zeros((len(factors), self.n_columns + 1))
        return passes.fused_sums(self.matrix, negated, SquaredError(), zeros).gradient

    def squared_norms(self, center: Array, scale: Array) -> Array:
        """|(x - center) * scale|²."""
        return self.matrix.squared_norms(center, scale)

    def column_statistics(self) -> ColumnStatistics:
        return self.matrix.column_statistics()

    def full_columns(self, share: float) -> Array:
        """If X is sparse, the columns that at least this share of the rows store."""
        return self.matrix.full_columns(share)

    def pointwise(self, loss: BaseLoss, theta: Array, budget: float = 0.0) -> Pointwise:
        """For `budget` see `MomentsRequest`. This holds six numbers for each output and row."""
        return self.at_scores(loss, self.scores(theta), budget)

    def at_scores(self, loss: BaseLoss, scores: Array, budget: float = 0.0) -> Pointwise:
        count = len(self.y)
        block = blocks.new_block(len(scores), count)
        block[blocks.SCORE, :, :count], block[blocks.WEIGHT, :, :count] = scores, self.row_weights
        block[blocks.TARGET, : self.n_targets, :count] = self.y.T
        formulas = blocks.compile_slopes(loss), blocks.compile_curvatures(loss)
        blocks.differentiate(*formulas, block, count, float(budget))
        planes = blocks.SCORE, blocks.VALUE, blocks.SLOPE, blocks.CURVATURE
        return Pointwise(*(block[plane, :, :count] for plane in planes))


def stratified(n_rows: int, count: int) -> Array:
    """One position from each of `count` equal runs of rows, which suits sorted data too."""
    if count >= n_rows:
        return np.arange(n_rows)
    edges = (np.arange(count + 1) * (n_rows / count)).astype(np.int64)
    return edges[:-1] + (np.random.default_rng(0).random(count) * np.diff(edges)).astype(np.int64)
