"""Data on which a local estimate of the gap misleads, and optima that do not exist."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import sparse, special
from scipy.sparse.linalg import lsqr

import gdfast
from tests import reference
from tests.differential import problems

SENTINEL = 9_999_999_999


def one_hot(levels, count=None):
    shape = (len(levels), count or levels.max() + 1)
    return sparse.csr_array((np.ones(len(levels)), (np.arange(len(levels)), levels)), shape=shape)


def beside(*blocks):
    return sparse.hstack([sparse.csr_array(b.reshape(b.shape[0], -1)) for b in blocks], "csr")


def test_a_sentinel_does_not_cost_a_column_its_coefficient():
    X = np.array([[-2, -1, -0.5, 0.5, 1, 2, SENTINEL]]).T
    model = gdfast.LogisticRegression().fit(X, [0, 0, 1, 0, 1, 1, 1])
    assert model.coef_[0, 0] == pytest.approx(0.76046, abs=1e-5)


@pytest.mark.parametrize("sentinel", [1e8, SENTINEL, 1e15])
@pytest.mark.parametrize(
    ("m", "form"), [(60, np.array), (60, sparse.csr_array), (40_000, np.array)]
)
@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("loss", ["log_loss", "hinge", "squared_hinge", "poisson", "multinomial"])
def test_a_far_out_row_on_its_own_side_is_as_if_dropped(loss, l1_ratio, m, form, sentinel):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(m, 3))
    y = reference.targets(loss, X @ [1, 0.3, -0.3], rng)
    X[7, 0], y[7] = (-sentinel, 0) if loss == "poisson" else (sentinel, y.max())
    kept = np.arange(m) != 7
    # The row adds nothing to the loss, but still counts in its mean.
    best = reference.optimum(loss, X[kept], y[kept], 1e-3 * m / (m - 1), 1) if m < 100 else None
    options = {"loss": loss, "l1_ratio": l1_ratio}
    without = gdfast.fit(X[kept], y[kept], alpha=1e-3 * m / (m - 1), **options).objective
    result = gdfast.fit(form(X), y, alpha=1e-3, **options)
    gap = 1e-3 if loss == "hinge" else 1e-8
    assert result.converged
    assert result.objective * m / (m - 1) == pytest.approx(without, rel=gap)
    if best and l1_ratio:
        assert without == pytest.approx(best, rel=gap)


def test_a_far_out_row_on_the_wrong_side_holds_its_coefficient_at_zero():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 2))
    y = reference.targets("log_loss", X.sum(axis=1), rng)
    X[0, 0], y[0] = SENTINEL, 0
    result = gdfast.fit(X, y, loss="log_loss")
    assert result.converged
    best = reference.optimum("log_loss", X[1:, 1:], y[1:])
    assert result.objective * 500 / 499 == pytest.approx(best, rel=1e-7)


@pytest.fixture(scope="module")
def many_levels():
    rng = np.random.default_rng(0)
    levels = rng.integers(0, 12_000, 48_000)
    return rng, levels, rng.normal(size=12_000)[levels] + rng.normal(size=48_000)


def least_squares_within(levels, column, y):
    """The residuals of a fit on one column and an effect for each level."""
    counts = np.bincount(levels)[levels]
    column, y = (v - np.bincount(levels, v)[levels] / counts for v in (column, y))
    return y - column * (column @ y) / (column @ column)


def test_a_large_column_beside_many_levels(many_levels):
    _, levels, rest = many_levels
    a = np.random.default_rng(1).normal(size=len(levels))
    X, y = beside(one_hot(levels), 1e7 * a), a + rest
    residuals = y - gdfast.LinearRegression().fit(X, y).predict(X)
    np.testing.assert_allclose(residuals, least_squares_within(levels, a, y), atol=1e-6)


@pytest.mark.parametrize("fit", [gdfast.fit, lambda X, y: gdfast.LinearRegression().fit(X, y)])
def test_crossed_factors_too_large_to_factor(fit):
    rng = np.random.default_rng(0)
    factors = [one_hot(rng.integers(0, 9000, 60_000), 9000) for _ in range(2)]
    trend, wait = np.linspace(-1, 1, 60_000), rng.exponential(4, 60_000)
    y = sum(f @ rng.normal(size=9000) for f in factors) + trend + wait / 4 + rng.normal(size=60_000)
    tame = beside(*factors, trend / 100, (wait - 4) / 400)
    best = y - tame @ lsqr(tame, y, atol=1e-14, btol=1e-14)[0]
    start = 1.7e9 + 5e7 * trend
    X = beside(*factors, start, start + wait)
    assert np.mean((y - fit(X, y).predict(X)) ** 2) == pytest.approx(np.mean(best**2), rel=1e-7)


@pytest.mark.parametrize(
    ("loss", "alpha"), [("squared_error", 0), ("squared_error", 1e-5), ("log_loss", 1e-5)]
)
def test_start_and_end_times_beside_many_levels(many_levels, loss, alpha):
    _, levels, rest = many_levels
    rng = np.random.default_rng(1)
    start = 1.7e9 + rng.uniform(0, 1e8, len(levels))
    wait = (start + rng.exponential(4, len(levels))) - start
    y = wait / 4 + rest
    y = y > 1 if loss == "log_loss" else y
    result = gdfast.fit(beside(one_hot(levels), start, start + wait), y, loss=loss, alpha=alpha)
    # The same model and, as the start's coefficient is all but zero, the same penalty.
    tame = beside(one_hot(levels), start - 1.75e9, wait / np.sqrt(2))
    assert result.converged
    assert result.coef[-1] > 0.2
    expected = gdfast.fit(tame, y, loss=loss, alpha=alpha).objective
    assert result.objective == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("loss", ["log_loss", "multinomial"])
def test_weighted_heavy_tails_with_near_duplicates(loss, seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_t(1.5, (50_000, 5))
    y = reference.targets(loss, np.tanh(X[:, :3]).sum(axis=1) + X[:, 4], rng)
    X[:, 4] = X[:, 3] + 1e-4 * X[:, 4]
    weights = rng.lognormal(0, 2, len(y))
    result = gdfast.fit(X, y, loss=loss, alpha=1e-7, sample_weight=weights)
    assert result.converged
    assert result.objective <= reference.optimum(loss, X, y, 1e-7, 0, weights) * (1 + 1e-8)


@pytest.mark.parametrize("C", [1, 1e30])
def test_a_penalty_always_leaves_a_finite_optimum(C):
    model = gdfast.LogisticRegression(C=C).fit([[0], [1e10]], [0, 1])
    w = model.coef_[0, 0]
    assert w / C == pytest.approx(1e10 * special.expit(-w * 5e9), rel=1e-3)


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
@pytest.mark.parametrize("m", [50, 30_000])
def test_huge_constant_columns_are_ignored(m, form):
    x = np.random.default_rng(0).normal(size=m)
    X = np.column_stack([np.full(m, 1e30), x, np.full(m, 1e30)])
    coef = gdfast.Lasso(0.1).fit(form(X), 2 * x + 1).coef_
    np.testing.assert_allclose(coef, [0, 2 - 0.1 / x.var(), 0], rtol=1e-9, atol=0)


# No finite optimum


def policies(loss, m):
    """Level "d" has no events."""
    rng = np.random.default_rng(0)
    region, age = rng.choice(list("abcd"), m, p=[0.5, 0.3, 0.17, 0.03]), rng.normal(size=m)
    y = reference.targets(loss, 0.4 * age + 0.5 * (region == "b"), rng)
    y[region == "d"] = 0
    return pd.get_dummies(pd.DataFrame({"age": age, "region": region}), dtype=float), y


@pytest.mark.parametrize("m", [1000, 60_000])
@pytest.mark.parametrize(
    ("loss", "family"),
    [
        ("poisson", sm.families.Poisson()),
        ("log_loss", sm.families.Binomial()),
        ("tweedie", sm.families.Tweedie(var_power=1.5)),
    ],
)
@pytest.mark.parametrize(
    ("dropped", "named"),
    [
        ("region_a", "column 'region_d':"),
        ("region_d", "columns 'region_a', 'region_b', 'region_c'"),
    ],
)
def test_a_level_without_events_is_named_and_the_rest_is_right(loss, family, m, dropped, named):
    frame, y = policies(loss, m)
    X, rest = frame.drop(columns=dropped), (frame.region_d == 0).to_numpy()
    with pytest.warns(gdfast.ConvergenceWarning, match=f"no finite optimum exists for {named}"):
        result = gdfast.fit(X, y, loss=loss)
    assert (result.converged, result.stop_reason) == (False, "no_finite_optimum")
    expected = sm.GLM(y[rest], frame[rest].drop(columns="region_d"), family).fit(tol=1e-13)
    scores = result.decision_function(X)
    np.testing.assert_allclose(scores[rest], expected.predict(which="linear"), atol=2e-4)
    assert scores[~rest].max() < -20


def test_two_columns_that_separate_only_together():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 3))
    y = reference.targets("log_loss", X[:, 0], rng)
    X[:, 2] = X[:, 1] + np.where(np.arange(400) < 20, 2 * y - 1, 0)
    with pytest.warns(gdfast.ConvergenceWarning, match="columns 1, 2:"):
        result = gdfast.fit(X, y, loss="log_loss")
    best = reference.optimum("log_loss", X[20:, :2], y[20:])
    assert result.objective * 400 / 380 == pytest.approx(best, rel=1e-8)


def test_a_level_that_lacks_one_class_of_three():
    frame, y = policies("multinomial", 2000)
    y[frame.region_d == 1] = np.arange(frame.region_d.sum()) % 2
    with pytest.warns(gdfast.ConvergenceWarning, match="column 'region_d':"):
        model = gdfast.LogisticRegression(penalty=None).fit(frame.drop(columns="region_a"), y)
    chances = model.predict_proba(frame.drop(columns="region_a"))
    np.testing.assert_allclose(frame.T @ chances, frame.T @ np.eye(3)[y], atol=1e-3)


def test_thousands_of_one_class_levels_take_few_passes(many_levels):
    _, levels, rest = many_levels
    X, y = one_hot(levels), rest > 0
    with pytest.warns(gdfast.ConvergenceWarning, match=r" and \d,\d+ more"):
        result = gdfast.fit(X, y, loss="log_loss")
    shares = np.bincount(levels, y)[levels] / np.bincount(levels)[levels]
    np.testing.assert_allclose(result.predict_proba(X)[:, 1], shares, atol=1e-4)
    assert result.n_passes <= 2 * gdfast.fit(X, y, loss="log_loss", alpha=1e-6).n_passes


def test_the_reported_objective_where_two_sentinels_cancel():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60_000, 26))
    y = X @ np.append(rng.normal(size=24), [1.3, -1.3]) + rng.normal(size=len(X))
    X[7, -2:] = -999_999
    result = gdfast.fit(X, y, alpha=0.05, l1_ratio=0.5)
    w, residuals = result.coef, result.predict(X) - y
    expected = (residuals**2).mean() / 2 + 0.025 * (abs(w).sum() + w @ w / 2)
    assert result.objective == pytest.approx(expected, rel=1e-11)


def test_l1_may_stop_one_of_two_nearly_equal_columns_at_zero():
    problem = problems.plain_problem(
        61306
    )  # Three classes; 12,000 words beside start and end times.
    result = gdfast.fit(problem.X, problem.y, loss="multinomial", alpha=problem.alpha, l1_ratio=1)
    assert result.objective == pytest.approx(0.85833225, abs=1e-8)  # The judge finds none lower.


def test_a_sentinels_rounding_does_not_veto_a_step_that_gains_what_it_predicts():
    problem = problems.plain_problem(203470)  # Three classes; 4,200 levels beside a sentinel.
    with pytest.warns(gdfast.ConvergenceWarning, match="The others are at their optimum"):
        result = gdfast.fit(problem.X, problem.y, loss="multinomial")
    assert result.objective == pytest.approx(0.49803976, abs=2e-8)
