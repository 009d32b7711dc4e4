"""Read CSV, TSV and other delimited text."""

import csv
import io
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import batched, chain, islice
from pathlib import Path
from typing import TextIO

import polars as pl

from cois_lightning.errors import UserError
from cois_lightning.storage.table_reader.layout import (
    DELIMITER_NAMES,
    SAMPLE_ROW_COUNT,
    WHITESPACE,
    Dialect,
    HeaderHints,
    Row,
    find_header,
    infer_delimiter,
)
from cois_lightning.storage.table_reader.table import LINE_COLUMN, CellBuffer, Table, get_batch_size
from cois_lightning.storage.text import escape_surrogates, get_encoding

log = logging.getLogger(__name__)

_MAX_FIELD_LENGTH = 2**26
_BLOCK_LENGTH = 2**22  # characters
_MAX_BLOCK_EXTENSION_LINES = 10_000
_FORMAT_SAMPLE_LENGTH = 4096  # characters
_MAX_MERGED_ROW_CANDIDATES = 1000
_MAX_BLOCK_COLUMNS = 500  # beyond which the pattern that validates a block is too large
_WELL_FORMED_FIELD = re.compile(r'[^"]*+| *"(?:[^"]++|"")*+"')
_BINARY_SIGNATURES = {
    "PK\x03\x04": "a ZIP archive or an Excel workbook",
    "\x1f\udc8b": "a gzip archive",
    "PAR1": "a Parquet file",
    "%PDF-": "a PDF document",
}


class _QuotationError(UserError):
    """The file is not valid CSV, because of a misplaced quotation mark."""


def read_delimited(path: Path, hints: HeaderHints, requested_encoding: str | None) -> Table:
    """Read a delimited text file.

    Quotation marks follow RFC 4180. They are ordinary text only in a file that has one full row on
    each line, and that shows its writer did no quoting: see `_read_with_quoting`.

    Args:
        path: The file.
        hints: How to recognize the header.
        requested_encoding: The encoding of a file that is not Unicode.

    Returns:
        The table, with its inferred dialect.

    Raises:
        UserError: If the file is not delimited text, has no table, or has a malformed row.
    """
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_FIELD_LENGTH))
    encoding = get_encoding(path, requested_encoding)
    dialect, columns = _infer_dialect(path, hints, encoding)
    buffer = _read_with_quoting(path, dialect, len(columns), hints)
    if buffer is None:
        dialect = replace(dialect, is_quoted=False)
        buffer = _read_cells(path, dialect, len(columns))

    escaped_columns = [escape_surrogates(name) for name in columns]
    for index, name in enumerate(columns):
        if name != escaped_columns[index]:
            buffer.undecodable_lines[index] = dialect.header_lines.start
    description = f"{DELIMITER_NAMES[dialect.delimiter]}-separated"
    if not dialect.is_quoted:
        description += " without quoting"
    description += f", encoding {dialect.encoding.removesuffix('-sig')}"
    cells = buffer.scan(len(columns))
    return Table(
        path,
        escaped_columns,
        cells,
        buffer.row_count,
        description,
        dialect,
        undecodable_lines=buffer.undecodable_lines,
        buffer=buffer,
    )


@contextmanager
def open_lines(path: Path, encoding: str, first_line: int = 1) -> Iterator[TextIO]:
    """Open a text file at a line, preserving its line endings and undecodable bytes.

    Args:
        path: The file.
        encoding: The name of its codec. Undecodable bytes become lone surrogates.
        first_line: The 1-based number of the first line to read.

    Yields:
        The open file.
    """
    with path.open(encoding=encoding, errors="surrogateescape", newline="") as file:
        for _ in range(first_line - 1):
            file.readline()
        yield file


def _infer_dialect(path: Path, hints: HeaderHints, encoding: str) -> tuple[Dialect, Row]:
    """Return the file's dialect and its column names."""
    with open_lines(path, encoding) as file:
        _check_is_text(path, file.read(_FORMAT_SAMPLE_LENGTH))
        file.seek(0)
        lines = list(islice(file, 4 * SAMPLE_ROW_COUNT))
    try:
        dialect = Dialect(encoding, infer_delimiter(lines, hints))
        records = list(islice(dialect.split_lines(lines, strict=False), SAMPLE_ROW_COUNT))
    except csv.Error as error:
        raise UserError(f"{path} has a cell of over {_MAX_FIELD_LENGTH:,} characters.") from error
    header = find_header([row for _, row in records], hints)
    if header is None:
        raise hints.make_error(path)
    lines_above = records[header.row_index - 1][0] if header.row_index else 0
    last_header_line = records[header.row_index][0] if header.is_present else lines_above
    inner_text = lines[lines_above].strip(f"{dialect.delimiter} \r\n")
    delimiter_count = inner_text.count(dialect.delimiter)
    padded_count = inner_text.count(f"{dialect.delimiter} ")
    dialect = replace(
        dialect,
        is_padded=header.is_present and 0 < padded_count == delimiter_count,
        header_lines=range(lines_above + 1, last_header_line + 1),
    )
    if not dialect.is_padded:
        return dialect, header.names
    _, unpadded_names = next(dialect.split_lines(lines[lines_above:], strict=False))
    return dialect, unpadded_names


def _check_is_text(path: Path, start: str) -> None:
    """Raise if `start`, the first characters of `path`, indicates a binary format or JSON."""
    has_binary_characters = not "".join(start.split()).isprintable()
    for signature, description in _BINARY_SIGNATURES.items():
        if start.startswith(signature) and has_binary_characters:
            raise UserError(f"{path} is {description}. Give it the suffix of that format.")
    if "\0" in start.partition("\n")[0]:
        raise UserError(f"{path} isn't text. Save it as CSV or .xlsx.")
    if re.match(r'\s*(\[\s*)?\{\s*"', start):
        raise UserError(f"{path} holds JSON. Give it the suffix .jsonl or .json.")


def _read_with_quoting(
    path: Path, dialect: Dialect, column_count: int, hints: HeaderHints
) -> CellBuffer | None:
    """Read the rows with RFC 4180 quoting, or return None if quotation marks are ordinary text.

    They are text only if `_has_literal_quotes` holds. That suffices with tabs and pipes, which many
    programs write without quoting. With commas and semicolons, the file must also be invalid CSV,
    or a quoted cell must hide the rows of files that exist and that no other row names.
    """
    if dialect.delimiter in "\t|" and _has_literal_quotes(path, dialect, column_count):
        return None
    try:
        buffer = _read_cells(path, dialect, column_count)
    except _QuotationError:
        if _has_literal_quotes(path, dialect, column_count):
            return None
        raise
    cells = buffer.scan(column_count)
    for line_number, file_names in _iter_merged_rows(cells, dialect.delimiter, column_count, hints):
        has_file_name = pl.any_horizontal(pl.exclude(LINE_COLUMN).is_in(file_names))
        matching_cells = {
            cell for row in cells.filter(has_file_name).collect().rows() for cell in row
        }
        hidden_names = [name for name in file_names if name not in matching_cells]
        if hints.has_file_id(hidden_names) and _has_literal_quotes(path, dialect, column_count):
            return None
        log.warning(
            "%s, line %d: a quoted cell spans lines that look like rows. By the rules of CSV they "
            "are one row. If its quotation marks are text, remove or double them.",
            path,
            line_number,
        )
        break
    return buffer


def _has_literal_quotes(path: Path, dialect: Dialect, column_count: int) -> bool:
    """Return whether the file's quotation marks look like ordinary text and not CSV quoting.

    That needs a header without them, `column_count` fields on every non-blank line, and some field
    that is not a well-formed CSV field.
    """
    has_malformed_field = False
    with open_lines(path, dialect.encoding, dialect.header_lines.start) as file:
        if dialect.header_lines and '"' in file.readline():
            return False
        for line in file:
            if line.count(dialect.delimiter) != column_count - 1 and line.strip():
                return False
            # An open quotation mark in a last line without an end means a truncated CSV file.
            may_be_truncated = (
                dialect.delimiter in ",;" and line.count('"') % 2 and line[-1] != "\n"
            )
            if not has_malformed_field and '"' in line and not may_be_truncated:
                fields = line.rstrip("\r\n").split(dialect.delimiter)
                has_malformed_field = not all(map(_WELL_FORMED_FIELD.fullmatch, fields))
    return has_malformed_field


def _read_cells(path: Path, dialect: Dialect, column_count: int) -> CellBuffer:
    """Read all rows below the header into a buffer.

    Polars parses blocks of well-formed, full rows. From the first other block on, the slower `csv`
    module parses row by row, and a malformed row raises `UserError`.
    """
    buffer = CellBuffer()
    line_number = dialect.header_lines.stop
    with open_lines(path, dialect.encoding, line_number) as file:
        while block := _read_block(file):
            batch = _parse_regular_block(block, line_number, dialect, column_count)
            if batch is None:
                break
            buffer.append_frame(batch)
            line_number += block.count("\n")
        lines = chain(io.StringIO(block, newline=""), file)
        rows = _parse_rows(path, lines, line_number, dialect, column_count)
        for numbered_rows in batched(rows, get_batch_size(column_count), strict=False):
            line_numbers, cells = zip(*numbered_rows, strict=True)
            buffer.append_columns(line_numbers, zip(*cells, strict=True))
    return buffer


def _read_block(file: TextIO) -> str:
    """Read a block of complete lines, extended up to a limit while a quoted field is open."""
    chunks = [file.read(_BLOCK_LENGTH), file.readline()]
    quote_count = sum(chunk.count('"') for chunk in chunks)
    while quote_count % 2 and len(chunks) < _MAX_BLOCK_EXTENSION_LINES:
        line = file.readline()
        if not line:
            break
        chunks.append(line)
        quote_count += line.count('"')
    return "".join(chunks)


def _parse_regular_block(
    block: str, first_line: int, dialect: Dialect, column_count: int
) -> pl.DataFrame | None:
    """Parse a block of well-formed, full rows with Polars, or return None for any other block.

    The frame has the form of `Table.cells`, with line numbers from `first_line`. It is also None
    for a whitespace-delimited, padded or very wide table. Polars is many times faster than the
    `csv` module, but it does not validate quoting, and reports no line numbers.
    """
    if dialect.delimiter == WHITESPACE or dialect.is_padded or column_count > _MAX_BLOCK_COLUMNS:
        return None
    block = block.rstrip("\r\n") + "\n"
    delimiter = f"\\x{ord(dialect.delimiter):02x}"
    field = f"[^{delimiter}\\r\\n]*"
    if dialect.is_quoted:
        field = f'(?:[^"{delimiter}\\r\\n]*|"(?:[^"\\r]|""|\\r\\n)*")'
    pattern = f"\\A(?:{field}(?:{delimiter}{field}){{{column_count - 1}}}\\r?\\n)*\\z"
    try:
        if not pl.Series([block], dtype=pl.String).str.contains(pattern).item():
            return None
    except UnicodeEncodeError:
        return None
    header = dialect.delimiter.join(map(str, range(column_count)))
    batch = pl.read_csv(
        f"{header}\n{block}".encode(),
        separator=dialect.delimiter,
        quote_char='"' if dialect.is_quoted else None,
        infer_schema=False,
    )
    line_offsets = pl.int_range(pl.len(), dtype=pl.Int64)
    if batch.height != block.count("\n"):
        inner_breaks = pl.sum_horizontal(pl.all().str.count_matches("\n", literal=True))
        line_offsets += inner_breaks.cum_sum() - inner_breaks
    return batch.with_columns((first_line + line_offsets).alias(LINE_COLUMN))


def _parse_rows(
    path: Path, lines: Iterable[str], first_line: int, dialect: Dialect, column_count: int
) -> Iterator[tuple[int, Row]]:
    """Yield the line number of each row, and exactly `column_count` cells.

    `first_line` is the number of the first of `lines`. Raises `_QuotationError` for invalid
    quoting, and `UserError` for a row with too many cells.
    """
    line_number = first_line
    try:
        for consumed_count, row in dialect.split_lines(lines, strict=True):
            yield line_number, fit_row(path, line_number, row, column_count)
            line_number = first_line + consumed_count
    except csv.Error as error:
        if "field limit" in str(error):
            cause = f"a cell has over {_MAX_FIELD_LENGTH:,} characters. Is a quotation mark open?"
        else:
            cause = (
                "a quotation mark opens a cell, and none closes it at the cell's end. Remove it, "
                "or save the table from a spreadsheet, which writes such text safely."
            )
        raise _QuotationError(f"{path}, line {line_number}: {cause}") from error


def fit_row(path: Path, line_number: int, row: Row, column_count: int) -> Row:
    """Pad or truncate a row to the width of the header.

    Args:
        path: The table's file, for the error message.
        line_number: The row's line, for the error message.
        row: The row's cells.
        column_count: The number of columns in the header.

    Returns:
        Exactly `column_count` cells.

    Raises:
        UserError: If a cell beyond `column_count` is not blank.
    """
    if len(row) == column_count:
        return row
    if any(cell.strip() for cell in row[column_count:]):
        raise UserError(
            f"{path}, line {line_number}: more cells than the header has. Is a separator unquoted?"
        )
    return (row + [""] * column_count)[:column_count]


def _iter_merged_rows(
    cells: pl.LazyFrame, delimiter: str, column_count: int, hints: HeaderHints
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and file names of each row whose lines look like separate rows.

    Such a row has a quoted cell that spans lines, at least two of which have `column_count` fields
    and a file name. Nothing is yielded without `hints.is_file_name`, or for a single column.
    """
    if hints.is_file_name is None or column_count < 2:
        return
    line_count = pl.col("text").str.count_matches("\n", literal=True) + 1
    delimiter_count = pl.col("text").str.count_matches(delimiter, literal=True)
    rows = cells.select(
        LINE_COLUMN, text=pl.concat_str(pl.exclude(LINE_COLUMN), separator=delimiter)
    )
    rows = rows.filter(line_count > 1, delimiter_count == line_count * (column_count - 1))
    for line_number, text in (
        rows.head(_MAX_MERGED_ROW_CANDIDATES).collect(engine="streaming").iter_rows()
    ):
        lines = [line.split(delimiter) for line in text.splitlines()]
        lines = [line for line in lines if len(line) == column_count and hints.has_file_name(line)]
        if len(lines) > 1:
            yield line_number, [cell for line in lines for cell in line if hints.is_file_name(cell)]
