"""Derive the names of exported figures and tables from users' text."""

import re
import unicodedata
from collections.abc import Container

_MAX_SLUG_LENGTH = 80


def make_file_stem(prefix: str, name: str, used_stems: Container[str]) -> str:
    """Return a path without a suffix that is valid on any file system and in LaTeX.

    Args:
        prefix: The start of the path, such as `figures/summary-`.
        name: Any text. Only its ASCII letters and digits are retained, without their accents.
        used_stems: The paths to avoid, by appending a number.

    Returns:
        The prefix, followed by the lowercase words of `name` with hyphens between them.
    """
    ascii_name = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    slug = "-".join(re.findall("[a-z0-9]+", ascii_name.lower()))[:_MAX_SLUG_LENGTH].rstrip("-")
    stem = prefix + slug
    number = 1
    while stem in used_stems:
        number += 1
        stem = f"{prefix}{slug}-{number}"
    return stem
