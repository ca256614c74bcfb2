"""The problems that `fit` races to the optimum, and who it races on each."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

from benchmarks import data, real_data, rivals
from benchmarks.harness import Suite
from benchmarks.problems import Problem
from benchmarks.rivals import SKGLM, Rival


class Case(NamedTuple):
    suite: Suite
    id: str
    #: What the problem's name says after its size.
    details: tuple[str, ...]
    #: Makes the problem, given the `rows` fixture.
    build: Callable[..., Problem]
    rivals: list[Rival]
    full_only: bool = False
    #: Even slow rivals finish it quickly.
    small: bool = False
    #: The form of X is the point, so rivals get it as it is.
    keep_layout: bool = False


def _synthetic(matrix, loss="squared_error", alpha=0.0, l1_ratio=0.0, form=lambda X: X):
    def build(rows):
        X = matrix(rows)
        y = data.targets(X, loss, density=0.25 if l1_ratio else 1.0)
        return Problem(form(X), y, loss, alpha, l1_ratio)

    return build


def _gaussian(m, n, correlated=True, dtype="float64"):
    # Even a smoke test needs many more rows than columns, or classes would be separable.
    return lambda rows: data.gaussian(rows(m), min(n, rows(m) // 20), dtype, correlated)


def _text(m, n):
    return lambda rows: data.text_like(rows(m), rows(n))


def _grid(suite, name, field, usual, extra, **objective):
    """The `usual` shapes, and for `--full` the `extra` sizes with both kinds of column."""
    shapes = [*usual, *((*size, kind) for size in extra for kind in (INDEPENDENT, CORRELATED))]
    return [
        Case(
            suite,
            f"{name}-{m}x{n}-{kind}",
            (name.replace("_", " "), kind),
            _synthetic(_gaussian(m, n, kind == CORRELATED), **objective),
            [r._replace(slow=r.slow or (r.slow_when_wide and n >= 1000)) for r in field],
            full_only=(m, n, kind) not in usual,
        )
        for m, n, kind in dict.fromkeys(shapes)
    ]


def _to_optimum(name, worst=None, mean=2):
    return Suite(f"{name} optimum", worst=worst, mean=mean)


INDEPENDENT, CORRELATED = "independent", "correlated"
_LARGE = [(1_000_000, 8, INDEPENDENT), (100_000, 100, CORRELATED), (20_000, 1000, INDEPENDENT)]
_LARGER = [(4_000_000, 8), (500_000, 100), (50_000, 1000)]
_MODERATE = [(300_000, 8, CORRELATED), (30_000, 100, INDEPENDENT)]
_BEYOND_MODERATE = [(1_000_000, 8), (100_000, 100), (20_000, 1000)]

_LEAST_SQUARES = _to_optimum("least squares and ridge", worst=2, mean=3)
_LOGISTIC = _to_optimum("logistic", worst=2, mean=8)
_L1 = _to_optimum("lasso and elastic net")
# skglm compiles for several seconds for each loss, in every process.
_SLOW_SKGLM = SKGLM._replace(slow=True)
_LOG_LINK = [*rivals.LOG_LINK, _SLOW_SKGLM]

_moderate = partial(_grid, usual=_MODERATE, extra=_BEYOND_MODERATE)
_DENSE = [
    *_grid(_LEAST_SQUARES, "least_squares", rivals.LEAST_SQUARES, _LARGE[:2], _LARGER),
    *_grid(_LEAST_SQUARES, "ridge", rivals.RIDGE, _LARGE[2:], _LARGER, alpha=1e-3),
    *_grid(
        _LOGISTIC, "logistic", [*rivals.LOGISTIC, _SLOW_SKGLM], _LARGE, _LARGER, loss="log_loss"
    ),
    *_moderate(_to_optimum("Poisson"), "poisson", _LOG_LINK, loss="poisson"),
    *_moderate(_to_optimum("gamma"), "gamma", _LOG_LINK, loss="gamma"),
    *_moderate(
        _to_optimum("multinomial"),
        "multinomial",
        rivals.MULTINOMIAL,
        extra=_BEYOND_MODERATE[:2],
        loss="multinomial",
        alpha=1e-4,
    ),
    *_moderate(_to_optimum("Huber"), "huber", rivals.HUBER, loss="huber"),
    *_moderate(_to_optimum("quantile"), "quantile", rivals.QUANTILE, loss="quantile"),
    *_moderate(_L1, "lasso", rivals.ELASTIC_NET, usual=_LARGE[:2], alpha=0.01, l1_ratio=1.0),
    *_moderate(_L1, "elastic_net", rivals.ELASTIC_NET, usual=_LARGE[2:], alpha=0.02, l1_ratio=0.5),
]

_SPARSE = [
    Case(
        _to_optimum("sparse logistic"),
        f"sparse_logistic-{m}x100000-{alpha:g}",
        ("text-like", f"alpha={alpha:g}"),
        _synthetic(_text(m, 100_000), "log_loss", alpha),
        rivals.SPARSE_LOGISTIC,
        full_only=m > 50_000,
    )
    for m, alpha in [(20_000, 1e-4), (50_000, 1e-5), (200_000, 1e-5), (500_000, 1e-6)]
]


def _scikit_learn_table(name, loss, alpha=0.0, **options):
    def build(rows):
        from sklearn import datasets

        X, y = getattr(datasets, f"load_{name}")(return_X_y=True, **options)
        return Problem(X, y.astype(float), loss, alpha)

    return build


def _doctor_visits(rows):
    table = pytest.importorskip("statsmodels.datasets.randhie").load()
    return Problem(np.array(table.exog, float), np.array(table.endog, float), "poisson")


def _wide(rows):
    return data.gaussian(500, rows(10_000))


def _other(name, model, build, field, **options):
    suite = Suite("fit on other inputs", worst=1, mean=2)
    label = f"other-{name}-{model}".replace(" ", "_")
    return Case(suite, label, (name, model), build, field, **options)


def _both_models(name, matrix, form=lambda X: X, **options):
    return [
        _other(name, "ridge", _synthetic(matrix, alpha=1e-3, form=form), rivals.RIDGE, **options),
        _other(
            name,
            "logistic",
            _synthetic(matrix, "log_loss", 1e-3, form=form),
            rivals.PENALISED_LOGISTIC,
            **options,
        ),
    ]


_real = partial(_other, small=True)
_OTHER = [
    *_both_models("tiny", _gaussian(400, 12), small=True),
    *_both_models("medium", _gaussian(10_000, 30), small=True),
    *_both_models("Fortran", _gaussian(100_000, 40), np.asfortranarray, keep_layout=True),
    *_both_models("DataFrame", _gaussian(100_000, 40), data.data_frame, keep_layout=True),
    _other(
        "single precision",
        "ridge",
        _synthetic(_gaussian(200_000, 40, dtype="float32")),
        rivals.RIDGE,
    ),
    _other("wide", "ridge", _synthetic(_wide, alpha=1.0), rivals.WIDE_RIDGE),
    _other("wide", "lasso", _synthetic(_wide, alpha=0.1, l1_ratio=1.0), rivals.WIDE_LASSO),
    _other("sparse", "ridge", _synthetic(_text(50_000, 20_000), alpha=1e-4), rivals.SPARSE_RIDGE),
    _real(
        "diabetes",
        "least squares",
        _scikit_learn_table("diabetes", "squared_error", scaled=False),
        rivals.LEAST_SQUARES,
    ),
    _real(
        "breast cancer",
        "logistic",
        _scikit_learn_table("breast_cancer", "log_loss", 1e-3),
        rivals.PENALISED_LOGISTIC,
    ),
    _real(
        "digits",
        "multinomial",
        _scikit_learn_table("digits", "multinomial", 1e-1),
        rivals.MULTINOMIAL,
    ),
    _real("doctor visits", "Poisson", _doctor_visits, rivals.LOG_LINK),
]


def _on_real_data(suite, name, load, loss, field, l1_ratio=0.0, alpha=None):
    """By default under scikit-learn's C = 1."""

    def build(rows):
        X, y = load()
        y = np.unique(y, return_inverse=True)[1] if alpha is None else y
        kept = slice(None, None, len(y) // rows(len(y)))
        return Problem(X[kept], y[kept].astype(float), loss, alpha or 1 / len(y[kept]), l1_ratio)

    details = name, loss.replace("_", " ") + ", L1" * bool(l1_ratio)
    return Case(suite, "real-" + "-".join(details).replace(" ", "_"), details, build, field)


_tuned, _held = (
    partial(_on_real_data, Suite(f"optimum on real data{more}", worst=2, mean=5, headline=True))
    for more in ("", ", held aside")
)
_REAL = [
    _tuned("WordNet's nouns", real_data.wordnet_nouns, "log_loss", rivals.SPARSE_LOGISTIC),
    _tuned("WordNet's nouns", real_data.wordnet_nouns, "log_loss", rivals.SPARSE_L1_LOGISTIC, 1.0),
    _tuned("Linux manual", real_data.linux_documents, "multinomial", rivals.SPARSE_MULTINOMIAL),
    _tuned("late flights", real_data.late_flights, "log_loss", rivals.SPARSE_LOGISTIC[:3:2]),
    _tuned("Ames", real_data.ames, "squared_error", rivals.ELASTIC_NET, 1.0, alpha=1e-3),
    _tuned("WordNet", real_data.wordnet, "multinomial", rivals.SPARSE_MULTINOMIAL)._replace(
        full_only=True
    ),
    _held("fortunes", real_data.fortunes, "multinomial", rivals.SPARSE_MULTINOMIAL),
    _held(
        "two Linux chapters, counts",
        partial(real_data.linux_two_chapters, "counts"),
        "log_loss",
        rivals.SPARSE_LOGISTIC[:3],
    ),
    _held("lectures", real_data.lectures, "squared_error", rivals.SPARSE_RIDGE, alpha=1e-5),
]

CASES = [*_REAL, *_DENSE, *_SPARSE, *_OTHER]
