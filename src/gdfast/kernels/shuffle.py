"""Random orders of the rows that take no memory and can be entered at any position.

A position is a cell of a nearly square grid. Each round slides every grid row, then every grid
column, by its own random amount (a Feistel network), which is one-to-one whatever the amounts are.
"""

import math

import numpy as np

from gdfast.arrays import Array
from gdfast.jit.policy import inline, kernel
from gdfast.jit.simd import put

_ROUNDS = 3


def draw_slides(rng: np.random.Generator, n_rows: int, n_epochs: int) -> Array:
    """The random part of `n_epochs` orders: slides[epoch, half round, line of the grid]."""
    side = (math.isqrt(n_rows - 1) + 2) & ~1  # An odd side would reach only even permutations.
    # Uniform floats, unlike bounded integers, are the same however many epochs are drawn at once.
    return (rng.random((n_epochs, 2 * _ROUNDS, side)) * side).astype(np.int32)


@inline
def shuffled(slides: Array, n_rows: int, down: int, across: int) -> int:
    """The row at one cell, for one epoch's slides."""
    side = slides.shape[1]
    while True:
        for turn in range(_ROUNDS):
            down += slides[2 * turn, across]
            down -= side if down >= side else 0
            across += slides[2 * turn + 1, down]
            across -= side if across >= side else 0
        if down * side + across < n_rows:  # A spare cell moves on until it reaches a row.
            return down * side + across


@kernel
def fill_order(slides: Array, n_rows: int, start: int, order: Array) -> None:
    """Write order[epoch, i], the row at position `start + i`."""
    side = slides.shape[2]
    for epoch in range(order.shape[0]):
        down, across = start // side, start % side
        for i in range(order.shape[1]):
            put(order[epoch], i, shuffled(slides[epoch], n_rows, down, across))
            across += 1
            if across == side:
                down, across = down + 1, 0
