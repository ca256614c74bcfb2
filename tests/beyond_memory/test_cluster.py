"""A real cluster of two worker processes, on loopback."""

import os

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import get_task_stream, wait

import gdfast
from benchmarks.beyond_memory import two_workers
from tests.beyond_memory.models import assert_same_model, problem


@pytest.fixture(scope="module")
def client():
    with two_workers() as client:
        yield client


def generated(n_chunks, length, n_columns):
    """Lazy X and labels, which any worker can make again."""
    rng = da.random.default_rng(0)
    X = rng.standard_normal((n_chunks * length, n_columns), chunks=(length, -1))
    return X, X[:, 0] + rng.standard_normal(len(X), chunks=length) > 0


def persisted(*arrays):
    arrays = dask.persist(*arrays)
    wait(arrays)
    return arrays


def in_memory(X, y, **options):
    return gdfast.fit(*dask.compute(X, y), **options)


@pytest.mark.parametrize("prepare", [lambda *arrays: arrays, persisted], ids=["lazy", "persisted"])
@pytest.mark.parametrize(
    "options",
    [{"loss": "log_loss"}, {"optimizer": "adam", "learning_rate": 0.1, "max_iter": 3, "tol": None}],
)
def test_the_in_memory_model(client, prepare, options):
    X, y = prepare(*generated(5, 3000, 8))
    result = gdfast.fit(X, y, **options, n_jobs=1)
    assert_same_model(result, in_memory(X, y, **options))
    np.testing.assert_allclose(result.predict(X).compute(), result.predict(X.compute()))


def test_parquet_with_weights_in_memory(client, tmp_path):
    X, y = problem()
    dd.from_pandas(pd.DataFrame(X).rename(columns=str).assign(y=y), 3).to_parquet(tmp_path)
    frame, weights = dd.read_parquet(tmp_path), np.arange(len(y)) % 3
    result = gdfast.fit(frame.drop(columns="y"), frame.y, sample_weight=weights)
    assert_same_model(result, gdfast.fit(X, y, sample_weight=weights))


def test_a_loss_that_the_workers_cannot_import(client):
    class Quartic(gdfast.losses.Loss):
        def value(self, z, y):
            return (z - y) ** 4 / 4

        def derivative(self, z, y):
            return (z - y) ** 3

    X, y = generated(2, 100, 3)
    theta = np.ones(3)
    result = gdfast.gradient(X, y, theta, loss=Quartic())
    X, y = dask.compute(X, y)
    np.testing.assert_allclose(result, X.T @ (X @ theta - y) ** 3 / len(y))


def test_the_first_bad_chunk_is_named(client):
    X, y = problem()
    X[[1505, 2100, 2900]] = np.nan
    with pytest.raises(ValueError, match="in chunk 3: X contains NaN at row 5"):
        gdfast.fit(*persisted(da.from_array(X, (500, -1))), y)


def test_only_sums_and_a_sample_leave_the_workers(client):
    X, y = persisted(*generated(16, 10_000, 50))

    def bytes_sent():
        def sent(dask_worker):
            return dask_worker.transfer_outgoing_bytes_total

        return sum(client.run(sent).values())

    before = bytes_sent()
    with get_task_stream(client) as stream:
        result = gdfast.fit(X, y, loss="log_loss")
    assert 2**20 < bytes_sent() - before < X.nbytes / 10
    # One task for each worker in every pass, and in the survey of y.
    assert result.n_passes < len(stream.data) <= 2 * (result.n_passes + 1)


@pytest.mark.parametrize("prepare", [lambda *arrays: arrays, persisted], ids=["lazy", "persisted"])
def test_a_worker_that_dies_during_a_pass_changes_nothing(client, prepare, tmp_path):
    X, y = prepare(*generated(6, 3000, 8))
    fuse = tmp_path / "fuse"

    def light(state):
        if state.epoch == 1:
            fuse.touch()

    def die_once(labels):
        try:
            fuse.rename(tmp_path / str(os.getpid()))
        except FileNotFoundError:
            return labels
        os._exit(1)

    client.wait_for_workers(2)
    fatal = y.map_blocks(die_once, meta=y._meta)
    result = gdfast.fit(X, fatal, loss="log_loss", callback=light)
    (victim,) = (int(path.name) for path in tmp_path.iterdir())
    assert victim not in client.run(os.getpid, on_error="ignore").values()
    assert_same_model(result, gdfast.fit(X, y, loss="log_loss"), 1e-10)
    assert_same_model(result, in_memory(X, y, loss="log_loss"))


def test_rows_are_paired_only_from_one_run_of_a_merge(client):
    X, _ = problem(m=600)
    table = pd.DataFrame({"x": X[:, 0], "y": 2 * X[:, 0], "key": np.arange(600) % 7})
    frame = dd.from_pandas(table, 4).merge(dd.from_dict({"key": range(7)}, 4), on="key")
    held = frame.persist()
    for X, y in [(frame[["x"]], frame.y), (held[["x"]], held.y.compute())]:
        np.testing.assert_allclose(gdfast.fit(X, y).coef, 2)
    for X, y in [(frame[["x"]].compute(), frame.y), (frame[["x"]].persist(), frame.y.persist())]:
        with pytest.raises(ValueError, match="X and y cannot be paired"):
            gdfast.fit(X, y)
