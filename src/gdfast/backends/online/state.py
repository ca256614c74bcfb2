"""What is remembered of a stream between calls."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.rows import Rows
from gdfast.kernels.online import AVERAGING_POWER
from gdfast.losses import BaseLoss, Multinomial

#: With more columns than this they are only rescaled, which keeps the state linear in them.
_MOST_DENSE_COLUMNS, _MOST_SPARSE_COLUMNS = 1024, 512
#: A column is common once this share of the rows has stored it, within these bounds on the count.
#: At the upper one, chance moves no count far from its mean, even among many columns.
_COMMON_SHARE, COMMON_VISITS = 0.125, (32, 128)
#: Rows for each dimension: enough for stable steps, and few enough to be soon outweighed.
_RESTART_AGE = 10


@dataclass
class Stream:
    """Its arrays are replaced, never edited, but for those that `copy` copies."""

    #: Parameters for the rows (x - center) * scale.
    theta: Array
    lag: Array
    center: Array
    scale: Array
    #: The rows behind the parameters, with those behind a starting point.
    steps_done: int
    #: See `Pace` and `Batch` in `kernels.online`. Only batches have a precision.
    age: int
    dimension: float
    decay: Array
    recent: Array
    precision: Array
    stiffness: float
    #: Weighted sums of x - center and of its products, or of its squares only.
    first: Array
    second: Array
    #: The rows in which each column was stored, if there is no covariance.
    visits: Array
    #: Under L1, a coefficient below this counts as zero.
    negligible: Array
    #: Those behind a starting point that are not in the moments; see the module `prior`.
    prior_rows: int
    n_rows: int = 0
    weight: float = 0.0
    renewal_due: float = 0.0
    #: Sums over some rows, for the mean loss of scores of zero; see the module `divergence`.
    null_loss: float = 0.0
    null_weight: float = 0.0
    suspect_rows: int = 0
    #: `weight`, `first` and `second` when the coordinates of SGD were last chosen, if ever.
    renewed: tuple[Any, ...] = ()
    #: See the modules `prior`, `fallback`, `history` and `far_out`. Plain tuples suit pickles.
    fitted: tuple[Any, ...] = ()
    fallback: tuple[Any, ...] = ()
    past: tuple[Any, ...] = ()
    reviewed: tuple[Any, ...] = ()
    pulls: tuple[Array, ...] = ()

    @classmethod
    def starting_at(
        cls, theta: Array, steps_done: int, fitted: tuple[Any, ...], rows: Rows, loss: BaseLoss
    ) -> "Stream":
        """`theta` stands for `steps_done` rows, of which `fitted` may hold a summary."""
        n = rows.n_columns
        few = n <= (_MOST_DENSE_COLUMNS if rows.sparse_entries is None else _MOST_SPARSE_COLUMNS)
        return cls(
            theta=theta,
            lag=np.zeros_like(theta),
            center=np.zeros(n),
            scale=np.ones(n),
            steps_done=steps_done,
            age=steps_done,
            dimension=1.0,
            decay=np.zeros(n),
            recent=np.zeros((_n_groups(loss, theta), 2)),
            precision=np.empty((0, 0)),
            stiffness=0.0,
            first=np.zeros(n),
            second=np.zeros((n, n) if few else n),
            visits=np.zeros(n),
            negligible=np.empty(0),
            prior_rows=steps_done,
            fitted=fitted,
        )

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> "Stream":
        """From the fields that this release or an earlier one stored."""
        if "age" in saved:
            return cls(**saved)
        # 0.1.0 never shortened the average, nor kept the moments of a renewal.
        renewed = (saved["weight"], saved["first"], saved["second"])
        age = saved["steps_done"]
        return cls(**saved, age=age, prior_rows=age - saved["n_rows"], renewed=renewed)

    def copy(self) -> "Stream":
        stream = Stream(**vars(self))
        stream.theta, stream.lag, stream.recent = map(np.array, (self.theta, self.lag, self.recent))
        return stream

    def regroup(self, loss: BaseLoss) -> None:
        """Follow a change to or from the multinomial loss, whose outputs share one loss."""
        if (n_groups := _n_groups(loss, self.theta)) != len(self.recent):
            self.recent = np.tile(self.recent.sum(axis=0) / n_groups, (n_groups, 1))

    def forget_model(self) -> None:
        """Start again from zero, in the same coordinates."""
        self.theta, self.lag, self.recent = map(np.zeros_like, (self.theta, self.lag, self.recent))
        self.age, self.prior_rows, self.past, self.pulls, self.fallback = 0, 0, (), (), ()

    def advance(self, n_steps: int) -> None:
        self.steps_done += n_steps
        self.age += n_steps

    @property
    def knows_covariance(self) -> bool:
        return self.second.ndim == 2

    @property
    def squares(self) -> Array:
        return self.second.diagonal() if self.knows_covariance else self.second

    @property
    def known_share(self) -> float:
        """The share of the rows behind the parameters that the moments hold."""
        return self.n_rows / (self.n_rows + self.prior_rows)

    def chance_correlation(self) -> float:
        """A ridge for scaled columns, as few rows show correlations that are not there."""
        return min(len(self.center) / self.n_rows, 1.0) ** 2

    def is_common(self, columns: Array | slice) -> Array:
        """In a wide stream, the variances of the other columns swing by chance all the time."""
        least, most = (0, 0) if self.knows_covariance else COMMON_VISITS
        return self.visits[columns] >= min(max(_COMMON_SHARE * self.n_rows, least), most)

    def average(self) -> Array:
        """The average of the iterates."""
        return self.theta - self.lag / float(max(self.age, 1)) ** AVERAGING_POWER

    def restart_average(self) -> None:
        """Count the average as that of a few iterates, which also lengthens the steps."""
        if (age := int(_RESTART_AGE * self.dimension)) < self.age:
            self.lag, self.age = self.lag * (age / self.age) ** AVERAGING_POWER, age

    def unscaled(self, theta: Array) -> Array:
        """Parameters in these coordinates, as theta[output, column + 1] in the user's units."""
        model = theta.copy()
        w = model[:, :-1]
        w *= self.scale
        if self.negligible.size:
            w[np.abs(w) < self.negligible] = 0.0
        model[:, -1] -= w @ self.center
        return model

    def mean_loss(self) -> float:
        """Over recent rows, each as it was met."""
        return float(self.recent[:, 0].sum())

    def curvature(self) -> float:
        """That of a parabola with the recent rows' loss and slope."""
        loss, square = self.recent.sum(axis=0)
        return float(square / (2 * loss)) if loss * square else 1.0

    def score_error(self) -> float:
        """That of a typical recent score."""
        return math.sqrt(self.recent[:, 1].sum()) / self.curvature() or 1.0


def _n_groups(loss: BaseLoss, theta: Array) -> int:
    return 1 if isinstance(loss, Multinomial) else len(theta)
