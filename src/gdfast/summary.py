"""The table of estimates that `FitResult.summary` returns."""

import html
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from gdfast.arrays import Array
from gdfast.errors import check_number

_MOST_NAMES = 10


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Summary:
    """Each parameter's estimate and its uncertainty. It prints as a table.

    Attributes
    ----------
    title : str
        The loss, the count of rows, and the kind of covariance.
    names : list of str
        "intercept", if one was fitted, and then `FitResult.coef_names`.
    table : dict of ndarray of shape (parameters,)
        By heading: "estimate", "std error", "z" or "t", "p", "lower" and "upper". The test is
        two-sided, against zero. All but the estimate are NaN for an aliased parameter.
    level : float
        The confidence level of the interval from "lower" to "upper".
    deviance, null_deviance : float
        Twice the weighted sum of the loss, for the model and for an intercept beside the offset.
    dispersion : float
        Pearson's estimate, or 1 for "poisson" and "log_loss".
    residual_df : float
        The rows of positive weight, less the parameters that the data determine.
    notes : list of str
        What to know before trusting the table.

    Examples
    --------
    >>> import gdfast
    >>> X, y = [[0], [1], [2], [3]], [1, 2, 5, 6]
    >>> gdfast.fit(X, y, covariance="model").summary()
    SquaredError() on 4 rows, model-based standard errors
               estimate  std error     t       p   lower  upper
    intercept       0.8     0.5292  1.51    0.27  -1.477  3.077
    x0              1.8     0.2828  6.36  0.0238   0.583  3.017
    deviance 0.8 on 2 degrees of freedom, null deviance 17, dispersion 0.4, 95% intervals
    """

    title: str
    names: list[str]
    table: dict[str, Array]
    level: float
    deviance: float
    null_deviance: float
    dispersion: float
    residual_df: float
    notes: list[str]

    def to_frame(self) -> Any:
        """Convert the table. This needs pandas.

        Returns
        -------
        pandas.DataFrame
            With `names` as its index, and a column for each heading of `table`.

        Examples
        --------
        >>> import gdfast
        >>> result = gdfast.fit([[0], [1], [2], [3]], [1, 2, 5, 6], covariance="model")
        >>> result.summary().to_frame().loc["x0", "estimate"].round(6).item()
        1.8
        """
        import pandas as pd

        return pd.DataFrame(self.table, index=self.names)

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:])])
            for name, *numbers in cells
        ]
        return "\n".join([self.title, *lines, *self._footer()])

    def _repr_html_(self) -> str:
        def tagged(tag: str, *texts: str) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        header, *cells = self._cells()
        body = "".join(f"<tr>{tagged('th', row[0])}{tagged('td', *row[1:])}</tr>" for row in cells)
        head = f"{tagged('caption', self.title)}<thead><tr>{tagged('th', *header)}</tr></thead>"
        # Those classes keep notebooks from reading dollar signs as formulas.
        content = f"<table>{head}<tbody>{body}</tbody></table>{tagged('p', *self._footer())}"
        return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'

    def _cells(self) -> list[list[str]]:
        digits = [3 if heading in ("z", "t", "p") else 4 for heading in self.table]
        rows = zip(self.names, *self.table.values(), strict=True)
        return [
            ["", *self.table],
            *([printable(name), *map("{:.{}g}".format, row, digits)] for name, *row in rows),
        ]

    def _footer(self) -> list[str]:
        return [
            f"deviance {self.deviance:.6g} on {self.residual_df:,.10g} degrees of freedom, null "
            f"deviance {self.null_deviance:.6g}, dispersion {self.dispersion:.4g}, "
            f"{100 * self.level:g}% intervals",
            *self.notes,
        ]


def printable(name: str) -> str:
    """A name must not move the cursor or break a line."""
    return name if name.isprintable() else repr(name)


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(map(repr, names[:_MOST_NAMES])) + more


def summarize(
    loss: str, names: list[str], theta: Array, errors: Array, known: dict[str, Any], level: float
) -> Summary:
    """The intercept is last in the arguments. `known` is from `inference.infer`."""
    level, names = check_number("level", level, high=1.0, ends="()"), list(names)
    names.append("(intercept)" if "intercept" in names else "intercept")
    order = np.roll(np.arange(len(names)), 1)[not known["fit_intercept"] :]
    estimates, errors, freedom = theta[order], errors[order], known["residual_df"]
    law = scipy.stats.t(freedom) if known["statistic"] == "t" else scipy.stats.norm()
    with np.errstate(all="ignore"):
        ratios, reach = estimates / errors, law.isf((1 - level) / 2) * errors
    table = {"estimate": estimates, "std error": errors, known["statistic"]: ratios}
    table |= {"p": 2 * law.sf(abs(ratios)), "lower": estimates - reach, "upper": estimates + reach}

    notes = []
    if aliased := [names[j] for j in known["aliased"]]:
        notes.append(f"Aliased, so that the data do not determine them: {listed(aliased)}")
    if known["ridge"]:
        notes.append("The penalty shrinks the estimates, and the intervals leave out that bias")
    if not freedom > 0:
        notes.append(
            "The model has as many parameters as rows, which leaves nothing to judge it by"
        )
    kind = "robust (HC0)" if known["kind"] == "robust" else "model-based"
    return Summary(
        title=f"{loss} on {known['n_rows']:,} rows, {kind} standard errors",
        names=[names[j] for j in order],
        table=table,
        level=level,
        notes=notes,
        **{key: known[key] for key in ("deviance", "null_deviance", "dispersion", "residual_df")},
    )
