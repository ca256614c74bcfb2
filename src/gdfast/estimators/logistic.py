"""Logistic regression, binary and multinomial."""

from typing import Any, ClassVar, Self

import numpy as np

from gdfast import loading
from gdfast.estimators import fits, parameters, probabilities
from gdfast.estimators.base import LinearClassifier
from gdfast.estimators.fits import Fit
from gdfast.estimators.labels import Labels
from gdfast.losses import LogLoss, Multinomial
from gdfast.penalty import Penalty

_MAX_ITER = 100


class LogisticRegression(LinearClassifier):
    """Minimise C sum(log loss) + l1_ratio |w|_1 + (1 - l1_ratio) |w|_2^2 / 2.

    Takes the parameters of `sklearn.linear_model.LogisticRegression`, and `device`. `alpha` is
    1 / C, its name from scikit-learn 1.10 on.
    """

    _checks: ClassVar = {
        **parameters.CHECKS,
        "max_iter": parameters.optional(parameters.count_or_zero),
        "penalty": parameters.optional(parameters.one_of("l2", "l1", "elasticnet", "deprecated")),
        "solver": parameters.one_of(
            "auto", "lbfgs", "liblinear", "newton-cg", "newton-cholesky", "sag", "saga"
        ),
    }

    def __init__(
        self,
        penalty: str | None = "deprecated",
        *,
        C: float = 1.0,
        alpha: float = 1.0,
        l1_ratio: float | None = 0.0,
        dual: bool = False,
        tol: float = 1e-4,
        fit_intercept: bool = True,
        intercept_scaling: float = 1,
        class_weight: Any = None,
        random_state: Any = None,
        solver: str = "lbfgs",
        max_iter: int = _MAX_ITER,
        verbose: int = 0,
        warm_start: bool = False,
        n_jobs: int | None = None,
        device: str | None = None,
    ) -> None:
        self.penalty = penalty
        self.C = C
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.dual = dual
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.intercept_scaling = intercept_scaling
        self.class_weight = class_weight
        self.random_state = random_state
        self.solver = solver
        self.max_iter = max_iter
        self.verbose = verbose
        self.warm_start = warm_start
        self.n_jobs = n_jobs
        self.device = device

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one score for two classes, or one for each of more."""
        table = self._read(X, y, sample_weight)
        if self.C != 1 and self.alpha != 1:
            raise ValueError("set either C or alpha, which is 1 / C, but not both")
        labels = Labels.of(y)
        class_weights = labels.class_weights(self.class_weight, sample_weight)
        loss = LogLoss() if len(labels.classes) == 2 else Multinomial()
        dataset = self._load(
            table, labels.codes, labels.weighted(class_weights, sample_weight), loss
        )
        alpha = 0.0 if self.penalty is None else self.alpha / (self.C * dataset.rows.weights.total)
        l1_ratio = self.l1_ratio or 0.0 if self.penalty == "deprecated" else self.l1_ratio
        penalty = Penalty.elastic_net(alpha, parameters.l1_share(self.penalty, l1_ratio))
        start = self._warm_start(table, dataset.n_outputs)
        limit = fits.epoch_limit(self.max_iter, _MAX_ITER)
        fit = (
            self._optimum(dataset, loss, penalty, start, limit)
            if limit
            else Fit.unmoved(dataset, start)
        )
        self._adopt(table, fit)
        self.classes_, self.n_iter_ = labels.classes, np.array([fit.n_iter], np.int32)
        self.solver_ = "gdfast"
        return self

    def predict_proba(self, X: Any) -> Any:
        """The chance of each of `classes_`."""
        return loading.map_rows(probabilities.softmax, self._scores(X))

    def predict_log_proba(self, X: Any) -> Any:
        """The logarithm of `predict_proba`."""
        return probabilities.logarithm(self.predict_proba(X))
