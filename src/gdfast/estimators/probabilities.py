"""From scores[row, output] to probabilities[row, class]. Two classes have one output."""

import numpy as np

from gdfast.arrays import Array
from gdfast.losses import LogLoss, Multinomial


def softmax(scores: Array) -> Array:
    if scores.shape[1] == 1:
        return LogLoss().probabilities(scores[:, 0])
    return Multinomial().probabilities(scores)


def logistic_against_rest(scores: Array) -> Array:
    """Each class's own probability, rescaled to sum to one. In logarithms none underflows."""
    return softmax(scores if scores.shape[1] == 1 else -np.logaddexp(0, -scores))


def clipped_against_rest(scores: Array) -> Array:
    """The modified Huber loss estimates a probability as (score + 1) / 2, within 0 and 1."""
    if scores.shape[1] == 1:
        scores = np.hstack([-scores, scores])
    probabilities = np.clip(scores, -1, 1) + 1
    probabilities[~probabilities.any(axis=1)] = 1
    return probabilities / probabilities.sum(axis=1, keepdims=True)


def logarithm(probabilities: Array) -> Array:
    """A probability of zero is no cause for a warning."""
    with np.errstate(divide="ignore"):
        return np.log(probabilities)
