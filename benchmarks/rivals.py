"""Other libraries' solvers, set up to minimise gdfast's objective as fast as they can.

Each takes a `Problem`, a copy of its X that may be overwritten to save time, and a tolerance. It
returns the coefficients and the intercept.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

#: Tolerances stop the solvers; this only keeps a hopeless run from lasting for hours.
_MAX_ITER = 2000
_MAX_SAGA_EPOCHS = 200


class Rival(NamedTuple):
    name: str
    module: str
    solve: Callable
    #: The layouts that it reads without converting: "C" is by rows or CSR, "F" by columns or CSC.
    orders: str = "CF"
    #: Where the search for its tolerance starts. None for a direct method.
    tol: float | None = 1e-3
    #: It is far behind on large data, so only `--full` runs it there.
    slow: bool = False
    #: It forms the whole curvature matrix at every step, which makes it slow on many columns.
    slow_when_wide: bool = False


def _fitted(model, X, y):
    model.fit(X, y)
    return model.coef_, model.intercept_


def _linear_model(library):
    return importlib.import_module(f"{library}.linear_model")


def _ridge(problem, X, tol, library="sklearn", solver="auto"):
    alpha = problem.alpha * len(problem.y)
    model = _linear_model(library).Ridge(alpha, solver=solver, tol=tol or 0, copy_X=False)
    return _fitted(model, X, problem.y)


def _logistic(problem, X, tol, library="sklearn", max_iter=_MAX_ITER, **options):
    C = 1 / (max(problem.alpha, 1e-12) * len(problem.y))  # liblinear needs some penalty.
    model = _linear_model(library).LogisticRegression(
        C=C, l1_ratio=problem.l1_ratio, tol=tol, max_iter=max_iter, **options
    )
    return _fitted(model, X, problem.y)


def _log_link(problem, X, tol, solver):
    regressor = getattr(_linear_model("sklearn"), f"{problem.loss.title()}Regressor")
    model = regressor(alpha=problem.alpha, solver=solver, tol=tol, max_iter=_MAX_ITER)
    return _fitted(model, X, problem.y)


def _elastic_net(problem, X, tol, precompute):
    options = {"tol": tol, "precompute": precompute, "max_iter": 10 * _MAX_ITER, "copy_X": False}
    model = _linear_model("sklearn").ElasticNet(problem.alpha, l1_ratio=problem.l1_ratio, **options)
    return _fitted(model, X, problem.y)


def _huber(problem, X, tol):
    # It fits a scale too. With this epsilon, its threshold at the optimum is gdfast's delta of 1.
    epsilon = 1 / problem.optimum.clipped_rms
    model = _linear_model("sklearn").HuberRegressor(
        epsilon=epsilon, alpha=0, tol=tol * len(problem.y), max_iter=_MAX_ITER
    )
    return _fitted(model, X, problem.y)


def _glum(problem, X, tol, solver="auto"):
    import glum

    family = {"squared_error": "normal", "log_loss": "binomial"}.get(problem.loss, problem.loss)
    model = glum.GeneralizedLinearRegressor(
        family=family,
        alpha=problem.alpha,
        l1_ratio=problem.l1_ratio,
        solver=solver,
        gradient_tol=tol,
        max_iter=_MAX_ITER,
    )
    return _fitted(model, X, problem.y)


def _skglm(problem, X, tol):
    from skglm import datafits, penalties, solvers

    datafit, solver = {
        "squared_error": (datafits.Quadratic(), solvers.AndersonCD),
        "huber": (datafits.Huber(1.0), solvers.AndersonCD),
        "log_loss": (datafits.Logistic(), solvers.ProxNewton),
        "poisson": (datafits.Poisson(), solvers.ProxNewton),
        "gamma": (datafits.Gamma(), solvers.ProxNewton),
    }[problem.loss]
    y = 2 * problem.y - 1 if problem.loss == "log_loss" else problem.y
    # Without L1 every column is active, and growing a working set would waste time.
    working_set = 10 if problem.l1_ratio else X.shape[1]
    penalty = penalties.L1_plus_L2(problem.alpha, problem.l1_ratio)
    theta, *_ = solver(tol=tol, p0=working_set).solve(X, y, datafit, penalty)
    return theta[:-1], theta[-1]


def _statsmodels(problem, X, tol):
    import statsmodels.api as sm

    X, y = np.column_stack([X, np.ones(len(problem.y))]), problem.y
    gamma = sm.families.Gamma(sm.families.links.Log())
    newton = {"method": "newton", "tol": tol, "disp": False, "skip_hessian": True}
    fit = {
        "squared_error": lambda: sm.OLS(y, X, hasconst=True).fit(method="qr"),
        "log_loss": lambda: sm.Logit(y, X, hasconst=True, check_rank=False).fit(**newton),
        "poisson": lambda: sm.Poisson(y, X, hasconst=True, check_rank=False).fit(**newton),
        "gamma": lambda: sm.GLM(y, X, gamma, hasconst=True).fit(rtol=tol, wls_method="qr"),
        "quantile": lambda: sm.QuantReg(y, X, hasconst=True).fit(vcov="iid", p_tol=tol),
        "huber": lambda: sm.RLM(y, X, sm.robust.norms.HuberT(1.0), hasconst=True).fit(
            scale_est=lambda *_: 1.0, conv="coefs", tol=tol
        ),
    }
    theta = fit[problem.loss]().params
    return theta[:-1], theta[-1]


def _scikit_learn(name, solve, orders="C", tol=1e-3, **options):
    return Rival(f"scikit-learn {name}", "sklearn", partial(solve, **options), orders, tol)


def _intelex(name, solve, orders="C", tol=1e-3, **options):
    solve = partial(solve, library="sklearnex", **options)
    return Rival(f"intelex {name}", "sklearnex", solve, orders, tol)


def _slow(*rivals):
    return [rival._replace(slow=True) for rival in rivals]


GLUM = Rival("glum", "glum", _glum, slow_when_wide=True)
SKGLM = Rival("skglm", "skglm", _skglm, "F")
STATSMODELS = Rival("statsmodels", "statsmodels", _statsmodels, "C", tol=1e-1)

_CHOLESKY = _scikit_learn("Cholesky", _ridge, "CF", tol=None, solver="cholesky")
_COORDINATE_DESCENT = _scikit_learn("CD", _elastic_net, "F", precompute=False)
_LSQR = _scikit_learn("LSQR", _ridge, "CF", solver="lsqr")
_LBFGS = _scikit_learn("L-BFGS", _logistic, solver="lbfgs")
_NEWTON_CG = _scikit_learn("Newton-CG", _logistic, solver="newton-cg")
_NEWTON_CHOLESKY = _scikit_learn("Newton-Cholesky", _logistic, solver="newton-cholesky")
_NEWTON_CHOLESKY = _NEWTON_CHOLESKY._replace(slow_when_wide=True)
_SAGA = _scikit_learn("SAGA", _logistic, solver="saga", max_iter=_MAX_SAGA_EPOCHS, random_state=0)
# liblinear penalises the intercept, but hardly at all once its column is this large.
_LIBLINEAR = _scikit_learn("liblinear", _logistic, solver="liblinear", intercept_scaling=10)
# Its tolerance is on a sum over the rows, not on their mean.
_INTELEX_LBFGS = _intelex("L-BFGS", _logistic, tol=1.0, solver="lbfgs")
_INTELEX_NEWTON_CG = _intelex("Newton-CG", _logistic, solver="newton-cg")

# The likeliest winners come first in each list, which lets the search drop the others sooner.
RIDGE = [
    _intelex("Cholesky", _ridge, "CF", tol=None),
    _CHOLESKY,
    _LSQR,
    *_slow(GLUM),
]
LEAST_SQUARES = [*RIDGE, *_slow(STATSMODELS._replace(tol=None))]
WIDE_RIDGE = [_CHOLESKY, _LSQR]
SPARSE_RIDGE = [_LSQR, _scikit_learn("CG", _ridge, "CF", solver="sparse_cg")]
MULTINOMIAL = [_INTELEX_LBFGS, _LBFGS, *_slow(_NEWTON_CG, _NEWTON_CHOLESKY)]
PENALISED_LOGISTIC = [
    *(_INTELEX_LBFGS, _LBFGS, _NEWTON_CHOLESKY, GLUM),
    *_slow(_INTELEX_NEWTON_CG, _NEWTON_CG, _LIBLINEAR, _SAGA),
]
LOGISTIC = [*PENALISED_LOGISTIC, *_slow(STATSMODELS)]
SPARSE_LOGISTIC = [
    *(_NEWTON_CG, _LBFGS, _LIBLINEAR, _SAGA),
    *_slow(GLUM._replace(name="glum L-BFGS", solve=partial(_glum, solver="lbfgs"), orders="F")),
]
SPARSE_MULTINOMIAL = [_NEWTON_CG, _SAGA, _LBFGS]
SPARSE_L1_LOGISTIC = [_LIBLINEAR, SKGLM, _SAGA]
LOG_LINK = [
    _scikit_learn("L-BFGS", _log_link, "CF", solver="lbfgs"),
    _scikit_learn("Newton-Cholesky", _log_link, "CF", solver="newton-cholesky"),
    GLUM,
    *_slow(STATSMODELS),
]
HUBER = [SKGLM, _scikit_learn("L-BFGS", _huber, "CF"), *_slow(STATSMODELS._replace(tol=1e-2))]
# scikit-learn's linear program takes minutes at these sizes.
QUANTILE = [STATSMODELS]
ELASTIC_NET = [
    _scikit_learn("Gram CD", _elastic_net, "F", precompute=True),
    _COORDINATE_DESCENT,
    SKGLM,
    GLUM,
]
WIDE_LASSO = [SKGLM, _COORDINATE_DESCENT]
