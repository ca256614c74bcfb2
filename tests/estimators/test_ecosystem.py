"""Inside scikit-learn's meta-estimators, and beside its import."""

import subprocess
import sys

import numpy as np
import sklearn
from dask.base import tokenize
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gdfast import Lasso, Ridge, SGDClassifier
from tests.estimators.models import assert_same_model, base_data


def test_scikit_learn_is_imported_with_the_first_estimator():
    script = """
import sys, gdfast
assert "Ridge" in dir(gdfast) and not {"sklearn", "pandas", "polars", "dask"} & set(sys.modules)
assert gdfast.Ridge and "sklearn" in sys.modules and not hasattr(gdfast, "Forest")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_grid_search_over_a_pipeline_in_worker_processes():
    pipeline = make_pipeline(StandardScaler(), Ridge())
    search = GridSearchCV(pipeline, {"ridge__alpha": [1e3, 0.1]}, n_jobs=2, error_score="raise")
    assert search.fit(*base_data()).best_params_ == {"ridge__alpha": 0.1}
    assert search.best_score_ > 0.999


def test_calibration_under_cross_validation():
    model = CalibratedClassifierCV(SGDClassifier(alpha=0.01), cv=2)
    assert cross_val_score(model, *base_data(model), cv=2, scoring="roc_auc_ovr").min() > 0.8


def test_metadata_routing_delivers_the_weights():
    (X, y), weights = base_data(), np.arange(200.0)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(Lasso().set_fit_request(sample_weight=True))
        pipeline.fit(X, y, sample_weight=weights)
    assert_same_model(pipeline[-1], Lasso().fit(X, y, weights), 0)
    assert "check_input" not in Lasso().get_metadata_routing().fit.requests


def test_dask_tells_apart_fits_with_the_same_parameters():
    """It would hash a dataclass by its fields alone."""
    X, y = base_data()
    first, same, other = (tokenize(Ridge().fit(X, target)) for target in (y, y, -y))
    assert first == same != other
