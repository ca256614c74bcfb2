"""Least squares under each of scikit-learn's penalties, each with its own scaling of `alpha`."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.utils import metadata_routing

from gdfast.arrays import Array
from gdfast.errors import check_number
from gdfast.estimators import diagnostics, fits, parameters, tables
from gdfast.estimators.base import LinearRegressor, estimator
from gdfast.estimators.fits import Fit
from gdfast.loading import inputs
from gdfast.losses import SquaredError
from gdfast.penalty import Penalty

_LOSS = SquaredError()


class _LeastSquares(LinearRegressor):
    def _penalty(self, alpha: float, l1_ratio: float = 0.0) -> Penalty:
        return Penalty.elastic_net(alpha, l1_ratio, bool(self.positive))

    def _shape_intercept(self, y: Any) -> None:
        """A number for a vector y, or if none was fitted."""
        if not self.fit_intercept:
            self.intercept_ = 0.0
        elif len(y.shape) == 1:
            self.intercept_ = self.intercept_[0]


@estimator
class LinearRegression(_LeastSquares):
    """Minimise |y - Xw - b|^2. Among equally good coefficients, return those of least norm.

    Parameters
    ----------
    {fit_intercept, copy_X}
    tol : float, default=1e-06
        The share of the largest singular value, 1e-7 at least, above which one counts for `rank_`.
        The fit uses every direction that float64 resolves, and takes a `tol` below 1e-9 as its
        relative distance to the optimum.
    {n_jobs, positive, device}

    Attributes
    ----------
    {coef_/targets, intercept_/targets}
    singular_ : ndarray of shape (min(rows, columns),)
        The singular values of X, weighted and, with an intercept, centred; good to 1e-8 of the
        largest. Only for dense X in memory, and not under `positive`.
    rank_ : int
        How many of them `tol` counts.
    {n_features_in_, feature_names_in_, history_}

    Examples
    --------
    >>> from gdfast import LinearRegression
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 7.0]
    >>> model = LinearRegression().fit(X, y)
    >>> model.coef_.round(6), model.rank_
    (array([2.]), 1)
    """

    _: KW_ONLY
    fit_intercept: bool = True
    copy_X: bool = True
    tol: float = 1e-6
    n_jobs: int | None = None
    positive: bool = False
    device: str | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one target, or each column of y.

        Parameters
        ----------
        {X, y/targets, sample_weight}

        Returns
        -------
        {self}

        Examples
        --------
        >>> from gdfast import LinearRegression
        >>> X, y = [[0.0], [1.0], [2.0]], [1.0, 3.0, 99.0]
        >>> LinearRegression().fit(X, y, sample_weight=[1, 1, 0]).coef_.round(6)
        array([2.])
        """
        table, y = self._read(X, y, sample_weight), tables.read_targets(y)
        dataset = self._load(table, y, sample_weight, _LOSS)
        fit = self._optimum(dataset, _LOSS, self._penalty(0.0), None, fits.epoch_limit(None))
        self._set_fitted(table, fit)
        self._shape_intercept(y)
        if len(y.shape) == 2:
            self.coef_ = np.atleast_2d(self.coef_)
        self._delete("singular_", "rank_")
        if isinstance(table.X, np.ndarray) and not self.positive:
            rows = dataset.rows
            row = table.X[0] if sample_weight is None else rows.sample(1).array()[0]
            self.singular_ = diagnostics.singular_values(rows, bool(self.fit_intercept), row)
            least = max(self.tol or 0.0, 1e-7) * self.singular_[0]
            self.rank_ = int(np.count_nonzero(self.singular_ > least))
        return self


def _each_alpha(name: str, value: Any) -> None:
    for alpha in np.ravel(value).tolist():
        check_number(name, alpha)


@estimator
class Ridge(_LeastSquares):
    """Minimise |y - Xw - b|^2 + alpha |w|_2^2.

    Parameters
    ----------
    alpha : float or array of shape (targets,), default=1.0
        The strength of the penalty, zero or more, against the sum of squares rather than the mean.
    {fit_intercept, copy_X}
    max_iter : int or None, default=None
        The most iterations, if it is below 1000. Otherwise the solver gets at least 10,000.
    {tol, solver, positive, random_state/unused, device}

    Attributes
    ----------
    {coef_/targets, intercept_/targets}
    n_iter_ : ndarray of shape (targets,)
        The iterations of the longest run, repeated for each target.
    {solver_, n_features_in_, feature_names_in_, history_}

    Examples
    --------
    >>> from gdfast import Ridge
    >>> X, y = [[0.0], [1.0], [2.0], [3.0]], [1.0, 3.0, 5.0, 7.0]
    >>> Ridge(alpha=5.0).fit(X, y).coef_.round(6)
    array([1.])
    """

    _checks: ClassVar = {
        **parameters.CHECKS,
        "alpha": _each_alpha,
        "solver": parameters.one_of(
            "auto", "svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs"
        ),
    }

    alpha: Any = 1.0
    _: KW_ONLY
    fit_intercept: bool = True
    copy_X: bool = True
    max_iter: int | None = None
    tol: float = 1e-4
    solver: str = "auto"
    positive: bool = False
    random_state: Any = None
    device: str | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one target, or each column of y.

        Parameters
        ----------
        {X, y/targets, sample_weight}

        Returns
        -------
        {self}

        Examples
        --------
        >>> from gdfast import Ridge
        >>> X, Y = [[-1.0], [1.0]], [[-4.0, -4.0], [4.0, 4.0]]
        >>> Ridge(alpha=[2.0, 6.0]).fit(X, Y).coef_.round(6).tolist()
        [[2.0], [1.0]]
        """
        table, y = self._read(X, y, sample_weight), tables.read_targets(y)
        alphas = np.ravel(self.alpha).tolist()
        targets = [y] if len(alphas) == 1 else tables.target_columns(y)
        if len(alphas) != len(targets):
            raise ValueError(f"alpha has {len(alphas)} values but y has {len(targets)} targets")
        inputs.check_parameter_count(len(targets), table.n_columns)
        runs, placed, limit = [], self._placed(table), fits.epoch_limit(self.max_iter)
        for alpha, target in zip(alphas, targets, strict=True):
            dataset = self._load(placed, target, sample_weight, _LOSS)
            penalty = self._penalty(alpha / dataset.rows.weights.total)
            runs.append(self._optimum(dataset, _LOSS, penalty, None, limit))
        fit = Fit.joined(runs)
        self._set_fitted(table, fit)
        self._shape_intercept(y)
        self.n_iter_, self.solver_ = np.full(len(fit.theta), fit.n_iter), "gdfast"
        return self


@estimator
class ElasticNet(_LeastSquares):
    """Minimise mean((y - Xw - b)^2) / 2 + alpha (l1_ratio |w|_1 + (1 - l1_ratio) |w|_2^2 / 2).

    Parameters
    ----------
    {alpha, l1_ratio, fit_intercept, precompute, max_iter, copy_X, tol, warm_start, positive}
    {random_state/unused, selection, device}

    Attributes
    ----------
    {coef_/targets, intercept_/targets}
    {n_iter_/each, dual_gap_}
    {n_features_in_, feature_names_in_, history_}

    Examples
    --------
    >>> from gdfast import ElasticNet
    >>> X, y = [[-1.0, 1.0], [-1.0, -1.0], [1.0, 1.0], [1.0, -1.0]], [-2.5, -3.5, 3.5, 2.5]
    >>> ElasticNet(alpha=2.0).fit(X, y).coef_.round(6).tolist()
    [1.0, 0.0]
    """

    __metadata_request__fit: ClassVar = {"check_input": metadata_routing.UNUSED}

    alpha: float = 1.0
    _: KW_ONLY
    l1_ratio: float = 0.5
    fit_intercept: bool = True
    precompute: Any = False
    max_iter: int = 1000
    copy_X: bool = True
    tol: float = 1e-4
    warm_start: bool = False
    positive: bool = False
    random_state: Any = None
    selection: str = "cyclic"
    device: str | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True) -> Self:
        """Fit one target, or each column of y.

        Parameters
        ----------
        {X, y/targets, sample_weight}
        check_input : bool, default=True
            No effect, since input is always checked.

        Returns
        -------
        {self}

        Examples
        --------
        >>> from gdfast import Lasso
        >>> X, y = [[-1.0, 1.0], [-1.0, -1.0], [1.0, 1.0], [1.0, -1.0]], [-2.5, -3.5, 3.5, 2.5]
        >>> model = Lasso(warm_start=True)
        >>> [model.set_params(alpha=a).fit(X, y).coef_.round(6).tolist() for a in (1.0, 0.25)]
        [[2.0, 0.0], [2.75, 0.25]]
        """
        table, y = self._read(X, y, sample_weight), tables.read_targets(y)
        penalty = self._penalty(self.alpha, self.l1_ratio)
        targets = tables.target_columns(y)
        inputs.check_parameter_count(len(targets), table.n_columns)
        starts, limit = self._warm_start(table, len(targets)), fits.epoch_limit(self.max_iter)
        runs, gaps, placed = [], [], self._placed(table)
        for k, target in enumerate(targets):
            dataset = self._load(placed, target, sample_weight, _LOSS)
            start = None if starts is None else starts[k : k + 1]
            runs.append(self._optimum(dataset, _LOSS, penalty, start, limit))
            gaps.append(diagnostics.duality_gap(dataset.rows, penalty, runs[-1].theta))
        self._set_fitted(table, Fit.joined(runs))
        self._shape_intercept(y)
        self.n_iter_ = runs[0].n_iter if len(runs) == 1 else [run.n_iter for run in runs]
        self.dual_gap_ = gaps[0] if len(runs) == 1 else np.array(gaps)
        return self

    @property
    def sparse_coef_(self) -> Any:
        """`coef_` as a CSR array."""
        return sparse.csr_array(self._dense_coef())

    @staticmethod
    def path(X: Any, y: Any, **options: Any) -> tuple[Array, ...]:
        """Call scikit-learn's own `enet_path`, which fits no intercept.

        Parameters
        ----------
        X : array or sparse matrix of shape (rows, columns)
            The rows.
        {y/targets}
        **options
            The keywords of `sklearn.linear_model.enet_path`.

        Returns
        -------
        alphas : ndarray of shape (alphas,)
            The penalties, in falling order.
        coefs : ndarray of shape (columns, alphas) or (targets, columns, alphas)
            The coefficients under each.
        dual_gaps : ndarray of shape (alphas,)
            The duality gap of each fit.

        Examples
        --------
        >>> from gdfast import ElasticNet
        >>> X, y = [[-1.0, 1.0], [-1.0, -1.0], [1.0, 1.0], [1.0, -1.0]], [-2.5, -3.5, 3.5, 2.5]
        >>> alphas, coefs, _ = ElasticNet.path(X, y, alphas=[1.0, 2.0])
        >>> alphas, coefs[0].round(2)
        (array([2., 1.]), array([1.  , 1.67]))
        """
        from sklearn.linear_model import enet_path

        return enet_path(X, y, **options)


@estimator
class Lasso(ElasticNet):
    """Minimise mean((y - Xw - b)^2) / 2 + alpha |w|_1.

    Parameters
    ----------
    {alpha, fit_intercept, precompute, copy_X, max_iter, tol, warm_start, positive}
    {random_state/unused, selection, device}

    Attributes
    ----------
    {coef_/targets, intercept_/targets}
    {n_iter_/each, dual_gap_}
    {n_features_in_, feature_names_in_, history_}

    Examples
    --------
    >>> from gdfast import Lasso
    >>> X, y = [[-1.0, 1.0], [-1.0, -1.0], [1.0, 1.0], [1.0, -1.0]], [-2.5, -3.5, 3.5, 2.5]
    >>> Lasso(alpha=1.0).fit(X, y).coef_.round(6).tolist()
    [2.0, 0.0]
    """

    alpha: float = 1.0
    _: KW_ONLY
    fit_intercept: bool = True
    precompute: Any = False
    copy_X: bool = True
    max_iter: int = 1000
    tol: float = 1e-4
    warm_start: bool = False
    positive: bool = False
    random_state: Any = None
    selection: str = "cyclic"
    device: str | None = None

    def __post_init__(self) -> None:
        self.l1_ratio = 1.0
