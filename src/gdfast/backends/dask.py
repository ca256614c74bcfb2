"""Rows in Dask chunks. Workers run the CPU kernels; only sums and a sample of rows travel."""

import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.chunks import WIDEST_MERGE, Chunks
from gdfast.backends.costs import DENSE, SPARSE
from gdfast.backends.responses import Weights
from gdfast.backends.rows import HostRows, RowArrays, Rows, stratified
from gdfast.backends.sums import MomentsRequest, Sums
from gdfast.losses import BaseLoss

T = TypeVar("T")

_MERGE_BYTES = 16 << 20  # What one task, or the client, adds up.
# The sample is a small share of X, yet enough to pin down the curvature.
_SAMPLE_SHARE, _LEAST_SAMPLE_BYTES, _SAMPLE_ROWS_PER_COLUMN = 1 / 128, 2 << 20, 30
_LEAST_SAMPLE_ROWS = 4096
# In CPU cycles: a round trip to the scheduler, a task, and reading or making a byte of a chunk.
_ROUND_CYCLES, _TASK_CYCLES, _LAZY_BYTE_CYCLES = 3e7, 5e6, 3.0


class DaskRows(Rows):
    """`chunks` are `HostRows`, and `weights` holds the summary of each."""

    def __init__(
        self,
        chunks: Chunks,
        weights: Mapping[int, Weights],
        n_columns: int,
        n_targets: int,
        dtype: np.dtype,
        sparse_entries: float | None,
        n_threads: int,
        n_passes: int,
    ) -> None:
        self._chunks, self._n_threads, self._n_passes = chunks, n_threads, n_passes
        self.n_columns, self.n_targets, self.dtype = n_columns, n_targets, dtype
        self.sparse_entries = sparse_entries
        counts, totals, leasts = zip(*weights.values(), strict=True)
        self.weights = Weights(sum(counts), sum(totals), min(leasts))
        self._counts = np.array(counts)
        entries = n_columns if sparse_entries is None else 2 * sparse_entries
        self._row_bytes = (entries + n_targets) * dtype.itemsize
        overhead = _ROUND_CYCLES + _TASK_CYCLES * len(chunks.groups(weights))
        if not chunks.are_computed:
            overhead += _LAZY_BYTE_CYCLES * self._row_bytes * self.weights.n_rows
        self.costs = (DENSE if sparse_entries is None else SPARSE)._replace(pass_overhead=overhead)

    def sums(
        self,
        loss: BaseLoss,
        theta: Array,
        request: MomentsRequest | None = None,
        coarse: bool = False,
    ) -> Sums:
        self.count_passes()
        size = theta.nbytes
        if request is not None:
            size += 8 * len(request.pairs) * self.n_columns ** (2 if request.full else 1)
        task = functools.partial(
            HostRows.sums, loss=loss, theta=theta, request=request, coarse=coarse
        )
        fan_in = min(max(_MERGE_BYTES // size, 2), WIDEST_MERGE)
        return self._chunks.reduce(self._chunks.each(task), Sums.plus, fan_in)

    def sample(self, count: int) -> HostRows:
        """Fetching rows costs a pass, so all samples are drawn from one that is fetched once."""
        if min(count, self.weights.n_rows) > self.largest_sample():
            return self._fetch(count)
        return self._held_sample.sample(count)

    def largest_sample(self) -> int:
        by_size = max(_SAMPLE_SHARE * self.weights.n_rows, _LEAST_SAMPLE_BYTES / self._row_bytes)
        wanted = max(by_size, _SAMPLE_ROWS_PER_COLUMN * self.n_columns, _LEAST_SAMPLE_ROWS)
        return min(int(wanted), super().largest_sample())

    def map(self, task: Callable[[HostRows], T]) -> list[T]:
        self.count_passes()
        return list(self._chunks.gather(self._chunks.each(task)).values())

    def check_finite(self) -> None:
        self._chunks.gather(self._chunks.each(HostRows.check_finite))

    def check_small_batches(self) -> None:
        raise ValueError(
            "per-sample and mini-batch training do not run on Dask input: each step waits for "
            "the last, so one worker would work at a time, and rows cannot be shuffled across "
            "chunks. Use the automatic solver or batch descent, or a memory-mapped file"
        )

    @functools.cached_property
    def _held_sample(self) -> HostRows:
        return self._fetch(self.largest_sample())

    def _fetch(self, count: int) -> HostRows:
        self.count_passes()
        positions = stratified(self.weights.n_rows, count)
        ends = np.cumsum(self._counts)
        shares = np.split(positions, np.searchsorted(positions, ends[:-1]))
        starts = ends - self._counts
        visits = {
            index: functools.partial(_take, positions=share - start)
            for index, share, start in zip(self._chunks.keys, shares, starts, strict=True)
            if len(share)
        }
        return HostRows.stacked(self._chunks.gather(visits).values(), self._n_threads)


def _take(rows: HostRows, positions: Array) -> RowArrays:
    """The rows at these positions among those of positive weight."""
    return rows.arrays(rows.responses.among_weighted(positions))
