"""A weighted QR factor of a band with a border, by rotations without roots (Gentleman, 1973)."""

from gdfast.arrays import Array
from gdfast.jit.policy import inline, kernel


@inline
def _rotate(row: Array, above: Array, pivot: float, kept: float, taken: float) -> None:
    for k in range(len(row)):
        value = row[k]
        row[k] = value - pivot * above[k]
        above[k] = kept * above[k] + taken * value


@kernel
def rotate_rows(
    starts: Array, rows: Array, borders: Array, weights: Array, band: Array, beside: Array
) -> None:
    """Add rows to the factor U.T D U. They are overwritten with what is left of them.

    Row i covers the columns from `starts[i]`, which must ascend. `band[j]` holds D's entry and
    then U's from its diagonal on, and `beside[j]` U's in the border.
    """
    for i in range(len(rows)):
        row, weight = rows[i], weights[i]
        for k in range(min(len(row), len(band) - starts[i])):
            j, pivot = starts[i] + k, row[k]
            gain = weight * pivot * pivot
            if gain == 0.0:
                continue
            total = band[j, 0] + gain
            kept, taken = band[j, 0] / total, weight * pivot / total
            _rotate(row[k + 1 :], band[j, 1:], pivot, kept, taken)
            _rotate(borders[i], beside[j], pivot, kept, taken)
            band[j, 0], weight = total, weight * kept
        weights[i] = weight
