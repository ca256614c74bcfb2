"""The report's pictures: one row for each thing compared, and one dot for each problem."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.report.results import Ratio, Spread
from benchmarks.report.wording import times

_BLUE, _ORANGE, _GREY = "#1f62a8", "#c8501e", "#5a5a5a"
_ROW_INCHES, _WIDTH_INCHES, _MARGIN_INCHES = 0.32, 8.5, 1.35
_LABEL_LENGTH = 64

# Names are text: a dollar sign must not start a formula.
_styled = matplotlib.rc_context({"text.parse_math": False, "font.size": 10})


@_styled
def speed_ups(path: Path, title: str, rows: dict[str, Spread], footnote: str) -> None:
    """Each row's speed-ups on a logarithmic scale, with their geometric mean."""
    axes = _axes(title, list(rows), footnote)
    spreads = list(rows.values())
    values, places = zip(
        *((value, row) for row, spread in enumerate(spreads) for value in spread.speed_ups),
        strict=True,
    )
    means = [spread.mean for spread in spreads]
    axes.scatter(values, places, 26, _BLUE, alpha=0.45, linewidths=0, label="one problem")
    axes.scatter(
        means, range(len(rows)), 170, _ORANGE, marker="|", linewidths=2.5, label="geometric mean"
    )
    _label_right(axes, [times(mean) for mean in means])

    low, high = min(*values, 1) / 1.3, max(*values, 2) * 1.3
    multiples = (1, 2, 5) if high / low < 1000 else (1,)
    ticks = [k * 10.0**e for e in range(-6, 9) for k in multiples if low <= k * 10.0**e <= high]
    axes.set(xscale="log", xlim=(low, high), xlabel="gdfast's speed-up (right of 1x is faster)")
    axes.set_xticks(ticks, [times(tick) for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.axvline(1, color=_GREY, linewidth=1)
    _save(axes, path)


@_styled
def memory_limit(
    path: Path, title: str, ratios: list[Ratio], target: float | None, footnote: str
) -> None:
    """gdfast's time on each problem, as a multiple of the time to read the data once."""
    axes = _axes(title, [ratio.subject.problem for ratio in ratios], footnote)
    multiples = [1 / ratio.speed_up for ratio in ratios]
    axes.barh(range(len(ratios)), multiples, 0.6, color=_BLUE)
    _label_right(axes, [times(multiple) for multiple in multiples])
    axes.axvline(1, color="black", linewidth=1, label=ratios[0].other.entrant)
    if target is not None:
        axes.axvline(target, color=_ORANGE, linestyle="--", label=f"target: {times(target)}")
    axes.set_xlabel("gdfast's time over the memory limit's (shorter is faster)")
    _save(axes, path)


def _axes(title: str, labels: list[str], footnote: str) -> Axes:
    height = _MARGIN_INCHES + _ROW_INCHES * len(labels)
    figure = Figure((_WIDTH_INCHES, height), dpi=130, layout="constrained")
    figure.suptitle(_short(title), x=0.01, ha="left", fontweight="bold")
    figure.supxlabel(footnote, x=0.01, ha="left", color=_GREY, fontsize=8)
    axes = figure.add_subplot()
    axes.set_yticks(range(len(labels)), map(_short, labels))
    axes.set(ylim=(len(labels) - 0.5, -0.5), axisbelow=True)
    axes.grid(color="#e8e8e8")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return axes


def _short(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _LABEL_LENGTH else text[: _LABEL_LENGTH - 1] + "…"


def _label_right(axes: Axes, labels: list[str]) -> None:
    for row, label in enumerate(labels):
        axes.text(
            1.01, row, label, transform=axes.get_yaxis_transform(), va="center", fontweight="bold"
        )


def _save(axes: Axes, path: Path) -> None:
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False, borderaxespad=0)
    axes.figure.savefig(path, facecolor="white")
