"""Fits without a finite optimum: what is named, what it costs, and that the rest is right."""

import numpy as np
import pytest
import scipy
from sklearn.datasets import load_iris

import gdfast
from gdfast.solvers.automatic import design
from tests import reference

LAYOUTS = [np.asarray, np.asfortranarray, scipy.sparse.csr_array]


def fit_unbounded(named, X, y, **options):
    with pytest.warns(gdfast.ConvergenceWarning, match=f"no finite optimum exists{named}:"):
        result = gdfast.fit(X, y, **options)
    assert result.stop_reason == "no_finite_optimum"
    return result


def two_groups(loss, m=120_000):
    """Two numbers, and two groups of five levels less their first. Also the second's levels."""
    rng = np.random.default_rng(0)
    numbers, first = rng.normal(size=(m, 2)), rng.integers(0, 5, m)
    second = rng.choice(5, m, p=[0.002, 0.3, 0.3, 0.3, 0.098])
    X = np.column_stack([numbers, np.eye(5)[first, 1:], np.eye(5)[second, 1:]])
    return X, reference.targets(loss, 0.4 * numbers[:, 0] + 0.1 * second, rng), second


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("loss", ["log_loss", "poisson", "tweedie"])
def test_a_dropped_level_without_events_takes_few_passes(loss, layout):
    X, y, level = two_groups(loss)
    y[level == 0] = 0
    result = fit_unbounded(" for columns 6, 7, 8, 9", layout(X), y, loss=loss)
    rest = level > 0
    expected = gdfast.fit(layout(X[rest, :-1]), y[rest], loss=loss)
    scores = result.decision_function(X)
    np.testing.assert_allclose(scores[rest], expected.decision_function(X[rest, :-1]), atol=1e-3)
    assert scores[~rest].max() < -50
    assert result.n_passes <= expected.n_passes + 8


def test_a_dropped_level_that_lacks_one_class_of_three():
    X, y, level = two_groups("multinomial")
    y[level == 0] = np.arange((level == 0).sum()) % 2
    result = fit_unbounded(" for columns 6, 7, 8, 9", X, y, loss="multinomial")
    errors = result.predict_proba(X) - np.eye(3)[y.astype(int)]
    np.testing.assert_allclose(errors.T @ X / len(X), 0, atol=1e-5)
    assert result.predict_proba(X[level == 0])[:, 2].max() < 1e-20


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_event_gives_a_dropped_level_an_optimum_unless_it_has_no_weight(layout):
    X, y, level = two_groups("log_loss")
    event = np.arange(len(y)) == np.flatnonzero(level == 0)[-1]
    y[level == 0] = event[level == 0]
    assert gdfast.fit(layout(X), y, loss="log_loss").converged
    weights = 1.0 - event
    fit_unbounded(" for columns 6, 7, 8, 9", layout(X), y, loss="log_loss", sample_weight=weights)


def test_a_row_in_two_levels_can_give_a_dropped_level_an_optimum():
    X, y, level = two_groups("poisson")
    y[level == 0] = 0
    X[np.flatnonzero((level == 1) & (y == 0))[-1], 7] = 1
    assert gdfast.fit(X, y, loss="poisson").converged


def test_a_kept_level_is_named_beside_a_dropped_one_but_an_empty_column_is_not():
    X, y, level = two_groups("poisson")
    y[(level == 0) | (level == 4)] = 0
    X = np.insert(X, 8, 0.0, axis=1)
    result = fit_unbounded(" for columns 6, 7, 9, 10", X, y, loss="poisson")
    assert result.coef[8] == 0
    assert result.decision_function(X[(level == 0) | (level == 4)]).max() < -50


@pytest.mark.parametrize("m", [300, 120_000])
def test_no_column_is_blamed_where_y_is_all_zero(m):
    X, y, _ = two_groups("poisson", m)
    fit_unbounded("", X, 0 * y, loss="poisson")


@pytest.mark.parametrize("m", [300, 3000])
def test_only_the_column_that_separates_a_whole_class_is_named(m):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(m, 6)), rng.integers(0, 2, m)
    y[X[:, 2] > 0.5] = 2
    fit_unbounded(" for column 2", X, y, loss="multinomial")


def test_one_petal_measurement_separates_setosa():
    fit_unbounded(" for column [23]", *load_iris(return_X_y=True), loss="multinomial")


@pytest.mark.parametrize("levels", [range(0), range(3, 23)])
def test_the_gram_matrix_of_tall_sparse_rows(levels):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 26)) * (rng.random((2000, 26)) < 0.6)
    X[:, 3:23] *= np.eye(20)[rng.integers(0, 20, len(X))]
    h, order = rng.normal(size=len(X)), rng.permutation(26)
    shuffled = scipy.sparse.csr_array(X[:, order])
    unsorted = scipy.sparse.csr_array((shuffled.data, order[shuffled.indices], shuffled.indptr))
    found = design.gram(unsorted, h, levels).toarray()
    np.testing.assert_allclose(found, X.T @ (X * h[:, None]), atol=1e-11)
