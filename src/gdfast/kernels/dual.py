"""Sweeps of dual coordinate ascent over the rows, for several outputs at once."""

from typing import NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.jit.policy import inline, kernel
from gdfast.jit.simd import (
    LANES,
    get,
    lanes_above,
    load,
    load_first,
    opaque,
    prefetch,
    put,
    splat,
    store,
)
from gdfast.kernels.dense import add_to
from gdfast.kernels.dual_steps import (
    CHANGE,
    GAP,
    GOAL,
    MARGIN,
    MOVE,
    MOVED,
    SCORE,
    SLOPE,
    TARGET,
    VALUE,
    Steps,
    clip,
)
from gdfast.kernels.fused import Data, offset_of

_ROWS_AHEAD = 4
_MARGIN_MOVES = 2.0  # A slope rests if its score lies this many average moves from its kink.
#: Long rows lag behind, as in raw counts. So between full sweeps, those above this share of the
#: mean gap get up to a sweep's worth of further visits.
_LAGGING_SHARE = 0.3


class Parameters(NamedTuple):
    """A change of a slope moves `free` by its weighted row times -1 / ridge.

    The parameters `w` are those after a proximal step. Without limits they are one array.
    """

    free: Array
    w: Array
    limits: Array  # [column, 3]: the soft threshold, and the two bounds.
    #: For each column or for none, the share of its ridge that holds it near `center`, not zero.
    proximal: Array
    center: Array


class Dual(NamedTuple):
    """The state of the outputs from `first` on. `data.X` is a kind of `DualRows`."""

    data: Data
    first: int
    n_outputs: int
    per_ridge: float
    #: A few columns beside X's as block[row, column], and each row's squared length with them.
    block: Array
    lengths: Array
    coefficients: Parameters
    block_coefficients: Parameters  # [column, output]
    #: [row, output], in whole vectors unless there is only one.
    slopes: Array
    #: For each row, a bit for each output whose slope does not rest at its limit.
    active: Array
    #: The rows that have an active slope, and then others.
    order: Array
    lanes: Array


class Effort(NamedTuple):
    #: The most visits to rows. With none, one sweep only measures.
    budget: int
    #: Of the loss in the first sweep: a gap that is small enough whatever the goal.
    share: float
    seed: int
    #: A row this near its kink is never left to rest.
    least_margin: float


@inline
def _limit(parameters: Parameters, at: int, column: int) -> None:
    free, limits = get(parameters.free, at), parameters.limits
    threshold = get(limits, 3 * column)
    value = free - min(max(free, -threshold), threshold)
    put(parameters.w, at, min(max(value, get(limits, 3 * column + 1)), get(limits, 3 * column + 2)))


@inline
def _limit_line(parameters: Parameters, column: int) -> None:
    """The same for all outputs, of parameters[column, output]."""
    limits, width = parameters.limits, parameters.w.shape[1]
    threshold = splat(get(limits, 3 * column))
    low, high = splat(get(limits, 3 * column + 1)), splat(get(limits, 3 * column + 2))
    for at in range(column * width, (column + 1) * width, LANES):
        free = load(parameters.free, opaque(at))
        shrunk = free - clip(free, splat(0.0) - threshold, threshold)
        store(parameters.w, at, clip(shrunk, low, high))


@inline
def _recenter(parameters: Parameters, at: int, column: int) -> None:
    w = get(parameters.w, at)
    move = get(parameters.proximal, column) * (w - get(parameters.center, at))
    put(parameters.center, at, w)
    put(parameters.free, at, get(parameters.free, at) + move)
    if parameters.limits.size:
        _limit(parameters, at, column)


@inline
def _prefetch_row(dual: Dual, steps: Steps, row: int) -> None:
    data = dual.data
    data.X.X.prefetch_start(row)
    prefetch(data.y, row * data.y.shape[1] + dual.first)
    prefetch(data.y, row * data.y.shape[1] + min(dual.first + LANES, data.y.shape[1]) - 1)
    prefetch(dual.lengths, row)
    prefetch(dual.block, row * dual.block.shape[1])
    prefetch(dual.active, row)
    for c in range(0, steps.width(), LANES):
        prefetch(dual.slopes, row * dual.slopes.shape[1] + opaque(c))


@inline
def _propose(dual: Dual, steps: Steps, row: int, weight: float, running: int) -> int:
    data, lanes, width = dual.data, dual.lanes, steps.width()
    n_targets, n_block, n_slopes = data.y.shape[1], dual.block.shape[1], dual.slopes.shape[1]
    active = get(dual.active, row) & running if steps.rests() else running
    scored = data.X.score(row, dual.coefficients.w, active, lanes[SCORE])
    for c in range(0, width, LANES):
        total, j = load(lanes, SCORE * width + c), 0
        while j < n_block:
            x = splat(get(dual.block, row * n_block + j))
            total += x * load(dual.block_coefficients.w, j * width + c)
            j = opaque(j + 1)
        store(lanes, SCORE * width + c, total)
        at = row * n_slopes + c
        slopes = load(dual.slopes, at) if n_slopes > 1 else splat(get(dual.slopes, at))
        store(lanes, SLOPE * width + c, slopes)
    for c in range(dual.n_outputs if data.offset.size else 0):
        lanes[SCORE, opaque(c)] += offset_of(data, row, dual.first + c)
    targets = load_first(data.y, row * n_targets + dual.first, n_targets - dual.first)
    store(lanes, TARGET * width, targets)
    response = weight * get(dual.lengths, row) * dual.per_ridge
    return steps.propose(lanes, response, weight, scored & running)


@inline
def _apply(dual: Dual, steps: Steps, row: int, weight: float) -> None:
    rows, changes, width = dual.data.X, dual.lanes[CHANGE], steps.width()
    own, beside, first = dual.coefficients, dual.block_coefficients, load(changes, 0)
    if width == LANES and not lanes_above(first * first, splat(0.0)):
        return
    if dual.slopes.shape[1] == 1:
        put(dual.slopes, row, get(dual.slopes, row) + get(changes, 0))
    for c in range(0, width, LANES):
        change, j = load(changes, c), 0
        if dual.slopes.shape[1] > 1:
            add_to(dual.slopes, row * width + c, change)
        change = change * splat(-weight * dual.per_ridge)
        store(changes, c, change)
        while j < dual.block.shape[1]:
            x = splat(get(dual.block, row * dual.block.shape[1] + j))
            add_to(beside.free, j * width + c, x * change)
            j = opaque(j + 1)
    rows.add(row, changes, own.free)
    for j in range(dual.block.shape[1] if beside.limits.size else 0):
        _limit_line(beside, opaque(j))
    start, length = rows.X.entries(row)
    for entry in range(length if own.limits.size and rows.interleaves() else 0):
        _limit_line(own, rows.X.column(start, opaque(entry)))
    for c in range(dual.n_outputs if own.limits.size and not rows.interleaves() else 0):
        for entry in range(length if get(changes, c) != 0.0 else 0):
            j = rows.X.column(start, opaque(entry))
            _limit(own, rows.position(own.w, c, j), j)


@kernel
def sweep(dual: Dual, steps: Steps, running: int, count: int, effort: Effort) -> tuple[int, int]:
    """Step through the first `count` rows of the order, shuffled anew for each sweep.

    `running` has a bit for each output that is not done. It ends once each one's gap, as the rows
    met it, is within its goal. Returns the count of rows that are left, and the visits.
    """
    budget, share, seed, least_margin = effort
    data, order, lanes, n_outputs = dual.data, dual.order, dual.lanes, dual.n_outputs
    state, visits, recentered, n_rows, full_until = np.uint64(seed), 0, 0, count, count
    while True:
        for i in range(count - 1 if budget else 0, 0, -1):  # Fisher and Yates, by Knuth's LCG.
            state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            other = np.int64((state >> np.uint64(32)) * np.uint64(i + 1) >> np.uint64(32))
            order[i], order[other] = order[other], order[i]
        for at in range(VALUE * steps.width(), GOAL * steps.width(), LANES):
            store(lanes, opaque(at), splat(0.0))
        kept = 0
        for i in range(count):
            _prefetch_row(dual, steps, get(order, min(i + 2 * _ROWS_AHEAD, count - 1)))
            row = get(order, i)
            weight = get(data.weights, row) if data.weights.size else 1.0
            later = get(order, min(i + 1, count - 1)), get(order, min(i + _ROWS_AHEAD, count - 1))
            data.X.fetch(row, later[0], later[1], dual.coefficients.w)
            active = _propose(dual, steps, row, weight, running)
            put(dual.active, row, np.uint8(active))
            order[i], order[kept] = order[kept], row
            kept += active != 0
            if budget:
                _apply(dual, steps, row, weight)
        visits, count = visits + count, kept
        partial = not steps.rests() and visits > full_until
        if not steps.rests() and (not count or visits >= full_until + n_rows):
            count, full_until = n_rows, visits + n_rows
        if partial:
            continue
        left = count if steps.rests() else n_rows
        if not budget:
            return left, visits

        # Moving X's centres takes a step for each coefficient, which must not outweigh the rows'.
        own, beside, waiting = dual.coefficients, dual.block_coefficients, 0
        entries = (visits - recentered) * data.X.X.entries(get(order, 0))[1]
        n_moved = own.proximal.size if own.proximal.size < entries else 0
        recentered = visits if n_moved else recentered
        for c in range(n_outputs):
            for j in range(beside.proximal.size if running >> c % LANES & 1 else 0):
                _recenter(beside, opaque(j) * beside.w.shape[1] + c, j)
        for j in range(n_moved):
            for c in range(n_outputs):
                at = data.X.position(own.w, opaque(c), j)
                if running >> c % LANES & 1 and get(own.w, at) != get(own.center, at):
                    _recenter(own, at, j)
        for c in range(n_outputs):
            move = lanes[MOVE, c] / max(lanes[MOVED, c], 1.0)
            margin = max(_MARGIN_MOVES * move, least_margin)
            lanes[MARGIN, c] = margin if steps.rests() else _LAGGING_SHARE * lanes[GAP, c] / n_rows
            lanes[GOAL, c] = max(lanes[GOAL, c], share * lanes[VALUE, c])
            waiting += lanes[GAP, c] <= lanes[GOAL, c]
        if visits >= budget or waiting == n_outputs or not count:
            return left, visits
