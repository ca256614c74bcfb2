"""The fused passes over a matrix in memory, shared among threads."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.matrices import Matrix, pad_columns
from gdfast.backends.responses import Responses
from gdfast.backends.sums import Moments, MomentsRequest, Sums
from gdfast.backends.threads import fold
from gdfast.jit.simd import padded
from gdfast.kernels import curvature
from gdfast.kernels.block import compile_curvatures, compile_slopes, new_block
from gdfast.kernels.fused import LOSS, SQUARED_SLOPE, Evaluation, fused_pass
from gdfast.kernels.selection import Listed
from gdfast.losses import BaseLoss

GRAM_BLOCK = 128  # Rows that each visit to a tile of the Gram matrix must serve.
_CALL_CYCLES = 3e8  # Ctrl-C is noticed between calls.
_PARTIAL_SUM_BYTES = 512 << 20  # For all threads together.


def fused_sums(
    matrix: Matrix, responses: Responses, loss: BaseLoss, theta: Array, rows: Array | None = None
) -> Sums:
    """Over the listed rows, or over all."""
    data, slopes, wide = responses.beside(matrix.layout), compile_slopes(loss), pad_columns(theta)
    length = matrix.block_length(len(theta), in_quarters=rows is None)

    def task(start: int, stop: int, totals: Array, gradient: Array) -> None:
        evaluation = Evaluation(data, slopes, wide, new_block(len(theta), length), gradient, totals)
        for run in matrix.runs(start, stop) if rows is None else [(Listed(rows), start, stop)]:
            fused_pass(evaluation, *run)

    n_rows = matrix.n_rows if rows is None else len(rows)
    return _add_up(matrix, task, n_rows, matrix.row_cycles(len(theta)), [wide.shape])[0]


def sums_with_moments(
    matrix: Matrix, responses: Responses, loss: BaseLoss, theta: Array, request: MomentsRequest
) -> Sums:
    data, slopes, wide = responses.beside(matrix.layout), compile_slopes(loss), pad_columns(theta)
    n, n_pairs = matrix.n_columns, len(request.pairs)
    center = pad_columns(request.center, wide.shape[1])
    asked = compile_curvatures(loss), float(request.damping), float(request.budget), request.pairs
    length = matrix.block_length(len(theta))
    length = padded(min(GRAM_BLOCK, matrix.n_rows)) if request.full else length

    def task(start: int, stop: int, totals: Array, gradient: Array, *sums: Array) -> None:
        evaluation = Evaluation(data, slopes, wide, new_block(len(theta), length), gradient, totals)
        moments = curvature.Moments(*asked, center, sums[0], sums[1], np.zeros(length))
        matrix.add_moments(evaluation, start, stop, moments)

    cycles = matrix.row_cycles(len(theta))
    cycles += n_pairs * matrix.costs.moments(matrix.row_entries, n, request.full)
    second_shape = (n_pairs, padded(n) if request.full else 1, padded(n))
    shapes = [wide.shape, (n_pairs, len(center)), second_shape]
    sums, (first, second) = _add_up(matrix, task, matrix.n_rows, cycles, shapes)
    second = second[:, :n, :n] if request.full else second[:, 0, :n]
    return sums._replace(moments=Moments(first[:, : n + 1], second))


def _add_up(
    matrix: Matrix, task: Callable[..., None], n_rows: int, row_cycles: float, shapes: list[Any]
) -> tuple[Sums, list[Array]]:
    """Run `task(start, stop, totals, gradient, *others)` on parts, each with sums of its own."""

    def part(start: int, stop: int) -> list[Array]:
        sums = [np.zeros(shape) for shape in (2, *shapes)]
        length = max(int(_CALL_CYCLES / row_cycles), GRAM_BLOCK)
        for first in range(start, stop, length):
            task(first, min(first + length, stop), *sums)
        return sums

    def combine(totals: list[Array], sums: list[Array]) -> list[Array]:
        with np.errstate(all="ignore"):
            return list(map(operator.iadd, totals, sums))

    size = sum(map(math.prod, shapes))
    n_threads = min(matrix.n_threads, max(_PARTIAL_SUM_BYTES // (8 * size), 2))
    n_parts = matrix.n_parts(n_rows * row_cycles, cycles_per_part=3.0 * size)
    totals, gradient, *others = fold(part, n_rows, n_parts, n_threads, combine)
    gradient = np.ascontiguousarray(gradient[:, : matrix.n_columns + 1])
    return Sums(float(totals[LOSS]), float(totals[SQUARED_SLOPE]), gradient), others
