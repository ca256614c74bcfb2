"""The fused pass, with the moments of the rows under their curvature h added on the way.

For each pair of outputs, `first[pair]` gets the sums of h (x - center), then the sum of h.
`second[pair]` gets the lower triangle of the sum of h (x - center)(x - center)^T or, if it has only
one row, the diagonal.
"""

from typing import NamedTuple

from gdfast.arrays import Array
from gdfast.jit.formulas import Compiled
from gdfast.jit.policy import inline, kernel
from gdfast.jit.simd import (
    LANES,
    TILE_ROWS,
    add_outer,
    aligned_zeros,
    get,
    load,
    opaque,
    padded,
    prefetch,
    put,
    splat,
    store,
    sum_lanes,
    weigh,
    zero_tile,
)
from gdfast.kernels.block import CURVATURE, SCORE, WEIGHT, apply_curvatures
from gdfast.kernels.dense import add_to
from gdfast.kernels.fused import Data, Evaluation, add_block
from gdfast.kernels.selection import Consecutive
from gdfast.kernels.sparse import Csr


class Moments(NamedTuple):
    curvatures: Compiled
    damping: float
    budget: float
    pairs: Array
    center: Array
    first: Array
    second: Array
    row_weights: Array  # Scratch: h for the rows of one block.


@inline
def _weigh_rows(moments: Moments, pair: int, block: Array, count: int, n_columns: int) -> None:
    """Fill `row_weights`. Only the softmax couples two outputs, by minus their probabilities."""
    a, b = moments.pairs[pair, 0], moments.pairs[pair, 1]
    total = splat(0.0)
    for i in range(0, count, LANES):
        if a == b:
            h = load(block[CURVATURE, a], i) + splat(moments.damping)
        else:
            h = splat(-1.0) * load(block[SCORE, a], i) * load(block[SCORE, b], i)
        h = weigh(h, load(block[WEIGHT, 0], i))
        store(moments.row_weights, i, h)
        total += h
    moments.first[pair, n_columns] += sum_lanes(total)


def new_panels(n_columns: int, length: int) -> Array:
    """Scratch for `RowMajor.pack` and, last, one panel under its weights."""
    # The spare row keeps panels from landing on the same lines of the cache.
    return aligned_zeros((padded(n_columns) // LANES + 1, length + 1, LANES))


@inline
def _add_panels(panels: Array, h: Array, count: int, first: Array, second: Array) -> None:
    """The Gram matrix is summed in tiles, each held in registers over the whole block."""
    size, width, weighted = panels.shape[1] * LANES, second.shape[1], panels[-1]
    for across in range(0, width, LANES):
        sums = squares = splat(0.0)
        for i in range(count):
            x = load(panels, across // LANES * size + i * LANES)
            term = x * splat(get(h, i))
            store(weighted, i * LANES, term)
            sums, squares = sums + term, squares + term * x
        add_to(first, across, sums)
        if second.shape[0] == 1:
            add_to(second, across, squares)
            continue
        for down in range(across, width, TILE_ROWS):
            for k in range(TILE_ROWS):
                prefetch(second, (down + k) * width + across)
            tile, start = zero_tile(), down // LANES * size + down % LANES
            for i in range(count):
                tile = add_outer(tile, panels, start + i * LANES, load(weighted, i * LANES))
            for k in range(TILE_ROWS):
                add_to(second, (down + k) * width + across, tile[k])


@inline
def add_dense_rows(
    evaluation: Evaluation, start: int, stop: int, moments: Moments, panels: Array
) -> None:
    """`panels` is from `new_panels`."""
    data, block = evaluation.data, evaluation.block
    for first in range(start, stop, block.shape[2]):
        count = min(block.shape[2], stop - first)
        add_block(evaluation, Consecutive(len(data.y)), first, count)
        apply_curvatures(moments.curvatures, block, count, moments.budget)
        data.X.pack(first, count, moments.center, panels)
        for pair in range(moments.pairs.shape[0]):
            _weigh_rows(moments, pair, block, count, data.X.n_columns)
            h, second = moments.row_weights, moments.second[pair]
            _add_panels(panels, h, count, moments.first[pair], second)


dense_curvature_pass = kernel(add_dense_rows)


class SparseRow(NamedTuple):
    """Scratch for one centred row."""

    centered_columns: Array  # Those whose center is not zero.
    last_row_of_column: Array  # Starts at -1.
    columns: Array
    values: Array


@inline
def _center_row(data: Data, row: int, center: Array, scratch: SparseRow) -> int:
    """Lay out a row less `center`, with the centred columns that it does not store."""
    start, length = data.X.entries(row)
    for entry in range(length):
        j = data.X.column(start, entry)
        put(scratch.columns, entry, j)
        put(scratch.values, entry, get(data.X.values, start + entry))
        if scratch.centered_columns.size:
            put(scratch.values, entry, get(scratch.values, entry) - get(center, j))
            put(scratch.last_row_of_column, j, row)
    for j in scratch.centered_columns:
        if get(scratch.last_row_of_column, j) != row:
            put(scratch.columns, length, j)
            put(scratch.values, length, -get(center, j))
            length += 1
    return length


@inline
def _add_row(row: SparseRow, length: int, h: float, first: Array, second: Array) -> None:
    for p in range(length):
        j, weighted = get(row.columns, p), h * get(row.values, p)
        put(first, j, get(first, j) + weighted)
        if second.shape[0] == 1:
            put(second, j, get(second, j) + weighted * get(row.values, p))
            continue
        for q in range(p + 1):
            other = get(row.columns, q)
            at = max(j, other) * second.shape[1] + min(j, other)
            put(second, at, get(second, at) + weighted * get(row.values, q))


@inline
def _add_squares(X: Csr, start: int, count: int, moments: Moments, pair: int) -> None:
    """For the diagonal of rows that need no centring."""
    first, second = moments.first[pair], moments.second[pair]
    for i in range(count):
        begin, length = X.entries(start + i)
        for at in range(begin, begin + length):
            j, x = get(X.indices, opaque(at)), get(X.values, at)
            weighted = get(moments.row_weights, i) * x
            put(first, j, get(first, j) + weighted)
            put(second, j, get(second, j) + weighted * x)


@kernel
def sparse_curvature_pass(
    evaluation: Evaluation, start: int, stop: int, moments: Moments, scratch: SparseRow
) -> None:
    data, block = evaluation.data, evaluation.block
    for first in range(start, stop, block.shape[2]):
        count = min(block.shape[2], stop - first)
        add_block(evaluation, Consecutive(len(data.y)), first, count)
        apply_curvatures(moments.curvatures, block, count, moments.budget)
        for pair in range(moments.pairs.shape[0]):
            _weigh_rows(moments, pair, block, count, data.X.n_columns)
            if moments.second.shape[1] == 1 and not scratch.centered_columns.size:
                _add_squares(data.X, first, count, moments, pair)
                continue
            for i in range(count):
                length = _center_row(data, first + i, moments.center, scratch)
                h = moments.row_weights[i]
                _add_row(scratch, length, h, moments.first[pair], moments.second[pair])
