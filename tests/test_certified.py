"""Least squares to many digits: NIST's certified values, and exact rational solutions."""

import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import gdfast

NIST = Path(__file__).parents[2] / "shared" / "nist"


def correct_digits(result, expected, intercept=True):
    found = np.append(result.intercept, result.coef)[1 - intercept :]
    return -np.log10(np.abs(found / np.array(expected, float) - 1).max() + 1e-17)


@pytest.mark.skipif(not NIST.is_dir(), reason="NIST's files belong in ../shared/nist")
@pytest.mark.parametrize(
    ("name", "digits"),
    [("Norris", 9), ("NoInt1", 9), ("Longley", 9), ("Wampler1", 9), ("Wampler4", 7)],
)
def test_nist(name, digits):
    certified = json.loads((NIST / "certified.json").read_text())[name]
    table = np.loadtxt(NIST / f"{name}.csv", delimiter=",", skiprows=1)
    X = (
        table[:, 1:] ** np.arange(1, certified["degree"] + 1)
        if certified["degree"]
        else table[:, 1:]
    )
    result = gdfast.fit(X, table[:, 0], fit_intercept=certified["intercept"])
    assert result.converged
    assert correct_digits(result, certified["beta"], certified["intercept"]) >= digits


def exact_least_squares(X, y):
    """The normal equations, by elimination in rational arithmetic."""
    rows = np.vectorize(Fraction)(np.column_stack([np.ones(len(X)), X, y]).astype(object))
    system = (rows.T @ rows)[:-1]
    for pivot in range(len(system)):
        system[pivot] /= system[pivot, pivot]
        for other in range(len(system)):
            if other != pivot:
                system[other] -= system[other, pivot] * system[pivot]
    return system[:, -1]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("low", "high", "degree", "noise", "digits"),
    [(-8.8, -3.1, 10, 3e-3, 6), (0, 20, 5, 2e7, 9), (1.5e5, 3e6, 2, 2e-4, 9)],
)
def test_ill_conditioned_polynomials(seed, low, high, degree, noise, digits):
    rng = np.random.default_rng(seed)
    x = rng.uniform(low, high, 82)
    X = x[:, None] ** np.arange(1, degree + 1)
    y = np.tanh((x - x.mean()) / x.std()) + noise * rng.normal(size=82)
    result = gdfast.fit(X, y)
    assert result.converged
    assert correct_digits(result, exact_least_squares(X, y)) >= digits


def test_a_degree_ten_polynomial_on_many_rows():
    rng = np.random.default_rng(0)
    x = rng.uniform(-8.8, -3.1, 100_000)
    y = np.sin(3 * x) + 0.01 * rng.normal(size=len(x))
    best = np.mean((np.polynomial.Chebyshev.fit(x, y, 10)(x) - y) ** 2) / 2
    result = gdfast.fit(x[:, None] ** np.arange(1, 11), y)
    assert result.converged
    assert result.objective == pytest.approx(best, rel=1e-7)
