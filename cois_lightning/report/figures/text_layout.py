"""Measure and wrap the text of a drawing, without loading a font."""

import re
import unicodedata
from collections.abc import Sequence

from cois_lightning.report.figures.drawing import (
    FONT_SIZE,
    LINE_HEIGHT,
    Anchor,
    Point,
    Text,
)

BASELINE_OFFSET = 0.35
"""The distance from the vertical center of a line to its baseline, in font sizes."""

# Widths in font sizes. They approximate the PDF's font, which is wider than those of the SVG.
_NARROW_CHARACTERS = frozenset(" !'(),-./:;IJ[\\]fijlrt|")
_WIDE_CHARACTERS = frozenset("#%&+<=>@MWmw~^\N{MINUS SIGN}\N{HORIZONTAL ELLIPSIS}")
_NARROW_WIDTH = 0.36
_DEFAULT_WIDTH = 0.64
_UPPERCASE_WIDTH = 0.75
_WIDE_WIDTH = 1.0
_MAX_LINE_COUNT = 5
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def normalize_text(text: str) -> str:
    """Return `text` on one line, with accents composed and without what XML forbids."""
    single_line = " ".join(unicodedata.normalize("NFC", text).split())
    return _UNPRINTABLE.sub("?", single_line)


def measure_text(text: str) -> float:
    """Return the approximate width of `text` at `FONT_SIZE`, in points."""
    return FONT_SIZE * sum(map(_get_character_width, text))


def wrap_text(text: str, max_width: float) -> list[str]:
    """Break text into lines, at spaces where possible.

    Args:
        text: Any text.
        max_width: The width of a line, in points.

    Returns:
        One to five lines. The last ends in an ellipsis if the text needs more.
    """
    remainder = normalize_text(text)
    lines: list[str] = []
    while len(lines) < _MAX_LINE_COUNT:
        length = _count_fitting_characters(remainder, max_width)
        if length == len(remainder):
            return [*lines, remainder]
        space_index = remainder.rfind(" ", 0, length + 1)
        if space_index > 0:
            length = space_index
        lines.append(remainder[:length])
        remainder = remainder[length:].lstrip()
    return [*lines[:-1], lines[-1][:-2] + "\N{HORIZONTAL ELLIPSIS}"]


def draw_text_block(
    lines: Sequence[str], position: Point, anchor: Anchor, is_vertical: bool = False
) -> list[Text]:
    """Stack lines of text.

    Args:
        lines: The lines.
        position: The anchor of each line, at the center of the stack.
        anchor: The alignment of the lines.
        is_vertical: Whether they read from bottom to top.

    Returns:
        A shape for each line.
    """
    x, y = position
    shapes = []
    for line_index, line in enumerate(lines):
        offset = LINE_HEIGHT * (line_index - (len(lines) - 1) / 2) + BASELINE_OFFSET * FONT_SIZE
        baseline = (x + offset, y) if is_vertical else (x, y + offset)
        shapes.append(Text(baseline, line, anchor, is_vertical=is_vertical))
    return shapes


def _count_fitting_characters(text: str, max_width: float) -> int:
    """Return the length of the longest prefix within `max_width`, which is at least 1."""
    width = 0.0
    for index, character in enumerate(text):
        width += measure_text(character)
        if width > max_width:
            return max(index, 1)
    return len(text)


def _get_character_width(character: str) -> float:
    """Return the approximate width of one character, in font sizes."""
    if character in _NARROW_CHARACTERS:
        return _NARROW_WIDTH
    if character in _WIDE_CHARACTERS or unicodedata.east_asian_width(character) in ("W", "F"):
        return _WIDE_WIDTH
    return _UPPERCASE_WIDTH if character.isupper() else _DEFAULT_WIDTH
