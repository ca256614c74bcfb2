"""How Newton's method picks step lengths and damping, in Python and in compiled code alike."""

import math

from gdfast.jit.policy import inline

#: Damping adds this share of the typical curvature to every row, so that flat stretches of a loss
#: give finite steps. Above the harmless level it hides part of the gap.
FIRST_DAMPING, HARMLESS_DAMPING, LEAST_DAMPING = 1e-3, 1e-6, 1e-100
#: A minorant keeps a typical row's curvature if its budget is below this share of that row's loss.
LARGEST_BUDGET = 0.02
MAX_TRIALS = 40
_CLIFF = 1e4  # How many times steeper than the descent a rise must be to count as one.
_INFLATED = 100.0  # Without outliers, the loss is about the squared slope over the curvature.

#: A step length, and the objective's value and slope there.
Trial = tuple[float, float, float]
TOO_SHORT, RIGHT, TOO_LONG = range(3)


@inline
def typical_curvature(loss: float, squared_slope: float) -> float:
    """That of a parabola with the same mean loss and mean squared slope."""
    ratio = squared_slope / abs(2.0 * loss) if loss != 0.0 else 1.0
    return ratio if 0.0 < ratio < math.inf else 1.0


@inline
def gap_scale(value: float, loss: float, squared_slope: float, curvature: float) -> float:
    """What a gap is relative to: the objective, unless outliers have inflated that.

    A loss of bounded slope ignores how far out they lie, and so do its slope and its curvature.
    """
    if not _INFLATED * squared_slope < loss * curvature:
        return abs(value)
    return value - loss + _INFLATED * squared_slope / curvature


@inline
def damping_after(damping: float, length: float) -> float:
    """It falls when most of a step is taken, and rises when little is. Zero stays zero."""
    if damping == 0.0:
        return 0.0
    if length >= 0.5:
        return max(damping / 100.0, LEAST_DAMPING)
    return min(max(damping, 1e-9) * min(1.0 / length, 1e3), 1.0)


@inline
def judge(start: Trial, trial: Trial, noise: float) -> int:
    """Wolfe's conditions. Changes in value below `noise` mean nothing, and the slope decides."""
    (_, start_value, start_slope), (length, value, slope) = start, trial
    if not value <= start_value + 1e-4 * length * start_slope + noise or slope > -0.9 * start_slope:
        return TOO_LONG
    return TOO_SHORT if slope < 0.8 * start_slope else RIGHT


@inline
def next_length(low: Trial, high: Trial, n_trials: int, exponential: bool) -> float:
    """What to try between a length that is too short and one that is too long, maybe infinite.

    The model is a parabola joined to a straight line, which is exact across one kink of a
    piecewise quadratic loss. Where the two tangents meet shows where the joint lies.
    """
    if high[0] == math.inf:
        return 4.0 * low[0]
    width, rise = high[0] - low[0], high[2] - low[2]
    if not (high[1] < math.inf and rise * width > 0.0):
        return low[0] + 0.1 * width
    meeting = min(max((high[2] * width + low[1] - high[1]) / (rise * width), 0.0), 1.0)
    curve_start, curve_end = max(2.0 * meeting - 1.0, 0.0), min(2.0 * meeting, 1.0)
    share = curve_start + (curve_end - curve_start) * -low[2] / rise
    if low[0] > 0.0 and rise > -_CLIFF * low[2]:
        # A far-out row's loss is a wall, somewhere in a range that may span many decades.
        share = max(share, min(meeting, (math.sqrt(low[0] * high[0]) - low[0]) / width))
        if meeting > 0.5:  # An exponential's slope falls by e for each such stretch.
            share = max(1.0 - (1.0 - meeting) * math.log(rise / -low[2]), 0.5)
    # The model retreats too slowly under an exponential's cliff, and can stall anywhere.
    cautious = exponential or n_trials % 3 == 0
    least = 0.05 if cautious and low[0] > 0.0 else 1e-12
    return low[0] + min(max(share, least), 0.3 if cautious else 1.0 - 1e-9) * width
