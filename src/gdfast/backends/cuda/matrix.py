"""A matrix on a GPU: the grids that its kernels run on, and the adding up of their parts."""

from collections.abc import Iterator

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.cuda import gram, lookup, products
from gdfast.backends.cuda.blocks import THREADS, DeviceArray, Split, ceil_div, power_of_two_from
from gdfast.backends.cuda.data import Span, lies_by_row
from gdfast.backends.cuda.device import Gpu
from gdfast.errors import not_finite, place

#: For numbers kept for each row, and again for each kind of partial sum.
SCRATCH_BYTES = 128 << 20
_WARP = THREADS // 8


class CudaMatrix:
    """A float32 or float64 [row, column]. Methods need the GPU to be active."""

    def __init__(self, gpu: Gpu, X: DeviceArray) -> None:
        self.gpu, self.X = gpu, X
        self.n_rows, self.n_columns = map(int, X.shape)
        self.dtype, self.by_row = X.dtype, lies_by_row(X)

    def stretch_length(self, per_row: int) -> int:
        """How many rows can keep `per_row` numbers each in scratch space."""
        return min(max(SCRATCH_BYTES // (8 * per_row), 1), self.n_rows)

    def score(self, span: Span, theta: DeviceArray, scores: DeviceArray) -> None:
        split = self._split(ceil_div(self.n_columns, 16))
        n_blocks = self.gpu.blocks_for(span.length, split.slots)
        products.score_rows(n_blocks, self.X, span, split, theta, scores)

    def sum_columns(
        self,
        span: Span,
        factors: DeviceArray,
        center: DeviceArray,
        out: DeviceArray,
        fresh: bool,
        squared: bool = False,
    ) -> None:
        """See `products.sum_columns`, and `add_parts` for `out`."""
        split, width = self._split(self.n_columns + 1), self.n_columns + 1
        n_jobs = ceil_div(width, split.lanes) * ceil_div(len(factors), products.GROUP)
        partials = self._partials(len(factors) * width, n_jobs)
        n_parts = min(len(partials), ceil_div(span.length, split.slots))
        arguments = (self.X, span, split, center, squared, factors, partials, n_parts)
        products.sum_columns(self.gpu.blocks_for(n_parts * n_jobs, 1), *arguments)
        self.add_parts(partials, n_parts, out, fresh)

    def sum_outer_products(
        self, span: Span, h: DeviceArray, center: DeviceArray, out: DeviceArray, fresh: bool
    ) -> None:
        """See `gram.sum_outer_products`, and `add_parts` for `out`."""
        side = gram.tile_side(self.n_columns)
        n_jobs = len(h) * ceil_div(self.n_columns, side) ** 2
        partials = self._partials(out.size, n_jobs)
        n_parts = min(len(partials), ceil_div(span.length, gram.PANEL // side))
        arguments = (self.X, span, side, self.by_row, center, h, partials, n_parts)
        gram.sum_outer_products(self.gpu.blocks_for(n_parts * n_jobs, 1), *arguments)
        self.add_parts(partials, n_parts, out, fresh)

    def add_parts(
        self, partials: DeviceArray, n_parts: int, out: DeviceArray, fresh: bool, offset: int = 0
    ) -> None:
        """Add the parts to the flat out[offset:] or, if `fresh`, replace it."""
        lanes = THREADS // min(power_of_two_from(n_parts), _WARP)
        n_blocks = self.gpu.blocks_for(partials.shape[1], lanes)
        products.add_parts(n_blocks, partials, n_parts, lanes, out, offset, fresh)

    def all_rows(self) -> Span:
        return Span(self.gpu.scratch("no rows", 1, dtype=np.int64), False, 0, self.n_rows)

    def scores(self, theta: Array, dtype: np.dtype) -> Array:
        """scores[row, output], on the host. Raises a ValueError if X is not finite."""
        out = np.empty((self.n_rows, len(theta)), dtype)
        length = self.stretch_length(len(theta))
        parameters = self.gpu.put("theta", theta)
        scores = self.gpu.scratch("scores", len(theta), length)
        for span in stretches(self.all_rows(), length):
            self.score(span, parameters, scores)
            out[span.start : span.start + length] = scores.copy_to_host()[:, : span.length].T
        if not np.isfinite(out).all():
            self.check_finite("X")
        return out

    def take(self, rows: Array) -> Array:
        """A copy of some rows, on the host."""
        out = self.gpu.empty((len(rows), self.n_columns), self.X.dtype)
        lookup.gather_rows(self.gpu.blocks_for(out.size), self.X, self.gpu.upload(rows), out)
        return np.asarray(out.copy_to_host())

    def check_finite(self, name: str) -> None:
        found = self.gpu.upload(np.array([self.X.size], np.int64))
        lookup.find_not_finite(self.gpu.blocks_for(self.X.size), self.X, found)
        row, column = divmod(int(found.copy_to_host()[0]), self.n_columns)
        if row < self.n_rows:
            where = place(row, column, None) if self.n_columns > 1 else f"row {row}"
            raise not_finite(name, self.take(np.array([row]))[0, column], where)

    def _split(self, wanted_lanes: int) -> Split:
        """A warp's threads lie along the direction in which X is stored."""
        most = _WARP if self.by_row else THREADS // _WARP
        return Split(min(power_of_two_from(wanted_lanes), most), self.by_row)

    def _partials(self, size: int, jobs_per_part: int) -> DeviceArray:
        """Room for enough parts of the rows to give every block a few jobs."""
        n_parts = min(ceil_div(4 * self.gpu.n_blocks, jobs_per_part), SCRATCH_BYTES // (8 * size))
        return self.gpu.scratch("partials", max(n_parts, 1), size)


def stretches(span: Span, length: int) -> Iterator[Span]:
    """Cut a span into pieces, of which the last may be short."""
    for done in range(0, span.length, length):
        yield span._replace(start=span.start + done, length=min(length, span.length - done))
