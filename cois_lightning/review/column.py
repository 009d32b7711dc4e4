"""One column of a scores file: its text, and the numbers or dates that it holds."""

from functools import cached_property

import numpy as np
import polars as pl

from cois_lightning.errors import UserError
from cois_lightning.review.date_values import DateValues, is_date, parse_date_column
from cois_lightning.review.text_values import rank_texts
from cois_lightning.storage.batches import map_batches
from cois_lightning.storage.cell_text import unescape_formula
from cois_lightning.storage.number_values import NumberValues, match_numbers, parse_numbers

_TYPE_SAMPLE_SIZE = 200
_MIN_TYPED_FRACTION = 0.8


class Column:
    """A text column. It is read, and whatever derives from it is computed, at first use.

    Args:
        name: The column's name, for error messages.
        query: Selects its cells as they are in the file, with apostrophes before formulas.
        date_order: The order of day, month and year, if the user has given it.
    """

    def __init__(self, name: str, query: pl.LazyFrame, date_order: str | None = None) -> None:
        self.name = name
        self._query = query
        self._date_order = date_order

    def __getitem__(self, row_index: int) -> str:
        """Return the cell at `row_index`."""
        return self.cells[row_index]

    @cached_property
    def cells(self) -> pl.Series:
        """The cells, without the apostrophes that escape spreadsheet formulas."""
        raw_cells = self._query.collect().to_series()
        if not raw_cells.str.starts_with("'").any():
            return raw_cells
        return map_batches(_unescape_cells, raw_cells)

    @cached_property
    def has_digit(self) -> pl.Series:
        """Whether each cell has a digit. Any other, such as "unknown", is a missing value."""
        return self.cells.str.contains(r"\d")

    @cached_property
    def values(self) -> NumberValues | DateValues | None:
        """The column's numbers or dates, or None for text. Ambiguous cells raise a `UserError`."""
        if self._has_numbers:
            return parse_numbers(self.cells, self.name)
        return self.dates

    @cached_property
    def dates(self) -> DateValues | None:
        """The column's dates, or None if too few cells are dates. Unix times count as dates."""
        date_count = sum(map(is_date, self._type_sample))
        if not self._is_typed(date_count):
            return None
        return parse_date_column(self.cells, self.name, self._date_order)

    @cached_property
    def is_numeric(self) -> bool:
        """Whether enough cells are numbers for a histogram to describe the column."""
        number_count = np.count_nonzero(~np.isnan(self.numbers))
        filled_count = int((self.cells != "").sum())
        return bool(number_count >= max(1, _MIN_TYPED_FRACTION * filled_count))

    @property
    def numbers(self) -> np.ndarray:
        """The numbers as floats, with NaN where a cell has none or the column is ambiguous."""
        try:
            values = self.values if self._has_numbers else None
        except UserError:
            values = None
        if isinstance(values, NumberValues):
            return values.floats.to_numpy()
        return np.full(len(self.cells), np.nan)

    @cached_property
    def text_ranks(self) -> pl.Series:
        """Each cell's dense alphabetical rank from 1, ignoring case. Null for an empty cell."""
        return rank_texts(self.cells)

    @cached_property
    def _type_sample(self) -> pl.Series:
        """Up to `_TYPE_SAMPLE_SIZE` random cells with a digit, for inferring the column's type."""
        candidate_rows = self.has_digit.arg_true()
        sampled_rows = candidate_rows.sample(min(len(candidate_rows), _TYPE_SAMPLE_SIZE), seed=0)
        return self.cells.gather(sampled_rows).str.strip_chars()

    @cached_property
    def _has_numbers(self) -> bool:
        """Whether the column's type is number."""
        return self._is_typed(int(match_numbers(self._type_sample).sum()))

    def _is_typed(self, match_count: int) -> bool:
        """Return whether the column has a type that `match_count` cells of `_type_sample` match.

        That needs `_MIN_TYPED_FRACTION` of the sample, and no more distinct non-empty cells without
        a digit than there are cells with one.
        """
        if match_count < max(1, _MIN_TYPED_FRACTION * len(self._type_sample)):
            return False
        non_numeric_cells = self.cells.filter(~self.has_digit & (self.cells != ""))
        return non_numeric_cells.n_unique() <= self.has_digit.sum()


def _unescape_cells(cells: pl.Series) -> pl.Series:
    """Remove the formula escapes from `cells`, processing each distinct cell once."""
    escaped_cells = cells.filter(cells.str.starts_with("'")).unique()
    replacements = pl.Series(list(map(unescape_formula, escaped_cells)), dtype=pl.String)
    return cells.replace(escaped_cells, replacements)
