"""The check that Newton's method must pass before it says `converged`.

The solver's own estimate of the gap only says when a proof is worth trying. `witnesses.py` offers
rows and columns for one, and `minorant.py` bounds the gap with them.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from gdfast.solvers.automatic import hessians, minorant, witnesses
from gdfast.solvers.automatic.hessians import Hessian
from gdfast.solvers.automatic.minorant import Bound
from gdfast.solvers.automatic.plans import Planner, Shape
from gdfast.solvers.automatic.problem import Point
from gdfast.solvers.automatic.separation import may_recede
from gdfast.solvers.automatic.witnesses import Method, Progress, Witness, Witnesses

#: A bound or a gain of this many times the forecast shows the solver's model to be wrong.
MISJUDGED = 30.0
_ENLARGEMENTS = 2
_RETRY = 1 / 4  # Of the estimate, at which a failed proof is tried again.
_SPARE = 1 / 4  # Of the allowed gap, for lengthening moves that are too short to measure.
_FAR_DEARER = 10
#: Of the floor that rounding sets: an objective that may still fall to zero, and a budget.
_VANISHED, _LEAST_BUDGET = 1e-6, 0.01


class Verdict(NamedTuple):
    proved: bool
    #: The most telling one that was computed, if any, and what it rests on.
    bound: Bound | None = None
    all_rows: bool = False
    all_columns: bool = False
    #: The estimate at which to ask again.
    wanted: float = 0.0


class Prover:
    def __init__(self, planner: Planner) -> None:
        self._planner, self._problem = planner, planner.problem
        self.witnesses = Witnesses(planner)
        self._thorough = False  # See `hessians.formed`.

    def check(self, point: Point, progress: Progress) -> Verdict:
        """Try witnesses, the cheapest first, for as long as that beats taking more steps."""
        if self._has_vanished(point, progress):
            found = Bound(point.value, budget=0.0, needed=0.0)
            # Beside bounds, only the flat directions tell whether it would fall on forever.
            if (
                self._problem.penalty.bounded
                and may_recede(self._problem)
                and self._planner.exact()
            ):
                every_row = Witness(Method.FORMED, None, 0.0, 0.0, 0.0)
                flat = self._bound(every_row, point, progress, progress.allowed()).flat
                found = found._replace(budget=progress.allowed(), flat=flat)
            return Verdict(True, found)
        verdict, affordable = Verdict(False), math.inf
        tried: set[tuple[Method, int | None]] = set()
        while remaining := [
            witness
            for witness in self.witnesses.available(point, progress)
            if witness[:2] not in tried and witness.cost <= affordable
        ]:
            witness = min(remaining, key=lambda each: self.witnesses.cost_to_go(each, progress))
            if witness.excess > 1 and not progress.final:
                return verdict._replace(wanted=progress.estimate / witness.excess)
            found = self._attempt(witness, point, progress)
            allowed = progress.allowed(witness.method)
            all_rows, all_columns = witness.n_rows is None, witness.method is not Method.PENALTY
            if found.proves(allowed):
                return Verdict(True, found, all_rows, all_columns)
            if not verdict.all_rows or (all_rows and all_columns):
                verdict = Verdict(False, found, all_rows, all_columns, _RETRY * progress.estimate)
            self.witnesses.note_failure(witness, max(found.gap, found.needed) / allowed)
            self._thorough |= all_rows and found.gap == math.inf
            if all_rows and all_columns and found.flat and not progress.final:
                break  # Its flat directions may lead to infinity, which no witness can mend.
            tried.add(witness[:2])
            if found.gain > MISJUDGED * max(progress.estimate, progress.tol * progress.scale):
                # Its step should be tried before any far dearer proof.
                affordable = (
                    _FAR_DEARER * witness.cost + witnesses.DEAR_PASSES * self._planner.pass_cost
                )
        return verdict

    def _has_vanished(self, point: Point, progress: Progress) -> bool:
        """No loss is negative, so an objective that is only rounding needs no other proof."""
        problem = self._problem
        # A piecewise loss can reach zero exactly.
        settled = problem.loss.quadratic or (progress.final and not problem.has_huber_terms)
        rounding = progress.floor if settled else _VANISHED * progress.floor
        return 0 <= point.value <= rounding and progress.estimate <= progress.floor

    def _attempt(self, witness: Witness, point: Point, progress: Progress) -> Bound:
        """With the budgets that could make this witness succeed."""
        allowed, bound = (
            progress.allowed(),
            functools.partial(self._bound, witness, point, progress),
        )
        if self._problem.loss.quadratic:
            return bound(math.inf)
        least = max(_LEAST_BUDGET * progress.floor, witnesses.STATIONARY_GAIN * progress.scale)
        budget = max(MISJUDGED * witness.decrement, least)
        found = bound(min(budget, self.witnesses.largest_budget(progress)))
        for _ in range(2):  # Too small a budget keeps rows that a larger one would have left out.
            if not found.holds and found.gap <= allowed:
                found = bound(min(witnesses.MARGIN * found.needed, allowed))
        if witness.n_rows is not None or witness.method is Method.STATIONARY:
            return found
        # A far-out row's curvature may hide the others', which the largest budget reveals. Or the
        # row may hold them in check at next to no loss, which only the smallest allows for.
        budgets = [allowed] if progress.final and found.budget < allowed / MISJUDGED else []
        if witness.method is not Method.FORMED:
            budgets.append(witnesses.STATIONARY_GAIN**2 * progress.scale)
        for budget in budgets:
            if not found.proves(allowed):
                other = bound(budget)
                found = other if other.proves(allowed) or other.gain > 2 * found.gain else found
        return found

    def _bound(self, witness: Witness, point: Point, progress: Progress, budget: float) -> Bound:
        problem = self._problem
        summed = 0.0 if problem.loss.quadratic else budget * problem.rows.weights.total
        if witness.method is Method.STATIONARY:
            request = self._planner.request(Shape.DIAGONAL, 0.0, summed)
            return minorant.stationary(problem, problem.evaluate(point.phi, request), budget)
        held = progress.held if witness.method is Method.HELD else None
        own, share = held or self._hessians(witness, point, summed)
        kept, spare = self.witnesses.kept(witness.method, point), _SPARE * progress.allowed()
        enlargements = 0 if witness.method is Method.PENALTY else _ENLARGEMENTS
        return minorant.bound(problem, point, own, share, budget, kept, spare, enlargements)

    def _hessians(
        self, witness: Witness, point: Point, budget: float
    ) -> tuple[Sequence[Hessian], float]:
        """A minorant's, and their rows' share of the weight. `budget` is for the summed loss."""
        problem, rows, share = self._problem, self._problem.rows, 1.0
        if witness.n_rows:
            # Evenly spaced rows are cheaper, but may fall in step with a period in the data.
            sample = (rows.sample if self.witnesses.any_failed else rows.thinned)(witness.n_rows)
            share = sample.weights.total / rows.weights.total
            # The sample's mean leaves out its share, which the whole ridge does not have.
            ridged = dataclasses.replace(problem.penalty, l2=problem.penalty.l2 / share)
            problem = problem.but(rows=sample, penalty=ridged)
        if witness.method is not Method.FORMED:
            rows = problem.rows.in_memory()
            return hessians.unformed(problem, rows, point.phi, 0.0, budget, problem.coupled), share
        shape = Shape.COUPLED if problem.coupled else Shape.BLOCKS
        source = problem.evaluate(point.phi, self._planner.request(shape, 0.0, budget))
        return hessians.formed(problem, source, thorough=self._thorough), share
