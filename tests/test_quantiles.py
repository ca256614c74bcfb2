"""Quantile and epsilon-insensitive fits are the linear program's."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy import sparse
from sklearn import linear_model, svm

import gdfast
from gdfast.losses import EpsilonInsensitive, Huber, Quantile
from gdfast.solvers.automatic import banded
from tests import reference, tables
from tests.differential.judge import Verdict
from tests.differential.problems import plain_problem
from tests.differential.trial import trial


@pytest.mark.parametrize("outlier", [1e6, -1e12])
@pytest.mark.parametrize("m", [10, 30_000])
def test_an_outlier_leaves_an_exact_line_alone(m, outlier):
    x = np.arange(float(m))
    y = 2 * x
    y[3] = outlier
    result = gdfast.fit(x, y, loss="quantile")
    assert result.converged
    assert (result.coef[0], result.intercept) == pytest.approx((2, 0), abs=1e-8)


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
@pytest.mark.parametrize("quantile", [0.001, 0.5, 0.9, 0.999])
def test_levels_get_their_own_quantiles_of_whole_minutes(quantile, form):
    rng = np.random.default_rng(0)
    levels = rng.integers(0, 3, 60_000)
    y = np.round(rng.lognormal(3 + 0.1 * levels, 1) - 30)
    result = gdfast.fit(form(np.eye(3)[levels]), y, loss=Quantile(quantile))
    expected = [np.quantile(y[levels == k], quantile, method="inverted_cdf") for k in range(3)]
    assert result.converged
    assert result.predict(np.eye(3)) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("loss", [Quantile(0.3), EpsilonInsensitive(0.1)])
def test_two_targets_fit_as_each_alone_beside_a_sentinel(loss):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 4))
    X[0, 0] = 999_999_999
    Y = X @ rng.normal(size=(4, 2)) + rng.normal(size=(200, 2))
    both = gdfast.fit(X, Y, loss=loss, alpha=1e-4)
    alone = [gdfast.fit(X, y, loss=loss, alpha=1e-4) for y in Y.T]
    assert both.converged
    assert both.coef == pytest.approx(np.array([each.coef for each in alone]), abs=1e-6)


def pinball(quantile, X, y, coef, intercept, alpha, weights):
    residuals = y - X @ coef - intercept
    losses = np.maximum(quantile * residuals, (quantile - 1) * residuals)
    return np.average(losses, weights=weights) + alpha * abs(coef).sum()


@pytest.mark.parametrize(("m", "n"), [(300, 6), (3000, 6), (60, 400)])
@pytest.mark.parametrize("alpha", [1e-4, 0.02])
@pytest.mark.parametrize("quantile", [0.001, 0.3, 0.999])
def test_ties_weights_and_l1(quantile, alpha, m, n):
    rng = np.random.default_rng(0)
    X, weights = tables.correlated(rng, m, n), rng.poisson(2, m).astype(float)
    y = np.round(X[:, :3] @ [2, -1, 1] + rng.standard_t(2, m))
    result = gdfast.fit(
        X, y, loss=Quantile(quantile), alpha=alpha, l1_ratio=1, sample_weight=weights
    )
    rival = linear_model.QuantileRegressor(quantile=quantile, alpha=alpha).fit(
        X, y, weights / weights.mean()
    )
    ours = pinball(quantile, X, y, result.coef, result.intercept, alpha, weights)
    theirs = pinball(quantile, X, y, rival.coef_, rival.intercept_, alpha, weights)
    assert result.converged
    assert ours == pytest.approx(theirs, rel=1e-6)
    np.testing.assert_array_equal(result.coef == 0, abs(rival.coef_) < 1e-12)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("m", [40, 6000])
@pytest.mark.parametrize("loss", [Quantile(0.5), Quantile(0.75), EpsilonInsensitive(0.2)], ids=str)
def test_moving_y_further_out_changes_nothing_even_among_equal_optima(loss, m, seed):
    rng = np.random.default_rng(seed)
    # Crossed levels of four rows each leave many medians and quartiles undetermined.
    levels = np.column_stack([np.arange(m) // 4 % 10, np.arange(m) % 4])
    X = np.hstack([np.eye(10)[levels[:, 0]], np.eye(4)[levels[:, 1]]])
    y = X @ rng.normal(size=14) + rng.standard_t(3, m)
    scores = gdfast.fit(X, y, loss=loss).predict(X)
    residuals = y - scores
    moved = (abs(residuals) > 0.21) & (rng.random(m) < 0.3)
    further = y + moved * residuals * 10 ** rng.uniform(-1, 9, m)
    change = gdfast.fit(X, further, loss=loss).predict(X) - scores
    assert abs(change).max() <= 1e-3 * np.median(abs(residuals))


@pytest.mark.parametrize("m", [200, 30_000])
def test_huber_ignores_how_far_out_an_outlier_lies(m):
    rng = np.random.default_rng(0)
    X = tables.correlated(rng, m, 4)
    y = X.sum(axis=1) + rng.normal(size=m)
    near, far = (gdfast.fit(X, y + size * (np.arange(m) < 3), loss=Huber()) for size in (1e2, 1e13))
    assert far.converged
    np.testing.assert_allclose(far.coef, near.coef, atol=1e-4)


@pytest.mark.parametrize("categories", [False, True])
@pytest.mark.parametrize("m", [300, 60_000])
def test_a_target_that_is_mostly_zero(m, categories):
    rng = np.random.default_rng(0)
    X = np.eye(5)[rng.integers(0, 5, m)] if categories else rng.normal(size=(m, 5))
    y = rng.exponential(size=m) * (rng.random(m) < 0.2)
    result = gdfast.fit(X, y, loss="quantile")
    assert result.converged
    assert result.predict(X) == pytest.approx(0, abs=1e-9)


@dataclass(frozen=True)
class UpperDecile(Quantile):
    def side_slope(self, z, y):
        return 0.9 if y > z else 0.1


@dataclass(frozen=True)
class Lowered(Quantile):
    def value(self, z, y):
        return self.ramp(abs(z - y), self.side_slope(z, y)) - 5.0


@pytest.mark.parametrize(("loss", "shift"), [(UpperDecile(), 0), (Lowered(0.9), -5)], ids=str)
def test_a_subclass_is_not_solved_as_its_parent(loss, shift):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 2))
    result = gdfast.fit(X, y := X[:, 0] + rng.normal(size=2000), loss=loss)
    assert result.converged
    best = gdfast.fit(X, y, loss=Quantile(0.9)).objective + shift
    assert result.objective == pytest.approx(best, rel=1e-3)


def wide_sparse():
    rng = np.random.default_rng(0)
    X = sparse.random_array((1000, 3000), density=5e-3, format="csr", rng=rng)
    return rng, X, X @ rng.normal(size=3000) + rng.normal(size=1000)


def test_dual_ascent_ignores_how_far_out_most_rows_lie():
    rng, X, y = wide_sparse()
    options = {"loss": Quantile(0.99), "alpha": 1e-3}
    residuals = y - gdfast.fit(X, y, **options).predict(X)
    further = y - 1e9 * ((residuals < -0.01) & (rng.random(1000) < 0.8))
    change = y - gdfast.fit(X, further, **options).predict(X) - residuals
    assert abs(change).max() <= 1e-3 * np.median(abs(residuals))


@pytest.mark.filterwarnings("ignore::gdfast.ConvergenceWarning")
def test_a_short_warm_start_never_ends_higher():
    _, X, y = wide_sparse()
    cold = gdfast.fit(X, y, loss="quantile", alpha=1e-3)
    start = {"coef_init": cold.coef, "intercept_init": cold.intercept}
    warm = gdfast.fit(X, y, loss="quantile", alpha=1e-3, max_iter=1, **start)
    assert warm.objective <= cold.objective * (1 + 1e-6)


def test_a_ridge_on_more_sparse_columns_than_can_be_factored():
    rng = np.random.default_rng(0)
    X = sparse.random_array((1500, 20_000), density=1e-3, format="csr", rng=rng)
    y = X @ rng.normal(size=20_000) + rng.normal(size=1500)
    options = {"loss": "epsilon_insensitive", "fit_intercept": False}
    result = gdfast.fit(X, y, alpha=1e-3, **options)
    rival = svm.LinearSVR(epsilon=0.1, C=1 / 1.5, tol=1e-10, max_iter=10**6, **options).fit(X, y)
    best = reference.objective(options["loss"], X, y, np.append(rival.coef_, 0)[None], 1e-3)
    assert result.converged
    assert result.objective == pytest.approx(best, rel=1e-6)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(61884, id="L1's zeros near an optimum of zero, epsilon-insensitive"),
        pytest.param(63072, id="L1's zeros near an optimum of zero, quantile"),
        pytest.param(61185, id="a gap that outliers drown in rounding"),
        pytest.param(60069, id="sentinels on the margin of separated classes"),
        pytest.param(41340, id="a sentinel beside nearly equal columns"),
        pytest.param(104208, id="timestamps on the margin of separated classes"),
        pytest.param(102050, id="an extreme quantile on a column of many decades"),
    ],
)
def test_awkward_tables(seed):
    ruling, _ = trial(plain_problem(seed))
    assert ruling.verdict is Verdict.RIGHT, ruling.reason


def windows(m, n, seed=0):
    """Each row counts three neighbouring columns, and has a whole number as its target."""
    rng = np.random.default_rng(seed)
    columns = rng.permutation(n)[rng.integers(0, n - 2, (m, 1)) + np.arange(3)]
    X = sparse.csr_array((np.ones(3 * m), (np.arange(m).repeat(3), columns.ravel())), shape=(m, n))
    return X, np.round(X @ rng.normal(size=n) + rng.normal(size=m))


def test_columns_whose_rows_are_all_fitted_exactly():
    X, y = windows(250, 190)
    result = gdfast.fit(X, y, loss="quantile")
    rival = linear_model.QuantileRegressor(alpha=0).fit(X, y)
    assert result.converged
    assert result.objective == pytest.approx(abs(y - rival.predict(X)).mean() / 2, rel=1e-6)


@pytest.mark.parametrize("alpha", [1e-8, 1e-4])
@pytest.mark.parametrize("m", [900, 6000])
def test_a_band_picks_the_same_of_equal_optima_as_a_dense_factor(m, alpha, monkeypatch):
    X, y = windows(m, 700)
    options = {"loss": "quantile", "alpha": alpha, "l1_ratio": 1}
    with monkeypatch.context() as patch:
        patch.setattr(banded, "find", lambda *_: None)
        dense = gdfast.fit(X, y, **options)
    assert banded.find(X, np.ones(700)) is not None
    result = gdfast.fit(X, y, **options)
    assert result.converged
    assert result.predict(X) == pytest.approx(dense.predict(X), abs=1e-4)


# The optima are those that the differential tester's judge confirms, which takes it far longer.
@pytest.mark.parametrize(("loss", "optimum"), [("quantile", 0.283482), ("hinge", 0.22562)])
def test_l1_on_a_band_of_more_columns_than_can_be_factored(loss, optimum):
    X, y = windows(20_000, 9000)
    result = gdfast.fit(X, y > 0 if loss == "hinge" else y, loss=loss, alpha=1e-6, l1_ratio=1)
    assert result.converged
    assert result.objective == pytest.approx(optimum, rel=reference.promised_gap(loss))
