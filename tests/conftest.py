import numpy as np
import pytest


@pytest.fixture
def regression():
    """200 rows of y = x·(1, -2, 3) + 5, with a little noise."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 3))
    return X, X @ [1, -2, 3] + 5 + 0.1 * rng.normal(size=200)
