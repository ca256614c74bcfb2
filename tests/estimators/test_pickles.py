import io
import pickle

import numpy as np
import pytest

import gdfast
from gdfast import persistence
from tests.estimators import stored
from tests.estimators.models import assert_same_model, base_data


@pytest.fixture(scope="module")
def models():
    return stored.fitted_models()


def test_a_pickle_names_only_its_own_class_and_numpys(models):
    class Strict(pickle.Unpickler):
        def find_class(self, module, name):
            assert module.startswith("numpy") or name == type(model).__name__
            return super().find_class(module, name)

    for model in models.values():
        loaded = Strict(io.BytesIO(pickle.dumps(model))).load()
        assert (stored.answer(loaded) == stored.answer(model)).all()


@pytest.mark.parametrize("name", ["SGDRegressor", "SGDClassifier", "averaged", "adam", "stream"])
def test_partial_fit_resumes_exactly(models, name):
    model = models[name]
    loaded, data = pickle.loads(pickle.dumps(model)), base_data(model)
    assert_same_model(loaded.partial_fit(*data), model.partial_fit(*data), 0)


def test_stored_models_load(models):
    paths = list(stored.FOLDER.glob("*/*.pickle"))
    assert {path.stem for path in paths} == set(models)
    for path in paths:
        model, answer = pickle.loads(path.read_bytes())
        np.testing.assert_allclose(stored.answer(model), answer, atol=1e-12)
        if hasattr(model, "partial_fit"):
            X, y = base_data(model)
            assert model.partial_fit(X, y).score(X, y) > 0.7


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(persistence, "FORMAT_VERSION", 99)
        data = pickle.dumps(gdfast.Ridge())
    with pytest.raises(ValueError, match="stored in format 99"):
        pickle.loads(data)
