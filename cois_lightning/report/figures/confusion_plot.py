"""A confusion matrix as a heatmap."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cois_lightning.report.figures.drawing import (
    COLUMN_WIDTH,
    FONT_SIZE,
    LINE_HEIGHT,
    MARGIN,
    PAGE_WIDTH,
    TEXT_COLOR,
    WHITE,
    Drawing,
    Group,
    Point,
    Polygon,
    Shape,
    Stroke,
    Text,
)
from cois_lightning.report.figures.text_layout import (
    BASELINE_OFFSET,
    draw_text_block,
    measure_text,
    wrap_text,
)

_MAX_COLUMN_CLASSES = 7
_MAX_LABEL_FRACTION = 0.28  # of the drawing's width
_MAX_CELL_HEIGHT = 34.0
_GAP = 4.0
_LIGHTEST_RGB = (244, 247, 251)
_DARKEST_RGB = (8, 69, 128)
_MIN_FRACTION_FOR_WHITE_TEXT = 0.62
_CELL_OUTLINE = Stroke(WHITE, 1)
_COLOR_BAR_STEP_COUNT = 10
_COLOR_BAR_STEP_WIDTH = 6.0


@dataclass(frozen=True)
class ConfusionPlot:
    """A matrix of counts, each shaded by its fraction of the row.

    Attributes:
        title: The caption.
        label_classes: The class of each row.
        predicted_classes: The class of each column.
        counts: The number of images, `(label classes, predicted classes)`.
    """

    title: str
    label_classes: Sequence[str]
    predicted_classes: Sequence[str]
    counts: Sequence[Sequence[float]]

    @property
    def is_empty(self) -> bool:
        """Whether there is no image to count."""
        return not any(map(any, self.counts))

    def draw(self) -> Drawing:
        """Return the complete figure. It spans two columns for more than seven classes."""
        column_count = len(self.predicted_classes)
        width = COLUMN_WIDTH if column_count <= _MAX_COLUMN_CLASSES else PAGE_WIDTH
        max_label_width = _MAX_LABEL_FRACTION * width
        row_lines = [wrap_text(name, max_label_width) for name in self.label_classes]
        left = MARGIN + LINE_HEIGHT + 2 * _GAP + _measure_lines(row_lines)
        cell_width = (width - MARGIN - left) / column_count
        label_height = LINE_HEIGHT * max(map(len, row_lines))
        cell_height = max(min(cell_width, _MAX_CELL_HEIGHT), label_height)
        bottom = MARGIN + cell_height * len(row_lines)

        shapes: list[Shape] = list(self._draw_cells(left, cell_width, cell_height))
        for row_index, lines in enumerate(row_lines):
            y = MARGIN + cell_height * (row_index + 0.5)
            shapes += draw_text_block(lines, (left - _GAP, y), "end")
        title_center = (MARGIN + LINE_HEIGHT / 2, (MARGIN + bottom) / 2)
        shapes += draw_text_block(["Label"], title_center, "middle", is_vertical=True)

        words = [word for name in self.predicted_classes for word in name.split()]
        is_vertical = any(measure_text(word) > cell_width - 2 for word in words)
        column_lines = [
            wrap_text(name, max_label_width if is_vertical else cell_width - 2)
            for name in self.predicted_classes
        ]
        for column_index, lines in enumerate(column_lines):
            x = left + cell_width * (column_index + 0.5)
            if is_vertical:
                shapes += draw_text_block(lines, (x, bottom + _GAP), "end", is_vertical=True)
            else:
                y = bottom + _GAP + LINE_HEIGHT * len(lines) / 2
                shapes += draw_text_block(lines, (x, y), "middle")
        if is_vertical:
            bottom += _measure_lines(column_lines)
        else:
            bottom += LINE_HEIGHT * max(map(len, column_lines))
        title_y = bottom + 2 * _GAP + LINE_HEIGHT / 2
        shapes += draw_text_block(["Prediction"], ((left + width - MARGIN) / 2, title_y), "middle")
        color_bar_y = title_y + LINE_HEIGHT + _GAP
        shapes += _draw_color_bar(width - MARGIN, color_bar_y)
        return Drawing(width, color_bar_y + LINE_HEIGHT / 2 + MARGIN, shapes, self.title)

    def _draw_cells(self, left: float, cell_width: float, cell_height: float) -> Iterator[Group]:
        """Yield each cell with its count, in a font size at which the longest count fits."""
        texts = [[f"{count:,.1f}".removesuffix(".0") for count in row] for row in self.counts]
        font_size = FONT_SIZE * min(1, (cell_width - 2) / _measure_lines(texts))
        for row_index, row in enumerate(self.counts):
            top = MARGIN + cell_height * row_index
            row_total = sum(row) or 1
            for column_index, count in enumerate(row):
                fraction = count / row_total
                x = left + cell_width * column_index
                corners = _get_corners((x, top), cell_width, cell_height)
                baseline = (x + cell_width / 2, top + cell_height / 2 + BASELINE_OFFSET * font_size)
                color = WHITE if fraction > _MIN_FRACTION_FOR_WHITE_TEXT else TEXT_COLOR
                shapes: list[Shape] = [
                    Polygon(corners, _get_fill(fraction), _CELL_OUTLINE),
                    Text(baseline, texts[row_index][column_index], "middle", color, font_size),
                ]
                tooltip = (
                    f"{fraction:.0%} of {self.label_classes[row_index]} predicted as "
                    f"{self.predicted_classes[column_index]}"
                )
                yield Group(shapes, tooltip)


def _draw_color_bar(right: float, y: float) -> Iterator[Shape]:
    """Yield the legend of the shading, which ends at `right` and is centered at `y`."""
    end_label = "100%"
    bar_right = right - measure_text(end_label) - _GAP / 2
    bar_left = bar_right - _COLOR_BAR_STEP_COUNT * _COLOR_BAR_STEP_WIDTH
    yield from draw_text_block(["Fraction of the row: 0%"], (bar_left - _GAP / 2, y), "end")
    for step in range(_COLOR_BAR_STEP_COUNT):
        corner = (bar_left + step * _COLOR_BAR_STEP_WIDTH, y - _COLOR_BAR_STEP_WIDTH / 2)
        corners = _get_corners(corner, _COLOR_BAR_STEP_WIDTH, _COLOR_BAR_STEP_WIDTH)
        yield Polygon(corners, _get_fill(step / (_COLOR_BAR_STEP_COUNT - 1)))
    yield from draw_text_block([end_label], (bar_right + _GAP / 2, y), "start")


def _measure_lines(blocks: Sequence[Sequence[str]]) -> float:
    """Return the width of the longest line in any of `blocks`."""
    return max(measure_text(line) for lines in blocks for line in lines)


def _get_corners(top_left: Point, width: float, height: float) -> list[Point]:
    """Return the corners of a rectangle."""
    x, y = top_left
    return [(x, y), (x + width, y), (x + width, y + height), (x, y + height)]


def _get_fill(fraction: float) -> str:
    """Return the color of a fraction from 0 to 1."""
    channels = (
        round(lightest + fraction * (darkest - lightest))
        for lightest, darkest in zip(_LIGHTEST_RGB, _DARKEST_RGB, strict=True)
    )
    return "#" + bytes(channels).hex()
