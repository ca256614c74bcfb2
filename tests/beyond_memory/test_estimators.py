"""The estimators on Dask input and mapped files."""

import tracemalloc

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier

import gdfast
from tests.beyond_memory.models import problem

FEATURES = list("abcdef")
MODELS = {
    "linear": (gdfast.LinearRegression(), "y"),
    "ridge, two targets": (gdfast.Ridge(), ["y", "weight"]),
    "sgd": (gdfast.SGDRegressor(), "y"),
    "logistic": (gdfast.LogisticRegression(class_weight="balanced"), "label"),
    "one against all": (gdfast.SGDClassifier("log_loss", class_weight={"low": 3}), "label"),
    "binary": (gdfast.SGDClassifier("modified_huber", class_weight="balanced"), "sign"),
}


@pytest.fixture(scope="module")
def table():
    X, y = problem(m=1200)
    table = pd.DataFrame(X, columns=FEATURES).assign(y=y, weight=np.arange(len(y)) % 3)
    table["label"] = np.array(["low", "middle", "high"])[np.digitize(y, [4, 6])]
    return table.assign(sign=np.where(y > 6, 7, 3)).sort_values("y", ignore_index=True)


def as_frames(table, target):
    frame = dd.from_pandas(table, npartitions=3)
    return frame[FEATURES], frame[target], frame.weight


def as_arrays(table, target):
    columns = {500: FEATURES, 700: target, 300: "weight"}
    return [da.from_array(table[names].to_numpy(), rows) for rows, names in columns.items()]


def as_mixture(table, target):
    return as_frames(table, target)[0], table[target], table.weight.to_numpy()


@pytest.mark.parametrize("lazy", [as_frames, as_arrays, as_mixture])
@pytest.mark.parametrize("name", MODELS)
def test_the_in_memory_model_and_lazy_predictions(table, name, lazy):
    model, target = MODELS[name]
    X, y, weights = lazy(table, target)
    local_X = X.compute()
    expected = clone(model).fit(local_X, table[target], sample_weight=table.weight)
    model = clone(model).fit(X, y, sample_weight=weights)
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-3, strict=True)
    assert list(getattr(model, "feature_names_in_", FEATURES)) == FEATURES
    assert hasattr(model, "feature_names_in_") == (lazy is not as_arrays)
    methods = ["predict"]
    if is_classifier(model):
        np.testing.assert_array_equal(model.classes_, expected.classes_, strict=True)
        methods += ["decision_function", "predict_proba", "predict_log_proba"]
    for method in (getattr(model, name) for name in methods):
        assert isinstance(method(X), da.Array)
        computed, local = method(X).compute(), method(local_X)
        compare = np.testing.assert_allclose if local.dtype == float else np.testing.assert_equal
        compare(computed, local, strict=True)
    assert model.score(X, y) == pytest.approx(model.score(local_X, table[target]))


@pytest.mark.parametrize("lazy", [as_frames, as_arrays])
def test_balanced_classes_without_row_weights(table, lazy):
    model = gdfast.LogisticRegression(class_weight="balanced")
    X, y, _ = lazy(table, "label")
    expected = clone(model).fit(X.compute(), table.label)
    np.testing.assert_allclose(model.fit(X, y).coef_, expected.coef_, atol=1e-3)


@pytest.mark.parametrize("kind", ["another index", "array", "in memory"])
def test_class_weights_meet_row_weights_by_position(table, kind):
    model, (X, y, _) = gdfast.LogisticRegression(class_weight="balanced"), as_frames(table, "label")
    weights = {
        "another index": dd.from_pandas(table.weight.set_axis(table.index + 1), npartitions=2),
        "array": da.from_array(table.weight.to_numpy(), 500),
        "in memory": table.weight,
    }[kind]
    expected = clone(model).fit(table[FEATURES], table.label, table.weight)
    np.testing.assert_allclose(model.fit(X, y, weights).coef_, expected.coef_, atol=1e-3)


@pytest.mark.parametrize("name", ["ridge, two targets", "logistic"])
def test_score_keeps_rows_paired_when_their_order_is_not_repeatable(table, name):
    model, target = MODELS[name]
    frame = dd.from_pandas(table, npartitions=3).map_partitions(lambda rows: rows.sample(frac=1))
    frame = frame.shuffle("sign", npartitions=4)  # Some partitions are left empty.
    model = clone(model).fit(table[FEATURES], table[target])
    expected = model.score(table[FEATURES], table[target], table.weight)
    assert model.score(frame[FEATURES], frame[target], frame.weight) == pytest.approx(expected)


def test_arrays_that_are_shuffled_apart_are_refused(table):
    frame, model = dd.from_pandas(table, npartitions=3).shuffle("weight"), gdfast.Ridge()
    expected = model.fit(table[FEATURES], table.y).score(table[FEATURES], table.y)
    with pytest.raises(ValueError, match="X and y cannot be paired"):
        model.fit(frame[FEATURES].values, frame.y.values)
    with pytest.raises(ValueError, match="X and y cannot be paired"):
        model.score(frame[FEATURES], frame.y.compute())
    both, held = frame[[*FEATURES, "y"]].values, frame.persist()
    for X, y in [(both[:, :-1], both[:, -1]), (held[FEATURES].values, held.y.values)]:
        assert model.fit(X, y, sample_weight=1.0).score(X, y) == pytest.approx(expected)


def test_columns_in_another_order_are_refused(table):
    X, y, _ = as_frames(table, "y")
    with pytest.raises(ValueError, match="same order"):
        gdfast.Ridge().fit(X, y).predict(X[FEATURES[::-1]])


@pytest.mark.parametrize(
    "train",
    [
        gdfast.SGDRegressor(eta0=0.01).fit,
        gdfast.SGDRegressor().partial_fit,
        gdfast.SGDClassifier("perceptron").fit,
    ],
)
def test_per_sample_training_is_refused(table, train):
    with pytest.raises(ValueError, match="Dask"):
        train(*as_arrays(table, "sign")[:2])


@pytest.mark.parametrize(
    ("model", "method", "tolerance"),
    [
        (gdfast.LogisticRegression(), "fit", 1e-4),
        (gdfast.SGDClassifier(eta0=1e-3, max_iter=2, tol=None), "fit", 1e-12),
        (gdfast.SGDRegressor(), "partial_fit", 1e-4),
    ],
)
def test_a_mapped_file_of_integers_is_not_copied_whole(model, method, tolerance, tmp_path):
    X, y = problem("log_loss", 200_000, 50)
    np.save(tmp_path / "X", X := X.astype(np.int8))
    expected = getattr(clone(model), method)(X, y)
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    tracemalloc.start()
    getattr(model, method)(X, y).predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * X.size  # Half of a float64 copy.
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=tolerance)
