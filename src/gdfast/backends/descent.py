"""An explicit-step run: its settings and its state, which back ends advance."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.matrices import pad_columns
from gdfast.backends.responses import Responses, Weights
from gdfast.backends.row_order import RowOrder
from gdfast.backends.sums import Sums
from gdfast.kernels.per_sample import BY_RATE, PlainStep
from gdfast.kernels.update import RULES, Update, learning_rates, update_once
from gdfast.losses import BaseLoss
from gdfast.optimizers import Optimizer
from gdfast.penalty import Penalty
from gdfast.schedules import Schedule


class Standardization(NamedTuple):
    """The rule works as if on the columns (x - center) * inverse_scale."""

    center: Array  # Empty without an intercept.
    inverse_scale: Array


class ScikitLearnVariant(NamedTuple):
    """Where scikit-learn's per-sample SGD departs from the textbook's.

    With it, weights multiply steps as given, rows of weight zero still take a step, the running
    objective is unweighted, and L2 never flips a sign.
    """

    intercept_rate: float = 1.0
    length_rule: int = BY_RATE
    #: The first step, counted from 1, whose parameters go into `Descent.iterate_sum`; 0 for none.
    average_from: int = 0


class Epochs(NamedTuple):
    """For each epoch, the objective as its rows met it, and the parameters at its end."""

    objectives: Array
    thetas: Array


@dataclass
class Descent:
    """Parameters are theta[output, column], with the intercept as the last column."""

    loss: BaseLoss
    penalty: Penalty
    fit_intercept: bool
    optimizer: Optimizer
    schedule: Schedule
    theta: Array
    batch_size: int | None = None
    #: Draws each epoch's order. None visits the rows as they lie.
    rng: np.random.Generator | None = None
    standardization: Standardization | None = None
    variant: ScikitLearnVariant | None = None

    steps_done: int = 0
    epochs_done: int = 0
    #: The rule's state[output, 2, column].
    state: Array = field(init=False)
    #: Plain SGD's state, in theta's shape: see `kernels.per_sample.PlainStep`.
    iterate_sum: Array = field(init=False)
    l1_paid: Array = field(init=False)

    def __post_init__(self) -> None:
        n_outputs, width = self.theta.shape
        if self.penalty.bounded:
            self.penalty = self.penalty.for_columns(width - 1)
            self.theta = self.penalty.projected(self.theta)
        self.state = np.zeros((n_outputs, 2, width))
        averaged = self.variant is not None and self.variant.average_from > 0
        self.iterate_sum = np.zeros((n_outputs * averaged, width))
        self.l1_paid = np.zeros((n_outputs * self.penalty.has_l1, width))

    @cached_property
    def update(self) -> Update:
        unscaled = Standardization(np.empty(0), np.ones(self.theta.shape[1] - 1))
        return Update(
            RULES.bind(self.optimizer),
            np.array(self.penalty.vectors, np.float64).reshape(4, -1),
            bool(self.fit_intercept),
            *(self.standardization or unscaled),
        )

    def plain_step(self) -> PlainStep:
        """The rule for plain SGD under a uniform penalty, with padded copies of its state."""
        variant = self.variant or ScikitLearnVariant()
        return PlainStep(
            l1=self.penalty.l1,
            l2=self.penalty.l2,
            least_shrink=0.0 if self.variant else -np.inf,
            intercept_rate=variant.intercept_rate * self.fit_intercept,
            length_rule=variant.length_rule,
            weigh_objective=self.variant is None,
            average_from=variant.average_from,
            iterate_sum=pad_columns(self.iterate_sum),
            l1_paid=pad_columns(self.l1_paid),
        )

    def is_batch_descent(self, weights: Weights) -> bool:
        return not self.variant and (self.batch_size or weights.n_rows) >= weights.n_rows

    def row_order(self, responses: Responses) -> RowOrder:
        """The rows that take part in an epoch, before they are shuffled."""
        return RowOrder(len(responses.y)) if self.variant else responses.row_order

    def end_epoch(self, objective: float) -> Epochs:
        self.epochs_done += 1
        return Epochs(np.array([objective]), self.theta[None].copy())

    def mean_weight(self, weights: Weights) -> float:
        """The weight at which a row takes a step of the full rate."""
        return 1.0 if self.variant else weights.total / weights.n_rows

    def rates(self, n_epochs: int, n_steps: int) -> Array:
        """rates[epoch, update] for the updates that come next."""
        return learning_rates(self.schedule, self.steps_done, self.epochs_done, n_epochs, n_steps)

    def step(self, sums: Sums, weight: float) -> float:
        """Take one update by the mean gradient, using it up. Return the objective before it."""
        objective = sums.loss / weight + self.penalty.value(self.theta)
        rate = float(self.rates(1, 1)[0, 0])
        self.steps_done += 1
        update_once(
            self.update, self.theta, sums.gradient, self.state, self.steps_done, rate, weight
        )
        return objective
