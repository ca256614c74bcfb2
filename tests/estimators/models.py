"""The estimators by name, and the data that most of their tests use."""

import numpy as np
import pytest
from sklearn.base import is_classifier

import gdfast
from gdfast import estimators

EACH_ESTIMATOR = pytest.mark.parametrize("name", estimators.__all__)


def make(name, library=gdfast, **options):
    """With a penalty weak enough that every estimator fits `base_data` well."""
    weak = {"alpha": 0.01} if name in ("Lasso", "ElasticNet") else {}
    return getattr(library, name)(**weak | options)


def base_data(model=None):
    """For a classifier, y is three classes with text labels."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 3))
    y = X @ [1, -2, 3] + 5 + 0.1 * rng.normal(size=200)
    if model is not None and is_classifier(model):
        noisy = y + rng.normal(size=200)
        y = np.array(["low", "medium", "tall"])[np.digitize(noisy, [4, 8])]
    return X, y


def assert_same_model(actual, expected, tolerance=1e-6):
    for name in ("coef_", "intercept_"):
        ours, theirs = getattr(actual, name), getattr(expected, name)
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)
