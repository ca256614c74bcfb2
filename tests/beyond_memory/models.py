"""Small problems, and what it means for two fits to be the same model."""

import numpy as np

from tests import reference, tables


def problem(loss="squared_error", m=3000, n=6, table=tables.correlated):
    rng = np.random.default_rng(0)
    X = table(rng, m, n)
    return X, reference.targets(loss, tables.signal(rng, X), rng)


def assert_same_model(result, expected, tolerance=1e-4):
    """The default tolerance is what two routes to the same optimum leave between them."""
    assert result.converged == expected.converged
    np.testing.assert_allclose(result.objective, expected.objective, rtol=tolerance**2 + 1e-11)
    theta = reference.parameters(expected)
    np.testing.assert_allclose(
        reference.parameters(result), theta, atol=tolerance * abs(theta).max(), rtol=0
    )
    np.testing.assert_array_equal(result.classes, expected.classes, strict=True)
