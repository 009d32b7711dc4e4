"""Serialize a drawing as SVG, with real text and without a stylesheet."""

from collections.abc import Sequence
from html import escape

from markupsafe import Markup

from cois_lightning.report.figures.drawing import (
    Circle,
    Drawing,
    Group,
    Line,
    Point,
    Polygon,
    Polyline,
    Shape,
    Stroke,
    Text,
)
from cois_lightning.report.figures.text_layout import normalize_text

_FONT_FAMILY = "Helvetica, Arial, 'Liberation Sans', 'DejaVu Sans', sans-serif"


def render_svg(drawing: Drawing) -> Markup:
    """Render a drawing as an `svg` element, which is also a complete SVG file.

    Args:
        drawing: The drawing.

    Returns:
        The element, at the drawing's physical size. All its text is escaped.
    """
    width = f"{drawing.width:.0f}"
    height = f"{drawing.height:.0f}"
    title = _escape_text(drawing.title)
    accessibility = f'role="img" aria-label="{title}"' if title else 'aria-hidden="true"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}pt" height="{height}pt" '
        f'viewBox="0 0 {width} {height}" font-family="{_FONT_FAMILY}" stroke-linejoin="round" '
        f"{accessibility}>",
        *map(_render_shape, drawing.shapes),
        "</svg>\n",
    ]
    return Markup("\n".join(lines))


def _render_shape(shape: Shape) -> str:
    """Return the element of one shape."""
    match shape:
        case Line((x1, y1), (x2, y2), stroke):
            coordinates = f'x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"'
            return f"<line {coordinates}{_format_stroke(stroke)}/>"
        case Polyline(points, stroke):
            return f'<polyline {_format_points(points)} fill="none"{_format_stroke(stroke)}/>'
        case Polygon(points, fill, outline):
            return f'<polygon {_format_points(points)} fill="{fill}"{_format_stroke(outline)}/>'
        case Circle((x, y), radius, fill, outline, opacity):
            attributes = f'cx="{x:.1f}" cy="{y:.1f}" r="{radius:g}" fill="{fill}"'
            if opacity < 1:
                attributes += f' fill-opacity="{opacity:g}"'
            return f"<circle {attributes}{_format_stroke(outline)}/>"
        case Text((x, y), text, anchor, color, size, is_vertical):
            attributes = f'x="{x:.1f}" y="{y:.1f}" font-size="{size:.2g}" fill="{color}"'
            if is_vertical:
                attributes += f' transform="rotate(-90 {x:.1f} {y:.1f})"'
            return f'<text {attributes} text-anchor="{anchor}">{_escape_text(text)}</text>'
        case Group(shapes, tooltip):
            children = "".join(map(_render_shape, shapes))
            return f"<g><title>{_escape_text(tooltip)}</title>{children}</g>"
    raise TypeError(f"shape={shape!r} is not a shape of a drawing.")


def _format_stroke(stroke: Stroke | None) -> str:
    """Return the attributes of a stroke after a space, or "" for None."""
    if stroke is None:
        return ""
    attributes = f' stroke="{stroke.color}" stroke-width="{stroke.width:g}"'
    if stroke.dashes:
        attributes += f' stroke-dasharray="{" ".join(map(str, stroke.dashes))}"'
    return attributes


def _format_points(points: Sequence[Point]) -> str:
    """Return the `points` attribute of a polyline or a polygon."""
    coordinates = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'points="{coordinates}"'


def _escape_text(text: str) -> str:
    """Return `text` as it can appear in an element or an attribute."""
    return escape(normalize_text(text))
