"""The models in pickles/, which every release must load.

After raising the format version, `python -m tests.estimators.stored` adds a folder for the new one.
"""

import pickle
from pathlib import Path

import numpy as np
from scipy import sparse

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


def other_streams():
    """Streams with the parts of the state that only some data brings about."""
    X, y = base_data()
    shifted = X * [1, 1e3, 1] + [50, 0, 0]
    far_out = np.where(np.arange(len(X))[:, None] == 150, [1e10, 0, 0], X)
    for rows in (X, shifted, far_out):
        yield gdfast.SGDRegressor("huber").partial_fit(X, y).partial_fit(rows, y)
        yield gdfast.SGDRegressor("poisson").fit(X, abs(y)).partial_fit(rows, abs(y))
        yield gdfast.SGDClassifier("log_loss").fit(rows, y > 5).partial_fit(X, y > 5)
    wide = sparse.random_array((len(y), 600), density=0.05, format="csr", rng=0)
    yield gdfast.SGDClassifier().partial_fit(wide, y > 5, classes=[False, True])


def answer(model):
    if isinstance(model, gdfast.MinimizeResult):
        return model.x
    return np.asarray(getattr(model, "decision_function", model.predict)(np.eye(3)))


if __name__ == "__main__":
    folder = FOLDER / f"format_{FORMAT_VERSION}"
    folder.mkdir(parents=True)
    for name, model in fitted_models().items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps((model, answer(model)), protocol=4))
