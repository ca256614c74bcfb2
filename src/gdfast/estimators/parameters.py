"""The values that constructor parameters may take. A name means the same in every estimator."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gdfast import optimizers
from gdfast.errors import check_choice, check_count, check_number

Check = Callable[[str, Any], Any]


def one_of(*names: str) -> Check:
    return partial(check_choice, choices=dict.fromkeys(names))


def optional(check: Check) -> Check:
    return lambda name, value: value is None or check(name, value)


def count_or_zero(name: str, value: Any) -> None:
    if value != 0:
        check_count(name, value)


def _flag(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def _flag_or_count(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        count_or_zero(name, value)


def _positive_or_infinite(name: str, value: Any) -> None:
    if value != math.inf:
        check_number(name, value, ends="()")


def _class_weight(name: str, value: Any) -> None:
    if isinstance(value, dict):
        for label, weight in value.items():
            check_number(f"{name}[{label!r}]", weight)
    elif not (isinstance(value, str) and value == "balanced"):
        raise ValueError(f"{name} must be a dict, 'balanced' or None, not {value!r}")


#: Parameters that are missing here are checked where they are used, or have no effect.
CHECKS: dict[str, Check] = {
    "C": _positive_or_infinite,
    "alpha": check_number,
    "average": _flag_or_count,
    "batch_size": optional(check_count),
    "class_weight": optional(_class_weight),
    "early_stopping": _flag,
    "epsilon": check_number,
    "eta0": optional(partial(check_number, ends="()")),
    "fit_intercept": _flag,
    "l1_ratio": optional(partial(check_number, high=1.0, ends="[]")),
    "max_iter": optional(check_count),
    "n_iter_no_change": check_count,
    "optimizer": lambda _, value: optimizers.resolve(value),
    "penalty": optional(one_of("l2", "l1", "elasticnet")),
    "positive": _flag,
    "power_t": partial(check_number, low=-math.inf, ends="()"),
    "selection": one_of("cyclic", "random"),
    "shuffle": _flag,
    "tol": optional(check_number),
    "validation_fraction": partial(check_number, high=1.0, ends="()"),
    "warm_start": _flag,
}


def l1_share(penalty: str | None, l1_ratio: float | None) -> float:
    """The `l1_ratio` that applies under scikit-learn's named `penalty`."""
    if penalty in (None, "l2", "l1"):
        return float(penalty == "l1")
    if l1_ratio is None:
        raise ValueError("l1_ratio must be set when penalty is 'elasticnet'")
    return l1_ratio
