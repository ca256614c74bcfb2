"""The judge finds known optima, and faults answers that fall short of them."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

import gdfast
from tests import reference, tables
from tests.differential import recession, trial
from tests.differential.judge import Answer, Verdict, judge, targets, witness
from tests.differential.losses import LOSSES
from tests.differential.objective import Objective
from tests.differential.problems import Problem

DEFAULTS = {
    "huber": 1.0,
    "epsilon_insensitive": 0.1,
    "squared_epsilon_insensitive": 0.1,
    "quantile": 0.5,
    "tweedie": 1.5,
}
UNATTAINED = {
    "warnings": (gdfast.ConvergenceWarning(),),
    "converged": False,
    "stop_reason": "no_finite_optimum",
}


def ordinary(loss, **options):
    rng = np.random.default_rng(0)
    X = tables.raw_units(rng, 200, 4)
    y = reference.targets(loss, tables.signal(rng, X), rng)
    return Problem(X, y, loss, DEFAULTS.get(loss), weights=rng.exponential(size=200), **options)


def solved(problem):
    """The judge's own optimum."""
    theta = np.zeros((problem.X.shape[1] + 1, 3 if problem.loss == "multinomial" else 1))
    with np.errstate(all="ignore"):
        for _ in range(2):  # Its accuracy is relative to the objective that it starts from.
            theta = witness(*targets(problem, theta)[0]).theta
    return theta.astype(float)


def least(problem):
    return Objective(problem, problem.y, None).value(solved(problem))


def verdict(problem, theta, **claims):
    return judge(problem, Answer(theta, **claims)).verdict


@pytest.mark.parametrize("alpha", [0, 0.01])
@pytest.mark.parametrize("loss", LOSSES)
def test_agrees_with_highs_and_lbfgs(loss, alpha):
    problem = ordinary(loss, alpha=alpha, l1_ratio=1 if loss in reference.KINKED else 0.5)
    expected = reference.optimum(
        loss, problem.X, problem.y, alpha, problem.l1_ratio, problem.weights
    )
    assert least(problem) == pytest.approx(expected, rel=1e-7 if loss in reference.KINKED else 1e-9)


@pytest.mark.parametrize("loss", LOSSES)
def test_passes_the_optimum_and_faults_a_perturbed_one(loss):
    problem = ordinary(loss, alpha=1e-3)
    theta = solved(problem)
    assert verdict(problem, theta) is Verdict.RIGHT
    theta[-1, 0] += 0.3 if loss == "hinge" else 3e-3
    assert verdict(problem, theta) is Verdict.WRONG


def test_faults_a_truncated_fit_that_claims_to_have_converged():
    problem = ordinary("poisson")
    assert verdict(problem, trial.fit(problem, max_iter=2).theta) is Verdict.WRONG


def test_faults_a_misreported_objective_and_a_needless_warning():
    problem = ordinary("gamma")
    theta, value = solved(problem), float(least(problem))
    assert verdict(problem, theta, objective=value) is Verdict.RIGHT
    assert verdict(problem, theta, objective=value * (1 + 1e-7)) is Verdict.WRONG
    assert verdict(problem, theta, warnings=(RuntimeWarning(),)) is Verdict.FALSE_WARNING


def test_sees_past_a_sentinel():
    X = np.array([[-2, -1, -0.5, 0.5, 1, 2, 9999999999]]).T
    problem = Problem(X, np.array([0, 0, 1, 0, 1, 1, 1]), "log_loss", alpha=1 / 7)
    assert solved(problem)[0, 0] == pytest.approx(0.76046, abs=1e-5)
    assert verdict(problem, np.array([[2e-9], [0]])) is Verdict.WRONG


@pytest.mark.parametrize("loss", ["squared_error", "quantile", "gamma"])
def test_matches_the_well_conditioned_twin_beside_many_levels(loss):
    rng = np.random.default_rng(0)
    levels = sparse.eye_array(300, format="csr")[rng.integers(0, 300, 3000)]
    start = np.round(1.7e9 + rng.uniform(0, 1e8, (3000, 1)))
    wait = np.round(rng.exponential(4, (3000, 1)))
    y = reference.targets(loss, wait[:, 0] / 4 + levels @ rng.normal(size=300), rng)
    raw, twin = (
        Problem(sparse.hstack([levels, start, last], format="csr"), y, loss, DEFAULTS.get(loss))
        for last in (start + wait, wait)
    )
    assert least(raw) == pytest.approx(least(twin), rel=1e-6 if loss == "quantile" else 1e-9)


def line_with_an_outlier():
    y = 2 * np.arange(11.0) + np.random.default_rng(0).normal(size=11)
    y[3] = 1e10
    return Problem(np.arange(11.0)[:, None], y, "quantile", 0.5)


def test_an_outlier_in_y_excuses_no_gap():
    problem = line_with_an_outlier()
    assert verdict(problem, solved(problem)) is Verdict.RIGHT
    assert verdict(problem, solved(problem) + 0.01) is Verdict.WRONG


@pytest.mark.parametrize(("drift", "expected"), [(0, Verdict.RIGHT), (0.01, Verdict.WRONG)])
def test_faults_a_fit_that_follows_outliers(monkeypatch, drift, expected):
    problem = line_with_an_outlier()
    theta = solved(problem)
    monkeypatch.setattr(trial, "fit", lambda given: Answer(theta + drift * (given is not problem)))
    assert trial.trial(problem)[0].verdict is expected


def test_a_level_with_no_claims_must_be_reported_with_the_rest_right():
    flag = np.arange(200) < 5
    y = np.random.default_rng(0).poisson(2, 200) * ~flag
    problem = Problem(flag[:, None] * 1.0, y, "poisson")
    theta = np.array([[-40], [np.log(y[~flag].mean())]])
    assert verdict(problem, theta, **UNATTAINED) is Verdict.RIGHT
    assert verdict(problem, theta) is Verdict.NO_OPTIMUM
    assert verdict(problem, theta + 0.01, **UNATTAINED) is Verdict.NO_OPTIMUM
    assert verdict(replace(problem, alpha=1e-8), theta, **UNATTAINED) is Verdict.NO_OPTIMUM


@pytest.mark.parametrize(
    ("y", "separable"),
    [([0, 0, 0, 1, 1, 1], [1, 1, 0, 0, 1, 1]), ([1, 1, 0, 1, 1, 1], [0, 0, 0, 0, 0, 0])],
)
def test_finds_the_rows_that_a_plane_separates(y, separable):
    # No single column separates them: only the difference of the two does.
    other = np.array([5.0, -7, 2, 2, 9, -4])
    X = np.column_stack([other, other + np.array([1, 2, 3, 3, 4, 9999999999])])
    problem = Problem(X, np.array(y), "log_loss")
    mask, sure = recession.vanishing(Objective(problem, problem.y, None))
    assert sure
    assert mask[:, 0].tolist() == separable


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGALRM")
def test_a_hang_is_a_crash(monkeypatch):
    def hang(*_, **__):
        while True:
            pass

    monkeypatch.setattr(gdfast, "fit", hang)
    monkeypatch.setattr(trial, "TIME_LIMIT", 1)
    assert trial.trial(ordinary("poisson"))[0].verdict is Verdict.CRASH
