"""Wide sparse rows, as vectorisers make them."""

import tracemalloc

import numpy as np
import pytest
from scipy import optimize, sparse

import gdfast
from tests import reference
from tests.test_many_classes import documents


def hashed(X, width):
    """With its columns spread over a wider matrix, and where they went."""
    places = np.sort(np.random.default_rng(0).choice(width, X.shape[1], replace=False))
    return sparse.csr_array((X.data, places[X.indices], X.indptr), (X.shape[0], width)), places


def test_empty_columns_take_no_memory_but_for_the_result():
    X, y = documents()
    wide, places = hashed(X, 2**19)
    options = {"loss": "multinomial", "alpha": 1e-3}
    narrow = gdfast.fit(X, y, **options)
    gdfast.fit(wide, y, **options)  # Compiling takes memory too.
    tracemalloc.start()
    result = gdfast.fit(wide, y, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * result.coef.nbytes
    np.testing.assert_allclose(result.coef[:, places], narrow.coef, atol=1e-3)
    assert not np.delete(result.coef, places, axis=1).any()
    assert result.n_passes > 1


def test_columns_keep_their_places_beside_empty_ones():
    X, y = documents(300, 40, 2)
    X = sparse.hstack([X, (y * (np.arange(300) < 20))[:, None]], format="csr")
    wide, places = hashed(X, 5000)
    factors, states = np.ones(5000), []
    factors[places[-1]] = 0
    options = {"penalty_factor": factors, "coef_init": np.ones(5000), "callback": states.append}
    with pytest.warns(gdfast.ConvergenceWarning, match=f"for column {places[-1]}:"):
        result = gdfast.fit(wide, y, loss="log_loss", alpha=0.01, **options)
    np.testing.assert_allclose(states[-1].coef, result.coef, atol=1e-6)
    assert not np.delete(result.coef, places).any()


def test_a_bound_holds_an_empty_column_too():
    X, y = documents(300, 40, 2)
    assert gdfast.fit(hashed(X, 5000)[0], y, alpha=0.01, bounds=(0.5, None)).coef.min() == 0.5


def test_a_stream_goes_on_from_a_fit_beside_empty_columns():
    X, y = documents(k=2)
    wide, places = hashed(X, 2**16)
    narrow, spread = (
        gdfast.SGDRegressor().fit(each[:1000], y[:1000]).partial_fit(each[1000:], y[1000:])
        for each in (X, wide)
    )
    np.testing.assert_allclose(spread.coef_[places], narrow.coef_, atol=1e-3)


@pytest.mark.parametrize("timestamps", [False, True])
def test_ridge_on_the_raw_counts_of_long_documents_takes_few_passes(timestamps):
    rng = np.random.default_rng(0)
    lengths = np.exp(rng.normal(6, 1.5, 200)).astype(int) + 1
    rows, words = np.arange(200).repeat(lengths), (10_000 ** rng.random(lengths.sum())).astype(int)
    X, y = sparse.csr_array((np.ones(len(rows)), (rows, words)), (200, 10_000)), rng.random(200)
    if timestamps:
        X = sparse.hstack([X, 1.7e9 + 100 * rng.random((200, 1))], format="csr")
    result = gdfast.fit(X, y, alpha=1 / 200)
    centered = X.toarray() - X.mean(axis=0)
    exact = centered.T @ np.linalg.solve(centered @ centered.T + np.eye(200), y - y.mean())
    np.testing.assert_allclose(result.coef, exact, atol=1e-4 * abs(exact).max())
    assert result.n_passes < 300


def test_hinge_under_l1_alone_is_the_linear_programs():
    X, y = documents(600, 1500, 3)
    (m, n), signs, alpha = X.shape, np.where(y == 0, 1.0, -1.0), 1e-4
    result = gdfast.fit(X, signs, loss="hinge", alpha=alpha, l1_ratio=1)
    signed = X.T @ sparse.diags_array(signs)
    dual = optimize.linprog(
        -np.ones(m), sparse.vstack([signed, -signed]), [alpha] * 2 * n, [signs], [0], (0, 1 / m)
    )
    reached = reference.objective("hinge", X, signs, reference.parameters(result), alpha, 1.0)
    assert reached <= -dual.fun * (1 + 1e-3)


@pytest.mark.parametrize("alpha", [1e-2, 1.0, 100.0])
@pytest.mark.parametrize("loss", ["hinge", "quantile", "epsilon_insensitive"])
def test_the_intercept_arrives_under_a_strong_penalty_or_beside_a_large_y(loss, alpha):
    X, y = documents()
    rng = np.random.default_rng(0)
    y = y == 0 if loss == "hinge" else 3e5 * np.exp(0.1 * y + rng.normal(size=len(y)))
    result = gdfast.fit(X, y, loss=loss, alpha=alpha, sample_weight=0.5 + rng.random(len(y)))
    assert result.converged
    assert result.n_iter < 20
