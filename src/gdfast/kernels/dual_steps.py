"""One row's step of dual ascent, for each kind of loss.

A row has a slope u for each output. Changing it by d lowers that score by `response` * d, and the
best d makes u + d the loss's slope at the score that results. Each rule's `propose` reads and
writes lanes[plane, output]. It takes a bit for each output that has a score, and returns one for
each that is still worth a visit. Only the softmax has more than a vector of outputs.

Under a rule that `rests`, a slope that is not worth a visit stays at its limit. Under the others it
is only close to its best, and the row is visited again in the next full sweep.
"""

import math
from typing import NamedTuple

from gdfast.arrays import Array
from gdfast.jit.elementary import exp, log1p
from gdfast.jit.policy import inline, inline_methods, inline_reduction
from gdfast.jit.simd import (
    LANES,
    choose,
    get,
    lanes_above,
    load,
    only_lanes,
    opaque,
    put,
    splat,
    store,
)
from gdfast.kernels.dense import Vector, add_to

#: For one row: in, then out, then scratch.
SCORE, TARGET, SLOPE, CHANGE, CHANCE, SHARE = range(6)
#: Sums over rows: the weighted loss and duality gap, the scores' moves, and a count of those.
VALUE, GAP, MOVE, MOVED = range(6, 10)
#: Settings: the gap to reach, and what makes a row worth a visit: a score this near to a kink or,
#: where no slope rests, a gap this large.
GOAL, MARGIN, PLANES = range(10, 13)

POSITION, FALLING, RISING = range(3)
#: A step that moves a score further than this is checked by another, up to so many times.
_LONG_MOVE, _MOST_STEPS = 0.5, 30
_LARGEST_EXPONENT, _FAINTEST = 600.0, 1e-100


@inline
def _larger(a: Vector, b: Vector) -> Vector:
    return choose(a, b, a, b)


@inline
def _size(a: Vector) -> Vector:
    return _larger(a, splat(0.0) - a)


@inline
def clip(value: Vector, low: Vector, high: Vector) -> Vector:
    return _larger(choose(high, value, value, high), low)


@inline_methods
class HuberSteps(NamedTuple):
    """Exact steps for a sum of `HuberTerm`s, whose ranges of slopes meet at zero."""

    #: [whether the target is positive, term, field]
    terms: Array
    softness: float
    follows_target: float  # 1 if the positions are measured from the target, and otherwise 0.
    #: The gap is that of the parameters times this.
    stretch: float

    def width(self) -> int:
        return LANES

    def rests(self) -> bool:
        return True

    def field(self, at: int, y: Vector) -> Vector:
        positive = splat(get(self.terms, (self.terms.size >> 1) + at))
        return choose(y, splat(0.0), positive, splat(get(self.terms, at)))

    def propose(self, lanes: Array, response: float, weight: float, scored: int) -> int:
        y, slope = load(lanes, TARGET * LANES), load(lanes, SLOPE * LANES)
        z = load(lanes, SCORE * LANES) - splat(self.follows_target) * y
        softness, half = splat(self.softness), splat(0.5 * self.softness)
        per_response = splat(1.0 / (response + self.softness + 1e-300))
        new = value = gap = splat(0.0)
        near = at = 0
        while at < self.terms.size >> 1:
            position = self.field(at + POSITION, y)
            low, high = self.field(at + FALLING, y), self.field(at + RISING, y)
            new += clip((z - position + splat(response) * slope) * per_response, low, high)
            residual, own = splat(self.stretch) * z - position, clip(slope, low, high)
            best = clip(residual * splat(1.0 / (self.softness + 1e-300)), low, high)
            value += best * (residual - half * best)
            gap += (best - own) * (residual - half * (best + own))
            near |= lanes_above(load(lanes, MARGIN * LANES), _size(residual - softness * own))
            at = opaque(at + 3)
        change = only_lanes(new - slope, scored)
        store(lanes, CHANGE * LANES, change)
        add_to(lanes, VALUE * LANES, only_lanes(splat(weight) * value, scored))
        add_to(lanes, GAP * LANES, only_lanes(splat(weight) * gap, scored))
        add_to(lanes, MOVE * LANES, _size(change) * splat(response))
        add_to(lanes, MOVED * LANES, choose(_size(change), splat(0.0), splat(1.0), splat(0.0)))
        return scored & (near | lanes_above(_size(change), splat(0.0)))


@inline_methods
class LogisticSteps(NamedTuple):
    """Newton steps with the greatest curvature on their way, which never overshoot."""

    unused: int = 0

    def width(self) -> int:
        return LANES

    def rests(self) -> bool:
        return False

    def propose(self, lanes: Array, response: float, weight: float, scored: int) -> int:
        sign = choose(load(lanes, TARGET * LANES), splat(0.0), splat(1.0), splat(-1.0))
        margin, one = sign * load(lanes, SCORE * LANES), splat(1.0)
        # The chance of the other label, as the slope has it.
        held = before = splat(0.0) - sign * load(lanes, SLOPE * LANES)
        lagging = 0
        for step in range(_MOST_STEPS):
            store(lanes, SCORE * LANES, margin)
            for c in range(opaque(LANES)):
                small = exp(-abs(get(lanes, SCORE * LANES + c)))
                put(lanes, CHANCE * LANES + c, small)
                put(lanes, SHARE * LANES + c, log1p(small))
            odds = load(lanes, CHANCE * LANES)
            chance = choose(margin, splat(0.0), odds, one) / (one + odds)
            miss = only_lanes(chance - held, scored)
            nearest = clip(splat(0.5), choose(held, chance, chance, held), _larger(held, chance))
            curvature = nearest * (one - nearest) + splat(_FAINTEST)
            if step == 0:
                value = load(lanes, SHARE * LANES) + _larger(splat(0.0) - margin, splat(0.0))
                add_to(lanes, VALUE * LANES, only_lanes(splat(weight) * value, scored))
                gap = splat(0.5 * weight) * miss * miss / curvature
                add_to(lanes, GAP * LANES, gap)
                lagging = lanes_above(gap, load(lanes, MARGIN * LANES))
            change = miss / (one + splat(response) * curvature)
            held, margin = held + change, margin + splat(response) * change
            if not lanes_above(splat(response) * _size(change), splat(_LONG_MOVE)):
                break
        store(lanes, CHANGE * LANES, sign * (before - held))
        return lagging


@inline_reduction
def _odds(scores: Array, own: int, odds: Array) -> float:
    """Against the row's own class, whose own are left at zero. Returns their sum."""
    base, total = get(scores, own), 0.0
    for c in range(odds.size):
        value = exp(min(get(scores, c) - base, _LARGEST_EXPONENT))
        value = 0.0 if c == own else value
        put(odds, c, value)
        total += value
    return total


@inline_reduction
def _softmax_step(lanes: Array, own: int, others: float, response: float) -> tuple[float, float]:
    """One step from the `_odds`. Returns the gap before it, and its squared length."""
    scores, slopes, changes, chances = lanes[SCORE], lanes[SLOPE], lanes[CHANGE], lanes[CHANCE]
    shares, per_total = lanes[SHARE], 1.0 / (1.0 + others)
    put(chances, own, 1.0)
    gap = excess = mass = 0.0
    for c in range(chances.size):
        chance, slope = get(chances, c) * per_total, get(slopes, c) + get(changes, c)
        # For the row's own class, slopes keep the digits that chances near 1 would lose.
        miss = (-others * per_total if c == own else chance) - slope
        curvature = max(chance, chance - miss) + _FAINTEST
        damping = 1.0 / (1.0 + response * curvature)
        put(chances, c, miss * damping)
        put(shares, c, curvature * damping)
        gap += 0.5 * miss * miss / curvature
        excess, mass = excess + miss * damping, mass + curvature * damping
    shift, length = excess / mass, 0.0  # The chances must still add up to 1.
    for c in range(chances.size):
        change = get(chances, c) - shift * get(shares, c)
        put(changes, c, get(changes, c) + change)
        put(scores, c, get(scores, c) - response * change)
        length += change * change
    return gap, length


@inline_methods
class SoftmaxSteps(NamedTuple):
    """As `LogisticSteps`, for all classes at once. The sums stand under the first output."""

    n_classes: int

    def width(self) -> int:
        return (self.n_classes + LANES - 1) & -LANES

    def rests(self) -> bool:
        return False

    def propose(self, lanes: Array, response: float, weight: float, scored: int) -> int:
        own, lagging = int(lanes[TARGET, 0]), False
        for c in range(lanes.shape[1]):
            put(lanes[CHANGE], c, 0.0)
        for c in range(self.n_classes, lanes.shape[1]):
            lanes[SCORE, c] = -math.inf
        for step in range(_MOST_STEPS):
            others = _odds(lanes[SCORE], own, lanes[CHANCE])
            gap, length = _softmax_step(lanes, own, others, response)
            if step == 0:
                lanes[VALUE, 0] += weight * log1p(others)
                lanes[GAP, 0] += weight * gap
                lagging = weight * gap > lanes[MARGIN, 0]
            if not response * response * length > _LONG_MOVE**2:
                break
        return scored * lagging


Steps = HuberSteps | LogisticSteps | SoftmaxSteps
