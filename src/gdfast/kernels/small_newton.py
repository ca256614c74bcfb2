"""Newton's method in one call, for problems whose passes are shorter than Python's overhead.

It takes only the easy road. On meeting anything else it gives up where it stands.
"""

import math
from typing import NamedTuple

from gdfast.arrays import Array
from gdfast.jit.formulas import Compiled
from gdfast.jit.policy import inline, kernel
from gdfast.jit.simd import get, put
from gdfast.kernels import stepping
from gdfast.kernels.coordinates import sweep_coordinates
from gdfast.kernels.curvature import Moments, add_dense_rows
from gdfast.kernels.fused import LOSS, SQUARED_SLOPE, Data
from gdfast.kernels.selection import Consecutive

_TRUSTED_PIVOT = 1e-6
_MAX_SWEEPS = 1000
#: Further entries of `Scratch.totals`: see `minorant.Bound` for the last two.
PASSES, GAP, BUDGET = range(2, 5)
#: The rows of `Scratch.vectors`. The last four are in the coordinates of the scaled matrix.
START, DIRECTION, SLOPES, SCALE, X, RESIDUAL, THRESHOLDS, LOWEST = range(8)


class Objective(NamedTuple):
    data: Data  # Its columns are centred.
    loss: Compiled
    per_weight: float
    l1: float
    l2: float
    positive: bool
    fit_intercept: bool
    coupled: bool
    exponential: bool


class Scratch(NamedTuple):
    """Vectors and matrices run over the parameters without padding, output by output."""

    block: Array
    panels: Array
    moments: Moments
    gradient: Array
    totals: Array
    vectors: Array
    hessian: Array
    factor: Array


@inline
def _clear(array: Array) -> None:
    for j in range(array.size):
        put(array, j, 0.0)


@inline
def _evaluate(
    goal: Objective, scratch: Scratch, theta: Array, damping: float, budget: float
) -> float:
    """The objective. Fills the moments, and SLOPES with the gradient of its smooth part."""
    held, n, n_rows = scratch.moments, goal.data.X.n_columns, len(goal.data.y)
    _clear(scratch.gradient)
    _clear(held.first)
    _clear(held.second)
    scratch.totals[LOSS] = scratch.totals[SQUARED_SLOPE] = 0.0
    scratch.totals[PASSES] += 1.0
    moments = Moments(
        held.curvatures, damping, budget / goal.per_weight,
        held.pairs, held.center, held.first, held.second, held.row_weights,
    )  # fmt: skip
    add_dense_rows(
        goal.data, Consecutive(n_rows), 0, n_rows, goal.loss, theta,
        scratch.block, scratch.gradient, scratch.totals, moments, scratch.panels,
    )  # fmt: skip
    value = scratch.totals[LOSS] * goal.per_weight
    for i in range(scratch.hessian.shape[0]):
        c, j = i // (n + 1), i % (n + 1)
        w, slope = theta[c, j] * (j < n), scratch.gradient[c, j] * goal.per_weight
        scratch.vectors[SLOPES, i] = (slope + goal.l2 * w) * (j < n or goal.fit_intercept)
        value += goal.l1 * abs(w) + 0.5 * goal.l2 * w * w + 0.0 * slope
    return value


@inline
def _assemble(goal: Objective, scratch: Scratch) -> None:
    """The Hessian from the moments, scaled to a unit diagonal."""
    moments, hessian, n = scratch.moments, scratch.hessian, goal.data.X.n_columns
    _clear(hessian)
    for pair in range(len(moments.pairs)):
        down, across = moments.pairs[pair, 0] * (n + 1), moments.pairs[pair, 1] * (n + 1)
        for i in range(n + goal.fit_intercept):
            for j in range(n + goal.fit_intercept):
                high, low = max(i, j), min(i, j)
                entry = moments.first[pair, low] if high == n else moments.second[pair, high, low]
                entry = entry * goal.per_weight + goal.l2 * (i == j < n and down == across)
                hessian[down + i, across + j] = hessian[across + j, down + i] = entry
    if goal.coupled:  # As in the general solver, stiffen the directions that raise all classes.
        for j in range(n if goal.l1 > 0.0 or goal.positive else 0, n + 1):
            stiffness = hessian[j, j] * (n + 1) / len(hessian)
            for a in range(j, len(hessian), n + 1):
                for b in range(j, len(hessian), n + 1):
                    hessian[a, b] += stiffness
    scale = scratch.vectors[SCALE]
    for i in range(len(hessian)):
        scale[i] = 1.0 / math.sqrt(hessian[i, i]) if hessian[i, i] > 0.0 else 0.0
        for j in range(i):
            hessian[i, j] = hessian[j, i] = hessian[i, j] * scale[i] * scale[j]
        hessian[i, i] = 1.0


@inline
def _cholesky_solve(matrix: Array, factor: Array, x: Array) -> tuple[float, float]:
    """Replace `x` by the solution. Return the smallest pivot, and the product of the two."""
    size, least, product = len(matrix), 1.0, 0.0
    for i in range(size):
        for j in range(i + 1):
            rest = get(matrix, i * size + j)
            for p in range(j):
                rest -= get(factor, i * size + p) * get(factor, j * size + p)
            if j < i:
                factor[i, j] = rest * factor[j, j]
                x[i] -= factor[i, j] * x[j]
            else:
                least = min(least, rest)
                factor[i, i] = 1.0 / math.sqrt(max(rest, 1e-13))  # Kept as its reciprocal.
                x[i] *= factor[i, i]
                product += x[i] * x[i]
    for i in range(size - 1, -1, -1):
        for j in range(i + 1, size):
            x[i] -= factor[j, i] * x[j]
        x[i] *= factor[i, i]
    return least, product


@inline
def _steepest(v: Array, i: int) -> float:
    """An entry of the shortest subgradient, in the scaled coordinates."""
    slope, threshold = v[RESIDUAL, i], v[THRESHOLDS, i]
    if v[X, i] != 0.0:
        return slope + math.copysign(threshold, v[X, i])
    return min(slope + threshold, 0.0) + max(slope - threshold, 0.0) * (v[LOWEST, i] < 0.0)


@inline
def _aim(goal: Objective, scratch: Scratch, value: float) -> float:
    """Fill DIRECTION and GAP. Return the smallest pivot, or zero if the step was not found."""
    v, n, size = scratch.vectors, goal.data.X.n_columns, len(scratch.hessian)
    _assemble(goal, scratch)
    for i in range(size):
        v[RESIDUAL, i] = v[SLOPES, i] * v[SCALE, i]
        v[X, i] = v[START, i] / v[SCALE, i] if v[SCALE, i] > 0.0 else 0.0
        v[THRESHOLDS, i] = goal.l1 * v[SCALE, i] * (i % (n + 1) < n)
        v[LOWEST, i] = 0.0 if goal.positive and i % (n + 1) < n else -math.inf
        v[DIRECTION, i] = _steepest(v, i)
    pivot, decrement = _cholesky_solve(scratch.hessian, scratch.factor, v[DIRECTION])
    scratch.totals[GAP] = 0.5 * decrement
    for i in range(size):
        if v[SCALE, i] == 0.0 and abs(v[SLOPES, i]) > goal.l1 * (v[START, i] == 0.0):
            scratch.totals[GAP] = math.inf  # A slope with no curvature to stop it.
    kinked = goal.l1 > 0.0 or goal.positive
    if kinked:
        enough = 1e-19 * abs(value)
        pivot *= sweep_coordinates(
            scratch.hessian, v[RESIDUAL], v[X], v[THRESHOLDS], v[LOWEST], enough, _MAX_SWEEPS
        )
    for i in range(size):
        end = v[X, i] * v[SCALE, i] - v[START, i]
        v[DIRECTION, i] = end if kinked else -v[DIRECTION, i] * v[SCALE, i]
    return pivot


@inline
def _slope(goal: Objective, v: Array, length: float) -> float:
    """Along DIRECTION, on reaching `length` or on leaving zero."""
    slope, n = 0.0, goal.data.X.n_columns
    for i in range(v.shape[1]):
        w, move = v[START, i] + length * v[DIRECTION, i], v[DIRECTION, i]
        side = w if w != 0.0 else (move if length == 0.0 else -move)
        slope += move * (v[SLOPES, i] + math.copysign(goal.l1, side) * (i % (n + 1) < n))
    return slope


@kernel
def newton_steps(
    goal: Objective,
    scratch: Scratch,
    theta: Array,
    damping: float,
    tol: float,
    least_loss: float,
    values: Array,
    thetas: Array,
) -> tuple[int, bool]:
    """Step from `theta`, noting each new value and point. Return how many, and if GAP is a bound.

    The last pass gathers a minorant's curvature, within BUDGET. It gives up when the summed loss
    falls below `least_loss`.
    """
    v, n, totals = scratch.vectors, goal.data.X.n_columns, scratch.totals
    value, last = _evaluate(goal, scratch, theta, 0.0, 0.0), False
    typical = stepping.typical_curvature(totals[LOSS], totals[SQUARED_SLOPE])
    if damping > 0.0:
        value = _evaluate(goal, scratch, theta, damping * typical, 0.0)
    for count in range(len(values) + 1):
        for i in range(v.shape[1]):
            v[START, i] = theta[i // (n + 1), i % (n + 1)]
        pivot = _aim(goal, scratch, value)
        trusted = pivot > _TRUSTED_PIVOT
        if last or count == len(values):
            return count, last and trusted
        if not (value < math.inf and totals[LOSS] > least_loss and (trusted or count > 0)):
            return count, False
        start = low = (0.0, value, _slope(goal, v, 0.0))
        loss, squared_slope = (
            totals[LOSS] * goal.per_weight,
            totals[SQUARED_SLOPE] * goal.per_weight,
        )
        curvature = scratch.moments.first[0, n] * goal.per_weight
        scale = stepping.gap_scale(value, loss, squared_slope, curvature)
        close = abs(start[2]) <= tol * scale
        last = close and damping <= stepping.HARMLESS_DAMPING
        most = min(tol, stepping.LARGEST_BUDGET / len(goal.data.y)) * scale
        totals[BUDGET] = min(max(abs(start[2]), 1e-3 * most), most) * last
        typical = stepping.typical_curvature(totals[LOSS], totals[SQUARED_SLOPE])

        length, high, verdict = 1.0, (math.inf, math.inf, math.inf), stepping.TOO_LONG
        for n_trials in range(1, stepping.MAX_TRIALS // 2):
            for i in range(v.shape[1]):
                theta[i // (n + 1), i % (n + 1)] = v[START, i] + length * v[DIRECTION, i]
            next_damping = stepping.damping_after(damping * (1e-6 if close else 1.0), length)
            added = 0.0 if last else next_damping * typical
            value = _evaluate(goal, scratch, theta, added, totals[BUDGET])
            trial = (length, value, _slope(goal, v, length))
            noise = 1e-14 * abs(start[1])
            verdict = stepping.judge(start, trial, noise)
            # A proximal step goes no further than its zeros, and the last one is all rounding.
            stops = (
                verdict == stepping.TOO_SHORT and length == 1.0 and (goal.l1 > 0 or goal.positive)
            )
            if verdict == stepping.RIGHT or stops or (close and value <= start[1] + noise):
                verdict = stepping.RIGHT
                break
            low, high = (trial, high) if verdict == stepping.TOO_SHORT else (low, trial)
            length = stepping.next_length(low, high, n_trials, goal.exponential)
        if verdict != stepping.RIGHT or pivot == 0.0:
            return count, False
        damping, values[count] = next_damping, value
        for j in range(theta.size):
            put(thetas, count * theta.size + j, get(theta, j))
    return len(values), False
