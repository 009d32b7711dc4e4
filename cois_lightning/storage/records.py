"""A table of labels or results as Python dictionaries, with normalized names and cells."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from cois_lightning.errors import UserError, make_unknown_choice_error
from cois_lightning.storage.cell_text import (
    is_column_named,
    normalize_column_name,
    unescape_formula,
)
from cois_lightning.storage.text import check_file_size

if TYPE_CHECKING:
    from cois_lightning.storage.table_reader.table import Table


@dataclass(frozen=True)
class Records:
    """The rows of a table, without surrounding spaces, formula escapes or repeated headers.

    Attributes:
        path: The table's file.
        columns: The non-blank column names, from `normalize_column_name`.
        rows: By line number, each row's cells by column name.
        header: The column names as they are written.
    """

    path: Path
    columns: list[str]
    rows: dict[int, dict[str, str]]
    header: Sequence[str] = ()

    @classmethod
    def from_table(cls, table: Table) -> Self:
        """Load all rows of a table into memory.

        Args:
            table: The result of `read_table`.

        Returns:
            The table's records.

        Raises:
            UserError: If the file is too large, or two columns have the same normalized name.
        """
        check_file_size(table.path)
        header = [normalize_column_name(unescape_formula(name)) for name in table.columns]
        columns = [name for name in header if name]
        if len(set(columns)) < len(columns):
            duplicate = next(name for name in columns if columns.count(name) > 1)
            raise UserError(f"{table.path} has two columns named '{duplicate}'. Rename one.")
        rows = {}
        for line_number, raw_cells in table.iter_rows():
            cells = [unescape_formula(cell.strip()) for cell in raw_cells]
            pairs = list(zip(header, cells, strict=True))
            is_repeated_header = all(normalize_column_name(cell) == name for name, cell in pairs)
            if not is_repeated_header:
                rows[line_number] = {name: cell for name, cell in pairs if name}
        return cls(table.path, columns, rows, table.columns)

    def make_error(self, line_number: int, cause: str) -> UserError:
        """Return an error whose message is the file, `line_number` and `cause`."""
        return UserError(f"{self.path}, line {line_number}: {cause}")

    def get_column(self, name: str) -> str:
        """Look up a column that the user named.

        Args:
            name: The column's name, in any letter case.

        Returns:
            Its normalized name, a key of every row.

        Raises:
            UserError: If there is no such column.
        """
        if normalize_column_name(name) not in self.columns:
            raise UserError(
                f"{self.path}: {make_unknown_choice_error('column', name, self.columns)}"
            )
        return normalize_column_name(name)

    def find_column(self, candidate_names: Sequence[str], option: str) -> str | None:
        """Find a column by its conventional names.

        Args:
            candidate_names: Lowercase names without separators. The first takes precedence.
            option: The option that selects the column, for the error message.

        Returns:
            The column's normalized name, or None if no column matches.

        Raises:
            UserError: If several columns match equally.
        """
        matches = [name for name in self.columns if is_column_named(name, candidate_names)]
        preferred_matches = [name for name in matches if is_column_named(name, candidate_names[:1])]
        matches = preferred_matches or matches
        if len(matches) > 1:
            raise UserError(
                f"{self.path} has the columns {' and '.join(matches)}. Choose with {option}."
            )
        return matches[0] if matches else None

    def parse_column(self, column: str, parse: Callable[[str], Any]) -> list[Any]:
        """Parse every cell of a column.

        Args:
            column: The column's normalized name.
            parse: Converts a cell. It rejects one by returning None or raising `ValueError`.

        Returns:
            One value per row.

        Raises:
            UserError: If `parse` rejects a cell.
        """
        values = []
        for line_number, row in self.rows.items():
            value = None
            with suppress(ValueError):
                value = parse(row[column])
            if value is None:
                raise self.make_error(line_number, f"'{row[column]}' is not a valid {column}.")
            values.append(value)
        return values


def read_records(
    path: Path,
    expected: str,
    is_header: Callable[[list[str]], bool],
    encoding: str | None = None,
    encoding_option: str = "",
) -> Records:
    """Read the rows under the first header that passes `is_header`.

    Args:
        path: The table's file.
        expected: The required columns in words, for the error message.
        is_header: Tests a row's names, from `normalize_column_name`.
        encoding: The encoding of a text file that is not Unicode.
        encoding_option: The option that sets `encoding`, if the command has one.

    Returns:
        The table's records.

    Raises:
        UserError: If the file cannot be read or decoded, or has no such header.
    """
    from cois_lightning.storage.table_reader import read_table  # Polars is slow to import
    from cois_lightning.storage.table_reader.layout import HeaderHints

    hints = HeaderHints(expected, is_header)
    table = read_table(path, hints, encoding)
    if not hints.score_row(table.columns):
        raise hints.make_error(path)
    table.check_decoded(encoding_option)
    return Records.from_table(table)


def read_columns(path: Path, *names: str) -> Records:
    """Read a table that must have certain columns.

    Args:
        path: The table's file.
        *names: The normalized names of the required columns.

    Returns:
        The table's records, with any other columns too.

    Raises:
        UserError: If the file cannot be read, or lacks one of the columns.
    """
    return read_records(path, f"the columns {', '.join(names)}", set(names).issubset)
