"""Random orders of the rows that take no memory and can be entered at any position.

A position is a cell of a square grid. Each round of a Feistel network rotates every grid row, then
every grid column, by its own random key, which is one-to-one whatever the keys are.
"""

import math

import numpy as np

from gdfast.arrays import Array
from gdfast.jit.policy import kernel
from gdfast.jit.simd import get, put


def draw_round_keys(rng: np.random.Generator, n_rows: int, n_epochs: int) -> Array:
    """The random part of `n_epochs` orders: keys[epoch, half round, line of the grid]."""
    side = (math.isqrt(n_rows - 1) + 2) & ~1  # An odd side would reach only even permutations.
    rounds = 2 if side > 32 else 4  # A small grid has little randomness in each round.
    # Uniform floats, unlike bounded integers, are the same however many epochs are drawn at once.
    return (rng.random((n_epochs, 2 * rounds, side)) * side).astype(np.int64)


@kernel
def fill_order(keys: Array, n_rows: int, start: int, order: Array) -> None:
    """Write order[epoch, i], the row at position `start + i`."""
    _, n_keys, side = keys.shape
    for epoch in range(order.shape[0]):
        cell_down, cell_across = start // side, start % side
        for i in range(order.shape[1]):
            down, across, row = cell_down, cell_across, n_rows
            while row >= n_rows:  # A spare cell moves on until it reaches a row.
                line = epoch * n_keys * side
                while line < (epoch + 1) * n_keys * side:
                    down += get(keys, line + across) - side
                    down += side & (down >> 63)
                    across += get(keys, line + side + down) - side
                    across += side & (across >> 63)
                    line += 2 * side
                row = down * side + across
            put(order, epoch * order.shape[1] + i, row)
            cell_across += 1
            if cell_across == side:
                cell_down, cell_across = cell_down + 1, 0
