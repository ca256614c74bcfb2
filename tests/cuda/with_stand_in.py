"""The real numba-cuda over a stand-in driver: what compiles, and what the driver is asked to do.

test_processes.py runs this file. No kernel runs here, so every sum comes back as zero.
"""

import gc
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda

import gdfast
from gdfast import loading, losses, optimizers
from gdfast.backends import MomentsRequest
from gdfast.backends.cuda.blocks import RESIDENT_BLOCKS, THREADS
from gdfast.backends.descent import Descent
from gdfast.penalty import Penalty
from gdfast.schedules import Constant
from tests.cuda.examples import Cauchy, example
from tests.cuda.stand_in import Driver

pytestmark = pytest.mark.filterwarnings("error")

gc.set_threshold(200_000)  # The compiler makes many objects, and looking them over is slow.

DRIVER = Driver().install()
SQUARED = losses.SquaredError()
MOST_SHARED_BYTES = 48 << 10


@pytest.fixture(autouse=True)
def driver():
    DRIVER.log.clear()
    DRIVER.launches.clear()
    yield DRIVER
    assert not DRIVER.contexts, "the caller's GPU was not restored"


class Foreign:
    """Another library's view of memory on a GPU."""

    def __init__(self, array, ordinal=0, **changes):
        with cuda.gpus[ordinal]:
            self.memory = cuda.to_device(array)
        self.__cuda_array_interface__ = self.memory.__cuda_array_interface__ | changes
        self.pointer = self.__cuda_array_interface__["data"][0]
        DRIVER.log.clear()


def assert_fit_to_run(launches):
    """Link each kernel for sm_90, and check what the hardware would."""
    assert launches
    for launch in {launch.library: launch for launch in launches}.values():
        assert 0 < launch.n_blocks <= 132 * RESIDENT_BLOCKS
        assert ".target sm_90" in launch.ptx
        assert re.search(rf"\.maxntid {THREADS}\b", launch.ptx)
        assert not re.search(r"\b(atom|red)\.\S*f(32|64)", launch.ptx)
        shared = re.findall(r"\.shared .* \.b8 \S+\[(\d+)\]", launch.ptx)
        assert sum(map(int, shared)) <= MOST_SHARED_BYTES
        with cuda.gpus[0]:
            assert launch.library.get_cubin().code


def one_pass(X, y, loss, request=None):
    rows, n_outputs, *_ = loading.load(X, y, None, loss, 1, "cuda")
    rows.sums(loss, np.zeros((n_outputs, rows.n_columns + 1)), request)
    return rows


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("loss", [*losses.BY_NAME.values(), Cauchy()], ids=repr)
def test_every_loss_compiles(driver, loss, dtype):
    X, y, _ = (array.astype(dtype) for array in example(loss, 9, 3))
    one_pass(X, y, loss)
    one_pass(X, y, loss, MomentsRequest(np.zeros(3), full=True))
    assert all(".target sm_90" in launch.ptx for launch in driver.launches)
    assert driver.launches


@pytest.mark.parametrize(
    ("n", "dtype", "order"),
    [(8, "f4", "C"), (100, "f8", "C"), (1000, "f4", "F"), (1000, "f8", "F"), (4096, "f4", "C")],
)
def test_the_fused_pass_keeps_its_tile_in_registers(driver, n, dtype, order):
    one_pass(np.ones((9, n), dtype, order), np.ones(9, dtype), SQUARED)
    assert [launch.name.split(".")[0] for launch in driver.launches] == ["fused_pass", "add_parts"]
    assert ".local" not in driver.launches[0].ptx
    assert_fit_to_run(driver.launches)


def test_the_other_kernels_are_fit_to_run(driver):
    X, y, _ = example(losses.Multinomial(), 9, 3)
    request = MomentsRequest(np.zeros(3), full=True)
    rows = one_pass(X, y, losses.Multinomial(), request)
    rows.sample(4)
    rows.check_finite()
    assert_fit_to_run(driver.launches)


def test_the_gpu_uses_its_own_exp(driver):
    one_pass(*example(losses.Poisson(), 9, 3)[:2], losses.Poisson())
    assert "__nv_exp" in driver.launches[0].library.get_llvm_str()


@pytest.mark.parametrize("name", sorted(set(optimizers.BY_NAME) - {"auto"}))
def test_an_epoch_never_waits_between_batches(driver, name):
    X, y, weights = example(SQUARED, 40, 3)
    rows = loading.load(X, y, weights, SQUARED, 1, "cuda").rows
    rule, rng = optimizers.BY_NAME[name], np.random.default_rng(0)
    rows.epochs(Descent(SQUARED, Penalty(), True, rule, Constant(1), np.zeros((1, 4)), 8, rng), 1)
    steps = [i for i, (_, name) in enumerate(driver.log) if "take_step" in str(name)]
    assert len(steps) == 5
    assert {kind for kind, _ in driver.log[steps[0] : steps[-1]]} == {"launch"}
    assert_fit_to_run(driver.launches)


def test_x_crosses_once(driver):
    X, y, _ = example(SQUARED, 5000, 3)
    X.flags.writeable = False
    gdfast.fit(X, y, learning_rate=0.1, max_iter=20, tol=None, device="cuda")
    assert driver.log.count(("upload", X.nbytes)) == 1
    assert max(size for kind, size in driver.log if kind == "download") < y.nbytes / 4


@pytest.mark.filterwarnings("ignore:.*(max_iter|iteration)")
def test_x_crosses_once_for_all_classes_whose_labels_are_on_the_gpu(driver):
    X, y, _ = example(losses.Multinomial(), 5000, 3)
    model = gdfast.SGDClassifier(eta0=0.1, batch_size=5000, max_iter=1, tol=None, device="cuda")
    model.fit(X, Foreign(y))
    assert model.classes_.tolist() == [0, 1, 2]
    assert driver.log.count(("upload", X.nbytes)) == 1


def test_foreign_arrays_are_used_in_place_after_their_streams(driver):
    X, y, _ = example(SQUARED, 500, 3)
    X, y = Foreign(X, ordinal=1, stream=77), Foreign(y, ordinal=1, stream=2)
    gdfast.gradient(X, y, np.zeros(3))
    assert driver.log[:2] == [("wait", 77), ("wait", 2)]
    assert {X.pointer, y.pointer} <= set(driver.launches[0].integers)
    assert {launch.ordinal for launch in driver.launches} == {1}
    assert max(size for kind, size in driver.log if kind.endswith("load")) < 100
    assert driver.log[-1][0] == "download"


def test_a_tensor_is_detached_and_its_stream_awaited(driver, monkeypatch):
    class Tensor:
        is_cuda, device = True, "cuda:0"

        def detach(self):
            return memory

    def current_stream(device):
        return SimpleNamespace(synchronize=lambda: driver.log.append(("wait", device)))

    memory = Foreign(np.ones((9, 3)), version=2)
    torch = SimpleNamespace(Tensor=Tensor, cuda=SimpleNamespace(current_stream=current_stream))
    monkeypatch.setitem(sys.modules, "torch", torch)
    gdfast.gradient(Tensor(), np.ones(9), np.zeros(3))
    assert driver.log[0] == ("wait", "cuda:0")
    assert memory.pointer in driver.launches[0].integers


def test_strided_views_and_more_than_2_to_the_31_entries(driver):
    m = 3 << 30
    X = Foreign(np.ones(3), shape=(m, 3), strides=(0, 8))
    y = Foreign(np.ones(1), shape=(m,), strides=(0,))
    gdfast.gradient(X, y, np.zeros(3))
    assert m in driver.launches[0].integers
    assert_fit_to_run(driver.launches)


@pytest.mark.parametrize(("loss", "ordinal"), [("log_loss", 0), ("squared_error", 1)])
def test_labels_and_targets_on_another_gpu_go_through_the_host(driver, loss, ordinal):
    X, y, _ = example(losses.LogLoss(), 500, 3)
    gdfast.gradient(Foreign(X), Foreign(y, ordinal), np.zeros(3), loss=loss)
    assert driver.log[:2] == [("download", y.nbytes), ("upload", y.nbytes)]


def test_a_loss_compiled_for_the_gpu_still_compiles_for_the_cpu():
    X, y, _ = example(Cauchy(), 9, 3)
    one_pass(X, y, Cauchy())
    gradient = gdfast.gradient(X, y, np.zeros(3), loss=Cauchy())
    np.testing.assert_allclose(gradient, -y / (1 + y**2) @ X / 9)


def test_the_cpu_takes_a_copy():
    X, y, weights = example(SQUARED, 20, 3)
    expected = gdfast.gradient(X, y, np.ones(3), sample_weight=weights)
    X, y, theta, weights = map(Foreign, (X.copy("F"), y, np.ones(3), weights))
    actual = gdfast.gradient(X, y, theta, sample_weight=weights, device="cpu")
    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (np.ones((4, 2), np.float16), np.ones(4), "must be float32 or float64"),
        (np.ones((4, 2, 2)), np.ones(4), "one or two dimensions"),
        (np.ones((0, 2)), np.ones(4), "X has no rows"),
        (np.ones((4, 2)), np.ones(5), "X has 4 rows but y has 5"),
    ],
)
def test_bad_arrays_are_refused(X, y, message):
    with pytest.raises(ValueError, match=message):
        gdfast.gradient(Foreign(X), Foreign(y), np.zeros(2))


def test_too_little_memory(driver, monkeypatch):
    monkeypatch.setattr(driver, "free_bytes", 1_000_000)
    with pytest.raises(MemoryError, match="1 MB free, too little for an array of 8 MB"):
        gdfast.fit(np.ones((100_000, 10)), np.ones(100_000), device="cuda")


@pytest.mark.parametrize("loss", [losses.Poisson(), losses.Multinomial()], ids=repr)
def test_offsets_and_bounds_are_fit_to_run(driver, loss):
    X, y, _ = example(loss, 40, 100)
    method = {"learning_rate": 0.1, "batch_size": 16, "max_iter": 1, "device": "cuda"}
    gdfast.fit(X, y, loss=loss, offset=X[:, 0], bounds=(0, None), **method)
    assert not any(".local" in each.ptx for each in driver.launches if "fused" in each.name)
    assert_fit_to_run(driver.launches)
