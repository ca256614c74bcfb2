"""Dask collections, mapped files, and input that must be refused."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone, is_classifier

import gdfast
from gdfast import LogisticRegression, Ridge, SGDClassifier, SGDRegressor
from tests.estimators.models import EACH_ESTIMATOR, assert_same_model, base_data, make


@pytest.mark.parametrize(
    "model",
    [
        Ridge(),
        gdfast.Lasso(0.1),
        SGDRegressor(),
        LogisticRegression(class_weight="balanced"),
        SGDClassifier("log_loss", alpha=0.01, class_weight={"low": 2}),
    ],
    ids=lambda model: type(model).__name__,
)
@pytest.mark.parametrize("kind", ["array", "dataframe"])
def test_dask_collections_stay_lazy(model, kind):
    X, y = base_data(model)
    weights = np.linspace(1, 2, 200)
    if kind == "array":
        lazy = [da.from_array(values, chunks=100) for values in (X, y, weights)]
    else:
        frame = dd.from_pandas(pd.DataFrame(X, columns=list("abc")).assign(y=y, w=weights), 2)
        lazy = [frame[list("abc")], frame["y"], frame["w"]]
    expected = clone(model).fit(X, y, sample_weight=weights)
    model = clone(model).fit(*lazy[:2], sample_weight=lazy[2])
    assert_same_model(model, expected, 1e-4)
    predictions = model.predict(lazy[0])
    assert isinstance(predictions, da.Array)
    assert expected.score(X, predictions.compute()) > 0.999
    if is_classifier(model):
        chances = model.predict_proba(lazy[0]).compute()
        np.testing.assert_allclose(chances, expected.predict_proba(X), atol=1e-4)


@EACH_ESTIMATOR
def test_a_mapped_file_of_integers(name, tmp_path):
    X, y = base_data(model := make(name))
    model.set_params(tol=1e-15)  # By default two routes may stop a hinge at different points.
    np.save(tmp_path / "X.npy", X := (10 * X).astype(np.int16))
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    assert_same_model(model.fit(mapped, y), clone(model).fit(X, y), 1e-3)


@pytest.mark.parametrize("method", ["fit", "partial_fit", "predict"])
@pytest.mark.parametrize("eta0", [None, 0.01])
def test_malformed_sparse_indices(method, eta0):
    X, y = base_data()
    model, broken = SGDRegressor(eta0=eta0).fit(X, y), sparse.csr_array(X)
    broken.indices[5] = 10**6
    with pytest.raises(ValueError, match="malformed"):
        getattr(model, method)(*(broken, y)[: 1 if method == "predict" else 2])


@pytest.mark.parametrize("rows", [1, 5000])
def test_predictions_check_their_input(rows):
    model = SGDRegressor().fit(*base_data())
    with pytest.raises(ValueError, match="X has 4 features, but SGDRegressor is expecting 3"):
        model.predict(np.ones((rows, 4)))
    with pytest.raises(ValueError, match="infinity at row 0"):
        model.predict(np.full((rows, 3), np.inf))
    model.coef_ = np.ones(2)
    with pytest.raises(ValueError, match=r"model has 2|mismatch"):
        model.predict(np.ones((rows, 3)))


def test_initial_values_of_the_wrong_shape():
    X, y = base_data(model := SGDClassifier(eta0=0.1))
    with pytest.raises(ValueError, match=r"coef_init must have shape \(3, 3\)"):
        model.fit(X, y, coef_init=np.ones(3))
    with pytest.raises(ValueError, match="intercept_init must have shape"):
        model.fit(X, y, intercept_init=np.ones(2))


@pytest.mark.parametrize("model", [SGDClassifier(), LogisticRegression()])
def test_limits_are_refused_at_once(model):
    m = 20_000
    with pytest.raises(ValueError, match="continuous"):
        model.fit(np.ones((m, 1)), np.linspace(0, 1, m))
    with pytest.raises(ValueError, match="10000 classes, not 20000"):
        model.fit(np.ones((m, 1)), np.arange(m))
    with pytest.raises(ValueError, match="past the limit"):
        model.fit(sparse.eye_array(m, 100_000), np.arange(m) % 5000)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Ridge(-1), "alpha must be"),
        (Ridge(solver="magic"), "unknown solver"),
        (Ridge(fit_intercept="no"), "True or False"),
        (Ridge(device="tpu"), "unknown device"),
        (LogisticRegression(C=0), "C must be"),
        (LogisticRegression(class_weight={"lwo": 2}), "not in class_weight"),
        (SGDRegressor("hinge"), "use SGDClassifier"),
        (SGDClassifier("poisson"), "use SGDRegressor"),
        (SGDRegressor(learning_rate="fast"), "unknown learning_rate"),
        (SGDRegressor(learning_rate="pa1"), "only works with"),
        (SGDRegressor(learning_rate="optimal", alpha=0), "derived from alpha"),
        (SGDRegressor(penalty="elasticnet", l1_ratio=None), "l1_ratio must be set"),
        (SGDRegressor(eta0=0.1, optimizer="adam", average=True), "left unset"),
        (SGDRegressor(batch_size=32, average=True), "left unset"),
        (SGDClassifier(batch_size=32, learning_rate="pa1"), "left unset"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_parameters(model, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(*base_data(model))


def test_a_stream_notices_a_misspelt_optimizer():
    with pytest.raises(ValueError, match="unknown optimizer"):
        SGDRegressor(optimizer="adma").partial_fit(*base_data())
