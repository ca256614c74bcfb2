"""One update of all parameters by a rule, and the rates that a schedule gives."""

import math
from typing import Any, NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.jit.formulas import INTEGER, POINTER, REAL, Compiled, Template, call, unpack, view
from gdfast.jit.policy import inline, inline_reduction, kernel
from gdfast.jit.simd import get
from gdfast.optimizers import Optimizer, Pair
from gdfast.schedules import Schedule

#: A column's penalty: L1, L2, and the lower and upper bound.
Terms = tuple[float, float, float, float]


class Update(NamedTuple):
    """All that stays fixed from one update to the next.

    The rule works in the coordinates of the columns (x - center) * inverse_scale. For a named step
    `center` is empty and `inverse_scale` is all ones.
    """

    rule: Compiled
    #: The `Terms` as [term, column + 1] or, if they are uniform and bound nothing, as [term, 1].
    penalty: Array
    fit_intercept: bool
    center: Array
    inverse_scale: Array


@inline
def moved(
    rule: Optimizer,
    value: float,
    gradient: float,
    state: Pair,
    corrections: Pair,
    rate: float,
    penalty: Terms,
    inverse_scale: float,
) -> tuple[float, float, float]:
    """One parameter's new value and state. L2 joins the gradient; L1 is a proximal step.

    Clipping after it is the proximal step of L1 and the bounds together.
    """
    l1, l2, lower, upper = penalty
    gradient = (gradient + l2 * value) * inverse_scale
    direction, first, second = rule.move(gradient, state[0], state[1], corrections)
    value -= rate * direction * inverse_scale
    if l1 > 0.0:
        threshold = rate * l1 * rule.gain(second, corrections) * inverse_scale * inverse_scale
        value = 0.0 if abs(value) <= threshold else value - math.copysign(threshold, value)
    return lower if value < lower else upper if value > upper else value, first, second


def _move_all(
    constants: Any,
    theta: Any,
    gradient: Any,
    state: Any,
    inverse_scale: Any,
    penalty: Any,
    n_terms: int,
    width: int,
    n_columns: int,
    n_parameters: int,
    step: int,
    rate: float,
    per_weight: float,
) -> float:
    rule = unpack(constants)
    corrections = rule.corrections(step)

    def move(j: int, terms: Terms) -> None:
        slope, memory = gradient[j] * per_weight, (state[j], state[width + j])
        theta[j], state[j], state[width + j] = moved(
            rule, theta[j], slope, memory, corrections, rate, terms, inverse_scale[j]
        )
        gradient[j] = 0.0

    if n_terms == 1:  # A loop of its own, which loads no terms and clips nothing.
        uniform = penalty[0], penalty[1], -math.inf, math.inf
        for j in range(n_columns):
            move(j, uniform)
    else:
        table = view(penalty, (4, n_terms))
        for j in range(n_columns):
            move(j, (table[0, j], table[1, j], table[2, j], table[3, j]))
    j = n_columns
    if n_parameters > j:
        direction, state[j], state[width + j] = rule.move(
            gradient[j] * per_weight, state[j], state[width + j], corrections
        )
        theta[j] -= rate * direction
    gradient[j] = 0.0
    return 0.0


def _move_freely(
    constants: Any,
    before: Any,
    gradient: Any,
    state: Any,
    after: Any,
    copy: Any,
    size: int,
    step: int,
    rate: float,
) -> float:
    rule = unpack(constants)
    corrections = rule.corrections(step)
    for j in range(size):
        direction, state[j], state[size + j] = rule.move(
            gradient[j], state[j], state[size + j], corrections
        )
        after[j] = copy[j] = before[j] - rate * direction
    return 0.0


def _fill_rates(
    constants: Any, data: Any, n_epochs: int, n_steps: int, first_step: int, first_epoch: int
) -> float:
    schedule, rates = unpack(constants), view(data, (n_epochs, n_steps))
    for epoch in range(n_epochs):
        step = float(first_step + epoch * n_steps)
        for i in range(n_steps):
            rates[epoch, i] = schedule.rate(step + np.int32(i), float(first_epoch + epoch))
    return 0.0


RULES = Template(_move_all, *[POINTER] * 5, *[INTEGER] * 5, REAL, REAL)
FREE_RULES = Template(_move_freely, *[POINTER] * 5, INTEGER, INTEGER, REAL)
_SCHEDULES = Template(_fill_rates, POINTER, *[INTEGER] * 4)


@inline_reduction
def _dot(a: Array, b: Array, length: int) -> float:
    total = 0.0
    for j in range(length):
        total += get(a, j) * get(b, j)
    return total


@inline
def apply_update(
    update: Update,
    theta: Array,
    gradient: Array,
    state: Array,
    step: int,
    rate: float,
    weight: float,
) -> None:
    """Move `theta` by the mean gradient, `gradient / weight`, and zero `gradient`.

    `state` is indexed [output, 2, column], and `step` counts from 1.
    """
    n, centered = update.inverse_scale.size, update.center.size
    for c in range(theta.shape[0]):
        w, g = theta[c], gradient[c]
        for j in range(centered):
            g[j] -= update.center[j] * g[n]
        shift = _dot(update.center, w, centered)
        arrays = w, g, state[c], update.inverse_scale, update.penalty
        sizes = update.penalty.shape[1], state.shape[2], n, n + update.fit_intercept, step
        call(update.rule, (*arrays, *sizes, rate, 1.0 / weight))
        w[n] += shift - _dot(update.center, w, centered)


update_once = kernel(apply_update)


@kernel
def update_freely(
    rule: Compiled,
    state: Array,
    before: Array,
    gradient: Array,
    after: Array,
    copy: Array,
    step: int,
    rate: float,
) -> None:
    """Step variables that have no penalty or scale, into `after` and `copy` in one sweep."""
    call(rule, (before, gradient, state, after, copy, before.size, step, rate))


@kernel
def _run_schedule(schedule: Compiled, rates: Array, step: int, epoch: int) -> None:
    call(schedule, (rates, rates.shape[0], rates.shape[1], step, epoch))


def learning_rates(schedule: Schedule, step: int, epoch: int, n_epochs: int, n_steps: int) -> Array:
    """rates[epoch, update], starting after `step` updates and `epoch` epochs."""
    rates = np.empty((n_epochs, n_steps))
    _run_schedule(_SCHEDULES.bind(schedule), rates, step, epoch)
    return rates
