"""Fitted attributes that scikit-learn's solvers leave behind, and gdfast's have no use for."""

import numpy as np

from gdfast.arrays import Array, inner
from gdfast.backends.base import MomentsRequest, Rows
from gdfast.losses import SquaredError
from gdfast.penalty import Penalty


def singular_values(rows: Rows, centered: bool, any_row: Array) -> Array:
    """Of dense X with its rows weighted, to about 1e-8 of the largest."""
    n_rows, n_columns = rows.weights.n_rows, rows.n_columns
    if n_rows <= n_columns:
        few = rows.sample(n_rows)
        weights = np.ones(n_rows) if few.sample_weight is None else few.sample_weight
        X = few.matrix.X - centered * np.average(few.matrix.X, axis=0, weights=weights)
        X *= np.sqrt(weights)[:, None]
        gram = X @ X.T
    else:
        # Any one row takes the offsets out, and the rest of the mean comes off afterwards.
        origin = centered * np.asarray(any_row, np.float64)
        request = MomentsRequest(origin, np.zeros((1, 2), np.int64), full=True)
        theta = np.zeros((rows.n_targets, n_columns + 1))
        moments = rows.sums(SquaredError(), theta, request).moments
        assert moments is not None
        total = moments.first[0, :-1]
        gram = moments.second[0] - centered * np.outer(total, total / rows.weights.total)
    return np.sqrt(np.maximum(np.linalg.eigvalsh(gram)[::-1], 0.0))


def duality_gap(rows: Rows, penalty: Penalty, theta: Array) -> float:
    """A bound on how far one target's elastic net objective is above its optimum."""
    sums, w = rows.sums(SquaredError(), theta), theta[0, :-1]
    pull = -sums.gradient[0, :-1] / rows.weights.total - penalty.l2 * w
    if not penalty.l1:
        steepest = penalty.steepest(w, -pull)
        return inner(steepest, steepest) / (2 * penalty.l2 or 1.0)
    # The residuals, shrunk until no column pulls harder than L1 allows, are a dual point.
    strongest = float((pull if penalty.positive else np.abs(pull)).max())
    shrink = penalty.l1 / max(strongest, penalty.l1)
    squares = 2 * sums.loss / rows.weights.total + penalty.l2 * inner(w, w)
    slack = penalty.l1 * float(np.abs(w).sum()) - shrink * inner(pull, w)
    return max(0.5 * (1 - shrink) ** 2 * squares + slack, 0.0)
