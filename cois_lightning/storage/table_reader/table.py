"""A table as the reader returns it, and the compressed buffer that holds its cells."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from cois_lightning.errors import UserError
from cois_lightning.storage.parquet_batches import ParquetBatches
from cois_lightning.storage.text import escape_surrogates

if TYPE_CHECKING:
    from cois_lightning.storage.table_reader.layout import Dialect

LINE_COLUMN = "line"
"""The column of `Table.cells` that holds the line on which each row starts."""
RECORD_COLUMN = "record"
"""The column of `Table.cells` that holds the JSON text of each row, in a JSON table."""

_CELLS_PER_BATCH = 250_000
_BATCHES_PER_SLICE = 4
_APPENDED_COLUMN_ALLOWANCE = 20  # for the columns that a caller adds to a slice


@dataclass(frozen=True)
class Table:
    """The rows of a table file, without its title and its empty rows.

    Attributes:
        path: The file.
        columns: The header, as written. Names may be blank or repeated. Nested fields have dotted
            names, and the columns of a table without a header are numbered from 1.
        cells: Every cell as unchanged text, in columns named by index ("0", "1", ...), and
            `LINE_COLUMN`. An empty cell is "". Lists are JSON text.
        row_count: The number of rows.
        description: The format, encoding and delimiter, for the log.
        dialect: The layout of a delimited text file, and None for other formats.
        typed: The columns with their own names and types, for the formats that have types.
        undecodable_lines: By column index, the first line with bytes that could not be decoded.
            Such bytes are escaped in `cells`, and `check_decoded` rejects them.
        buffer: The storage of the cells, unless they are read from `path` on demand.
    """

    path: Path
    columns: list[str]
    cells: pl.LazyFrame
    row_count: int
    description: str
    dialect: Dialect | None = None
    typed: pl.LazyFrame | None = None
    undecodable_lines: dict[int, int] = field(default_factory=dict)
    buffer: CellBuffer | None = None

    def read_columns(self, indices: Iterable[int] | None = None) -> pl.DataFrame:
        """Load the text of some columns.

        Args:
            indices: The indices of the columns, by default all.

        Returns:
            The columns, named by their position in the result: "0", "1", ...
        """
        if indices is None:
            indices = range(len(self.columns))
        selection = (pl.col(str(index)).alias(str(order)) for order, index in enumerate(indices))
        return self.cells.select(selection).collect()

    def iter_rows(self) -> Iterator[tuple[int, Sequence[str]]]:
        """Yield the line number and the cells of each row."""
        names = [str(index) for index in range(len(self.columns))]
        for start, row_count in self.iter_slices(0, self.row_count):
            batch = self.cells.slice(start, row_count).collect()
            yield from zip(batch[LINE_COLUMN], batch.select(names).iter_rows(), strict=True)

    def iter_slices(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Divide a range of rows into slices that fit in memory.

        Args:
            start: The index of the first row.
            stop: The index after the last row.

        Yields:
            The index of each slice's first row, and its row count.
        """
        batch_size = _BATCHES_PER_SLICE * get_batch_size(
            len(self.columns) + _APPENDED_COLUMN_ALLOWANCE
        )
        for batch_start in range(start, stop, batch_size):
            yield batch_start, min(batch_size, stop - batch_start)

    def check_decoded(self, option: str, indices: Iterable[int] | None = None) -> None:
        """Raise if some columns, by default all, hold bytes that could not be decoded.

        Args:
            option: How the user sets the encoding, with its separator, such as "--encoding ".
            indices: The columns whose text the caller uses.

        Raises:
            UserError: If one of the columns has such bytes.
        """
        if indices is None:
            indices = self.undecodable_lines
        lines = [
            self.undecodable_lines[index] for index in indices if index in self.undecodable_lines
        ]
        if not lines:
            return
        assert self.dialect
        remedy = f", or name its encoding, as in {option}cp1252 (Western European Windows)"
        raise UserError(
            f"{self.path}, line {min(lines)}: the text is not valid "
            f"{self.dialect.encoding.removesuffix('-sig')}. "
            f"Save the file as UTF-8{remedy if option else ''}."
        )


def get_batch_size(column_count: int) -> int:
    """Return the number of rows per batch for a table with `column_count` columns."""
    return max(1, _CELLS_PER_BATCH // max(1, column_count))


class CellBuffer:
    """Accumulates the rows of a table. It must outlive the frames that `scan` returns.

    Attributes:
        row_count: The number of non-blank rows appended.
        undecodable_lines: By column index, the first line with bytes that could not be decoded.
    """

    def __init__(self) -> None:
        self.row_count = 0
        self.undecodable_lines: dict[int, int] = {}
        self._batches = ParquetBatches()

    def append_columns(self, lines: Sequence[int], columns: Iterable[Sequence[str]]) -> None:
        """Append rows that are given column by column.

        Args:
            lines: The line number of each row.
            columns: The cells of each column.
        """
        series = [self._make_series(index, cells, lines) for index, cells in enumerate(columns)]
        self.append_frame(pl.DataFrame([*series, pl.Series(LINE_COLUMN, lines, pl.Int64)]))

    def append_frame(self, batch: pl.DataFrame) -> None:
        """Append the rows of `batch` that have any non-blank cell."""
        is_filled = pl.exclude(LINE_COLUMN, RECORD_COLUMN).str.contains(r"\S")
        batch = batch.filter(pl.any_horizontal(is_filled))
        if batch.height:
            self._batches.append(batch)
            self.row_count += batch.height

    def scan(self, column_count: int, has_records: bool = False) -> pl.LazyFrame:
        """Scan all rows lazily.

        Args:
            column_count: The number of columns in the table.
            has_records: Whether the batches have `RECORD_COLUMN`.

        Returns:
            The rows in the form of `Table.cells`.
        """
        text_names = [str(index) for index in range(column_count)]
        if has_records:
            text_names.append(RECORD_COLUMN)
        schema = pl.Schema({**dict.fromkeys(text_names, pl.String), LINE_COLUMN: pl.Int64})
        if not self.row_count:
            return pl.LazyFrame(schema=schema)
        rows = self._batches.scan(schema)
        return rows.with_columns(pl.exclude(LINE_COLUMN).fill_null(""))

    def _make_series(self, index: int, cells: Sequence[str], lines: Sequence[int]) -> pl.Series:
        """Build the column `index`, escaping undecodable bytes and recording their first line."""
        try:
            return pl.Series(str(index), cells, pl.String)
        except UnicodeEncodeError:
            escaped = [escape_surrogates(cell) for cell in cells]
            first_row = next(row for row, cell in enumerate(cells) if cell != escaped[row])
            self.undecodable_lines.setdefault(index, lines[first_row])
            return pl.Series(str(index), escaped, pl.String)
