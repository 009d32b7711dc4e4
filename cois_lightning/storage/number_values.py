"""Parse a text column as numbers, and compare them with a filter's value.

A number has a decimal point or a decimal comma, and may have thousands separators. Only a form
such as 1,234 is valid in both conventions, and the column's other cells decide how it is read.
"""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import polars as pl

from cois_lightning.errors import UserError
from cois_lightning.storage.batches import iter_batches, map_batches

_NUMBER_TEMPLATE = (
    r"[+-]?(([0-9]+|[1-9][0-9]{0,2}([GROUP '][0-9]{3})+)([MARK][0-9]*)?|[MARK][0-9]+)"
    r"([eE][+-]?[0-9]{1,3})?"
)
_PATTERNS_BY_MARK = {
    ".": _NUMBER_TEMPLATE.replace("GROUP", ",").replace("MARK", "."),
    ",": _NUMBER_TEMPLATE.replace("GROUP", ".").replace("MARK", ","),
}
_WITH_UNIT_PATTERN = (
    rf"^\p{{Sc}}? ?({_PATTERNS_BY_MARK['.']}|{_PATTERNS_BY_MARK[',']}) ?[%+kKmMB\p{{Sc}}]?$"
)
_AMBIGUOUS_PATTERN = r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_MAX_EXACT_FLOAT = 2**53 - 1


@dataclass(frozen=True)
class NumberValues:
    """The numbers of a column. Both series are null where a cell has none.

    Attributes:
        floats: Every number, as Float64.
        integers: The integers among them as Int128, if any is too long for Float64 to be exact.
        decimal_mark: "." or ",", if the cells determine it.
    """

    type_name: ClassVar[str] = "number"

    floats: pl.Series
    integers: pl.Series | None
    decimal_mark: str | None

    @property
    def sort_keys(self) -> list[pl.Series]:
        """The series to sort by, the most significant first."""
        return [self.floats] if self.integers is None else [self.floats, self.integers]

    def compare(self, value: str) -> pl.Series:
        """Compare each number with a filter's value.

        Args:
            value: A number as the user typed it.

        Returns:
            -1, 0 or 1 for each number that is below, equal to or above `value`, and null for a
            cell without a number.

        Raises:
            UserError: If `value` is not a number, or its separator is ambiguous.
        """
        operand = self._parse_operand(value)
        signs = _compare_values(self.floats, operand.cast(pl.Float64))
        if self.integers is None:
            return signs
        return _compare_values(self.integers, _cast_integers(operand)).fill_null(signs)

    def _parse_operand(self, value: str) -> pl.Series:
        """Rewrite a filter's `value` in the notation of -1234.5, as a series of one string.

        Raises `UserError` if it is not a number, or has a form such as 1,234 whose meaning the
        column's numbers don't determine.
        """
        texts = _normalize_cells(pl.Series([value]))
        decimal_mark = None
        if texts.str.contains(_AMBIGUOUS_PATTERN).item():
            separator = "," if "," in texts.item() else "."
            has_only_integers = (self.floats == self.floats.floor()).all()
            if separator == "," and has_only_integers:
                decimal_mark = "."
            elif separator == self.decimal_mark and not has_only_integers:
                decimal_mark = separator
            else:
                integer_text = texts.item().replace(separator, "")
                decimal_text = texts.item().replace(",", ".") + "0"
                raise UserError(
                    f"'{value}' is ambiguous: its '{separator}' could be a thousands separator or "
                    f"a decimal mark. Type {integer_text} or {decimal_text}."
                )
        operand = _convert_to_plain(texts, decimal_mark)
        if _cast_floats(operand).item() is None:
            raise UserError(f"'{value}' is not a number, and the column has numbers.")
        return operand


def match_numbers(cells: pl.Series) -> pl.Series:
    """Find the cells that are numbers, with or without a unit as in 1.2K, 5% or $3.

    Args:
        cells: The texts to test.

    Returns:
        A Boolean mask of the same length.
    """
    return _normalize_cells(cells).str.contains(_WITH_UNIT_PATTERN)


def parse_numbers(cells: pl.Series, column_name: str) -> NumberValues:
    """Parse a column's cells as numbers.

    Args:
        cells: The column's text.
        column_name: The column's name, for error messages.

    Returns:
        The number in each cell.

    Raises:
        UserError: If no cell shows whether a separator marks thousands or decimals.
    """
    decimal_mark = _infer_decimal_mark(cells, column_name)
    convert = partial(_convert_to_plain, decimal_mark=decimal_mark)
    floats = map_batches(lambda batch: _cast_floats(convert(batch)), cells)
    integers = None
    if (floats.abs() > _MAX_EXACT_FLOAT).any():
        integers = map_batches(lambda batch: _cast_integers(convert(batch)), cells)
    return NumberValues(floats, integers, decimal_mark)


def _infer_decimal_mark(cells: pl.Series, column_name: str) -> str | None:
    """Return the decimal mark of a column, "." or ",".

    Returns None if the cells show no single mark, and none has an ambiguous form such as 1,234.
    Raises `UserError`, naming `column_name`, if such a cell can't be resolved.
    """
    marks: set[str] = set()  # for which some cell is valid in no other convention
    has_unseparated_number = False
    for batch in iter_batches(cells):
        if marks == {"."} and _is_plain(batch):
            continue
        texts = _normalize_cells(batch)
        matches_point = _match_convention(texts, ".")
        matches_comma = _match_convention(texts, ",")
        if (matches_point & ~matches_comma).any():
            marks.add(".")
        if (matches_comma & ~matches_point).any():
            marks.add(",")
        if (matches_point & ~texts.str.contains("[.,]")).any():
            has_unseparated_number = True
    if len(marks) == 1:
        return marks.pop()
    is_ambiguous = map_batches(
        lambda batch: _normalize_cells(batch).str.contains(_AMBIGUOUS_PATTERN), cells
    )
    ambiguous_cells = cells.filter(is_ambiguous)
    if ambiguous_cells.is_empty():
        return None
    # Counts mix 12 with 1,234, whereas a fixed three decimals leave no cell without a mark.
    expected_separator = "," if has_unseparated_number else "."
    if not marks and ambiguous_cells.str.contains(expected_separator, literal=True).all():
        return "."
    raise UserError(
        f"'{ambiguous_cells[0]}' in the column {column_name} is ambiguous: it could have a "
        "thousands separator or a decimal mark. Save the table without thousands separators."
    )


def _normalize_cells(cells: pl.Series) -> pl.Series:
    """Strip cells, and replace Unicode digits, spaces, minus signs and apostrophes with ASCII."""
    texts = cells.str.strip_chars()
    if texts.str.contains(r"[^\x00-\x7f]").any():
        texts = texts.str.normalize("NFKC")
        texts = texts.str.replace_many({"\N{MINUS SIGN}": "-", "\u2019": "'"})
    return texts


def _match_convention(texts: pl.Series, decimal_mark: str) -> pl.Series:
    """Return whether each text is a valid number if `decimal_mark` is the decimal mark."""
    return texts.str.contains(f"^{_PATTERNS_BY_MARK[decimal_mark]}$")


def _is_plain(cells: pl.Series) -> bool:
    """Return whether every cell is empty or a number that Polars parses as it is."""
    return (cells.cast(pl.Float64, strict=False).is_not_null() | (cells == "")).all()


def _convert_to_plain(cells: pl.Series, decimal_mark: str | None) -> pl.Series:
    """Rewrite numbers in the notation of -1234.5, with null for a cell that isn't a number.

    `decimal_mark`, by default ".", decides ambiguous forms such as 1,234. Unless it is ",", cells
    that are all empty or in that notation are returned unchanged.
    """
    if decimal_mark != "," and _is_plain(cells):
        return cells
    texts = _normalize_cells(cells)
    matches_point = _match_convention(texts, ".")
    matches_comma = _match_convention(texts, ",")
    uses_comma = matches_comma if decimal_mark == "," else matches_comma & ~matches_point
    from_comma = texts.str.replace_all("[. ']", "").str.replace(",", ".", literal=True)
    from_point = texts.str.replace_all("[, ']", "")
    plain_texts = pl.when(uses_comma).then(from_comma).when(matches_point).then(from_point)
    return pl.select(plain_texts).to_series()


def _cast_floats(texts: pl.Series) -> pl.Series:
    """Convert plain notation to Float64, with null for a text that is no finite number."""
    floats = texts.cast(pl.Float64, strict=False)
    return pl.select(pl.when(floats.is_finite()).then(floats)).to_series()


def _cast_integers(texts: pl.Series) -> pl.Series:
    """Convert plain notation to Int128, with null for a text that is no integer."""
    return texts.str.replace(r"\.0*$", "").cast(pl.Int128, strict=False)


def _compare_values(values: pl.Series, operand: pl.Series) -> pl.Series:
    """Return the sign of `values - operand`, without computing the difference."""
    is_above = values > operand
    is_below = values < operand
    return is_above.cast(pl.Int8) - is_below.cast(pl.Int8)
