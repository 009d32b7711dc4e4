"""Read the text cells of a column as numbers, as yes and no, or as categories."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from cois_lightning.analysis.grouping import Grouping
from cois_lightning.errors import UserError, format_truncated_list
from cois_lightning.storage.cell_text import normalize_column_name
from cois_lightning.storage.number_values import match_numbers, parse_numbers

_MISSING_CELLS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", ".", "-")
_TRUE_CELLS = ("1", "yes", "y", "true", "t")
_FALSE_CELLS = ("0", "no", "n", "false", "f")
_MIN_NUMERIC_FRACTION = 0.5  # of the distinct cells; the others are then errors, not categories
_MAX_CATEGORY_COUNT = 100
_MAX_EXACT_INTEGER = 2**53


@dataclass(frozen=True)
class Variable:
    """The values of a column, or of an expression in a formula.

    Attributes:
        values: The numbers, or the indices into `categories`, `(rows,)`. A missing value is NaN.
        categories: The names of the categories, the reference first, or None for numbers.
    """

    values: np.ndarray
    categories: list[str] | None = None

    def select_rows(self, selection: np.ndarray) -> Self:
        """Return the rows that `selection`, a mask or an array of indices, selects."""
        return replace(self, values=self.values[selection])

    def to_categorical(self) -> Variable:
        """Return a variable with one category for each distinct value. None may be missing."""
        distinct_values, codes = np.unique(self.values, return_inverse=True)
        if self.categories is None:
            return Variable(codes, [f"{value:z.16g}" for value in distinct_values])
        return Variable(codes, [self.categories[int(code)] for code in distinct_values])


def parse_covariate(
    cells: pl.Series, column: str, is_categorical: bool = False
) -> tuple[Variable, list[str]]:
    """Infer a column's type from its cells, and parse them.

    Args:
        cells: The column's text, `(rows,)`.
        column: The column's name, for error messages.
        is_categorical: Whether the formula declares the column categorical. A mixture of numbers
            and text is then valid.

    Returns:
        The variable, and the distinct cells that were read as missing values. Yes and no, or true
        and false, become 1 and 0.

    Raises:
        UserError: If the column has no value, mixes numbers with text, has an ambiguous separator,
            or has too many categories.
    """
    # Each distinct cell is parsed only once.
    distinct_cells = cells.unique(maintain_order=True)
    cell_indices = cells.cast(pl.Enum(distinct_cells)).to_physical().to_numpy()
    # `cois predict` puts an apostrophe before a cell such as -1,5, as before a formula.
    texts = distinct_cells.str.strip_chars().str.replace(r"^'([+-])", "$1")
    folded_texts = texts.str.to_lowercase()
    is_missing = folded_texts.is_in(_MISSING_CELLS)
    missing_cells = texts.filter(is_missing).unique(maintain_order=True).to_list()
    if is_missing.all():
        raise UserError(f"The column {column} has no values. Remove it from --formula.")

    present_texts = texts.filter(~is_missing)
    if (is_missing | folded_texts.is_in(_TRUE_CELLS + _FALSE_CELLS)).all():
        present = Variable(folded_texts.filter(~is_missing).is_in(_TRUE_CELLS).to_numpy())
    else:
        present = _parse_present_cells(present_texts, column, is_categorical)
    values = np.full(len(texts), np.nan)
    values[~is_missing.to_numpy()] = present.values
    return replace(present, values=values[cell_indices]), missing_cells


def check_category_count(category_count: int, name: str, examples: list[str]) -> None:
    """Raise `UserError` if the variable `name` has too many categories, and quote `examples`."""
    if category_count > _MAX_CATEGORY_COUNT:
        raise UserError(
            f"{name} has {category_count:,} categories, such as "
            f"{', '.join(map(repr, examples[:2]))}, and the limit is {_MAX_CATEGORY_COUNT}. Merge "
            "them, convert them to numbers, or use the column as --cluster."
        )


def _parse_present_cells(texts: pl.Series, column: str, is_categorical: bool) -> Variable:
    """Parse `texts`, of which none is missing, as numbers if most look like numbers."""
    distinct_texts = texts.unique(maintain_order=True)
    number_count = match_numbers(distinct_texts).sum()
    if number_count >= _MIN_NUMERIC_FRACTION * len(distinct_texts):
        try:
            numbers = _parse_all_numbers(texts, column)
        except UserError:
            if not is_categorical:
                raise
        else:
            if not is_categorical or np.abs(numbers).max() < _MAX_EXACT_INTEGER:
                return Variable(numbers)
    folded_count = distinct_texts.str.to_lowercase().n_unique()
    check_category_count(folded_count, f"The column {column}", distinct_texts.head().to_list())
    indices = texts.replace_strict(distinct_texts, pl.int_range(len(distinct_texts), eager=True))
    groups = Grouping(column).assign_groups(distinct_texts.to_list(), indices.to_numpy())
    return Variable(groups.row_groups, groups.names)


def _parse_all_numbers(texts: pl.Series, column: str) -> np.ndarray:
    """Return the number in each of `texts`, or raise `UserError` if any has none."""
    numbers = parse_numbers(texts, column).floats
    if numbers.null_count():
        invalid_texts = texts.filter(numbers.is_null()).unique(maintain_order=True)
        raise UserError(
            f"The column {column} has numbers, and cells that aren't plain "
            f"numbers: {format_truncated_list(map(repr, invalid_texts))}. Correct or empty "
            f"those cells, or write C({normalize_column_name(column)}) to use it as categories."
        )
    return numbers.to_numpy()
