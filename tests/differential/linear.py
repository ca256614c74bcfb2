"""Newton's linear system, solved without squaring the condition of awkward columns."""

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import splu

#: Columns that are dependent to within this, after scaling, count as dependent.
RANK_TOLERANCE = 2e-13


def factor_dense(A, ridge, norms=None):
    """A function that solves (A'A + diag(ridge)) x = b, leaving dependent columns at zero."""
    gram = A.T @ A + np.diag(ridge)
    norms = np.sqrt(gram.diagonal()) if norms is None else norms
    live = np.flatnonzero(np.sqrt(gram.diagonal()) > RANK_TOLERANCE * norms)
    if not live.size:
        return np.zeros_like
    norms = norms[live]
    R, failed = linalg.lapack.dpotrf(gram[np.ix_(live, live)] / np.outer(norms, norms))
    if failed or linalg.lapack.dtrcon(R)[0] < 1e-7:
        stacked = np.vstack([A[:, live], np.diag(np.sqrt(ridge[live]))]) / norms
        _, R, order = linalg.qr(stacked, mode="raw", pivoting=True, check_finite=False)
        rank = np.count_nonzero(abs(R.diagonal()) > RANK_TOLERANCE)
        R, live, norms = R[:rank, :rank], live[order[:rank]], norms[order[:rank]]

    def solve(b):
        x = np.zeros_like(b)
        x[live] = linalg.cho_solve((R, False), b[live] / norms, check_finite=False) / norms
        return x

    return solve


def factor(S, D, ridge, is_sparse):
    """The same for sparse columns S beside dense ones D, which have S projected out of them."""
    if not S.shape[1]:
        return factor_dense(D, ridge)
    gram = S.T @ S
    # The floor makes dependent and empty columns solvable.
    floored = ridge[is_sparse] + 1e-13 * gram.diagonal() + 1e-100
    lu = splu(
        (gram + sparse.diags_array(floored)).tocsc(),
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0,
        options={"SymmetricMode": True},
    )
    fitted = lu.solve(S.T @ D)
    residual = np.vstack([D - S @ fitted, np.sqrt(floored)[:, None] * fitted])
    norms = np.sqrt((D * D).sum(axis=0) + ridge[~is_sparse])
    solve_dense = factor_dense(residual, ridge[~is_sparse], norms)

    def solve(b):
        x = np.empty_like(b)
        x[~is_sparse] = solve_dense(b[~is_sparse] - fitted.T @ b[is_sparse])
        x[is_sparse] = lu.solve(b[is_sparse]) - fitted @ x[~is_sparse]
        return x

    return solve
