"""When runs stop, what they record, and how they fail."""

import re
import warnings

import numpy as np
import pytest
from scipy import sparse

import gdfast
from tests import reference, tables

METHODS = [{"learning_rate": 0.1}, {"learning_rate": 0.01, "batch_size": 8}]


def test_batch_history_is_taken_before_each_update(regression):
    X, y = regression
    longer, shorter = (gdfast.fit(X, y, learning_rate=0.1, alpha=0.5, max_iter=n) for n in (4, 3))
    assert longer.history[0] == pytest.approx(np.mean(y**2) / 2)
    assert longer.history[3] == pytest.approx(shorter.objective, rel=1e-14)


@pytest.mark.parametrize("method", [*METHODS, {}, {"loss": "quantile"}, {"optimizer": "adam"}])
def test_without_tol_every_epoch_runs(regression, method):
    result = gdfast.fit(*regression, tol=None, max_iter=700, **method)
    assert (result.n_iter, len(result.history), result.stop_reason) == (700, 700, "max_iter")


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_tol_has_no_units(regression, scale):
    X, y = regression
    result = gdfast.fit(X, y * scale, learning_rate=0.1)
    assert (result.stop_reason, result.converged) == ("tol", True)
    assert result.n_iter == gdfast.fit(X, y, learning_rate=0.1).n_iter < 1000
    assert result.objective == pytest.approx(gdfast.fit(X, y * scale).objective, rel=1e-8)


@pytest.mark.parametrize("method", [*METHODS, {"loss": "huber"}])
def test_target_loss(regression, method):
    result = gdfast.fit(*regression, target_loss=0.1, **method)
    assert result.stop_reason == "target_loss"
    assert result.history[-1] <= 0.1 < result.history[:-1].min(initial=1)


def test_step_tol(regression):
    seen = []
    result = gdfast.fit(*regression, learning_rate=0.1, step_tol=1e-3, callback=seen.append)
    moves = abs(np.diff([[*state.coef, state.intercept] for state in seen], axis=0)).max(axis=1)
    assert result.stop_reason == "step_tol"
    assert moves[-1] <= 1e-3 < moves[-2]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("rule", [{}, {"step_tol": 1e-2}, {"target_loss": 0.01}])
def test_watching_a_run_does_not_change_it(regression, method, rule):
    plain = gdfast.fit(*regression, **method, **rule)
    watched = gdfast.fit(*regression, callback=lambda _: None, **method, **rule)
    np.testing.assert_array_equal(plain.history, watched.history)
    np.testing.assert_array_equal(plain.coef, watched.coef)


@pytest.mark.parametrize("method", [*METHODS, {"loss": "huber"}, {"optimizer": "adam"}])
def test_a_callback_can_stop_the_run(regression, method):
    seen = []
    result = gdfast.fit(*regression, callback=lambda s: seen.append(s) or s.epoch == 2, **method)
    assert (result.stop_reason, result.n_iter, result.converged) == ("callback", 2, False)
    np.testing.assert_array_equal(seen[-1].coef, result.coef)


@pytest.mark.parametrize("max_iter", [3, 30, 1000])
@pytest.mark.parametrize(
    "method", [{}, {"batch_size": 1}, {"batch_size": 16}, {"optimizer": "momentum"}]
)
def test_a_blow_up_names_its_epoch_and_a_step_that_is_stable(regression, method, max_iter):
    X, y = regression[0] * 1000 + 100, regression[1]
    with pytest.raises(gdfast.DivergenceError, match=r"at epoch \d+") as caught:
        gdfast.fit(X, y, learning_rate=0.01, max_iter=max_iter, **method)
    suggested = float(re.findall(r"learning_rate=(\S+) would", str(caught.value))[0])
    assert suggested == pytest.approx(caught.value.stable_step, rel=0.01)
    assert gdfast.fit(X, y, learning_rate=suggested, **method).objective < 0.9 * np.mean(y**2) / 2


def test_a_slow_blow_up_is_not_returned():
    with pytest.raises(gdfast.DivergenceError):
        gdfast.fit([1.0], [1.0], fit_intercept=False, learning_rate=2.001, max_iter=100)


def test_noise_around_a_perfect_start_is_no_blow_up(regression):
    X, _ = regression
    w = np.array([1.0, -2.0, 3.0])
    result = gdfast.fit(X, X @ w, optimizer="adam", learning_rate=0.1, coef_init=w + 1e-9)
    assert result.coef == pytest.approx(w, abs=0.1)


@pytest.mark.parametrize("batch_size", [None, 1, 32])
@pytest.mark.parametrize("optimizer", ["gd", "momentum", "nesterov", "adagrad", "rmsprop", "adam"])
@pytest.mark.parametrize("loss", ["squared_error", "log_loss", "poisson", "quantile"])
def test_a_named_method_gets_a_stable_step_on_raw_data(loss, optimizer, batch_size):
    rng = np.random.default_rng(0)
    X = tables.raw_units(rng, 300, 4)
    y = reference.targets(loss, tables.signal(rng, X), rng)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gdfast.ConvergenceWarning)
        result = gdfast.fit(X, y, loss=loss, optimizer=optimizer, batch_size=batch_size)
    reached = reference.objective(loss, X, y, reference.parameters(result))
    gap, promised = reached / reference.optimum(loss, X, y) - 1, reference.promised_gap(loss)
    assert gap <= 0.01
    # The verdict is right both ways, but for the slack in gdfast's own estimate of the optimum.
    assert gap <= promised if result.converged else gap > promised / 2
    assert len(caught) == (not result.converged)
    if batch_size is None and loss == "squared_error":
        assert result.converged


def test_a_named_method_that_falls_short_says_so(regression):
    X, y = regression
    with pytest.warns(gdfast.ConvergenceWarning, match="can be reached"):
        result = gdfast.fit(sparse.csr_array(X), y + 95, batch_size=1, max_iter=20)
    assert not result.converged
    assert result.coef == pytest.approx([1, -2, 3], abs=0.05)


def bowl(x):
    return ((x - 3) ** 2).sum(), 2 * (x - 3)


@pytest.mark.parametrize("x0", [0, [0, 1], np.zeros((2, 3))])
@pytest.mark.parametrize("settings", [{}, {"learning_rate": 0.1}, {"optimizer": "adam"}])
def test_minimize_keeps_the_shape(x0, settings):
    result = gdfast.minimize(bowl, x0, **settings)
    np.testing.assert_allclose(result.x, np.full(np.shape(x0), 3.0), atol=1e-6, strict=True)


def test_minimize_reports_a_blow_up():
    with pytest.raises(gdfast.DivergenceError, match=r"learning_rate=0\.5 would"):
        gdfast.minimize(bowl, [0.0], learning_rate=1.5)


def test_minimize_from_a_value_of_zero_into_negative_ones():
    result = gdfast.minimize(lambda x: (x @ x - 4 * x.sum(), 2 * x - 4), [0, 0], learning_rate=0.1)
    assert (result.stop_reason, result.objective) == ("tol", pytest.approx(-8))


def test_minimize_checks_what_the_function_returns():
    with pytest.raises(ValueError, match="gradient has shape"):
        gdfast.minimize(lambda x: (0.0, np.zeros(3)), [0, 0], learning_rate=0.1)
    with pytest.raises(ValueError, match="NaN or infinity at x0"):
        gdfast.minimize(lambda x: (np.nan, x), [0, 0], learning_rate=0.1)


@pytest.mark.parametrize(("shift", "max_iter"), [(-9.0, 1000), (-1e6, 35)])
def test_minimize_blows_up_from_zero_or_below(shift, max_iter):
    with pytest.raises(gdfast.DivergenceError):
        gdfast.minimize(
            lambda x: (bowl(x)[0] + shift, bowl(x)[1]), [0.0], learning_rate=1.1, max_iter=max_iter
        )


@pytest.mark.parametrize("batch_size", [None, 100])
def test_a_ridge_can_blow_up_a_loss_of_bounded_slope(regression, batch_size):
    with pytest.raises(gdfast.DivergenceError):
        gdfast.fit(
            *regression,
            loss="huber",
            alpha=2.1,
            learning_rate=1,
            max_iter=50,
            batch_size=batch_size,
        )


def test_a_blow_up_that_is_still_below_the_start(regression):
    X, y = regression
    with pytest.raises(gdfast.DivergenceError):
        gdfast.fit(X * 3, y + 1000, learning_rate=0.21, max_iter=40)
