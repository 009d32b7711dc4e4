"""The data model of a table, from which the HTML, CSV, Markdown and LaTeX forms are rendered."""

from collections.abc import Sequence
from dataclasses import dataclass, field

PERCENTAGE_SUFFIXES = ("accuracy", "share")
"""A metric whose name ends in one of these is shown in percent."""

_PERCENT_DECIMALS = 1
_SCORE_DECIMALS = 3


@dataclass(frozen=True)
class Cell:
    """A formatted table cell.

    Attributes:
        text: The main text or number.
        interval: The lower and the upper bound of its confidence interval, or nothing.
        note: A remark in small print.
        std: The standard deviation over seeds, if `text` is a mean over several.
        is_bold: Whether it is among the best scores of its column.
    """

    text: str = ""
    interval: Sequence[str] = ()
    note: str = ""
    std: str = ""
    is_bold: bool = False

    @classmethod
    def from_metric(
        cls, value: float | None, metric: str, bounds: Sequence[float] | None = None, sign: str = ""
    ) -> Cell:
        """Format the value of a metric.

        Args:
            value: The value, or None if it is undefined.
            metric: The metric's name. One that ends in `accuracy` or `share` is shown in percent.
            bounds: The confidence interval, if there is one.
            sign: `+` for a difference, which is always shown with its sign.

        Returns:
            The cell, which is empty if `value` is None.
        """
        if value is None:
            return cls("", [])
        is_percentage = metric.endswith(PERCENTAGE_SUFFIXES)
        scale = 100 if is_percentage else 1
        decimals = _PERCENT_DECIMALS if is_percentage else _SCORE_DECIMALS
        number_format = f"{sign}z.{decimals}f"
        scaled_bounds = [scale * bound for bound in bounds or ()]
        if sign:
            interval = [_format_signed_bound(bound, decimals) for bound in scaled_bounds]
        else:
            interval = [format(bound, number_format) for bound in scaled_bounds]
        return cls(format(scale * value, number_format), interval)

    def __str__(self) -> str:
        """Return the text, its standard deviation, the interval and the note, on one line."""
        std = f"± {self.std}" if self.std else ""
        interval = f"[{', '.join(self.interval)}]" if self.interval else ""
        return " ".join(str(text) for text in (self.text, std, interval, self.note) if text)


@dataclass(frozen=True)
class Row:
    """A table row.

    Attributes:
        labels: The cells of the text columns.
        cells: The cells of the numeric columns.
        kind: The CSS class: `measured`, `picked`, `control`, `majority`, `quoted` or `rejected`.
        estimate: The values of the row's forest plot: an estimate and the two bounds of its
            interval, followed by a second value. Either the first three or the last may be omitted.
    """

    labels: Sequence[Cell]
    cells: Sequence[Cell]
    kind: str = "measured"
    estimate: Sequence[float] = ()


@dataclass(frozen=True)
class ReportTable:
    """A table of a report or a summary.

    Attributes:
        name: Its CSS class, and the last part of its exported files' names.
        title: Its heading.
        labels: The headers of the text columns.
        columns: The headers of the numeric columns.
        rows: The rows.
        notes: Sentences that explain the table.
        metric: The metric of the rows' `estimate`, or "" for a table without a forest plot.
        can_wrap: Whether LaTeX may continue the numeric columns in further blocks of rows.
    """

    name: str
    title: str
    labels: Sequence[str]
    columns: Sequence[str]
    rows: Sequence[Row]
    notes: Sequence[str] = field(default_factory=list)
    metric: str = ""
    can_wrap: bool = False


def _format_signed_bound(bound: float, decimals: int) -> str:
    """Format a bound of a difference, with more than `decimals` if it would round to 0."""
    while bound and not round(bound, decimals):
        decimals += 1
    return f"{bound:+z.{decimals}f}"
