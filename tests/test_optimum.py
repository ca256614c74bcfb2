"""With no step named, `fit` reaches the optimum that independent solvers find."""

import contextlib

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import sparse
from sklearn import datasets, linear_model, svm

import gdfast
from tests import reference, tables

PENALTIES = [(0.0, 0.0), (1e-4, 0.0), (1e-2, 1.0), (1e-2, 0.5)]


def assert_optimal(loss, X, y, alpha=0.0, l1_ratio=0.0, weights=None, best=None, attained=True):
    options = {"loss": loss, "alpha": alpha, "l1_ratio": l1_ratio, "sample_weight": weights}
    expected = pytest.warns(gdfast.ConvergenceWarning, match="no finite optimum exists for col")
    with contextlib.nullcontext() if attained else expected:
        result = gdfast.fit(X, y, **options)
    reached = reference.objective(
        loss, X, y, reference.parameters(result), alpha, l1_ratio, weights
    )
    if best is None:
        best = reference.optimum(loss, X, y, alpha, l1_ratio, weights)
    assert result.converged == attained
    assert reached <= best * (1 + reference.promised_gap(loss))
    assert result.objective == pytest.approx(reached, rel=1e-8)
    return result


def problem(loss, table, m, n, seed=0):
    rng = np.random.default_rng(seed)
    X = table(rng, m, n)
    return X, reference.targets(loss, tables.signal(rng, X), rng)


def row_span(X):
    """A ridge keeps the coefficients in the span of the rows, where a wide problem is small."""
    return np.linalg.qr(X.T, mode="r").T


@pytest.mark.parametrize("table", tables.ALL)
@pytest.mark.parametrize("loss", reference.SMOOTH + reference.KINKED)
def test_every_loss_on_awkward_columns(loss, table):
    X, y = problem(loss, table, 200, 8)
    for alpha, l1_ratio in PENALTIES[::2] if loss in reference.KINKED else PENALTIES[:2]:
        # A level of three rows lacks some class.
        separated = (loss, table, alpha) == ("multinomial", tables.rare_dummies, 0)
        assert_optimal(loss, X, y, alpha, l1_ratio, attained=not separated)


@pytest.mark.parametrize("table", [tables.raw_units, tables.redundant, tables.scattered])
@pytest.mark.parametrize("loss", ["squared_error", "log_loss", "poisson", "multinomial"])
@pytest.mark.parametrize("l1_ratio", [1.0, 0.5])
def test_l1_with_weights(loss, table, l1_ratio):
    X, y = problem(loss, table, 200, 8)
    weights = np.random.default_rng(1).exponential(size=200) * (np.arange(200) % 5 > 0)
    assert_optimal(loss, X, y, 0.02, l1_ratio, weights)


@pytest.mark.parametrize("table", tables.ALL)
@pytest.mark.parametrize(
    ("loss", "m", "n"), [("squared_error", 60_000, 70), ("log_loss", 40_000, 10)]
)
def test_a_sample_is_repaired_where_it_misleads(loss, m, n, table):
    X, y = problem(loss, table, m, n)
    order = np.argsort(y, kind="stable")  # Sorted by target, as files often are.
    separated = (loss, table) == ("log_loss", tables.rare_dummies)
    assert_optimal(loss, X[order], y[order], attained=not separated)


def test_large_problems_take_few_passes():
    for loss in ("squared_error", "log_loss"):
        X, y = problem(loss, tables.raw_units, 100_000, 80)
        assert gdfast.fit(X, y, loss=loss).n_passes <= 12


def test_a_rare_class():
    X, _ = problem("log_loss", tables.correlated, 50_000, 6)
    y = np.zeros(50_000)
    y[[5, 20_000, 20_001, 33_333, 49_000, 49_001, 49_999]] = 1
    assert_optimal("log_loss", X, y)


def test_a_diagonal_start_does_not_overlook_two_nearly_equal_columns():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12_000, 600))
    y = X.sum(axis=1) + rng.normal(size=12_000)
    X[:, 1] = X[:, 0] + 1e-6 * X[:, 1]
    exact = np.linalg.lstsq(np.column_stack([X, np.ones(len(X))]), y)[0]
    assert_optimal(
        "squared_error", X, y, best=reference.objective("squared_error", X, y, exact[None])
    )


@pytest.mark.parametrize("table", [tables.correlated, tables.heavy_tails, tables.far_out_rows])
@pytest.mark.parametrize("loss", ["squared_error", "log_loss"])
@pytest.mark.parametrize("n", [60, 400, 5000])
def test_more_columns_than_rows_with_ridge(loss, table, n):
    X, y = problem(loss, table, 40, n)
    assert_optimal(loss, X, y, 0.1, best=reference.optimum(loss, row_span(X), y, 0.1))


@pytest.mark.parametrize("n", [60, 400, 5000])
def test_more_columns_than_rows_interpolates(n):
    X, y = problem("squared_error", tables.raw_units, 40, n)
    result = gdfast.fit(X, y)
    assert result.converged
    assert result.predict(X) == pytest.approx(y, abs=1e-6)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("m", "n"), [(500, 30), (60, 2000)])
def test_lasso_has_the_exact_zeros_of_coordinate_descent(form, m, n):
    rng = np.random.default_rng(0)
    X = tables.correlated(rng, m, n)
    y = X[:, :5] @ [3, -2, 1, 2, -1] + rng.normal(size=m)
    expected = linear_model.Lasso(0.2, tol=1e-13, max_iter=100_000).fit(X, y).coef_
    coef = gdfast.fit(form(X), y, alpha=0.2, l1_ratio=1).coef
    assert 0 < np.count_nonzero(coef) < n
    np.testing.assert_array_equal(coef == 0, expected == 0)
    np.testing.assert_allclose(coef, expected, atol=1e-6)


def text_like(m, n):
    rng = np.random.default_rng(0)
    rows, columns = np.arange(m).repeat(30), (n ** rng.random(30 * m)).astype(int)
    X = sparse.csr_matrix((rng.random(30 * m) / 3, (rows, columns)), shape=(m, n))
    return X, reference.targets("log_loss", X @ rng.normal(size=n), rng)


@pytest.mark.parametrize(("alpha", "l1_ratio"), [(1e-4, 0.0), (1e-3, 1.0), (2e-5, 1.0)])
def test_sparse_logistic_with_many_columns(alpha, l1_ratio):
    X, y = text_like(3000, 20_000)
    result = gdfast.fit(X, y, loss="log_loss", alpha=alpha, l1_ratio=l1_ratio, fit_intercept=False)
    rival = linear_model.LogisticRegression(
        C=1 / (alpha * 3000),
        l1_ratio=l1_ratio,
        solver="liblinear",
        fit_intercept=False,
        tol=1e-8,
        max_iter=1000,
        random_state=0,
    ).fit(X, y)
    theta = np.append(rival.coef_, 0)[None]
    assert result.converged
    assert result.objective <= reference.objective("log_loss", X, y, theta, alpha, l1_ratio) * (
        1 + 1e-8
    )


def test_sparse_hinge_with_many_columns():
    X, y = text_like(2000, 10_000)
    result = gdfast.fit(X, y, loss="hinge", alpha=1e-3, fit_intercept=False)
    rival = svm.LinearSVC(loss="hinge", C=0.5, fit_intercept=False, tol=1e-7, max_iter=10**6)
    theta = np.append(rival.fit(X, y).coef_, 0)[None]
    assert result.converged
    assert result.objective <= reference.objective("hinge", X, y, theta, 1e-3) * (1 + 1e-3)


def statsmodels_table(name):
    data = getattr(sm.datasets, name).load_pandas()
    return data.exog.to_numpy(float), data.endog.to_numpy(float)


@pytest.mark.parametrize(
    ("loss", "alpha", "load"),
    [
        ("squared_error", 0, lambda: datasets.load_diabetes(return_X_y=True, scaled=False)),
        ("huber", 0, lambda: datasets.load_diabetes(return_X_y=True, scaled=False)),
        ("quantile", 0, lambda: datasets.load_diabetes(return_X_y=True, scaled=False)),
        ("log_loss", 1 / 569, lambda: datasets.load_breast_cancer(return_X_y=True)),
        ("squared_hinge", 1e-4, lambda: datasets.load_breast_cancer(return_X_y=True)),
        ("multinomial", 1 / 178, lambda: datasets.load_wine(return_X_y=True)),
        ("multinomial", 1 / 150, lambda: datasets.load_iris(return_X_y=True)),
        ("multinomial", 1e-2, lambda: datasets.load_digits(return_X_y=True)),
        ("poisson", 0, lambda: statsmodels_table("randhie")),
        ("poisson", 0, lambda: statsmodels_table("cpunish")),
        ("gamma", 0, lambda: statsmodels_table("scotland")),
        ("tweedie", 0, lambda: statsmodels_table("fair")),
        ("quantile", 0, lambda: statsmodels_table("engel")),
        ("huber", 0, lambda: statsmodels_table("longley")),
    ],
)
def test_real_tables(loss, alpha, load):
    assert_optimal(loss, *load(), alpha)


def test_heavy_tailed_counts_on_raw_columns():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 4)) * [1, 100, 1e4, 0.01] + [0, 500, 3e4, 7]
    y = rng.poisson(np.exp(2 + (X - X.mean(axis=0)) / X.std(axis=0) @ [2, -2, 1, 1]))
    assert y.max() > 1e4
    assert_optimal("poisson", X, y)


def test_one_hot_columns_with_a_level_seen_once():
    rng = np.random.default_rng(0)
    levels = np.append(rng.integers(0, 5, 999), 5)
    X = np.eye(6)[levels]
    y = levels + rng.normal(size=1000)
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    means = np.bincount(levels, y) / np.bincount(levels)
    assert gdfast.fit(X, y).predict(X) == pytest.approx(means[levels], abs=1e-9)


def test_rank_deficient_least_squares_has_the_least_norm():
    X, y = problem("squared_error", tables.redundant, 100, 8)
    expected = np.linalg.lstsq(X - X.mean(axis=0), y - y.mean(), rcond=1e-10)[0]
    assert gdfast.fit(X, y).coef == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("loss", ["squared_error", "huber", "log_loss", "poisson"])
@pytest.mark.parametrize(("alpha", "l1_ratio"), PENALTIES[::3])
def test_several_targets_equal_separate_fits(loss, alpha, l1_ratio):
    X, first = problem(loss, tables.raw_units, 300, 6)
    Y = np.column_stack([first, first[::-1]])
    settings = {"loss": loss, "alpha": alpha, "l1_ratio": l1_ratio}
    together = gdfast.fit(X, Y, **settings)
    assert together.coef.shape == (2, 6)
    for target in range(2):
        alone = gdfast.fit(X, Y[:, target], **settings).decision_function(X)
        assert together.decision_function(X)[:, target] == pytest.approx(alone, abs=1e-6)


@pytest.mark.parametrize("loss", ["squared_error", "log_loss"])
def test_float32_reaches_the_optimum_of_its_own_values(loss):
    X, y = problem(loss, tables.correlated, 30_000, 9)
    assert_optimal(loss, (X * 100 + 1e4).astype(np.float32), y.astype(np.float32))


@pytest.mark.parametrize("loss", ["log_loss", "multinomial"])
@pytest.mark.parametrize("m", [50, 30_000])
def test_separable_classes_get_a_separating_model_and_a_warning(loss, m):
    X = np.random.default_rng(0).normal(size=(m, 3)) * [1, 1e3, 1e-3]
    y = np.digitize(X[:, 0] + X[:, 1] / 1e3, [0] if loss == "log_loss" else [-1, 1])
    with pytest.warns(gdfast.ConvergenceWarning, match="no finite optimum"):
        result = gdfast.fit(X, y, loss=loss)
    assert not result.converged
    np.testing.assert_array_equal(result.predict(X), y)


@pytest.mark.parametrize(("loss", "alpha"), [("log_loss", 0.1), ("poisson", 0.0), ("tweedie", 0.1)])
def test_targets_that_are_all_zero_have_no_finite_optimum(loss, alpha):
    X = np.random.default_rng(0).normal(size=(50, 2))
    with pytest.warns(gdfast.ConvergenceWarning, match="no finite optimum"):
        result = gdfast.fit(X, np.zeros(50), loss=loss, alpha=alpha)
    assert result.predict(X) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("loss", ["squared_error", "huber", "quantile", "poisson", "gamma"])
def test_targets_without_noise_are_met(loss):
    X = tables.raw_units(np.random.default_rng(0), 200, 4)
    signal = (X - X.mean(axis=0)) / X.std(axis=0) @ [0.5, -0.5, 0.2, 0.1]
    y = np.exp(signal) if loss in ("poisson", "gamma") else signal
    result = gdfast.fit(X, y, loss=loss)
    assert result.converged
    assert result.predict(X) == pytest.approx(y, abs=1e-6)


def test_running_out_of_epochs_is_reported():
    X, y = datasets.load_breast_cancer(return_X_y=True)
    with pytest.warns(gdfast.ConvergenceWarning, match="max_iter=2"):
        result = gdfast.fit(X, y, loss="log_loss", alpha=1e-3, max_iter=2)
    assert (result.converged, result.stop_reason, result.n_iter) == (False, "max_iter", 2)


@pytest.mark.parametrize("start", [1e3, -1e6])
@pytest.mark.parametrize("loss", ["squared_error", "log_loss", "poisson", "multinomial", "hinge"])
def test_a_wild_start_still_ends_at_the_optimum(loss, start):
    X, y = problem(loss, tables.correlated, 200, 3)
    usual = gdfast.fit(X, y, loss=loss, alpha=1e-3)
    wild = np.random.default_rng(0).random(usual.coef.shape) * start
    result = gdfast.fit(X, y, loss=loss, alpha=1e-3, coef_init=wild)
    assert result.objective == pytest.approx(usual.objective, rel=1e-3 if loss == "hinge" else 1e-8)
    # The reference solves a hinge as a linear program, which has no ridge.
    l1_ratio = float(loss == "hinge")
    if l1_ratio:
        result = gdfast.fit(X, y, loss=loss, alpha=1e-3, l1_ratio=1, coef_init=wild)
    reached = reference.objective(loss, X, y, reference.parameters(result), 1e-3, l1_ratio)
    best = reference.optimum(loss, X, y, 1e-3, l1_ratio)
    assert reached <= best * (1 + reference.promised_gap(loss))


@pytest.mark.parametrize("alpha", [0.0, 0.01])
def test_float32_with_a_row_of_sentinels(alpha):
    X, y = problem("squared_error", tables.correlated, 2000, 50)
    X[0] = 999_999_999
    assert_optimal("squared_error", X.astype(np.float32), y, alpha)


@pytest.mark.parametrize("loss", ["squared_error", "log_loss"])
@pytest.mark.parametrize("duration", [1.0, 100.0])
def test_l1_on_start_and_end_times(loss, duration):
    rng = np.random.default_rng(0)
    start, length = 1.6e9 + rng.uniform(0, 1e8, 300), rng.uniform(0, duration, 300)
    X, y = (
        np.column_stack([start, start + length]),
        reference.targets(loss, 4 * length / duration - 2, rng),
    )
    # The same penalty, to eight digits, on columns that are far from collinear.
    best = reference.optimum(loss, np.column_stack([start * 1e3, length / 2]), y, 1e-4, 1.0)
    result = gdfast.fit(X, y, loss=loss, alpha=1e-4, l1_ratio=1)
    assert result.converged
    assert result.objective == pytest.approx(best, rel=1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_hinge_with_one_overwhelming_weight(seed):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(7, 2)) * [1e-2, 20], np.array([1, 0, 0, 1, 1, 0, 0])
    weights = np.array([1, 1, 1, 1, 1e7, 1, 1])
    assert_optimal("hinge", X, y, 0.01, 1.0, weights)


def test_a_slow_diagonal_gives_way_to_a_factor():
    X, y = problem("poisson", tables.far_out_rows, 200, 450)
    best = reference.optimum("poisson", row_span(X), y, 1e-3)
    assert_optimal("poisson", sparse.csr_array(X), y, 1e-3, best=best)
