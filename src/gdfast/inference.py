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
_SCORE_ROUNDING = 16 * EPSILON
_HELD = 1e-12  # The penalised parameters' share of a null direction that the ridge settles.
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
            f"covariance is limited to {MAX_FACTOR:,} parameters with the intercept, "
            f"and X has {shape[1]:,} columns"
        )


class _Axes(NamedTuple):
    """Uncentred directions, as columns: of unit curvature, and along which no score changes."""

    real: Array
    null: Array
    #: For each parameter, the most that rounding can have put into a null direction.
    noise: Array
    #: With the meat for the real directions.
    sums: _Sums

    def involved(self, null: Array) -> Array:
        """The parameters that these null directions move."""
        return np.linalg.norm(null, axis=1) > self.noise


def infer(kind: str, problem: Problem, theta: Array) -> Inference:
    """`theta` is the optimum, and rests on no bound."""
    rows, robust = problem.rows, kind == "robust"
    mean_weight = rows.weights.total / rows.weights.n_rows
    axes = _axes(problem, theta, mean_weight if robust else None)
    real, null, sums = axes.real, axes.null, axes.sums
    root, freedom = real, float(rows.weights.n_rows - real.shape[1])
    if problem.penalty.has_l2:
        root, null, regained = _shrunk(axes, np.sqrt(problem.penalty.l2 * rows.weights.total))
        freedom += regained

    dispersed = isinstance(problem.loss, _DISPERSED)
    # Residuals that are zero by construction say nothing about the noise.
    known = 1.0 if freedom > 0 else np.nan
    dispersion = sums.pearson / (known * freedom) if dispersed else 1.0
    covariance = root @ sums.meat @ root.T * (known * mean_weight if robust else dispersion)
    covariance, aliased = (covariance + covariance.T) / 2, axes.involved(null)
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


def _axes(problem: Problem, theta: Array, unit: float | None) -> _Axes:
    def gather(directions: Array) -> _Sums:
        arguments = problem.loss, theta, problem.center, problem.fit_intercept, unit, directions
        parts = problem.rows.map(functools.partial(_sums, *arguments))
        return functools.reduce(_Sums.plus, parts)

    sums = gather(np.empty((theta.size, 0)))
    squares = sums.bread.diagonal()
    strong, weak = interruptibly(lambda: _whitening(sums.bread))
    real, null = strong, np.eye(theta.size)[:, squares == 0]
    null, meat = (
        null[:, : null.shape[1] - (not problem.fit_intercept)],
        strong.T @ sums.meat @ strong,
    )
    if weak.size:
        sums, change = gather(weak), scipy.linalg.block_diag(strong, np.eye(weak.shape[1]))
        curvatures, rotation = interruptibly(lambda: np.linalg.eigh(change.T @ sums.bread @ change))
        basis = np.hstack([strong, weak]) @ rotation
        sizes = np.sqrt(squares + sums.mass * np.append(problem.center, 0.0) ** 2)
        rounding = _SCORE_ROUNDING * np.linalg.norm(sizes[:, None] * basis, axis=0)
        is_real = curvatures > _FLAT + rounding**2
        scale = 1 / np.sqrt(curvatures[is_real])
        # At this length, a null direction's scores are uncertain by at most a unit of curvature.
        flat = (basis / np.sqrt(rounding**2 + np.abs(curvatures)))[:, ~is_real]
        real, change = basis[:, is_real] * scale, change @ rotation[:, is_real] * scale
        null, meat = np.hstack([null, flat]), change.T @ sums.meat @ change
    real, null = (np.vstack([d[:-1], d[-1] - problem.center @ d[:-1]]) for d in (real, null))
    noise = np.linalg.norm(real, axis=1) * np.sqrt(null.shape[1]) * bool(weak.size)
    return _Axes(real, null, noise, sums._replace(meat=meat))


def _shrunk(axes: _Axes, ridge: Array) -> tuple[Array, Array, float]:
    """Under a root `ridge`: how the estimates respond to each real direction's gradient, the null
    directions that it leaves free, and the degrees of freedom that it gives back.
    """
    real, null = axes.real, axes.null * axes.involved(axes.null)[:, None]
    if null.size:
        lengths = np.linalg.norm(null, axis=0)
        _, shares, rotation = np.linalg.svd((ridge > 0)[:, None] * null / lengths, False)
        held, null = np.split(null / lengths @ rotation.T, [int(np.sum(shares > _HELD))], axis=1)
        real = real - held @ np.linalg.lstsq(ridge[:, None] * held, ridge[:, None] * real)[0]
        null *= lengths.min()
    _, roots, rotation = np.linalg.svd(ridge[:, None] * real, full_matrices=False)
    kept = 1 / (1 + roots**2)
    return real @ rotation.T * kept @ rotation, null, inner(roots**2, kept)


def _sums(
    loss: BaseLoss,
    theta: Array,
    center: Array,
    intercept: bool,
    unit: float | None,
    directions: Array,
    rows: HostRows,
) -> _Sums:
    """Over the centred columns, the intercept's, and the scores along each of the `directions`.

    The sandwich's meat is asked for with a `unit` for the weights, whose squares might overflow.
    """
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
        information, along = _information(loss, score, curvature), X @ directions
        h = weights * (curvature if unit else information)
        bread = _gram(X, along, h)
        meat = _gram(X, along, (weights / unit * slope) ** 2 * unit) if unit else bread
        pearson = inner(weights, slope**2 / np.maximum(information, 1e-300))
        total = total.plus(_Sums(bread, meat, h.sum(), 2 * inner(weights, value), pearson))
    return total


def _gram(X: Any, along: Array, h: Array) -> Array:
    """Of the two side by side."""
    own, cross = gram(X, h), X.T @ (along * h[:, None])
    own = own if isinstance(own, np.ndarray) else own.toarray()
    return np.block([[own, cross], [cross.T, gram(along, h)]])


def _information(loss: BaseLoss, score: Array, curvature: Array) -> Array:
    """The expected curvature, which under a canonical link is the curvature itself."""
    if isinstance(loss, Tweedie):
        return np.exp((2 - loss.power) * score)
    return np.ones_like(score) if isinstance(loss, Gamma) else curvature


def _whitening(hessian: Array) -> tuple[Array, Array]:
    """Directions of unit curvature, and others that it can't resolve. Empty columns have none."""
    used = hessian.diagonal() > 0
    scale = 1 / np.sqrt(hessian.diagonal()[used])
    curvatures, axes = np.linalg.eigh(hessian[np.ix_(used, used)] * scale * scale[:, None])
    basis = np.zeros((len(used), len(axes)))
    basis[used] = scale[:, None] * axes / np.sqrt(np.maximum(curvatures, _ROUNDING))
    resolved = curvatures > _RESOLVED
    return basis[:, resolved], basis[:, ~resolved]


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
