"""`partial_fit` without a step, on streams whose columns change midway."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone

from gdfast import SGDClassifier, SGDRegressor
from gdfast.backends.online import Summary
from tests.estimators import changing_streams, stored
from tests.estimators.models import assert_same_model, base_data


def wide(X):
    """With so many more columns that the stream only rescales them."""
    return sparse.hstack([sparse.csr_array(X), sparse.csr_array((len(X), 600))], format="csr")


LAYOUTS = pytest.mark.parametrize("layout", [np.asarray, wide])


def feed(model, X, y, chunk, **options):
    for start in range(0, len(y), chunk):
        model.partial_fit(X[start : start + chunk], y[start : start + chunk], **options)
    return model


def counts(m):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(m, 3))
    return rng, X, rng.poisson(np.exp(0.5 + X @ [0.4, -0.3, 0]))


@pytest.mark.parametrize("seed", [*range(40), 2074, 2124, 2170, 2439, 2456, 2462, 2519, 2576, 2714])
def test_no_stream_ends_far_worse_than_the_reference(seed):
    case = changing_streams.draw(seed)
    assert changing_streams.shortfall(case) < changing_streams.FAR_WORSE, case.name


@LAYOUTS
@pytest.mark.parametrize("chunk", [7, 250, 10_000])
def test_counts_with_an_irrelevant_column_that_wakes_up(layout, chunk):
    rng, X, y = counts(10_000)
    X[:, 2] = np.where(np.arange(10_000) < 8500, 0, rng.lognormal(9, 1, 10_000))
    best = SGDRegressor("poisson").fit(X, y).predict(X)
    ours = feed(SGDRegressor("poisson"), layout(X), y, chunk).predict(layout(X))
    assert np.abs(np.log(ours / best)).mean() < 0.06
    assert ours.max() < 2 * best.max()


@LAYOUTS
@pytest.mark.parametrize("row", [0, 5, 3000])
@pytest.mark.parametrize("deviations", [40, 1000, 1e10])
def test_one_far_out_row_holds_its_coefficient_down_for_good(layout, row, deviations):
    _, X, y = counts(10_000)
    X[row, 0], y[row] = deviations, 2
    best = SGDRegressor("poisson").fit(X, y)
    ours = feed(SGDRegressor("poisson"), layout(X), y, 100)
    assert ours.coef_[0] == pytest.approx(best.coef_[0], abs=0.03)
    assert ours.predict(layout(X)).max() < 4 * best.predict(X).max()


@LAYOUTS
@pytest.mark.parametrize(("factor", "shift"), [(1, 30), (1, 1e6), (1e4, 0), (1e-4, 0), (0.1, 0)])
@pytest.mark.parametrize("loss", ["squared_error", "huber"])
def test_a_change_of_units_leaves_the_optimum_of_all_rows(layout, factor, shift, loss):
    rng, X, _ = counts(10_000)
    y = X @ [1, 2, 3] + 0.3 * rng.normal(size=len(X))
    X[3000:, 0] = factor * X[3000:, 0] + shift
    model = SGDRegressor(loss, penalty="l1", epsilon=1.0)
    best = clone(model).fit(X, y).score(X, y)
    assert feed(model, layout(X), y, 50).score(layout(X), y) > best - 0.02


@LAYOUTS
def test_a_sentinel_on_the_right_side_leaves_no_trap(layout):
    _, X, _ = counts(4000)
    y = X[:, 0] + X[:, 1] > 0
    X[[2000, 3990], 0], y[[2000, 3990]] = 9999999999, [True, False]
    scores = feed(SGDClassifier(), layout(X), y, 10, classes=[False, True]).decision_function(
        layout(X)
    )
    assert np.maximum(1 - np.where(y, scores, -scores), 0).mean() < 0.7


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_least_squares_stays_exact_past_a_huge_sentinel(fit_intercept):
    rng, X, _ = counts(2000)
    y, weights = X @ [1, 2, 3], rng.uniform(1, 5, 2000)
    X[1990, 0] = 1e18
    model = SGDRegressor(penalty=None, fit_intercept=fit_intercept)
    for rows in (slice(1990), slice(1990, None)):
        model.partial_fit(X[rows], y[rows], weights[rows])
    design = np.column_stack([X / X.std(axis=0), np.full(2000, float(fit_intercept))])
    root = np.sqrt(weights)
    best = design @ np.linalg.lstsq(root[:, None] * design, root * y)[0]
    np.testing.assert_allclose(model.predict(X), best, atol=1e-4)


@LAYOUTS
@pytest.mark.parametrize("loss", ["squared_error", "huber"])
@pytest.mark.parametrize(("factor", "shift"), [(1, 1e6), (1e4, 0)])
def test_a_change_after_fit_leaves_the_optimum_of_all_rows(layout, loss, factor, shift):
    rng, X, _ = counts(10_000)
    y = X @ [1, 2, 3] + 0.3 * rng.normal(size=len(X))
    X[7000:, 0] = factor * X[7000:, 0] + shift
    model = SGDRegressor(loss, epsilon=1.0)
    best = clone(model).fit(X, y).score(X, y)
    feed(model.fit(layout(X[:5000]), y[:5000]), layout(X[5000:]), y[5000:], 50)
    assert model.score(layout(X), y) > best - 0.02


@LAYOUTS
@pytest.mark.parametrize("loss", ["squared_error", "huber"])
@pytest.mark.parametrize(
    ("rows", "factor", "shift"),
    [(slice(200, None), 1, 1e6), (slice(2000), 1e4, 0), (slice(2000, None), 1e4, 0)],
)
def test_a_change_among_the_rows_of_fit_is_remembered(layout, loss, rows, factor, shift):
    rng, X, _ = counts(4000)
    y = X @ [1, 2, 3] + 0.3 * rng.normal(size=len(X))
    X[rows, 0] = factor * X[rows, 0] + shift
    model = SGDRegressor(loss, epsilon=1.0)
    best = clone(model).fit(X, y).score(X, y)
    feed(model.fit(layout(X[:2000]), y[:2000]), layout(X[2000:]), y[2000:], 50)
    assert model.score(layout(X), y) > best - 0.02


@LAYOUTS
@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
@pytest.mark.parametrize("n_fitted", [1000, 150_000], ids=["all read", "sampled"])
@pytest.mark.parametrize(
    ("column", "value"), [(0, 400), (0, 9999999999), (2, 9999999999)], ids=["far", "used", "idle"]
)
def test_one_far_out_row_in_fit_holds_its_coefficient_down(layout, loss, n_fitted, column, value):
    _, X, y = counts(n_fitted + 20_000)
    X[7, column], y[7] = value, 2
    model = SGDRegressor(loss).fit(layout(X[:n_fitted]), y[:n_fitted])
    feed(model, layout(X[n_fitted:]), y[n_fitted:], 1000)
    ours, best = (
        changing_streams.LOSSES[loss](rows @ m.coef_ + m.intercept_, y).mean()
        for m, rows in ((model, layout(X)), (clone(model).fit(X, y), X))
    )
    assert ours < 1.02 * best


@LAYOUTS
@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_fit_summarizes_many_ordinary_rows_from_a_sample(layout, penalty):
    _, X, y = counts(60_000)
    model = SGDRegressor(penalty=penalty, alpha=0.3).fit(layout(X + 50), y)
    assert Summary(*model._resumption["summary"]).sampled


def test_least_squares_after_fit_is_the_optimum_of_all_rows():
    rng, X, y = counts(600)
    X[:, 1] += 30 * X[:, 0] + np.arange(600)
    weights = rng.uniform(0, 5, 600)
    model = SGDRegressor(alpha=0.1).fit(X[:300], y[:300], sample_weight=weights[:300])
    model.partial_fit(X[300:], y[300:], weights[300:])
    assert_same_model(model, clone(model).fit(X, y, sample_weight=weights), 1e-6)


def test_the_difference_of_near_copies_among_many_columns_is_learnt_after_fit():
    rng = np.random.default_rng(0)
    X, wait = rng.normal(size=(20_000, 70)), rng.normal(size=20_000)
    X[:, 1] = X[:, 0] + 1e-4 * wait
    y = np.where(np.arange(20_000) < 500, 0, wait)
    model = SGDRegressor(penalty=None).fit(X[:500], y[:500])
    assert feed(model, X[500:], y[500:], 200).score(X, y) > 0.95


@LAYOUTS
def test_a_sentinel_on_the_right_side_in_fit_keeps_its_coefficient_until_one_is_not(layout):
    rng, X, _ = counts(4000)
    y = X[:, 0] + X[:, 1] + 0.3 * rng.normal(size=4000) > 0
    X[:, 0] += 20
    X[[100, 3900], 0], y[[100, 3900]] = 9999999999, [True, False]
    model = SGDClassifier().fit(layout(X[:2000]), y[:2000])
    assert feed(model, layout(X[2000:3900]), y[2000:3900], 10).score(layout(X), y) > 0.9
    scores = feed(model, layout(X[3900:]), y[3900:], 10).decision_function(layout(X))
    assert np.maximum(1 - np.where(y, scores, -scores), 0).mean() < 1


def test_near_copies_in_a_wide_fit_may_part():
    rng, X, _ = counts(4000)
    y = X[:, 0] + 0.3 * rng.normal(size=4000) + 0.1 * X[:, 2] * (np.arange(4000) < 3900)
    X[:, 2] = X[:, 1] + X[:, 2] * np.where(np.arange(4000) < 3900, 0.01, 0.5)
    model = SGDRegressor(penalty=None).fit(wide(X[:3500]), y[:3500])
    assert feed(model, wide(X[3500:]), y[3500:], 50).score(wide(X), y) > 0.85


def test_near_copies_that_part_late_in_a_wide_stream_cost_only_their_own_signal():
    rng, X, _ = counts(10_000)
    y, rows = X[:, 0] + rng.normal(size=10_000), np.arange(10_000)
    y[:1000] += 0.1 * X[:1000, 2]
    X[:, 2] = X[:, 1] + X[:, 2] * np.where(rows < 9700, 0.01, 1.0)
    model = SGDRegressor(penalty=None).fit(wide(X[:1000]), y[:1000])
    feed(model, wide(X[1000:9700]), y[1000:9700], 100)
    assert feed(model, wide(X[9700:]), y[9700:], 5).score(wide(X), y) > 0.45


@pytest.mark.parametrize("n_fitted", [0, 1000])
def test_other_columns_of_a_wide_stream_take_over_from_a_constant_that_starts_to_vary(n_fitted):
    rng, X, _ = counts(4000)
    y = 5 + X[:, 2] + 0.3 * rng.normal(size=4000)
    X[:, 0] = np.where(np.arange(4000) < 3980, 7.0, rng.lognormal(10, 1, 4000))
    X[:, 1] += 10
    model = SGDRegressor(fit_intercept=False)
    best = clone(model).fit(X, y).score(X, y)
    if n_fitted:
        model.fit(wide(X[:n_fitted]), y[:n_fitted])
    assert feed(model, wide(X[n_fitted:]), y[n_fitted:], 20).score(wide(X), y) > best - 0.1


def test_without_an_intercept_a_fallback_drops_the_columns_that_balance_huge_ones():
    case = changing_streams.draw(200_971)._replace(fitted=1000, chunk=25)
    assert changing_streams.shortfall(case) < changing_streams.FAR_WORSE


@LAYOUTS
@pytest.mark.parametrize("chunk", [1, 100])
def test_counts_recover_from_a_start_that_blows_up(layout, chunk):
    _, X, y = counts(3000)
    model = SGDRegressor("poisson").fit(layout(X[:100]), y[:100])
    model.coef_ = 100 * model.coef_
    feed(model, layout(X), y, chunk)
    np.testing.assert_allclose(model.coef_[:3], [0.4, -0.3, 0], atol=0.08)


def test_rare_large_targets_do_not_pass_for_divergence():
    rng, X, _ = counts(3000)
    y = np.where(rng.random(3000) < 0.02, 100.0, 1e-3)
    y[:100] = 1e-3
    model = feed(SGDRegressor(penalty="l1"), X, y, 1)
    assert model.predict(X).mean() == pytest.approx(y.mean(), rel=0.4)
    assert model._resumption["stream"]["age"] > 2500


@LAYOUTS
@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
@pytest.mark.parametrize("chunk", [2, 20, 500])
@pytest.mark.parametrize("fits_first", [False, True])
def test_a_stored_stream_holds_no_value_of_any_row(layout, loss, chunk, fits_first):
    rng, X, y = counts(500)
    X[0] = X[1:chunk].mean(axis=0) + 0.01  # The first center, with no cause to move.
    X[[10, 400], 1], y = [40.123, -1234.567], y + rng.random(500)
    values = np.append(X, y).view(np.uint64)
    model = SGDRegressor(loss)
    for start in range(0, 500, chunk):
        learn = model.fit if fits_first and not start else model.partial_fit
        learn(layout(X[start : start + chunk]), y[start : start + chunk])
        data = pickle.dumps(model)
        at_every_byte = np.ndarray(len(data) - 7, np.uint64, data, strides=1)
        assert not np.isin(values, at_every_byte[at_every_byte > 0]).any()


@LAYOUTS
def test_the_scale_of_the_weights_is_irrelevant_across_a_jump(layout):
    rng, X, y = counts(4000)
    X[2000:, 1] += 100
    X[100, 0], weights = 50, rng.uniform(0.5, 2, 4000)
    small, large = (
        SGDRegressor("poisson").partial_fit(layout(X), y, scale * weights)
        for scale in (2**-20, 2**20)
    )
    assert_same_model(large, small, 1e-9)


@LAYOUTS
def test_a_changed_stream_resumes_exactly_and_stays_small(layout):
    rng, X, y = counts(20_000)
    X[:, 2] = rng.lognormal(0, 3, 20_000)
    X[500:, 1] += 100
    model = feed(SGDRegressor("poisson"), layout(X[:1000]), y[:1000], 100)
    early = pickle.dumps(model)
    loaded = feed(pickle.loads(early), layout(X[1000:]), y[1000:], 1000)
    assert_same_model(loaded, feed(model, layout(X[1000:]), y[1000:], 1000), 0)
    assert len(pickle.dumps(model)) < 1.25 * len(early)


def test_the_loss_may_change_to_multinomial_and_back():
    X, y = base_data(SGDClassifier())
    X[3, 0], model = 30, SGDClassifier()
    for loss in ("hinge", "multinomial", "log_loss"):
        model.set_params(loss=loss).partial_fit(X, y, classes=np.unique(y))
        assert model.score(X, y) > 0.6


@pytest.mark.parametrize("name", ["stream", "huber_stream"])
def test_a_stream_stored_in_format_1_goes_on_as_if_unbroken(name):
    loaded, _ = pickle.loads((stored.FOLDER / "format_1" / f"{name}.pickle").read_bytes())
    X, y = base_data()
    unbroken = clone(loaded).partial_fit(X, y)
    for model in (loaded, unbroken):
        model.partial_fit(X, y).partial_fit(X * [1e6, 1, 1], y)
    assert loaded.t_ == unbroken.t_ == 601
    np.testing.assert_allclose(
        loaded.predict(X * [1e6, 1, 1]), unbroken.predict(X * [1e6, 1, 1]), atol=0.2
    )


def test_near_copies_of_a_timestamp_that_part_after_fit_leave_a_useful_model():
    case = changing_streams.draw(5129)
    assert case.loss_of(changing_streams.streamed(case)) < 0.8 * changing_streams.constant_loss(
        case
    )
