"""Every CPU kernel against NumPy, on sizes that leave remainders."""

import itertools
import math

import numba
import numpy as np
import pytest
from scipy import sparse, stats

import gdfast
from gdfast import loading, losses
from gdfast.backends import MomentsRequest
from gdfast.kernels.shuffle import draw_round_keys, fill_order
from gdfast.kernels.sparse import MALFORMED, REPEATED_COLUMN, SOUND, Csr, inspect_rows
from tests import reference


def wide_indices(X):
    X = sparse.csr_array(X)
    return sparse.csr_array(
        (X.data, X.indices.astype(np.int64), X.indptr.astype(np.int64)), X.shape
    )


LAYOUTS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "C32": lambda X: X.astype(np.float32),
    "F32": lambda X: np.asfortranarray(X, np.float32),
    "row gaps": lambda X: np.hstack([X, np.full_like(X, np.nan)])[:, : X.shape[1]],
    "column gaps": lambda X: np.asfortranarray(np.vstack([X, np.full_like(X, np.nan)]))[: len(X)],
    "CSR": sparse.csr_matrix,
    "CSR64": wide_indices,
}
SHAPES = [
    *itertools.product([1, 2, 3, 5, 7, 130], [1, 2, 3, 4, 7, 8, 9, 16, 17, 24, 25]),
    (1030, 31),
    (9001, 70),
]
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def case(m, n, n_targets=1):
    """Values that float32 holds exactly, a third of them zero."""
    rng = np.random.default_rng(m * n)
    X = rng.integers(-64, 65, (m, n)) / 32 * (rng.random((m, n)) < 0.67)
    weights = np.append(1.0, rng.integers(0, 4, m - 1))
    return X, rng.normal(size=(m, n_targets)), weights, rng.normal(size=(n_targets, n + 1)) / n


@every_layout
def test_fused_pass_and_scores(layout):
    for (m, n), n_targets in itertools.product(SHAPES, [1, 3]):
        X, y, some_weights, theta = case(m, n, n_targets)
        for weights in (None, some_weights):
            rows = loading.load(layout(X), y, weights, losses.Huber(), None, None).rows
            sums = rows.sums(losses.Huber(), theta)
            value, gradient = reference.mean_loss_and_gradient("huber", X, y, theta, weights)
            assert sums.loss / rows.weights.total == pytest.approx(value, rel=1e-12)
            np.testing.assert_allclose(sums.gradient / rows.weights.total, gradient, atol=1e-13)
        expected = X @ theta[:, :-1].T + theta[:, -1]
        np.testing.assert_allclose(loading.scores(layout(X), theta), expected, atol=1e-13)


@pytest.mark.parametrize("name", ["C", "F32", "row gaps", "CSR"])
def test_many_outputs_as_a_matrix_product(name):
    for (m, n), k in itertools.product([(1, 1), (7, 9), (130, 16), (531, 263)], [4, 7, 29]):
        X, y, weights, theta = case(m, n, k)
        rows = loading.load(LAYOUTS[name](X), y, weights, losses.Huber(), None, None).rows
        value, gradient = reference.mean_loss_and_gradient("huber", X, y, theta, weights)
        for coarse, error in [(False, 1e-13), (True, 1e-5 if name == "F32" else 1e-13)]:
            sums = rows.sums(losses.Huber(), theta, coarse=coarse)
            assert sums.loss / rows.weights.total == pytest.approx(value, rel=10 * error)
            np.testing.assert_allclose(sums.gradient / rows.weights.total, gradient, atol=error)
        np.testing.assert_allclose(
            rows.product(theta).T, X @ theta[:, :-1].T + theta[:, -1], atol=1e-13
        )


def test_mini_batches_with_many_outputs():
    X, y, weights, theta = case(531, 19, 7)
    assert_epochs_match(np.asarray, X, y, weights, theta, 50)


@every_layout
def test_moments(layout):
    for m, n in SHAPES:
        X, y, weights, theta = case(m, n)
        center = np.arange(n) % 2 * 0.5
        rows = loading.load(layout(X), abs(y), weights, losses.Poisson(), None, None).rows
        h = weights * (np.exp(X @ theta[0, :-1] + theta[0, -1]) + 0.25)
        centered = X - center
        gram = centered.T @ (h[:, None] * centered)
        for full in (True, False):
            request = MomentsRequest(center, full, damping=0.25)
            (first,), (second,) = rows.sums(losses.Poisson(), theta, request).moments
            np.testing.assert_allclose(first, [*(h @ centered), h.sum()], rtol=1e-11, atol=1e-10)
            found, expected = (
                (np.tril(second), np.tril(gram)) if full else (second, gram.diagonal())
            )
            np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-10)


def numpy_epoch(X, y, weights, theta, order, batch_size, rate, alpha):
    """One epoch of plain descent on the squared error. Returns the running objective."""
    weights, total = weights / weights[weights > 0].mean(), 0.0
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        error = X[batch] @ theta[:, :-1].T + theta[:, -1] - y[batch]
        slopes = weights[batch, None] * error / len(batch)
        total += len(batch) * ((slopes * error).sum() + alpha * (theta[:, :-1] ** 2).sum()) / 2
        theta[:, :-1] -= rate * (slopes.T @ X[batch] + alpha * theta[:, :-1])
        theta[:, -1] -= rate * slopes.sum(axis=0)
    return total / len(order)


def orders(n_rows, n_epochs, seed):
    order = np.empty((n_epochs, n_rows), np.int64)
    fill_order(draw_round_keys(np.random.default_rng(seed), n_rows, n_epochs), n_rows, 0, order)
    return order


def assert_epochs_match(layout, X, y, weights, theta, batch_size):
    rate, kept = 0.2 / (X.shape[1] + 1), np.flatnonzero(weights)
    settings = {"batch_size": batch_size, "sample_weight": weights, "alpha": 0.3, "random_state": 7}
    start = {"coef_init": theta[:, :-1], "intercept_init": theta[:, -1]}
    result = gdfast.fit(layout(X), y, learning_rate=rate, max_iter=2, **settings, **start)
    history = [
        numpy_epoch(X, y, weights, theta, kept[order], batch_size, rate, 0.3)
        for order in orders(len(kept), 2, 7)
    ]
    np.testing.assert_allclose(reference.parameters(result), theta, atol=1e-11)
    np.testing.assert_allclose(result.history, history, rtol=1e-9)


@every_layout
@pytest.mark.parametrize("batch_size", [1, 3, 50])
def test_short_epochs(layout, batch_size):
    for (m, n), n_targets in itertools.product(SHAPES[:-1], [1, 2]):
        assert_epochs_match(layout, *case(m, n, n_targets), batch_size)


@pytest.mark.parametrize("layout", ["C", "F", "CSR"])
@pytest.mark.parametrize(
    ("m", "n", "batch_size"),
    [(25_000, 19, 1), (9001, 170, 1), (70_000, 9, 30), (9001, 170, 70), (40_000, 201, 37_000)],
)
def test_long_epochs_in_stretches_and_on_threads(layout, m, n, batch_size, monkeypatch):
    monkeypatch.setattr("gdfast.backends.host_epochs._STRETCH_CYCLES", 5e5)
    X, y, weights, theta = case(m, n)
    assert_epochs_match(LAYOUTS[layout], X, y, weights + (m == 40_000), theta, batch_size)


def test_sparse_mini_batches_that_touch_few_columns():
    X, y, weights, theta = case(200, 300)
    X *= np.random.default_rng(0).random(X.shape) < 0.02
    assert_epochs_match(sparse.csr_array, X, y, weights, theta, 8)


@pytest.mark.parametrize("n_rows", [1, 2, 3, 10, 16, 17, 1000, 70_001])
def test_an_order_visits_every_row_once(n_rows):
    np.testing.assert_array_equal(np.sort(orders(n_rows, 3, 0)), [np.arange(n_rows)] * 3)


def test_orders_look_uniform():
    _, counts = np.unique(orders(5, 24_000, 0), axis=0, return_counts=True)
    assert len(counts) == math.factorial(5)
    assert stats.chisquare(counts).pvalue > 1e-3
    (long,) = orders(100_000, 1, 0)
    for lag in (1, 2, 318):  # 318 is the side of the grid.
        pairs = np.histogram2d(long[lag:], long[:-lag], bins=20)[0]
        assert stats.chisquare(pairs.ravel()).pvalue > 1e-3


@pytest.mark.parametrize(
    ("name", "points"),
    [
        ("exp", [*np.linspace(-700, 709.7, 2001), 1e-20, 0, -800, 800, np.inf, -np.inf, np.nan]),
        (
            "log",
            [*np.logspace(-320, 308, 2001), *np.linspace(0.5, 2, 99), 1, 0, -1, np.inf, np.nan],
        ),
        ("log1p", [*np.logspace(-300, 10, 2001), *np.linspace(-0.99, 2, 99), 0, -1, np.nan]),
    ],
)
def test_elementary_functions(name, points):
    function = getattr(losses, name)
    compiled = numba.njit(lambda x: function(x))
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(np.array(points, float))
    np.testing.assert_allclose([compiled(float(x)) for x in points], expected, rtol=1e-15)


def test_float32_sums_stay_accurate_over_ten_million_rows():
    X = np.full((10_000_000, 2), 0.1, np.float32)
    gradient = gdfast.gradient(X, np.ones(len(X), np.float32), np.zeros(2))
    assert gradient == pytest.approx(-float(X[0, 0]), rel=1e-10)


@pytest.mark.skipif(not numba.config.BOUNDSCHECK, reason="needs NUMBA_BOUNDSCHECK=1")
def test_vector_loads_are_bounds_checked():
    from gdfast.jit.simd import load, sum_lanes

    with pytest.raises(IndexError):
        numba.njit(lambda array: sum_lanes(load(array, 3)))(np.zeros(6))


def test_inspection_finds_one_changed_index_anywhere():
    rng, seen = np.random.default_rng(0), set()
    for _ in range(500):
        X = sparse.csr_array(rng.random((rng.choice([3, 600]), 6)) < rng.uniform(0.1, 0.9))
        indices = X.indices.copy()
        if X.nnz:
            indices[rng.integers(X.nnz)] = rng.integers(-1, 7)
        expected = SOUND
        if ((indices < 0) | (indices > 5)).any():
            expected = MALFORMED
        elif any(len(set(row)) < len(row) for row in np.split(indices, X.indptr[1:-1])):
            expected = REPEATED_COLUMN
        layout = Csr(np.ones(X.nnz), indices, X.indptr, 6)
        assert inspect_rows(layout, 0, X.shape[0], np.full(6, -1)) == expected
        seen.add(expected)
    assert seen == {SOUND, REPEATED_COLUMN, MALFORMED}


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_streams_treat_every_class_alike(layout):
    for n in (*range(1, 10), *range(1025, 1033)):
        X, labels = layout(case(45, n)[0]), np.arange(45) % 3
        forward, backward = (
            gdfast.SGDClassifier().partial_fit(X, y, classes=[0, 1, 2]).coef_
            for y in (labels, 2 - labels)
        )
        np.testing.assert_allclose(forward, backward[::-1], atol=1e-9 * np.abs(forward).max())
