"""Which terms of the loss can be driven to their infimum at no cost to the others.

A term is a row of a binary or count model, or a row and a rival class of the multinomial. If any
vanish, the objective's infimum is the optimum of the rest.
"""

import numpy as np
from scipy import linalg, optimize, sparse

from tests.differential.linear import RANK_TOLERANCE
from tests.differential.losses import COUNTS, MARGIN

#: Larger tables are built so that only single columns separate rows.
_MAX_PROGRAM_ENTRIES, _FEW_TERMS = 150_000, 500


def vanishing(objective):
    """A mask over rows and outputs, and whether float64 leaves no doubt of it."""
    mask = np.zeros_like(objective.vanished)
    if objective.problem.loss not in (*MARGIN, *COUNTS, "multinomial"):
        return mask, True
    sides = np.isinf(objective.upper[:, 0]) * 1.0 - np.isinf(objective.lower[:, 0])
    free = ((objective.l1 + objective.l2 == 0) & np.isinf(objective.upper - objective.lower))[:, 0]
    in_sparse, in_dense = free[objective.is_sparse], free[~objective.is_sparse]
    blocks = [objective.sparse[:, in_sparse], objective.centered[:, in_dense]]
    own = [sides[objective.is_sparse][in_sparse], sides[~objective.is_sparse][in_dense]]

    def terms(blocks, sides):
        """A one-sided bound is one more term, whose margin may rise but not fall."""
        design = sparse.hstack([sparse.csr_array(block) for block in blocks], "csr")
        gains, is_term, may_gain = _gains(objective, design)
        sides = np.tile(np.concatenate(sides), objective.n_outputs)
        limits = sparse.diags_array(sides, format="csr")[sides != 0]
        may_gain = np.append(may_gain, np.ones(limits.shape[0], dtype=bool))
        return sparse.vstack([gains, limits], "csr"), is_term, may_gain

    gains, is_term, may_gain = terms([*blocks, objective.dense[:, in_dense]], [*own, own[1]])
    count, sure = is_term.sum(), True
    found = _by_single_columns(gains, may_gain)[:count]

    gains, _, may_gain = terms(blocks, own)
    found = np.append(found, np.zeros(len(may_gain) - count, dtype=bool))
    rest = np.flatnonzero(~found)
    affordable = len(rest) * gains.shape[1] <= _MAX_PROGRAM_ENTRIES or len(rest) <= _FEW_TERMS
    if free[:-1].any() and may_gain[rest[rest < count]].any() and affordable:
        found[rest], sure = _by_linear_program(gains[rest].toarray(), may_gain[rest])
    mask[is_term] = found[:count]
    return mask, sure


def _gains(objective, design):
    """Each term's margin as a function of the parameters. It must rise, or else stay as it is."""
    y, k = objective.y[:, 0], objective.n_outputs
    if k > 1:
        is_term = y[:, None] != np.arange(k)
        rows, rivals = np.nonzero(is_term)
        signs = np.eye(k)[y[rows].astype(int)] - np.eye(k)[rivals]
        gains = sparse.hstack([design[rows].multiply(signs[:, [c]]) for c in range(k)])
        return gains.tocsr(), is_term, np.ones(len(rows), dtype=bool)
    everywhere = np.ones((len(y), 1), dtype=bool)
    if objective.problem.loss in COUNTS:
        return -design, everywhere, y == 0
    return design.multiply(2 * y[:, None] - 1).tocsr(), everywhere, everywhere[:, 0]


def _by_single_columns(gains, may_gain):
    """Exact at any size: a column whose non-zeros all pull one way frees their terms."""
    up, down = (gains > 0).astype(float), (gains < 0).astype(float)
    found = np.zeros(len(may_gain), dtype=bool)
    while True:
        held = (up + down).T @ ~may_gain > 0
        one_way = ~held & ((up.T @ ~found == 0) | (down.T @ ~found == 0))
        more = ((up + down) @ one_way > 0) & ~found
        if not more.any():
            return found
        found |= more


def _by_linear_program(gains, may_gain):
    """Find the direction that gives the most terms a margin of 1, then check it without slack."""
    nothing = np.zeros(len(gains), dtype=bool)
    gains = gains[:, gains.any(axis=0)]
    if not gains.size:
        return nothing, True
    # Scaling rows and mixing columns changes no sign, and takes away what HiGHS cannot resolve.
    gains = gains / np.nanquantile(np.where(gains != 0, abs(gains), np.nan), 0.5, 0, method="lower")
    gains /= np.maximum(linalg.norm(gains, axis=1, keepdims=True), 1e-300)
    gains /= linalg.norm(gains, axis=0)
    basis, singular, rotation = linalg.svd(gains, full_matrices=False)
    rank = np.count_nonzero(singular > RANK_TOLERANCE)
    m = len(gains)
    program = optimize.linprog(
        np.concatenate([np.zeros(rank), -1.0 * may_gain]),
        A_ub=sparse.hstack([-basis[may_gain, :rank], sparse.eye_array(m, format="csr")[may_gain]]),
        b_ub=np.zeros(may_gain.sum()),
        A_eq=sparse.hstack([basis[~may_gain, :rank], sparse.csr_array((m - may_gain.sum(), m))]),
        b_eq=np.zeros(m - may_gain.sum()),
        bounds=[(None, None)] * rank + [(0, 1)] * m,
    )
    if not program.success:
        return nothing, False
    found = may_gain & (program.x[rank:] > 0.5)
    direction = rotation[:rank].T @ (program.x[:rank] / singular[:rank])
    if found.any() and not found.all():
        _, singular, rotation = linalg.svd(gains[~found], full_matrices=False)
        pinned = rotation[singular > RANK_TOLERANCE]
        direction -= pinned.T @ (pinned @ direction)
    return (found, True) if (gains[found] @ direction > 0.25).all() else (nothing, False)
