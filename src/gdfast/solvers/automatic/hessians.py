"""From moments to curvature matrices and their models, repairing what a sample missed."""

import functools

import numpy as np

from gdfast.arrays import EPSILON, Array
from gdfast.backends.base import Moments
from gdfast.backends.threads import interruptibly
from gdfast.kernels.block import CURVATURE, SCORE, WEIGHT
from gdfast.solvers.automatic.factor import Evidence, Factor
from gdfast.solvers.automatic.metrics import Factored
from gdfast.solvers.automatic.models import Model, Proximal, QuasiNewton
from gdfast.solvers.automatic.problem import Point, Problem

_SLOW_FACTOR = 1000  # Columns from which LAPACK can hold up Ctrl-C.


def factored_model(
    problem: Problem, point: Point, exact_diagonal: Moments | None, is_sample: bool
) -> Model:
    """The model for the full moments at `point`, which `problem`'s rows produced."""
    assert point.moments is not None
    assert point.request is not None
    n, pairs = problem.rows.n_columns, point.request.pairs
    blocks = [_bordered(problem, *moments) for moments in zip(*point.moments, strict=True)]
    own = [block for block, (a, b) in zip(blocks, pairs, strict=True) if a == b]
    repair = 1.0
    for output, block in enumerate(own):
        diagonal = np.einsum("ii->i", block)[:n]
        if exact_diagonal is not None:
            # Rare values and far-out rows that the sample missed act like columns of their own.
            exact = exact_diagonal.second[output]
            missed = exact > 2 * diagonal
            repair = np.max(exact / diagonal, where=missed & (diagonal > 0), initial=repair)
            np.copyto(diagonal, exact, where=missed)
        diagonal += problem.penalty.l2
    hessians = own if len(own) == len(blocks) else [_coupled(problem, blocks, pairs)]
    outputs = [None] if len(hessians[0]) > n + 1 else range(len(hessians))
    evidence = [functools.cache(functools.partial(_evidence, problem, point, c)) for c in outputs]
    model: Model
    if problem.penalty.kinked:
        model = Proximal(problem, hessians, evidence)
    else:
        # What a sample shows as flat may hold a row that it missed, but no less than that.
        null_curvature = 0.1 / problem.rows.weights.n_rows * is_sample

        def work() -> list[Factor]:
            return [
                Factor(h, rows, null_curvature) for h, rows in zip(hessians, evidence, strict=True)
            ]

        factors = interruptibly(work) if len(hessians[0]) > _SLOW_FACTOR else work()
        model = QuasiNewton(problem, Factored(factors, len(hessians[0])))
    model.repair = float(repair)
    return model


def _bordered(problem: Problem, first: Array, second: Array) -> Array:
    """The lower triangle over the columns and then the intercept."""
    block = np.zeros((len(first), len(first)))
    block[:-1, :-1] = second
    if problem.fit_intercept:
        block[-1] = first
    return block


def _coupled(problem: Problem, blocks: list[Array], pairs: Array) -> Array:
    k, side = problem.n_outputs, len(blocks[0])
    hessian = np.zeros((k, side, k, side))
    for block, (a, b) in zip(blocks, pairs, strict=True):
        hessian[a, :, b] = block if a == b else np.tril(block) + np.tril(block, -1).T
    # Raising all classes alike changes no probability, and no gradient points that way. Giving
    # those directions some curvature keeps the matrix well conditioned. L1 does care, though.
    stiffness = np.einsum("ajaj->aj", hessian).min(axis=0) / k
    stiffness[:-1] *= not problem.penalty.kinked
    np.einsum("ajbj->abj", hessian)[:] += stiffness
    return hessian.reshape(k * side, k * side)


def _evidence(problem: Problem, point: Point, output: int | None) -> Evidence:
    """For one output's parameters, or with None for all of them."""
    assert point.request is not None
    n, rows = problem.rows.n_columns, problem.rows
    sample = rows.sample(min(max(4 * n, 4096), rows.largest_sample()))
    block = sample.pointwise(problem.loss, problem.uncentered(point.phi))
    per_row = block[SCORE] if output is None else block[CURVATURE, output : output + 1]
    weights = (per_row + point.request.damping) * block[WEIGHT, 0] / sample.weights.total
    X = sample.matrix.X.astype(np.float64)
    if sample.matrix.is_sparse:
        squares, centered = (
            X.multiply(X),
            X - type(X)(np.ones((X.shape[0], 1))) @ type(X)(problem.center[None]),
        )
    else:
        squares, centered = X * X, X - problem.center

    def root(directions: Array) -> Array:
        by_output = directions.reshape(len(weights), n + 1, -1)
        scores = np.stack([centered @ v[:-1] + v[-1] for v in by_output])
        if output is None:
            scores -= np.einsum("ci,cir->ir", block[SCORE], scores)
        return (scores * np.sqrt(weights)[:, :, None]).reshape(-1, directions.shape[1])

    rounding = 4 * EPSILON * np.sqrt(weights @ squares)
    if problem.minimum_norm and problem.fit_intercept and not sample.matrix.is_sparse:
        # A column computed from others in float32 depends on them only to that precision.
        typical = np.sqrt(weights.sum(axis=1, keepdims=True) * np.median(squares, axis=0))
        rounding = np.maximum(rounding, 4 * np.finfo(rows.dtype).eps * typical)
    ridge = np.append(np.full(n, problem.penalty.l2), 0.0)
    return Evidence(root, np.pad(rounding, ((0, 0), (0, 1))).ravel(), np.tile(ridge, len(weights)))
