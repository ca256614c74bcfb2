"""Logistic regression, binary and multinomial."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import numpy as np

from gdfast.estimators import fits, parameters
from gdfast.estimators.base import LinearClassifier, estimator
from gdfast.estimators.labels import Labels
from gdfast.losses import LogLoss, Multinomial
from gdfast.penalty import Penalty

_MAX_ITER = 100


@estimator
class LogisticRegression(LinearClassifier):
    """Minimise C sum(log loss) + l1_ratio |w|_1 + (1 - l1_ratio) |w|_2^2 / 2.

    With more than two classes the loss is the multinomial one.

    Parameters
    ----------
    penalty : {"l2", "l1", "elasticnet", "deprecated"} or None, default="deprecated"
        The default leaves the penalty to `C` and `l1_ratio`. None overrules `C` and means no
        penalty, and "l1" or "l2" overrules `l1_ratio`.
    C : float, default=1.0
        The loss's weight against the penalty. It is positive, and infinity means no penalty.
    alpha : float, default=1.0
        1 / C, which replaces `C` from scikit-learn 1.10 on. Set only one of the two.
    {l1_ratio}
    dual : bool, default=False
        No effect.
    {tol, fit_intercept}
    intercept_scaling : float, default=1
        No effect, since the intercept is not penalised.
    {class_weight, random_state/unused, solver, max_iter, verbose, warm_start, n_jobs, device}

    Attributes
    ----------
    {classes_, coef_/labels, intercept_}
    n_iter_ : ndarray of shape (1,)
        The solver's iterations.
    {solver_, n_features_in_, feature_names_in_, history_}

    Examples
    --------
    >>> from gdfast import LogisticRegression
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> model = LogisticRegression().fit(X, y)
    >>> model.coef_.shape, round(model.score(X, y), 2)
    ((3, 4), 0.97)
    """

    _checks: ClassVar = {
        **parameters.CHECKS,
        "max_iter": parameters.optional(parameters.count_or_zero),
        "penalty": parameters.optional(parameters.one_of("l2", "l1", "elasticnet", "deprecated")),
        "solver": parameters.one_of(
            "auto", "lbfgs", "liblinear", "newton-cg", "newton-cholesky", "sag", "saga"
        ),
    }

    penalty: str | None = "deprecated"
    _: KW_ONLY
    C: float = 1.0
    alpha: float = 1.0
    l1_ratio: float | None = 0.0
    dual: bool = False
    tol: float = 1e-4
    fit_intercept: bool = True
    intercept_scaling: float = 1
    class_weight: Any = None
    random_state: Any = None
    solver: str = "lbfgs"
    max_iter: int = _MAX_ITER
    verbose: int = 0
    warm_start: bool = False
    n_jobs: int | None = None
    device: str | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one score for two classes, or one for each of more.

        Parameters
        ----------
        {X, y/labels, sample_weight}

        Returns
        -------
        {self}

        Examples
        --------
        >>> from gdfast import LogisticRegression
        >>> X, y = [[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"]
        >>> model = LogisticRegression().fit(X, y)
        >>> model.classes_.tolist(), model.coef_.round(2)
        (['no', 'yes'], array([[0.96]]))
        """
        table = self._read(X, y, sample_weight)
        if self.C != 1 and self.alpha != 1:
            raise ValueError("set either C or alpha, which is 1 / C, but not both")
        labels = Labels.of(y)
        class_weights = labels.class_weights(self.class_weight, sample_weight)
        loss = LogLoss() if len(labels.classes) == 2 else Multinomial()
        weights = labels.weighted(class_weights, sample_weight)
        dataset = self._load(table, labels.codes, weights, loss)
        alpha = 0.0 if self.penalty is None else self.alpha / (self.C * dataset.rows.weights.total)
        l1_ratio = self.l1_ratio or 0.0 if self.penalty == "deprecated" else self.l1_ratio
        penalty = Penalty.elastic_net(alpha, parameters.l1_share(self.penalty, l1_ratio))
        start = self._warm_start(table, dataset.n_outputs)
        limit = fits.epoch_limit(self.max_iter, _MAX_ITER)
        fit = self._optimum(dataset, loss, penalty, start, limit)
        self._set_fitted(table, fit)
        self.classes_, self.n_iter_ = labels.classes, np.array([fit.n_iter], np.int32)
        self.solver_ = "gdfast"
        return self

    def _migrate(self, version: int) -> None:
        if version == 1 and hasattr(self, "n_iter_"):
            self.solver_ = "gdfast"
