"""Name the figures of a page, and render their files."""

import logging
from dataclasses import dataclass
from functools import cached_property

from markupsafe import Markup

from cois_lightning.errors import format_truncated_list
from cois_lightning.report.figures.confusion_plot import ConfusionPlot
from cois_lightning.report.figures.drawing import COLUMN_WIDTH, Drawing
from cois_lightning.report.figures.interval_plot import IntervalPlot
from cois_lightning.report.figures.svg import render_svg
from cois_lightning.report.figures.xy_plot import XYPlot
from cois_lightning.report.file_names import make_file_stem

log = logging.getLogger(__name__)

type Plot = XYPlot | IntervalPlot | ConfusionPlot


@dataclass(frozen=True)
class Figure:
    """A plot on a page.

    Attributes:
        plot: The plot.
        note: What the plot omits and why, or "". It replaces an empty plot.
        file_stem: The path of its files relative to the page, without the suffix, or "" if it has
            none.
    """

    plot: Plot
    note: str = ""
    file_stem: str = ""

    @cached_property
    def drawing(self) -> Drawing:
        """The drawing of a plot that isn't empty."""
        return self.plot.draw()

    @cached_property
    def svg(self) -> Markup:
        """That drawing as an element of the page, and as the content of the SVG file."""
        return render_svg(self.drawing)

    @property
    def is_wide(self) -> bool:
        """Whether it spans two columns."""
        return not self.plot.is_empty and self.drawing.width > COLUMN_WIDTH


class FigureCollection:
    """The figures of one page.

    Args:
        prefix: The start of their file names, such as `summary`. It separates the figures of
            commands that write to the same directory. None is for a page without figure files.

    Attributes:
        file_pattern: The glob that matches any figure file with that prefix.
    """

    def __init__(self, prefix: str | None) -> None:
        self._stem_prefix = f"figures/{prefix}-" if prefix else ""
        self._figures_by_stem: dict[str, Figure] = {}
        self.file_pattern = f"{self._stem_prefix}*"

    def add(self, name: str, plot: Plot, note: str = "") -> Figure:
        """Add a figure.

        Args:
            name: Any text from which to derive its file name.
            plot: The plot. An empty one gets no files.
            note: What the plot omits, or why it is empty.

        Returns:
            The figure, for the macro `figure` of `plots.html`.
        """
        if plot.is_empty or not self._stem_prefix:
            return Figure(plot, note)
        stem = make_file_stem(self._stem_prefix, name, self._figures_by_stem)
        self._figures_by_stem[stem] = Figure(plot, note, stem)
        return self._figures_by_stem[stem]

    def render_files(self) -> dict[str, bytes]:
        """Render each figure as SVG and PDF, and warn of any text that a PDF can't show.

        Returns:
            The content of each file, by its path relative to the page.
        """
        # ReportLab is imported here, so that a training run's page doesn't load it.
        from cois_lightning.report.figures.pdf import render_pdf

        files = {}
        unsupported_texts = []
        for stem, figure in self._figures_by_stem.items():
            files[f"{stem}.svg"] = figure.svg.encode()
            files[f"{stem}.pdf"], texts = render_pdf(figure.drawing)
            unsupported_texts += texts
        if unsupported_texts:
            log.warning(
                "The PDF figures can't show %s correctly: no installed font has the characters, or "
                "their script needs shaping. Use the SVG files.",
                format_truncated_list(map(repr, dict.fromkeys(unsupported_texts))),
            )
        return files
