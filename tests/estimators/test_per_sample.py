"""With a named step and `shuffle=False`, the SGD estimators retrace scikit-learn's steps."""

import numpy as np
import pytest
from scipy import sparse
from sklearn import linear_model

import gdfast

REGRESSION = ["squared_error", "huber", "epsilon_insensitive", "squared_epsilon_insensitive"]
CLASSIFICATION = ["hinge", "log_loss", "modified_huber", "squared_hinge", "perceptron"]
LOSSES = [
    *(("SGDRegressor", loss) for loss in REGRESSION),
    *(("SGDClassifier", loss) for loss in CLASSIFICATION + REGRESSION),
]
LAYOUTS = pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array], ids=["dense", "csr"])
BOTH = pytest.mark.parametrize("name", ["SGDRegressor", "SGDClassifier"])


def data(name, n_classes=2):
    rng = np.random.default_rng(0)
    X = 0.5 * rng.normal(size=(90, 6)) * (rng.random((90, 6)) < 0.7)
    X[7] = 0
    y = X @ rng.normal(size=6) + 0.3 * rng.normal(size=90)
    if name == "SGDClassifier":
        y = np.array(list("abcd"))[y.argsort().argsort() * n_classes // 90]
    return X, y, rng.uniform(0, 2, 90) * (rng.random(90) < 0.9)


def pair(name, **options):
    options = {"shuffle": False, "tol": None, "max_iter": 4, "eta0": 0.05, "alpha": 0.01} | options
    return getattr(gdfast, name)(**options), getattr(linear_model, name)(**options)


def assert_same(ours, theirs):
    assert np.abs(theirs.coef_).max() > 0
    for name in ("coef_", "intercept_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), 0, 1e-9, strict=True)
    assert (ours.n_iter_, ours.t_) == (theirs.n_iter_, theirs.t_)


def assert_same_fit(name, X, y, weights=None, **options):
    assert_same(*(model.fit(X, y, sample_weight=weights) for model in pair(name, **options)))


@LAYOUTS
@pytest.mark.parametrize("penalty", [None, "l2", "l1", "elasticnet"])
@pytest.mark.parametrize(("name", "loss"), LOSSES)
def test_losses_and_penalties(name, loss, penalty, layout):
    X, y, weights = data(name)
    options = {"loss": loss, "penalty": penalty, "learning_rate": "invscaling"}
    assert_same_fit(name, layout(X), y, weights, **options)


@LAYOUTS
@BOTH
@pytest.mark.parametrize("rate", ["constant", "optimal", "invscaling", "adaptive", "pa1", "pa2"])
@pytest.mark.parametrize("penalty", [None, "elasticnet"])
def test_schedules(name, rate, penalty, layout):
    X, y, weights = data(name)
    loss = "hinge" if name == "SGDClassifier" else "epsilon_insensitive"
    assert_same_fit(name, layout(X), y, weights, loss=loss, learning_rate=rate, penalty=penalty)


@LAYOUTS
@BOTH
@pytest.mark.parametrize(
    "options",
    [{}, {"average": True}, {"average": 100}, {"average": 10_000}, {"fit_intercept": False}],
    ids=str,
)
def test_eta0_alone_selects_the_usual_schedule(name, options, layout):
    X, y, _ = data(name, n_classes=3)
    assert_same_fit(name, layout(X), y, **options)


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("class_weight", ["balanced", {"a": 3.0}], ids=str)
def test_class_weights(n_classes, class_weight):
    X, y, weights = data("SGDClassifier", n_classes)
    assert_same_fit("SGDClassifier", X[:75], y[:75], weights[:75], class_weight=class_weight)


@BOTH
@pytest.mark.parametrize("rate", ["constant", "invscaling", "adaptive", "pa2"])
def test_stops_at_the_same_epoch(name, rate):
    X, y, _ = data(name, n_classes=3)
    loss = "hinge" if name == "SGDClassifier" else "epsilon_insensitive"
    assert_same_fit(name, X, y, loss=loss, learning_rate=rate, tol=1e-3, max_iter=1000)


def test_early_stopping_holds_out_the_same_rows():
    X, y, weights = data("SGDRegressor")
    options = {"early_stopping": True, "random_state": 3, "tol": 1e-3, "max_iter": 1000}
    ours, theirs = (
        model.fit(X, y, sample_weight=weights)
        for model in pair("SGDRegressor", penalty=None, **options)
    )
    assert ours.n_iter_ == theirs.n_iter_ < 1000
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-9)


@LAYOUTS
@BOTH
@pytest.mark.parametrize("options", [{}, {"penalty": "l1"}], ids=str)
def test_partial_fit(name, options, layout):
    X, y, _ = data(name, n_classes=3)
    models = pair(name, learning_rate="invscaling", **options)
    classes = {"classes": np.unique(y)} if name == "SGDClassifier" else {}
    for rows in (slice(0, 1), slice(1, 50), slice(50, 90)):
        for model in models:
            model.partial_fit(layout(X[rows]), y[rows], **classes)
    assert_same(*models)


@BOTH
@pytest.mark.parametrize("n_classes", [2, 3])
def test_averaging_over_chunks_is_averaging_over_one_epoch(name, n_classes):
    X, y, _ = data(name, n_classes)
    ours, theirs = pair(name, average=20, max_iter=1)
    classes = {"classes": np.unique(y)} if name == "SGDClassifier" else {}
    for rows in (slice(0, 1), slice(1, 50), slice(50, 90)):
        ours.partial_fit(X[rows], y[rows], **classes)
    assert_same(ours, theirs.fit(X, y))


@BOTH
def test_warm_start_then_partial_fit(name):
    X, y, _ = data(name)
    models = pair(name, warm_start=True)
    assert_same(*(model.fit(X, y).fit(X[:40], y[:40]).partial_fit(X, y) for model in models))


def test_initial_coefficients_are_used_and_left_alone():
    X, y, _ = data("SGDRegressor")
    ours, theirs = pair("SGDRegressor")
    start = np.ones(6)
    assert_same(ours.fit(X, y, start, 2.0), theirs.fit(X, y, start.copy(), 2.0))
    assert (start == 1).all()


def test_averaging_under_l1_is_the_mean_of_the_iterates():
    X, y, _ = data("SGDRegressor")
    options = {"penalty": "l1", "max_iter": 1}
    iterates = [pair("SGDRegressor", **options)[1].fit(X[:n], y[:n]).coef_ for n in range(1, 21)]
    averaged = pair("SGDRegressor", average=True, **options)[0].fit(X[:20], y[:20])
    np.testing.assert_allclose(averaged.coef_, np.mean(iterates, axis=0), atol=1e-12)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_blow_up_is_an_error(method):
    X, y, _ = data("SGDRegressor")
    model = gdfast.SGDRegressor(eta0=0.01)
    with pytest.raises(gdfast.DivergenceError, match="would be stable"):
        getattr(model, method)(X * 1000, y)
    assert not hasattr(model, "coef_")


def test_optimizer_and_batch_size_run_the_textbook_method():
    X, y, _ = data("SGDRegressor")
    options = {"optimizer": "adam", "batch_size": 16, "shuffle": False, "tol": None, "alpha": 0.01}
    expected = gdfast.fit(X, y, learning_rate=0.02, max_iter=5, **options)
    model = gdfast.SGDRegressor(eta0=0.02, max_iter=4, **options).fit(X, y).partial_fit(X, y)
    np.testing.assert_allclose(model.coef_, expected.coef, atol=1e-12)


def test_shuffling_follows_random_state():
    X, y, _ = data("SGDRegressor")
    a, b, c = (gdfast.SGDRegressor(eta0=0.1, random_state=s).fit(X, y).coef_ for s in (1, 1, 2))
    assert (a == b).all()
    assert (a != c).any()
