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

    Takes the parameters of `sklearn.linear_model.LinearRegression`, and `device`.
    """

    _: KW_ONLY
    fit_intercept: bool = True
    copy_X: bool = True
    tol: float = 1e-6
    n_jobs: int | None = None
    positive: bool = False
    device: str | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one target, or each column of y."""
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
    """Minimise |y - Xw - b|^2 + alpha |w|_2^2, where `alpha` may be one number for each target.

    Takes the parameters of `sklearn.linear_model.Ridge`, and `device`.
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
        """Fit one target, or each column of y."""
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
    """Minimise mean(y - Xw - b)^2 / 2 + alpha (l1_ratio |w|_1 + (1 - l1_ratio) |w|_2^2 / 2).

    Takes the parameters of `sklearn.linear_model.ElasticNet`, and `device`.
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
        """Fit one target, or each column of y. Input is checked whatever `check_input` says."""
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
        """scikit-learn's own `enet_path`."""
        from sklearn.linear_model import enet_path

        return enet_path(X, y, **options)


@estimator
class Lasso(ElasticNet):
    """Minimise mean(y - Xw - b)^2 / 2 + alpha |w|_1.

    Takes the parameters of `sklearn.linear_model.Lasso`, and `device`.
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
