"""Normalize, parse and escape the text of table cells and column names."""

import re
from collections.abc import Sequence
from unicodedata import normalize

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?")
# Leading apostrophes are part of the match, so that escaping is reversible. Numbers are exempt.
_FORMULA = re.compile(r"'*(?![+-]?[\d.]+(e[+-]?\d+)?$)[=+\-@\t\r]")


def normalize_text(text: str) -> str:
    """Return `text` in the form for comparisons: NFKC, case-folded, with single spaces."""
    return " ".join(normalize("NFKC", text).casefold().split())


def normalize_column_name(text: str) -> str:
    """Return `text` normalized and joined by underscores: "Image  URL" gives "image_url"."""
    return normalize_text(text).replace(" ", "_")


def is_column_named(column: str, names: Sequence[str]) -> bool:
    """Return whether a column has one of `names`, ignoring the separators between its words.

    Args:
        column: A name from `normalize_column_name`, such as "worker_id".
        names: Lowercase names without separators, such as "workerid".
    """
    return re.sub(r"[\W_]", "", column) in names


def parse_number(cell: str) -> float | None:
    """Parse a number that has a decimal point or a decimal comma.

    Args:
        cell: The text, without surrounding spaces or thousands separators.

    Returns:
        The number, or None if `cell` is not a finite number.
    """
    text = normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-").replace(",", ".")
    return float(text) if _NUMBER.fullmatch(text) else None


def escape_formula(cell: object) -> object:
    """Prevent a spreadsheet from evaluating a cell as a formula (CSV injection).

    Args:
        cell: The value to write.

    Returns:
        `cell` with an apostrophe prefixed if it is text that starts like a formula, and otherwise
        unchanged.
    """
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unescape_formula(cell: str) -> str:
    """Return `cell` without the apostrophe that `escape_formula` prefixed, if it has one."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
