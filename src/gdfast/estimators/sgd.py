"""SGDRegressor and SGDClassifier: their parameters, and their data as tasks to train on."""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np

from gdfast import loading, losses
from gdfast.arrays import Array
from gdfast.estimators import probabilities, tables
from gdfast.estimators.base import LinearClassifier, LinearRegressor, best_codes, estimator
from gdfast.estimators.labels import Labels, sorted_classes
from gdfast.estimators.steps import names_a_method, names_a_step
from gdfast.estimators.training import SGDModel, Task
from gdfast.loading.labels import as_labels
from gdfast.losses import BaseLoss, BinaryLoss, LogLinkLoss, LogLoss, ModifiedHuber, Multinomial
from gdfast.optimizers import Optimizer
from gdfast.schedules import Schedule

#: Classes are fitted in groups that have so many scores and coefficients, and fill whole vectors.
_GROUP_ENTRIES, _GROUP_STEP = 5_000_000, 16
_ALL = slice(None)
_INVERSE_LINKS: dict[type, Callable[[Array], Array]] = {
    LogLoss: probabilities.logistic_against_rest,
    ModifiedHuber: probabilities.clipped_against_rest,
    Multinomial: probabilities.softmax,
}


@estimator
class SGDRegressor(LinearRegressor, SGDModel):
    """Minimise mean(loss) + alpha * penalty, for one target or several.

    By default `fit` returns the optimum and `partial_fit` needs no scaler. With a step, which
    `eta0` or `learning_rate` names, both run scikit-learn's per-sample algorithm, unless
    `optimizer` or `batch_size` names another method. docs/scikit-learn.md has the cases.

    Parameters
    ----------
    loss : str or Loss, default="squared_error"
        "squared_error", "huber", "epsilon_insensitive", "squared_epsilon_insensitive", "quantile",
        "poisson", "gamma", "tweedie", or a regression loss from `gdfast.losses`.
    {penalty/sgd, alpha, l1_ratio/sgd, fit_intercept, max_iter/sgd, tol/sgd, shuffle, verbose}
    {epsilon, n_jobs, random_state, learning_rate, eta0, power_t, early_stopping}
    {validation_fraction, n_iter_no_change, warm_start, average, optimizer, batch_size, device}

    Attributes
    ----------
    {coef_/targets, intercept_, n_iter_/sgd, t_, n_features_in_, feature_names_in_, history_}

    Examples
    --------
    >>> from gdfast import SGDRegressor
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, scaled=False)
    >>> round(SGDRegressor().fit(X, y).score(X, y), 3)
    0.518
    """

    _usual_schedule = "invscaling"

    loss: str | BaseLoss = "squared_error"
    _: KW_ONLY
    penalty: str | None = "l2"
    alpha: float = 1e-4
    l1_ratio: float | None = 0.15
    fit_intercept: bool = True
    max_iter: int = 1000
    tol: float | None = 1e-3
    shuffle: bool = True
    verbose: int = 0
    epsilon: float = 0.1
    n_jobs: int | None = None
    random_state: Any = None
    learning_rate: str | float | Schedule = "auto"
    eta0: float | None = None
    power_t: float = 0.25
    early_stopping: bool = False
    validation_fraction: float = 0.1
    n_iter_no_change: int = 5
    warm_start: bool = False
    average: bool | int = False
    optimizer: str | Optimizer = "auto"
    batch_size: int | None = None
    device: str | None = None

    def fit(
        self,
        X: Any,
        y: Any,
        coef_init: Any = None,
        intercept_init: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Fit one target, or each column of y.

        Parameters
        ----------
        {X, y/targets, coef_init, intercept_init, sample_weight}

        Returns
        -------
        {self}

        Examples
        --------
        >>> from gdfast import SGDRegressor
        >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 7.0]
        >>> SGDRegressor().fit(X, y).coef_.round(2)
        array([2.])
        """
        table, y, loss = self._read(X, y, sample_weight), tables.read_targets(y), self._loss()
        tasks, n_outputs = self._tasks(y, sample_weight)
        start = self._start(table, n_outputs, coef_init, intercept_init)
        self._train(table, tasks, loss, start, self._split(table, y, "ShuffleSplit"))
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn from each of these rows once. If that fails, the model stays as it was.

        Parameters
        ----------
        {X, y/targets, sample_weight}

        Returns
        -------
        {self}

        Examples
        --------
        >>> from gdfast import SGDRegressor
        >>> model = SGDRegressor().partial_fit([[0.0], [1.0]], [1.0, 3.0])
        >>> model.partial_fit([[2.0], [3.0]], [5.0, 7.0]).coef_.round(2)
        array([2.])
        """
        table, y = self._read_chunk(X, y, sample_weight), tables.read_targets(y)
        tasks, n_outputs = self._tasks(y, sample_weight)
        self._partial_fit(table, tasks, self._loss(), n_outputs)
        return self

    def _predictions(self, scores: Any) -> Any:
        return loading.map_rows(self._loss().mean, scores[:, 0] if scores.shape[1] == 1 else scores)

    def _loss(self) -> BaseLoss:
        loss = super()._loss()
        if isinstance(loss, BinaryLoss | Multinomial):
            raise ValueError(f"loss={self.loss!r} is for classes; use SGDClassifier")
        return loss

    def _tasks(self, y: Any, sample_weight: Any) -> tuple[list[Task], int]:
        """Targets share their passes over X, unless each has its own epoch to stop at."""
        columns = tables.target_columns(y)
        if not (names_a_step(self) or self.early_stopping):
            return [Task(y, sample_weight, _ALL)], len(columns)
        tasks = [Task(column, sample_weight, slice(k, k + 1)) for k, column in enumerate(columns)]
        return tasks, len(columns)

    def _validation_score(self, scores: Array, held_out: Task) -> float:
        from sklearn.metrics import r2_score

        return r2_score(held_out.y, self._loss().mean(scores[:, 0]), sample_weight=held_out.weights)


@estimator
class SGDClassifier(LinearClassifier, SGDModel):
    """Minimise mean(loss) + alpha * penalty, for each class against the rest.

    It chooses its method as `SGDRegressor` does.

    Parameters
    ----------
    loss : str or loss, default="hinge"
        "hinge", "log_loss", "modified_huber", "squared_hinge", "perceptron", "multinomial", or an
        object from `gdfast.losses`. "multinomial" fits all classes together. A regression loss
        without a log link is fitted to targets of 1 and -1.
    {penalty/sgd, alpha, l1_ratio/sgd, fit_intercept, max_iter/sgd, tol/sgd, shuffle, verbose}
    {epsilon, n_jobs, random_state, learning_rate, eta0, power_t, early_stopping}
    {validation_fraction, n_iter_no_change, class_weight, warm_start, average, optimizer}
    {batch_size, device}

    Attributes
    ----------
    {classes_, coef_/labels, intercept_, n_iter_/sgd, t_}
    {n_features_in_, feature_names_in_, history_}

    Examples
    --------
    >>> from gdfast import SGDClassifier
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"]
    >>> SGDClassifier("log_loss", alpha=0.25).fit(X, y).predict_proba([[3.0]]).round(2)
    array([[0.19, 0.81]])
    """

    _usual_schedule = "optimal"

    loss: str | BaseLoss = "hinge"
    _: KW_ONLY
    penalty: str | None = "l2"
    alpha: float = 1e-4
    l1_ratio: float | None = 0.15
    fit_intercept: bool = True
    max_iter: int = 1000
    tol: float | None = 1e-3
    shuffle: bool = True
    verbose: int = 0
    epsilon: float = 0.1
    n_jobs: int | None = None
    random_state: Any = None
    learning_rate: str | float | Schedule = "auto"
    eta0: float | None = None
    power_t: float = 0.5
    early_stopping: bool = False
    validation_fraction: float = 0.1
    n_iter_no_change: int = 5
    class_weight: Any = None
    warm_start: bool = False
    average: bool | int = False
    optimizer: str | Optimizer = "auto"
    batch_size: int | None = None
    device: str | None = None

    def fit(
        self,
        X: Any,
        y: Any,
        coef_init: Any = None,
        intercept_init: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Fit one score for two classes, or one for each of more.

        Parameters
        ----------
        {X, y/labels, coef_init, intercept_init, sample_weight}

        Returns
        -------
        {self}

        Examples
        --------
        >>> from gdfast import SGDClassifier
        >>> X, y = [[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"]
        >>> SGDClassifier().fit(X, y).predict([[0.5], [2.5]]).tolist()
        ['no', 'yes']
        """
        table, labels = self._read(X, y, sample_weight), Labels.of(y)
        loss = self._loss_for(labels)
        start = self._start(table, len(_positives(labels)), coef_init, intercept_init)
        split = self._split(table, labels.codes, "StratifiedShuffleSplit")
        apart = names_a_step(self) or names_a_method(self) or split or self.class_weight
        local = table.is_local and not loading.uses_gpu(table.X, self.device)
        size = (
            max(_GROUP_ENTRIES // max(table.X.shape) // _GROUP_STEP, 1) * _GROUP_STEP
            if local
            else 1
        )
        tasks = self._tasks(
            labels, sample_weight, loss, 1 if apart or type(loss) is losses.Perceptron else size
        )
        self._train(table, tasks, loss, start, split)
        self.classes_ = labels.classes
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn from each of these rows once. If that fails, the model stays as it was.

        Parameters
        ----------
        {X, y/labels}
        classes : array of shape (classes,) or None, default=None
            Every label that the stream will hold. The first call needs it; later ones may omit it.
        {sample_weight}

        Returns
        -------
        {self}

        Examples
        --------
        >>> from gdfast import SGDClassifier
        >>> X, y = [[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"]
        >>> model = SGDClassifier()
        >>> for _ in range(20):
        ...     model = model.partial_fit(X, y, classes=["no", "yes"])
        >>> model.predict([[0.0], [3.0]]).tolist()
        ['no', 'yes']
        """
        table = self._read_chunk(X, y, sample_weight)
        if self.class_weight == "balanced":
            raise ValueError(
                "class_weight 'balanced' is not supported for partial_fit, which never sees all of "
                "y; pass the weights as a dict"
            )
        labels = Labels.of(y, self._stream_classes(classes))
        loss = self._loss_for(labels)
        tasks = self._tasks(
            labels, sample_weight, loss, 1 if names_a_step(self) else len(labels.classes)
        )
        self._partial_fit(table, tasks, loss, len(_positives(labels)))
        self.classes_ = labels.classes
        return self

    def _inverse_link(self) -> Callable[[Array], Array]:
        loss = losses.BY_NAME.get(self.loss) if isinstance(self.loss, str) else self.loss
        if type(loss) not in _INVERSE_LINKS:
            raise AttributeError(f"probability estimates are not available for loss={self.loss!r}")
        return _INVERSE_LINKS[type(loss)]

    def _stream_classes(self, classes: Any) -> Array:
        known = getattr(self, "classes_", None)
        if classes is None and known is None:
            raise ValueError("classes must be passed on the first call to partial_fit")
        if known is None:
            return sorted_classes("classes", classes)
        given = known if classes is None else as_labels("classes", classes)
        if given is not known and set(given.tolist()) != set(known.tolist()):
            raise ValueError(f"classes={classes} is not the same as on the last call, {known}")
        return known

    def _loss_for(self, labels: Labels) -> BaseLoss:
        loss = self._loss()
        if isinstance(loss, LogLinkLoss):
            raise ValueError(f"loss={self.loss!r} is for amounts, not classes; use SGDRegressor")
        return LogLoss() if isinstance(loss, Multinomial) and len(labels.classes) == 2 else loss

    def _tasks(
        self, labels: Labels, sample_weight: Any, loss: BaseLoss, group_size: int
    ) -> Iterator[Task]:
        """Classes against the rest come in groups, which share their weights."""
        # scikit-learn's algorithm balances the classes by their counts, whatever the rows weigh.
        counted = None if names_a_step(self) else sample_weight
        class_weights = labels.class_weights(self.class_weight, counted)
        codes, positives = np.arange(len(labels.classes)), _positives(labels)
        if isinstance(loss, Multinomial):
            yield Task(labels.codes, labels.weighted(class_weights, sample_weight), _ALL)
        elif group_size > 1 or len(positives) == 1:
            weights = labels.weighted(class_weights, sample_weight)
            for first in range(0, len(positives), group_size):
                group = slice(first, first + group_size)
                signs = 2 * (codes[:, None] == positives[group]).astype(np.float32) - 1
                yield Task(labels.lookup(signs), weights, group)
        else:
            for k in positives:  # A class's weight counts only against the rest, not among them.
                own = None if class_weights is None else np.where(codes == k, class_weights, 1.0)
                signs = labels.lookup(np.where(codes == k, 1.0, -1.0))
                yield Task(signs, labels.weighted(own, sample_weight), slice(k, k + 1))

    def _validation_score(self, scores: Array, held_out: Task) -> float:
        truth = held_out.y.ravel() > 0 if scores.shape[1] == 1 else held_out.y
        return float(np.average(best_codes(scores) == truth, weights=held_out.weights))


def _positives(labels: Labels) -> range:
    """The classes that have a score of their own."""
    return range(len(labels.classes) == 2, len(labels.classes))
