"""`penalty_factor` and `bounds`, against glum and SciPy, for every method and back end."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse

import gdfast
from tests import reference
from tests.beyond_memory.models import assert_same_model

COLUMNS = list("abcdef")
FACTORS = np.array([0, 1, 0.5, 2, 40, 1])
LOWER = np.array([-np.inf, -0.1, -np.inf, 0.3, -np.inf, -5])
UPPER = np.array([np.inf, np.inf, 0.1, 0.7, np.inf, 5])
PENALTY = {"alpha": 0.02, "l1_ratio": 0.5, "penalty_factor": FACTORS, "bounds": (LOWER, UPPER)}
#: Where the optimum of each `case` rests: on a lower bound, an upper, a lower, and at zero.
RESTING, RESTS_AT = [1, 2, 3, 4], [-0.1, 0.1, 0.3, 0.0]


def case(loss, m=500):
    """X holds values that float16 does."""
    rng = np.random.default_rng(0)
    X = rng.integers(-48, 65, (m, 6)) / 32
    return X, reference.targets(loss, X @ [0.5, -0.5, 0.4, -0.1, 0.05, -0.3], rng)


def scipy_optimum(loss, X, y):
    """With w = up - down, both non-negative, L1 is linear and the bounds are still a box."""
    shape = (2, y.max() + 1 if loss == "multinomial" else 1, 7)
    strength = np.append(0.01 * FACTORS, 0)
    lower, upper = np.append(LOWER, -np.inf), np.append(UPPER, np.inf)
    ends = (np.maximum([[low], [-high]], 0) for low, high in [(lower, upper), (upper, lower)])
    bounds = optimize.Bounds(*(np.broadcast_to(end, shape).ravel() for end in ends))

    def function(x):
        up, down = x.reshape(shape)
        value, gradient = reference.mean_loss_and_gradient(loss, X, y, up - down)
        value += (strength * (up + down + (up - down) ** 2 / 2)).sum()
        gradient += strength * (up - down)
        return value, np.ravel([strength + gradient, strength - gradient])

    options = {"ftol": 0, "gtol": 1e-12, "maxcor": 40}
    found = optimize.minimize(function, bounds.lb, jac=True, bounds=bounds, options=options)
    return found.fun, np.subtract(*found.x.reshape(shape))


@pytest.mark.parametrize("loss", reference.SMOOTH)
@pytest.mark.parametrize(
    "method",
    [
        {},
        {"learning_rate": 0.05, "max_iter": 8000, "tol": None},
        {"learning_rate": 0.02, "optimizer": "momentum", "max_iter": 3000, "tol": None},
        {"optimizer": "gd", "max_iter": 8000, "tol": None},
    ],
    ids=["automatic", "named step", "momentum", "derived step"],
)
def test_fits_equal_scipy(loss, method):
    X, y = case(loss)
    value, theta = scipy_optimum(loss, X, y)
    result = gdfast.fit(X, y, loss=loss, **PENALTY, **method)
    assert result.objective == pytest.approx(value, rel=1e-8)
    coef, expected = np.atleast_2d(result.coef), theta[:, :-1]
    resting = (expected == 0) | (expected == LOWER) | (expected == UPPER)
    assert resting.sum() >= 4
    assert_array_equal(coef[resting], expected[resting])


@pytest.mark.parametrize(
    ("loss", "family"),
    [("squared_error", "normal"), ("poisson", "poisson"), ("log_loss", "binomial")],
)
def test_fits_with_an_offset_equal_glum(loss, family):
    glum = pytest.importorskip("glum")
    X, y = case(loss)
    offset = np.sin(np.arange(len(y)))
    expected = glum.GeneralizedLinearRegressor(
        family=family,
        alpha=0.02,
        l1_ratio=0.5,
        P1=FACTORS,
        P2=FACTORS,
        lower_bounds=LOWER,
        upper_bounds=UPPER,
        gradient_tol=1e-10,
    ).fit(X, y, offset=offset)
    result = gdfast.fit(X, y, loss=loss, offset=offset, tol=1e-13, **PENALTY)
    assert_allclose(result.coef, expected.coef_, atol=1e-6)
    assert result.intercept == pytest.approx(expected.intercept_, abs=1e-6)


@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize("batch_size", [1, 7, 500])
def test_steps_equal_numpy(batch_size, layout):
    X, y = case("squared_error")
    strength, rate = 0.01 * FACTORS, 0.03
    w, b, history = np.clip(np.ones(6), LOWER, UPPER), 0.0, 0.0
    for start in range(0, 500, batch_size):
        rows = slice(start, start + batch_size)
        error = X[rows] @ w + b - y[rows]
        history += (error @ error / 2 + len(error) * strength @ (abs(w) + w**2 / 2)) / 500
        w, b = w - rate * (error @ X[rows] / len(error) + strength * w), b - rate * error.mean()
        w = np.clip(np.sign(w) * np.maximum(abs(w) - rate * strength, 0), LOWER, UPPER)
    method = {"learning_rate": rate, "batch_size": batch_size, "shuffle": False, "max_iter": 1}
    result = gdfast.fit(layout(X), y, coef_init=np.ones(6), **method, **PENALTY)
    assert_allclose([*result.coef, result.intercept], [*w, b], atol=1e-12)
    assert result.history == pytest.approx([history], rel=1e-12)


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("optimizer", ["gd", "nesterov", "adam"])
@pytest.mark.parametrize("batch_size", [1, 25])
def test_derived_steps_on_batches_stay_within_bounds(batch_size, optimizer, layout):
    X, y = case("log_loss")
    states, method = [], {"optimizer": optimizer, "batch_size": batch_size, "max_iter": 300}
    options = {"loss": "log_loss", "tol": None, "callback": states.append}
    result = gdfast.fit(layout(X), y, **options, **method, **PENALTY)
    path = np.array([state.coef for state in states])
    assert_array_equal(np.clip(path, LOWER, UPPER), path)
    assert result.objective == pytest.approx(scipy_optimum("log_loss", X, y)[0], rel=1e-3)


@pytest.mark.parametrize("method", [{}, {"learning_rate": 0.1}, {"optimizer": "gd"}], ids=str)
def test_every_back_end_fits_the_same_model(method, tmp_path):
    X, y = case("squared_error")
    np.save(tmp_path / "X.npy", X.astype(np.float16))
    options = {"coef_init": np.full(6, -1.0), **PENALTY, **method}
    options |= {"tol": None, "max_iter": 40} if method else {}
    expected = gdfast.fit(X, y, **options)
    for data in sparse.csr_array(X), np.load(tmp_path / "X.npy", "r"), da.from_array(X, 200):
        result = gdfast.fit(data, y, **options)
        assert_same_model(result, expected)
        assert_array_equal(result.coef[RESTING], RESTS_AT)


@pytest.mark.filterwarnings("ignore:the perceptron did not separate")
def test_the_perceptrons_average_stays_within_bounds():
    X, y = case("perceptron")
    assert_array_equal(gdfast.fit(X, y, loss="perceptron", bounds=(0.1, 0.1)).coef, 0.1)


def test_the_intercept_is_not_bounded():
    X, y = case("squared_error")
    result = gdfast.fit(X, y, bounds=(0, 0), learning_rate=1.0, max_iter=1)
    assert result.intercept == pytest.approx(y.mean())


def test_every_spelling_means_the_same():
    X, y = case("squared_error")
    table, options = pd.DataFrame(X, columns=COLUMNS), {"alpha": 0.02, "l1_ratio": 0.5}
    expected = gdfast.fit(table, y, **PENALTY)
    factors = {"e": 40, "a": 0, "d": 2, "c": 0.5}
    lower, upper = {"f": -5, "b": -0.1, "d": 0.3, "a": None}, [None, None, 0.1, 0.7, None, 5]
    for data, penalty_factor, bounds in [
        (table, factors, (lower, upper)),
        (table, pd.Series(factors), [pd.Series(lower, dtype=object), np.array(upper)]),
        (table, pd.Series(FACTORS), np.array([LOWER, UPPER])),
        (pl.DataFrame(X, COLUMNS), pl.Series(FACTORS), (lower, pd.Series(upper, dtype=object))),
        (dd.from_pandas(table, 2), factors, (lower, tuple(upper))),
    ]:
        result = gdfast.fit(data, y, penalty_factor=penalty_factor, bounds=bounds, **options)
        assert_same_model(result, expected)


def test_a_number_bounds_every_column():
    X, y = case("squared_error")
    result = gdfast.fit(X, y, bounds=(0, None), fit_intercept=False)
    assert_allclose(result.coef, optimize.nnls(X, y)[0], rtol=1e-6)


def test_equal_factors_are_a_change_of_alpha():
    X, y = case("squared_error")
    options = {"l1_ratio": 0.5, "learning_rate": 0.01, "batch_size": 1, "max_iter": 2}
    result = gdfast.fit(X, y, alpha=0.25, penalty_factor=[2] * 6, bounds=(None, None), **options)
    assert_array_equal(result.coef, gdfast.fit(X, y, alpha=0.5, **options).coef)


@pytest.mark.parametrize(
    ("factors", "bounds", "message"),
    [
        ([1] * 5, None, r"penalty_factor must have one value for each of X's 6 columns, .*\(5,\)"),
        (2.0, None, r"penalty_factor must have one value for each of X's 6 columns, .*\(\)"),
        ({"z": 1}, None, "penalty_factor names the column 'z', which X does not have"),
        (pd.Series([1, 2], ["a", "a"]), None, "penalty_factor names the column 'a' twice"),
        ({"b": -1}, None, "penalty_factor must be finite and not negative, but column 'b' has -1"),
        ({"b": np.inf}, None, "penalty_factor must be finite .* column 'b' has inf"),
        ({"b": None}, None, "penalty_factor must be finite .* column 'b' has nan"),
        ({"b": "1"}, None, "penalty_factor must be .* real numbers: it holds text"),
        (None, 0, r"bounds must be a pair \(lower, upper\)"),
        (None, {"a": 0, "b": 1}, r"bounds must be a pair \(lower, upper\)"),
        (None, [(0, 1)] * 6, r"bounds must be a pair \(lower, upper\)"),
        (None, (None, [1] * 7), r"bounds\[1\] must have one value for each of X's 6 columns"),
        (None, ({"z": 0}, None), r"bounds\[0\] names the column 'z', which X does not have"),
        (None, ({"c": np.nan}, None), "lower bounds must not be NaN .* column 'c' has nan"),
        (None, (None, {"c": np.nan}), "upper bounds must not be NaN .* column 'c' has nan"),
        (None, ({"c": np.inf}, None), r"lower bounds must not be NaN or \+inf, .* 'c' has inf"),
        (None, (None, -np.inf), "upper bounds must not be NaN or -inf, but column 'a' has -inf"),
        (None, ({"d": 2}, 1), "bounds must have lower <= upper, but column 'd' has 2.0 and 1.0"),
    ],
)
def test_bad_arguments_are_named(factors, bounds, message):
    X, y = case("squared_error")
    with pytest.raises(ValueError, match=message):
        gdfast.fit(pd.DataFrame(X, columns=COLUMNS), y, penalty_factor=factors, bounds=bounds)


def test_columns_without_names_go_by_position():
    X, y = case("squared_error")
    with pytest.raises(ValueError, match="but column 2 has -1"):
        gdfast.fit(X, y, penalty_factor=[1, 1, -1, 1, 1, 1])
    for by_name in ({"a": 0}, {0: 0}, pd.Series(FACTORS)[::-1]):
        with pytest.raises(ValueError, match="penalty_factor goes by column names, but X has none"):
            gdfast.fit(X, y, penalty_factor=by_name)


def test_a_wild_start_is_not_taken_for_a_vanished_loss():
    rng = np.random.default_rng(3)
    X = rng.normal(size=(100, 350))
    y = rng.poisson(np.exp(X[:, 0] / 2))
    options = {"loss": "poisson", "alpha": 0.3, "l1_ratio": 1, "penalty_factor": [0] + [1] * 349}
    warm = gdfast.fit(X, y, coef_init=2 * rng.normal(size=350), **options)
    assert warm.objective == pytest.approx(gdfast.fit(X, y, **options).objective, rel=1e-8)


def test_a_warm_lasso_clears_empty_columns():
    rng = np.random.default_rng(4)
    X = sparse.csr_array(rng.normal(size=(150, 600)) * (rng.random((150, 600)) < 0.03))
    y = rng.normal(size=150)
    warm = gdfast.fit(X, y, alpha=0.3, l1_ratio=1, coef_init=0.5 * rng.normal(size=600))
    assert warm.objective == pytest.approx(y.var() / 2)  # No column is worth this alpha.


@pytest.mark.parametrize(
    ("lower", "upper"),
    [
        (pd.Series([0, None, None]), None),
        (pl.Series([0, None, None]), None),
        ([0, -1e308, -1e100], 1e308),
    ],
)
def test_missing_and_huge_bounds_are_none(lower, upper):
    X = np.random.default_rng(0).normal(size=(50, 3))
    y = X @ [-1, -2, 3]
    found, expected = (
        gdfast.fit(X, y, loss="quantile", bounds=each).coef
        for each in ((lower, upper), ([0, None, None], None))
    )
    assert_allclose(found, expected, atol=1e-6)
