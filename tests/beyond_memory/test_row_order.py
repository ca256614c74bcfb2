"""X, y and the weights from one Dask dataframe, each of them lazy, persisted or computed."""

import itertools

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import gdfast
from gdfast import estimators

FEATURES, COEF = ["a", "b"], [1.0, -2.0]
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.normal(size=(400, 2)), columns=FEATURES)
TABLE = TABLE.assign(y=TABLE @ COEF, weight=RNG.random(400), key=np.arange(400) % 7)
FORMS = {
    "lazy": lambda data: data,
    "persisted": lambda data: data.persist(),
    "computed": lambda data: data.compute(),
    "array": lambda data: data.compute().to_numpy(),
}
LAZY = {"lazy", "persisted"}
MIXES = [mix for mix in itertools.product(FORMS, repeat=2) if LAZY & set(mix)]
SHUFFLES = {
    "shuffle": lambda frame: frame.shuffle("key"),
    "merge": lambda frame: frame.merge(dd.from_dict({"key": range(7)}, 4), on="key"),
    "set_index": lambda frame: frame.set_index("key"),
    "sort_values": lambda frame: frame.sort_values("key"),
}


@pytest.fixture(params=SHUFFLES)
def shuffled(request):
    return SHUFFLES[request.param](dd.from_pandas(TABLE, 4))


@pytest.fixture(params=["from_pandas", "read_csv"])
def in_order(request, tmp_path):
    """The partitions of a CSV file repeat their index, as those of a merge do."""
    frame = dd.from_pandas(TABLE, 4)
    if request.param == "from_pandas":
        return frame
    return dd.read_csv(frame.to_csv(tmp_path, index=False))


def assert_paired(X, y, sample_weight=None):
    model = gdfast.LinearRegression().fit(X, y, sample_weight)
    np.testing.assert_allclose(model.coef_, COEF)
    assert model.score(X, y, sample_weight) == pytest.approx(1)


def test_parts_that_were_shuffled_apart_are_refused(shuffled):
    model = gdfast.Ridge().fit(TABLE[FEATURES], TABLE.y)
    calls = [gdfast.fit, gdfast.Ridge().fit, model.score]
    X, y = (
        {name: form(part) for name, form in FORMS.items()}
        for part in (shuffled[FEATURES], shuffled.y)
    )
    for (X_form, y_form), call in itertools.product(set(MIXES) - {("lazy", "lazy")}, calls):
        with pytest.raises(ValueError, match="X and y cannot be paired"):
            call(X[X_form], y[y_form])


@pytest.mark.parametrize("form", FORMS)
def test_weights_that_were_shuffled_apart_are_refused(shuffled, form):
    held, weights = shuffled[[*FEATURES, "y"]].persist(), FORMS[form](shuffled.weight)
    for fit in (gdfast.fit, gdfast.LogisticRegression(class_weight="balanced").fit):
        with pytest.raises(ValueError, match="X and sample_weight cannot be paired"):
            fit(held[FEATURES], held.y > 0, sample_weight=weights)


def test_a_computed_column_must_equal_the_persisted_one(shuffled):
    held = shuffled.persist()
    reordered = held.y.compute()
    reordered[:] = reordered.to_numpy()[::-1].copy()
    with pytest.raises(ValueError, match="X and y cannot be paired"):
        gdfast.fit(held[FEATURES], reordered)


def test_every_entry_point_refuses(shuffled):
    X, y = shuffled[FEATURES].compute(), shuffled.y > 0
    for call in (
        lambda: gdfast.gradient(X, y, COEF),
        lambda: gdfast.SGDRegressor().partial_fit(X, y),
        lambda: gdfast.SGDClassifier().partial_fit(X, y, classes=[False, True]),
        *(lambda name=name: getattr(gdfast, name)().fit(X, y) for name in estimators.__all__),
    ):
        with pytest.raises(ValueError, match="X and y cannot be paired"):
            call()


def test_parts_of_one_run_of_a_shuffle_are_paired(shuffled):
    assert_paired(shuffled[FEATURES], shuffled.y, shuffled.weight)
    assert_paired(*dask.persist(shuffled[FEATURES], shuffled.y, shuffled.weight))
    held = shuffled.persist()
    assert_paired(held[FEATURES], held.y.values, held.weight.compute())
    assert_paired(held[FEATURES].persist(), held.y.persist())
    assert_paired(held[FEATURES].compute(), held.y)


def test_parts_that_were_never_shuffled_are_paired(in_order):
    for X_form, y_form in MIXES:
        assert_paired(FORMS[X_form](in_order[FEATURES]), FORMS[y_form](in_order.y))
    assert_paired(*dask.persist(in_order[FEATURES], in_order.y))


def test_an_index_without_ties_fixes_the_order():
    frame = dd.from_pandas(TABLE.assign(key=RNG.permutation(400)), 4).set_index("key")
    assert_paired(frame[FEATURES].persist(), frame.y.persist())
