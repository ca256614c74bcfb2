"""pandas, Polars and Arrow frames: the same model as from an array, and columns known by name."""

import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import gdfast
from gdfast import Ridge, SGDRegressor
from gdfast.loading import frames
from tests.estimators.models import assert_same_model


def nullable_frame(columns):
    frame = pd.DataFrame(columns)
    return frame.assign(**frame.select_dtypes(exclude=[float, "float32"]).convert_dtypes())


MAKERS = {
    "pandas": pd.DataFrame,
    "nullable": nullable_frame,
    "polars": pl.DataFrame,
    "arrow table": pa.table,
    "arrow batch": pa.record_batch,
}
each_library = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def mixed_columns(m=200):
    rng = np.random.default_rng(0)
    columns = {
        "price": rng.normal(size=m),
        "share": rng.random(m).astype(np.float32),
        "count": rng.integers(0, 9, m),
        "flag": rng.random(m) < 0.5,
    }
    return columns, np.column_stack(list(columns.values()))


def peak_bytes(function, *arguments):
    tracemalloc.start()
    function(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@each_library
def test_mixed_columns(make, regression):
    (columns, X), y = mixed_columns(), regression[1]
    frame, reordered = make(columns), make(dict(reversed(columns.items())))
    model, result = Ridge().fit(frame, y), gdfast.fit(frame, y)
    assert_same_model(model, Ridge().fit(X, y), 1e-12)
    assert model.feature_names_in_.tolist() == result.columns == list(columns)
    np.testing.assert_allclose(result.predict(frame), gdfast.fit(X, y).predict(X))
    with pytest.raises(ValueError, match="same order"):
        model.predict(reordered)
    with pytest.raises(ValueError, match="X has the columns"):
        result.predict(reordered)
    with pytest.warns(UserWarning, match="fitted with feature names"):
        model.predict(X)
    assert not hasattr(model.fit(X, y), "feature_names_in_")


@each_library
def test_a_frame_costs_at_most_one_copy(make):
    columns, X = mixed_columns(300_000)
    frame = make(columns)
    np.testing.assert_array_equal(frames.as_matrix(frame), X)
    # The array, and two of its four columns on their way in.
    assert peak_bytes(frames.as_matrix, frame) < 1.6 * X.nbytes


@each_library
def test_float32_stays_only_if_every_column_is(make):
    single = np.float32([0.1, 0.2])
    assert frames.as_matrix(make({"a": single, "b": single})).dtype == np.float32
    assert frames.as_matrix(make({"a": single, "b": np.int8([1, 2])})).dtype == np.float64


def test_a_frame_of_one_float_type_is_not_copied():
    X = np.ones((10, 3), np.float32, order="F")
    assert np.shares_memory(frames.as_matrix(pd.DataFrame(X, copy=False)), X)
    frame = pl.DataFrame(X)
    assert np.shares_memory(frames.as_matrix(frame), frame.to_numpy())


@each_library
def test_decimals(make):
    frame = make({"a": [Decimal("0.10"), Decimal("2.25")], "b": np.float32([1, 2])})
    np.testing.assert_allclose(frames.as_matrix(frame), [[0.1, 1], [2.25, 2]], rtol=1e-15)


def test_pandas_objects_categories_and_repeated_names():
    columns = [
        pd.Series([1, 2.5, True], dtype=object),
        pd.Series([10, 30, 20], dtype="category"),
        pd.Series([1, 0, 2], dtype="int8[pyarrow]"),
    ]
    frame = pd.concat(columns, axis=1, keys=["a", "a", "b"])
    np.testing.assert_array_equal(frames.as_matrix(frame), [[1, 10, 1], [2.5, 30, 0], [1, 20, 2]])


@each_library
@pytest.mark.parametrize("fit", [gdfast.fit, Ridge().fit], ids=["function", "estimator"])
def test_columns_that_are_not_numbers_are_named(make, fit):
    with pytest.raises(ValueError, match="column 'zip' of X"):
        fit(make({"a": [1.0, 2.0], "zip": ["10", "20"]}), [1, 2])
    with pytest.raises(ValueError, match="column 'day' of X"):
        fit(make({"a": [1.0, 2.0], "day": np.array([1, 2], "datetime64[ms]")}), [1, 2])


@each_library
@pytest.mark.parametrize(
    ("good", "bad", "word"), [(1.5, np.inf, "infinity"), (1, None, "NaN"), (True, None, "NaN")]
)
def test_values_that_are_not_finite_are_named_by_column(make, good, bad, word):
    y = np.arange(20.0)
    clean = make({"a": y, "7": [good] * 20})
    X = make({"a": y, "7": [*[good] * 13, bad, *[good] * 6]})
    for call in (
        lambda: gdfast.fit(X, y),
        lambda: gdfast.fit(X, y, learning_rate=1e-3, batch_size=1),
        lambda: gdfast.gradient(X, y, [0, 0]),
        lambda: gdfast.fit(clean, y).predict(X),
        lambda: Ridge().fit(X, y),
        lambda: Ridge().fit(clean, y).predict(X),
        lambda: SGDRegressor().partial_fit(X, y),
        lambda: SGDRegressor(early_stopping=True).fit(X, y),
    ):
        with pytest.raises(ValueError, match=f"X contains {word} at row 13, column '7'"):
            call()
    with pytest.raises(ValueError, match=f"y contains {word} at row 13, column '7'"):
        gdfast.fit(clean, X)


def test_sparse_columns_stay_sparse():
    rng = np.random.default_rng(0)
    levels, age = rng.integers(0, 300, 20_000), rng.normal(size=20_000)
    y = age + np.sin(levels)
    frame = pd.get_dummies(levels, prefix="zip", sparse=True)
    frame.insert(100, "age", age)
    one_hot = sparse.csr_array((np.ones(len(y)), (np.arange(len(y)), levels)))
    X = sparse.hstack([one_hot[:, :100], age[:, None], one_hot[:, 100:]], format="csr")
    assert (frames.as_matrix(frame) != X).nnz == 0
    model = Ridge().fit(frame, y)
    assert_same_model(model, Ridge().fit(X, y), 1e-9)
    for call in (gdfast.fit, model.fit, model.score):
        call(frame, y)  # The compiler allocates too.
        assert peak_bytes(call, frame, y) < 8 * frame.size / 4


@pytest.mark.parametrize("fill", [2.0, np.nan])
def test_sparse_columns_that_leave_out_another_value(fill):
    frame = pd.DataFrame(
        {
            "zeros": pd.arrays.SparseArray([0.0, 3.0, 0.0], fill_value=0),
            "other": pd.arrays.SparseArray([0.0, 2.0, np.nan], fill_value=fill),
        }
    )
    np.testing.assert_array_equal(frames.as_matrix(frame).toarray(), [[0, 0], [3, 2], [0, np.nan]])
    with pytest.raises(ValueError, match="NaN at row 2, column 'other'"):
        gdfast.fit(frame, [1, 2, 3])
