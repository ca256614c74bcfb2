"""Dask dataframes, whose partitions have unknown lengths and may be regrouped by the optimiser."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import gdfast
from gdfast import loading
from gdfast.losses import SquaredError
from tests.beyond_memory.models import assert_same_model, problem

FEATURES = list("abcdef")


@pytest.fixture(scope="module")
def table():
    X, y = problem()
    table = pd.DataFrame(X, columns=FEATURES).assign(y=y, weight=np.arange(len(y)) % 3)
    table["label"] = np.array(["low", "middle", "high"])[np.digitize(y, [4, 6])]
    return table.assign(a=table.a > 0, b=table.b.round().astype("Int64"))


@pytest.fixture(scope="module")
def parquet(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parquet")
    dd.from_pandas(table, npartitions=6).to_parquet(folder)
    return folder


def in_memory(table, target="y", **options):
    return gdfast.fit(table[FEATURES].to_numpy(float), table[target].to_numpy(), **options)


def test_parquet_files_fit_directly(table, parquet):
    frame = dd.read_parquet(parquet)
    result = gdfast.fit(frame[FEATURES], frame.y, sample_weight=frame.weight)
    assert_same_model(result, in_memory(table, sample_weight=table.weight))
    assert result.n_passes == 3
    predictions = result.predict(frame[FEATURES])
    assert isinstance(predictions, da.Array)
    np.testing.assert_allclose(predictions.compute(), result.predict(table[FEATURES].astype(float)))


def test_text_labels(table, parquet):
    frame, options = dd.read_parquet(parquet), {"loss": "multinomial", "alpha": 0.01}
    result = gdfast.fit(frame[FEATURES], frame.label, **options)
    assert_same_model(result, in_memory(table, "label", **options))


def test_a_filter_that_empties_partitions(table):
    frame = dd.from_pandas(table.sort_values("y", ignore_index=True), npartitions=6)
    frame = frame[frame.y > 5]
    assert_same_model(gdfast.fit(frame[FEATURES], frame.y), in_memory(table[table.y > 5]))


@pytest.mark.parametrize("kind", ["another frame", "array", "in memory"])
def test_y_from_elsewhere_is_paired_by_position(table, parquet, kind):
    y = {
        "another frame": dd.from_pandas(table.y, npartitions=4),
        "array": da.from_array(table.y.to_numpy(), 700),
        "in memory": table.y,
    }[kind]
    assert_same_model(gdfast.fit(dd.read_parquet(parquet)[FEATURES], y), in_memory(table))


@pytest.mark.parametrize("sample_weight", [None, 2.0])
def test_columns_stay_paired_when_the_order_of_rows_is_not_repeatable(table, sample_weight):
    def shuffled(partition):
        return partition.sample(frac=1)

    frame = dd.from_pandas(table, npartitions=3).map_partitions(shuffled).shuffle("weight")
    result = gdfast.fit(frame[FEATURES], frame.y, sample_weight=sample_weight)
    assert_same_model(result, in_memory(table))


def test_a_series_is_one_column_and_float32_stays(table):
    frame = dd.from_pandas(table[["c", "y"]].astype(np.float32), npartitions=3)
    theta = np.ones(1, np.float32)
    expected = gdfast.gradient(frame.c.compute(), frame.y.compute(), theta)
    np.testing.assert_allclose(gdfast.gradient(frame.c, frame.y, theta), expected, strict=True)


def test_bad_columns_and_missing_values_are_named(table):
    frame = dd.from_pandas(table.assign(b=table.b.mask(table.index == 1005)), npartitions=6)
    X, model = frame[FEATURES], gdfast.Ridge().fit(table[FEATURES], table.y)
    for call in (
        lambda: gdfast.fit(X, frame.y),
        lambda: gdfast.fit(X, table.y),
        lambda: gdfast.Lasso().fit(X, frame.y),
        lambda: model.predict(X).compute(),
        lambda: model.score(X, frame.y),
    ):
        with pytest.raises(ValueError, match="in chunk 2: X contains NaN at row 5, column 'b'"):
            call()
    with pytest.raises(ValueError, match="'label'"):
        gdfast.fit(frame[["c", "label"]], frame.y)


@pytest.mark.parametrize("y_is_lazy", [True, False])
def test_sparse_columns_stay_sparse(table, y_is_lazy):
    dummies = pd.get_dummies(table.label, sparse=True).assign(c=table.c)
    frame = dd.from_pandas(dummies.assign(y=table.y), npartitions=3)
    X, y = frame[list(dummies)], frame.y if y_is_lazy else table.y
    assert loading.load(X, y, None, SquaredError(), None, None).rows.sparse_entries == 2
    result, dense = gdfast.fit(X, y, alpha=0.1), dummies.to_numpy(float)
    assert_same_model(result, gdfast.fit(dense, table.y, alpha=0.1))
    np.testing.assert_allclose(result.predict(X).compute(), result.predict(dense))


@pytest.mark.parametrize("function", [lambda y: y > 5, lambda y: y[:, None] > np.array([4, 6])])
@pytest.mark.parametrize("lazy", [dd.from_array, da.from_array])
def test_map_rows(table, lazy, function):
    y = table.y.to_numpy()
    result = loading.map_rows(function, lazy(y, 700))
    np.testing.assert_array_equal(np.asarray(result.compute()), function(y), strict=True)
