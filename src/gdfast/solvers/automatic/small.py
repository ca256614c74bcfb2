"""Small dense problems start, and mostly end, in one compiled call."""

import math
from typing import NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.host import HostRows
from gdfast.backends.matrix import pad_columns
from gdfast.jit.simd import padded
from gdfast.kernels import small_newton
from gdfast.kernels.block import compile_curvatures, compile_slopes, new_block
from gdfast.kernels.curvature import Moments, new_panels
from gdfast.kernels.dense import RowMajor
from gdfast.kernels.fused import LOSS, SQUARED_SLOPE, Data
from gdfast.kernels.stepping import FIRST_DAMPING
from gdfast.losses import LogLinkLoss
from gdfast.solvers.automatic.minorant import Bound
from gdfast.solvers.automatic.problem import Point, Problem
from gdfast.solvers.monitor import Monitor, StopReason

_MAX_PARAMETERS = 100
_MAX_STEPS = 200
#: For one pass with its curvature. Least squares needs only one, which Python can afford sooner.
_MAX_CYCLES, _MAX_QUADRATIC_CYCLES = 1.5e6, 1e5
_SAMPLED_ROWS = 8000
_BLOCK = 128


class Progress(NamedTuple):
    phi: Array | None
    #: The optimum, if it was reached.
    point: Point | None = None
    #: Otherwise, the monitor's reason to go no further.
    reason: StopReason | None = None
    #: How far above the optimum `point` is proved to be at most.
    gap: float = math.inf


def descend(
    problem: Problem, start: Array | None, tol: float, monitor: Monitor, rough: bool
) -> Progress:
    rows, loss, k = problem.rows, problem.loss, problem.n_outputs
    if not suits(problem):
        return Progress(start)
    assert isinstance(rows, HostRows)
    phi = problem.constant_model() if start is None else start
    theta, n = pad_columns(phi), rows.n_columns
    goal, scratch = _objective(problem, rows), _scratch(problem, theta)
    n_steps = 2 if loss.quadratic else min(monitor.max_iter - monitor.n_iter, _MAX_STEPS)
    values, thetas = np.empty(n_steps), np.empty((n_steps, *theta.shape))

    # Leave it to the general solver to say that classes are separable, and to find the last
    # digits of least squares that fits almost exactly.
    least_loss = math.log(2.0) * rows.weights.least * loss.unattained_minimum
    if loss.quadratic:
        least_loss = 1e-4 * rows.weights.total * float(np.square(rows.y - phi[:, -1]).mean())
    damping = 0.0 if loss.quadratic else FIRST_DAMPING
    count, bounded = small_newton.newton_steps(
        goal, scratch, theta, damping, tol, least_loss, values, thetas
    )
    rows.n_passes += int(scratch.totals[small_newton.PASSES])
    if count == 0:
        return Progress(start)

    epochs = slice(count - 1 if loss.quadratic else 0, count)  # Its second step only refines.
    values, phis = values[epochs], thetas[epochs, :, : n + 1]
    recorded, reason = _replay(problem, monitor, phi, values, phis)
    phi = phis[recorded - 1].copy()
    gap, budget = scratch.totals[small_newton.GAP :].tolist()
    bound = Bound(gap, budget, needed=gap)
    if (
        bounded
        and (bound.holds or rough)
        and recorded == len(values)
        and reason in (None, "max_iter")
    ):
        mean_loss, squared_slope = scratch.totals[[LOSS, SQUARED_SLOPE]] * goal.per_weight
        gradient = scratch.vectors[small_newton.SLOPES].reshape(k, n + 1)
        point = Point(phi, float(values[-1]), mean_loss, squared_slope, gradient)
        return Progress(phi, point, None, 0.0 if rough else bound.gap)
    return Progress(phi, None, reason)


def suits(problem: Problem) -> bool:
    rows, n, k = problem.rows, problem.rows.n_columns, problem.n_outputs
    if not isinstance(rows, HostRows) or rows.matrix.is_sparse or k * (n + 1) > _MAX_PARAMETERS:
        return False
    if problem.recessions:
        return False
    pairs = k * (k + 1) // 2 if problem.coupled else k
    cycles = rows.matrix.n_rows * pairs * (0.085 * n * n + 1.5 * n + 20)
    if rows.matrix.n_rows > _SAMPLED_ROWS:
        cycles *= 3  # A sample would save most of these passes.
    return cycles < (_MAX_QUADRATIC_CYCLES if problem.loss.quadratic else _MAX_CYCLES)


def _objective(problem: Problem, rows: HostRows) -> small_newton.Objective:
    n = rows.n_columns
    X = np.subtract(rows.matrix.X, problem.center, order="C", dtype=np.float64)
    return small_newton.Objective(
        Data(RowMajor(X.ravel(), n, n), rows.y.astype(np.float64, copy=False), rows.data.weights),
        compile_slopes(problem.loss),
        1.0 / rows.weights.total,
        float(problem.penalty.l1),
        float(problem.penalty.l2),
        bool(problem.penalty.positive),
        problem.fit_intercept,
        problem.coupled,
        isinstance(problem.loss, LogLinkLoss),
    )


def _scratch(problem: Problem, theta: Array) -> small_newton.Scratch:
    n, k = problem.rows.n_columns, problem.n_outputs
    pairs = np.array([(a, b) for a in range(k) for b in range(0 if problem.coupled else a, a + 1)])
    size, tiled, width = k * (n + 1), padded(n), padded(n + 1)
    moments = Moments(
        compile_curvatures(problem.loss),
        0.0,
        0.0,
        pairs,
        np.zeros(width),
        np.empty((len(pairs), width)),
        np.empty((len(pairs), tiled, tiled)),
        np.zeros(_BLOCK),
    )
    return small_newton.Scratch(
        new_block(k, _BLOCK),
        new_panels(n, _BLOCK),
        moments,
        np.empty_like(theta),
        np.zeros(small_newton.BUDGET + 1),
        np.empty((small_newton.LOWEST + 1, size)),
        np.empty((size, size)),
        np.empty((size, size)),
    )


def _replay(
    problem: Problem, monitor: Monitor, before: Array, values: Array, phis: Array
) -> tuple[int, StopReason | None]:
    """Show the monitor steps that have already been taken, until it stops them."""
    if not monitor.watches_parameters:
        return monitor.record_many(values, before, phis)
    for count, (value, phi) in enumerate(zip(values, phis, strict=True), 1):
        if reason := monitor.record(value, problem.uncentered(before), problem.uncentered(phi)):
            return count, reason
        before = phi
    return len(values), None
