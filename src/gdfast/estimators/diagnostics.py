"""Fitted attributes that scikit-learn's solvers leave behind, and gdfast's have no use for."""

import numpy as np

from gdfast.arrays import Array
from gdfast.backends import HostRows, Rows
from gdfast.estimators.tables import FEW_PRODUCTS
from gdfast.losses import SquaredError
from gdfast.penalty import Penalty


def singular_values(rows: Rows, centered: bool, any_row: Array) -> Array:
    """Of dense X with its rows weighted, to about 1e-8 of the largest."""
    n_rows, n_columns = rows.weights.n_rows, rows.n_columns
    if n_rows <= n_columns or _is_tiny(rows):
        X, _, weights = _arrays(rows)
        X = X - centered * (weights @ X) / rows.weights.total
        X *= np.sqrt(weights)[:, None]
        gram = X @ X.T if n_rows <= n_columns else X.T @ X
    else:
        # Any one row takes the offsets out, and the rest of the mean comes off afterwards.
        origin = centered * np.asarray(any_row, np.float64)
        mean, products = rows.column_moments(origin, full=True)
        gram = (products - centered * np.outer(mean, mean)) * rows.weights.total
    return np.sqrt(np.maximum(np.linalg.eigvalsh(gram)[::-1], 0.0))


def duality_gap(rows: Rows, penalty: Penalty, theta: Array) -> float:
    """A bound on how far one target's elastic net objective is above its optimum."""
    (squares, correlation), w = _residual_sums(rows, theta), theta[0, :-1]
    correlation = correlation / rows.weights.total - penalty.l2 * w
    if not penalty.l1:
        steepest = penalty.steepest(w, -correlation)
        return float(steepest @ steepest) / (2 * penalty.l2 or 1.0)
    # The residuals, shrunk until no column's correlation exceeds L1, are a dual point.
    strongest = float((correlation if penalty.bounded else np.abs(correlation)).max())
    shrink = penalty.l1 / max(strongest, penalty.l1)
    squares = squares / rows.weights.total + penalty.l2 * float(w @ w)
    slack = penalty.l1 * float(np.abs(w).sum()) - shrink * float(correlation @ w)
    return max(0.5 * (1 - shrink) ** 2 * squares + slack, 0.0)


def _residual_sums(rows: Rows, theta: Array) -> tuple[float, Array]:
    """The weighted sums of the residuals' squares, and of their products with each column."""
    if not _is_tiny(rows):
        sums = rows.sums(SquaredError(), theta)
        return 2 * sums.loss, -sums.gradient[0, :-1]
    X, y, weights = _arrays(rows)
    residuals = y[:, 0] - (X @ theta[0, :-1] + theta[0, -1])
    weighted = weights * residuals
    return float(weighted @ residuals), weighted @ X


def _is_tiny(rows: Rows) -> bool:
    is_dense = isinstance(rows, HostRows) and rows.sparse_entries is None
    return is_dense and rows.weights.n_rows * rows.n_columns <= FEW_PRODUCTS


def _arrays(rows: Rows) -> tuple[Array, Array, Array]:
    """X, y and the weights of the rows that have any."""
    held = rows.in_memory()
    return held.array(), held.y, held.row_weights
