"""`offset`, against statsmodels and plain NumPy, for every method and back end."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special

import gdfast
from gdfast import loading, losses
from gdfast.backends import streamed
from tests import reference
from tests.beyond_memory.models import assert_same_model

COLUMNS = list("abcd")
FAMILIES = {
    "squared_error": sm.families.Gaussian(),
    "poisson": sm.families.Poisson(),
    "log_loss": sm.families.Binomial(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
    "tweedie": sm.families.Tweedie(var_power=1.5),
}
STEPS = {"learning_rate": 0.02, "max_iter": 3, "tol": None}


def case(loss, m=403, n_outputs=None):
    """X holds values that float16 does, and a fifth of the weights are zero."""
    rng = np.random.default_rng(0)
    X = rng.integers(-64, 65, (m, 4)) / 32
    offset = rng.normal(0.3, 0.7, m)
    y = reference.targets(loss, X @ [0.4, -0.3, 0.2, 0] + offset, rng)
    if n_outputs:
        offset = rng.normal(size=(m, n_outputs))
        y = y if loss == "multinomial" else np.column_stack([y, y[::-1], np.roll(y, 1)])
    return X, y, offset, rng.integers(0, 5, m).astype(float)


@pytest.fixture
def mapped(tmp_path, monkeypatch):
    """A file that must be converted, in many pieces."""
    monkeypatch.setattr(streamed, "_PIECE_BYTES", 2000)

    def as_file(X):
        np.save(tmp_path / "X.npy", X.astype(np.float16))
        return np.load(tmp_path / "X.npy", mmap_mode="r")

    return as_file


@pytest.fixture(params=["C", "F", "CSR", "mapped"])
def local(request, mapped):
    kinds = {"C": np.asarray, "F": np.asfortranarray, "CSR": sparse.csr_array, "mapped": mapped}
    return kinds[request.param]


def lazy_frame(X, y, offset):
    return dd.from_pandas(pd.DataFrame(X, columns=COLUMNS).assign(y=y, offset=offset), 4)


@pytest.mark.parametrize("loss", FAMILIES)
@pytest.mark.parametrize("method", [{}, {"optimizer": "nesterov", "max_iter": 3000}], ids=str)
@pytest.mark.filterwarnings("ignore:this method stopped")
def test_fits_equal_statsmodels(loss, method):
    X, y, offset, weights = case(loss)
    model = sm.GLM(y, sm.add_constant(X, False), FAMILIES[loss], offset, var_weights=weights + 1)
    expected = model.fit(tol=1e-13, tol_criterion="params")
    options = {"loss": loss, "offset": offset, "sample_weight": weights + 1, "tol": 1e-14}
    result = gdfast.fit(X, y, **options, **method)
    assert_allclose(reference.parameters(result)[0], expected.params, atol=1e-6)
    if loss == "log_loss":
        assert_allclose(result.predict_proba(X, offset=offset)[:, 1], expected.mu, rtol=1e-5)
    else:
        assert_allclose(result.predict(X, offset=offset), expected.mu, rtol=1e-5)


@pytest.mark.parametrize("loss", reference.LOSSES)
@pytest.mark.parametrize("shared", [True, False])
def test_gradients_equal_numpy(loss, shared, local):
    X, y, offset, weights = case(loss, n_outputs=3)
    offset, theta = offset[:, 0] if shared else offset, np.arange(12).reshape(3, 4) / 20
    scores = X @ theta.T + offset.reshape(len(X), -1)
    slopes = reference.LOSSES[loss](scores, y.reshape(len(X), -1))[1]
    found = gdfast.gradient(local(X), y, theta, loss=loss, sample_weight=weights, offset=offset)
    assert_allclose(found, slopes.T * weights @ X / weights.sum(), atol=1e-12)


@pytest.mark.parametrize("n_outputs", [None, 3])
@pytest.mark.parametrize(
    "method",
    [{}, {"batch_size": 1}, {"batch_size": 30}, {"batch_size": 1, "optimizer": "adam"}],
    ids=str,
)
def test_steps_on_residuals_treat_an_offset_as_a_shift_of_y(method, n_outputs, local):
    X, y, offset, weights = case("huber", n_outputs=n_outputs)
    options = {"loss": "huber", "sample_weight": weights, "alpha": 0.1, **STEPS, **method}
    result = gdfast.fit(local(X), y, offset=offset, **options)
    expected = gdfast.fit(X, y - offset, **options)
    assert_same_model(result, expected, 1e-10)
    assert_allclose(result.history, expected.history, rtol=1e-10)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("batch_size", [1, 30, 25_000])
def test_offsets_follow_rows_that_are_gathered_or_shared_among_threads(
    order, batch_size, monkeypatch
):
    monkeypatch.setattr("gdfast.backends.host_epochs._STRETCH_CYCLES", 5e5)
    monkeypatch.setattr("gdfast.backends.host_epochs._THREADED_BATCH_CYCLES", 1e5)
    X, y, offset, _ = case("squared_error", 60_000, 3)
    result = gdfast.fit(X.copy(order), y, offset=offset, batch_size=batch_size, **STEPS)
    assert_same_model(result, gdfast.fit(X, y - offset, batch_size=batch_size, **STEPS), 1e-10)


@pytest.mark.parametrize("batch_size", [1, 30])
def test_derived_steps_on_batches_come_near_the_optimum(batch_size):
    X, y, offset, _ = case("poisson")
    options = {"loss": "poisson", "offset": offset}
    result = gdfast.fit(X, y, batch_size=batch_size, max_iter=200, tol=None, **options)
    assert_allclose(result.coef, gdfast.fit(X, y, **options).coef, atol=5e-3)


def test_the_perceptron_has_nothing_to_do_where_the_offset_separates():
    X, y, *_ = case("perceptron")
    result = gdfast.fit(X, y, loss="perceptron", offset=2 * y - 1, fit_intercept=False)
    assert result.converged
    assert not result.coef.any()


def test_offsets_travel_with_samples_and_targets():
    X, y, _, weights = case("huber", n_outputs=3)
    theta, loss = np.ones((3, 5)), losses.Huber()
    for offset in (2 * y, 2 * y[:, :1]):
        for data in (X, da.from_array(X, 100)):
            rows = loading.load(data, y, weights, loss, 1, None, offset=offset).rows.sample(50)
            expected = 2 * rows.y[:, : offset.shape[1]].T
            assert_array_equal(rows.offset, expected)
            assert_array_equal(rows.pointwise(loss, theta).score, rows.product(theta) + expected)
            assert_array_equal(rows.select_target(2).offset, expected[-1:])
            assert_allclose(rows.transposed_product(rows.y.T)[:, -1], rows.y.sum(axis=0))


@pytest.mark.parametrize(("loss", "n_outputs"), [("poisson", None), ("multinomial", 3)])
@pytest.mark.parametrize("method", [{}, STEPS], ids=["automatic", "steps"])
def test_every_back_end_fits_the_same_model(loss, n_outputs, method, mapped):
    X, y, offset, weights = case(loss, n_outputs=n_outputs)
    options = {"loss": loss, "sample_weight": weights, "alpha": 0.01, **method}
    expected = gdfast.fit(X, y, offset=offset, **options)
    for data, given in [
        (sparse.csr_array(X), offset.tolist()),
        (mapped(X), offset),
        (X, da.from_array(offset, 70)),
        (da.from_array(X, 100), offset),
        (da.from_array(X, 100), da.from_array(offset, (70, 1)[: offset.ndim])),
    ]:
        assert_same_model(gdfast.fit(data, y, offset=given, **options), expected)


def test_columns_of_a_dask_frame():
    X, y, offset, _ = case("poisson")
    frame, kept = lazy_frame(X, y, offset), X[:, 0] > -1
    frame = frame[frame.a > -1]
    result = gdfast.fit(frame[COLUMNS], frame.y, loss="poisson", offset=frame.offset)
    assert_same_model(result, gdfast.fit(X[kept], y[kept], loss="poisson", offset=offset[kept]))
    expected = np.exp(X @ result.coef + result.intercept + offset)[kept]
    for given in (frame.offset, frame[["offset"]], frame.offset.values, offset[kept]):
        assert_allclose(result.predict(frame[COLUMNS], offset=given).compute(), expected)


def test_offsets_that_were_shuffled_apart_are_refused():
    X, y, offset, _ = case("poisson")
    frame, model = lazy_frame(X, y, offset).shuffle("y"), gdfast.fit(X, y)
    for given in (offset, frame.offset.persist()):
        with pytest.raises(ValueError, match="X and offset cannot be paired by position"):
            gdfast.fit(frame[COLUMNS], frame.y, offset=given)
        with pytest.raises(ValueError, match="X and offset cannot be paired by position"):
            model.predict(frame[COLUMNS], offset=given)
    moved = model.predict(frame[COLUMNS], offset=frame.y)
    assert_allclose(np.sort(moved.compute()), np.sort(model.predict(X) + y))


@pytest.mark.parametrize("lazy", [False, True])
def test_the_three_predict_methods(lazy):
    X, y, offset, _ = case("multinomial", n_outputs=3)
    result, data = gdfast.fit(X, y, loss="multinomial"), da.from_array(X, 100) if lazy else X
    plain = X @ result.coef.T + result.intercept
    for given, scores in [
        (offset, plain + offset),
        (offset[:, 0], plain + offset[:, :1]),
        (2.0, plain + 2),
    ]:
        assert loading.is_lazy(result.predict(data, offset=given)) == lazy
        assert_allclose(result.decision_function(data, offset=given), scores)
        assert_allclose(result.predict_proba(data, offset=given), special.softmax(scores, axis=1))
        assert_array_equal(result.predict(data, offset=given), scores.argmax(axis=1))


def with_value(value, shape=(403,)):
    offset = np.zeros(shape)
    offset[7] = value
    return offset


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("offset", "message"),
    [
        (with_value(np.nan), "offset contains NaN at row 7"),
        (with_value(-np.inf), "offset contains infinity at row 7"),
        (with_value([0, np.inf, -np.inf], (403, 3)), "offset contains infinity at row 7, column 1"),
        (np.zeros(402), "X has 403 rows but offset has 402"),
        (np.zeros((403, 2)), r"offset must have shape \(rows,\) or \(rows, 3\), not \(403, 2\)"),
        (np.zeros((403, 3, 1)), r"offset must have shape \(rows,\) or .*, 3, 1\)"),
        (np.zeros((403, 0)), r"offset must have shape \(rows,\) or .*, 0\)"),
        (["1"] * 403, "offset must be a rectangular array of real numbers: it holds text"),
        (np.ma.masked_equal(with_value(1), 1), "offset has a masked value at row 7"),
    ],
)
def test_bad_offsets_are_named(offset, message, lazy):
    X, y, *_ = case("multinomial")
    model, X = gdfast.fit(X, y, loss="multinomial"), da.from_array(X, 100) if lazy else X
    for call in [
        lambda: gdfast.fit(X, y, loss="multinomial", offset=offset),
        lambda: gdfast.gradient(X, y, model.coef, loss="multinomial", offset=offset),
        lambda: np.asarray(model.predict(X, offset=offset)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_bad_offset_in_a_dask_frame_names_its_chunk():
    X, y, offset, _ = case("poisson")
    model, offset[205] = gdfast.fit(X, y), np.nan
    frame = lazy_frame(X, y, offset)
    with pytest.raises(ValueError, match="in chunk 2: offset contains NaN at row 3"):
        gdfast.fit(frame[COLUMNS], frame.y, offset=frame.offset)
    with pytest.raises(ValueError, match="in chunk 2: offset contains NaN at row 3"):
        model.predict(frame[COLUMNS], offset=frame.offset).compute()
    with pytest.raises(ValueError, match=r"offset must have shape \(rows,\), not"):
        model.predict(frame[COLUMNS], offset=frame[["a", "b"]])


@pytest.mark.parametrize("ruled_out", [-1e4, -1e15, -1e30])
@pytest.mark.parametrize("share", [0.01, 0.9])
def test_a_huge_negative_offset_rules_a_class_out(ruled_out, share):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 3)), rng.integers(0, 3, 300)
    mask = np.outer((y != 2) & (rng.random(300) < share), [0, 0, 1])
    found, expected = (
        gdfast.fit(X, y, loss="multinomial", offset=each * mask) for each in (ruled_out, -100.0)
    )
    assert found.objective == pytest.approx(expected.objective, rel=1e-8)


@pytest.mark.parametrize("no_exposure", [np.log(1e-300), -9999, -1e30])
@pytest.mark.parametrize("count", [1, 200])
def test_rows_without_exposure_are_as_if_dropped(no_exposure, count):
    rng = np.random.default_rng(0)
    X, idle = rng.normal(size=(300, 3)), np.arange(300) < count
    y = rng.poisson(np.exp(X[:, 0] / 2)) * ~idle
    found = gdfast.fit(X, y, loss="poisson", offset=no_exposure * idle)
    assert_allclose(found.coef, gdfast.fit(X[~idle], y[~idle], loss="poisson").coef, atol=1e-7)
    assert found.n_iter < 15


def test_separated_rows_vanish_whatever_their_offset():
    X = np.random.default_rng(0).normal(size=(300, 3))
    with pytest.warns(gdfast.ConvergenceWarning, match="no finite optimum"):
        assert gdfast.fit(X, np.zeros(300), loss="poisson", offset=50 * X[:, 0]).objective < 1e-20


def test_an_offset_that_gets_every_row_right_is_no_separation():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(100, 2)), rng.integers(0, 2, 100)
    assert gdfast.fit(X, y, loss="log_loss", offset=12.0 * (2 * y - 1)).converged
