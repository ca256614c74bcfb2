"""The models in pickles/, which every release must load.

After raising the format version, `python -m tests.estimators.stored` adds a folder for the new one.
"""

import pickle
from pathlib import Path

import numpy as np

import gdfast
from gdfast.persistence import FORMAT_VERSION
from tests.estimators.models import base_data, make

FOLDER = Path(__file__).with_name("pickles")


def fitted_models():
    models = {name: make(name) for name in gdfast.estimators.__all__}
    models["averaged"] = gdfast.SGDClassifier(eta0=0.1, average=True)
    models["adam"] = gdfast.SGDRegressor(
        gdfast.losses.Huber(2.0),
        learning_rate=gdfast.schedules.Exponential(0.1),
        optimizer=gdfast.optimizers.Adam(0.8),
        batch_size=8,
    )
    models = {name: model.fit(*base_data(model)) for name, model in models.items()}
    models["stream"] = gdfast.SGDRegressor().partial_fit(*base_data())
    models["huber_stream"] = gdfast.SGDRegressor("huber").partial_fit(*base_data())
    models["FitResult"] = gdfast.fit(*base_data(), loss=gdfast.losses.Huber(2.0))
    models["MinimizeResult"] = gdfast.minimize(lambda x: (x @ x, 2 * x), [1.0], learning_rate=0.1)
    return models


def answer(model):
    if isinstance(model, gdfast.MinimizeResult):
        return model.x
    return np.asarray(getattr(model, "decision_function", model.predict)(np.eye(3)))


if __name__ == "__main__":
    folder = FOLDER / f"format_{FORMAT_VERSION}"
    folder.mkdir(parents=True)
    for name, model in fitted_models().items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps((model, answer(model)), protocol=4))
