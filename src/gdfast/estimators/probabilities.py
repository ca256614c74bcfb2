"""From scores[row, output] to chances[row, class]. Two classes have one output."""

from typing import Any

import numpy as np

from gdfast import loading
from gdfast.arrays import Array
from gdfast.losses import LogLoss, Multinomial


def softmax(scores: Array) -> Array:
    if scores.shape[1] == 1:
        return LogLoss().probabilities(scores[:, 0])
    return Multinomial().probabilities(scores)


def logistic_against_rest(scores: Array) -> Array:
    """Each class's own chance, rescaled to sum to one. In logarithms none of them underflows."""
    return softmax(scores if scores.shape[1] == 1 else -np.logaddexp(0, -scores))


def clipped_against_rest(scores: Array) -> Array:
    """The modified Huber loss estimates a chance as (score + 1) / 2, within 0 and 1."""
    if scores.shape[1] == 1:
        scores = np.hstack([-scores, scores])
    chances = np.clip(scores, -1, 1) + 1
    chances[~chances.any(axis=1)] = 1
    return chances / chances.sum(axis=1, keepdims=True)


def logarithm(chances: Any) -> Any:
    """Of an array or a lazy one. A chance of zero is no cause for a warning."""
    return loading.map_rows(_quiet_log, chances)


def _quiet_log(chances: Array) -> Array:
    with np.errstate(divide="ignore"):
        return np.log(chances)
