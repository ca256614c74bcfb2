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
from gdfast.kernels.fused import LOSS, SQUARED_SLOPE, Data, Evaluation
from gdfast.kernels.products import ByOutput

_TRUSTED_PIVOT = 1e-6
_MAX_SWEEPS, _NEGLIGIBLE_GAIN = 1000, 1e-19
#: Further entries of `Scratch.totals`: see `minorant.Bound` for GAP and BUDGET.
PASSES, GAP, BUDGET, N_TOTALS = range(2, 6)
#: The rows of `Scratch.vectors`. From X on they are in the coordinates of the scaled matrix.
START, DIRECTION, END, SLOPES, SCALE, X, RESIDUAL, THRESHOLDS, LOWER, UPPER, N_VECTORS = range(11)


class Objective(NamedTuple):
    data: Data  # Its columns are centred.
    loss: Compiled
    per_weight: float
    #: A `Penalty`'s vectors.
    l1: Array
    l2: Array
    lower: Array
    upper: Array
    #: The columns whose classes can all be raised alike at no cost, and which must be held still.
    held: Array
    kinked: bool
    fit_intercept: bool
    exponential: bool


class Goal(NamedTuple):
    tol: float
    max_steps: int
    damping: float
    #: A summed loss below this makes it give up.
    least_loss: float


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
    objective: Objective, scratch: Scratch, theta: Array, damping: float, budget: float
) -> float:
    """The objective. Fills the moments, and SLOPES with the gradient of its smooth part."""
    held, n, n_rows = scratch.moments, objective.data.X.n_columns, len(objective.data.y)
    _clear(scratch.gradient)
    _clear(held.first)
    _clear(held.second)
    scratch.totals[LOSS] = scratch.totals[SQUARED_SLOPE] = 0.0
    scratch.totals[PASSES] += 1.0
    moments = Moments(
        held.curvatures, damping, budget / objective.per_weight,
        held.pairs, held.center, held.first, held.second, held.row_weights,
    )  # fmt: skip
    sums = scratch.gradient, scratch.totals, ByOutput(0)
    evaluation = Evaluation(objective.data, objective.loss, theta, scratch.block, *sums)
    add_dense_rows(evaluation, 0, n_rows, moments, scratch.panels)
    value = scratch.totals[LOSS] * objective.per_weight
    for i in range(scratch.hessian.shape[0]):
        c, j = i // (n + 1), i % (n + 1)
        l1, l2 = objective.l1[j], objective.l2[j]
        w, slope = theta[c, j], scratch.gradient[c, j] * objective.per_weight
        scratch.vectors[SLOPES, i] = (slope + l2 * w) * (j < n or objective.fit_intercept)
        value += l1 * abs(w) + 0.5 * l2 * w * w + 0.0 * slope
    return value


@inline
def _assemble(objective: Objective, scratch: Scratch) -> None:
    """The Hessian from the moments, scaled to a unit diagonal."""
    moments, hessian, n = scratch.moments, scratch.hessian, objective.data.X.n_columns
    _clear(hessian)
    for pair in range(len(moments.pairs)):
        down, across = moments.pairs[pair, 0] * (n + 1), moments.pairs[pair, 1] * (n + 1)
        for i in range(n + objective.fit_intercept):
            for j in range(n + objective.fit_intercept):
                high, low = max(i, j), min(i, j)
                entry = moments.first[pair, low] if high == n else moments.second[pair, high, low]
                entry = entry * objective.per_weight + objective.l2[j] * (i == j and down == across)
                hessian[down + i, across + j] = hessian[across + j, down + i] = entry
    for j in range(n + 1):
        stiffness = hessian[j, j] * (n + 1) / len(hessian) * objective.held[j]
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
    x, threshold = v[X, i], v[THRESHOLDS, i]
    slack = threshold * (x == 0.0)
    slope = v[RESIDUAL, i] + math.copysign(threshold - slack, x)
    rising, falling = min(slope + slack, 0.0), max(slope - slack, 0.0)
    return rising * (x < v[UPPER, i]) + falling * (x > v[LOWER, i])


@inline
def _aim(objective: Objective, scratch: Scratch, value: float) -> float:
    """Fill DIRECTION, END and GAP. Return the smallest pivot, or zero if no step was found."""
    v, n, size = scratch.vectors, objective.data.X.n_columns, len(scratch.hessian)
    _assemble(objective, scratch)
    unchecked = False  # Whether some slope has no curvature to stop it.
    for i in range(size):
        j, scale = i % (n + 1), v[SCALE, i]
        v[RESIDUAL, i], v[THRESHOLDS, i] = v[SLOPES, i] * scale, objective.l1[j] * scale
        v[X, i] = v[START, i] / scale if scale > 0.0 else 0.0
        v[LOWER, i] = objective.lower[j] / scale if scale > 0.0 else -math.inf
        v[UPPER, i] = objective.upper[j] / scale if scale > 0.0 else math.inf
        v[DIRECTION, i] = _steepest(v, i)
        unchecked |= scale == 0.0 and abs(v[SLOPES, i]) > objective.l1[j] * (v[START, i] == 0.0)
    pivot, decrement = _cholesky_solve(scratch.hessian, scratch.factor, v[DIRECTION])
    scratch.totals[GAP] = math.inf if unchecked else 0.5 * decrement
    if objective.kinked:
        model = scratch.hessian, v[RESIDUAL], v[X], v[THRESHOLDS], v[LOWER], v[UPPER]
        pivot *= sweep_coordinates(*model, _NEGLIGIBLE_GAIN * abs(value), _MAX_SWEEPS)
    for i in range(size):
        lower, upper = objective.lower[i % (n + 1)], objective.upper[i % (n + 1)]
        end = min(max(v[X, i] * v[SCALE, i], lower), upper)
        end = lower if v[X, i] == v[LOWER, i] else upper if v[X, i] == v[UPPER, i] else end
        newton = -v[DIRECTION, i] * v[SCALE, i]
        v[END, i] = end if objective.kinked else v[START, i] + newton
        v[DIRECTION, i] = end - v[START, i] if objective.kinked else newton
    return pivot


@inline
def _slope(objective: Objective, v: Array, length: float) -> float:
    """Along DIRECTION, on reaching `length` or on leaving zero."""
    slope, n = 0.0, objective.data.X.n_columns
    for i in range(v.shape[1]):
        w, move = v[START, i] + length * v[DIRECTION, i], v[DIRECTION, i]
        side = w if w != 0.0 else (move if length == 0.0 else -move)
        slope += move * (v[SLOPES, i] + math.copysign(objective.l1[i % (n + 1)], side))
    return slope


@kernel
def newton_steps(
    objective: Objective, scratch: Scratch, theta: Array, goal: Goal, values: Array, thetas: Array
) -> tuple[int, bool]:
    """Step from `theta`, noting each new value and point. Return how many, and if GAP is a bound.

    The last pass gathers a minorant's curvature, within BUDGET.
    """
    v, n, totals = scratch.vectors, objective.data.X.n_columns, scratch.totals
    tol, _, damping, least_loss = goal
    value, last = _evaluate(objective, scratch, theta, 0.0, 0.0), False
    typical = stepping.typical_curvature(totals[LOSS], totals[SQUARED_SLOPE])
    if damping > 0.0:
        value = _evaluate(objective, scratch, theta, damping * typical, 0.0)
    for count in range(len(values) + 1):
        for i in range(v.shape[1]):
            v[START, i] = theta[i // (n + 1), i % (n + 1)]
        pivot = _aim(objective, scratch, value)
        trusted = pivot > _TRUSTED_PIVOT
        if last or count == len(values):
            return count, last and trusted
        if not (value < math.inf and totals[LOSS] > least_loss and (trusted or count > 0)):
            return count, False
        start = low = (0.0, value, _slope(objective, v, 0.0))
        loss, squared_slope = (
            totals[LOSS] * objective.per_weight,
            totals[SQUARED_SLOPE] * objective.per_weight,
        )
        curvature = scratch.moments.first[0, n] * objective.per_weight
        scale = stepping.gap_scale(value, loss, squared_slope, curvature)
        close = abs(start[2]) <= tol * scale
        last = close and damping <= stepping.HARMLESS_DAMPING
        most = min(tol, stepping.LARGEST_BUDGET / len(objective.data.y)) * scale
        totals[BUDGET] = min(max(abs(start[2]), 1e-3 * most), most) * last
        typical = stepping.typical_curvature(totals[LOSS], totals[SQUARED_SLOPE])

        length, high, verdict = 1.0, (math.inf, math.inf, math.inf), stepping.TOO_LONG
        for n_trials in range(1, stepping.MAX_TRIALS // 2):
            for i in range(v.shape[1]):
                partway = v[START, i] + length * v[DIRECTION, i]
                theta[i // (n + 1), i % (n + 1)] = v[END, i] if length == 1.0 else partway
            next_damping = stepping.damping_after(damping * (1e-6 if close else 1.0), length)
            added = 0.0 if last else next_damping * typical
            value = _evaluate(objective, scratch, theta, added, totals[BUDGET])
            trial = (length, value, _slope(objective, v, length))
            noise = 1e-14 * abs(start[1])
            verdict = stepping.judge(start, trial, noise)
            # A proximal step goes no further than its kinks, and the last one is all rounding.
            stops = verdict == stepping.TOO_SHORT and length == 1.0 and objective.kinked
            if verdict == stepping.RIGHT or stops or (close and value <= start[1] + noise):
                verdict = stepping.RIGHT
                break
            low, high = (trial, high) if verdict == stepping.TOO_SHORT else (low, trial)
            length = stepping.next_length(low, high, n_trials, objective.exponential)
        if verdict != stepping.RIGHT or pivot == 0.0:
            return count, False
        damping, values[count] = next_damping, value
        for j in range(theta.size):
            put(thetas, count * theta.size + j, get(theta, j))
    return len(values), False
