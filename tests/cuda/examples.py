"""Small data for any loss, and a loss of a user's own."""

import math
from dataclasses import dataclass

import numpy as np

from gdfast import losses


@dataclass(frozen=True)
class Cauchy(losses.Loss):
    scale: float = 1.0

    def value(self, z, y):
        return 0.5 * self.scale**2 * losses.log1p(((z - y) / self.scale) ** 2)

    def derivative(self, z, y):
        return (z - y) / (1.0 + math.pow((z - y) / self.scale, 2.0))


def example(loss, m, n):
    """X, y in the loss's domain, and weights of which every seventh is zero."""
    rng = np.random.default_rng(0)
    if isinstance(loss, losses.Multinomial | losses.BinaryLoss):
        y = rng.permutation(m) % (3 if isinstance(loss, losses.Multinomial) else 2)
    elif isinstance(loss, losses.Poisson | losses.Tweedie):
        y = rng.poisson(1.0, m)
    else:
        y = rng.exponential(size=m)
    weights = rng.uniform(0.5, 2.0, m) * (np.arange(m) % 7 != 3)
    return rng.normal(size=(m, n)), y.astype(float), weights
