"""The fused passes over a matrix in memory, shared among threads."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.matrices import Matrix, pad_columns
from gdfast.backends.matrices.products import Multiplier
from gdfast.backends.responses import Responses
from gdfast.backends.sums import Moments, MomentsRequest, Sums
from gdfast.backends.threads import fold
from gdfast.jit.simd import aligned_zeros, padded
from gdfast.kernels import curvature
from gdfast.kernels.block import compile_curvatures, compile_slopes, new_block
from gdfast.kernels.fused import LOSS, SQUARED_SLOPE, Evaluation, fused_pass
from gdfast.kernels.selection import Listed
from gdfast.losses import BaseLoss

GRAM_BLOCK = 128  # Rows that each visit to a tile of the Gram matrix must serve.
_ALIGNED_SIZE = 4096  # Smaller sums are quicker to use as they come.
_CALL_CYCLES = 3e8  # Ctrl-C is noticed between calls.
_PARTIAL_SUM_BYTES = 512 << 20  # For all threads together.


def fused_sums(
    matrix: Matrix,
    responses: Responses,
    loss: BaseLoss,
    theta: Array,
    rows: Array | None = None,
    coarse: bool = False,
) -> Sums:
    """Over the listed rows, or over all."""
    multiplier = matrix.multiplier(theta, coarse)
    length = matrix.block_length(multiplier, in_quarters=rows is None)
    evaluation = _evaluations(matrix, responses, loss, multiplier, length)

    def task(start: int, stop: int, totals: Array, gradient: Array) -> None:
        own = evaluation(gradient, totals)
        for run in (
            matrix.runs(multiplier, start, stop) if rows is None else [(Listed(rows), start, stop)]
        ):
            fused_pass(own, *run)

    n_rows = matrix.n_rows if rows is None else len(rows)
    return _add_up(matrix, multiplier, task, n_rows, matrix.row_cycles(len(theta)), [])[0]


def sums_with_moments(
    matrix: Matrix, responses: Responses, loss: BaseLoss, theta: Array, request: MomentsRequest
) -> Sums:
    # The moments far outweigh the products, and one kernel for all outputs compiles sooner.
    multiplier, n, n_pairs = Multiplier(theta), matrix.n_columns, len(request.pairs)
    center = pad_columns(request.center, padded(n + 1))
    asked = compile_curvatures(loss), float(request.damping), float(request.budget), request.pairs
    length = (
        padded(min(GRAM_BLOCK, matrix.n_rows)) if request.full else matrix.block_length(multiplier)
    )
    evaluation = _evaluations(matrix, responses, loss, multiplier, length)

    def task(start: int, stop: int, totals: Array, gradient: Array, *sums: Array) -> None:
        moments = curvature.Moments(*asked, center, sums[0], sums[1], np.zeros(length))
        matrix.add_moments(evaluation(gradient, totals), start, stop, moments)

    cycles = matrix.row_cycles(len(theta))
    cycles += n_pairs * matrix.costs.moments(matrix.row_entries, n, request.full)
    shapes = [(n_pairs, len(center)), (n_pairs, padded(n) if request.full else 1, padded(n))]
    sums, (first, second) = _add_up(matrix, multiplier, task, matrix.n_rows, cycles, shapes)
    second = second[:, :n, :n] if request.full else second[:, 0, :n]
    return sums._replace(moments=Moments(first[:, : n + 1], second))


def _evaluations(
    matrix: Matrix, responses: Responses, loss: BaseLoss, multiplier: Multiplier, length: int
) -> Callable[[Array, Array], Evaluation]:
    """From a gradient and totals to an `Evaluation` with scratch space of its own."""
    shared = responses.beside(matrix.layout), compile_slopes(loss), multiplier.theta
    return lambda gradient, totals: Evaluation(
        *shared,
        new_block(multiplier.n_outputs, length),
        gradient,
        totals,
        multiplier.products(length),
    )


def _add_up(
    matrix: Matrix,
    multiplier: Multiplier,
    task: Callable[..., None],
    n_rows: int,
    row_cycles: float,
    shapes: list[Any],
) -> tuple[Sums, list[Array]]:
    """Run `task(start, stop, totals, gradient, *others)` on parts, each with sums of its own."""
    shapes = [multiplier.theta.shape, *shapes]

    def part(start: int, stop: int) -> list[Array]:
        sums = [np.zeros(2), *map(np.zeros if size < _ALIGNED_SIZE else aligned_zeros, shapes)]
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
    gradient = multiplier.restored(gradient)
    return Sums(float(totals[LOSS]), float(totals[SQUARED_SLOPE]), gradient), others
