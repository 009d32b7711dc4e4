"""Export rows of a scores file: as CSV for spreadsheets, or as JSON Lines with unchanged cells."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np

from cois_lightning.errors import UserError, make_unknown_choice_error
from cois_lightning.review.browse_view import BrowseView
from cois_lightning.review.scores_table import ScoresTable
from cois_lightning.review.search import ImageSearch
from cois_lightning.storage.csv_writer import format_csv

_ROWS_PER_CHUNK = 2000
_BYTE_ORDER_MARK = "\ufeff"  # Excel needs it to detect UTF-8


class Export(NamedTuple):
    """A file for download.

    Attributes:
        file_name: The suggested name.
        media_type: The value of the Content-Type header.
        chunks: The content in UTF-8, which is produced lazily.
    """

    file_name: str
    media_type: str
    chunks: Iterator[bytes]


def export_rows(table: ScoresTable, search: ImageSearch, query: Mapping[str, str]) -> Export:
    """Export every column of some rows.

    Args:
        table: The table to export.
        search: Ranks the rows, if the view has a search.
        query: The parameters of `BrowseView`, and three optional ones: `format` ("csv" or
            "jsonl"), `limit` (the number of leading rows), and `rows` (row indices joined by
            periods, which are exported in that order instead of the view's).

    Returns:
        The file.

    Raises:
        UserError: If a parameter is invalid. It is raised by this call and not by the iterator,
            because a response can't change its status after the first chunk.
    """
    format_name = query.get("format", "csv")
    if format_name not in _FORMATS:
        raise make_unknown_choice_error("export format", format_name, _FORMATS)
    if query.get("rows"):
        row_indices = _parse_row_indices(query["rows"], len(table))
    else:
        row_indices, _ = BrowseView.from_query(query).select_rows(table, search)
    if limit := query.get("limit"):
        if not limit.isdecimal():
            raise UserError(f"limit is '{limit}', but must be a number of rows, such as 10.")
        row_indices = row_indices[: int(limit)]
    media_type, iter_chunks = _FORMATS[format_name]
    chunks = (chunk.encode(errors="backslashreplace") for chunk in iter_chunks(table, row_indices))
    return Export(f"selection.{format_name}", media_type, chunks)


def _parse_row_indices(text: str, row_count: int) -> np.ndarray:
    """Return the distinct row indices in `text`, in order. Raise unless all are in range."""
    items = text.split(".")
    if not all(item.isdecimal() and int(item) < row_count for item in items):
        raise UserError("The selection has a row that the table doesn't have. Clear the selection.")
    return np.array(list(dict.fromkeys(map(int, items))))


def _iter_csv_chunks(table: ScoresTable, row_indices: np.ndarray) -> Iterator[str]:
    """Yield the CSV header, and then the rows at `row_indices` in chunks, with formulas escaped."""
    yield _BYTE_ORDER_MARK + format_csv([table.column_names])
    for rows in batched(table.iter_rows(row_indices), _ROWS_PER_CHUNK, strict=False):
        yield format_csv(rows)


def _iter_json_chunks(table: ScoresTable, row_indices: np.ndarray) -> Iterator[str]:
    """Yield the rows at `row_indices` in chunks of JSON objects, whose values are all text."""
    names = _make_names_unique(table.column_names)
    encode_json = json.JSONEncoder(ensure_ascii=False).encode
    for rows in batched(table.iter_original_rows(row_indices), _ROWS_PER_CHUNK, strict=False):
        yield "".join(encode_json(dict(zip(names, row, strict=True))) + "\n" for row in rows)


def _make_names_unique(names: Sequence[str]) -> list[str]:
    """Append underscores to each repeated name, since a JSON object would lose its cell."""
    unique_names: list[str] = []
    for name in names:
        unique_name = name
        while unique_name in unique_names or (unique_name != name and unique_name in names):
            unique_name += "_"
        unique_names.append(unique_name)
    return unique_names


_FORMATS: dict[str, tuple[str, Callable[[ScoresTable, np.ndarray], Iterator[str]]]] = {
    "csv": ("text/csv", _iter_csv_chunks),
    "jsonl": ("application/jsonl", _iter_json_chunks),
}
