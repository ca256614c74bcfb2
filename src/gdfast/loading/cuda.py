"""Dense data for a GPU: used in place if it is there already, and else copied there once."""

from typing import Any

import numpy as np

from gdfast.arrays import Array
from gdfast.backends.cuda import device
from gdfast.backends.cuda.device import Gpu
from gdfast.backends.cuda.matrix import CudaMatrix
from gdfast.backends.cuda.rows import CudaRows
from gdfast.backends.responses import Responses
from gdfast.backends.threads import thread_count
from gdfast.errors import check_finite
from gdfast.loading import frames, host, inputs
from gdfast.loading.dataset import Loaded, Names, RowInputs
from gdfast.loading.transfer import is_on_gpu
from gdfast.losses import BaseLoss, Multinomial


def load(given: RowInputs, loss: BaseLoss, n_jobs: int | None, columns: Names) -> Loaded:
    n_threads, matrix = thread_count(n_jobs), _matrix(given.X, columns)
    gpu, weights = matrix.gpu, inputs.as_weights(given.sample_weight, matrix.n_rows)
    weighted = weights is not None
    with gpu.active():
        if _can_stay(given.y, matrix, loss):
            y, classes = device.borrow(given.y), None
            if weighted or not loss.quadratic:  # Or the sums would show it.
                CudaMatrix(gpu, y).check_finite("y")
        else:
            y, classes = host.encode_targets(given.y, matrix.n_rows, loss, matrix.dtype, weighted)
            y = gpu.upload(y)
        n_outputs = inputs.count_outputs(loss, y.shape[1], classes, matrix.n_columns)
        offset = inputs.as_offset(given.offset, matrix.n_rows, n_outputs)
        return CudaRows(matrix, Responses(y, weights, offset), n_threads), classes


def scores(X: Any, theta: Array, dtype: Any, columns: Names) -> Array:
    matrix = _matrix(X, columns)
    inputs.check_columns(matrix.n_columns, theta)
    with matrix.gpu.active():
        return matrix.scores(theta, dtype)


def placed(X: Any, columns: Names) -> Any:
    return X if is_on_gpu(X) else _matrix(X, columns).X


def _matrix(X: Any, columns: Names) -> CudaMatrix:
    X = frames.as_matrix(X) if frames.is_frame(X) else X
    # SciPy's and CuPy's sparse matrices count their entries; PyTorch's have a layout.
    if hasattr(X, "nnz") or "sparse" in str(getattr(X, "layout", "")):
        raise ValueError('sparse X has no GPU path: use device="cpu" and a SciPy matrix')
    if not is_on_gpu(X):
        X, gpu = inputs.as_matrix(X), Gpu.current()
        if columns and not np.isfinite(X.sum()):  # The GPU knows columns only by number.
            check_finite("X", X, columns)
        with gpu.active():
            return CudaMatrix(gpu, gpu.upload(X))
    description = device.describe(X)
    inputs.check_shape(tuple(description["shape"]))
    if not _holds_floats(description):
        raise ValueError(
            f"X on a GPU must be float32 or float64, not {getattr(X, 'dtype', 'another type')}"
        )
    gpu = Gpu.holding(X)
    with gpu.active():
        return CudaMatrix(gpu, device.borrow(X))


def _can_stay(y: Any, matrix: CudaMatrix, loss: BaseLoss) -> bool:
    """Whether y is ready beside X. Labels, and targets with a domain, are checked on the host."""
    if not is_on_gpu(y) or isinstance(loss, Multinomial) or loss.accepts(np.ones(1)) is not None:
        return False
    description = device.describe(y)
    shape = description["shape"]
    fits = len(shape) == 2 and shape[0] == matrix.n_rows and shape[1] > 0
    return fits and _holds_floats(description) and device.ordinal_of(y) == matrix.gpu.ordinal


def _holds_floats(description: dict[str, Any]) -> bool:
    return np.dtype(description["typestr"]) in (np.float32, np.float64)
