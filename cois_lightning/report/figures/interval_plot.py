"""A forest plot: rows of point estimates with their confidence intervals."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import isfinite, isnan
from typing import NamedTuple

from cois_lightning.report.figures.axis import Axis, draw_horizontal_axis, draw_tick_labels
from cois_lightning.report.figures.drawing import (
    COLUMN_WIDTH,
    FONT_SIZE,
    GRID_STROKE,
    LINE_HEIGHT,
    MARGIN,
    PAGE_WIDTH,
    REFERENCE_STROKE,
    Drawing,
    Group,
    Line,
    Shape,
)
from cois_lightning.report.figures.styles import (
    PRIMARY_STYLE,
    LegendEntry,
    SeriesStyle,
    draw_legend,
)
from cois_lightning.report.figures.text_layout import draw_text_block, measure_text, wrap_text

_MAX_LABEL_FRACTION = 0.42  # of the drawing's width
_MAX_COLUMN_LABEL_LINES = 2
_LABEL_GAP = 7
_SERIES_SPACING = 5.0
_ROW_GAP = 6.0
_MAX_ROWS_HEIGHT = 560  # rows move closer together to fit on a page
_CELL_WIDTH = 200.0
_CELL_GRID_OVERHANG = 100  # reaches the edges of a tall table row, which clips it


class Interval(NamedTuple):
    """A point estimate, with the bounds of its confidence interval if it has one."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def bounds(self) -> list[float]:
        """`[low, high]`, or an empty list if either is undefined."""
        bounds = [bound for bound in (self.low, self.high) if bound is not None]
        return bounds if len(bounds) == 2 and not any(map(isnan, bounds)) else []


@dataclass(frozen=True)
class IntervalSeries:
    """One kind of estimate.

    Attributes:
        name: Its name in the legend.
        intervals: Its estimate in each row, or None where it has none.
        style: Its appearance.
        row_colors: A color for each row, in place of the style's. The legend has the style's.
    """

    name: str
    intervals: Sequence[Interval | None]
    style: SeriesStyle = PRIMARY_STYLE
    row_colors: Sequence[str] = ()


@dataclass(frozen=True)
class IntervalPlot:
    """A forest plot, which can be drawn as one figure or as the cells of a table's column.

    Attributes:
        title: The caption.
        axis_title: The quantity and its unit.
        row_labels: The name of each row, from the top.
        series: The series. One without estimates is omitted.
        reference: A value that the axis includes and marks with a dashed line, such as 0.
        required_values: Further values that the axis includes.
    """

    title: str
    axis_title: str
    row_labels: Sequence[str]
    series: Sequence[IntervalSeries]
    reference: float | None = None
    required_values: Sequence[float] = ()

    @property
    def is_empty(self) -> bool:
        """Whether there is no estimate to draw."""
        return not self._visible_series

    def draw(self) -> Drawing:
        """Return the complete figure. It spans two columns if the row labels are long."""
        width = COLUMN_WIDTH
        row_lines = self._wrap_row_labels(width)
        if max(map(len, row_lines)) > _MAX_COLUMN_LABEL_LINES:
            width = PAGE_WIDTH
            row_lines = self._wrap_row_labels(width)
        label_width = max(measure_text(line) for lines in row_lines for line in lines)
        overhang = self._axis.label_width / 2
        left = MARGIN + max(label_width + _LABEL_GAP, overhang)
        right = width - MARGIN - overhang

        marks_height = _SERIES_SPACING * len(self._visible_series)
        row_heights = [max(LINE_HEIGHT * len(lines), marks_height) for lines in row_lines]
        spare_height = (_MAX_ROWS_HEIGHT - sum(row_heights)) / len(row_heights)
        row_gap = min(max(spare_height, 0), _ROW_GAP)
        row_shapes: list[Shape] = []
        bottom = MARGIN
        for row_index, (lines, row_height) in enumerate(zip(row_lines, row_heights, strict=True)):
            y = bottom + (row_height + row_gap) / 2
            row_shapes += draw_text_block(lines, (left - _LABEL_GAP, y), "end")
            row_shapes += self._draw_marks(row_index, left, right, y)
            if row_index and len(self._visible_series) > 1:
                row_shapes.insert(0, Line((left, bottom), (right, bottom), GRID_STROKE))
            bottom += row_height + row_gap

        axis_shapes, axis_bottom = draw_horizontal_axis(self._axis, left, right, bottom)
        legend_shapes, legend_bottom = draw_legend(self._legend_entries, width, axis_bottom)
        grid = self._draw_grid(left, right, MARGIN, bottom)
        shapes = [*grid, *axis_shapes, *row_shapes, *legend_shapes]
        return Drawing(width, legend_bottom + MARGIN, shapes, self.title)

    def draw_header_cell(self) -> Drawing:
        """Return the tick labels, for the header of a table that has the rows as a column."""
        labels = draw_tick_labels(self._axis, *self._cell_limits, FONT_SIZE)
        return Drawing(_CELL_WIDTH, FONT_SIZE + MARGIN, labels)

    def draw_row_cell(self, row_index: int) -> Drawing:
        """Return the row at `row_index` without its label, for a cell of such a table."""
        height = _SERIES_SPACING * len(self._visible_series) + _ROW_GAP
        grid = self._draw_grid(*self._cell_limits, -_CELL_GRID_OVERHANG, _CELL_GRID_OVERHANG)
        marks = self._draw_marks(row_index, *self._cell_limits, height / 2)
        return Drawing(_CELL_WIDTH, height, [*grid, *marks])

    def draw_legend(self) -> Drawing:
        """Return the legend alone, for such a table."""
        shapes, bottom = draw_legend(self._legend_entries, COLUMN_WIDTH, 0)
        names = "; ".join(
            f"{'hollow' if entry.style.is_hollow else 'filled'} marker: {entry.name}"
            for entry in self._legend_entries
        )
        return Drawing(COLUMN_WIDTH, bottom + MARGIN, shapes, names)

    @cached_property
    def _visible_series(self) -> list[IntervalSeries]:
        """The series that have any estimate, with None for each estimate that isn't finite."""
        visible_series = []
        for series in self.series:
            intervals = [
                interval if interval and isfinite(interval.value) else None
                for interval in series.intervals
            ]
            if any(intervals):
                visible_series.append(replace(series, intervals=intervals))
        return visible_series

    @cached_property
    def _axis(self) -> Axis:
        """The axis that contains all finite estimates and bounds."""
        values = list(self.required_values)
        if self.reference is not None:
            values.append(self.reference)
        for series in self._visible_series:
            for interval in filter(None, series.intervals):
                values += [interval.value, *interval.bounds]
        return Axis.from_values(self.axis_title, values)

    @property
    def _cell_limits(self) -> tuple[float, float]:
        """The x coordinates of the axis limits in a table cell."""
        overhang = MARGIN + self._axis.label_width / 2
        return overhang, _CELL_WIDTH - overhang

    @property
    def _legend_entries(self) -> list[LegendEntry]:
        """An entry for each visible series, with a line if it has any interval."""
        entries = []
        for series in self._visible_series:
            has_bounds = any(interval and interval.bounds for interval in series.intervals)
            stroke = series.style.interval_stroke if has_bounds else None
            entries.append(LegendEntry(series.name, series.style, stroke))
        return entries

    def _wrap_row_labels(self, width: float) -> list[list[str]]:
        """Return the lines of each row's label, in a drawing of this width."""
        return [wrap_text(label, _MAX_LABEL_FRACTION * width) for label in self.row_labels]

    def _draw_grid(self, left: float, right: float, top: float, bottom: float) -> Iterator[Line]:
        """Yield a vertical line for each tick, and one for the reference."""
        strokes = {value: GRID_STROKE for value, _ in self._axis.ticks}
        if self.reference is not None:
            strokes[self.reference] = REFERENCE_STROKE
        for value, stroke in strokes.items():
            x = self._axis.to_position(value, left, right)
            yield Line((x, top), (x, bottom), stroke)

    def _draw_marks(self, row_index: int, left: float, right: float, y: float) -> Iterator[Group]:
        """Yield the interval and the marker of each series in the row that is centered at `y`."""
        series_count = len(self._visible_series)
        for series_index, series in enumerate(self._visible_series):
            interval = series.intervals[row_index]
            if interval is None:
                continue
            series_y = y + _SERIES_SPACING * (series_index - (series_count - 1) / 2)
            center, *ends = (
                (self._axis.to_position(value, left, right), series_y)
                for value in (interval.value, *interval.bounds)
            )
            style = series.style
            if series.row_colors:
                style = style._replace(color=series.row_colors[row_index])
            shapes: list[Shape] = []
            if ends:
                shapes.append(Line(ends[0], ends[1], style.interval_stroke))
            shapes.append(style.draw_marker(center))
            yield Group(shapes, f"{series.name}: {interval.value:.3g}")
