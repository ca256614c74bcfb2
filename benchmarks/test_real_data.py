"""Each estimator's default `fit` on real data, against its namesake's."""

import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from scipy import sparse

import gdfast
from benchmarks import real_data as data
from benchmarks.harness import Suite, describe, peak_bytes
from benchmarks.problems import n_bytes
from tests import reference

TUNED = Suite("default fit on real data", mean=5, headline=True)
#: No constant or rule was chosen by looking at these.
HELD_ASIDE = Suite("default fit on real data, held aside", mean=5, headline=True)


class Fit(NamedTuple):
    suite: Suite
    name: str
    load: Callable
    estimator: str
    options: dict

    def __str__(self):
        options = ", ".join(f"{key}={value!r}" for key, value in self.options.items())
        return f"{self.estimator}({options}), {self.name}"


def fits(suite, name, load, *estimators, **options):
    return [Fit(suite, name, load, estimator, options) for estimator in estimators]


def of(load, *arguments):
    return functools.partial(load, *arguments)


tuned, held = (functools.partial(fits, suite) for suite in (TUNED, HELD_ASIDE))
CLASSIFIERS = "SGDClassifier", "LogisticRegression"
FITS = [
    *tuned("WordNet", data.wordnet, *CLASSIFIERS),
    *tuned("WordNet's nouns", data.wordnet_nouns, *CLASSIFIERS),
    *tuned("WordNet's nouns", data.wordnet_nouns, CLASSIFIERS[1], l1_ratio=1, solver="liblinear"),
    *tuned("WordNet embedded", data.wordnet_embedded, *CLASSIFIERS),
    *tuned("Linux manual", data.linux_documents, *CLASSIFIERS),
    *tuned("Linux manual, counts", of(data.linux_documents, "counts"), *CLASSIFIERS),
    *tuned("two Linux chapters", data.linux_two_chapters, "SGDClassifier"),
    *tuned("Fashion-MNIST", data.fashion, *CLASSIFIERS),
    *tuned("digits", of(data.bundled, "digits"), *CLASSIFIERS),
    *tuned("breast cancer", of(data.bundled, "breast_cancer"), "LogisticRegression"),
    *tuned("late flights", data.late_flights, "LogisticRegression"),
    *tuned("flights", data.flights, "LinearRegression"),
    *tuned("Ames", data.ames, "Ridge", "Lasso"),
    *tuned("NCI60, one gene", data.one_gene, "Lasso"),
    *tuned("diamonds", data.diamonds, "SGDRegressor"),
    *held("WordNet's nouns, hashed bigrams", of(data.wordnet_nouns, "hashed"), *CLASSIFIERS),
    *held("fortunes", data.fortunes, *CLASSIFIERS),
    *held("fortunes, counts", of(data.fortunes, "counts"), *CLASSIFIERS),
    *held("two Linux chapters, counts", of(data.linux_two_chapters, "counts"), CLASSIFIERS[1]),
    *held("lectures", data.lectures, "Ridge", "SGDRegressor"),
    *held("wine", of(data.bundled, "wine"), "LogisticRegression"),
    *held("diabetes", of(data.bundled, "diabetes"), "ElasticNet"),
    *held("NCI60", data.cell_lines, "LogisticRegression"),
]


def objective(model, X, y):
    """The namesake's, as a mean over the rows, and the loss that it is of."""
    kind, m, l1_ratio = type(model).__name__, len(y), getattr(model, "l1_ratio", 0.0)
    loss, alpha = "squared_error", getattr(model, "alpha", 0.0)
    if kind == "LogisticRegression":
        loss, alpha = "log_loss" if len(model.classes_) == 2 else "multinomial", 1 / (model.C * m)
        y = np.searchsorted(model.classes_, y)
    elif kind == "SGDClassifier":
        loss, y = "hinge", y[:, None] == model.classes_[len(model.classes_) == 2 :]
    alpha, l1_ratio = alpha / m if kind == "Ridge" else alpha, l1_ratio * ("SGD" not in kind)
    coef = np.atleast_2d(model.coef_).astype(np.float64)
    theta = np.column_stack([coef, np.ravel(model.intercept_)])
    return reference.objective(loss, X, y, theta, alpha, l1_ratio), loss


@pytest.fixture(scope="module", params=FITS, ids=str)
def contest(request, rows):
    """The fit, its data, and the objective of each entrant so far."""
    X, y = request.param.load()
    kept = slice(None, None, len(y) // rows(len(y)))
    X, y = (X, y) if kept.step == 1 else (X[kept], y[kept])
    return request.param, sparse.csr_matrix(X) if sparse.issparse(X) else X, y, {}


@pytest.mark.parametrize("entrant", ["gdfast", "scikit-learn"])
def test_fit(race, contest, entrant):
    from sklearn import linear_model

    fit, X, y, objectives = contest
    library = gdfast if entrant == "gdfast" else linear_model

    def call():
        return getattr(library, fit.estimator)(**fit.options).fit(X, y)

    with warnings.catch_warnings(action="error" if library is gdfast else "ignore"):
        # scikit-learn has nothing to compile.
        warm_up = None if library is gdfast else lambda: None
        model = race(fit.suite, f"{fit}, {describe(X)}", entrant, call, warm_up=warm_up)
    objectives[entrant], loss = objective(model, X, y)
    if library is gdfast:
        race.note(peak_bytes=peak_bytes(call), data_bytes=n_bytes(X, y))
        # Its proof is about this value.
        assert objectives[entrant] == pytest.approx(model.history_[-1], rel=1e-5)
    elif "gdfast" in objectives:
        race.note(gap=(gap := objectives[entrant] / objectives["gdfast"] - 1))
        assert gap >= -reference.promised_gap(loss), "scikit-learn found a better optimum"
