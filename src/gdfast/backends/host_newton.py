"""Setting up the compiled Newton's method for a small dense matrix."""

import functools
from typing import NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.matrices import Matrix, pad_columns
from gdfast.backends.passes import GRAM_BLOCK
from gdfast.backends.responses import Responses
from gdfast.jit.simd import padded
from gdfast.kernels import small_newton as kernel
from gdfast.kernels.block import compile_curvatures, compile_slopes, new_block
from gdfast.kernels.curvature import Moments, new_panels
from gdfast.kernels.dense import RowMajor
from gdfast.losses import BaseLoss, LogLinkLoss, Multinomial
from gdfast.penalty import Penalty


class NewtonSteps(NamedTuple):
    #: After each step, the objective and the centred parameters.
    values: Array
    phis: Array
    #: At the last, the means of the loss and of its squared slope, and the smooth part's gradient.
    loss: float
    squared_slope: float
    gradient: Array
    #: A minorant's Newton decrement there, or infinity, and the budget that it was computed for.
    gap: float
    budget: float
    n_passes: int


def newton_steps(
    matrix: Matrix,
    responses: Responses,
    loss: BaseLoss,
    penalty: Penalty,
    center: Array,
    held: Array,
    fit_intercept: bool,
    phi: Array,
    goal: kernel.Goal,
) -> NewtonSteps:
    """From `phi`, on the columns less `center`. For `held` see `kernel.Objective`."""
    (k, width), n, coupled = phi.shape, matrix.n_columns, isinstance(loss, Multinomial)
    X = np.subtract(matrix.X, center, order="C", dtype=np.float64)
    data = responses.beside(RowMajor(X.ravel(), n, n))
    objective = kernel.Objective(
        data if data.y.dtype == np.float64 else data._replace(y=data.y.astype(np.float64)),
        compile_slopes(loss),
        1.0 / responses.summary.total,
        *penalty.vectors,
        held,
        penalty.kinked,
        fit_intercept,
        isinstance(loss, LogLinkLoss),
    )
    pairs = _pairs(k, coupled)
    theta, size = pad_columns(phi), k * width
    sums = np.empty((len(pairs), padded(width))), np.empty((len(pairs), padded(n), padded(n)))
    asked = compile_curvatures(loss), 0.0, 0.0, pairs, np.zeros(padded(width))
    scratch = kernel.Scratch(
        new_block(k, GRAM_BLOCK),
        new_panels(n, GRAM_BLOCK),
        Moments(*asked, *sums, np.zeros(GRAM_BLOCK)),
        np.empty_like(theta),
        np.zeros(kernel.N_TOTALS),
        np.empty((kernel.N_VECTORS, size)),
        *np.empty((2, size, size)),
    )
    values, thetas = np.empty(goal.max_steps), np.empty((goal.max_steps, *theta.shape))
    count, bounded = kernel.newton_steps(objective, scratch, theta, goal, values, thetas)
    summed_loss, squared_slope, n_passes, gap, budget = scratch.totals.tolist()
    return NewtonSteps(
        values[:count],
        thetas[:count, :, :width],
        summed_loss * objective.per_weight,
        squared_slope * objective.per_weight,
        scratch.vectors[kernel.SLOPES].reshape(k, width),
        gap if bounded else np.inf,
        budget,
        int(n_passes),
    )


@functools.cache
def _pairs(n_outputs: int, coupled: bool) -> Array:
    return np.array([(a, b) for a in range(n_outputs) for b in range(0 if coupled else a, a + 1)])
