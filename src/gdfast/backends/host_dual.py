"""Setting up dual ascent on rows in memory."""

from typing import NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.matrices import Matrix, pad_columns
from gdfast.backends.responses import Responses
from gdfast.jit.simd import LANES, aligned_zeros, padded
from gdfast.kernels import dual_steps as planes
from gdfast.kernels.dense import RowMajor
from gdfast.kernels.dual import Dual, Effort, Parameters, sweep
from gdfast.kernels.dual_rows import (
    DenseRows,
    DualRows,
    InterleavedRows,
    SparseRows,
    add_rows,
    measure_rows,
)
from gdfast.kernels.dual_steps import Steps
from gdfast.penalty import Penalty

#: Entries of a sparse row up to which a visit's fixed cost outweighs theirs. Longer rows are better
#: visited only for the outputs that need them.
_SHORT_ROW = 64
_DENSE_OUTPUTS = 4  # That take about as long as reading a row from memory.
_ALL = 2**LANES - 1
_NO_LIMITS, _NONE = np.empty((0, 3)), np.empty(0)


class DualMatrix:
    """Dense rows as (x - center) * units, or sparse ones as x * units."""

    def __init__(self, matrix: Matrix, responses: Responses, center: Array, units: Array) -> None:
        self.matrix, self.responses, self.layout = matrix, responses, matrix.layout
        self.center = 0 * center if matrix.is_sparse else center
        self._standard = pad_columns(self.center), pad_columns(units)
        if matrix.is_sparse and (units != 1).any():
            stored = slice(matrix.X.nnz)
            values = self.layout.values[stored] * units[self.layout.indices[stored]]
            self.layout = self.layout._replace(values=values)
        elif not (matrix.is_sparse or isinstance(self.layout, RowMajor)):
            n = matrix.n_columns
            self.layout = RowMajor(matrix.take(np.arange(matrix.n_rows)).ravel(), n, n)

    def rows(self, n_outputs: int) -> DualRows:
        """For one thread."""
        if self.matrix.is_sparse:
            return (SparseRows if n_outputs == 1 else InterleavedRows)(self.layout)
        return DenseRows.of(self.layout, *self._standard)

    def squared_lengths(self) -> Array:
        if not self.matrix.is_sparse:
            return self.matrix.squared_norms(
                *(each[: self.matrix.n_columns] for each in self._standard)
            )
        lengths = np.empty(self.matrix.n_rows)
        measure_rows(SparseRows(self.layout), lengths)
        return lengths

    def groups(self, n_outputs: int) -> list[range]:
        """Independent outputs that should share their sweeps. Threads share the groups."""
        size = LANES if self.matrix.row_entries <= _SHORT_ROW else 1
        size = size if self.matrix.is_sparse else _DENSE_OUTPUTS
        count = -(-n_outputs // size)
        count += count % 2 * (1 < count < n_outputs)
        return [range(i * n_outputs // count, (i + 1) * n_outputs // count) for i in range(count)]


class Regularizer(NamedTuple):
    """Some columns' penalty, over the ridge of the steps."""

    penalty: Penalty
    #: The share of that ridge which is a proximal term's, for each column.
    proximal: Array

    def starting_at(self, w: Array, by_column: bool) -> Parameters:
        """`w` must be laid out for the kernels, and within the bounds."""
        held = self.proximal.any()
        moving = (self.proximal, w.copy()) if held else (_NONE, _NONE.reshape(0, 0))
        if not self.penalty.kinked:
            return Parameters(w, w, _NO_LIMITS, *moving)
        l1, _, lower, upper = self.penalty.vectors
        limited = w.copy()
        view = (limited.T if by_column else limited)[:, : len(l1)]
        view[:] = self.penalty.projected(view)
        return Parameters(w, limited, np.column_stack([l1, lower, upper]), *moving)


class DualProblem(NamedTuple):
    matrix: DualMatrix
    steps: Steps
    ridge: float
    #: A few columns beside X's as block[row, column], and each row's squared length with them.
    block: Array
    lengths: Array
    own: Regularizer
    beside: Regularizer
    #: See `Effort`.
    least_margin: float


class Sweeps:
    """The state of dual ascent for some outputs, from slopes of zero. Sums are over the rows."""

    def __init__(self, problem: DualProblem, outputs: range, block_start: Array) -> None:
        matrix, k, self._problem = problem.matrix, len(outputs), problem
        rows, (m, n) = matrix.rows(k), matrix.matrix.X.shape
        self._by_column, self._n_columns = isinstance(rows, InterleavedRows), n
        w = aligned_zeros((n, padded(k)) if self._by_column else (k, padded(n)))
        self._all_rows = matrix.responses.among_weighted(np.arange(matrix.responses.summary.n_rows))
        self._dual = Dual(
            matrix.responses.beside(rows),
            outputs.start,
            k,
            1 / problem.ridge,
            problem.block,
            problem.lengths,
            problem.own.starting_at(w, self._by_column),
            problem.beside.starting_at(pad_columns(block_start.T), by_column=True),
            slopes=aligned_zeros((m, padded(k) if k > 1 else 1)),
            active=np.full(m, _ALL, np.uint8),
            order=self._all_rows.copy(),
            lanes=aligned_zeros((planes.PLANES, padded(k))),
        )
        self._lanes = self._dual.lanes[:, :k]
        self._lanes[planes.MARGIN] = np.inf
        #: The outputs that are not done. The caller clears them.
        self.running = np.ones(k, bool)
        self._count, self._n_calls = len(self._all_rows), 0
        self.slopes = self._dual.slopes[:, :k]

    @property
    def coefficients(self) -> Array:
        """A view, as [output, column]."""
        return self._by_output(self._dual.coefficients.w)

    @property
    def block_coefficients(self) -> Array:
        return self._dual.block_coefficients.w.T[: len(self.running)]

    @property
    def active_rows(self) -> Array:
        """No other has a slope between its limits."""
        return self._dual.order[: self._count]

    def ascend(self, goals: Array, share: float, budget: int) -> tuple[Array, Array, int]:
        """See `kernels.dual.sweep`. Returns the last sweep's losses and gaps, and the visits."""
        self._lanes[planes.GOAL] = np.where(self.running, goals, np.inf)
        visits = self._sweep(self._count, budget, share)
        return self._lanes[planes.VALUE].copy(), self._lanes[planes.GAP].copy(), visits

    def measure(self, moved: Array | None = None) -> tuple[Array, Array]:
        """The losses and the rows' gaps, with other slopes for the active rows if they are `moved`.

        Rows that should move become active.
        """
        changed = self.active_rows.copy() if moved is not None else slice(0)
        own = self.slopes[changed].copy()
        self.slopes[changed] = own if moved is None else moved
        self._dual.active[:], self._dual.order[:] = _ALL, self._all_rows
        self._sweep(len(self._all_rows), 0, 0.0)
        self.slopes[changed] = own
        return self._lanes[planes.VALUE].copy(), self._lanes[planes.GAP].copy()

    def transposed_product(self, rows: Array, factors: Array) -> Array:
        """The sums of factors[listed row, output] times those rows, as [output, column]."""
        sums = aligned_zeros(self._dual.coefficients.w.shape)
        add_rows(self._dual.data.X, rows, pad_columns(factors), sums)
        return self._by_output(sums)

    def _by_output(self, w: Array) -> Array:
        return (w.T if self._by_column else w)[: len(self.running), : self._n_columns]

    def _sweep(self, count: int, budget: int, share: float) -> int:
        running, self._n_calls = np.packbits(self.running, bitorder="little")[0], self._n_calls + 1
        effort = Effort(budget, share, self._n_calls, self._problem.least_margin)
        self._count, visits = sweep(self._dual, self._problem.steps, int(running), count, effort)
        return visits
