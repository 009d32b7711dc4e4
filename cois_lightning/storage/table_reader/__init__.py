"""Read a table from delimited text, a workbook, JSON, JSON Lines or Parquet."""

import errno
import tempfile
from contextlib import suppress
from pathlib import Path

from cois_lightning.errors import UserError
from cois_lightning.storage.table_reader.delimited import read_delimited
from cois_lightning.storage.table_reader.json_records import read_json_records
from cois_lightning.storage.table_reader.layout import HeaderHints
from cois_lightning.storage.table_reader.parquet import read_parquet
from cois_lightning.storage.table_reader.table import Table
from cois_lightning.storage.table_reader.workbook import read_workbook
from cois_lightning.storage.table_suffixes import (
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    UNSUPPORTED_FORMATS,
    WORKBOOK_SUFFIXES,
)


def read_table(
    path: Path, hints: HeaderHints, encoding: str | None = None, prefer_unicode: bool = False
) -> Table:
    """Read a table in the format that its suffix names, or else as delimited text.

    Args:
        path: The table's file.
        hints: How to recognize the header, in the formats where a title may precede it.
        encoding: The encoding of a text file that is not Unicode.
        prefer_unicode: Apply `encoding` only if the file is not valid Unicode, for a command
            whose one option serves several files.

    Returns:
        The table. Its bytes may not all have been decodable: see `Table.check_decoded`.

    Raises:
        UserError: If the file is unreadable, malformed or in an unsupported format, has no
            header that fits `hints`, or the temporary directory is full.
    """
    if prefer_unicode and encoding:
        with suppress(UserError):  # any other error recurs below
            table = read_table(path, hints)
            if not table.undecodable_lines:
                return table
    suffix = path.suffix.lower()
    if suffix in UNSUPPORTED_FORMATS:
        description, remedy = UNSUPPORTED_FORMATS[suffix]
        raise UserError(f"{path} is {description}, which COIS does not read. {remedy}")
    try:
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is not a regular file. Save the table to a file first.")
        if suffix in WORKBOOK_SUFFIXES:
            return read_workbook(path, hints)
        if suffix in PARQUET_SUFFIXES:
            return read_parquet(path)
        if suffix in JSON_SUFFIXES:
            return read_json_records(path, encoding)
        return read_delimited(path, hints, encoding)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UserError(
                f"The disk of {tempfile.gettempdir()} is full, and {path} needs temporary files. "
                "Free some space there, or set TMPDIR to another directory."
            ) from error
        raise UserError(f"Can't read {path}: {error.strerror or error}.") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not valid text: {error}. Save it as UTF-8.") from error
