"""The shapes that a plot consists of. Lengths are in points, and y increases downward."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

COLUMN_WIDTH = 241.0
"""The width of one column of a journal's page: 85 mm."""

PAGE_WIDTH = 482.0
"""The width of two columns: 170 mm."""

FONT_SIZE = 8.0
LINE_HEIGHT = 9.5
MARGIN = 3.0
"""The blank space at each edge of a drawing."""

TEXT_COLOR = "#1a1a1a"
WHITE = "#ffffff"

type Point = tuple[float, float]
type Anchor = Literal["start", "middle", "end"]


class Stroke(NamedTuple):
    """The appearance of a line.

    Attributes:
        color: A color as `#rrggbb`.
        width: The line's width.
        dashes: Alternating lengths of dashes and gaps, or nothing for a solid line.
    """

    color: str
    width: float
    dashes: tuple[float, ...] = ()


AXIS_STROKE = Stroke(TEXT_COLOR, 0.6)
GRID_STROKE = Stroke("#e0e0e0", 0.5)
REFERENCE_STROKE = Stroke("#666666", 0.6, (3, 2))


class Line(NamedTuple):
    """A straight line from `start` to `end`."""

    start: Point
    end: Point
    stroke: Stroke


class Polyline(NamedTuple):
    """A line through `points`."""

    points: Sequence[Point]
    stroke: Stroke


class Polygon(NamedTuple):
    """A closed shape with the corners `points`, the color `fill` and an optional outline."""

    points: Sequence[Point]
    fill: str
    stroke: Stroke | None = None


class Circle(NamedTuple):
    """A circle with the color `fill`, an optional outline, and a fill `opacity` from 0 to 1."""

    center: Point
    radius: float
    fill: str
    stroke: Stroke | None = None
    opacity: float = 1


class Text(NamedTuple):
    """One line of text.

    Attributes:
        position: A point on its baseline.
        text: The characters, which are never interpreted as markup.
        anchor: The part of the text that is at `position`.
        color: A color as `#rrggbb`.
        size: The font size.
        is_vertical: Whether it reads from bottom to top.
    """

    position: Point
    text: str
    anchor: Anchor = "start"
    color: str = TEXT_COLOR
    size: float = FONT_SIZE
    is_vertical: bool = False


class Group(NamedTuple):
    """`shapes` that show `tooltip` under the pointer, in SVG."""

    shapes: Sequence[Shape]
    tooltip: str


type Shape = Line | Polyline | Polygon | Circle | Text | Group


class Drawing(NamedTuple):
    """A complete image.

    Attributes:
        width: Its width.
        height: Its height.
        shapes: Its content, from back to front.
        title: Its accessible name and its file's metadata. It isn't drawn, since a journal sets
            the caption. A drawing without a title is hidden from screen readers.
    """

    width: float
    height: float
    shapes: Sequence[Shape]
    title: str = ""
