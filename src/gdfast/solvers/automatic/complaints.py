"""What the user is told when the result is not the optimum."""

from collections.abc import Sequence

import numpy as np

from gdfast.arrays import Array
from gdfast.solvers.automatic.outcome import Outcome

_MOST_NAMES = 10


def explain(
    outcome: Outcome, recessions: Sequence[Array], columns: Sequence[str] | None, max_iter: int
) -> str | None:
    """`recessions` are directions along which the objective falls forever.

    There is nothing to say if a rule of the user's own stopped the run.
    """
    if outcome.reason not in ("tol", "no_finite_optimum", "max_iter", "stalled"):
        return None
    shortfall = _shortfall(outcome, max_iter)
    if not recessions and shortfall:
        return shortfall
    named = np.flatnonzero(np.vstack(recessions or [np.zeros(1)])[:, :-1].any(axis=0))
    if len(named):
        return (
            f"no finite optimum exists for {_listed(named, columns)}: some rows, such as a level "
            "with one class or with no events, are fitted ever better as such a coefficient grows, "
            "so its size is arbitrary. A penalty on those columns settles it. "
        ) + (f"For the others, {shortfall}" if shortfall else "The others are at their optimum")
    return (
        "no finite optimum exists: the classes are separable, one has no rows, or y takes a single "
        "value. The model fits those rows, but the size of its parameters is arbitrary. A penalty "
        "on every column (alpha > 0, and no penalty_factor of 0) settles it for separable classes"
    ) + (f". Also, {shortfall}" if shortfall else "")


def _listed(positions: Array, columns: Sequence[str] | None) -> str:
    names = [repr(columns[j]) if columns else str(j) for j in positions[:_MOST_NAMES]]
    more = f" and {len(positions) - len(names):,} more" if len(positions) > len(names) else ""
    return f"column{'s' * (len(positions) > 1)} {', '.join(names)}{more}"


def _shortfall(outcome: Outcome, max_iter: int) -> str | None:
    gap = min(outcome.gap / max(abs(outcome.point.value), 1e-300), 1.0)
    distance = f"an estimated {gap:.0e} (relative) above the optimum"
    if outcome.reason == "max_iter":
        return f"max_iter={max_iter} ran out {distance}; raise it, or raise alpha"
    if outcome.reason == "stalled":
        return (
            f"no step lowers the objective, {distance}: the columns are too nearly collinear for "
            "float64, or the loss is not smooth and convex"
        )
    return None
