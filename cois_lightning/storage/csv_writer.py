"""Write CSV files atomically, with cells escaped so that spreadsheets evaluate no formula."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

from cois_lightning.errors import UserError
from cois_lightning.storage.atomic import write_atomically
from cois_lightning.storage.cell_text import escape_formula


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Format rows as CSV, with formulas escaped.

    Args:
        rows: The cells of each row, including any header. None gives an empty cell.

    Returns:
        The text, in which every row ends with a line feed.
    """
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerows(map(escape_formula, row) for row in rows)
    return buffer.getvalue()


def write_csv_rows(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write rows to a UTF-8 CSV file.

    Args:
        path: The destination, which is replaced if it exists.
        rows: The cells of each row, including any header.
    """
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(format_csv(rows).encode(errors="backslashreplace"))


def write_csv_records(
    path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]
) -> None:
    """Write dictionaries to a UTF-8 CSV file with a header.

    Args:
        path: The destination, which is replaced if it exists.
        columns: The header.
        rows: The cells of each row by column name. A missing key gives an empty cell, and keys
            that are not in `columns` are ignored.
    """
    cell_rows = ([row.get(name) for name in columns] for row in rows)
    write_csv_rows(path, chain([columns], cell_rows))


def write_output_csv(
    path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]], *input_paths: Path
) -> None:
    """Write a command's output table, replacing only a file that has the same header.

    Args:
        path: The destination that the user chose.
        columns: The header.
        rows: The cells of each row by column name.
        *input_paths: The command's input files, which are never replaced.

    Raises:
        UserError: If `path` does not end in `.csv`, is an input, has another header, or cannot
            be written.
    """
    if path.suffix.lower() != ".csv":
        raise UserError(f"The result is a CSV file, so its name must end in .csv, unlike {path}.")
    try:
        if path.exists():
            _check_replaceable(path, columns, input_paths)
        write_csv_records(path, columns, rows)
    except OSError as error:
        raise UserError(f"Can't write {path}: {error.strerror}.") from error


def _check_replaceable(path: Path, columns: Sequence[str], input_paths: Iterable[Path]) -> None:
    """Raise if the existing file `path` is one of `input_paths`, or its header is not `columns`."""
    if any(map(path.samefile, input_paths)):
        raise UserError(f"{path} is this command's input. Name another output file.")
    with path.open(encoding="utf-8", errors="replace") as file:
        first_line = file.readline(csv.field_size_limit())
    header = next(csv.reader([first_line]), None)
    if header != list(map(escape_formula, columns)):
        raise UserError(f"{path} exists and has other columns. Name another output file.")
