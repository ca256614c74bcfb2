"""Textbook runs whose results are known digit for digit."""

import numpy as np
import pytest

import gdfast

TWO_COLUMNS = [[1, 2], [2, 3], [3, 4], [4, 5], [5, 6]]
ODD_NUMBERS = np.array([3, 5, 7, 9, 11])


def run(X, y, **settings):
    return gdfast.fit(X, y, tol=None, **settings)


def test_one_step_from_zero():
    result = run([1, 2, 3], [2, 3, 4], learning_rate=0.01, max_iter=1)
    assert result.coef == pytest.approx([1 / 15], rel=1e-14)
    assert result.intercept == pytest.approx(0.03, rel=1e-14)


@pytest.mark.parametrize(
    ("shape", "start", "end"),
    [((5,), (2.0810, 0.7077), (2.0038, 0.9861)), ((5, 1), (2.1873, 0.3239), (2.0089, 0.9679))],
)
def test_line(shape, start, end):
    x = np.arange(1, 6).reshape(shape)
    result = run(
        x, 2 * x + 1, learning_rate=0.02, coef_init=start[0], intercept_init=start[1], max_iter=900
    )
    assert (result.coef[0], result.intercept) == pytest.approx(end, abs=5e-5)


def test_two_columns():
    result = run(
        TWO_COLUMNS,
        ODD_NUMBERS,
        learning_rate=0.01,
        coef_init=[1.0077590737746966, 1.1637845602392827],
        intercept_init=-0.7715060312736924,
        max_iter=900,
    )
    assert result.intercept == pytest.approx(-0.38453794466042174, abs=1e-12)
    assert result.coef == pytest.approx([0.742484236343124, 1.285477809420977], abs=1e-12)


@pytest.mark.parametrize("settings", [{}, {"tol": None}])
def test_collinear_columns_and_a_column_of_targets(settings):
    result = gdfast.fit(TWO_COLUMNS, ODD_NUMBERS[:, None], **settings)
    assert result.converged
    assert result.objective < 1e-25
    assert result.predict(TWO_COLUMNS) == pytest.approx(ODD_NUMBERS, abs=1e-12)


THROUGH_ORIGIN = {"fit_intercept": False, "learning_rate": 0.02, "coef_init": 1}


def test_lists_without_an_intercept():
    result = run([1, 2, 3], [2, 4, 6], max_iter=100, **THROUGH_ORIGIN)
    assert result.coef[0] == pytest.approx(1.9999444396553017, abs=1e-14)
    assert result.intercept == 0


@pytest.mark.parametrize(("epochs", "w"), [(1, 1.260688), (10, 1.9512159834655312), (100, 2.0)])
def test_per_sample_in_order(epochs, w):
    result = run(
        [1, 2, 3], [2, 4, 6], max_iter=epochs, batch_size=1, shuffle=False, **THROUGH_ORIGIN
    )
    assert result.coef[0] == pytest.approx(w, abs=1e-12)
    assert result.predict([4]) == pytest.approx([4 * w], abs=1e-11)
