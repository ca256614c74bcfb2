import copy
import io
import pickle
import pickletools
import re
from itertools import product

import numpy as np
import pytest

import gdfast
from gdfast import persistence
from tests.estimators import stored
from tests.estimators.models import assert_same_model, base_data

PATH = re.compile(r"gdfast(\.\w+)*")


@pytest.fixture(scope="module")
def models():
    return stored.fitted_models()


class Tuned(gdfast.Ridge):
    def __init__(self, strength=1.0):
        super().__init__(alpha=strength)
        self.strength = strength


class Lasso(gdfast.Lasso):
    """A user's class that shares its name with gdfast's."""


def texts(data):
    """Every string in a pickle, and each half of a global that older protocols spell out."""
    arguments = (argument for _, argument, _ in pickletools.genops(data))
    return {word for text in arguments if isinstance(text, str) for word in text.split(" ")}


def test_a_pickle_calls_only_numpy_and_one_public_function(models):
    class Strict(pickle.Unpickler):
        def find_class(self, module, name):
            assert module.startswith("numpy") or (module, name) == ("gdfast", "empty_model")
            return super().find_class(module, name)

    for model in models.values():
        loaded = Strict(io.BytesIO(pickle.dumps(model))).load()
        assert type(loaded) is type(model)
        assert (stored.answer(loaded) == stored.answer(model)).all()


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_names_only_public_paths(models, protocol):
    modules = {"gdfast", "gdfast.losses", "gdfast.optimizers", "gdfast.schedules"}
    for model in [*models.values(), *stored.other_streams(), gdfast.Ridge()]:
        paths = {text for text in texts(pickle.dumps(model, protocol)) if PATH.fullmatch(text)}
        assert paths - modules == {f"gdfast.{type(model).__name__}"}
        assert type(model).__name__ in gdfast.__all__


@pytest.mark.parametrize("path", ["gdfast.Forest", "gdfast.fit", "gdfast.DivergenceError", "os"])
def test_only_models_are_made_for_a_pickle(path):
    with pytest.raises(ValueError, match=f"'{path}' is no model"):
        gdfast.empty_model(path)


@pytest.mark.parametrize("cls", [Tuned, Lasso, gdfast.Lasso])
@pytest.mark.parametrize("copied", [lambda model: pickle.loads(pickle.dumps(model)), copy.deepcopy])
def test_a_subclass_stays_itself(cls, copied):
    model = cls(0.5).fit(*base_data())
    model.note = "mine"
    loaded = copied(model)
    assert type(loaded) is cls
    np.testing.assert_equal(vars(loaded), vars(model))


@pytest.mark.parametrize("path", sorted(stored.FOLDER.glob("format_1/*")), ids=lambda p: p.stem)
def test_format_1_loads_whole_and_can_be_stored_again(models, path):
    old, today = pickle.loads(path.read_bytes())[0], models[path.stem]
    assert type(old) is type(today)
    assert [name for name in vars(today) if not hasattr(old, name)] == []
    if hasattr(old, "get_params"):
        assert old.get_params() == today.get_params()
    again = pickle.loads(pickle.dumps(old))
    np.testing.assert_equal(vars(again), vars(old))
    if hasattr(old, "partial_fit"):
        assert_same_model(again.partial_fit(*base_data(old)), old.partial_fit(*base_data(old)), 0)


@pytest.mark.parametrize("name", ["SGDRegressor", "SGDClassifier", "averaged", "adam", "stream"])
def test_partial_fit_resumes_exactly(models, name):
    model = models[name]
    loaded, data = pickle.loads(pickle.dumps(model)), base_data(model)
    assert_same_model(loaded.partial_fit(*data), model.partial_fit(*data), 0)


def test_stored_models_load(models):
    paths = list(stored.FOLDER.glob("*/*.pickle"))
    formats = [f"format_{version + 1}" for version in range(persistence.FORMAT_VERSION)]
    assert {(path.parent.name, path.stem) for path in paths} == set(product(formats, models))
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
