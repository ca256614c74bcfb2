"""The GPU's results against the CPU's: on a real GPU, or in Numba's simulator."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import gdfast
from gdfast import loading, losses, optimizers, schedules
from gdfast.backends import MomentsRequest
from tests.beyond_memory.models import assert_same_model
from tests.cuda.examples import Cauchy, example
from tests.cuda.machine import HAS_DEVICE

if not HAS_DEVICE:
    pytest.skip("there is no GPU; test_processes.py simulates one", allow_module_level=True)

from gdfast.backends.cuda import matrix
from gdfast.backends.cuda.blocks import THREADS
from gdfast.loading.cuda import scores

# NumPy warns of what a GPU does silently.
pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")


def both(X, y, loss, weights=None, offset=None):
    return [loading.load(X, y, weights, loss, 1, each, offset=offset) for each in ("cuda", "cpu")]


def assert_same_sums(X, y, loss, weights=None, request=None, offset=None):
    gpu, cpu = both(X, y, loss, weights, offset)
    shape = (cpu.n_outputs, X.shape[1] + 1)
    theta = np.random.default_rng(1).normal(size=shape) / np.sqrt(shape[1])
    actual, expected = gpu.rows.sums(loss, theta, request), cpu.rows.sums(loss, theta, request)
    for got, wanted in zip(actual[:3], expected[:3], strict=True):
        assert_allclose(got, wanted, rtol=1e-10, atol=1e-10, equal_nan=False)
    if request is not None:
        valid = np.tril if request.full else np.asarray
        assert_allclose(actual.moments.first, expected.moments.first, atol=1e-9)
        assert_allclose(valid(actual.moments.second), valid(expected.moments.second), atol=1e-9)


def assert_same_fit(X, y, **options):
    gpu, cpu = (gdfast.fit(X, y, device=device, **options) for device in ("cuda", "cpu"))
    for name in ("coef", "intercept", "history", "objective"):
        assert_allclose(getattr(gpu, name), getattr(cpu, name), rtol=1e-8, atol=1e-10)
    assert gpu.stop_reason == cpu.stop_reason


@pytest.mark.parametrize("loss", [*losses.BY_NAME.values(), Cauchy(0.7)], ids=repr)
def test_every_loss(loss):
    X, y, weights = example(loss, 37, 5)
    assert_same_sums(X, y, loss, weights)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("m", "n"),
    [
        (1, 1),
        (17 * THREADS + 3, 1),
        (9 * THREADS + 1, 7),
        (41, THREADS + 3),
        (19, 4 * THREADS - 3),  # The longest rows that are fused in Fortran order,
        (7, 16 * THREADS - 1),  # and in C order.
        (3, 16 * THREADS + 1),
    ],
)
def test_every_layout(m, n, order, dtype):
    X, y, _ = example(losses.Huber(), m, n)
    assert_same_sums(X.astype(dtype, order=order), y.astype(dtype), losses.Huber())


@pytest.mark.parametrize("order", "CF")
def test_wide_rows_in_full_blocks(order):
    X, y, weights = example(losses.LogLoss(), 11, 3 * THREADS + 5)
    assert_same_sums(X.copy(order), y, losses.LogLoss(), weights)


def test_strided_host_data():
    X, y, _ = example(losses.SquaredError(), 40, 9)
    assert_same_sums(X[::-2, 1::2], y[::2], losses.SquaredError())


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(("m", "n", "order"), [(70, 3, "C"), (23, 7, "F"), (19, 21, "C")])
def test_moments(m, n, order, full):
    X, y, weights = example(losses.LogLoss(), m, n)
    request = MomentsRequest(X[0].copy(), full, damping=0.1)
    assert_same_sums(X.copy(order), y, losses.LogLoss(), weights, request)


def test_moments_that_couple_classes_in_several_stretches(monkeypatch):
    monkeypatch.setattr(matrix, "SCRATCH_BYTES", 8 * 9 * 13)
    X, y, weights = example(losses.Multinomial(), 30, 2)
    request = MomentsRequest(X[0].copy(), True, np.column_stack(np.tril_indices(3)), 0.2)
    assert_same_sums(X, y, losses.Multinomial(), weights, request)


def test_several_targets_with_a_users_default_curvature():
    X, y, _ = example(Cauchy(), 21, 3)
    request = MomentsRequest(np.zeros(3), False, np.array([[0, 0], [4, 4]]))
    gpu, cpu = both(X, y[:, None] * np.arange(1, 6), Cauchy())
    actual, expected = (d.rows.sums(Cauchy(), np.ones((5, 4)), request) for d in (gpu, cpu))
    assert_allclose(actual.gradient, expected.gradient)
    assert_allclose(actual.moments.second, expected.moments.second, rtol=1e-6)


def test_a_row_of_no_weight_may_overflow():
    X, y, weights = example(losses.Poisson(), 20, 1)
    X[:2, 0], weights[:2] = [1e6, -1e6], 0.0
    assert_same_sums(X, y, losses.Poisson(), weights)


def test_results_repeat_to_the_bit():
    X, y, _ = example(losses.SquaredError(), 9 * THREADS, 6)
    first, second = (gdfast.gradient(X, y, np.ones(6), device="cuda") for _ in range(2))
    assert_array_equal(first, second)


def test_samples_are_the_cpus():
    X, y, weights = example(losses.SquaredError(), 50, 3)
    gpu, cpu = (d.rows.sample(9) for d in both(X.copy("F"), y, losses.SquaredError(), weights))
    assert_array_equal(gpu.matrix.X, cpu.matrix.X)
    assert_array_equal(gpu.y, cpu.y)
    assert_array_equal(gpu.row_weights, cpu.row_weights)


def test_scores(monkeypatch):
    monkeypatch.setattr(matrix, "SCRATCH_BYTES", 8 * 5 * 7)
    X, _, _ = example(losses.SquaredError(), 17, 40)
    theta = np.random.default_rng(1).normal(size=(5, 41))
    assert_allclose(scores(X, theta, np.float64, None), X @ theta[:, :-1].T + theta[:, -1])
    X[9, 2] = np.nan
    with pytest.raises(ValueError, match="X contains NaN at row 9, column 2"):
        scores(X, theta, np.float64, None)


@pytest.mark.parametrize("optimizer", sorted(set(optimizers.BY_NAME) - {"auto"}))
def test_mini_batches_under_every_rule(optimizer):
    X, y, weights = example(losses.SquaredError(), 29, 3)
    options = {"alpha": 0.3, "l1_ratio": 0.5, "batch_size": 16, "max_iter": 2}
    assert_same_fit(X, y, sample_weight=weights, optimizer=optimizer, learning_rate=0.1, **options)


def test_mini_batches_of_several_classes_in_order():
    X, y, _ = example(losses.Multinomial(), 21, 2)
    options = {"batch_size": 8, "shuffle": False, "fit_intercept": False, "max_iter": 1}
    rate = schedules.InverseScaling(0.5)
    assert_same_fit(X, y, loss="multinomial", alpha=0.1, learning_rate=rate, **options)


def test_mini_batches_with_a_derived_step():
    X, y, _ = example(losses.SquaredError(), 25, 2)
    assert_same_fit(X * [1, 50] + 9, y, optimizer="momentum", batch_size=13, max_iter=2, tol=None)


def test_batch_descent():
    X, y, _ = example(losses.SquaredError(), 25, 3)
    assert_same_fit(X, y, optimizer="nesterov", learning_rate=0.1, max_iter=3)


@pytest.mark.parametrize("name", ["squared_error", "log_loss"])
def test_the_automatic_solver(name):
    X, y, _ = example(losses.BY_NAME[name], 30, 2)
    gpu, cpu = (gdfast.fit(X, y, loss=name, alpha=0.1, device=d) for d in ("cuda", "cpu"))
    assert gpu.converged
    assert_allclose(gpu.coef, cpu.coef, rtol=1e-6)


def test_an_estimator_with_several_targets():
    X, y, _ = example(losses.SquaredError(), 20, 2)
    y = np.column_stack([y, y + X[:, 0]])
    gpu, cpu = (gdfast.Lasso(0.05, device=device).fit(X, y) for device in ("cuda", "cpu"))
    assert_allclose(gpu.coef_, cpu.coef_, atol=1e-7)


@pytest.mark.parametrize("order", "CF")
def test_the_first_bad_value_is_named(order):
    X, y, weights = example(losses.SquaredError(), 45, 3)
    X[31, 2], X[40, 0], weights[[31, 40]] = np.inf, np.nan, 0.0
    with pytest.raises(ValueError, match="X contains infinity at row 31, column 2"):
        gdfast.gradient(X.copy(order), y, np.zeros(3), sample_weight=weights, device="cuda")


def test_a_frames_bad_column_is_named():
    frame = pd.DataFrame({"age": [1.0, 2.0], "delay": [3.0, np.nan]})
    with pytest.raises(ValueError, match="X contains NaN at row 1, column 'delay'"):
        gdfast.Ridge(device="cuda").fit(frame, [1, 2])


def test_a_bad_target_is_named():
    X, y, _ = example(losses.SquaredError(), 9, 2)
    y[4] = np.nan
    with pytest.raises(ValueError, match=r"y contains NaN at row 4$"):
        gdfast.gradient(X, y, np.ones(2), device="cuda")


def test_what_has_no_gpu_path_is_refused():
    X, y, _ = example(losses.SquaredError(), 9, 2)
    with pytest.raises(ValueError, match="per-sample SGD has no GPU path"):
        gdfast.fit(X, y, learning_rate=0.1, batch_size=1, device="cuda")
    with pytest.raises(ValueError, match="per-sample rule has no GPU path"):
        gdfast.SGDRegressor(device="cuda").partial_fit(X, y)
    with pytest.raises(ValueError, match="sparse X has no GPU path"):
        gdfast.fit(sparse.csr_array(X), y, device="cuda")


@pytest.mark.parametrize(
    ("loss", "shape"),
    [(losses.Poisson(), (37,)), (losses.Multinomial(), (37, 3)), (losses.Multinomial(), (37,))],
    ids=str,
)
@pytest.mark.parametrize(
    "method",
    [{}, {"learning_rate": 0.1}, {"learning_rate": 0.1, "batch_size": 16, "optimizer": "adam"}],
    ids=str,
)
def test_offsets_penalty_factors_and_bounds(loss, shape, method):
    X, y, weights = example(loss, 37, 3)
    options = {"sample_weight": weights, "offset": np.random.default_rng(2).normal(size=shape)}
    options |= {"alpha": 0.1, "l1_ratio": 0.5, "penalty_factor": [0, 1, 30]}
    options |= {"loss": loss, "bounds": ([0.3, None, None], [0.35, 0, 1])}
    if method:
        assert_same_fit(X, y, max_iter=2, tol=None, **options, **method)
    else:  # The two devices take different routes to the optimum.
        assert_same_model(*(gdfast.fit(X, y, device=each, **options) for each in ("cuda", "cpu")))


def test_offsets_in_moments_and_in_several_stretches(monkeypatch):
    monkeypatch.setattr(matrix, "SCRATCH_BYTES", 8 * 3 * 7)
    X, y, weights = example(losses.Poisson(), 30, 2)
    targets, request = np.column_stack([y, y[::-1]]), MomentsRequest(X[0].copy(), False)
    for offset in (X[:, 0], X):
        assert_same_sums(X, targets, losses.Poisson(), weights, request, offset)
