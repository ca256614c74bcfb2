"""A regression ten times larger than the memory that its process is allowed."""

import sys

import pytest

from benchmarks.beyond_memory import fit_with_little_memory

ALLOWANCE = 64 << 20


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the allowance")
@pytest.mark.parametrize("source", ["file", "chunks"])
def test_ten_times_the_allowance(source, tmp_path):
    report = fit_with_little_memory(source, 840_000, ALLOWANCE, tmp_path)
    assert report["data_bytes"] >= 10 * ALLOWANCE
    assert report["peak_bytes"] < ALLOWANCE
    assert report["error"] < 0.01
