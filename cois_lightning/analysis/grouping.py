"""Group a table's rows by the values of a column, or by the periods of a date column."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from itertools import islice
from typing import Self
from unicodedata import normalize

import numpy as np

from cois_lightning.analysis.date_parsing import PERIOD_FORMATTERS, parse_dates, strip_time_of_day
from cois_lightning.errors import UserError, make_unknown_choice_error
from cois_lightning.inference.score_files.reader import ScoresReader
from cois_lightning.storage.cell_text import normalize_column_name, parse_number, unescape_formula

log = logging.getLogger(__name__)

OVERALL_GROUP = "all"
"""The name under which the full table is reported."""

BLANK_GROUP = "(blank)"
"""The name of the group of rows whose cell is blank."""

_MISSING_DATE = re.compile(r"(?i)|-|n/?a|nan|nat|null|none")
_NUMERIC_DATE = re.compile(r"\s*\d{1,4}([-/.])\d\d?\1\d{1,4}\b.*|\s*\d{4}-\d\d-\d\dT.*")
_INTEGER = re.compile(r"[+-]?\d+")
_DATE_DETECTION_ROW_COUNT = 100


@dataclass(frozen=True)
class RowGroups:
    """A partition of a table's rows into named groups.

    Attributes:
        names: The group names, in natural sort order.
        row_groups: Each row's index into `names`, `(rows,)`.
        start_dates: Each group's earliest date in the table, if the groups are periods.
    """

    names: list[str]
    row_groups: np.ndarray
    start_dates: dict[str, date]

    def intersect(self, other: RowGroups) -> RowGroups:
        """Cross two partitions of the same rows.

        Args:
            other: The second partition.

        Returns:
            A group for each pair of groups that has rows, named "first, second".
        """
        other_count = len(other.names)
        row_pairs = self.row_groups * other_count + other.row_groups
        pairs, row_groups = np.unique(row_pairs, return_inverse=True)
        names = [
            f"{self.names[pair // other_count]}, {other.names[pair % other_count]}"
            for pair in pairs
        ]
        return RowGroups(names, row_groups, {})


@dataclass(frozen=True)
class Grouping:
    """The rule by which a `--by` or `--cluster` option groups rows.

    Attributes:
        column: A column name of the scores file.
        period: A key of `PERIOD_FORMATTERS` to group dates by, or "" to group by value.
        date_order: One of `DATE_ORDERS`, for ambiguous dates such as 03/04/2024.
    """

    column: str
    period: str = ""
    date_order: str | None = None

    @classmethod
    def from_option(
        cls,
        option: str,
        score_table: ScoresReader,
        date_order: str | None = None,
        option_name: str = "--by",
    ) -> Self:
        """Parse the value of `--by` or `--cluster`.

        Args:
            option: COLUMN, COLUMN:PERIOD, or a period alone for the table's only date column.
            score_table: The scores file that has the column.
            date_order: The value of `--dates`.
            option_name: `--by` or `--cluster`, for error messages.

        Returns:
            The grouping. A column whose name equals `option` takes precedence over a period.

        Raises:
            UserError: If the column or the period is unknown, or the date column is ambiguous.
        """
        column, _, period = option.rpartition(":")
        period = period.strip().lower()
        is_column = normalize_column_name(option) in map(normalize_column_name, score_table.columns)
        has_period = bool(column) or period in PERIOD_FORMATTERS
        try:
            if is_column or not has_period:
                return cls(score_table.resolve_column(option))
            if period not in PERIOD_FORMATTERS:
                raise make_unknown_choice_error("period", period, PERIOD_FORMATTERS)
            if column:
                return cls(score_table.resolve_column(column), period, date_order)
        except UserError as error:
            raise UserError(f"{option_name} is {option}. {error}") from error
        return cls(_detect_date_column(score_table, period, option_name), period, date_order)

    def __str__(self) -> str:
        """Return the name for headings and messages, such as "month of posted"."""
        return f"{self.period} of {self.column}" if self.period else self.column

    def extract_keys(self, cells: Sequence[str]) -> Sequence[str]:
        """Reduce cells to the text that determines their group, so that fewer need parsing.

        Args:
            cells: Cells of `column`.

        Returns:
            One key per cell: the date without its time of day, or else the cell itself.
        """
        return list(map(strip_time_of_day, cells)) if self.period else cells

    def assign_groups(self, keys: Sequence[str], row_keys: np.ndarray) -> RowGroups:
        """Group the rows. Keys that differ only in case or surrounding spaces are one group.

        Args:
            keys: The distinct results of `extract_keys`.
            row_keys: Each row's index into `keys`, `(rows,)`.

        Returns:
            The groups, each named by its first spelling.

        Raises:
            UserError: If a key isn't a date, or is ambiguous, where dates are expected.
        """
        texts = [unescape_formula(key.strip()) for key in keys]
        start_dates: dict[str, date] = {}
        if self.period:
            texts, start_dates = self._convert_to_periods(texts)
        folded_texts = [normalize("NFC", text).casefold() for text in texts]
        # In reverse order, so that the first spelling overwrites the later ones.
        spellings = dict(zip(folded_texts[::-1], texts[::-1], strict=True))
        sorted_texts = sorted(spellings, key=_make_natural_sort_key)
        group_indices = {text: index for index, text in enumerate(sorted_texts)}
        for reserved_name in spellings.keys() & {OVERALL_GROUP, BLANK_GROUP}:
            spellings[reserved_name] += f" ({self.column})"
        names = [spellings[text] or BLANK_GROUP for text in sorted_texts]
        key_groups = np.array([group_indices[text] for text in folded_texts])
        return RowGroups(names, key_groups[row_keys], start_dates)

    def _convert_to_periods(self, texts: Sequence[str]) -> tuple[list[str], dict[str, date]]:
        """Return each text's period name, such as "2024-Q1", and each period's earliest date.

        A blank text, or a missing-value marker such as "n/a", has the name "".
        """
        date_texts = [text for text in texts if not _MISSING_DATE.fullmatch(text)]
        dates = parse_dates(date_texts, self.column, self.period, self.date_order)
        format_period = PERIOD_FORMATTERS[self.period]
        start_dates = {format_period(day): day for day in sorted(dates.values(), reverse=True)}
        period_names = [format_period(dates[text]) if text in dates else "" for text in texts]
        return period_names, start_dates


def _make_natural_sort_key(text: str) -> tuple[bool, bool, Decimal | float, str]:
    """Return a key that sorts numbers by value, then other text, then the blank."""
    number: Decimal | float | None = parse_number(text)
    if number is not None and _INTEGER.fullmatch(text):
        number = Decimal(text)  # a float has only 15 exact digits, and ids have 19
    return not text, number is None, number or 0, text


def _detect_date_column(score_table: ScoresReader, period: str, option_name: str) -> str:
    """Return the only column whose first 100 cells are numeric dates, ignoring blanks.

    Raises `UserError` if there are none or several. The other arguments are for its message.
    """
    first_rows = islice(score_table.iter_rows(), _DATE_DETECTION_ROW_COUNT)
    column_cells = zip(*first_rows, strict=True)
    date_columns = []
    for column, cells in zip(score_table.columns, column_cells, strict=False):
        filled_cells = [cell for cell in cells if cell]
        if filled_cells and all(map(_NUMERIC_DATE.fullmatch, filled_cells)):
            date_columns.append(column)
    if len(date_columns) != 1:
        example = date_columns[0] if date_columns else "COLUMN"
        raise UserError(
            f"Which column holds the dates? Name it, as in {option_name} {example}:{period}."
        )
    log.info("The dates are those in the column %s.", date_columns[0])
    return date_columns[0]
