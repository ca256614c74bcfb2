"""Runs the tests that stand in for a GPU. Each changes Numba for good, so gets its own process."""

import os
import subprocess
import sys
from pathlib import Path

from tests.cuda.machine import needs_numba_cuda

pytestmark = needs_numba_cuda


def run_pytest(target, **environment):
    here = Path(__file__).parent
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{here}/{target}"]
    result = subprocess.run(
        command, cwd=here.parents[1], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout


def test_kernels_agree_with_the_cpu_in_the_simulator():
    run_pytest("test_agreement.py", NUMBA_ENABLE_CUDASIM="1")


def test_blocks_of_the_real_size_agree_too():
    target = "test_agreement.py::test_wide_rows_in_full_blocks"
    run_pytest(target, NUMBA_ENABLE_CUDASIM="1", SIMULATED_THREADS="256")


def test_kernels_compile_and_the_driver_is_called_properly():
    run_pytest("with_stand_in.py", NUMBA_ENABLE_CUDASIM="0")
