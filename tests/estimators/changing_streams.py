"""Seeded streams whose columns change midway, and how `partial_fit` fares on them.

Some have no intercept, and some start with `fit` on their first rows. A stream is judged by its
mean loss over all rows, against scikit-learn's SGD behind a running `StandardScaler` or, for a loss
that scikit-learn lacks, against `fit`.

`python -m tests.estimators.changing_streams FIRST LAST` runs that range of seeds.
"""

import collections
import sys
import warnings
from typing import NamedTuple

import numpy as np
from scipy import sparse, special
from sklearn import linear_model
from sklearn.preprocessing import StandardScaler

import gdfast

FAR_WORSE = 0.25  # See `shortfall`.
EPSILON = 0.1
#: Each row's loss for scores z[row, output]. Classes come as y[row, output] = ±1.
REGRESSION = {
    "squared_error": lambda z, y: (z - y) ** 2 / 2,
    "huber": lambda z, y: special.huber(EPSILON, z - y),
    "epsilon_insensitive": lambda z, y: np.maximum(abs(z - y) - EPSILON, 0),
    "squared_epsilon_insensitive": lambda z, y: np.maximum(abs(z - y) - EPSILON, 0) ** 2,
    "quantile": lambda z, y: abs(z - y) / 2,
    "poisson": lambda z, y: special.xlogy(y, y) - y * z - y + np.exp(z),
    "gamma": lambda z, y: z - np.log(y) + y * np.exp(-z) - 1,
}
CLASSIFICATION = {
    "log_loss": lambda z, y: np.logaddexp(0, -y * z),
    "hinge": lambda z, y: np.maximum(1 - y * z, 0),
    "squared_hinge": lambda z, y: np.maximum(1 - y * z, 0) ** 2,
    "modified_huber": lambda z, y: np.where(y * z < -1, -4 * y * z, np.maximum(1 - y * z, 0) ** 2),
    "multinomial": lambda z, y: special.logsumexp(z, axis=1) - z[y > 0],
}
LOSSES = REGRESSION | CLASSIFICATION
LOG_LINK = ("poisson", "gamma")
NOT_IN_SCIKIT_LEARN = ("quantile", "multinomial", *LOG_LINK)


# Each change edits `recorded`, the column as the model sees it, from row `at` on. The targets
# follow `true`, which is of unit variance. Both are views of one column.


def wakes_as_noise(rng, recorded, true, at):
    true[:], recorded[:at] = 0.0, rng.choice([0.0, 7.0])
    recorded[at:] = rng.lognormal(rng.uniform(0, 20), rng.uniform(0.5, 2.5), len(recorded) - at)


def wakes_as_signal(rng, recorded, true, at):
    true[:at] = 0.0
    recorded[:] = true * 10 ** rng.uniform(0, 9)


def grows(rng, recorded, true, at):
    recorded[at:] *= 10 ** rng.uniform(0.5, 7)


def shrinks(rng, recorded, true, at):
    recorded[:at] *= 10 ** rng.uniform(0.5, 7)


def shifts(rng, recorded, true, at):
    recorded[at:] += rng.choice([-1, 1]) * recorded.std() * 10 ** rng.uniform(0, 8)


def trends(rng, recorded, true, at):
    true[:] = np.linspace(-1.7, 1.7, len(true))
    recorded[:] = 1.7e9 + 1e6 * true


def far_out_rows(rng, recorded, true, at):
    rows = [at, *rng.integers(len(recorded), size=rng.choice([0, 2, 8]))]
    recorded[rows] += recorded.std() * 10 ** rng.uniform(1.3, 5) * rng.normal(size=len(rows))


def sentinels(rng, recorded, true, at):
    rows = [at, *rng.integers(rng.choice([0, at]), len(recorded), size=rng.choice([0, 3, 50]))]
    recorded[rows] = rng.choice([9999999999, -9999999999, 1e15])


def heavy_tails(rng, recorded, true, at):
    recorded[:] = np.exp(rng.uniform(1, 3) * true)


CHANGES = (
    wakes_as_noise,
    wakes_as_signal,
    grows,
    shrinks,
    shifts,
    trends,
    far_out_rows,
    sentinels,
    heavy_tails,
)


class Case(NamedTuple):
    name: str
    options: dict
    X: np.ndarray | sparse.csr_array
    y: np.ndarray
    chunk: int
    fitted: int  # The first rows, which go to `fit`.
    steady: int  # The first rows, in which no column changes or has far-out values.

    @property
    def kind(self):
        if self.fitted:
            return "after fit" + " across a change" * (self.fitted >= self.steady)
        return "plain" if self.options.get("fit_intercept", True) else "no intercept"

    @property
    def classifies(self):
        return self.options["loss"] in CLASSIFICATION

    def model(self, library=gdfast, **options):
        kind = library.SGDClassifier if self.classifies else library.SGDRegressor
        return kind(**self.options, **options)

    def chunks(self, length, first=0):
        classes = {"classes": np.unique(self.y)} if self.classifies else {}
        for start in range(first, len(self.y), length):
            yield self.X[start : start + length], self.y[start : start + length], classes

    def mean_loss(self, scores):
        z, y = scores.reshape(len(self.y), -1), self.y[:, None]
        if self.classifies:
            y = np.where(y == np.unique(y)[-z.shape[1] :], 1.0, -1.0)
        with np.errstate(over="ignore"):
            return LOSSES[self.options["loss"]](z, y).sum() / len(y)

    def loss_of(self, model, X=None):
        return self.mean_loss((self.X if X is None else X) @ model.coef_.T + model.intercept_)


def draw(seed):
    rng = np.random.default_rng(seed)
    loss = str(rng.choice([*LOSSES, "squared_error", "poisson"]))
    penalty = rng.choice(["l2", "l2", "l1", "elasticnet", None])
    layout = rng.choice(["dense", "sparse", "wide sparse", "wide dense"], p=[0.55, 0.1, 0.3, 0.05])
    chunk = int(rng.choice([1, 7, 50, 250, 2000]))
    m, n = 2000 if chunk == 1 else int(rng.choice([4000, 10_000])), int(rng.choice([3, 8, 20]))

    true = rng.normal(size=(m, n)) + rng.choice([0, 1, 3]) * rng.normal(size=(m, 1))
    true /= true.std(axis=0)
    X = (true + rng.choice([0, 0, 5], n)) * 10 ** rng.uniform(0, rng.choice([0, 4]), n)
    changes = rng.choice(CHANGES, rng.choice([1, 1, 2, 3]))
    if together := rng.random() < 0.3:
        changes[:] = changes[0]
    moments = (m * rng.choice([0.02, 0.3, 0.5, 0.85, 0.97, 0.999], len(changes))).astype(int)
    if together:
        moments[:] = moments[0]
    for j, (change, at) in enumerate(zip(changes, moments, strict=True)):
        change(rng, X[:, j], true[:, j], at)
    names = [f"{change.__name__} at {at}" for change, at in zip(changes, moments, strict=True)]
    if rng.random() < 0.15:  # A near copy of the last column, until it goes its own way.
        gap = np.where(np.arange(m) < moments[0], 1e-3, 1.0) * rng.normal(size=m)
        X = np.column_stack([X, X[:, -1] + X[:, -1].std() * gap])
        names.append("a copy parts")

    n_classes = 3 if loss == "multinomial" else rng.choice([2, 2, 3])
    scores = true @ rng.normal(size=(n, n_classes))
    y = _targets(rng, loss, scores / np.maximum(scores.std(axis=0), 1e-9))
    if layout.startswith("wide"):
        width = 600 if layout == "wide sparse" else 1030
        X = np.column_stack([X, np.zeros((m, width))])
        X[np.arange(m), rng.integers(-40, 0, m)] = 1.0
    X = sparse.csr_array(X) if layout.endswith("sparse") else X
    options, fitted = {"loss": loss, "penalty": penalty}, 0
    if rng.random() < 0.2:
        options["fit_intercept"] = False
        names.append("no intercept")
    if rng.random() < 0.25:
        fitted = int(m * rng.choice([0.1, 0.25, 0.5]))
        names.append(f"fit to {fitted}")
    name = f"{seed}: {loss}, {penalty}, {layout} {m} x {n} by {chunk}, {', '.join(names)}"
    steady = 0 if {far_out_rows, sentinels, heavy_tails} & set(changes) else int(moments.min())
    return Case(name, options, X, y, chunk, fitted, steady)


def _targets(rng, loss, scores):
    if loss in CLASSIFICATION:
        return np.argmax(rng.choice([1, 3]) * scores + rng.gumbel(size=scores.shape), axis=1)
    if loss in LOG_LINK:
        mean = np.exp(0.5 + 0.5 * scores[:, 0])
        return rng.poisson(mean).astype(float) if loss == "poisson" else rng.gamma(4, mean / 4)
    return 2 + scores[:, 0] + rng.choice([0.1, 0.5]) * rng.normal(size=len(scores))


def streamed(case):
    model = case.model()
    if case.fitted:
        with warnings.catch_warnings(action="ignore", category=gdfast.ConvergenceWarning):
            model.fit(case.X[: case.fitted], case.y[: case.fitted])
    for X, y, classes in case.chunks(case.chunk, case.fitted):
        model.partial_fit(X, y, **classes)
    return model


def reference_loss(case):
    if case.options["loss"] in NOT_IN_SCIKIT_LEARN:
        with warnings.catch_warnings(action="ignore", category=gdfast.ConvergenceWarning):
            return case.loss_of(case.model().fit(case.X, case.y))
    # scikit-learn centres only dense rows, and its calls are too slow for the shortest chunks.
    X = case.X.toarray() if sparse.issparse(case.X) else case.X
    case = case._replace(X=X[:, X.any(axis=0)])
    centers = case.options.get("fit_intercept", True)  # Centring would be an intercept.
    model, scaler = case.model(linear_model, shuffle=False), StandardScaler(with_mean=centers)
    for X, y, classes in case.chunks(max(case.chunk, 50)):
        model.partial_fit(scaler.partial_fit(X).transform(X), y, **classes)
    return case.loss_of(model, scaler.transform(case.X))


def constant_loss(case):
    """The loss of a model that ignores X."""
    blind = case._replace(X=np.zeros((len(case.y), 1)))
    return blind.loss_of(blind.model().fit(blind.X, blind.y))


def shortfall(case):
    """How far the stream's loss is above the reference's, as a share of the constant model's.

    A reference that ends worse than the constant model is no excuse, so that stands in for it.
    """
    constant = constant_loss(case)
    return (case.loss_of(streamed(case)) - min(reference_loss(case), constant)) / constant


if __name__ == "__main__":
    shortfalls = collections.defaultdict(list)
    for case in map(draw, range(*map(int, sys.argv[1:]))):
        value = shortfall(case)
        shortfalls[case.kind].append(value)
        if not value <= FAR_WORSE:
            print(f"{value:9.3g}  {case.name}", flush=True)
    edges = [-0.05, 0.05, FAR_WORSE, 1]
    print("streams below, between and above", edges)
    for kind, values in shortfalls.items():
        print(np.bincount(np.searchsorted(edges, values), minlength=len(edges) + 1), kind)
