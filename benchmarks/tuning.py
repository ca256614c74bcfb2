"""The search for a rival's best settings: its loosest sufficient tolerance and fastest layout."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from benchmarks.harness import Timed, timed

_LOOSEST, _TIGHTEST = 1e4, 1e-11


class Attempt(NamedTuple):
    call: Callable
    first_round: Timed
    tol: float | None
    order: str | None
    gap: float
    counts: bool

    @property
    def seconds(self):
        return self.first_round.seconds

    @property
    def setting(self):
        layout = {"C": "by rows", "F": "by columns", None: "as given"}[self.order]
        return layout if self.tol is None else f"tol={self.tol:.0e}, {layout}"


def best_attempt(rival, problem, patience, keep_layout=False):
    """The rival's fastest run that counts or, if there is none, its last.

    A tighter tolerance only takes longer, so none is tried after a run of `patience` seconds.
    """
    order, *other_orders = [None] if keep_layout else rival.orders
    miniature = problem.miniature()
    rival.solve(miniature, _copy(miniature.X, order), tol=1e-6)  # Imports and compiles.
    attempt = partial(_attempt, rival, problem)
    best = attempt(order, rival.tol)
    if rival.tol is not None:
        best = _loosest(partial(attempt, order), best, patience)
    if best.counts:
        attempts = [best, *(attempt(other, best.tol) for other in other_orders)]
        best = min((a for a in attempts if a.counts), key=lambda a: a.seconds)
    return best


def _loosest(attempt, best, patience):
    """Walk by decades to the edge of what counts, then try half a decade looser."""
    if best.counts:
        while best.tol < _LOOSEST and (looser := attempt(best.tol * 10)).counts:
            best = looser
    while not best.counts and best.tol / 10 > _TIGHTEST and best.seconds < patience:
        best = attempt(best.tol / 10)
    if best.counts and (looser := attempt(best.tol * 3)).counts:
        return looser
    return best


def _attempt(rival, problem, order, tol):
    call = partial(rival.solve, problem, _copy(problem.X, order), tol)
    first_round = timed(call)
    coef, intercept = first_round.result
    gap = problem.gap(np.column_stack([np.atleast_2d(coef), np.atleast_1d(intercept)]))
    return Attempt(call, first_round, tol, order, gap, gap <= problem.accuracy)


def _copy(X, order):
    if sparse.issparse(X):
        return (sparse.csc_matrix if order == "F" else sparse.csr_matrix)(X, copy=True)
    return X.copy(order or "K") if isinstance(X, np.ndarray) else X.copy()
