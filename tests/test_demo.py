"""`python -m gdfast`."""

import os
import re
import subprocess
import sys

import pytest

from gdfast import __main__ as demo

SMALL = ["--rows", "20000", "--columns", "7"]


def errors(output):
    return [float(number) for number in re.findall(r"error (\S+)", output)]


@pytest.mark.parametrize("method", demo.METHODS)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_both_sides_recover_the_true_coefficients(capsys, method, dtype):
    demo.main([*SMALL, "--method", method, "--dtype", dtype])
    output = capsys.readouterr().out
    ours, numpys = errors(output)
    assert max(ours, numpys) < 0.02
    assert f"20,000 x 7 {dtype}" in output
    assert re.search(r"compile .* ms.*\ngdfast .* ms .* \d+ pass.*\nNumPy .* ms.*\nspeed ", output)


def test_the_seed_decides_the_data(capsys):
    for seed in ("1", "1", "2"):
        demo.main([*SMALL, "--seed", seed])
    first, again, other = errors(capsys.readouterr().out)[::2]
    assert first == again != other


def test_a_time_from_part_of_the_rows_says_so(capsys, monkeypatch):
    monkeypatch.setattr(demo, "_PER_SAMPLE_ROWS", 1000)
    demo.main([*SMALL, "--method", "sgd"])
    assert "scaled up from 1,000 rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--rows", "3"], "--rows"),
        (["--columns", "0"], "--columns"),
        (["--seed", "-1"], "--seed"),
        (["--rows", str(10**16)], "allocate"),
        ([*SMALL, "--device", "cuda"], "(?i)cuda|gpu"),
    ],
)
def test_an_error_is_one_line(arguments, complaint):
    process = subprocess.run(
        [sys.executable, "-m", "gdfast", *arguments],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "NUMBA_ENABLE_CUDASIM": "0"},
        capture_output=True,
        text=True,
    )
    assert process.returncode != 0
    assert re.fullmatch("error: .*\n", process.stderr)
    assert re.search(complaint, process.stderr)
