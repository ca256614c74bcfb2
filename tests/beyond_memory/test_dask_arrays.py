"""Dask arrays on the threaded scheduler give the in-memory model, however they are cut."""

import collections
import threading
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
from scipy import sparse

import gdfast
from gdfast.backends import threads
from gdfast.loading import dask as dask_loading
from tests import reference, tables
from tests.beyond_memory.models import assert_same_model, problem


def unknown(array, chunks):
    lazy = da.from_array(array, (chunks, *array.shape[1:]))
    return lazy[da.ones(len(array), chunks=chunks, dtype=bool)]


def sparse_chunks(X, chunks, kind=sparse.csr_array):
    return da.from_array(X, chunks).map_blocks(kind, meta=kind((0, 0)))


UNEVEN = (0, 1, 1700, 0, 1299, 0)
CUTS = {
    "one chunk": lambda X, y: (da.from_array(X, -1), da.from_array(y, -1)),
    "many chunks": lambda X, y: (da.from_array(X, (40, -1)), da.from_array(y, 40)),
    "uneven and empty": lambda X, y: (da.from_array(X, (UNEVEN, -1)), da.from_array(y, (UNEVEN,))),
    "cut differently": lambda X, y: (da.from_array(X, (UNEVEN, -1)), da.from_array(y, 700)),
    "unknown sizes": lambda X, y: (unknown(X, 1000), unknown(y, 1400)),
    "split columns": lambda X, y: (da.from_array(X, (800, 4)), da.from_array(y, 800)),
    "y in memory": lambda X, y: (da.from_array(X, (UNEVEN, -1)), y),
    "X in memory": lambda X, y: (X, da.from_array(y, 800)),
    "sparse": lambda X, y: (sparse_chunks(X, (UNEVEN, -1)), y),
    "sparse, split columns": lambda X, y: (sparse_chunks(X, (800, 4), sparse.csc_matrix), y),
}


@pytest.mark.parametrize("loss", ["squared_error", "log_loss", "multinomial"])
@pytest.mark.parametrize("cut", CUTS)
def test_any_cut_gives_the_in_memory_model(cut, loss):
    X, y = problem(loss)
    order = np.argsort(y)  # Most chunks then hold one class only.
    X, y = X[order], y[order]
    lazy_X, lazy_y = CUTS[cut](X, y)
    result, expected = gdfast.fit(lazy_X, lazy_y, loss=loss), gdfast.fit(X, y, loss=loss)
    assert_same_model(result, expected)
    np.testing.assert_allclose(np.asarray(result.predict(lazy_X)), result.predict(X))


def test_chunks_from_the_sparse_package():
    COO = pytest.importorskip("sparse").COO
    X, y = problem()
    lazy = da.from_array(X, (800, -1)).map_blocks(COO)
    assert_same_model(gdfast.fit(lazy, y), gdfast.fit(X, y))


@pytest.mark.parametrize("table", [tables.raw_units, tables.rare_dummies, tables.far_out_rows])
@pytest.mark.parametrize("loss", ["squared_error", "log_loss"])
def test_awkward_data_larger_than_the_sample(table, loss):
    X, y = problem(loss, 40_000, 30, table)
    options = {"loss": loss, "alpha": 1e-6}
    result = gdfast.fit(da.from_array(X, (9000, -1)), y, **options)
    assert result.converged
    assert result.objective == pytest.approx(gdfast.fit(X, y, **options).objective, rel=1e-8)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"loss": "poisson"}, 1e-4),
        ({"loss": "huber", "fit_intercept": False}, 1e-4),
        ({"alpha": 0.3, "l1_ratio": 1.0}, 1e-4),
        ({"loss": "quantile"}, 3e-2),
    ],
)
def test_other_losses_and_penalties(options, tolerance):
    X, y = problem(options.get("loss", "squared_error"))
    result, expected = (gdfast.fit(x, y, **options) for x in (da.from_array(X, (800, -1)), X))
    assert_same_model(result, expected, tolerance)
    np.testing.assert_array_equal(result.coef == 0, expected.coef == 0)


@pytest.mark.parametrize("tied", [False, True])
def test_quantiles_are_exact(tied):
    X, y = problem("quantile", m=40_000)
    y = np.maximum(y - np.quantile(y, 0.7), 0) if tied else y
    result = gdfast.fit(da.from_array(X, chunks=(7000, -1)), y, loss="quantile")
    assert_same_model(result, gdfast.fit(X, y, loss="quantile"))


def test_a_level_without_events_is_named():
    X, y = problem("poisson", m=20_000)
    X[:, 2] = np.arange(20_000) % 500 == 0
    with pytest.warns(gdfast.ConvergenceWarning, match="no finite optimum exists for column 2:"):
        result = gdfast.fit(da.from_array(X, chunks=(7000, -1)), y * (X[:, 2] == 0), loss="poisson")
    kept = X[:, 2] == 0
    best = reference.optimum("poisson", X[kept], y[kept])
    assert result.objective == pytest.approx(best * kept.mean(), rel=1e-8)


def test_more_columns_than_rows_with_l1():
    X, y = problem(m=200, n=400)
    options = {"alpha": 0.1, "l1_ratio": 0.9}
    result = gdfast.fit(da.from_array(X, (70, -1)), y, **options)
    assert_same_model(result, gdfast.fit(X, y, **options), 1e-3)


@pytest.mark.parametrize("lazy", [np.asarray, lambda w: da.from_array(w, 450)])
def test_weights_that_silence_whole_chunks(lazy):
    X, y = problem("log_loss")
    weights = np.random.default_rng(1).exponential(size=len(y)) * (np.arange(len(y)) % 1500 > 900)
    result = gdfast.fit(
        da.from_array(X, (500, -1)), y, loss="log_loss", sample_weight=lazy(weights)
    )
    assert_same_model(result, gdfast.fit(X, y, loss="log_loss", sample_weight=weights))


@pytest.mark.parametrize(
    ("loss", "labels"),
    [("log_loss", [False, True]), ("log_loss", [-1, 1]), ("multinomial", ["b", "c", "a"])],
)
def test_labels_keep_their_coding(loss, labels):
    X, codes = problem(loss)
    y, lazy = np.array(labels)[codes.astype(int)], da.from_array(X, (800, -1))
    result = gdfast.fit(lazy, da.from_array(y, 800), loss=loss)
    assert_same_model(result, gdfast.fit(X, y, loss=loss))
    for predict in (result.predict, result.predict_proba):
        predictions, expected = predict(lazy), predict(X)
        assert (predictions.shape, predictions.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_array_equal(predictions.compute(), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_gradient_with_several_targets(dtype):
    X, y = problem()
    X, Y, theta = X.astype(dtype), np.column_stack([y, -y]), np.ones((2, 6), np.float32)
    result = gdfast.gradient(da.from_array(X, 4 * 200), da.from_array(Y, (999, 1)), theta)
    np.testing.assert_allclose(result, gdfast.gradient(X, Y, theta), rtol=1e-6, strict=True)


@pytest.mark.parametrize("optimizer", ["gd", "momentum", "nesterov", "adagrad", "rmsprop", "adam"])
def test_batch_descent_takes_the_same_steps(optimizer):
    X, y = problem()
    options = {"optimizer": optimizer, "learning_rate": 0.01, "max_iter": 8, "tol": None}
    result, expected = (gdfast.fit(x, y, **options) for x in (da.from_array(X, (800, -1)), X))
    np.testing.assert_allclose(result.history, expected.history, rtol=1e-12)
    assert_same_model(result, expected, 1e-10)


def test_divergence_suggests_a_stable_step():
    X, y = problem()
    lazy = da.from_array(X, (1500, -1))
    with pytest.raises(gdfast.DivergenceError) as caught:
        gdfast.fit(lazy, y, learning_rate=10.0)
    step = caught.value.stable_step
    assert (np.diff(gdfast.fit(X, y, learning_rate=step, max_iter=9, tol=None).history) < 0).all()


@pytest.mark.parametrize(
    "options", [{"batch_size": 1, "learning_rate": 0.1}, {"batch_size": 32}, {"loss": "perceptron"}]
)
def test_small_batches_are_refused_with_the_reason(options):
    X, y = problem("log_loss")
    with pytest.raises(ValueError, match="do not run on Dask input: each step waits"):
        gdfast.fit(da.from_array(X, (1500, -1)), y, **options)


@pytest.mark.parametrize(
    ("name", "value", "options", "message"),
    [
        ("X", np.nan, {}, "in chunk 2: X contains NaN at row 5, column 0"),
        ("X", np.inf, {"learning_rate": 0.01}, "in chunk 2: X contains infinity at row 5"),
        ("y", np.nan, {}, "in chunk 2: y contains NaN at row 5"),
        ("y", -3, {"loss": "poisson"}, "in chunk 2: y must be .* row 5 holds -3"),
        ("y", 0.5, {"loss": "multinomial"}, "in chunk 2: y must hold class labels"),
        ("sample_weight", -1, {}, "in chunk 2: sample_weight must not be negative"),
    ],
)
def test_the_first_bad_chunk_is_named(name, value, options, message):
    X, y = problem("log_loss")
    data = {"X": X, "y": y, "sample_weight": np.ones(len(y))}
    data[name][[1005, 2900]] = value
    with pytest.raises(ValueError, match=message):
        gdfast.fit(**{key: da.from_array(data[key], 500) for key in data}, **options)


def test_predictions_are_lazy_and_name_a_bad_chunk():
    X, y = problem()
    result = gdfast.fit(X, y)
    X[1005] = np.nan
    predictions = result.predict(da.from_array(X, 500))
    with pytest.raises(ValueError, match="in chunk 2: X contains NaN at row 5"):
        predictions.compute()
    with pytest.raises(ValueError, match="X has 5 columns but the model has 6"):
        result.predict(da.from_array(X[:, 1:], 500))


@pytest.mark.parametrize(
    ("X", "y", "options", "message"),
    [
        (da.ones((4, 2)), da.ones(5), {}, "X has 4 rows but y has 5"),
        (da.ones((4, 2, 2)), da.ones(4), {}, "one or two dimensions"),
        (da.ones((4, 2))[da.zeros(4) > 0], [], {}, "X has no rows"),
        (da.ones((4, 2)), da.ones(4), {"sample_weight": 0}, "must not be zero for every row"),
        (da.ones((4, 2)), da.ones(4), {"loss": "multinomial"}, "classes, not 1"),
        (
            da.ones((4, 2), chunks=2),
            [0, 1, -1, 1],
            {"loss": "hinge"},
            "chunk 1 holds -1 and chunk 0",
        ),
        (da.ones((4, 2)).map_blocks(np.tile, 2, dtype=float), [1] * 4, {}, "in chunk 0: X and y"),
    ],
)
def test_input_that_is_wrong_as_a_whole(X, y, options, message):
    with pytest.raises(ValueError, match=message):
        gdfast.fit(X, y, **options)


def test_unique_is_sorted_and_bounded():
    labels = da.from_array(np.array(["b", "b", "a", "c"]), ((2, 0, 2),))
    assert dask_loading.unique(labels).tolist() == ["a", "b", "c"]
    with pytest.raises(ValueError, match="10000 classes"):
        dask_loading.unique(da.arange(12_000, chunks=4000))


def test_tall_chunks_of_single_columns_are_not_joined_whole():
    X = da.zeros((10**8, 10), chunks=(-1, 1))
    predictions = gdfast.fit(*problem(n=10)).predict(X)
    assert max(predictions.chunks[0]) * 10 * 8 <= 256 << 20


@pytest.mark.parametrize(("loss", "most"), [("squared_error", 2), ("log_loss", 7)])
def test_lazy_chunks_are_made_once_a_pass_in_few_passes(loss, most):
    X, y = problem(loss, 200_000, 20)
    reads = []

    def read(block, block_id=None):
        reads.append(block_id)
        return block

    lazy = da.from_array(X, (25_000, -1), name=False).map_blocks(read, meta=X[:0])
    result = gdfast.fit(lazy, y, loss=loss)
    assert set(collections.Counter(reads).values()) == {result.n_passes}
    assert result.n_passes <= most
    assert result.objective == pytest.approx(reference.optimum(loss, X, y), rel=1e-8)


def test_tasks_start_no_threads_of_their_own(monkeypatch):
    X, y = problem(m=200_000, n=20)
    callers, pool = set(), threads._pool
    monkeypatch.setattr(threads, "_pool", lambda: callers.add(threading.current_thread()) or pool())
    lazy = da.from_array(X, (100_000, -1), name=False)
    gdfast.fit(lazy, y).predict(lazy).compute()
    assert callers <= {threading.current_thread()}


def test_the_result_does_not_depend_on_the_threads():
    X, y = problem("log_loss")
    lazy = da.from_array(X, (300, -1))
    with dask.config.set(scheduler="synchronous"):
        expected = gdfast.fit(lazy, y, loss="log_loss")
    np.testing.assert_array_equal(
        gdfast.fit(lazy, y, loss="log_loss", n_jobs=2).coef, expected.coef
    )


def test_a_chunk_that_starts_at_an_odd_byte_is_read_in_place():
    X, y = problem(m=20_000, n=50)
    received = np.frombuffer(b" " + X.tobytes(), offset=1).reshape(X.shape)
    lazy, theta = da.zeros(X.shape).map_blocks(lambda _: received, meta=X[:0]), np.ones(50)
    lazy = lazy.persist()
    expected = gdfast.gradient(X, y, theta)
    tracemalloc.start()
    np.testing.assert_allclose(gdfast.gradient(lazy, y, theta), expected)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 2
