"""What work costs, in CPU cycles. Solvers and threads are planned by the ratios alone."""

from typing import NamedTuple

#: From this many outputs on, a pass multiplies matrices.
JOINT_OUTPUTS = 4


class Costs(NamedTuple):
    """The defaults are for dense rows in memory."""

    #: A pass beyond its arithmetic: Python, and for other back ends the scheduler or the bus.
    pass_overhead: float = 3e5
    #: Reading one stored entry of X, and using it for one output.
    entry: float = 0.8
    entry_per_output: float = 0.5
    #: The latter in a matrix product, and the share of such a pass that is left in float32.
    entry_per_joint_output: float = 0.3
    coarse_share: float = 0.55
    #: One row's loss for one output: the squared error, and any other.
    quadratic_loss: float = 4.0
    loss: float = 20.0
    #: Python's handling of one parameter in a step, and in building a diagonal.
    parameter: float = 60.0
    diagonal_parameter: float = 30.0

    #: Within a pass, for one pair of outputs: an entry's share of a diagonal.
    diagonal_entry: float = 0.7
    #: For a Gram matrix: a product of two entries, each entry, and each row.
    gram_product: float = 0.05
    gram_entry: float = 1.5
    gram_row: float = 8.0
    #: Sparse products land all over the matrix, so each column makes them dearer, up to a limit.
    gram_product_per_column: float = 0.0
    dearest_gram_product: float = 5.0

    #: Copying into a sample: an entry, and a row.
    copy_entry: float = 4.0
    copy_row: float = 100.0
    #: A Gram matrix from an explicit design matrix: a product, an entry, and Python's share.
    design_product: float = 0.15
    design_entry: float = 10.0
    design_call: float = 1.5e6
    design_call_per_pair: float = 0.0
    #: The Gram matrix between rows: a product, and an entry.
    row_space_product: float = 0.08
    row_space_entry: float = 50.0
    #: Cholesky: by the cube of the side, by its square, and Python's share.
    factor_cube: float = 1 / 15
    factor_square: float = 40.0
    factor_call: float = 1e5

    #: Dual ascent's visit to a row, beyond its products.
    visit: float = 200.0
    #: One step of the interior point method beyond its factor: Python's share, and a row's.
    barrier_call: float = 1e6
    barrier_row: float = 300.0
    #: The dearest pass, with its curvature, for which Python's share of a Newton step matters.
    #: Least squares takes only one step.
    compiled_newton_pass: float = 1.25e6
    compiled_least_squares_pass: float = 1e5

    def row(self, entries: float, n_outputs: int, quadratic: bool = False) -> float:
        """One row of a fused pass."""
        loss = self.quadratic_loss if quadratic else self.loss
        alone = min(n_outputs, JOINT_OUTPUTS - 1)
        outputs = self.entry_per_output * alone + self.entry_per_joint_output * (n_outputs - alone)
        return (self.entry + outputs) * entries + n_outputs * loss

    def moments(self, entries: float, n_columns: int, full: bool) -> float:
        """What one row's curvature adds to that, for one pair of outputs."""
        if not full:
            return self.diagonal_entry * entries
        product = self.gram_product + self.gram_product_per_column * n_columns
        product = min(product, self.dearest_gram_product)
        return (product * entries + self.gram_entry) * entries + self.gram_row

    def factor(self, side: int) -> float:
        return (self.factor_cube * side + self.factor_square) * side**2


DENSE = Costs()
SPARSE = Costs(
    entry=2.0,
    entry_per_output=4.0,
    entry_per_joint_output=1.5,
    diagonal_entry=4.0,
    gram_product=1.5,
    gram_product_per_column=1 / 400,
    design_product=12.0,
    design_entry=60.0,
    design_call_per_pair=1.5e6,
)
