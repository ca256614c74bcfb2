"""The verdict on an answer. It is wrong only if the judge holds a point that is better."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tests.differential import newton, recession
from tests.differential.losses import COUNTS, PINBALL, RESIDUAL
from tests.differential.objective import Objective
from tests.reference import KINKED, promised_gap

_APPROACHES_ZERO = ("log_loss", "multinomial", *COUNTS)


class Verdict(enum.StrEnum):
    RIGHT = "right"
    WRONG = "silently wrong"
    CRASH = "crash"
    FALSE_WARNING = "false warning"
    NO_OPTIMUM = "missed or incorrect no_finite_optimum"
    AT_THE_LIMIT = "warned where float64 is too coarse"
    UNSURE = "judge unsure"

    @property
    def is_bad(self):
        return self not in (Verdict.RIGHT, Verdict.AT_THE_LIMIT, Verdict.UNSURE)


@dataclass(frozen=True)
class Answer:
    #: (columns + 1, outputs), with the intercept last.
    theta: np.ndarray
    warnings: tuple[Warning, ...] = ()
    #: The estimators report none of the rest.
    objective: float | None = None
    converged: bool = True
    stop_reason: str = "tol"


class Ruling(NamedTuple):
    verdict: Verdict
    #: Above the judge's best point, relative to its objective.
    gap: float = np.nan
    reason: str = ""


class Witness(NamedTuple):
    """The judge's best point for one target."""

    theta: np.ndarray
    #: The answer's objective less this point's, the size to compare that with, and float64's share.
    gap: float
    scale: float
    rounding: float
    proved: bool
    #: Whether a finite optimum exists, or None if float64 cannot tell.
    attained: bool | None


def judge(problem, answer):
    if not np.isfinite(answer.theta).all():
        return Ruling(Verdict.WRONG, reason="parameters are not finite")
    parts = targets(problem, answer.theta)
    if any((objective.feasible(theta) != theta).any() for objective, theta in parts):
        return Ruling(Verdict.WRONG, reason="a coefficient is out of its bounds")
    if not problem.fit_intercept and answer.theta[-1].any():
        return Ruling(Verdict.WRONG, reason="an intercept was fitted")
    with np.errstate(all="ignore"):
        witnesses = [witness(*part) for part in parts]
        misreported = answer.objective is not None and _misreported(parts, answer.objective)
        gap, scale, rounding = np.sum([(w.gap, w.scale, w.rounding) for w in witnesses], axis=0)
        relative = gap / max(scale, rounding, 1e-300)
    allowed = promised_gap(problem.loss) * scale + rounding
    attained = [w.attained for w in witnesses]
    proved = all(w.proved for w in witnesses) and gap >= -allowed
    says_unattained = answer.stop_reason == "no_finite_optimum"
    warned = [type(warning).__name__ for warning in answer.warnings]

    if says_unattained:
        if all(attained):
            penalised = problem.alpha and problem.penalty_factor is None
            verdict = Verdict.NO_OPTIMUM if proved or penalised else Verdict.UNSURE
            return Ruling(verdict, relative, "claimed, but the optimum is finite")
        if answer.converged or warned != ["ConvergenceWarning"]:
            return Ruling(Verdict.NO_OPTIMUM, relative, f"came with the warnings {warned}")
        # If every row can be fitted exactly, no coefficient has a right value.
        if gap > allowed and scale > 1e-12:
            return Ruling(Verdict.NO_OPTIMUM, relative, "the other coefficients are wrong")
    elif False in attained:
        return Ruling(Verdict.NO_OPTIMUM, relative, f"missed: stopped for {answer.stop_reason}")
    elif (
        warned == ["ConvergenceWarning"] and rounding > 1e3 * promised_gap(problem.loss) * scale > 0
    ):
        return Ruling(Verdict.AT_THE_LIMIT, relative, f"rounding alone is {rounding / scale:.0e}")
    elif warned:
        return Ruling(Verdict.FALSE_WARNING, relative, f"{warned[0]}: {answer.warnings[0]}"[:100])
    elif not answer.converged:
        return Ruling(Verdict.WRONG, relative, "neither converged nor warned")
    elif gap > allowed:
        return Ruling(Verdict.WRONG, relative, f"{gap:.1e} above, where {allowed:.1e} is allowed")
    if misreported:
        return Ruling(Verdict.WRONG, relative, misreported)
    if None in attained:
        return Ruling(Verdict.UNSURE, relative, "too near separation to tell")
    if not proved:
        return Ruling(Verdict.UNSURE, relative, "its own solver did not settle")
    return Ruling(Verdict.RIGHT, relative)


def targets(problem, theta):
    """Each target's objective, and its part of theta."""
    theta = theta.astype(np.longdouble)
    if problem.y.ndim == 1:
        return [(Objective(problem, problem.y, problem.offset), theta)]
    offsets = [None] * problem.y.shape[1] if problem.offset is None else problem.offset.T
    pairs = enumerate(zip(problem.y.T, offsets, strict=True))
    return [(Objective(problem, y, offset), theta[:, [k]]) for k, (y, offset) in pairs]


def witness(objective, theta):
    problem = objective.problem
    vanished, sure = recession.vanishing(objective)
    attained = True
    if problem.loss in _APPROACHES_ZERO:
        attained = not vanished.any() if sure or vanished.any() else None
    rest = objective.but(vanished=vanished)
    value = objective.value(theta)
    if rest.gone.all():
        # An answer on the very margin is zero only to within the rounding of its scores.
        rounding = _zero(problem) + objective.rounding(theta).value
        nearest = objective.feasible(0 * theta)
        least = float(objective.penalty(nearest))
        return Witness(nearest, float(value - least), least, rounding, True, attained)

    # Both starts run: the answer's own may lie where no solver can leave, and its coefficients
    # may be needlessly large, which must not buy it a larger allowance for rounding.
    best, least, runs = theta, rest.ceiling(theta), []
    for start, first_gap in _starts(rest, theta):
        scale = _scale(rest, best)
        last_gap = (min(promised_gap(problem.loss), 1e-6) * scale + _zero(problem)) / 30
        point, settled = newton.minimize(rest, start, first_gap * max(scale, 1e-6), last_gap)
        reached = rest.ceiling(point)
        if reached < least or not np.isfinite(least):
            best, least = point, reached
        runs.append((reached, settled, rest.rounding(point).gap))
    scale = _scale(rest, best)
    slack = promised_gap(problem.loss) * scale / 3 + _zero(problem)
    near = [
        (settled, error) for reached, settled, error in runs if reached <= least + slack + error
    ]
    rounding = min((error for _, error in near), default=0.0) + _zero(problem)
    # No objective is negative, so one near zero needs no other proof.
    proved = any(settled for settled, _ in near) or least <= rounding
    return Witness(best, float(value - least), scale, rounding, proved, attained)


def _zero(problem):
    """An objective that counts as zero: scores of unit size are right to nine digits."""
    return 1e-9 if problem.loss in KINKED else 1e-18


def _starts(objective, theta):
    """Where to start, and how near the optimum to assume that it is."""
    cold = objective.feasible(np.zeros_like(theta))
    if objective.problem.fit_intercept:
        wanted = objective.y if objective.problem.loss in RESIDUAL else 0
        cold[-1] = np.median(wanted - objective.scores(cold), axis=0)
    return [(theta, 1e-3), (cold, 1.0)]


def _scale(objective, theta):
    """The objective, less what outliers in y add to it without bearing on the optimum."""
    if objective.problem.loss not in PINBALL:
        return float(objective.value(theta))
    z, y = objective.scores(theta), objective.y
    reach = 100 * max(np.median(abs(y - z)), np.median(abs(y - np.median(y))), 1.0)
    return float(objective.but(y=z + np.clip(y - z, -reach, reach)).value(theta))


def _misreported(parts, reported):
    actual = sum(objective.value(theta) for objective, theta in parts)
    rounding = sum(objective.rounding(theta).value for objective, theta in parts)
    if abs(reported - actual) <= 1e-9 * actual + rounding + 1e-12:
        return ""
    return f"reports the objective {reported:.12g} for {float(actual):.12g}"
