"""The proximal step of a few rows' losses, by coordinate descent on one multiplier a row.

For multipliers a[output, row], it minimises a·Ga / 2 + sum(weights * loss(scores - Ga)). G is the
rows' Gram matrix under the inverse Hessian of the parabola that holds the parameters back.
"""

import math
from typing import NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.jit.formulas import Compiled
from gdfast.jit.policy import inline, kernel
from gdfast.kernels.block import SCORE, SLOPE, apply

_SWEEPS = 8
_STEEPEST = 1e100  # Stands in for a slope that overflowed, and leaves room for products.
#: The line search bisects the step's logarithm, over this ratio, to float64's precision.
_SHORTEST, _BISECTIONS = 1e-150, 60


class Proximal(NamedTuple):
    scores: Array  # [output, row]
    gram: Array
    weights: Array
    multipliers: Array  # Out.
    #: Scratch: the weights of the rows that have joined, Ga, and one number for each output.
    joined: Array
    moves: Array
    direction: Array

    @classmethod
    def of(cls, scores: Array, gram: Array, weights: Array) -> "Proximal":
        """From scores[row, output], the worst row first."""
        n_rows, n_outputs = scores.shape
        multipliers, moves = np.zeros((2, n_outputs, n_rows))
        joined, direction = np.zeros(n_rows), np.zeros(n_outputs)
        return cls(scores.T.copy(), gram, weights, multipliers, joined, moves, direction)


@inline
def _evaluate(
    problem: Proximal, loss: Compiled, block: Array, outputs: range, row: int, step: float
) -> None:
    """Fill the block's slopes for a step of one row's multipliers along `problem.direction`."""
    for c in outputs:
        for i in range(len(problem.weights)):
            move = problem.moves[c, i] + step * problem.direction[c] * problem.gram[row, i]
            block[SCORE, c, i] = problem.scores[c, i] - move
    apply(loss, block, len(problem.weights))


@inline
def _derivative(problem: Proximal, block: Array, c: int, row: int, step: float) -> float:
    """The objective's, in one multiplier, where `_evaluate` last was."""
    total = problem.moves[c, row] + step * problem.direction[c] * problem.gram[row, row]
    for i in range(len(problem.weights)):
        slope = min(max(block[SLOPE, c, i], -_STEEPEST), _STEEPEST)
        total -= problem.joined[i] * slope * problem.gram[row, i]
    return total


@inline
def _line_search(
    problem: Proximal, loss: Compiled, block: Array, outputs: range, row: int
) -> float:
    """Point `problem.direction` down the gradient, and return the best step along it."""
    _evaluate(problem, loss, block, outputs, row, 0.0)
    for c in outputs:
        problem.direction[c] = -_derivative(problem, block, c, row, 0.0) / problem.gram[row, row]
    low, high = _SHORTEST, 1.0  # The parabola alone would stop at 1.
    for _ in range(_BISECTIONS):
        step, along = math.sqrt(low * high), 0.0
        _evaluate(problem, loss, block, outputs, row, step)
        for c in outputs:
            along += problem.direction[c] * _derivative(problem, block, c, row, step)
        low, high = (step, high) if along < 0.0 else (low, step)
    return low


@kernel
def proximal_step(problem: Proximal, loss: Compiled, block: Array, n_groups: int) -> None:
    """`block` holds the targets. A group is the outputs that share one loss."""
    multipliers = problem.multipliers
    for _ in range(_SWEEPS):
        for row in range(len(problem.weights)):
            # Rows join the objective one by one, or one overflowed loss would hide another.
            problem.joined[row] = problem.weights[row]
            if not problem.gram[row, row] > 0.0:  # No free parameter reaches this row.
                continue
            for group in range(n_groups):
                outputs = range(group, group + 1 + len(multipliers) - n_groups)
                step = _line_search(problem, loss, block, outputs, row)
                for c in outputs:
                    change = step * problem.direction[c]
                    multipliers[c, row] += change
                    for i in range(len(problem.weights)):
                        problem.moves[c, i] += change * problem.gram[row, i]
