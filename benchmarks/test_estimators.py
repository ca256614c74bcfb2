"""Each estimator against its namesake, both under their defaults."""

import functools
import operator
import warnings

import numpy as np
import pytest

import gdfast
from benchmarks import data
from benchmarks.harness import Suite, describe

FIT = Suite("estimator fit on synthetic data", worst=1, mean=2)
PREDICT = Suite("estimator predict", worst=1, mean=2)
PARTIAL_FIT = Suite("estimator partial_fit", worst=1, mean=2)
SMALL = Suite("estimator small calls", worst=2)

CLASSIFIERS = ["LogisticRegression", "SGDClassifier"]
NAMES = ["LinearRegression", "Ridge", "Lasso", "ElasticNet", "SGDRegressor", *CLASSIFIERS]
ENTRANTS = pytest.mark.parametrize("entrant", ["gdfast", "scikit-learn"])
ESTIMATORS = pytest.mark.parametrize("name", NAMES)
STREAMERS = pytest.mark.parametrize("name", ["SGDRegressor", "SGDClassifier"])
STEPS = pytest.mark.parametrize("eta0", [None, 0.01], ids=["defaults", "eta0"])


def make(name, entrant, eta0=None):
    from sklearn import linear_model

    # The default alpha of 1 would leave these two no coefficient to find.
    options = {"alpha": 1e-4} if name in ("Lasso", "ElasticNet") else {}
    options |= {"eta0": eta0} if eta0 else {}
    return getattr(gdfast if entrant == "gdfast" else linear_model, name)(**options)


def with_gdfasts_fit(name, entrant, X, y):
    model = make(name, entrant)
    vars(model).update(vars(make(name, "gdfast").fit(X, y)))
    return model


def with_targets(X):
    """X is scaled, as scikit-learn's defaults need it to be."""
    amounts, labels = data.targets(X), data.targets(X, "log_loss").astype(int)
    return X, dict.fromkeys(NAMES, amounts) | dict.fromkeys(CLASSIFIERS, labels)


@pytest.fixture(scope="module", params=["NumPy", "DataFrame", "CSR"])
def table(request, rows):
    m = rows(100_000)
    X = data.text_like(m, m // 50) if request.param == "CSR" else data.gaussian(m, 50)
    X, targets = with_targets(X)
    if request.param == "DataFrame":
        X = data.data_frame(X).add_prefix("x")
    return X, targets, describe(X, request.param)


@pytest.fixture(scope="module")
def small():
    return with_targets(data.gaussian(400, 12))


@pytest.fixture(autouse=True)
def rivals_may_stop_short():
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.simplefilter("error", gdfast.ConvergenceWarning)
        yield


def by_score(X, y):
    """The entrants' models differ, so they are compared by their scores."""
    return {"answer": operator.methodcaller("score", X, y), "tolerance": 0.2}


def first_chunk(model, X, y):
    classes = {"classes": [0, 1]} if y.dtype.kind == "i" else {}
    return model.partial_fit(X, y, **classes)


@ENTRANTS
@ESTIMATORS
def test_fit(race, table, name, entrant):
    X, targets, problem = table
    fit = functools.partial(make(name, entrant).fit, X, targets[name])
    race(FIT, f"{name}, {problem}", entrant, fit, **by_score(X, targets[name]))


@ENTRANTS
@pytest.mark.parametrize(
    ("name", "method"),
    [*((name, "predict") for name in NAMES), ("LogisticRegression", "predict_proba")],
)
def test_predict(race, table, name, method, entrant):
    X, targets, problem = table
    model = with_gdfasts_fit(name, entrant, X[:1000], targets[name][:1000])
    predict = functools.partial(getattr(model, method), X)
    race(PREDICT, f"{name}.{method}, {problem}", entrant, predict, answer=np.asarray)


@ENTRANTS
@STEPS
@STREAMERS
def test_partial_fit(race, table, name, eta0, entrant):
    X, targets, problem = table
    y = targets[name]
    chunks = [(X[at : at + 10_000], y[at : at + 10_000]) for at in range(0, len(y), 10_000)]

    def one_pass():
        model = first_chunk(make(name, entrant, eta0), *chunks[0])
        for chunk in chunks[1:]:
            model.partial_fit(*chunk)
        return model

    # Without a step the two libraries take different ones, and scikit-learn's may learn far less.
    check = by_score(X, y) if eta0 else {}
    model = race(PARTIAL_FIT, f"{name}(eta0={eta0}), {problem}", entrant, one_pass, **check)
    assert model.score(X, y) > (0.5 if name in CLASSIFIERS else 0.0)


@ENTRANTS
@ESTIMATORS
def test_small_fit(race, small, name, entrant):
    X, y = small[0], small[1][name]
    fit = functools.partial(make(name, entrant).fit, X, y)
    race(SMALL, f"{name}.fit, {describe(X)}", entrant, fit, **by_score(X, y))


@ENTRANTS
@ESTIMATORS
def test_one_row_predict(race, small, name, entrant):
    X, y = small[0], small[1][name]
    predict = functools.partial(with_gdfasts_fit(name, entrant, X, y).predict, X[:1])
    race(SMALL, f"{name}.predict, {describe(X[:1])}", entrant, predict, answer=np.asarray)


@ENTRANTS
@STEPS
@STREAMERS
def test_one_row_partial_fit(race, small, name, eta0, entrant):
    X, y = small[0], small[1][name]
    learn = functools.partial(
        first_chunk(make(name, entrant, eta0), X, y).partial_fit, X[:1], y[:1]
    )
    before = learn.func.__self__.t_
    model = race(SMALL, f"{name}(eta0={eta0}).partial_fit, {describe(X[:1])}", entrant, learn)
    assert model.t_ > before
    assert np.isfinite(model.coef_).all()
