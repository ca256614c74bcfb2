"""Changes to the data that must leave an unpenalised fit's predictions alone."""

import numpy as np
import pytest
from scipy import sparse

import gdfast
from tests import reference, tables


@pytest.fixture(params=range(16))
def case(request):
    rng = np.random.default_rng(request.param)
    loss = reference.SMOOTH[request.param % len(reference.SMOOTH)]
    X = tables.correlated(rng, rng.integers(150, 600), rng.integers(1, 12))
    X *= rng.random(X.shape) < 0.7
    y = reference.targets(loss, 0.5 * tables.signal(rng, X), rng)

    def scores(X, y, at=None, **settings):
        return gdfast.fit(X, y, loss=loss, **settings).decision_function(X if at is None else at)

    return rng, X, y, scores


def assert_same(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_rescaling_and_shifting_columns(case):
    rng, X, y, scores = case
    scales = 10 ** rng.uniform(-8, 8, X.shape[1])
    moved = (X + 10 ** rng.uniform(0, 6, X.shape[1])) * scales
    assert_same(scores(moved, y), scores(X, y))
    assert_same(scores(sparse.csr_array(moved), y), scores(X, y))


def test_permuting_rows(case):
    rng, X, y, scores = case
    order = rng.permutation(len(y))
    assert_same(scores(X[order], y[order], at=X), scores(X, y))


def test_repeating_rows_is_weighting_them(case):
    rng, X, y, scores = case
    counts = rng.integers(0, 4, len(y))
    repeated = scores(X.repeat(counts, axis=0), y.repeat(counts), at=X)
    assert_same(scores(X, y, sample_weight=counts * 10 ** rng.uniform(-6, 6)), repeated)


def test_sparse_is_dense(case):
    _, X, y, scores = case
    assert_same(scores(sparse.csr_array(X), y), scores(X, y))


@pytest.mark.parametrize("batch_size", [None, 1, 7])
def test_rows_of_weight_zero_are_as_if_dropped(regression, batch_size):
    X, y = regression
    kept = np.arange(200) % 2 == 0
    settings = {"learning_rate": 0.01, "batch_size": batch_size, "max_iter": 5}
    weighted = gdfast.fit(X, np.where(kept, y, 1e300), sample_weight=1e4 * kept, **settings)
    assert_same(weighted.coef, gdfast.fit(X[kept], y[kept], **settings).coef)


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss": "huber", "alpha": 0.01, "l1_ratio": 0.5},
        *({"learning_rate": 1e-3, "max_iter": 2, "batch_size": size} for size in (None, 1, 500)),
    ],
)
def test_threads_do_not_change_a_bit(form, settings):
    rng = np.random.default_rng(0)
    X = tables.correlated(rng, 80_000, 15)
    y = X.sum(axis=1) + rng.normal(size=len(X))
    one, many = (gdfast.fit(form(X), y, n_jobs=n_jobs, **settings) for n_jobs in (1, 8))
    np.testing.assert_array_equal(one.coef, many.coef)
    np.testing.assert_array_equal(one.history, many.history)
