"""Losses and solvers in plain NumPy and SciPy, sharing no code with gdfast."""

import numpy as np
from scipy import optimize, sparse, special


def _sign(y):
    return np.where(y > 0, 1.0, -1.0)


def _ramp(t):
    return np.maximum(t, 0.0)


def _tweedie(z, y):
    ratio = y * np.exp(np.where(y > 0, -z / 2, 0))
    return 2 * ratio + 2 * np.exp(z / 2) - 4 * np.sqrt(y), np.exp(z / 2) - ratio


def _softmax(z, y):
    onehot = np.eye(z.shape[1])[y.astype(int).ravel()]
    value = special.logsumexp(z, axis=1) - (z * onehot).sum(axis=1)
    return value[:, None], special.softmax(z, axis=1) - onehot


#: name -> (z, y) -> (value, derivative), at each loss's default constants.
LOSSES = {
    "squared_error": lambda z, y: ((z - y) ** 2 / 2, z - y),
    "huber": lambda z, y: (special.huber(1.0, z - y), np.clip(z - y, -1, 1)),
    "epsilon_insensitive": lambda z, y: (
        _ramp(abs(z - y) - 0.1),
        np.sign(z - y) * (abs(z - y) > 0.1),
    ),
    "squared_epsilon_insensitive": lambda z, y: (
        _ramp(abs(z - y) - 0.1) ** 2,
        2 * np.sign(z - y) * _ramp(abs(z - y) - 0.1),
    ),
    "quantile": lambda z, y: (abs(z - y) / 2, np.sign(z - y) / 2),
    "poisson": lambda z, y: (special.xlogy(y, y) - y * z - y + np.exp(z), np.exp(z) - y),
    "gamma": lambda z, y: (z - np.log(y) + y * np.exp(-z) - 1, 1 - y * np.exp(-z)),
    "tweedie": _tweedie,
    "log_loss": lambda z, y: (np.logaddexp(0, -_sign(y) * z), special.expit(z) - (y > 0)),
    "hinge": lambda z, y: (_ramp(1 - _sign(y) * z), -_sign(y) * (_sign(y) * z <= 1)),
    "squared_hinge": lambda z, y: (
        _ramp(1 - _sign(y) * z) ** 2,
        -2 * _sign(y) * _ramp(1 - _sign(y) * z),
    ),
    "modified_huber": lambda z, y: (
        np.where(_sign(y) * z < -1, -4 * _sign(y) * z, _ramp(1 - _sign(y) * z) ** 2),
        -2 * _sign(y) * np.clip(1 - _sign(y) * z, 0, 2),
    ),
    "perceptron": lambda z, y: (_ramp(-_sign(y) * z), -_sign(y) * (_sign(y) * z <= 0)),
    "multinomial": _softmax,
}
KINKED = ("epsilon_insensitive", "quantile", "hinge")
SMOOTH = tuple(name for name in LOSSES if name not in (*KINKED, "perceptron"))
BINARY = ("log_loss", "hinge", "squared_hinge", "modified_huber", "perceptron")


def promised_gap(loss):
    """Relative to the optimum, as in docs/solver.md."""
    return {"hinge": 1e-3, "quantile": 1e-6, "epsilon_insensitive": 1e-6}.get(loss, 1e-8)


def dense(X):
    return np.asarray(X.toarray() if sparse.issparse(X) else X, dtype=np.float64)


def targets(loss, signal, rng):
    """Noisy targets in the loss's domain, for a score of about unit size."""
    if loss in BINARY:
        return (rng.random(signal.shape) < special.expit(2 * signal)).astype(float)
    if loss == "multinomial":
        scores = np.outer(signal, [-1.0, 0.0, 1.0])
        return (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    if loss in ("poisson", "tweedie"):
        return rng.poisson(np.exp(np.clip(signal, -5, 5))).astype(float)
    if loss == "gamma":
        return rng.gamma(2.0, np.exp(np.clip(signal, -5, 5)))
    return 5 + 3 * signal + rng.standard_t(4, signal.shape)


def mean_loss_and_gradient(loss, X, y, theta, weights=None):
    """For theta[output, column + 1], the intercept last."""
    weights = np.ones(len(y)) if weights is None else weights
    weights = (weights / weights.sum())[:, None]
    z = X @ theta[:, :-1].T + theta[:, -1]
    value, slope = LOSSES[loss](z, np.reshape(y, (len(y), -1)).astype(float))
    gradient = np.column_stack([(X.T @ (weights * slope)).T, (weights * slope).sum(axis=0)])
    return (weights * value).sum(), gradient


def parameters(result):
    return np.column_stack([np.atleast_2d(result.coef), np.atleast_1d(result.intercept)])


def objective(loss, X, y, theta, alpha=0.0, l1_ratio=0.0, weights=None):
    w = theta[:, :-1]
    penalty = alpha * (l1_ratio * abs(w).sum() + (1 - l1_ratio) / 2 * (w**2).sum())
    X = X if sparse.issparse(X) else dense(X)
    return mean_loss_and_gradient(loss, X, y, theta, weights)[0] + penalty


def optimum(loss, X, y, alpha=0.0, l1_ratio=0.0, weights=None):
    """The least objective, with an intercept."""
    X = dense(X)
    X = X - X[0]
    X -= X.mean(axis=0)
    l1, l2 = alpha * l1_ratio, alpha * (1 - l1_ratio)
    scale = np.sqrt(X.var(axis=0) + l2)
    scale[scale == 0] = 1.0
    if loss in KINKED:
        assert l2 == 0, "a linear program has no ridge"
        return _linear_program(loss, X / scale, y, l1 / scale, weights)
    if l1:
        return _split_signs(loss, X / scale, y, l1 / scale, l2 / scale**2, weights)
    # In an orthonormal basis of the columns and the ridge, quasi-Newton converges quickly.
    stacked = np.vstack([X / np.sqrt(len(X)), np.sqrt(l2) * np.eye(X.shape[1])]) / scale
    _, singular, rotation = np.linalg.svd(stacked, full_matrices=False)
    kept = singular > 1e-11
    basis = rotation[kept].T / singular[kept] / scale[:, None]
    return _smooth(loss, X @ basis, y, l2 * basis.T @ basis, weights)


def _n_outputs(loss, y):
    return int(y.max()) + 1 if loss == "multinomial" else np.reshape(y, (len(y), -1)).shape[1]


def _minimize(function, size, bounds=None):
    x, options = np.zeros(size), {"ftol": 0, "gtol": 0, "maxiter": 5000, "maxcor": 40, "maxls": 80}
    with np.errstate(all="ignore"):
        for _ in range(3):
            found = optimize.minimize(
                function, x, jac=True, method="L-BFGS-B", bounds=bounds, options=options
            )
            x = found.x
    return found.fun


def _smooth(loss, X, y, ridge, weights):
    shape = (_n_outputs(loss, y), X.shape[1] + 1)

    def function(x):
        theta = x.reshape(shape)
        value, gradient = mean_loss_and_gradient(loss, X, y, theta, weights)
        pull = theta[:, :-1] @ ridge
        gradient[:, :-1] += pull
        return value + (pull * theta[:, :-1]).sum() / 2, gradient.ravel()

    return _minimize(function, np.prod(shape))


def _split_signs(loss, X, y, l1, l2, weights):
    """w = up - down with both non-negative, which makes the L1 term linear."""
    shape = (2, _n_outputs(loss, y), X.shape[1] + 1)
    l1, l2 = np.append(l1, 0.0), np.append(l2, 0.0)

    def function(x):
        up, down = x.reshape(shape)
        theta = up - down
        value, gradient = mean_loss_and_gradient(loss, X, y, theta, weights)
        value += (l1 * (up + down) + l2 * theta**2 / 2).sum()
        gradient += l2 * theta
        return value, np.ravel([l1 + gradient, l1 - gradient])

    return _minimize(function, np.prod(shape), optimize.Bounds(0, np.inf))


def _linear_program(loss, X, y, l1, weights):
    """Variables: the parameters' two signs, then each row's loss, which lies above its lines."""
    m = len(y)
    design = sparse.csr_array(np.column_stack([X, np.ones(m)]))
    lines = {
        "quantile": [(np.full(m, 0.5), -y / 2), (np.full(m, -0.5), y / 2)],
        "epsilon_insensitive": [(np.ones(m), -y - 0.1), (-np.ones(m), y - 0.1)],
        "hinge": [(-_sign(y), np.ones(m))],
    }[loss]
    rows = [sparse.diags_array(slope) @ design for slope, _ in lines]
    matrix = sparse.vstack([sparse.hstack([row, -row, -sparse.eye_array(m)]) for row in rows])
    weights = np.ones(m) if weights is None else weights
    cost = np.concatenate([l1, [0], l1, [0], weights / weights.sum()])
    return optimize.linprog(cost, matrix, -np.concatenate([offset for _, offset in lines])).fun
