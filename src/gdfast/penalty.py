"""The elastic net penalty."""

from typing import NamedTuple

import numpy as np

from gdfast.arrays import Array, inner
from gdfast.errors import check_number


class Penalty(NamedTuple):
    """l1 |w|_1 + l2 |w|_2^2 / 2, and with `positive` the constraint w >= 0."""

    l1: float = 0.0
    l2: float = 0.0
    positive: bool = False

    @classmethod
    def elastic_net(cls, alpha: float, l1_ratio: float, positive: bool = False) -> "Penalty":
        alpha = check_number("alpha", alpha)
        l1_ratio = check_number("l1_ratio", l1_ratio, high=1.0, ends="[]")
        return cls(alpha * l1_ratio, alpha * (1.0 - l1_ratio), positive)

    @property
    def kinked(self) -> bool:
        """Whether a coefficient can stick at zero."""
        return self.l1 > 0 or self.positive

    @property
    def absent(self) -> bool:
        return self.l2 == 0 and not self.kinked

    def value(self, theta: Array) -> float:
        """The penalty of theta[output, column], whose last column is the intercept."""
        w = theta[:, :-1]
        absolute = self.l1 * float(np.abs(w).sum()) if self.l1 else 0.0
        return absolute + (0.5 * self.l2 * inner(w, w) if self.l2 else 0.0)

    def steepest(self, w: Array, gradient: Array) -> Array:
        """The shortest subgradient at coefficients `w`, given the smooth part's gradient."""
        if not self.kinked:
            return gradient
        rising = np.minimum(gradient + self.l1, 0.0)
        falling = 0.0 if self.positive else np.maximum(gradient - self.l1, 0.0)
        return np.where(w == 0, rising + falling, gradient + self.l1 * np.sign(w))
