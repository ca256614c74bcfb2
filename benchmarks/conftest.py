"""The suite's flags and fixtures. harness.py shows how to write a benchmark."""

from contextlib import suppress
from importlib import metadata

import pytest

import gdfast
from benchmarks.harness import Race
from gdfast.backends.threads import thread_count

_PACKAGES = (
    *("numba", "numpy", "scipy", "pandas", "scikit-learn", "scikit-learn-intelex", "glum"),
    *("skglm", "statsmodels", "torch", "dask", "dask-glm", "numba-cuda"),
)
_SMOKE_DIVISOR, _SMOKE_MIN_ROWS = 100, 2000


def pytest_addoption(parser):
    group = parser.getgroup("gdfast benchmarks")
    group.addoption("--full", action="store_true", help="add the slower shapes and rivals")
    group.addoption("--smoke", action="store_true", help="shrink all data: times mean nothing")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: a benchmark that only --full runs")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("full", False):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def pytest_benchmark_update_machine_info(config, machine_info):
    del machine_info["node"]  # Reports get published.
    versions = {"gdfast": gdfast.__version__}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    flags = [f"--{flag}" for flag in ("full", "smoke") if config.getoption(flag, False)]
    machine_info.update(versions=versions, threads=thread_count(None), flags=flags)


@pytest.fixture(scope="session")
def smoke(pytestconfig):
    """Whether this run only checks that the benchmarks work."""
    return pytestconfig.getoption("smoke", False)


@pytest.fixture(scope="session")
def rows(smoke):
    """`rows(m)` is m, or far fewer under `--smoke`. Take every large size through it."""
    return lambda m: min(m, max(m // _SMOKE_DIVISOR, _SMOKE_MIN_ROWS)) if smoke else m


@pytest.fixture(scope="module")
def answers():
    return {}


@pytest.fixture
def race(benchmark, answers, smoke):
    """Times one entrant on one problem: see `Race`."""
    return Race(benchmark, answers, seconds_per_entry=0.0 if smoke else 0.2)
