"""A plot of curves or scattered points on two axes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from cois_lightning.report.figures.axis import TICK_LENGTH, Axis, draw_horizontal_axis
from cois_lightning.report.figures.drawing import (
    AXIS_STROKE,
    COLUMN_WIDTH,
    GRID_STROKE,
    LINE_HEIGHT,
    MARGIN,
    REFERENCE_STROKE,
    Circle,
    Drawing,
    Group,
    Line,
    Point,
    Polyline,
    Shape,
    Stroke,
)
from cois_lightning.report.figures.styles import LegendEntry, SeriesStyle, draw_legend
from cois_lightning.report.figures.text_layout import draw_text_block, wrap_text

_TOP = MARGIN + LINE_HEIGHT / 2
_LABEL_GAP = 2
_TITLE_GAP = 4
_SCATTER_RADIUS = 1.9
_SCATTER_OPACITY = 0.55
_ERROR_BAR_WIDTH = 0.6


@dataclass(frozen=True)
class XYSeries:
    """One curve, or one cloud of points.

    Attributes:
        name: Its name in the legend.
        points: Its x and y values. The curve is interrupted at each None.
        style: Its appearance.
        intervals: The lower and upper y bound of each point, by its x value.
    """

    name: str
    points: Sequence[Point | None]
    style: SeriesStyle
    intervals: dict[float, Sequence[float]] | None = None


@dataclass(frozen=True)
class XYPlot:
    """A line or scatter plot. Curves have a legend below the axes.

    Attributes:
        title: The caption.
        series: The series. One without points is omitted.
        x_axis: The horizontal axis.
        y_axis: The vertical axis.
        has_markers: Whether each point of a curve is marked. An isolated point always is.
        has_diagonal: Whether a dashed line joins the lower left and the upper right corner.
        is_scatter: Whether the points are translucent dots without a curve.
        width: The width of the drawing, in points.
        aspect_ratio: The height of the area within the axes, divided by its width.
    """

    title: str
    series: Sequence[XYSeries]
    x_axis: Axis
    y_axis: Axis
    has_markers: bool = False
    has_diagonal: bool = False
    is_scatter: bool = False
    width: float = COLUMN_WIDTH
    aspect_ratio: float = 1

    @property
    def is_empty(self) -> bool:
        """Whether there is no point to draw."""
        return not any(any(series.points) for series in self.series)

    def draw(self) -> Drawing:
        """Return the complete figure."""
        x_overhang = self.x_axis.label_width / 2
        right = self.width - MARGIN - x_overhang
        label_space = self.y_axis.label_width + _LABEL_GAP + TICK_LENGTH
        title_lines = wrap_text(self.y_axis.title, self.aspect_ratio * (right - label_space) * 0.9)
        title_width = LINE_HEIGHT * len(title_lines)
        left = MARGIN + max(title_width + _TITLE_GAP + label_space, x_overhang)
        bottom = _TOP + self.aspect_ratio * (right - left)
        frame = _Frame(self.x_axis, self.y_axis, left, right, bottom)

        shapes = list(frame.draw_grid())
        title_center = (MARGIN + title_width / 2, (_TOP + bottom) / 2)
        shapes += draw_text_block(title_lines, title_center, "middle", is_vertical=True)
        axis_shapes, axis_bottom = draw_horizontal_axis(self.x_axis, left, right, bottom)
        shapes += axis_shapes
        if self.has_diagonal:
            shapes.append(Line((left, bottom), (right, _TOP), REFERENCE_STROKE))
        legend_entries = []
        for series in self.series:
            if not any(series.points):
                continue
            shapes.append(Group(list(self._draw_series(series, frame)), series.name))
            if not self.is_scatter:
                style = series.style
                legend_entries.append(
                    LegendEntry(series.name, style, style.curve_stroke, self.has_markers)
                )
        legend_shapes, legend_bottom = draw_legend(legend_entries, self.width, axis_bottom)
        return Drawing(self.width, legend_bottom + MARGIN, shapes + legend_shapes, self.title)

    def _draw_series(self, series: XYSeries, frame: _Frame) -> Iterator[Shape]:
        """Yield the error bars, the curve's segments and the markers of one series."""
        style = series.style
        for x, (low, high) in (series.intervals or {}).items():
            stroke = Stroke(style.color, _ERROR_BAR_WIDTH)
            yield Line(frame.to_position((x, low)), frame.to_position((x, high)), stroke)
        for _, segment in groupby(series.points, lambda point: point is None):
            positions = [frame.to_position(point) for point in segment if point]
            if self.is_scatter:
                for position in positions:
                    yield Circle(position, _SCATTER_RADIUS, style.color, None, _SCATTER_OPACITY)
                continue
            if len(positions) > 1:
                yield Polyline(positions, style.curve_stroke)
            if self.has_markers or len(positions) == 1:
                yield from map(style.draw_marker, positions)


@dataclass(frozen=True)
class _Frame:
    """The area within the axes. Its top is `_TOP`."""

    x_axis: Axis
    y_axis: Axis
    left: float
    right: float
    bottom: float

    def to_position(self, point: Point) -> Point:
        """Map a point's values to its coordinates in the drawing."""
        x = self.x_axis.to_position(point[0], self.left, self.right)
        y = self.y_axis.to_position(point[1], self.bottom, _TOP)
        return x, y

    def draw_grid(self) -> Iterator[Shape]:
        """Yield the grid, and the vertical axis with its ticks and their labels."""
        for value, _ in self.x_axis.ticks:
            x = self.x_axis.to_position(value, self.left, self.right)
            yield Line((x, _TOP), (x, self.bottom), GRID_STROKE)
        tick_start = self.left - TICK_LENGTH
        for value, label in self.y_axis.ticks:
            y = self.y_axis.to_position(value, self.bottom, _TOP)
            yield Line((self.left, y), (self.right, y), GRID_STROKE)
            yield Line((tick_start, y), (self.left, y), AXIS_STROKE)
            yield from draw_text_block([label], (tick_start - _LABEL_GAP, y), "end")
        yield Line((self.left, _TOP), (self.left, self.bottom), AXIS_STROKE)
