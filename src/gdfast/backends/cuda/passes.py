"""A pass over some rows, queued on the GPU without waiting for its sums."""

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.cuda.blocks import DeviceArray
from gdfast.backends.cuda.data import Data, Span
from gdfast.backends.cuda.formulas import constants
from gdfast.backends.cuda.fused import Tile, fused_pass
from gdfast.backends.cuda.matrix import CudaMatrix, stretches
from gdfast.backends.cuda.pointwise import Curvatures, apply_loss
from gdfast.backends.sums import Moments, MomentsRequest, Sums
from gdfast.losses import BaseLoss


class Pass:
    """One output takes the fused kernel. Other work goes in stages, which each read X."""

    def __init__(
        self,
        matrix: CudaMatrix,
        data: Data,
        loss: BaseLoss,
        theta: Array,
        request: MomentsRequest | None = None,
    ) -> None:
        self._matrix, self._data, self._request, self._gpu = matrix, data, request, matrix.gpu
        self._loss_class: type = type(loss)
        self._constants, self._has_offset = constants(loss), not isinstance(data.offset, float)
        self._tile = Tile.of(data.X) if len(theta) == 1 and request is None else None
        #: Each run reads it anew.
        self.theta = self._gpu.put("theta", theta)
        #: The flattened gradient, and then the sums of the loss and of its squared slope.
        self.sums = self._gpu.scratch("sums", theta.size + 2)
        if self._tile is None:
            self._prepare_stages()

    def run(self, span: Span) -> None:
        if self._tile is None:
            for stretch in stretches(span, self._scores.shape[1]):
                self._run_stages(stretch, fresh=stretch.start == span.start)
            return
        partials = self._gpu.scratch("blocks' sums", self._gpu.n_blocks, self.sums.size)
        n_blocks = self._gpu.blocks_for(span.length, self._tile.n_rows)
        kernel = fused_pass(self._loss_class, self._tile, span.listed, self._has_offset)
        kernel(n_blocks, self._data, span, self._constants, self.theta, partials)
        self._matrix.add_parts(partials, n_blocks, self.sums, fresh=True)

    def result(self) -> Sums:
        """Wait for the last run."""
        sums, moments, n = self.sums.copy_to_host(), None, self._matrix.n_columns
        if self._request is not None:
            first, second = self._first.copy_to_host(), self._second.copy_to_host()
            second = second.reshape(-1, n, n) if self._request.full else second.reshape(-1, n + 1)
            moments = Moments(first.reshape(-1, n + 1), second[..., :n])
        return Sums(float(sums[-2]), float(sums[-1]), sums[:-2].reshape(-1, n + 1), moments)

    def _prepare_stages(self) -> None:
        gpu, request, n = self._gpu, self._request, self._matrix.n_columns
        n_outputs, n_pairs = len(self.theta), 0 if request is None else len(request.pairs)
        length = self._matrix.stretch_length(n_outputs + n_pairs)
        self._scores = gpu.scratch("scores", n_outputs, length)
        self._origin = gpu.put("origin", np.zeros(n))
        if request is None:
            no_pairs = gpu.scratch("pairs", 1, 2, dtype=np.int64)
            self._curvatures = Curvatures(0, no_pairs, 0.0, self._scores)
            return
        pairs, h = gpu.put("pairs", request.pairs), gpu.scratch("h", n_pairs, length)
        self._curvatures = Curvatures(n_pairs, pairs, float(request.damping), h)
        self._center = gpu.put("center", request.center)
        self._first = gpu.scratch("first", n_pairs * (n + 1))
        self._second = gpu.scratch("second", n_pairs * (n * n if request.full else n + 1))

    def _run_stages(self, span: Span, fresh: bool) -> None:
        matrix, scores, h = self._matrix, self._scores, self._curvatures.h
        totals: DeviceArray = self._gpu.scratch("blocks' sums", self._gpu.n_blocks, 2)
        n_blocks = self._gpu.blocks_for(span.length)
        matrix.score(span, self.theta, scores)
        kernel = apply_loss(self._loss_class, self._has_offset)
        kernel(n_blocks, self._data, span, self._constants, scores, self._curvatures, totals)
        matrix.add_parts(totals, n_blocks, self.sums, fresh, offset=self.theta.size)
        matrix.sum_columns(span, scores, self._origin, self.sums, fresh)
        if self._request is None:
            return
        matrix.sum_columns(span, h, self._center, self._first, fresh)
        if self._request.full:
            matrix.sum_outer_products(span, h, self._center, self._second, fresh)
        else:
            matrix.sum_columns(span, h, self._center, self._second, fresh, squared=True)
