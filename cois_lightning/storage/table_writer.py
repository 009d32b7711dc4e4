"""Write a user's rows with additional columns appended, as CSV, JSON Lines or Parquet."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import polars as pl

from cois_lightning.errors import UserError
from cois_lightning.storage.cell_text import escape_formula
from cois_lightning.storage.parquet_batches import ParquetBatches
from cois_lightning.storage.table_reader.table import RECORD_COLUMN, Table
from cois_lightning.storage.table_suffixes import JSON_LINES_SUFFIXES, PARQUET_SUFFIXES


class OutputBatch(NamedTuple):
    """A batch of output rows.

    Attributes:
        row_indices: Indices into the user's table, in ascending order. An index may repeat.
        appended: The additional columns, with one row per index.
    """

    row_indices: pl.Series
    appended: pl.DataFrame


def check_writable(table: Table, path: Path) -> None:
    """Check that an output format can hold the columns of a table.

    Args:
        table: The user's table.
        path: The output file, whose suffix selects the format.

    Raises:
        UserError: If `table` has duplicate column names and the format is not CSV.
    """
    if path.suffix.lower() != ".csv" and len(set(table.columns)) < len(table.columns):
        raise UserError(f"{table.path} has two columns of one name. Write a .csv file.")


def write_table_with_columns(
    file: BinaryIO, suffix: str, table: Table | None, batches: Iterable[OutputBatch]
) -> None:
    """Write rows of `table` with additional columns, holding one batch at a time.

    JSON Lines and Parquet keep the types of a JSON or Parquet table.

    Args:
        file: The destination.
        suffix: The suffix that selects the format, in lower case.
        table: The user's table, or None to write the additional columns alone.
        batches: At least one batch, which may be empty.
    """
    if suffix in PARQUET_SUFFIXES:
        buffered = ParquetBatches()
        for batch in batches:
            buffered.append(_join_typed(table, batch))
        _write_parquet(file, buffered.scan())
    elif suffix in JSON_LINES_SUFFIXES:
        for batch in batches:
            _write_json_lines(file, table, batch)
    else:
        assert table
        for batch_index, batch in enumerate(batches):
            if batch_index == 0:
                file.write(_format_csv_header(table, batch.appended.columns))
            _write_csv_batch(file, table, batch)


def _write_parquet(file: BinaryIO, rows: pl.LazyFrame) -> None:
    """Write Parquet. A failure raises `OSError` with the errno that Polars gives only as text."""
    try:
        rows.sink_parquet(file)
    except (OSError, pl.exceptions.ComputeError) as error:
        if match := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1]))) from error
        raise


def _gather_rows(rows: pl.LazyFrame, indices: pl.Series) -> pl.DataFrame:
    """Collect the rows at the ascending `indices`, reading only the slice that spans them."""
    if indices.is_empty():
        return rows.head(0).collect()
    start = indices[0]
    return rows.slice(start, indices[-1] - start + 1).collect()[indices - start]


def _select_text(table: Table, names: Sequence[str] | None = None) -> pl.LazyFrame:
    """Select the text cells of `table`, in columns named `names` or, by default, by index."""
    return table.cells.select(
        pl.col(str(index)).alias(names[index] if names else str(index))
        for index in range(len(table.columns))
    )


def _join_typed(table: Table | None, batch: OutputBatch) -> pl.DataFrame:
    """Return the batch's rows of `table`, typed if possible, with the additional columns.

    If `table` is None, the result has only the additional columns.
    """
    if table is None:
        return batch.appended
    rows = _select_text(table, table.columns) if table.typed is None else table.typed
    return _gather_rows(rows, batch.row_indices).hstack(batch.appended)


def _write_json_lines(file: BinaryIO, table: Table | None, batch: OutputBatch) -> None:
    """Write a batch's rows of `table`, with its additional columns, as JSON Lines.

    The rows of a JSON table keep their original text. Binary values are written in hexadecimal.
    """
    if table is None or RECORD_COLUMN not in table.cells.collect_schema():
        rows = _join_typed(table, batch).with_columns(pl.col(pl.Binary).bin.encode("hex"))
        file.write(rows.write_ndjson().encode())
        return
    records = _gather_rows(table.cells.select(RECORD_COLUMN), batch.row_indices)[RECORD_COLUMN]
    additions = batch.appended.iter_rows(named=True)
    for record, addition in zip(records, additions, strict=True):
        # Splicing the text keeps each of the user's values exactly as it was written.
        file.write(f"{record[:-1]}, {json.dumps(addition)[1:]}\n".encode())


def _format_csv_header(table: Table, appended_names: Sequence[str]) -> bytes:
    """Return the CSV header line: the columns of `table`, then `appended_names`."""
    user_names = table.columns if table.dialect else map(escape_formula, table.columns)
    text = io.StringIO()
    csv.writer(text).writerow([*user_names, *map(escape_formula, appended_names)])
    return text.getvalue().encode()


def _write_csv_batch(file: BinaryIO, table: Table, batch: OutputBatch) -> None:
    """Write a batch as CSV, escaping formulas in all cells but those of a delimited text file."""
    user_cells = _gather_rows(_select_text(table), batch.row_indices)
    if table.dialect is None:
        user_cells = _escape_formulas(user_cells)
    appended = _escape_formulas(batch.appended).select(pl.all().name.prefix("appended "))
    # Polars would write an empty string as a pair of quotation marks.
    rows = user_cells.select(pl.all().replace("", None)).hstack(appended)
    file.write(rows.write_csv(include_header=False, line_terminator="\r\n").encode())


def _escape_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Apply `escape_formula` to every string column of `frame`."""
    for column in frame.select(pl.col(pl.String)):
        candidates = column.filter(column.str.contains(r"^\W")).unique()
        if len(candidates):
            escaped = pl.Series([escape_formula(cell) for cell in candidates], dtype=pl.String)
            frame = frame.with_columns(column.replace(candidates, escaped))
    return frame
