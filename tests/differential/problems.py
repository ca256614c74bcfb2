"""One problem for each seed."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse, special

from tests.differential import columns, extras
from tests.differential.columns import log_uniform
from tests.differential.losses import LOSSES, MARGIN, PINBALL, RESIDUAL

#: Each shape's share of the seeds. All but the first are there to reach one of the solver's routes.
SHAPES = {
    "small": 0.8,  # The compiled solver, or Newton's method on all rows.
    "medium": 0.04,  # Too many rows or columns for the compiled solver.
    "tall": 0.08,  # Row samples.
    "broad": 0.01,  # A diagonal on dense columns; with L1, working sets.
    "wide": 0.02,  # More columns than rows: the row space; with L1, working sets.
    "sparse": 0.02,  # A diagonal that a factor can check.
    "huge": 0.03,  # Over 4,096 or 8,192 sparse columns, beside a few dense ones.
}
_EXTRA_SHARE = 0.2
_FAVOURED = ("squared_error", "squared_error", "log_loss", "log_loss", "poisson", "quantile")


@dataclass(frozen=True)
class Problem:
    X: np.ndarray | sparse.csr_array
    y: np.ndarray
    loss: str
    #: The loss's quantile, delta, epsilon or power.
    constant: float | None = None
    alpha: float = 0.0
    l1_ratio: float = 0.0
    fit_intercept: bool = True
    weights: np.ndarray | None = None
    #: Whether to fit LinearRegression, Ridge, ElasticNet or LogisticRegression.
    estimator: bool = False
    positive: bool = False
    traits: tuple[str, ...] = ()
    offset: np.ndarray | None = None
    penalty_factor: np.ndarray | None = None
    bounds: tuple[np.ndarray, np.ndarray] | None = None

    def __str__(self):
        words = [
            self.loss + ("" if self.constant is None else f"({self.constant:.3g})"),
            "{}x{}".format(*self.X.shape),
            self.alpha and f"alpha={self.alpha:.1e}",
            self.l1_ratio and f"l1_ratio={self.l1_ratio:g}",
            not self.fit_intercept and "no_intercept",
            self.estimator and "estimator",
            self.positive and "positive",
            *self.traits,
        ]
        return " ".join(filter(None, words))


def outline(seed):
    """The generator, shape and loss of a seed, without the cost of its table."""
    rng = np.random.default_rng(seed)
    shape = str(rng.choice(list(SHAPES), p=list(SHAPES.values())))
    losses = [*LOSSES, *_FAVOURED]
    if shape == "broad":  # Many classes and hundreds of columns are slow to fit, and to judge.
        losses.remove("multinomial")
    if shape == "huge":  # Least squares and the logistic are what such tables are used for.
        losses += _FAVOURED[:5] * 3
    return rng, shape, str(rng.choice(losses))


def problem(seed):
    """A plain problem, to which `fit` may be given an offset, penalty factors or bounds."""
    base, rng = plain_problem(seed), np.random.default_rng([seed, 1])
    for draw in (extras.offset, extras.penalty_factor, extras.bounds):
        if rng.random() < _EXTRA_SHARE and not base.estimator and (drawn := draw(rng, base)):
            base = replace(base, **{draw.__name__: drawn[0]}, traits=(*base.traits, drawn[1]))
    return base


def plain_problem(seed):
    rng, shape, loss = outline(seed)
    alpha, l1_ratio = _penalty(rng, shape, loss)
    X, score, traits = _table(rng, shape, not alpha and loss not in (*RESIDUAL, "gamma"))
    y, y_traits = _targets(rng, loss, score)
    weights, weight_traits = _weights(rng, y, loss)
    traits = [shape, *traits, *y_traits, *weight_traits]
    if rng.random() < 0.2:
        order = np.argsort(y.reshape(len(y), -1)[:, 0], kind="stable")
        X, y, weights = X[order], y[order], None if weights is None else weights[order]
        traits.append("sorted")
    X, layout = _laid_out(rng, X)
    # On float32 input the estimators round their coefficients to float32.
    logistic = loss in ("log_loss", "multinomial") and alpha > 0 and "one_value" not in traits
    share = 0.5 if loss == "squared_error" else 0.15 * logistic
    estimator = layout != "float32" and rng.random() < share
    return Problem(
        X,
        y,
        loss,
        _constant(rng, shape, loss),
        alpha,
        l1_ratio,
        fit_intercept=rng.random() < 0.85,
        weights=weights,
        estimator=estimator,
        positive=estimator and not logistic and rng.random() < 0.4,
        traits=(*traits, layout),
    )


def _penalty(rng, shape, loss):
    l1_ratio = float(rng.choice([0, 0, 0, 1, 1, 0.5]))
    # Many columns under a faint penalty are slow by the solver's own account (docs/solver.md) for
    # hinges and for L1. Small, medium and tall tables cover those.
    slow = shape in ("broad", "wide", "sparse", "huge") and (l1_ratio or LOSSES[loss].has_corners)
    if rng.random() < 0.3 and not slow:
        return 0.0, 0.0
    if slow:
        low, high = {"sparse": (1e-4, 1e-2), "huge": (1e-5, 1e-3)}.get(shape, (3e-3, 0.3))
        return log_uniform(rng, low, high), l1_ratio
    return log_uniform(rng, 1e-8, 1), l1_ratio


def _constant(rng, shape, loss):
    if loss == "quantile":
        tail = log_uniform(rng, 0.001, 0.5)
        return float(rng.choice([0.5, 0.9, tail, 1 - tail]))
    if loss == "huber":  # A delta far below the residuals is slow too, so only on small tables.
        return log_uniform(rng, 0.01 if shape == "small" else 0.5, 10)
    if loss.endswith("epsilon_insensitive"):
        return log_uniform(rng, 0.01, 2)
    return rng.uniform(1.1, 1.9) if loss == "tweedie" else None


def _table(rng, shape, separable):
    """X, the score that it explains, and the names of its awkward columns."""

    def size(low, high):
        return int(log_uniform(rng, low, high))

    if shape in ("sparse", "huge"):
        n = size(320, 1500) if shape == "sparse" else rng.choice([4200, 8300, 12_000])
        m = int(n * rng.uniform(2, 5))
        # Among so many columns, the judge can find the separable rows of one factor only.
        if not separable and rng.random() < 0.3:
            groups, names = [columns.words(rng, m, n)], ["words"]
        else:
            groups, names = [columns.one_hot(rng, m, n, rng.choice([0, 0, 0.5]))], ["one_hot"]
            if not separable and rng.random() < 0.3:
                groups.append(columns.one_hot(rng, m, size(5, 200), 1))
                names.append("crossed")
    else:
        m, n = {
            "small": (size(8, 600), size(1, 12)),
            "medium": (size(1000, 8000), size(10, 60)),
            "tall": (size(20_000, 100_000), size(2, 25)),
            "broad": (size(2000, 4000), size(305, 400)),
            "wide": (size(30, 150), size(210, 420)),
        }[shape]
        groups, names = [columns.plain(rng, m, n)], []
    for index in rng.choice(len(columns.AWKWARD), rng.choice([0, 1, 1, 2, 2, 3]), replace=False):
        groups.append(columns.AWKWARD[index](rng, m))
        names.append(columns.AWKWARD[index].__name__)
    blocks, effects = zip(*groups, strict=True)
    X = sparse.hstack(blocks, format="csr") if sparse.issparse(blocks[0]) else np.hstack(blocks)
    return X, sum(effects) * rng.uniform(0.3, 1.2), names


def _targets(rng, loss, score):
    if loss in (*MARGIN, "multinomial"):
        return _labels(rng, loss, score)
    draw = _measurements if loss in RESIDUAL else _amounts
    y, traits = draw(rng, loss, score)
    if rng.random() < 0.1 and "one_value" not in traits:
        second, more = draw(rng, loss, -score / 2)
        if "one_value" not in more:
            return np.column_stack([y, second]), [*traits, "two_targets", *more]
    return y, traits


def _labels(rng, loss, score):
    m = len(score)
    if loss == "multinomial":
        k = rng.choice([3, 3, 4]) if m < 1000 else 3
        logits = np.outer(score, np.linspace(-1, 1, k))
    else:
        k, logits = 2, np.outer(score, [0, 1.5])
    rare = rng.random() < 0.25
    if rare:  # It keeps enough rows of a large table that no plane separates them by chance.
        logits[:, -1] += special.logit(min(max(0.003, 150 / m if m > 3000 else 0.03), 0.05))
    y = (logits + rng.gumbel(size=(m, k))).argmax(axis=1)
    for label in range(k):
        if label not in y:
            y[rng.choice(np.flatnonzero(y == np.bincount(y).argmax()))] = label
    if k == 2 and rng.random() < 0.01:
        return np.ones(m, dtype=int), ["one_value"]
    return y, ["rare_class"] * rare


def _amounts(rng, loss, score):
    mean = np.exp(np.clip(score, -8, 4)) * log_uniform(rng, 0.1, 20)
    if loss == "gamma":
        return rng.gamma(2.0, mean) * log_uniform(rng, 1, 1e4), []
    if rng.random() < 0.02:
        return np.zeros(len(score)), ["one_value"]
    counts = rng.poisson(mean).astype(float)
    return (rng.gamma(2 * counts, log_uniform(rng, 0.5, 500)) if loss == "tweedie" else counts), []


def _measurements(rng, loss, score):
    m, traits = len(score), []
    y = 3 * score + rng.standard_t(rng.choice([2, 4, 30]), m) + rng.choice([0, 5, 1e4])
    if rng.random() < 0.25:
        y = np.round(y)
        traits.append("ties")
    elif rng.random() < 0.1:
        y = np.maximum(y - np.quantile(y, 0.7), 0)
        traits.append("mostly_zero")
    if rng.random() < (0.4 if loss in PINBALL else 0.15):
        rows = rng.choice(m, rng.integers(1, 2 + m // 50), replace=False)
        y[rows] += rng.choice([-1, 1, 1], len(rows)) * log_uniform(rng, 1e3, 1e10)
        traits.append("outliers")
    return y, traits


def _weights(rng, y, loss):
    kind = rng.choice(["none", "heavy_weights", "zero_weights"], p=[0.6, 0.25, 0.15])
    if kind == "none":
        return None, []
    if kind == "heavy_weights":
        return rng.lognormal(0, 2, len(y)), [str(kind)]
    weights = rng.poisson(1.2, len(y)).astype(float)
    # Every class keeps a row.
    kept = np.unique(y, return_index=True)[1] if loss in (*MARGIN, "multinomial") else [0, 1]
    weights[kept] += 1
    return weights, [str(kind)]


def _laid_out(rng, X):
    if sparse.issparse(X):
        return sparse.csr_array(X), "CSR"
    layout = str(rng.choice(["C", "Fortran", "float32", "CSR"], p=[0.5, 0.2, 0.15, 0.15]))
    convert = {
        "C": np.ascontiguousarray,
        "Fortran": np.asfortranarray,
        "float32": np.float32,
        "CSR": sparse.csr_array,
    }[layout]
    return convert(X), layout
