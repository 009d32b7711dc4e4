"""The colors, markers and dashes of series, and their legend."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cois_lightning.data.labels.class_mapping import infer_valences
from cois_lightning.report.figures.drawing import (
    LINE_HEIGHT,
    MARGIN,
    WHITE,
    Circle,
    Line,
    Point,
    Polygon,
    Shape,
    Stroke,
)
from cois_lightning.report.figures.text_layout import draw_text_block, measure_text, wrap_text

# The palette of Okabe and Ito, without its yellow, is distinguishable with color blindness.
_BLUE = "#0072b2"
_VERMILION = "#d55e00"
_ORANGE = "#e69f00"
_GREEN = "#009e73"
_PURPLE = "#cc79a7"
_BLACK = "#222222"
_GRAY = "#707070"
_COLORS = (_BLUE, _VERMILION, _GREEN, _PURPLE, _ORANGE, "#56b4e9", _BLACK)
# Markers and dashes repeat the distinction for print in grayscale.
_DASHES = ((), (5, 2), (1.2, 1.6), (5, 1.6, 1.2, 1.6))
_MARKER_CORNERS = {
    "square": ((-0.9, -0.9), (0.9, -0.9), (0.9, 0.9), (-0.9, 0.9)),
    "triangle_up": ((0, -1.3), (1.2, 0.9), (-1.2, 0.9)),
    "diamond": ((0, -1.3), (1.3, 0), (0, 1.3), (-1.3, 0)),
    "triangle_down": ((0, 1.3), (1.2, -0.9), (-1.2, -0.9)),
}
_MARKERS = ("circle", *_MARKER_CORNERS)
_MARKER_RADIUS = 2.2
_LINE_WIDTH = 1.1
_OUTLINE_WIDTH = 0.9
_LEGEND_TOP_GAP = 5
_LEGEND_KEY_WIDTH = 18
_LEGEND_KEY_GAP = 4
_LEGEND_ENTRY_GAP = 10


class SeriesStyle(NamedTuple):
    """The appearance of one series.

    Attributes:
        color: A color as `#rrggbb`.
        marker: `circle`, `square`, `diamond`, `triangle_up` or `triangle_down`.
        dashes: The dash pattern of its curve.
        is_hollow: Whether its markers are outlines.
    """

    color: str
    marker: str = "circle"
    dashes: tuple[float, ...] = ()
    is_hollow: bool = False

    @property
    def curve_stroke(self) -> Stroke:
        """The stroke of a curve."""
        return Stroke(self.color, _LINE_WIDTH, self.dashes)

    @property
    def interval_stroke(self) -> Stroke:
        """The stroke of a confidence interval, which is always solid."""
        return Stroke(self.color, _LINE_WIDTH)

    def draw_marker(self, center: Point) -> Shape:
        """Return the marker at `center`."""
        fill = WHITE if self.is_hollow else self.color
        outline = Stroke(self.color, _OUTLINE_WIDTH) if self.is_hollow else None
        if self.marker == "circle":
            return Circle(center, _MARKER_RADIUS, fill, outline)
        corners = [
            (center[0] + _MARKER_RADIUS * x, center[1] + _MARKER_RADIUS * y)
            for x, y in _MARKER_CORNERS[self.marker]
        ]
        return Polygon(corners, fill, outline)


PRIMARY_STYLE = SeriesStyle(_BLUE)
"""The style of a plot's main estimates: a dot."""

SECONDARY_STYLE = SeriesStyle("#444444", is_hollow=True)
"""The style of values that are shown for comparison, such as uncorrected ones: a ring."""

# For each sign of a class's valence, its styles from the mildest sentiment to the strongest.
_STYLES_BY_POLARITY = {
    -1: (SeriesStyle(_VERMILION, "triangle_down"), SeriesStyle("#7a3300", "diamond")),
    0: (SeriesStyle(_GRAY, "square"),),
    1: (SeriesStyle(_BLUE, "triangle_up"), SeriesStyle("#00365c", "circle")),
}
_STYLES_WITHOUT_VALENCE = tuple(
    SeriesStyle(color, marker, is_hollow=True)
    for color, marker in zip((_GREEN, _PURPLE, _ORANGE, _BLACK), _MARKERS, strict=False)
)


class LegendEntry(NamedTuple):
    """A series' `name`, with a key of a line in `stroke`, if any, and optionally its marker."""

    name: str
    style: SeriesStyle
    stroke: Stroke | None
    has_marker: bool = True


def get_series_style(index: int) -> SeriesStyle:
    """Return the style of the series with this index. Neighbors differ in every attribute."""
    return SeriesStyle(
        _COLORS[index % len(_COLORS)],
        _MARKERS[index % len(_MARKERS)],
        _DASHES[index % len(_DASHES)],
    )


def get_class_styles(classes: Sequence[str]) -> list[SeriesStyle]:
    """Choose a style for each class, by its meaning if it has one.

    Args:
        classes: The names of all classes.

    Returns:
        Vermilion for negative, gray for neutral and blue for positive, under any of their common
        names and in any order. A second negative or positive class is darker. Styles go by index
        if no name is a sentiment, or if there are too many classes for this scheme.
    """
    indexed_styles = [get_series_style(index) for index in range(len(classes))]
    valences = infer_valences(classes)
    if all(valence is None for valence in valences):
        return indexed_styles
    styles: dict[int, SeriesStyle] = {}
    for index in sorted(range(len(classes)), key=lambda index: abs(valences[index] or 0)):
        valence = valences[index]
        candidates = (
            _STYLES_WITHOUT_VALENCE if valence is None else _STYLES_BY_POLARITY[np.sign(valence)]
        )
        unused_styles = [style for style in candidates if style not in styles.values()]
        if not unused_styles:
            return indexed_styles
        styles[index] = unused_styles[0]
    return [styles[index] for index in range(len(classes))]


def draw_legend(
    entries: Sequence[LegendEntry], width: float, top: float
) -> tuple[list[Shape], float]:
    """Draw a centered legend, with as many columns as fit.

    Args:
        entries: The entries, in reading order. There may be none.
        width: The width of the drawing.
        top: The y coordinate below which the legend starts.

    Returns:
        The shapes, and the y coordinate below them.
    """
    if not entries:
        return [], top
    text_offset = _LEGEND_KEY_WIDTH + _LEGEND_KEY_GAP
    available_width = width - 2 * MARGIN
    entry_lines = [wrap_text(entry.name, available_width - text_offset) for entry in entries]
    entry_widths = [text_offset + max(map(measure_text, lines)) for lines in entry_lines]
    column_widths = _fit_columns(entry_widths, available_width)
    column_count = len(column_widths)
    left = (width - sum(column_widths) - _LEGEND_ENTRY_GAP * (column_count - 1)) / 2
    shapes: list[Shape] = []
    top += _LEGEND_TOP_GAP
    for first_index in range(0, len(entries), column_count):
        row = slice(first_index, first_index + column_count)
        x = left
        for entry, lines, column_width in zip(
            entries[row], entry_lines[row], column_widths, strict=False
        ):
            y = top + LINE_HEIGHT / 2
            if entry.stroke:
                shapes.append(Line((x, y), (x + _LEGEND_KEY_WIDTH, y), entry.stroke))
            if entry.has_marker:
                shapes.append(entry.style.draw_marker((x + _LEGEND_KEY_WIDTH / 2, y)))
            text_center = (x + text_offset, top + LINE_HEIGHT * len(lines) / 2)
            shapes += draw_text_block(lines, text_center, "start")
            x += column_width + _LEGEND_ENTRY_GAP
        top += LINE_HEIGHT * max(map(len, entry_lines[row])) + 1
    return shapes, top


def _fit_columns(entry_widths: Sequence[float], available_width: float) -> list[float]:
    """Return the width of each column, for the largest number of columns that fits."""
    for column_count in range(len(entry_widths), 1, -1):
        widths = [max(entry_widths[index::column_count]) for index in range(column_count)]
        if sum(widths) + _LEGEND_ENTRY_GAP * (column_count - 1) <= available_width:
            return widths
    return [max(entry_widths)]
