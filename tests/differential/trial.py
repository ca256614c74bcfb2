"""Fit a problem with gdfast, within a time limit, and have the answer judged."""

import contextlib
import dataclasses
import faulthandler
import signal
import time
import warnings

import numpy as np

import gdfast
from tests.differential.judge import Answer, Ruling, Verdict, judge, targets
from tests.differential.losses import LOSSES, PINBALL
from tests.differential.problems import problem as problem_of
from tests.reference import parameters

#: Seconds for one fit, with room for compiling its kernels.
TIME_LIMIT = 90


def trial(problem):
    """The ruling, and the seconds that the fit took."""
    started = time.perf_counter()
    try:
        answer = fit(problem)
    except Exception as error:
        return _crash(error), time.perf_counter() - started
    seconds = time.perf_counter() - started
    ruling = judge(problem, answer)
    if problem.loss in PINBALL and not ruling.verdict.is_bad:
        ruling = _refit_with_outliers(problem, answer) or ruling
    return ruling, seconds


def trial_in_worker(seed):
    """No signal interrupts a compiled loop, so a hang there ends the process with a traceback."""
    faulthandler.dump_traceback_later(4 * TIME_LIMIT, exit=True)
    try:
        return trial(problem_of(seed))
    finally:
        faulthandler.cancel_dump_traceback_later()


def fit(problem, **options):
    with warnings.catch_warnings(record=True) as caught, _time_limit():
        warnings.simplefilter("always")
        answer = _fit_estimator(problem) if problem.estimator else _fit_function(problem, options)
    return dataclasses.replace(answer, warnings=tuple(record.message for record in caught))


def _fit_function(problem, options):
    loss = getattr(gdfast.losses, LOSSES[problem.loss].__name__)
    result = gdfast.fit(
        problem.X,
        problem.y,
        loss=loss() if problem.constant is None else loss(problem.constant),
        alpha=problem.alpha,
        l1_ratio=problem.l1_ratio,
        fit_intercept=problem.fit_intercept,
        sample_weight=problem.weights,
        offset=problem.offset,
        penalty_factor=problem.penalty_factor,
        bounds=problem.bounds,
        n_jobs=1,
        **options,
    )
    return Answer(parameters(result).T, (), result.objective, result.converged, result.stop_reason)


def _fit_estimator(problem):
    shared = {"fit_intercept": problem.fit_intercept, "positive": problem.positive}
    total = len(problem.y) if problem.weights is None else problem.weights.sum()
    if problem.loss != "squared_error":
        model = gdfast.LogisticRegression(
            C=1 / (problem.alpha * total),
            l1_ratio=problem.l1_ratio,
            fit_intercept=problem.fit_intercept,
        )
    elif problem.l1_ratio:
        model = gdfast.ElasticNet(problem.alpha, l1_ratio=problem.l1_ratio, **shared)
    elif problem.alpha:
        model = gdfast.Ridge(problem.alpha * total, **shared)
    else:
        model = gdfast.LinearRegression(**shared)
    coef = np.atleast_2d(model.fit(problem.X, problem.y, problem.weights).coef_)
    return Answer(np.vstack([coef.T, np.broadcast_to(model.intercept_, len(coef))]))


def _refit_with_outliers(problem, answer):
    """A ruling against the answer, if it changes when a few y move further out on their side."""
    y = problem.y.reshape(len(problem.y), -1)
    residuals = y - (problem.X @ answer.theta[:-1] + answer.theta[-1])
    residuals -= 0 if problem.offset is None else problem.offset.reshape(y.shape)
    typical = np.median(abs(residuals), axis=0)
    furthest = np.sort(abs(residuals), axis=0)[-3]
    rounding = 4 * np.finfo(float).eps * (abs(problem.X) @ abs(answer.theta[:-1]))
    moved = abs(residuals) >= np.maximum(furthest, 2 * typical + problem.constant + 0.1 + rounding)
    if not moved.any():
        return None
    y = y + 1e8 * np.sign(residuals) * moved
    further = dataclasses.replace(problem, y=y.reshape(problem.y.shape))
    try:
        second = fit(further)
    except Exception as error:
        return _crash(error)
    if second.warnings:
        return Ruling(
            Verdict.FALSE_WARNING, reason=f"with y further out: {second.warnings[0]}"[:100]
        )

    parts = zip(targets(problem, answer.theta), targets(further, second.theta), strict=True)
    for (objective, before), (moved_objective, after) in parts:
        z = objective.scores(before)
        # A fit through most of its rows has no median residual to speak of.
        spread = np.median(abs(objective.y - np.median(objective.y)))
        residual = max(np.median(abs(objective.y - z)), 1e-2 * spread)
        # A far-out row's score is judged by its own size.
        change = (abs(objective.scores(after) - z) - 1e-6 * abs(z - np.median(z))).max()
        # Where many fits are optimal, any of them will do.
        worse = abs(moved_objective.value(after) - moved_objective.value(before))
        tied = worse <= 1e-9 * residual + moved_objective.rounding(after).value
        if change > 1e-3 * residual + 1e-8 and not tied:
            reason = f"y further out moves a score by {change:.2g}; median residual {residual:.2g}"
            return Ruling(Verdict.WRONG, reason=reason)
    return None


def _crash(error):
    return Ruling(Verdict.CRASH, reason=f"{type(error).__name__}: {error}"[:100])


@contextlib.contextmanager
def _time_limit():
    def expire(*_):
        raise TimeoutError(f"no answer in {TIME_LIMIT} s")

    if not hasattr(signal, "SIGALRM"):  # Windows.
        yield
        return
    previous = signal.signal(signal.SIGALRM, expire)
    signal.alarm(TIME_LIMIT)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)
