"""Class labels that are missing, masked or continuous are refused by row, wherever they enter."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import gdfast
from gdfast import LogisticRegression, SGDClassifier

X = np.arange(8.0)[:, None]
FLAGS = np.array([False, True, False, False, True, False, True, True])
WORDS = np.where(FLAGS, "yes", "no")
BAD = np.isin(np.arange(8), [5, 7])


def with_bad_rows(labels, value):
    return [value if bad else label for label, bad in zip(labels.tolist(), BAD, strict=True)]


MISSING = {
    "booleans with NaN": pd.Series(FLAGS).where(~BAD),
    "nullable booleans": pd.Series(FLAGS, dtype="boolean").where(~BAD),
    "nullable integers": pd.Series(FLAGS * 1, dtype="Int64").where(~BAD),
    "masked": np.ma.masked_array(FLAGS * 1, BAD),
    "polars": pl.Series(with_bad_rows(FLAGS, None)),
    "arrow": pa.chunked_array([with_bad_rows(FLAGS, None)]),
    "continuous objects": np.array(with_bad_rows(FLAGS * 1, 0.25), object),
    "infinite objects": np.array(with_bad_rows(FLAGS * 1, np.inf), object),
}
OTHERS = {
    "text": pd.Series(WORDS).where(~BAD),
    "categories": pd.Series(WORDS, dtype="category").where(~BAD),
    "polars categories": pl.Series(with_bad_rows(WORDS, None), dtype=pl.Categorical),
    "arrow dictionary": pa.chunked_array([with_bad_rows(WORDS, None)]).dictionary_encode(),
    "arrow array": pa.array(with_bad_rows(WORDS, None)).dictionary_encode(),
    "arrow table": pa.table({"y": pa.array(with_bad_rows(WORDS, None)).dictionary_encode()}),
    "a list of text with NaN": with_bad_rows(WORDS, np.nan),
    "a list of text with numbers": with_bad_rows(WORDS, 3),
    "NumPy text": np.array(with_bad_rows(WORDS, None), np.dtypes.StringDType(na_object=None)),
    "dates": np.array(with_bad_rows(FLAGS * 1, "NaT"), "datetime64[D]"),
}
EVERY = MISSING | OTHERS
LAZY_X = da.from_array(X, 8)


@pytest.mark.filterwarnings("ignore:A column-vector y")
@pytest.mark.parametrize("y", EVERY.values(), ids=EVERY)
def test_the_first_bad_label_is_named(y):
    model = LogisticRegression()
    model.coef_, model.intercept_, model.classes_ = np.ones((1, 1)), np.zeros(1), np.arange(2)
    for call in (
        lambda: gdfast.fit(X, y, loss="multinomial"),
        lambda: LogisticRegression().fit(X, y),
        lambda: LogisticRegression().fit(LAZY_X, y),
        lambda: SGDClassifier().fit(X, y),
        lambda: SGDClassifier().partial_fit(X, y, classes=[0, 1]),
        lambda: model.score(X, y),
    ):
        with pytest.raises(ValueError, match=r"^y .*row 5"):
            call()
    with pytest.raises(ValueError, match=r"^classes .*row 5"):
        SGDClassifier().partial_fit(X, FLAGS, classes=y)


@pytest.mark.parametrize("y", MISSING.values(), ids=MISSING)
@pytest.mark.parametrize("X", [X, LAZY_X], ids=["in memory", "lazy"])
def test_binary_losses_name_it_too(X, y):
    with pytest.raises(ValueError, match=r"y .*row 5"):
        gdfast.fit(X, y, loss="log_loss")


@pytest.mark.parametrize(
    "y",
    [
        dd.from_pandas(MISSING["nullable booleans"], 2),
        dd.from_pandas(OTHERS["text"], 2),
        da.from_array(MISSING["masked"], 4),
        da.from_array(MISSING["continuous objects"], 4),
    ],
    ids=["nullable booleans", "text", "masked", "continuous objects"],
)
def test_lazy_labels(y):
    lazy_X, model = da.from_array(X, 4), LogisticRegression().fit(X, FLAGS)
    for call in (model.fit, model.score, lambda *data: gdfast.fit(*data, loss="multinomial")):
        with pytest.raises(ValueError, match=r"in chunk 1: y .*row 1"):
            call(lazy_X, y)


@pytest.mark.parametrize("clean", [FLAGS, FLAGS * 3, FLAGS * 2.0], ids=lambda y: y.dtype.name)
def test_numbers_held_as_objects_are_numbers(clean):
    y = clean.astype(object)
    model, expected = LogisticRegression().fit(X, y), LogisticRegression().fit(X, clean)
    np.testing.assert_array_equal(model.predict(X), expected.predict(X), strict=True)
    assert model.score(X, y) == expected.score(X, clean)


@pytest.mark.parametrize("series", [pd.Series, pl.Series, pa.array])
def test_text_in_a_series(series):
    model = LogisticRegression().fit(X, series(WORDS.tolist()))
    assert model.classes_.tolist() == ["no", "yes"]
    np.testing.assert_array_equal(model.coef_, LogisticRegression().fit(X, FLAGS).coef_)


def test_a_label_outside_the_classes_is_named():
    with pytest.raises(ValueError, match="row 5 of y holds 2, which is not among the classes"):
        SGDClassifier().partial_fit(X, with_bad_rows(FLAGS * 1, 2), classes=[0, 1])


def test_a_regressors_score_does_not_ignore_a_mask():
    with pytest.raises(ValueError, match="y has a masked value at row 5"):
        gdfast.Ridge().fit(X, FLAGS).score(X, MISSING["masked"])
