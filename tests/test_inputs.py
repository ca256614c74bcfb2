"""Data as people hold it gives the clean result; bad data gets an error that names the cause."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
from scipy import sparse

import gdfast
from gdfast import estimators

MODES = [
    {},
    {"learning_rate": 1e-3, "max_iter": 3},
    {"learning_rate": 1e-3, "max_iter": 3, "batch_size": 1},
]
every_mode = pytest.mark.parametrize("mode", MODES, ids=["automatic", "batch", "per sample"])


def read_only(X):
    X = X.astype(float)
    X.flags.writeable = False
    return X


def unaligned(X):
    return np.frombuffer(b"\0" + X.astype(float).tobytes(), float, offset=1).reshape(X.shape)


def repeated_entries(X):
    X = sparse.csr_array(X / 2)
    return sparse.csr_array((X.data.repeat(2), X.indices.repeat(2), X.indptr * 2), X.shape)


def unsorted_entries(X):
    X = sparse.csr_array(X[:, ::-1] * 1.0)
    return sparse.csr_array((X.data, X.shape[1] - 1 - X.indices, X.indptr), X.shape)


FORMS = [
    np.ndarray.tolist,
    lambda X: X.astype(np.uint8),
    lambda X: X.astype(np.float16),
    lambda X: X.astype(">f8"),
    lambda X: X.astype(object),
    lambda X: X.astype(float).repeat(2, axis=1)[:, ::2],
    lambda X: X.astype(float).repeat(2, axis=0)[::2],
    lambda X: X[::-1].astype(float)[::-1],
    lambda X: np.ma.masked_array(X * 1.0),
    lambda X: sparse.csr_matrix(X * 1.0).todense(),
    read_only,
    unaligned,
    repeated_entries,
    unsorted_entries,
    *(getattr(sparse, f"{kind}_array") for kind in ("csc", "coo", "lil", "dok", "bsr")),
]


@every_mode
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_x(form, mode):
    rng = np.random.default_rng(0)
    X, y = rng.integers(0, 4, (50, 3)), rng.normal(size=50)
    clean, result = gdfast.fit(X * 1.0, y, **mode), gdfast.fit(form(X), y, **mode)
    np.testing.assert_allclose(result.coef, clean.coef, rtol=1e-10)
    np.testing.assert_allclose(result.predict(form(X)), clean.predict(X), rtol=1e-10)


def test_booleans_are_zeros_and_ones(regression):
    X, y = regression
    np.testing.assert_array_equal(
        gdfast.fit(X > 0, y > 5).coef, gdfast.fit(1.0 * (X > 0), 1 * (y > 5)).coef
    )


@every_mode
def test_arguments_are_not_modified(regression, mode):
    arguments = [*regression, np.ones(200), np.ones(3), np.ones(1)]
    before = [array.copy() for array in arguments]
    X, y, weights, coef, intercept = arguments
    gdfast.fit(X, y, sample_weight=weights, coef_init=coef, intercept_init=intercept, **mode)
    np.testing.assert_equal(arguments, before)


@every_mode
@pytest.mark.parametrize(("dtype", "order"), [("f8", "C"), ("f8", "F"), ("f4", "C")])
def test_contiguous_data_is_not_copied(dtype, order, mode):
    rng = np.random.default_rng(0)
    X = rng.random(300_000 * 80, dtype).reshape((300_000, 80), order=order)
    y = X[:, 0] + rng.random(len(X), dtype)
    gdfast.fit(X, y, **mode)  # The compiler allocates too.
    tracemalloc.start()
    gdfast.fit(X, y, **mode)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 5


def test_gradient_keeps_float32(regression):
    X, y = (array.astype(np.float32) for array in regression)
    assert gdfast.gradient(X, y, np.ones(3, np.float32)).dtype == np.float32
    assert gdfast.gradient(X, y[:, None], np.ones((3, 1))).shape == (3, 1)


CALLS = [
    *(lambda X, y, mode=mode, **k: gdfast.fit(X, y, **mode, **k) for mode in MODES),
    lambda X, y, **k: gdfast.fit(X, y, optimizer="adam", **k),
    lambda X, y, **k: gdfast.gradient(X, y, np.zeros(3), **k),
]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("loss", ["squared_error", "hinge"])
@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_the_first_bad_row_is_named(call, loss, form, value, word):
    X, y = np.random.default_rng(0).normal(size=(30_000, 3)), np.arange(30_000) % 2.0
    bad_X, bad_y = X.copy(), y.copy()
    bad_X[[7001, 29_999], 1] = bad_y[[7001, 29_999]] = value
    with pytest.raises(ValueError, match=f"X contains {word} at row 7001, column 1"):
        call(form(bad_X), y, loss=loss)
    with pytest.raises(ValueError, match=f"y contains {word} at row 7001"):
        call(form(X), bad_y, loss=loss)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": np.empty((0, 3)), "y": []}, "X has no rows"),
        ({"X": np.empty((200, 0))}, "X has no columns"),
        ({"X": np.ones((200, 2, 2))}, "X must have one or two dimensions"),
        ({"X": [[1, 2], [3]]}, "X must be a rectangular array"),
        ({"X": np.full((200, 3), "1")}, "X must .* text"),
        ({"X": np.full((200, 3), 1j)}, "X must .* complex"),
        ({"X": np.ma.masked_greater(np.arange(200.0), 4)}, "X has a masked value at row 5"),
        ({"X": np.full((200, 3), 1e200)}, "too large"),
        ({"X": np.full((200, 3), 1e-170)}, "too small"),
        ({"y": np.ones(199)}, "X has 200 rows but y has 199"),
        ({"y": None}, "y must"),
        ({"sample_weight": np.ones(3)}, "sample_weight has 3"),
        ({"sample_weight": 4 - np.arange(200)}, "sample_weight must not be negative, but row 5"),
        ({"sample_weight": np.zeros(200)}, "sample_weight must not be zero"),
        ({"sample_weight": np.full(200, np.nan)}, "sample_weight contains NaN at row 0"),
        ({"loss": "l2"}, "unknown loss 'l2'; the names are squared_error"),
        ({"optimizer": "lbfgs"}, "unknown optimizer"),
        ({"device": "tpu"}, "unknown device"),
        ({"learning_rate": 0}, "learning_rate must be finite and positive"),
        ({"learning_rate": np.nan}, "learning_rate"),
        ({"learning_rate": "auto"}, "learning_rate must be a number"),
        ({"alpha": -1}, "alpha"),
        ({"l1_ratio": 2}, "l1_ratio"),
        ({"batch_size": 0}, "batch_size"),
        ({"max_iter": 1.5}, "max_iter"),
        ({"tol": -1}, "tol"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"callback": 3}, "callback"),
        ({"coef_init": np.ones(4)}, r"coef_init must have shape \(3,\)"),
        ({"coef_init": [1, np.nan, 1]}, "coef_init contains NaN"),
        ({"intercept_init": [1, 2]}, "intercept_init must have shape"),
        ({"intercept_init": 1, "fit_intercept": False}, "intercept_init must be zero"),
    ],
)
def test_bad_arguments(regression, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gdfast.fit(**{"X": regression[0], "y": regression[1], **change})


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize(
    ("part", "value"), [("indices", 10**6), ("indices", -1), ("indptr", 10**6), ("indptr", -5)]
)
def test_malformed_sparse_matrices(regression, kind, part, value):
    X = kind(regression[0])
    getattr(X, part)[2] = value
    model = gdfast.fit(*regression)
    for call in (lambda: gdfast.fit(X, regression[1]), lambda: model.predict(X)):
        with pytest.raises(ValueError, match="malformed"):
            call()


def test_predict_checks_its_input(regression):
    model = gdfast.fit(*regression)
    with pytest.raises(ValueError, match="X has 4 columns but the model has 3"):
        model.predict(np.ones((2, 4)))
    with pytest.raises(ValueError, match="NaN at row 1, column 2"):
        model.predict([[1, 2, 3], [1, 2, np.nan]])


def test_requests_past_the_limits_are_refused():
    with pytest.raises(ValueError, match="10000 classes"):
        gdfast.fit(np.ones(20_000), np.arange(20_000), loss="multinomial")
    with pytest.raises(ValueError, match="100,000,000 parameters"):
        gdfast.fit(sparse.csr_array((500, 10**6)), np.arange(500), loss="multinomial")


def too_wide(kind):
    if kind == "dense":
        return np.broadcast_to(np.int8(1), (2, 2**31 - 1))
    X = sparse.coo_array(([1.0, 2.0], ([0, 1], [0, 5])), shape=(2, 2**31 - 1))
    return X.asformat(kind)


def assert_refused_without_memory(call, message="100,000,000 parameters"):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            call()
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["csr", "coo", "dense"])
def test_too_many_columns_are_refused_before_any_allocation(kind):
    X, y = too_wide(kind), np.array([0, 1])
    result = gdfast.fit(np.eye(2), y)
    calls = [
        partial(gdfast.fit, X, y),
        partial(gdfast.gradient, X, y, [1.0]),
        partial(result.predict, X),
        partial(gdfast.SGDRegressor().partial_fit, X, y),
        partial(gdfast.SGDClassifier().partial_fit, X, y, classes=y),
        *(partial(getattr(gdfast, name)().fit, X, y) for name in estimators.__all__),
    ]
    for call in calls:
        assert_refused_without_memory(call)


def test_too_many_outputs_are_refused_before_any_allocation():
    X, y, targets = sparse.eye_array(3, 5 * 10**7, format="csr"), np.arange(3), np.eye(3)
    for call in [
        partial(gdfast.fit, X, targets),
        partial(gdfast.fit, X, y, loss="multinomial"),
        partial(gdfast.LogisticRegression().fit, X, y),
        partial(gdfast.Lasso().fit, X, targets),
        partial(gdfast.Ridge([1, 2, 3]).fit, X, targets),
    ]:
        assert_refused_without_memory(call)
    result = gdfast.fit(targets, y)
    assert_refused_without_memory(partial(result.predict, X), "the model has 3")
