"""Update rules against `torch.optim`, and schedules against their formulas."""

import json

import numpy as np
import pytest
from scipy import sparse

import gdfast
from gdfast import optimizers, schedules
from tests import record_torch as recorded

TRAJECTORIES = json.loads(recorded.RECORDING.read_text())


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("batch_size", recorded.BATCH_SIZES)
@pytest.mark.parametrize("rule", recorded.RULES)
def test_fit_follows_torch(rule, batch_size, form):
    X, y = recorded.data()
    seen = []
    settings = {
        "optimizer": rule,
        "batch_size": batch_size,
        "learning_rate": recorded.RATE,
        "alpha": recorded.ALPHA,
        "max_iter": recorded.EPOCHS,
        "shuffle": False,
    }
    gdfast.fit(form(X), y, callback=lambda s: seen.append([*s.coef, s.intercept]), **settings)
    np.testing.assert_allclose(seen, TRAJECTORIES[f"{rule} {batch_size}"], rtol=1e-12)
    assert list(gdfast.fit(form(X), y, **settings).coef) == seen[-1][:-1]


@pytest.mark.parametrize("rule", recorded.RULES)
def test_minimize_follows_torch(rule):
    X, y = recorded.data()
    design, ridge = np.column_stack([X, np.ones(len(X))]), recorded.ALPHA * np.array([1, 1, 1, 0])

    def value_and_grad(x):
        residual = design @ x - y
        return (np.mean(residual**2) + ridge @ x**2) / 2, design.T @ residual / len(y) + ridge * x

    seen = []
    gdfast.minimize(
        value_and_grad,
        np.zeros(4),
        optimizer=rule,
        learning_rate=recorded.RATE,
        max_iter=recorded.EPOCHS,
        callback=lambda state: seen.append(state.x),
    )
    np.testing.assert_allclose(seen, TRAJECTORIES[f"{rule} 11"], rtol=1e-12)


def test_a_rule_takes_its_constants():
    X, y = recorded.data()
    still = gdfast.fit(X, y, optimizer=optimizers.Momentum(0.0), learning_rate=0.1, max_iter=5)
    np.testing.assert_array_equal(still.coef, gdfast.fit(X, y, learning_rate=0.1, max_iter=5).coef)


STEPS = np.arange(12)
EPOCHS = STEPS // 2


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (schedules.Constant(0.1), np.full(12, 0.1)),
        (schedules.InverseScaling(0.1, power=0.5), 0.1 / np.sqrt(STEPS + 1)),
        (schedules.Exponential(0.1, decay=0.8), 0.1 * 0.8**EPOCHS),
        (schedules.Step(0.1, every=4, decay=0.5), np.where(EPOCHS < 4, 0.1, 0.05)),
        (schedules.Cosine(0.1, epochs=4), 0.05 * (1 + np.cos(np.pi * np.minimum(EPOCHS / 4, 1)))),
    ],
)
def test_schedules(schedule, rates):
    # With x = y = 1, each step multiplies the error by 1 - rate.
    result = gdfast.fit(
        [1, 1], [1, 1], fit_intercept=False, learning_rate=schedule, batch_size=1, max_iter=6
    )
    assert 1 - result.coef[0] == pytest.approx(np.prod(1 - rates), rel=1e-13)


@pytest.mark.parametrize("rule", recorded.RULES)
def test_l1_under_every_rule_settles_on_the_lasso(rule):
    X, y = recorded.data()
    best = gdfast.fit(X, y, alpha=0.6, l1_ratio=1)
    rate = schedules.Cosine(0.5 if rule == "adagrad" else 0.05, 3000)
    result = gdfast.fit(
        X, y, alpha=0.6, l1_ratio=1, optimizer=rule, learning_rate=rate, max_iter=3000
    )
    assert (best.coef == 0).any()
    np.testing.assert_array_equal(result.coef == 0, best.coef == 0)
    assert result.objective == pytest.approx(best.objective, rel=1e-5)


@pytest.mark.parametrize("shape", [(), (2, 3), (70_000,)])
def test_minimize_lets_the_function_keep_and_overwrite_its_arrays(shape):
    given, reused = [], np.empty(shape)

    def bowl(x):
        given.append(x)
        reused[...] = x
        x *= -1
        return (reused**2).sum() / 2, reused

    result = gdfast.minimize(bowl, np.ones(shape), learning_rate=0.5, max_iter=40, step_tol=2e-3)
    assert (result.stop_reason, result.n_iter) == ("step_tol", 9)
    np.testing.assert_array_equal(result.x, np.full(shape, 0.5**9))
    for step, x in enumerate(given[:9]):
        np.testing.assert_array_equal(x, np.full(shape, -(0.5**step)))
