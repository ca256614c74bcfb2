"""`partial_fit` without a step."""

import functools
import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn import linear_model
from sklearn.base import clone, is_classifier

from gdfast import SGDClassifier, SGDRegressor
from gdfast.losses import Quantile
from tests import tables
from tests.estimators.models import assert_same_model, base_data


@functools.cache
def raw_table(m=100_000):
    """Offsets, scales from 1e-3 to 1e6, correlated columns, and a full set of dummies."""
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(m, 10))
    X = factors + 10 * rng.normal(size=(m, 1))  # Correlations of 0.99.
    X = X * np.logspace(-3, 6, 10) + np.logspace(2, 9, 10)
    levels = rng.choice(5, m, p=[0.6, 0.3, 0.07, 0.029, 0.001])
    weights = rng.normal(size=10)
    score = factors @ (weights - weights.mean()) + np.array([0, 1, -2, 3, 9])[levels]
    return np.column_stack([X, np.eye(5)[levels]]), score / score.std(), rng.normal(size=m)


def feed(model, X, y, layout=np.asarray):
    """Chunks of every size from 1 to 10,000 rows."""
    rng, start = np.random.default_rng(1), 0
    classes = {"classes": np.unique(y)} if is_classifier(model) else {}
    while start < X.shape[0]:
        rows = slice(start, start + (1 if start < 40 else int(10 ** rng.uniform(0, 4))))
        model.partial_fit(layout(X[rows]), y[rows], **classes)
        start = rows.stop
    return model


def assert_near_optimum(model, X, y, layout=np.asarray):
    best = clone(model).fit(X[:30_000], y[:30_000]).score(X, y)
    assert feed(model, X, y, layout).score(X, y) > best - 0.01 > 0.3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"penalty": None},
        {"alpha": 1.0},
        {"penalty": "elasticnet"},
        {"loss": "huber"},
        {"loss": "epsilon_insensitive"},
    ],
    ids=str,
)
@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e6, 30)])
def test_regression_on_raw_rows(options, offset, unit):
    X, score, noise = raw_table()
    assert_near_optimum(SGDRegressor(**options), X, offset + unit * (score + 0.3 * noise))


@pytest.mark.parametrize("loss", ["hinge", "log_loss", "modified_huber", "multinomial"])
@pytest.mark.parametrize(("edges", "blur"), [([0], 0.5), ([1], 0.0), ([-0.5, 0.5], 0.3)])
def test_classification_of_raw_rows(loss, edges, blur):
    X, score, noise = raw_table()
    assert_near_optimum(SGDClassifier(loss), X, np.digitize(score + blur * noise, edges))


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("table", [tables.heavy_tails, tables.far_out_rows, tables.redundant])
def test_a_least_squares_stream_stays_at_the_optimum(table, fit_intercept):
    rng = np.random.default_rng(0)
    X = table(rng, 5000, 8)
    y = tables.signal(rng, X) + rng.normal(size=5000)
    model = feed(SGDRegressor(alpha=0.01, fit_intercept=fit_intercept), X, y)
    np.testing.assert_allclose(model.predict(X), clone(model).fit(X, y).predict(X), atol=1e-3)


def test_the_loss_may_change_in_mid_stream():
    X, score, _ = raw_table(3000)
    model = SGDRegressor()
    for k, loss in enumerate(["huber", "squared_error", "huber"]):
        assert model.set_params(loss=loss).partial_fit(X[k::3], score[k::3]).score(X, score) > 0.8


def test_the_perceptron_learns():
    X, score, _ = raw_table()
    assert feed(SGDClassifier("perceptron", penalty=None), X, score > 0).score(X, score > 0) > 0.98


def test_counts():
    X, score, _ = raw_table()
    y = np.random.default_rng(2).poisson(np.exp(2 + np.minimum(score, 3)))
    model = feed(SGDRegressor("poisson"), X, y)
    best = clone(model).fit(X, y).predict(X)
    assert np.abs(np.log(model.predict(X) / best)).mean() < 0.05


def test_quantiles():
    X, score, noise = raw_table()
    model = feed(SGDRegressor(Quantile(0.9)), X, score + noise)
    assert (score + noise < model.predict(X)).mean() == pytest.approx(0.9, abs=0.01)


def test_sparse_chunks_give_the_dense_model():
    X, score, _ = raw_table(3000)
    dense, csr = (feed(SGDRegressor(), X, score, kind) for kind in (np.asarray, sparse.csr_array))
    np.testing.assert_allclose(csr.predict(X), dense.predict(X), atol=1e-6)


def test_l1_gives_exact_zeros():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30_000, 20)) + 50
    y = X[:, :3] @ [1, -2, 3] + rng.normal(size=len(X))
    model = feed(SGDRegressor(penalty="l1", alpha=0.1), X, y)
    np.testing.assert_allclose(model.coef_[:3], [0.9, -1.9, 2.9], atol=0.03)
    assert not model.coef_[3:].any()


@pytest.mark.parametrize("penalty", ["l2", "l1"], ids=["newton", "steps"])
def test_weights_matter_but_not_their_scale(penalty):
    rng = np.random.default_rng(0)
    X, heavy = rng.normal(size=(20_000, 2)), rng.random(20_000) < 0.5
    y, weights = X[:, 0] * heavy, np.where(heavy, 3.0, 1.0)
    small, large = (
        SGDRegressor(penalty=penalty).partial_fit(X, y, weights * scale).coef_ for scale in (1, 1e6)
    )
    np.testing.assert_allclose(small, [0.75, 0], atol=0.03)
    np.testing.assert_allclose(large, small, atol=1e-9)


def test_wide_sparse_rows_with_a_raw_column():
    rng, m, n = np.random.default_rng(0), 100_000, 3000
    words = sparse.random_array((m, n), density=10 / n, format="csr", rng=rng)
    stamp = rng.normal(size=(m, 1))
    y = words @ rng.normal(size=n) + stamp[:, 0] + 0.5 * rng.normal(size=m)
    X = sparse.hstack([words, sparse.csr_array(1.7e9 + 1e4 * stamp)], format="csr")
    model = feed(SGDRegressor(), X, y, sparse.csr_array)
    assert model.score(X, y) > SGDRegressor().fit(X, y).score(X, y) - 0.01
    assert len(pickle.dumps(model)) < 16 * 8 * n


def test_wide_dense_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(15_000, 1030))
    y = X @ rng.normal(size=1030)
    X = X * np.logspace(-1, 6, 1030) + 1e4
    assert feed(SGDRegressor(), X, y).score(X, y) > 0.99


@pytest.mark.parametrize("columns", [8, 1030])
@pytest.mark.parametrize("loss", ["squared_error", "huber"])
def test_the_layout_does_not_matter(loss, columns):
    X = np.random.default_rng(0).normal(5, size=(3000, columns))
    y = X[:, 0] - X[:, 1]
    by_rows, *others = (
        SGDRegressor(loss).partial_fit(same, y).predict(X)
        for same in (X, np.asfortranarray(X), np.repeat(X, 2, axis=0)[::2], sparse.csr_array(X))
    )
    for other in others:
        np.testing.assert_allclose(other, by_rows, atol=0.05)


def test_a_centred_sparse_column_may_have_gaps():
    rng = np.random.default_rng(0)
    column = np.where(rng.random((5000, 1)) < 0.8, 1e4, 0.0)
    X = sparse.hstack([sparse.csr_array(column), sparse.csr_array((5000, 600))], format="csr")
    assert SGDRegressor().partial_fit(X, column[:, 0]).score(X, column[:, 0]) > 0.999


def test_rows_outside_the_sample_are_not_overlooked():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40_000, 4))
    X[:, 3] = 0.0
    X[20_001::512, 3] = 1e6
    y = X[:, 0] + 5e-6 * X[:, 3] + 0.1 * rng.normal(size=len(X))
    model = SGDRegressor("huber")
    for rows in (slice(20_000), slice(20_000, 20_000 + 16_384), slice(20_000, None)):
        model.partial_fit(X[rows], y[rows])
    assert model.coef_[3] == pytest.approx(5e-6, rel=0.3)
    X[1, 2] = np.nan
    with pytest.raises(ValueError, match="NaN at row 1,"):
        model.partial_fit(X[:16_384], y[:16_384])


def test_the_state_does_not_grow():
    X, score, _ = raw_table()
    short, long = (feed(SGDRegressor(), X[:m], score[:m]) for m in (1000, 50_000))
    assert len(pickle.dumps(long)) <= len(pickle.dumps(short)) + 16


@pytest.mark.parametrize("loss", ["squared_error", "huber"])
def test_partial_fit_keeps_what_fit_found(loss):
    X, score, noise = raw_table(20_000)
    y = score + 0.3 * noise
    model = SGDRegressor(loss).fit(X, y)
    best = model.score(X, y)
    assert feed(model, X[:500], y[:500]).score(X, y) > best - 0.001


def test_assigned_coefficients_are_continued_from():
    X, score, _ = raw_table(3000)
    model = SGDRegressor().partial_fit(X, score)
    model.intercept_ = model.intercept_ + 100
    assert (model.partial_fit(X[:1], score[:1]).predict(X) - score).mean() > 90


@pytest.mark.parametrize("eta0", [None, 1e-22])
@pytest.mark.parametrize("fault", ["X", "y", "columns", "weights"])
def test_a_failed_call_changes_nothing(fault, eta0):
    X, y, _ = (array.copy() for array in raw_table(3000))
    model = SGDRegressor(eta0=eta0, average=True).partial_fit(X[:100], y[:100])
    before, weights = pickle.dumps(model), np.ones(len(y))
    {"X": X, "y": y, "weights": weights, "columns": np.empty(1)}[fault][-1] = np.nan
    with pytest.raises(ValueError, match=r"NaN at row 2999|14 features"):
        model.partial_fit(X[:, 1:] if fault == "columns" else X, y, weights)
    assert pickle.dumps(model) == before


def test_classes_are_fixed_by_the_first_call():
    X, model = np.eye(2), SGDClassifier()
    with pytest.raises(ValueError, match="classes must be passed"):
        model.partial_fit(X, ["a", "b"])
    model.partial_fit(X, ["a", "a"], classes=["b", "a", "c"])
    with pytest.raises(ValueError, match="d, which is not among the classes"):
        model.partial_fit(X, ["a", "d"])
    with pytest.raises(ValueError, match="not the same"):
        model.partial_fit(X, ["a", "b"], classes=["a", "b"])


STEPS = pytest.mark.parametrize(
    "step", [{}, {"eta0": 0.01, "average": True}, {"eta0": 0.01, "optimizer": "adam"}], ids=str
)


@STEPS
@pytest.mark.parametrize("kind", [SGDRegressor, SGDClassifier])
@pytest.mark.parametrize("chunks_before", [0, 1])
def test_a_chunk_without_weight_changes_nothing(kind, step, chunks_before):
    model, unbroken = kind(**step), kind(**step)
    X, y = base_data(model)
    classes = {"classes": np.unique(y)} if is_classifier(model) else {}
    for same in [model, unbroken] * chunks_before:
        same.partial_fit(X, y, **classes)
    before = pickle.dumps(model)
    model.partial_fit(1e6 * X, y, sample_weight=np.zeros(len(y)), **classes)
    if chunks_before:
        assert pickle.dumps(model) == before
    else:
        assert not model.coef_.any()
        assert model.predict(X).shape == y.shape
    assert_same_model(model.partial_fit(X, y), unbroken.partial_fit(X, y, **classes), 0)
    assert model.t_ == unbroken.t_
    with pytest.raises(ValueError, match="must not be zero for every row"):
        model.fit(X, y, sample_weight=np.zeros(len(y)))


@STEPS
def test_a_chunk_of_a_class_without_weight_changes_nothing(step):
    X, y = base_data()
    model = SGDClassifier(class_weight={False: 0, True: 1}, **step)
    before = pickle.dumps(model.partial_fit(X, y > 5, classes=[False, True]))
    assert pickle.dumps(model.partial_fit(X[y < 5], y[y < 5] > 5)) == before


@pytest.mark.parametrize("average", [False, True])
def test_with_a_step_a_class_without_weight_still_counts_against_the_others(average):
    X, y = base_data(SGDClassifier())
    options = {"learning_rate": "constant", "eta0": 0.01, "shuffle": False, "penalty": None}
    options |= {"class_weight": {"low": 0}, "average": average}
    ours, unbroken = SGDClassifier(**options), SGDClassifier(**options)
    theirs = linear_model.SGDClassifier(**options)
    for rows in (slice(None), y == "low", slice(None)):
        for model in (ours, theirs):
            model.partial_fit(X[rows], y[rows], classes=np.unique(y))
    unbroken.partial_fit(X, y, classes=np.unique(y)).partial_fit(X, y)
    np.testing.assert_allclose(ours.coef_[0], unbroken.coef_[0], atol=1e-12)
    if not average:  # scikit-learn's average goes wrong between calls.
        assert_same_model(ours, theirs, 1e-9)
