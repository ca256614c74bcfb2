"""Least squares under each of scikit-learn's penalties, each with its own scaling of `alpha`."""

from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.utils import metadata_routing

from gdfast.arrays import Array
from gdfast.errors import check_number
from gdfast.estimators import diagnostics, fits, parameters, tables
from gdfast.estimators.base import LinearRegressor
from gdfast.estimators.fits import Fit
from gdfast.loading import inputs
from gdfast.losses import SquaredError
from gdfast.penalty import Penalty

_LOSS = SquaredError()


class _LeastSquares(LinearRegressor):
    def _shape_intercept(self, y: Any) -> None:
        """A number for a vector y, or if none was fitted."""
        if not self.fit_intercept:
            self.intercept_ = 0.0
        elif len(y.shape) == 1:
            self.intercept_ = self.intercept_[0]


class LinearRegression(_LeastSquares):
    """Minimise |y - Xw - b|^2. Among equally good coefficients, return those of least norm.

    Takes the parameters of `sklearn.linear_model.LinearRegression`, and `device`.
    """

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        tol: float = 1e-6,
        n_jobs: int | None = None,
        positive: bool = False,
        device: str | None = None,
    ) -> None:
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.tol = tol
        self.n_jobs = n_jobs
        self.positive = positive
        self.device = device

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one target, or each column of y."""
        table, y = self._read(X, y, sample_weight), tables.read_targets(y)
        dataset = self._load(table, y, sample_weight, _LOSS)
        penalty = Penalty.elastic_net(0.0, 0.0, bool(self.positive))
        self._adopt(table, self._optimum(dataset, _LOSS, penalty, None, fits.epoch_limit(None)))
        self._shape_intercept(y)
        if len(y.shape) == 2:
            self.coef_ = np.atleast_2d(self.coef_)
        self._forget("singular_", "rank_")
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

    def __init__(
        self,
        alpha: Any = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        solver: str = "auto",
        positive: bool = False,
        random_state: Any = None,
        device: str | None = None,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.max_iter = max_iter
        self.tol = tol
        self.solver = solver
        self.positive = positive
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one target, or each column of y."""
        table, y = self._read(X, y, sample_weight), tables.read_targets(y)
        alphas = np.ravel(self.alpha).tolist()
        targets = [y] if len(alphas) == 1 else tables.target_columns(y)
        if len(alphas) != len(targets):
            raise ValueError(f"alpha has {len(alphas)} values but y has {len(targets)} targets")
        inputs.check_parameter_count(len(targets), table.n_columns)
        runs, placed = [], self._placed(table)
        for alpha, target in zip(alphas, targets, strict=True):
            dataset = self._load(placed, target, sample_weight, _LOSS)
            penalty = Penalty.elastic_net(
                alpha / dataset.rows.weights.total, 0.0, bool(self.positive)
            )
            runs.append(
                self._optimum(dataset, _LOSS, penalty, None, fits.epoch_limit(self.max_iter))
            )
        fit = Fit.joined(runs)
        self._adopt(table, fit)
        self._shape_intercept(y)
        self.n_iter_, self.solver_ = np.full(len(fit.theta), fit.n_iter), "gdfast"
        return self


class ElasticNet(_LeastSquares):
    """Minimise mean(y - Xw - b)^2 / 2 + alpha (l1_ratio |w|_1 + (1 - l1_ratio) |w|_2^2 / 2).

    Takes the parameters of `sklearn.linear_model.ElasticNet`, and `device`.
    """

    __metadata_request__fit: ClassVar = {"check_input": metadata_routing.UNUSED}

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        fit_intercept: bool = True,
        precompute: Any = False,
        max_iter: int = 1000,
        copy_X: bool = True,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        device: str | None = None,
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.precompute = precompute
        self.max_iter = max_iter
        self.copy_X = copy_X
        self.tol = tol
        self.warm_start = warm_start
        self.positive = positive
        self.random_state = random_state
        self.selection = selection
        self.device = device

    def fit(self, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True) -> Self:
        """Fit one target, or each column of y. Input is checked whatever `check_input` says."""
        table, y = self._read(X, y, sample_weight), tables.read_targets(y)
        penalty = Penalty.elastic_net(self.alpha, self.l1_ratio, bool(self.positive))
        targets = tables.target_columns(y)
        inputs.check_parameter_count(len(targets), table.n_columns)
        starts, limit = self._warm_start(table, len(targets)), fits.epoch_limit(self.max_iter)
        runs, gaps, placed = [], [], self._placed(table)
        for k, target in enumerate(targets):
            dataset = self._load(placed, target, sample_weight, _LOSS)
            start = None if starts is None else starts[k : k + 1]
            runs.append(self._optimum(dataset, _LOSS, penalty, start, limit))
            gaps.append(diagnostics.duality_gap(dataset.rows, penalty, runs[-1].theta))
        self._adopt(table, Fit.joined(runs))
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


class Lasso(ElasticNet):
    """Minimise mean(y - Xw - b)^2 / 2 + alpha |w|_1.

    Takes the parameters of `sklearn.linear_model.Lasso`, and `device`.
    """

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        precompute: Any = False,
        copy_X: bool = True,
        max_iter: int = 1000,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        device: str | None = None,
    ) -> None:
        super().__init__(
            alpha,
            l1_ratio=1.0,
            fit_intercept=fit_intercept,
            precompute=precompute,
            max_iter=max_iter,
            copy_X=copy_X,
            tol=tol,
            warm_start=warm_start,
            positive=positive,
            random_state=random_state,
            selection=selection,
            device=device,
        )
