"""A problem as dual ascent takes it: every column under one ridge, and the loss as a rule.

Where the ridge is missing or too faint, as for the intercept and any free or dense columns, a
proximal term stands in, whose centre follows the parameters (Rockafellar, 1976).
"""

import numpy as np

from gdfast.arrays import Array
from gdfast.backends import (
    DualProblem,
    HostRows,
    HuberSteps,
    LogisticSteps,
    Regularizer,
    SoftmaxSteps,
    Steps,
)
from gdfast.losses import BinaryLoss, HuberTerm, LogLoss, SquaredError
from gdfast.penalty import Penalty
from gdfast.solvers.automatic import design
from gdfast.solvers.automatic.problem import Problem

#: What a proximal term brings a row's squared length, over the summed ridge, down to under L1.
_PROXIMAL_ROWS = 3.0
#: But each move of its centre must let L1 shrink a short row's score by this much.
_PROXIMAL_REACH = 3.0
#: Such moves shift the scores of resting rows too, so those this near the margin stay active.
_PROXIMAL_MARGIN = 0.05
#: The block's share of a short row's squared length. Short rows have the largest slopes.
_BLOCK_SHARE, _SHORT_ROWS = 0.04, 0.1
_SOFT_BLOCK_SHARE = 0.7  # Under the logistic losses, whose rows hold an intercept less firmly.
_SURVEYED_ROWS = 1000
_NEAR_ROWS = 0.1
#: A kinked regression's slopes don't grow with y. So a sweep whose rows all pull one way must be
#: able to move the intercept by this many near residuals.
_INTERCEPT_REACH = 10.0
_LABELS = np.array([0.0, 1.0])


def steps(problem: Problem, stretch: float = 1.0) -> Steps | None:
    """The rule for the problem's loss, if it has one."""
    loss = problem.loss
    if problem.coupled:
        return SoftmaxSteps(problem.n_outputs)
    if type(loss) is LogLoss:
        return LogisticSteps()
    if type(loss) is SquaredError:
        return HuberSteps(_table([HuberTerm(0.0, -np.inf, np.inf)], 2), 1.0, 1.0, 1.0)
    if not problem.has_huber_terms:
        return None
    # The kernels hold one set of terms for each label, or one that moves with y.
    follows, y = not isinstance(loss, BinaryLoss), problem.probe.y[:, 0].astype(np.float64)
    terms = loss.huber_terms(_LABELS * (not follows)) or []
    table, seen = _table(terms, 2), _table(loss.huber_terms(y) or [], len(y))
    expected = table[(y > 0).astype(int)]
    expected[..., 0] += follows * y[:, None]
    meet = (table[..., 1] <= 0).all() and (table[..., 2] >= 0).all()
    apart = np.count_nonzero(table[..., 1:], axis=1).max() <= 1
    if not (meet and apart and np.allclose(seen, expected, rtol=1e-14, atol=0)):
        return None
    alike = len({term.softness for term in terms}) == 1
    return HuberSteps(table, float(terms[0].softness), float(follows), stretch) if alike else None


def _table(terms: list[HuberTerm], n_rows: int) -> Array:
    """[row, term, field]"""
    fields = [[np.broadcast_to(field, n_rows) for field in term[:3]] for term in terms]
    return np.array(np.transpose(fields, (2, 0, 1)), np.float64, order="C")


def is_hinge(problem: Problem) -> bool:
    return problem.has_kinks and isinstance(problem.loss, BinaryLoss)


def needs_no_ridge(problem: Problem) -> bool:
    """A proximal term can stand in, but converges too slowly for a linear program's last digits."""
    return problem.penalty.has_l1 and problem.has_kinks and not problem.is_linear_regression


def units(problem: Problem) -> Array:
    """Those in which all columns have one ridge. The block's columns have zero."""
    strengths = problem.penalty.l1 + problem.penalty.l2
    result = np.sqrt(strengths.max() / np.where(strengths > 0, strengths, np.inf))
    result[problem.dense_columns] = 0.0
    return result


def _first_intercepts(problem: Problem) -> Array:
    """A hinge's is best at the heavier class's margin, where a strong penalty leaves it."""
    rows = problem.rows
    if not (is_hinge(problem) and problem.fit_intercept) or problem.has_offset:
        return problem.constant_scores()
    assert isinstance(rows, HostRows)
    return np.sign(2 * np.einsum("i,ic->c", rows.row_weights, rows.y > 0) - rows.weights.total)


def _near_residuals(rows: HostRows, intercepts: Array) -> Array:
    """For each target, a size that outliers can't inflate. Infinite if the intercept fits it."""
    distances = np.abs(rows.y.T - rows.offset - intercepts[:, None])
    return np.array([np.quantile(d[d > 0], _NEAR_ROWS) if d.any() else np.inf for d in distances])


class DualForm:
    """X in `units`, without its dense and unpenalised columns, and those as a rescaled block.

    All have the same `ridge`, on the summed loss. Some share of it is the proximal term's.
    """

    def __init__(self, problem: Problem, stretch: float) -> None:
        """The problem's parameters are `stretch` times those of the ascent."""
        rows, rule = problem.rows, steps(problem, stretch)
        assert isinstance(rows, HostRows)
        assert rule is not None
        self.problem, self.rows, self._stretch, self.units = problem, rows, stretch, units(problem)
        self.blocked = np.flatnonzero(self.units == 0)
        self._held = problem.penalty.take(self.blocked)
        matrix, k = rows.for_dual_ascent(problem.center, self.units[:-1]), problem.n_outputs
        #: The outputs that share their sweeps.
        self.groups = [range(k)] if problem.coupled else matrix.groups(k)
        self._uncentered = np.where(self.units[:-1] > 0, problem.center - matrix.center, 0.0)

        lengths = matrix.squared_lengths()
        if not np.isfinite(lengths).all():
            problem.refuse_overflow()
        surveyed = lengths[lengths > 0][:: len(lengths) // _SURVEYED_ROWS + 1]
        short = float(np.quantile(surveyed, _SHORT_ROWS)) if len(surveyed) else 1.0
        ridge, own = self._own_terms(short)
        share = _BLOCK_SHARE if isinstance(rule, HuberSteps) else _SOFT_BLOCK_SHARE
        self.dense, self.intercepts = self._block_columns(), _first_intercepts(problem)
        self.near_residuals = np.full(k, np.inf)
        if problem.is_linear_regression:
            self.near_residuals = _near_residuals(rows, self.intercepts)
        reach = _INTERCEPT_REACH * np.nan_to_num(self.near_residuals.min(), posinf=0.0) * ridge
        #: Maps the block's parameters to the centred ones.
        self.basis, beside = self._block_terms(
            ridge, max(share * short, reach / rows.weights.total)
        )
        block = np.einsum("ij,jk->ik", self.dense, self.basis, order="C")
        lengths += np.einsum("ij,ij->i", block, block)
        #: Whether X's own columns have a proximal term.
        self.is_proximal = bool(own.proximal.any())
        margin = _PROXIMAL_MARGIN * self.is_proximal
        self.dual = DualProblem(matrix, rule, ridge, block, lengths, own, beside, margin)

        sizes = np.abs(self.basis).max(axis=1, keepdims=True, initial=1e-300)
        #: The block's parameters[output, column] for those intercepts alone.
        self.block_start = np.outer(
            self.intercepts, np.linalg.pinv(self.basis / sizes)[:, -1] / sizes[-1]
        )

    def _own_terms(self, length: float) -> tuple[float, Regularizer]:
        """The ridge, and the penalty of X's columns. `length` is a short row's, squared."""
        penalty, (m, total, _), n = self.problem.penalty, self.rows.weights, self.rows.n_columns
        l2 = float(penalty.l2.max()) * total
        l1 = float(penalty.l1.max()) * total
        proximal = min(length * total / (m * _PROXIMAL_ROWS), l1 * length**0.5 / _PROXIMAL_REACH)
        ridge = max(l2, proximal * needs_no_ridge(self.problem))
        vectors = np.array(penalty.rescaled(self.units, total / ridge).vectors)
        vectors[:, self.blocked] = np.array(Penalty().vectors)[:, None]
        return ridge, Regularizer(Penalty(*vectors[:, :n]), np.full(n, 1 - l2 / ridge))

    def _block_columns(self) -> Array:
        columns, problem = self.blocked[:-1], self.problem
        X = self.rows.array(columns) if len(columns) else np.empty((len(self.rows.y), 0))
        X = design.centered(X, problem.center[columns], problem.fit_intercept)
        return X if isinstance(X, np.ndarray) else X.toarray()

    def _block_terms(self, ridge: float, length: float) -> tuple[Array, Regularizer]:
        """A basis in which the block adds `length` to a row's squared length, and its penalty."""
        held, dense, total = self._held, self.dense, self.rows.weights.total
        if held.kinked or dense.shape[1] == 1:  # Kinks need each column to stay apart.
            squares = np.einsum("ij,ij->j", dense, dense)
            basis = np.diag(1 / np.sqrt(np.where(squares > 0, squares, 1.0)))
            ridges = held.l2 * total * basis.diagonal() ** 2
        else:
            basis, ridges = design.whitening(dense, held.l2 * total)
        proximal = ridge * len(ridges) / (length * len(dense))
        basis = basis * np.sqrt(ridge / (ridges + proximal))
        limits = held.take(np.full(len(ridges), -1))  # As for the intercept.
        limits = held.rescaled(basis.diagonal(), total / ridge) if held.kinked else limits
        return basis, Regularizer(limits, proximal / (ridges + proximal))

    def centered(self, w: Array, block: Array) -> Array:
        """The problem's parameters, from those of X and of the block."""
        phi, penalty = np.empty((len(w), len(self.units))), self.problem.penalty
        np.multiply(w, self._stretch * self.units[:-1], out=phi[:, :-1])
        phi[:, self.blocked] = self._stretch * block @ self.basis.T
        if self._uncentered.any():
            phi[:, -1] += np.einsum("cj,j->c", phi[:, :-1], self._uncentered)
        return penalty.moved(0 * phi, phi) if penalty.bounded else phi

    def gradient(self, own: Array, block: Array) -> Array:
        """For the problem's parameters, from the sums over X's columns and over `dense`."""
        gradient = np.empty((len(own), len(self.units)))
        np.divide(own, self.units[:-1], out=gradient[:, :-1])
        if self._uncentered.any():
            gradient[:, :-1] -= block[:, -1:] * self._uncentered
        gradient[:, self.blocked] = block
        return gradient

    def penalties(self, w: Array, block: Array) -> Array:
        """The penalty of each output, for the parameters that `centered` gives."""
        own = (
            self.dual.own.penalty.values(w, self._stretch)
            * self.dual.ridge
            / self.rows.weights.total
        )
        return own + self._held.values(block @ self.basis.T, self._stretch)
