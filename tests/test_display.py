"""What people see: progress, printed results and plots."""

import sys

import numpy as np
import pytest
from matplotlib.figure import Figure

import gdfast


def test_a_log_gets_plain_lines(regression, capsys):
    result = gdfast.fit(*regression, learning_rate=0.1, max_iter=50, verbose=True)
    lines = capsys.readouterr().err.split("\n")
    assert lines[0] == f"gdfast: epoch 1/50, objective={result.history[0]:.9g}"
    assert lines[-2:] == [f"gdfast: epoch 50/50, objective={result.history[-1]:.9g}", ""]


@pytest.mark.parametrize("place", ["terminal", "notebook"])
def test_an_interactive_user_gets_a_bar(regression, capsys, monkeypatch, place):
    if place == "terminal":
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    else:
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    result = gdfast.fit(*regression, loss="huber", verbose=True)
    last = capsys.readouterr().err.split("\r")[-1]
    assert "100%" in last
    assert f"objective={result.objective:.9g}" in last


def test_silence_is_the_default(regression, capsys):
    gdfast.fit(*regression)
    assert capsys.readouterr() == ("", "")


def test_results_print_briefly():
    X = np.random.default_rng(0).normal(size=(500, 200))
    text = repr(gdfast.fit(X, X[:, 0] + np.cos(X[:, 1])))
    assert text.startswith("FitResult: converged after 1 epoch (tol)")
    assert len(text.splitlines()) <= 7


def test_runs_overlay_on_one_plot(regression, tmp_path):
    figure = Figure()
    ax = figure.subplots()
    results = [gdfast.fit(*regression, learning_rate=rate, max_iter=50) for rate in (0.01, 0.1)]
    for result, label in zip(results, [r"costs $\frac{$", "other"], strict=True):
        assert result.plot(ax, label=label) is ax
    figure.savefig(tmp_path / "plot.png")  # Fails if the label is read as mathematics.
    np.testing.assert_array_equal(
        [line.get_ydata() for line in ax.lines], [r.history for r in results]
    )
    assert ax.get_yscale() == "log"
