"""The rounds of dual ascent for one group of outputs, and when each output is done.

A round sweeps over the rows that still move, and then measures all of them.
"""

import math
from abc import abstractmethod

import numpy as np

from gdfast.arrays import Array
from gdfast.backends import Sweeps
from gdfast.losses import BinaryLoss
from gdfast.solvers.automatic import duality, side_by_side
from gdfast.solvers.automatic.dual_form import DualForm

ROUND_PASSES = 6
_ROUNDS_PER_PASS = 3  # Rounds grow longer, so that a slow ascent still arrives.
#: A round ends early once its rows' gap is this share of that before it, or of the wanted one.
_ROUND_GAIN, _LAST_GAIN = 0.03, 0.25
_NEAR = 1e-4  # A relative gap from which any other method would be slower still.
_PENALTY_SCALE = 3.0
_NEAREST = 0.1  # A regression's gap is relative to this share of a near residual.
#: A rare column's coefficient hardly shows in the gap. So a regression goes on to this share of
#: the gap, for at most this many times its rounds so far.
_SHARPER, _SHARPENING_ROUNDS = 1e-4, 2


class Ascent(side_by_side.Part):
    """To a `wanted` relative gap, in rounds of at least `round_passes` and `most_passes` in all."""

    #: It stalls unless so many rounds shrink the gap by this factor.
    _patience: tuple[int, float]

    def __init__(
        self, form: DualForm, outputs: range, wanted: float, round_passes: int, most_passes: float
    ) -> None:
        self._form, self.outputs, self._wanted = form, outputs, wanted
        self._sweeps = Sweeps(form.dual, outputs, form.block_start[outputs])
        self._round_passes, self._most_passes, self.passes = round_passes, most_passes, 0.0
        self.running, self._lowest = self._sweeps.running, [math.inf]
        #: For each output, as means. The multinomial's stand under its first. The rows' own gaps
        #: leave out the proximal terms, so a proof may know of larger ones.
        self.losses, self._penalties, self._row_gaps, self._known_gaps = np.zeros((4, len(outputs)))

    @property
    def phi(self) -> Array:  # type: ignore[override]
        return self._form.centered(self._sweeps.coefficients, self._sweeps.block_coefficients)

    def advance(self) -> None:
        done = self._round()
        self.value, self.gap = float(self._values.sum()), float(self._known_gaps.sum())
        lowest, (rounds, gain) = self._lowest, self._patience
        lowest.append(min(self.gap, lowest[-1]))
        stuck = len(lowest) > rounds and not lowest[-1] < lowest[-rounds] / gain
        if done:
            self.reason = "tol"
        elif (stuck and not self._is_near()) or self.passes > self._most_passes:
            self.reason = "stalled"

    @abstractmethod
    def _round(self) -> bool:
        """True if all outputs are done."""

    def _is_near(self) -> bool:
        return False

    @property
    def _values(self) -> Array:
        return self.losses + self._penalties

    def _sweep(self, goals: Array) -> Array:
        """Returns the rows' gaps as the last sweep met them."""
        form, sweeps, rounds = self._form, self._sweeps, len(self._lowest)
        (m, total, _), problem = form.rows.weights, form.problem
        # At first only the loss gives a scale, unless outliers can inflate it.
        by_loss = rounds == 1 and (isinstance(problem.loss, BinaryLoss) or problem.coupled)
        budget = m * (self._round_passes + rounds // _ROUNDS_PER_PASS)
        losses, gaps, visits = sweeps.ascend(
            goals * total, _LAST_GAIN * self._wanted * by_loss, budget
        )
        self.passes += visits / m
        penalties = form.penalties(sweeps.coefficients, sweeps.block_coefficients)
        self._penalties[:] = 0.0 if problem.coupled else penalties
        self._penalties[0] += penalties.sum() * problem.coupled
        self.losses = losses / total if rounds == 1 else self.losses
        return gaps / total

    def _measure(self, moved: Array | None = None) -> None:
        """See `Sweeps.measure`."""
        losses, gaps = np.divide(self._sweeps.measure(moved), self._form.rows.weights.total)
        np.copyto(self.losses, losses, where=self.running)
        np.copyto(self._row_gaps, gaps, where=self.running)
        np.copyto(self._known_gaps, gaps, where=self.running)
        self.passes += 1


class SmoothAscent(Ascent):
    """Its gaps are only estimates."""

    _patience = 8, 4.0

    def tighten(self, factor: float) -> None:
        """Go on to this share of the present gap."""
        self._wanted = min(factor, _LAST_GAIN) * self.gap / max(self.value, 1e-300)
        self.reason = None

    def _round(self) -> bool:
        self._sweep(self._wanted * self._values)
        self._measure()
        return bool((self._row_gaps <= self._wanted * self._values).all())


class KinkedAscent(Ascent):
    """Each output stops once its own duality gap is small enough."""

    def __init__(
        self, form: DualForm, outputs: range, wanted: float, round_passes: int, most_passes: float
    ) -> None:
        super().__init__(form, outputs, wanted, round_passes, most_passes)
        self._patience = 100 if form.is_proximal else 25, 2.0  # No other method is quick on L1.
        self._regression = form.problem.is_linear_regression
        self._last_rounds = np.full(len(outputs), math.inf)
        self._least_scales = _NEAREST * form.near_residuals[outputs]

    @property
    def _allowed(self) -> Array:
        """Outliers inflate the objective but not the penalty, which however may end at zero."""
        scales = np.minimum(self._values, _PENALTY_SCALE * self._penalties + self._least_scales)
        return self._wanted * scales

    @property
    def _sought(self) -> Array:
        sharpens = self._regression & (len(self._lowest) < self._last_rounds)
        return self._allowed * np.where(sharpens, _SHARPER, 1.0)

    def _round(self) -> bool:
        form, running = self._form, self.running
        goals = np.maximum(_ROUND_GAIN * self._row_gaps, _LAST_GAIN * self._sought)
        # The rows' own gaps don't show how far a proximal term's centre still has to go.
        met = self._sweep(0 * goals if form.is_proximal else goals)
        due = running & ((met <= self._sought) | form.is_proximal)
        balanced = duality.balanced_slopes(form, self._sweeps, self.outputs) if due.any() else None
        self._measure(balanced and balanced.slopes)
        due &= (self._row_gaps <= self._sought) | form.is_proximal
        last = len(self._lowest) * (1 + _SHARPENING_ROUNDS)
        np.minimum(
            self._last_rounds, last, out=self._last_rounds, where=self._row_gaps <= self._allowed
        )
        if balanced and due.any():
            proved = duality.gaps(form, self.phi, balanced, self.losses, self._row_gaps)
            np.copyto(self._known_gaps, np.minimum(proved, self._values), where=due)
            running &= ~(due & (proved <= self._allowed))
        return not running.any()

    def _is_near(self) -> bool:
        gaps = self._known_gaps
        near = (_LAST_GAIN * self._allowed < gaps) & (gaps < _NEAR * self._values)
        sharpening = (len(self._lowest) < self._last_rounds) & (self._last_rounds < math.inf)
        return bool((near | sharpening)[self.running].all())
