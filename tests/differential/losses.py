"""The losses as the judge sees them. Scores z are (rows, outputs), and y is (rows, 1).

`value` is exact, in the precision of z. `derivatives` gives the slope and the curvature, with each
corner rounded by a logarithmic barrier of weight mu, which costs at most a few mu at the optimum.
"""

import numpy as np
from scipy import special

MARGIN = ("log_loss", "hinge", "squared_hinge", "modified_huber")
COUNTS = ("poisson", "tweedie")
PINBALL = ("quantile", "epsilon_insensitive")
RESIDUAL = ("squared_error", "huber", "squared_epsilon_insensitive", *PINBALL)


def step(t, mu):
    """The slope and curvature of max(0, t) under a barrier, accurate far into both tails."""
    root = np.sqrt(t * t + 4 * mu * mu)
    tail = (mu + 2 * mu * mu / (root + abs(t))) / (2 * mu + root)
    return np.where(t > 0, 1 - tail, tail), mu / (root * (2 * mu + root))


def ramp(t, mu):
    """The same for max(0, t)^2 / 2."""
    root = np.sqrt(t * t + 4 * mu)
    slope = np.maximum(t, 0) + 2 * mu / (root + abs(t))
    return slope, slope / root


def clip(t, width, mu):
    """The same for Huber's function, whose slope is t clipped to the width."""
    size = abs(t)
    near, far = np.sqrt((size - width) ** 2 + 4 * mu), np.sqrt((size + width) ** 2 + 4 * mu)
    near_tail, far_tail = 2 * mu / (near + abs(size - width)), 2 * mu / (far + size + width)
    slope = np.sign(t) * (np.minimum(size, width) + far_tail - near_tail)
    return slope, np.where(size < width, 1 - near_tail / near, near_tail / near) - far_tail / far


class Loss:
    has_corners = False

    def __init__(self, constant=None):
        self.constant = constant


class SquaredError(Loss):
    def value(self, z, y):
        return (z - y) ** 2 / 2

    def derivatives(self, z, y, mu):
        return z - y, np.ones_like(z)


class Huber(Loss):
    has_corners = True

    def value(self, z, y):
        inner = np.minimum(abs(z - y), self.constant)
        return inner * (abs(z - y) - inner / 2)

    def derivatives(self, z, y, mu):
        # In the tails a barrier must be weak beside delta, or it makes the loss a parabola.
        return clip(z - y, self.constant, min(mu, self.constant**2))


class EpsilonInsensitive(Loss):
    has_corners = True

    def value(self, z, y):
        return np.maximum(abs(z - y) - self.constant, 0)

    def derivatives(self, z, y, mu):
        above, below = step(z - y - self.constant, mu), step(y - z - self.constant, mu)
        return above[0] - below[0], above[1] + below[1]


class SquaredEpsilonInsensitive(Loss):
    has_corners = True

    def value(self, z, y):
        return np.maximum(abs(z - y) - self.constant, 0) ** 2

    def derivatives(self, z, y, mu):
        above, below = ramp(z - y - self.constant, mu), ramp(y - z - self.constant, mu)
        return 2 * (above[0] - below[0]), 2 * (above[1] + below[1])


class Quantile(Loss):
    has_corners = True

    def value(self, z, y):
        return np.maximum(z - y, 0) - self.constant * (z - y)

    def derivatives(self, z, y, mu):
        slope, curvature = step(z - y, mu)
        return slope - self.constant, curvature


class Poisson(Loss):
    def value(self, z, y):
        excess = z - np.log(np.where(y > 0, y, 1).astype(z.dtype))
        return np.where(y > 0, y * (np.expm1(excess) - excess), np.exp(z))

    def derivatives(self, z, y, mu):
        mean = np.exp(z)
        return mean - y, mean


class Gamma(Loss):
    def value(self, z, y):
        excess = z - np.log(y.astype(z.dtype))
        return excess + np.expm1(-excess)

    def derivatives(self, z, y, mu):
        ratio = y * np.exp(-z)
        return 1 - ratio, ratio


class Tweedie(Loss):
    def value(self, z, y):
        up, down = 2 - self.constant, self.constant - 1
        excess = z - np.log(np.where(y > 0, y, 1).astype(z.dtype))
        deviance = y**up * (np.expm1(up * excess) / up + np.expm1(-down * excess * (y > 0)) / down)
        return np.where(y > 0, deviance, np.exp(up * z) / up)

    def derivatives(self, z, y, mu):
        up, down = 2 - self.constant, self.constant - 1
        rising, falling = np.exp(up * z), y * np.exp(-down * z * (y > 0))
        return rising - falling, up * rising + down * falling


class LogLoss(Loss):
    def value(self, z, y):
        return np.logaddexp(0, (1 - 2 * y) * z)

    def derivatives(self, z, y, mu):
        miss = special.expit((1 - 2 * y) * z)
        return (1 - 2 * y) * miss, miss * special.expit((2 * y - 1) * z)


class Hinge(Loss):
    has_corners = True

    def value(self, z, y):
        return np.maximum(1 + (1 - 2 * y) * z, 0)

    def derivatives(self, z, y, mu):
        slope, curvature = step(1 + (1 - 2 * y) * z, mu)
        return (1 - 2 * y) * slope, curvature


class SquaredHinge(Loss):
    has_corners = True

    def value(self, z, y):
        return np.maximum(1 + (1 - 2 * y) * z, 0) ** 2

    def derivatives(self, z, y, mu):
        slope, curvature = ramp(1 + (1 - 2 * y) * z, mu)
        return 2 * (1 - 2 * y) * slope, 2 * curvature


class ModifiedHuber(Loss):
    has_corners = True

    def value(self, z, y):
        error = (1 - 2 * y) * z
        return np.where(error > 1, 4 * error, np.maximum(1 + error, 0) ** 2)

    def derivatives(self, z, y, mu):
        slope, curvature = clip((1 - 2 * y) * z, 1.0, mu)
        return 2 * (1 - 2 * y) * (1 + slope), 2 * curvature


class Multinomial(Loss):
    """In place of a curvature it gives the probabilities, which determine it."""

    def value(self, z, y):
        own = np.take_along_axis(z, y.astype(int), axis=1)
        return np.logaddexp.reduce(z - own, axis=1, keepdims=True)

    def derivatives(self, z, y, mu):
        chances = special.softmax(z, axis=1)
        own = y == np.arange(z.shape[1])
        others = np.where(own, 0, chances)  # Their sum keeps digits that 1 - p would lose.
        return others - own * others.sum(axis=1, keepdims=True), chances


LOSSES = {
    "squared_error": SquaredError,
    "huber": Huber,
    "epsilon_insensitive": EpsilonInsensitive,
    "squared_epsilon_insensitive": SquaredEpsilonInsensitive,
    "quantile": Quantile,
    "poisson": Poisson,
    "gamma": Gamma,
    "tweedie": Tweedie,
    "log_loss": LogLoss,
    "hinge": Hinge,
    "squared_hinge": SquaredHinge,
    "modified_huber": ModifiedHuber,
    "multinomial": Multinomial,
}
