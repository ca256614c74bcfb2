"""What is remembered of a stream between calls."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.online.moments import ColumnMoments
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


class Past(NamedTuple):
    """See the module `history`. It is in the user's units, which renewals leave alone."""

    weight: float
    mean: Array
    scatter: Array
    coefficients: Array
    scores: Array  # At the mean.


class SlopeTables(NamedTuple):
    """See the module `far_out`. One for each of a few columns, in the user's units."""

    columns: Array
    extent: Array  # The furthest value's distance from the center, rounded up to the grid.
    squares: Array  # The weighted sum of the values' squared distances.
    units: Array  # A table's coefficients are its unit times the grid.
    slopes: Array  # [column, output, grid point]


class Fallback(NamedTuple):
    """See the module `restarts`."""

    columns: Array
    #: Values of the other columns, and the fallback's scores there.
    origin: Array
    offset: Array
    score_unit: float
    absurd: bool
    #: The weight and the mean loss of `fit`'s rows.
    weight: float
    loss: float
    totals: Array  # The weight of the later rows, and their loss under the model and the fallback.
    #: [output, column]: their sums of the centred column times what the fallback's score lacks.
    products: Array


#: These fields are stored as plain tuples, so that a stored model names no private class.
_RECORDS: dict[str, Any] = {"past": Past, "tables": SlopeTables, "fallback": Fallback}
_RECORDS |= dict.fromkeys(("moments", "renewed", "reviewed"), ColumnMoments)


@dataclass
class Stream:
    """It edits `theta`, `lag` and `recent`, which are its own copies, and replaces other arrays."""

    moments: ColumnMoments
    #: Parameters for the rows (x - center) * scale.
    theta: Array
    lag: Array
    scale: Array
    #: The rows behind the parameters, with those behind a starting point.
    steps_done: int
    #: See `Pace` and `Batch` in `kernels.online`. Only batches have a precision.
    age: int
    decay: Array
    recent: Array
    visits: Array
    dimension: float = 1.0
    precision: Array = field(default_factory=lambda: np.empty((0, 0)))
    stiffness: float = 0.0
    #: Under L1, a coefficient below this counts as zero.
    negligible: Array = field(default_factory=lambda: np.empty(0))
    #: Those behind a starting point that are not in the moments; see the module `prior`.
    prior_rows: int = 0
    fit_intercept: bool = True
    renewal_due: float = 0.0
    #: Sums over some rows, for the mean loss of scores of zero; see the module `restarts`.
    null_loss: float = 0.0
    null_weight: float = 0.0
    suspect_rows: int = 0
    #: The moments when the coordinates of SGD were last chosen.
    renewed: ColumnMoments | None = None
    #: The common columns, and their moments, at the last `history.review`.
    reviewed_columns: Any = None
    reviewed: ColumnMoments | None = None
    past: Past | None = None
    tables: SlopeTables | None = None
    fallback: Fallback | None = None
    #: See the module `prior`.
    fitted: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        self.theta, self.lag, self.recent = map(np.array, (self.theta, self.lag, self.recent))

    @classmethod
    def starting_at(
        cls, theta: Array, steps_done: int, fitted: tuple[Any, ...], rows: Rows, loss: BaseLoss
    ) -> "Stream":
        """`theta` stands for `steps_done` rows, of which `fitted` may hold a summary."""
        n = rows.n_columns
        few = n <= (_MOST_DENSE_COLUMNS if rows.sparse_entries is None else _MOST_SPARSE_COLUMNS)
        zeros = np.zeros(n)
        return cls(
            ColumnMoments(0, 0.0, zeros, zeros, np.zeros((n, n)) if few else zeros),
            theta,
            lag=np.zeros_like(theta),
            scale=np.ones(n),
            steps_done=steps_done,
            age=steps_done,
            decay=zeros,
            visits=zeros,
            recent=np.zeros((_n_groups(loss, theta), 2)),
            prior_rows=steps_done,
            fitted=fitted,
        )

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> "Stream":
        """From the fields that this release or an earlier one stored."""
        saved = dict(saved)
        if "age" not in saved:  # 0.1.0 never shortened the average, nor kept a renewal's moments.
            moments, age = [saved.pop(name) for name in ColumnMoments._fields], saved["steps_done"]
            saved.update(moments=moments, renewed=moments, age=age, prior_rows=age - moments[0])
        records = {
            name: kind._make(saved[name]) for name, kind in _RECORDS.items() if saved.get(name)
        }
        return cls(**saved | records)

    def stored(self) -> dict[str, Any]:
        return {k: tuple(v) if k in _RECORDS and v else v for k, v in vars(self).items()}

    def begin_with(self, moments: ColumnMoments) -> None:
        """Take the first moments, and move the intercept to their center."""
        self.moments = moments
        self.theta[:, -1] += self.theta[:, :-1] @ moments.center

    def regroup(self, loss: BaseLoss) -> None:
        """Follow a change to or from the multinomial loss, whose outputs share one loss."""
        if (n_groups := _n_groups(loss, self.theta)) != len(self.recent):
            self.recent = np.tile(self.recent.sum(axis=0) / n_groups, (n_groups, 1))

    def forget_model(self) -> None:
        """Start again from zero, in the same coordinates."""
        self.theta, self.lag, self.recent = map(np.zeros_like, (self.theta, self.lag, self.recent))
        self.age, self.prior_rows, self.past, self.tables, self.fallback = 0, 0, None, None, None

    @property
    def n_rows(self) -> int:
        return self.moments.n_rows

    @property
    def center(self) -> Array:
        return self.moments.center

    @property
    def knows_covariance(self) -> bool:
        return self.moments.second.ndim == 2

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

    def unscaled(self, theta: Array, sparsify: bool = False) -> Array:
        """Parameters in these coordinates, as theta[output, column + 1] in the user's units."""
        model = theta.copy()
        w = model[:, :-1]
        w *= self.scale
        if sparsify and self.negligible.size:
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
