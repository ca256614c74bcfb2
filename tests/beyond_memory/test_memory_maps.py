"""Mapped files of any type and layout give the in-memory model, and are never copied whole."""

import tracemalloc

import numpy as np
import pytest

import gdfast
from gdfast.backends import streamed
from tests.beyond_memory.models import assert_same_model, problem

LAYOUTS = {
    "float64": (lambda X: X, lambda file: file),
    "by column": (np.asfortranarray, lambda file: file),
    "all but the last column": (lambda X: np.c_[X, X[:, 0]], lambda file: file[:, :-1]),
    "int16": (lambda X: X.astype(np.int16), lambda file: file),
    "float16 by column": (lambda X: X.astype(np.float16, order="F"), lambda file: file),
    "byte-swapped": (lambda X: X.astype(X.dtype.newbyteorder()), lambda file: file),
    "every other column": (lambda X: X.repeat(2, axis=1), lambda file: file[:, ::2]),
    "backwards": (lambda X: X[::-1].astype(np.float32), lambda file: np.asarray(file)[::-1]),
}
METHODS = {
    "automatic": {},
    "batch": {"learning_rate": 1e-3},
    "per-sample": {"learning_rate": 1e-4, "batch_size": 1, "alpha": 0.01, "l1_ratio": 0.5},
    "in order": {"learning_rate": 1e-4, "batch_size": 7, "shuffle": False},
    "adam": {"optimizer": "adam", "batch_size": 64},
}


@pytest.fixture
def mapped(tmp_path):
    def save_and_map(array, name="X"):
        np.save(tmp_path / name, array)
        return np.load(tmp_path / f"{name}.npy", mmap_mode="r")

    return save_and_map


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(streamed, "_PIECE_BYTES", 20_000)


def options_for(method):
    return METHODS[method] | ({} if method == "automatic" else {"max_iter": 2, "tol": None})


@pytest.fixture(scope="module")
def large():
    return problem("log_loss", 40_000, 100)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_layout_is_copied_whole(mapped, monkeypatch, large, layout):
    monkeypatch.setattr(streamed, "_PIECE_BYTES", 400_000)
    store, view = LAYOUTS[layout]
    X, y = view(mapped(store(large[0]))), mapped(large[1].astype(np.int8), "y")
    expected = gdfast.fit(np.array(X), y, loss="log_loss")
    assert_same_model(gdfast.fit(X, y, loss="log_loss"), expected, 1e-3)

    def use():
        gdfast.fit(X, y, **options_for("batch")).predict(X)

    use()  # Compiling takes memory too.
    tracemalloc.start()
    use()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.size


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_converted_files_take_the_steps_that_memory_does(mapped, small_pieces, method, weighted):
    X, y = problem()
    X, options = X.astype(np.int16), options_for(method)
    options["sample_weight"] = (
        np.arange(len(y)) % 5 * np.linspace(0, 1, len(y)) if weighted else None
    )
    result, expected = gdfast.fit(mapped(X), y, **options), gdfast.fit(X, y, **options)
    assert_same_model(result, expected, 1e-9)
    np.testing.assert_allclose(result.history, expected.history, rtol=1e-9)
    np.testing.assert_allclose(result.predict(mapped(X, "again")), result.predict(X))


def test_a_schedule_counts_on_across_pieces(mapped, small_pieces):
    X, y = problem()
    X, schedule = X.astype(np.int16), gdfast.schedules.Cosine(1e-3, 3)
    options = {"learning_rate": schedule, "batch_size": 10, "max_iter": 3, "tol": None}
    assert_same_model(gdfast.fit(mapped(X), y, **options), gdfast.fit(X, y, **options), 1e-9)


def test_a_bad_value_is_named_by_its_row_in_the_file(mapped, small_pieces):
    X, y = problem()
    model = gdfast.fit(X, y)
    X[2500, 3] = np.nan
    X = mapped(X.astype(np.float16))
    for call in (lambda: gdfast.fit(X, y), lambda: model.predict(X)):
        with pytest.raises(ValueError, match="NaN at row 2500, column 3"):
            call()


@pytest.mark.parametrize(
    ("X", "message"),
    [(np.ones((4, 2, 2), int), "two dimensions"), (np.ones((4, 2), complex), "real numbers")],
)
def test_files_that_hold_no_matrix_are_refused(mapped, X, message):
    with pytest.raises(ValueError, match=message):
        gdfast.fit(mapped(X), np.ones(4))
