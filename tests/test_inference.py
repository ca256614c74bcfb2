"""Standard errors, against statsmodels and against exact arithmetic."""

import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import gdfast

sm = pytest.importorskip("statsmodels.api")
LOG = sm.families.links.Log()
FAMILIES = {
    "squared_error": sm.families.Gaussian(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(LOG),
    "tweedie": sm.families.Tweedie(LOG, var_power=1.5),
    "log_loss": sm.families.Binomial(),
}


def table(loss="squared_error", m=600):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(m, 3)) * [1, 10, 0.1] + [0, 100, 0]
    mean = np.exp((X - X.mean(axis=0)) @ [0.3, 0.02, -2])
    y = {"poisson": rng.poisson(mean), "log_loss": rng.random(m) < mean / (1 + mean)}
    return X, 1.0 * y.get(loss, rng.gamma(3, mean / 3)), rng


@pytest.mark.parametrize("extras", [False, True], ids=["plain", "weights and offset"])
@pytest.mark.parametrize("kind", ["model", "robust"])
@pytest.mark.parametrize("loss", FAMILIES)
def test_equal_to_statsmodels(loss, kind, extras):
    X, y, rng = table(loss)
    weights, offset = (0.5 + rng.random(600), 0.3 * rng.normal(size=600)) if extras else (None,) * 2
    ours = gdfast.fit(X, y, loss=loss, sample_weight=weights, offset=offset, covariance=kind)
    summary, options = ours.summary(0.9), {"var_weights": weights, "offset": offset, "tol": 1e-13}

    def theirs(X, tol, **data):
        how = {
            "cov_type": "HC0" if kind == "robust" else "nonrobust",
            "use_t": "t" in summary.table,
        }
        return sm.GLM(y, X, FAMILIES[loss], **data).fit(tol=tol, **how)

    full, null = theirs(sm.add_constant(X), **options), theirs(np.ones(600), **options)
    columns = full.params, full.bse, full.tvalues, full.pvalues, *full.conf_int(0.1).T
    np.testing.assert_allclose(summary.to_frame(), np.transpose(columns), rtol=1e-4)
    difference = np.roll(ours.covariance, 1, (0, 1)) - full.cov_params()
    assert (abs(difference) < 1e-6 * np.outer(full.bse, full.bse)).all()
    np.testing.assert_allclose([ours.intercept_se, *ours.coef_se], full.bse, rtol=1e-6)
    found = summary.deviance, summary.null_deviance, summary.dispersion, summary.residual_df
    assert found == pytest.approx((full.deviance, null.deviance, full.scale, 596), rel=1e-6)


@pytest.mark.parametrize("degree", [3, 7, 9])
def test_powers_of_one_column_keep_their_digits(degree):
    x = np.arange(20.0, 50.0)
    X, y = x[:, None] ** np.arange(1, degree + 1), np.sin(x)
    design = np.array([[Fraction(int(t)) ** j for j in (*range(1, degree + 1), 0)] for t in x])
    rows = np.hstack([design.T @ design, np.eye(degree + 1, dtype=int)])
    for j in range(degree + 1):  # Gauss and Jordan.
        pivot = rows[j] / rows[j, j]
        rows -= np.outer(rows[:, j], pivot)
        rows[j] = pivot
    result = gdfast.fit(X, y, covariance="model")
    unscaled = result.covariance.diagonal() / result.summary().dispersion
    np.testing.assert_allclose(unscaled, rows[:, degree + 1 :].diagonal().astype(float), rtol=1e-5)


@pytest.mark.parametrize("form", ["CSR", "float32", "Dask", "timestamps", "zero weights"])
def test_the_same_wherever_the_rows_lie(form):
    X, y, _ = table("poisson")
    X, weights = X.astype(np.float32).astype(float), None
    options = {"loss": "poisson", "covariance": "robust"}
    expected = gdfast.fit(X, y, **options)
    if form == "Dask":
        X, y = (pytest.importorskip("dask.array").from_array(each, 250) for each in (X, y))
    elif form == "zero weights":
        X, y, weights = np.vstack([X, 1e6 * X]), np.tile(y, 2), np.arange(1200) < 600
    else:
        X = {"CSR": sparse.csr_array(X), "float32": X.astype(np.float32)}.get(
            form, X + np.array([0, 2**30, 0])
        )
    result = gdfast.fit(X, y, sample_weight=weights, **options)
    np.testing.assert_allclose(result.coef_se, expected.coef_se, rtol=1e-6)
    for name in ("deviance", "null_deviance", "residual_df"):
        assert getattr(result.summary(), name) == pytest.approx(getattr(expected.summary(), name))


@pytest.mark.parametrize("kind", ["model", "robust"])
@pytest.mark.parametrize("weight", [1e-200, 1e200])
def test_the_scale_of_the_weights_cancels_where_the_dispersion_is_estimated(weight, kind):
    X, y, _ = table()
    plain, scaled = (gdfast.fit(X, y, sample_weight=w, covariance=kind) for w in (None, weight))
    np.testing.assert_allclose(scaled.coef_se, plain.coef_se)


def test_it_takes_one_more_pass():
    X, y, _ = table()
    assert gdfast.fit(X, y, covariance="robust").n_passes == gdfast.fit(X, y).n_passes + 1


def test_without_an_intercept():
    X, y, _ = table()
    result, exact = gdfast.fit(X, y, fit_intercept=False, covariance="model"), sm.OLS(y, X).fit()
    np.testing.assert_allclose(result.coef_se, exact.bse)
    assert (result.intercept_se, result.summary().names) == (0, ["x0", "x1", "x2"])
    assert result.summary().null_deviance == pytest.approx(y @ y)


def test_a_ridge_gives_the_covariance_of_its_shrunk_estimates():
    X, y, _ = table()
    result, design = gdfast.fit(X, y, alpha=0.05, covariance="model"), np.c_[X, np.ones(600)]
    estimator = np.linalg.solve(design.T @ design + np.diag([30, 30, 30, 0]), design.T)
    dispersion = np.sum((y - result.predict(X)) ** 2) / (600 - np.trace(estimator @ design))
    np.testing.assert_allclose(result.covariance, dispersion * estimator @ estimator.T, rtol=1e-6)


@pytest.mark.parametrize("size", [1e2, 3e7, 3e10])
def test_a_faint_ridge_on_a_sum_of_columns_is_that_of_the_shortest_fit(size):
    _, y, rng = table()
    X = rng.integers(size, size=(600, 2)) @ np.array([[1.0, 0, 1], [0, 1, 1]])
    result = gdfast.fit(X, y, alpha=1e-6, covariance="model")
    unscaled = np.linalg.norm(np.linalg.pinv(X - X.mean(axis=0), 1e-10), axis=1)
    np.testing.assert_allclose(result.coef_se, unscaled * result.summary().dispersion ** 0.5, 1e-6)


def test_a_ridge_on_other_columns_leaves_free_levels_aliased():
    X, y, _ = table()
    X, factors = np.c_[X, np.eye(3)[np.arange(600) % 3], 2 * X[:, 0]], [1, 1, 1, 0, 0, 0, 1]
    with pytest.warns(UserWarning, match="for 'x3', 'x4', 'x5', 'intercept':"):
        result = gdfast.fit(X, y, alpha=0.1, penalty_factor=factors, covariance="model")
    assert result.coef_se[6] == pytest.approx(2 * result.coef_se[0])


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("fault", ["levels", "copy", "empty", "duration", "fee", "late"])
def test_aliased_columns_get_no_error_and_the_others_their_own(fault, form):
    X, y, rng = table()
    start, length = 1.7e12 + rng.integers(1e8, size=600), rng.integers(2000, size=600)
    loan, fee = np.round(rng.lognormal(18, 1, 600)), rng.integers(20, size=600)
    more, aliased = {
        "levels": (np.eye(100)[np.arange(600) % 100], [*range(3, 104)]),
        "copy": (0.1 * X[:, :1], [0, 3]),
        "empty": (np.zeros((600, 1)), [3]),
        "duration": (np.c_[start, start + length, length], [3, 4, 5]),
        "fee": (np.c_[loan + fee, loan, fee], [3, 4, 5]),
        "late": (np.c_[start + 60_000, start], [3, 4, 5]),
    }[fault]
    with pytest.warns(UserWarning, match="'x3'.* aliased"):
        result = gdfast.fit(form(np.c_[X, more]), y, covariance="model")
    assert np.flatnonzero(np.isnan(result.covariance.diagonal())).tolist() == aliased
    regular = gdfast.fit(np.c_[X, more[:, 1:]], y, covariance="model")
    np.testing.assert_allclose(result.coef_se[1:3], regular.coef_se[1:3], rtol=1e-6)
    assert "'x3'" in result.summary().notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariance": "HC3"}, "covariance"),
        ({"loss": "quantile"}, "not available for Quantile"),
        ({"alpha": 1, "l1_ratio": 0.5}, "L1"),
        ({"learning_rate": 0.1}, "needs the optimum"),
        ({"y": np.ones((600, 2))}, "one target"),
        ({"X": sparse.eye_array(600, 9000)}, "8,192 parameters"),
    ],
)
def test_refused_before_the_fit(options, message):
    X, y, _ = table()
    with pytest.raises(ValueError, match=message):
        gdfast.fit(**{"X": X, "y": y, "covariance": "model", "callback": pytest.fail} | options)


@pytest.mark.filterwarnings("ignore::gdfast.ConvergenceWarning")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (0, None)}, "a bound holds 'x2'"),
        ({"max_iter": 1}, "stopped short"),
        ({"y": np.zeros(600)}, "no finite optimum"),
    ],
)
def test_a_fit_without_them_says_why(options, message):
    X, y, _ = table("poisson")
    with pytest.warns(UserWarning, match=f"no standard errors, since .*{message}"):
        result = gdfast.fit(**{"X": X, "y": y, "loss": "poisson", "covariance": "model"} | options)
    assert result.coef_se is None
    with pytest.raises(ValueError, match=message):
        result.summary()


@pytest.mark.parametrize("kind", ["model", "robust"])
def test_an_exact_fit_to_two_rows_claims_no_precision(kind):
    with pytest.warns(UserWarning, match="fits every row"):
        assert np.isnan(gdfast.fit([[0], [1]], [1, 3], covariance=kind).coef_se).all()


def test_names_stay_text_and_survive_storing():
    X, y, _ = table()
    names = ["<b>age</b>", "two\nlines", "\x1b[31m"]
    result = gdfast.fit(pd.DataFrame(X, columns=names), y, covariance="model")
    summary = pickle.loads(pickle.dumps(result)).summary()
    assert summary.to_frame().index.tolist() == ["intercept", *names]
    assert "&lt;b&gt;age" in summary._repr_html_()
    for text in (repr(summary), repr(result)):
        assert all(line.isprintable() for line in text.split("\n"))
        assert "<b>age</b>" in text
        assert r"two\nlines" in text
