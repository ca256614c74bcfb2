"""Inputs on which scikit-learn's defaults go wrong."""

import joblib
import numpy as np
import pytest
from scipy import sparse
from sklearn import datasets, linear_model

import gdfast
from gdfast import LinearRegression, LogisticRegression, SGDClassifier, SGDRegressor
from tests.estimators.models import assert_same_model, base_data

X, y = base_data()


def ridge_optimum(X, y):
    return linear_model.Ridge(1e-4 * len(X), solver="svd").fit(X, y)


@pytest.mark.parametrize("raw", [X * 1000, X + 100], ids=["scaled", "shifted"])
def test_raw_columns(raw):
    assert SGDRegressor().fit(raw, y).score(raw, y) > 0.999


@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_sparse_input_gives_the_dense_model(index):
    csr = sparse.csr_array(X)
    csr.indices, csr.indptr = csr.indices.astype(index), csr.indptr.astype(index)
    assert_same_model(SGDRegressor().fit(csr, y + 95), SGDRegressor().fit(X, y + 95), 1e-9)


def test_the_scale_of_the_weights_changes_nothing():
    weighted = SGDRegressor().fit(X, y, sample_weight=np.full(200, 1e4))
    assert_same_model(weighted, SGDRegressor().fit(X, y), 1e-9)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_a_zero_weight_drops_its_row(method):
    kept = np.arange(200) % 2 == 1
    weighted = getattr(SGDRegressor(), method)(X, y, sample_weight=kept)
    assert_same_model(weighted, getattr(SGDRegressor(), method)(X[kept], y[kept]), 1e-9)


@pytest.mark.parametrize("eta0", [None, 0.1])
def test_a_stream_may_change_precision(eta0):
    model = SGDRegressor(eta0=eta0).partial_fit(X.astype(np.float32), y).partial_fit(X, y)
    assert model.score(X, y) > 0.99


@pytest.mark.parametrize("eta0", [None, 0.1])
def test_a_memory_mapped_model_goes_on_learning(eta0, tmp_path):
    model = SGDRegressor(eta0=eta0, average=True).partial_fit(X, y)
    joblib.dump(model, tmp_path / "model")
    mapped = joblib.load(tmp_path / "model", mmap_mode="r")
    assert_same_model(mapped.partial_fit(X, y), model.partial_fit(X, y), 0)


@pytest.mark.parametrize("options", [{}, {"eta0": 0.01}], ids=str)
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_two_targets_are_two_fits(method, options):
    targets = np.column_stack([y, X[:, 0] - 7])
    both, *each = (getattr(SGDRegressor(**options), method)(X, t) for t in (targets, *targets.T))
    assert both.coef_.shape == (2, 3)
    np.testing.assert_allclose(both.coef_, [model.coef_ for model in each], atol=1e-4)


def test_probabilities_of_scores_that_underflow():
    model = SGDClassifier("log_loss").fit(*base_data(SGDClassifier()))
    model.intercept_ = np.array([-1000.0, -2000.0, -3000.0])
    assert model.predict_proba(np.zeros((1, 3))).tolist() == [[1, 0, 0]]


def test_raw_diabetes():
    X, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    np.testing.assert_allclose(SGDRegressor().fit(X, y).coef_, ridge_optimum(X, y).coef_, 1e-7)


@pytest.mark.parametrize("load", [datasets.load_breast_cancer, datasets.load_wine])
def test_raw_classification_tables(load):
    X, y = load(return_X_y=True)

    def objective(model):
        return (model.coef_**2).sum() / 2 - model.predict_log_proba(X)[np.arange(len(y)), y].sum()

    best = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, y)
    assert objective(LogisticRegression().fit(X, y)) <= objective(best) * (1 + 1e-9)


def test_wampler1():
    powers = np.arange(21.0)[:, None] ** np.arange(1, 6)
    model = LinearRegression().fit(powers, 1 + powers.sum(axis=1))
    np.testing.assert_allclose([model.intercept_, *model.coef_], 1, rtol=1e-9)


def test_heavy_tailed_counts_with_raw_columns():
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.exp(3 + X @ [1, -1, 1.5] + rng.normal(size=200)))
    raw = X * [1, 1e3, 1e5] + [0, 2000, 1e6]
    best = linear_model.PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-12)
    model = SGDRegressor("poisson", penalty=None).fit(raw, counts)
    np.testing.assert_allclose(model.predict(raw), best.fit(X, counts).predict(X), rtol=1e-5)


def test_standardised_dummies_with_a_level_seen_once():
    dummies = np.eye(4)[np.append(np.arange(199) % 3, 3)]
    table = np.column_stack([X, (dummies - dummies.mean(axis=0)) / dummies.std(axis=0)])
    predictions = SGDRegressor().fit(table, y).predict(table)
    np.testing.assert_allclose(predictions, ridge_optimum(table, y).predict(table), atol=1e-7)


def test_separable_classes_without_a_penalty():
    with pytest.warns(gdfast.ConvergenceWarning, match="no finite optimum"):
        model = LogisticRegression(C=np.inf).fit(X, X[:, 0] > 0)
    assert model.score(X, X[:, 0] > 0) == 1
