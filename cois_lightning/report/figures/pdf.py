"""Serialize a drawing as a vector PDF, with real text in embedded fonts."""

import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.resources import files
from itertools import groupby

from PIL import ImageFont
from reportlab.pdfbase.pdfmetrics import registerFont
from reportlab.pdfbase.ttfonts import TTFError, TTFont
from reportlab.pdfgen.canvas import Canvas

from cois_lightning.report.figures.drawing import (
    Circle,
    Drawing,
    Group,
    Line,
    Polygon,
    Polyline,
    Shape,
    Stroke,
    Text,
)
from cois_lightning.report.figures.text_layout import normalize_text

# TrueType fonts of Linux, macOS and Windows, for the characters that ReportLab's font lacks.
_FALLBACK_FONT_FILES = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "DroidSansFallbackFull.ttf", "wqy-microhei.ttc"),
    *("Arial Unicode.ttf", "arial.ttf", "msyh.ttc", "malgun.ttf"),
)
_ANCHOR_FRACTIONS = {"start": 0, "middle": 0.5, "end": 1}
_ROUND_LINE_JOIN = 1
_RIGHT_TO_LEFT_CLASSES = ("R", "AL")


def render_pdf(drawing: Drawing) -> tuple[bytes, list[str]]:
    """Render a drawing as a PDF of one page. Equal drawings give equal bytes.

    Args:
        drawing: The drawing.

    Returns:
        The file, and the texts that it can't show correctly: those with a character that no
        installed font has, and those in a script that needs reordering or shaping.
    """
    width = round(drawing.width)
    height = round(drawing.height)
    canvas = Canvas(
        None, (width, height), invariant=True, initialFontName=_load_default_font().fontName
    )
    canvas.setTitle(normalize_text(drawing.title))
    canvas.setCreator("COIS")
    canvas.setAuthor("")
    canvas.setSubject("")
    canvas.setLineJoin(_ROUND_LINE_JOIN)
    canvas.transform(1, 0, 0, -1, 0, height)
    painter = _Painter(canvas)
    for shape in drawing.shapes:
        painter.draw_shape(shape)
    return canvas.getpdfdata(), painter.unsupported_texts


class _Painter:
    """Draws shapes on a canvas whose y axis points down, and lists the `unsupported_texts`."""

    def __init__(self, canvas: Canvas) -> None:
        self.unsupported_texts: list[str] = []
        self._canvas = canvas
        self._stroke: Stroke | None = None
        self._fill = ("#000000", 1.0)

    def draw_shape(self, shape: Shape) -> None:
        """Draw one shape."""
        canvas = self._canvas
        match shape:
            case Line(start, end, stroke):
                self._set_stroke(stroke)
                canvas.line(*start, *end)
            case Polyline() | Polygon():
                path = canvas.beginPath()
                path.moveTo(*shape.points[0])
                for point in shape.points[1:]:
                    path.lineTo(*point)
                if isinstance(shape, Polygon):
                    path.close()
                    self._set_fill(shape.fill)
                self._set_stroke(shape.stroke)
                canvas.drawPath(path, stroke=bool(shape.stroke), fill=isinstance(shape, Polygon))
            case Circle(center, radius, fill, outline, opacity):
                self._set_fill(fill, opacity)
                self._set_stroke(outline)
                canvas.circle(*center, radius, stroke=bool(outline), fill=True)
            case Text():
                self._draw_text(shape)
            case Group(shapes):
                for child in shapes:
                    self.draw_shape(child)

    def _draw_text(self, shape: Text) -> None:
        """Draw a line of text, changing the font wherever a character needs another."""
        text = normalize_text(shape.text)
        if not all(map(_is_supported, text)):
            self.unsupported_texts.append(text)
        runs = [
            (font or _load_default_font(), "".join(characters))
            for font, characters in groupby(text, _find_font)
        ]
        width = sum(font.stringWidth(characters, shape.size) for font, characters in runs)
        offset = width * _ANCHOR_FRACTIONS[shape.anchor]
        x, y = shape.position
        self._set_fill(shape.color)
        text_object = self._canvas.beginText()
        if shape.is_vertical:
            text_object.setTextTransform(0, -1, -1, 0, x, y + offset)
        else:
            text_object.setTextTransform(1, 0, 0, -1, x - offset, y)
        for font, characters in runs:
            text_object.setFont(font.fontName, shape.size)
            text_object.textOut(characters)
        self._canvas.drawText(text_object)

    def _set_stroke(self, stroke: Stroke | None) -> None:
        """Make `stroke` current, unless it is None or already is."""
        if stroke and stroke != self._stroke:
            self._stroke = stroke
            self._canvas.setStrokeColorRGB(*_parse_color(stroke.color))
            self._canvas.setLineWidth(stroke.width)
            self._canvas.setDash(list(stroke.dashes))

    def _set_fill(self, color: str, opacity: float = 1) -> None:
        """Make a fill color and opacity current, unless they already are."""
        if (color, opacity) != self._fill:
            self._fill = (color, opacity)
            self._canvas.setFillColorRGB(*_parse_color(color), alpha=opacity)


def _parse_color(color: str) -> list[float]:
    """Return the channels of `#rrggbb`, from 0 to 1."""
    return [channel / 255 for channel in bytes.fromhex(color.removeprefix("#"))]


def _is_supported(character: str) -> bool:
    """Return whether a font has `character`, and drawing it from left to right is correct."""
    is_right_to_left = unicodedata.bidirectional(character) in _RIGHT_TO_LEFT_CLASSES
    is_combining_mark = unicodedata.category(character).startswith("M")
    return not is_right_to_left and not is_combining_mark and _find_font(character) is not None


@cache
def _find_font(character: str) -> TTFont | None:
    """Return the first font that has `character`, or None."""
    return next((font for font in _iter_fonts() if ord(character) in font.face.charToGlyph), None)


def _iter_fonts() -> Iterator[TTFont]:
    """Yield the default font and then the installed fallbacks, loading each when it is reached."""
    yield _load_default_font()
    yield from filter(None, map(_load_installed_font, _FALLBACK_FONT_FILES))


@cache
def _load_default_font() -> TTFont:
    """Load Bitstream Vera Sans, which ReportLab includes."""
    return _register_font("Vera.ttf", str(files("reportlab") / "fonts" / "Vera.ttf"))


@cache
def _load_installed_font(file_name: str) -> TTFont | None:
    """Load a font from the system's font directories, or return None if it can't be embedded."""
    with suppress(OSError, TTFError):
        return _register_font(file_name, str(ImageFont.truetype(file_name).path))
    return None


def _register_font(file_name: str, path: str) -> TTFont:
    """Load the font at `path`, and make it available to canvases."""
    # Without `asciiReadable`, a file embeds only the glyphs that it uses.
    font = TTFont(f"cois-{file_name}", path, asciiReadable=False)
    registerFont(font)
    return font
