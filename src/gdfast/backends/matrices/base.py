"""What every kind of matrix offers."""

import math
import operator
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.costs import Costs
from gdfast.backends.matrices.products import Multiplier
from gdfast.backends.threads import fold
from gdfast.jit.simd import padded
from gdfast.kernels.curvature import Moments
from gdfast.kernels.fused import Evaluation, score_pass
from gdfast.kernels.selection import Consecutive, Selection

_BLOCK_BYTES = 48 << 10  # Two blocks, one in use and one on its way, fit any L2 cache.
_LONGEST_BLOCK, _BLOCK_SCORES = 1024, 4096
_PART_OVERHEADS = 100  # A part is at least this many times as long as starting it.
_THREADED_CYCLES = 1.6e6  # Less work than this is done before a second thread has woken.
_LONGEST_PART_CYCLES = 1e8  # Ctrl-C is noticed between parts.


class ColumnStatistics(NamedTuple):
    mean: Array
    mean_square: Array
    first: Array
    #: The smallest size above zero among a few rows, or infinity if that is not known.
    least: Array | float


class Matrix(ABC):
    #: As NumPy or SciPy holds it, and as the kernels read it.
    X: Any
    layout: Any
    #: The stored entries in an average row.
    row_entries: float
    is_sparse: bool
    costs: Costs

    def __init__(self, X: Any, n_threads: int, columns: list[str] | None = None) -> None:
        self.n_threads, self.columns = n_threads, columns
        self.n_rows, self.n_columns = map(int, X.shape)
        self.dtype: np.dtype = X.dtype

    @abstractmethod
    def take(self, rows: Array) -> Any:
        """A copy of some rows, row-major or CSR."""

    @abstractmethod
    def take_columns(self, columns: Array) -> Any:
        """Some columns, not to be modified."""

    @abstractmethod
    def column_bytes(self, columns: Array) -> int:
        """The memory that `take_columns` needs."""

    @abstractmethod
    def column_statistics(self) -> ColumnStatistics:
        """Over the rows, without their weights."""

    @abstractmethod
    def squared_norms(self, center: Array, scale: Array) -> Array:
        """|(x - center) * scale|² for each row."""

    @abstractmethod
    def add_moments(self, evaluation: Evaluation, start: int, stop: int, moments: Moments) -> None:
        """Run the curvature pass over the rows from `start` to `stop`."""

    @abstractmethod
    def check_finite(self) -> None:
        """Raise a ValueError that names the first NaN or infinity."""

    def full_columns(self, share: float) -> Array:
        """Among sparse columns, those that at least this share of the rows store."""
        return np.zeros(0, np.int64)

    def multiplier(self, theta: Array, coarse: bool = False) -> Multiplier:
        """For `coarse` see `Rows.sums`."""
        return Multiplier(theta)

    def block_length(self, multiplier: Multiplier, in_quarters: bool = False) -> int:
        """How many rows a pass takes at a time."""
        return padded(
            min(self._rows_per_block(multiplier, in_quarters), max(self.n_rows, 1)),
            multiplier.lanes,
        )

    def runs(
        self, multiplier: Multiplier, start: int, stop: int
    ) -> list[tuple[Selection, int, int]]:
        """The fastest way through a run of rows, as selections with their ranges of positions."""
        return [(Consecutive(self.n_rows), start, stop)]

    def row_cycles(self, n_outputs: int = 1) -> float:
        return self.costs.row(self.row_entries, n_outputs)

    def n_parts(self, cycles: float, cycles_per_part: float = 0.0) -> int:
        """How to split work. It depends on the data alone, never on the threads."""
        if cycles < max(_THREADED_CYCLES, 8 * cycles_per_part):
            return 1
        # More parts suit more cores, but each costs a call from Python and sums of its own.
        count = min(
            math.sqrt(2 * cycles / _THREADED_CYCLES),
            cycles / (_PART_OVERHEADS * cycles_per_part + 1),
        )
        least = math.ceil(
            cycles / (2 * _LONGEST_PART_CYCLES + 2 * _PART_OVERHEADS * cycles_per_part)
        )
        return 2 * max(int(count / 2), least)

    def scores(self, theta: Array, dtype: Any = np.float64, coarse: bool = False) -> Array:
        """x·w + b for each [row, output]. Raises a ValueError if X is not finite."""
        out = np.empty((self.n_rows, len(theta)), dtype)
        multiplier = self.multiplier(theta, coarse)
        length = self.block_length(multiplier, in_quarters=True)

        def task(start: int, stop: int) -> bool:
            arrays = multiplier.products(length), multiplier.theta, np.zeros((len(theta), length))
            runs = self.runs(multiplier, start, stop)
            return all([score_pass(self.layout, *arrays, out, *run) for run in runs])  # noqa: C419

        n_parts = self.n_parts(self.n_rows * self.row_cycles(len(theta)))
        if not fold(task, self.n_rows, n_parts, self.n_threads, operator.and_):
            self.check_finite()
        return out

    def _rows_per_block(self, multiplier: Multiplier, in_quarters: bool) -> int:
        return self._rows_in(_BLOCK_BYTES, multiplier)

    def _rows_in(self, n_bytes: int, multiplier: Multiplier) -> int:
        fitting = int(n_bytes // max(self.row_entries * self.X.dtype.itemsize, 1))
        return min(max(fitting, 4), _LONGEST_BLOCK, max(_BLOCK_SCORES // multiplier.n_outputs, 16))
