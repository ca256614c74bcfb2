"""The covariance of a fitted model's parameters, as for a generalised linear model.

One pass gathers the curvature and, for the sandwich, the products of the rows' gradients.
Directions that are too flat for that to resolve are measured again on the rows.
"""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np
import scipy

from gdfast.arrays import EPSILON, Array, inner
from gdfast.backends import HostRows, MomentsRequest, gram, interruptibly
from gdfast.errors import check_choice
from gdfast.losses import BaseLoss, Gamma, LogLoss, Poisson, SquaredError, Tweedie
from gdfast.penalty import Penalty
from gdfast.solvers.automatic import design
from gdfast.solvers.automatic.plans import MAX_FACTOR
from gdfast.solvers.automatic.problem import Problem

#: The curvature errs as the coefficients do, by the root of the gap, so the fit must go this far.
TOL = 1e-13
#: The losses that are half a deviance, of a family whose dispersion is estimated or is 1.
_DISPERSED, _UNDISPERSED = (SquaredError, Gamma, Tweedie), (Poisson, LogLoss)
#: Scaled curvatures: the least that a Gram matrix gives to 1e-8, and that it gives at all.
_RESOLVED, _ROUNDING = 1e-7, 1e-14
_FLAT = 1e-12  # The latter again, once weak directions have been scaled up and measured.
_INVOLVED = 1e-7  # A parameter's share of a null direction.
_PIECE_ENTRIES = 1 << 19
_NULL_STEPS, _LONGEST_NULL_STEP = 200, 2.0


class Inference(NamedTuple):
    #: Of the coefficients and then the intercept. NaN for those that the data can't tell apart.
    covariance: Array
    #: Plain values for `Summary`.
    statistics: dict[str, Any]


class _Sums(NamedTuple):
    """The covariance is bread⁻¹ meat bread⁻¹, apart from any ridge and dispersion."""

    bread: Array
    meat: Array
    mass: float  # The sum of the rows' curvatures.
    deviance: float
    pearson: float

    def plus(self, other: "_Sums") -> "_Sums":
        return _Sums._make(map(operator.add, self, other))


def check(kind: str, loss: BaseLoss, penalty: Penalty, shape: tuple[int, int]) -> None:
    """Refuse what can be known before the fit to have no such covariance."""
    check_choice("covariance", kind, dict.fromkeys(("model", "robust")))
    if type(loss) not in _DISPERSED + _UNDISPERSED:
        raise ValueError(
            f"covariance is not available for {type(loss).__name__}: it needs the loss "
            "'squared_error', 'poisson', 'gamma', 'tweedie' or 'log_loss'"
        )
    if penalty.has_l1:
        raise ValueError("covariance does not hold under an L1 penalty; set l1_ratio=0")
    if shape[0] > 1:
        raise ValueError(f"covariance needs one target, not {shape[0]}; fit each by itself")
    if shape[1] >= MAX_FACTOR:
        raise ValueError(
            f"covariance is limited to {MAX_FACTOR:,} parameters, and X has {shape[1]:,} columns"
        )


def infer(kind: str, problem: Problem, theta: Array) -> Inference:
    """`theta` is the optimum, and rests on no bound."""
    rows, robust = problem.rows, kind == "robust"
    ridge = problem.penalty.l2 * rows.weights.total

    def gather(directions: Array) -> _Sums:
        arguments = problem.loss, theta, problem.center, problem.fit_intercept, robust, directions
        return functools.reduce(_Sums.plus, rows.map(functools.partial(_sums, *arguments)))

    sums = gather(np.empty((len(ridge), 0)))
    fitted = np.append(np.ones(rows.n_columns, bool), problem.fit_intercept)
    strong, weak = interruptibly(lambda: _whitening(sums.bread + np.diag(ridge), fitted))
    basis, sums = np.hstack([strong, weak]), gather(weak) if weak.size else sums
    change = scipy.linalg.block_diag(strong, np.eye(weak.shape[1]))
    bread, meat = (change.T @ each @ change for each in sums[:2])

    inverse, null = np.eye(len(bread)), basis[:, :0]
    if weak.size:
        curvatures, axes = np.linalg.eigh(bread + basis.T * ridge @ basis)
        sizes = np.append(problem.magnitude, 1.0) * np.sqrt(sums.mass)
        rounding = np.sum((16 * EPSILON * sizes[:, None] * (basis @ axes)) ** 2, axis=0)
        real = curvatures > _FLAT + rounding
        inverse, null = axes[:, real] / curvatures[real] @ axes[:, real].T, basis @ axes[:, ~real]

    dispersed = isinstance(problem.loss, _DISPERSED)
    freedom = rows.weights.n_rows - round(inner(inverse, bread), 6)
    dispersion = (sums.pearson / freedom if freedom > 0 else np.nan) if dispersed else 1.0
    root = _uncentered(problem, basis) @ inverse
    # Where the residuals are all zero by construction, they say nothing about the noise.
    covariance = root @ meat @ root.T * ((1.0 if freedom > 0 else np.nan) if robust else dispersion)
    covariance, aliased = (covariance + covariance.T) / 2, _aliased(problem, null)
    covariance[aliased] = covariance[:, aliased] = np.nan
    statistics = {
        "kind": kind,
        "n_rows": rows.weights.n_rows,
        "fit_intercept": problem.fit_intercept,
        "ridge": problem.penalty.has_l2,
        "residual_df": float(freedom),
        "deviance": float(sums.deviance),
        "null_deviance": _null_deviance(problem),
        "dispersion": float(dispersion),
        "statistic": "t" if dispersed and not robust else "z",
        "aliased": np.flatnonzero(aliased).tolist(),
    }
    return Inference(covariance, statistics)


def _sums(
    loss: BaseLoss,
    theta: Array,
    center: Array,
    intercept: bool,
    robust: bool,
    directions: Array,
    rows: HostRows,
) -> _Sums:
    """Over the centred columns, the intercept's, and the scores along each of the `directions`."""
    side = sum(directions.shape)
    total = _Sums(np.zeros((side, side)), np.zeros((side, side)), 0.0, 0.0, 0.0)
    # Each piece must outweigh adding its matrices.
    length = int(max(_PIECE_ENTRIES, side**2) / (rows.row_entries + directions.shape[1] + 1))
    for start in range(0, len(rows.y), length):
        piece = rows.between(start, start + length)
        if not piece.weights.n_rows:
            continue
        piece = piece.in_memory()
        score, value, slope, curvature = (each[0] for each in piece.pointwise(loss, theta))
        X, weights = design.centered(piece.array(), center, intercept), piece.row_weights
        if directions.size:
            stack = np.hstack if isinstance(X, np.ndarray) else scipy.sparse.hstack
            X = stack([X, X @ directions])
        information = _information(loss, score, curvature)
        h = weights * (curvature if robust else information)
        bread = _dense(gram(X, h))
        meat = _dense(gram(X, (weights * slope) ** 2)) if robust else bread
        pearson = inner(weights, slope**2 / np.maximum(information, 1e-300))
        total = total.plus(_Sums(bread, meat, h.sum(), 2 * inner(weights, value), pearson))
    return total


def _dense(matrix: Any) -> Array:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def _information(loss: BaseLoss, score: Array, curvature: Array) -> Array:
    """The expected curvature, which under a canonical link is the curvature itself."""
    if isinstance(loss, Tweedie):
        return np.exp((2 - loss.power) * score)
    return np.ones_like(score) if isinstance(loss, Gamma) else curvature


def _whitening(hessian: Array, fitted: Array) -> tuple[Array, Array]:
    """Directions, as columns, of unit curvature, and others whose curvature is not resolved."""
    diagonal = hessian.diagonal()[fitted]
    scale = 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
    curvatures, axes = np.linalg.eigh(hessian[np.ix_(fitted, fitted)] * scale * scale[:, None])
    basis = np.zeros((len(fitted), len(axes)))
    basis[fitted] = scale[:, None] * axes / np.sqrt(np.maximum(curvatures, _ROUNDING))
    resolved = curvatures > _RESOLVED
    return basis[:, resolved], basis[:, ~resolved]


def _uncentered(problem: Problem, directions: Array) -> Array:
    return np.vstack([directions[:-1], directions[-1] - problem.center @ directions[:-1]])


def _aliased(problem: Problem, null: Array) -> Array:
    """The parameters that can change without changing any score."""
    sizes = np.append(np.where(problem.magnitude > 0, problem.magnitude, 1.0), 1.0)
    moves = np.linalg.qr(_uncentered(problem, null) * sizes[:, None])[0]
    return np.linalg.norm(moves, axis=1) > _INVOLVED


def _null_deviance(problem: Problem) -> float:
    """Of the best intercept beside the offset, or of the offset alone if none is fitted."""
    rows, loss = problem.rows, problem.loss
    if isinstance(rows, HostRows):  # X need not be read.
        rows = rows.with_array(np.zeros((len(rows.y), 1), rows.dtype))
    theta, longest = (
        np.zeros((1, rows.n_columns + 1)),
        np.inf if loss.quadratic else _LONGEST_NULL_STEP,
    )
    theta[:, -1], direction = problem.constant_scores(), 0.0
    for _ in range(_NULL_STEPS):
        sums = rows.sums(loss, theta, MomentsRequest(np.zeros(rows.n_columns), full=False))
        assert sums.moments
        slope = sums.gradient[0, -1] * problem.fit_intercept
        step = -slope / sums.moments.first[0, -1]
        if not -slope * step > _ROUNDING * sums.loss:
            break
        # A step that has to turn back was too long.
        longest, direction = longest / 2 if step * direction < 0 else longest, step
        theta[:, -1] += np.clip(step, -longest, longest)
    return 2 * sums.loss
