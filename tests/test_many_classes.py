"""Many classes or targets, on text and on dense rows."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from sklearn import datasets, linear_model, svm

import gdfast
from tests import reference


def documents(m=1500, n=3000, k=11):
    """Rows of unit length, whose words follow Zipf's law and lean towards their class's own."""
    rng = np.random.default_rng(0)
    y, words = rng.integers(k, size=m), (n ** rng.random((m, 15))).astype(int)
    words[:, :4] = (words[:, :4] + 97 * y[:, None]) % n
    X = sparse.csr_array((np.ones(words.size), (np.arange(m).repeat(15), words.ravel())), (m, n))
    X = sparse.csr_array(X / np.sqrt((X * X).sum(axis=1))[:, None])
    return sparse.csr_matrix(
        (X.data, X.indices.astype(np.int32), X.indptr.astype(np.int32)), X.shape
    ), y


def embeddings(m=3000, n=96, k=12):
    rng = np.random.default_rng(0)
    y, spectrum = rng.integers(k, size=m), np.arange(1, n + 1) ** -0.5
    X = (0.4 * rng.normal(size=(k, n))[y] + rng.normal(size=(m, n))) * spectrum
    return (X @ np.linalg.qr(rng.normal(size=(n, n)))[0] + 0.1).astype(np.float32), y


def theta_of(model):
    coef = model.coef_.toarray() if sparse.issparse(model.coef_) else model.coef_
    return np.column_stack([coef, model.intercept_]).astype(float)


@pytest.mark.parametrize("load", [documents, lambda: datasets.load_digits(return_X_y=True)])
def test_each_class_reaches_its_own_support_vector_machine(load):
    X, y = load()
    theta = theta_of(gdfast.SGDClassifier().fit(X, y))
    for c in (0, 3, 9):
        exact = svm.SVC(kernel="linear", C=1e4 / len(y), tol=1e-6).fit(X, y == c)
        ours, best = (
            reference.objective("hinge", X, y == c, t, 1e-4) for t in (theta[[c]], theta_of(exact))
        )
        assert ours <= best * (1 + 1e-3)


@pytest.mark.parametrize("load", [documents, embeddings])
def test_multinomial_fit_is_the_optimum_with_the_same_bits_on_any_threads(load):
    X, y = load()
    one, two = (gdfast.fit(X, y, loss="multinomial", alpha=1 / len(y), n_jobs=n) for n in (1, 2))
    np.testing.assert_array_equal(one.coef, two.coef)
    exact = linear_model.LogisticRegression(solver="newton-cg", tol=1e-10).fit(X.astype(float), y)
    ours, best = (
        reference.objective("multinomial", X, y, theta, 1 / len(y))
        for theta in (reference.parameters(one), theta_of(exact))
    )
    assert one.converged
    assert ours == pytest.approx(best, rel=1e-8)
    assert one.objective == pytest.approx(ours, rel=1e-12)


@pytest.mark.parametrize("loss", ["hinge", "log_loss"])
def test_classes_against_the_rest_have_the_same_bits_on_any_threads(loss):
    X, y = documents()
    one, two = (gdfast.SGDClassifier(loss, n_jobs=n).fit(X, y) for n in (1, 2))
    np.testing.assert_array_equal(one.coef_, two.coef_)
    signs = y[:, None] == one.classes_
    assert one.history_[-1] == pytest.approx(
        reference.objective(loss, X, signs, theta_of(one), 1e-4)
    )


def test_a_pass_holds_no_array_of_rows_by_classes():
    X, y = embeddings(40_000, 16, 200)
    theta = np.zeros((200, 16), np.float32)
    gdfast.gradient(X, y, theta, loss="multinomial")  # Compiling takes memory too.
    tracemalloc.start()
    gdfast.gradient(X, y, theta, loss="multinomial")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40_000 * 200 * 4 / 4


@pytest.mark.parametrize("baseline", [0.0, 1e6])
def test_a_float32_gradient_keeps_its_digits_where_scores_cancel(baseline):
    rng = np.random.default_rng(0)
    X, y, theta = (
        rng.standard_normal(shape, np.float32) for shape in [(999, 20), (999, 6), (6, 20)]
    )
    X[:, :2] += baseline
    theta[:, 1] = -theta[:, 0]
    exact = X.astype(float)
    expected = (exact @ theta.T.astype(float) - y).T @ exact / len(X)
    error = abs(gdfast.gradient(X, y, theta) - expected).max(axis=0)
    assert (error < 1e-5 * abs(expected).max(axis=0)).all()


def test_a_float32_gradient_keeps_its_digits_beside_a_few_far_out_rows():
    rng = np.random.default_rng(0)
    X, theta = (rng.standard_normal(shape, np.float32) for shape in [(5000, 20), (6, 20)])
    X[7::500, 0] *= 1e6
    exact = X.astype(float)
    y = (exact @ theta.T + rng.normal(size=(5000, 6))).astype(np.float32)
    expected = (exact @ theta.T - y).T @ exact / len(X)
    np.testing.assert_allclose(gdfast.gradient(X, y, theta), expected, rtol=1e-4)


def test_nested_one_hot_groups_on_many_rows_keep_their_null_space():
    rng, m = np.random.default_rng(0), 300_001
    plane, hour = rng.zipf(1.3, m) % 1500, rng.integers(19, size=m)
    groups = [plane % 16, plane, hour, rng.integers(3, size=m)]
    X = sparse.hstack([sparse.eye_array(g.max() + 1, format="csr")[g] for g in groups], "csr")
    result = gdfast.fit(X, rng.normal(size=1500)[plane] + 40 * rng.normal(size=m))
    assert result.converged
    assert result.n_passes < 10
    assert abs(result.coef).max() < 200
