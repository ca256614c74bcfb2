"""The convergence curve."""

from typing import Any

import numpy as np

from gdfast.arrays import Array


def plot_history(history: Array, ax: Any, optimum: float | None, line: dict[str, Any]) -> Any:
    try:
        from matplotlib import pyplot, ticker
    except ImportError as error:
        raise ImportError("plot() needs Matplotlib: install gdfast's 'plot' extra") from error

    ax = pyplot.gca() if ax is None else ax
    values = history if optimum is None else history - optimum
    ax.plot(np.arange(1, len(values) + 1), values, **{"marker": "." * (len(values) < 40), **line})
    drawn = np.concatenate([curve.get_ydata() for curve in ax.get_lines()])
    positive = drawn[drawn > 0]
    spans_decades = positive.size and positive.max() > 10 * positive.min()
    if spans_decades and (optimum is not None or drawn.min() >= 0):
        ax.set_yscale("log", nonpositive="mask")
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="epoch", ylabel="objective" if optimum is None else "objective above the optimum")
    if "label" in line:
        for text in ax.legend().get_texts():
            text.set_parse_math(False)  # A label with dollar signs is still text.
    return ax
