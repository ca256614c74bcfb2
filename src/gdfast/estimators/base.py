"""What all the estimators share: checks, fitted attributes and predictions."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from gdfast import fitting, loading
from gdfast.arrays import Array
from gdfast.estimators import descriptions, fits, parameters, probabilities, tables
from gdfast.estimators.fits import Fit
from gdfast.estimators.tables import Table
from gdfast.loading import Dataset, inputs, labels
from gdfast.losses import BaseLoss
from gdfast.penalty import Penalty
from gdfast.persistence import Storable

T = TypeVar("T")


@dataclass_transform(eq_default=False)
def estimator(cls: type[T]) -> type[T]:
    """Give `cls` a constructor for its annotated parameters, and complete its docstrings."""
    dataclasses.dataclass(cls, eq=False, repr=False, match_args=False)
    # It must not remain a dataclass: Dask hashes and copies those by their fields alone, which
    # would drop the fitted attributes.
    for name in (
        *inspect.signature(cls).parameters,
        "__dataclass_fields__",
        "__dataclass_params__",
    ):
        delattr(cls, name)
    methods = inspect.getmembers(cls, inspect.isfunction)
    for described in (cls, *(inspect.unwrap(f) for name, f in methods if name[0] != "_")):
        descriptions.fill_in(described)
    return cls


class LinearModel(Storable, BaseEstimator):
    _checks: ClassVar[dict[str, parameters.Check]] = parameters.CHECKS

    coef_: Any
    intercept_: Any

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _check_parameters(self) -> None:
        for name, default, check in self._checked_parameters():
            if (value := getattr(self, name, default)) is not default:
                check(name, value)

    @classmethod
    @functools.cache
    def _checked_parameters(cls) -> list[tuple[str, Any, parameters.Check]]:
        given = inspect.signature(cls).parameters
        return [(key, given[key].default, cls._checks[key]) for key in given if key in cls._checks]

    def _read(self, X: Any, y: Any, sample_weight: Any) -> Table:
        """How every fit begins."""
        self._check_parameters()
        loading.check_pairing(X, y, sample_weight)
        return tables.read(X)

    def _placed(self, table: Table) -> Table:
        """For a fit that loads X once for each target or class."""
        return table._replace(X=loading.placed(table.X, self.device, table.names))

    def _load(self, table: Table, y: Any, sample_weight: Any, loss: BaseLoss) -> Dataset:
        n_jobs = getattr(self, "n_jobs", None)
        with np.errstate(all="ignore"):
            return loading.load(table.X, y, sample_weight, loss, n_jobs, self.device, table.names)

    def _optimum(
        self, dataset: Dataset, loss: BaseLoss, penalty: Penalty, start: Array | None, limit: int
    ) -> Fit:
        if not limit:
            return Fit.at_start(dataset, start)
        method = fitting.Method(tol=fits.tolerance(self.tol), minimum_norm=penalty.absent)
        with fits.watching(limit, getattr(self, "verbose", 0)) as monitor:
            arguments = (dataset, loss, penalty, bool(self.fit_intercept), method, start, monitor)
            return Fit.of(fitting.solve(*arguments), monitor)

    def _warm_start(self, table: Table, n_outputs: int) -> Array | None:
        """The last fit's parameters, or those assigned, if `warm_start` asks for them."""
        if not self.warm_start or getattr(self, "coef_", None) is None:
            return None
        theta = _joined(self._dense_coef(), getattr(self, "intercept_", 0.0))
        if theta.shape != (n_outputs, table.n_columns + 1):
            raise ValueError(
                f"warm_start needs the last fit's {len(theta)} outputs and {theta.shape[1] - 1} "
                f"features, not {n_outputs} and {table.n_columns}"
            )
        theta[:, -1] *= self.fit_intercept
        return theta

    def _set_fitted(self, table: Table, fit: Fit, stacklevel: int = 3) -> None:
        """Become a fitted model. Nothing changes before this, so a failed fit leaves no trace."""
        fit.warn(stacklevel)
        self.n_features_in_ = table.n_columns
        self._delete("feature_names_in_")
        if table.names is not None:
            self.feature_names_in_ = np.array(table.names, object)
        self._set_theta(fit.theta, table.dtype)
        self.history_ = fit.history

    def _delete(self, *attributes: str) -> None:
        for name in vars(self).keys() & attributes:
            delattr(self, name)

    def _set_theta(self, theta: Array, dtype: type) -> None:
        flat = len(theta) == 1 and isinstance(self, RegressorMixin)
        self.coef_ = (theta[0, :-1] if flat else theta[:, :-1]).astype(dtype)
        self.intercept_ = theta[:, -1].astype(dtype)

    def _theta(self) -> Array:
        """Read from `coef_` and `intercept_` each time, since users assign to them."""
        return _joined(self._dense_coef(), self.intercept_)

    def _dense_coef(self) -> Array:
        self._require_fit()
        coef = self.coef_
        if not isinstance(coef, np.ndarray):
            coef = coef.toarray() if sparse.issparse(coef) else np.asarray(coef)
        return coef.reshape(-1, coef.shape[-1])

    def _require_fit(self) -> None:
        if not hasattr(self, "coef_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet; call fit first")

    def _scores(self, X: Any) -> Any:
        """scores[row, output], lazy if X is."""
        coef, table = self._dense_coef(), tables.read_like_training(self, X)
        dtype = table.dtype if coef.dtype == np.float32 else np.float64
        if type(table.X) is np.ndarray and table.X.size * len(coef) <= tables.FEW_PRODUCTS:
            with np.errstate(all="ignore"):
                scores = table.X @ coef.T.astype(np.float64, copy=False) + self.intercept_
            if np.isfinite(scores).all():  # Otherwise the loader names the value at fault.
                return scores.astype(dtype, copy=False)
        return loading.scores(table.X, self._theta(), dtype, table.names)

    def _predictions(self, scores: Any) -> Any:
        raise NotImplementedError

    def _evaluate(
        self,
        metric: Callable[..., float],
        read: Callable[[str, Any], Array],
        X: Any,
        y: Any,
        sample_weight: Any,
    ) -> float:
        """Lazy X and y are computed together, since the order of their rows may not repeat."""
        loading.check_pairing(X, y, sample_weight)
        read_y = functools.partial(read, "y")
        if loading.is_lazy(X):
            from gdfast.loading import dask

            theta, table = self._theta(), tables.read_like_training(self, X)
            scores, y, weights = dask.paired_scores(table.X, theta, y, sample_weight, read_y)
            return metric(y, self._predictions(scores), sample_weight=weights)
        y, weights = loading.computed(y, sample_weight)
        weights = inputs.unmasked("sample_weight", weights)
        return metric(read_y(y), self.predict(X), sample_weight=weights)


class Sparsifiable(LinearModel):
    def sparsify(self) -> Self:
        """Store `coef_` as a CSR array, which is smaller if an L1 penalty has left it mostly zero.

        Returns
        -------
        {self}

        Examples
        --------
        >>> from gdfast import LogisticRegression
        >>> X, y = [[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"]
        >>> LogisticRegression().fit(X, y).sparsify().coef_.format
        'csr'
        """
        self.coef_ = sparse.csr_array(self._dense_coef())
        return self

    def densify(self) -> Self:
        """Store `coef_` as a NumPy array again, after `sparsify`.

        Returns
        -------
        {self}

        Examples
        --------
        >>> from gdfast import LogisticRegression
        >>> X, y = [[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"]
        >>> LogisticRegression().fit(X, y).sparsify().densify().coef_.round(2)
        array([[0.96]])
        """
        self._require_fit()
        if sparse.issparse(self.coef_):
            self.coef_ = self.coef_.toarray()
        return self


class LinearRegressor(RegressorMixin, LinearModel):
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def predict(self, X: Any) -> Any:
        """Predict the mean: X @ coef_.T + intercept_, or its exponential under a log link.

        Parameters
        ----------
        {X/new}

        Returns
        -------
        ndarray of shape (rows,) or (rows, targets)
            float32 if X and `coef_` both are.

        Examples
        --------
        >>> from gdfast import LinearRegression
        >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 7.0]
        >>> LinearRegression().fit(X, y).predict([[10.0]]).round(6)
        array([21.])
        """
        return self._predictions(self._scores(X))

    def _predictions(self, scores: Any) -> Any:
        return scores[:, 0] if np.ndim(self.coef_) == 1 else scores

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Measure R^2, the share of y's variance that the predictions explain.

        Parameters
        ----------
        {X/new, y/targets, sample_weight}

        Returns
        -------
        float
            1 at best, and below 0 if y's mean predicts better. Several targets are averaged.

        Examples
        --------
        >>> from gdfast import Ridge
        >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 7.0]
        >>> round(Ridge(alpha=5.0).fit(X, y).score(X, y), 6)
        0.75
        """
        from sklearn.metrics import r2_score

        return self._evaluate(r2_score, inputs.as_numbers, X, y, sample_weight)


class LinearClassifier(ClassifierMixin, Sparsifiable):
    classes_: Array

    def decision_function(self, X: Any) -> Any:
        """Compute the scores X @ coef_.T + intercept_.

        Parameters
        ----------
        {X/new}

        Returns
        -------
        ndarray of shape (rows,) for two classes, or else (rows, classes)
            Each class's score or, for two classes, that of the second.

        Examples
        --------
        >>> from gdfast import LogisticRegression
        >>> X, y = [[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"]
        >>> LogisticRegression().fit(X, y).decision_function([[0.0], [3.0]]).round(2)
        array([-1.44,  1.44])
        """
        scores = self._scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> Any:
        """Predict the class with the highest score.

        Parameters
        ----------
        {X/new}

        Returns
        -------
        ndarray of shape (rows,)
            Labels from `classes_`.

        Examples
        --------
        >>> from gdfast import LogisticRegression
        >>> X, y = [[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"]
        >>> LogisticRegression().fit(X, y).predict([[0.5], [9.0]]).tolist()
        ['no', 'yes']
        """
        return self._predictions(self._scores(X))

    def _inverse_link(self) -> Callable[[Array], Array]:
        """From scores to probabilities. Raises AttributeError if the loss models none."""
        return probabilities.softmax

    @available_if(lambda model: model._inverse_link())
    def predict_proba(self, X: Any) -> Any:
        """Estimate the probability of each class.

        `SGDClassifier` has this method only under "log_loss", "modified_huber" and "multinomial".

        Parameters
        ----------
        {X/new}

        Returns
        -------
        ndarray of shape (rows, classes)
            In the order of `classes_`. Each row sums to one.

        Examples
        --------
        >>> from gdfast import LogisticRegression
        >>> X, y = [[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"]
        >>> LogisticRegression().fit(X, y).predict_proba([[3.0]]).round(2)
        array([[0.19, 0.81]])
        """
        return loading.map_rows(self._inverse_link(), self._scores(X))

    @available_if(lambda model: model._inverse_link())
    def predict_log_proba(self, X: Any) -> Any:
        """Take the logarithm of `predict_proba`, where the model has that method.

        Parameters
        ----------
        {X/new}

        Returns
        -------
        ndarray of shape (rows, classes)
            Minus infinity where a probability is zero.

        Examples
        --------
        >>> from gdfast import LogisticRegression
        >>> X, y = [[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"]
        >>> LogisticRegression().fit(X, y).predict_log_proba([[1.5]]).round(2)
        array([[-0.69, -0.69]])
        """
        return loading.map_rows(probabilities.logarithm, self.predict_proba(X))

    def _predictions(self, scores: Any) -> Any:
        return loading.map_rows(functools.partial(_best_class, self.classes_), scores)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Measure the accuracy of `predict`.

        Parameters
        ----------
        {X/new, y/labels, sample_weight}

        Returns
        -------
        float
            The weighted share of the rows whose class is predicted.

        Examples
        --------
        >>> from gdfast import LogisticRegression
        >>> X, y = [[0.0], [1.0], [2.0], [3.0]], ["no", "no", "yes", "yes"]
        >>> LogisticRegression().fit(X, y).score(X, ["no", "yes", "yes", "yes"])
        0.75
        """
        from sklearn.metrics import accuracy_score

        return self._evaluate(accuracy_score, labels.as_labels, X, y, sample_weight)


def _joined(coef: Array, intercept: Any) -> Array:
    theta = np.empty((len(coef), coef.shape[1] + 1))
    theta[:, :-1], theta[:, -1] = coef, intercept
    return theta


def best_codes(scores: Array) -> Array:
    """For scores[row, output], each row's predicted position among the classes."""
    return scores[:, 0] > 0 if scores.shape[1] == 1 else scores.argmax(axis=1)


def _best_class(classes: Array, scores: Array) -> Array:
    return classes.take(best_codes(scores))
