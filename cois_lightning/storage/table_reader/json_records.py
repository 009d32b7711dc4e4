"""Read JSON Lines, or a JSON array, with one object for each row."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import batched, islice
from pathlib import Path
from typing import Any, TextIO

import polars as pl

from cois_lightning.errors import UserError, format_truncated_list
from cois_lightning.storage.table_reader.delimited import open_lines
from cois_lightning.storage.table_reader.table import LINE_COLUMN, RECORD_COLUMN, CellBuffer, Table
from cois_lightning.storage.text import escape_surrogates, get_encoding, read_text

_MAX_COLUMN_COUNT = 5_000
_BATCH_SIZE = 2_000
_MAX_EXACT_FLOAT = 2**53
_INT64_LIMIT = 2**63
_MAX_NESTING_DEPTH = 20
_FORMAT_SAMPLE_LENGTH = 4096  # characters
_UNDECODABLE_BYTE = re.compile("[\udc80-\udcff]")

_Record = tuple[int, str, Any]
"""A line number or a position in the array, the JSON text, and the parsed value."""


def read_json_records(path: Path, requested_encoding: str | None) -> Table:
    """Read a table of JSON objects. Nested objects become columns with dotted names.

    The standard library parses them, since it keeps integers exact and allows a field's type to
    differ between rows.

    Args:
        path: A JSON Lines file, or a JSON file that holds an array of objects.
        requested_encoding: The encoding of a file that is not Unicode.

    Returns:
        The table, with typed columns and the JSON text of each row.

    Raises:
        UserError: If the JSON is invalid, or does not have one object per row.
    """
    encoding = get_encoding(path, requested_encoding)
    type_names_by_column: dict[str, set[str]] = defaultdict(set)  # in order of appearance
    buffer = CellBuffer()
    for batch in batched(_iter_records(path, encoding), _BATCH_SIZE, strict=False):
        columns: dict[str, list[str | None]] = {}
        for row_index, (line_number, _, record) in enumerate(batch):
            _check_record(path, line_number, record)
            for name, value in _flatten_record(record):
                if name not in columns:
                    columns[name] = [None] * len(batch)
                type_names = type_names_by_column[name]
                if value is not None:
                    type_names.add(_get_type_name(value))
                    columns[name][row_index] = format_value(value)
            if len(type_names_by_column) > _MAX_COLUMN_COUNT:
                raise UserError(
                    f"{path} has over {_MAX_COLUMN_COUNT:,} different fields. It needs one JSON "
                    "object for each row, with the column names as keys."
                )
        if columns:
            buffer.append_frame(_make_batch(batch, columns, list(type_names_by_column)))

    cells = buffer.scan(len(type_names_by_column), has_records=True)
    names = [escape_surrogates(name) for name in type_names_by_column]
    typed = cells.select(
        _restore_type(pl.col(str(index)), type_names).alias(names[index])
        for index, type_names in enumerate(type_names_by_column.values())
    )
    description = f"JSON, encoding {encoding.removesuffix('-sig')}"
    return Table(path, names, cells, buffer.row_count, description, typed=typed, buffer=buffer)


def format_value(value: object) -> str:
    """Return `value` as the text of a cell: a string as it is, and anything else as JSON."""
    if isinstance(value, str):
        return escape_surrogates(value)
    if type(value) in (int, float):
        return repr(value)
    return escape_surrogates(json.dumps(value, ensure_ascii=False, default=str))


def _iter_records(path: Path, encoding: str) -> Iterator[_Record]:
    """Yield each record of a JSON Lines file or array, as `(line or position, text, value)`."""
    with open_lines(path, encoding) as file:
        if _is_one_document(path, file):
            yield from _iter_array(path, encoding)
            return
        file.seek(0)
        for line_number, line in enumerate(file, start=1):
            text = line.strip()
            if not text:
                continue
            if not text.isascii() and _UNDECODABLE_BYTE.search(text):
                raise UserError(
                    f"{path}, line {line_number}: the text is not valid {encoding}. Save the file "
                    "as UTF-8, or name its encoding with --encoding or data.encoding."
                )
            yield line_number, text, _parse_json(path, text, line_number)


def _is_one_document(path: Path, file: TextIO) -> bool:
    """Return whether the file is one JSON value, and not one on each line."""
    start = file.read(_FORMAT_SAMPLE_LENGTH).lstrip()
    if start.startswith("[") or re.match(r"\{\s*\n", start):
        return True
    file.seek(0)
    line_count = len(list(islice(filter(str.strip, file), 2)))
    return line_count == 1 and path.suffix.lower() == ".json"


def _iter_array(path: Path, encoding: str) -> Iterator[_Record]:
    """Yield `(position from 1, JSON text, value)` for each item of the file's JSON array.

    The array may be the top-level object's only array of objects, as in a Telegram export. Raises
    `UserError` if that object has none or several.
    """
    records = _parse_json(path, read_text(path, encoding), first_line=1)
    if isinstance(records, dict):
        _check_is_not_api_page(path, records)
        arrays = list(filter(_is_object_array, records.values()))
        if len(arrays) != 1:
            raise UserError(
                f"{path} holds one JSON object with the keys {format_truncated_list(records, 8)}, "
                "and no single array of rows. Save an object for each row, as pandas does with "
                "orient='records'."
            )
        records = arrays[0]
    if not isinstance(records, list):
        raise UserError(f"{path} holds a single JSON value. Save an array of objects, one per row.")
    for position, record in enumerate(records, start=1):
        yield position, format_value(record), record


def _is_object_array(value: Any) -> bool:
    """Return whether `value` is a list whose first item is a JSON object."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _parse_json(path: Path, text: str, first_line: int) -> Any:
    """Parse `text`, which starts on `first_line` of `path`, or raise `UserError`."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line_number = first_line + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", error)
        raise UserError(f"{path}, line {line_number}: the JSON is damaged ({cause}).") from error


def _check_record(path: Path, line_number: int, record: Any) -> None:
    """Raise unless `record` is a JSON object that represents a single row."""
    if not isinstance(record, dict):
        raise UserError(
            f"{path}, record {line_number}: expected a JSON object with the column names as keys, "
            f"and found {format_value(record):.40}."
        )
    _check_is_not_api_page(path, record)
    if "meta" in record and _is_object_array(record.get("data")):
        raise UserError(
            f"{path}, line {line_number}: the field data holds many posts. Save one on each line."
        )


def _check_is_not_api_page(path: Path, record: dict[str, Any]) -> None:
    """Raise if `record` is a page of Twitter API responses, which holds many posts."""
    if isinstance(record.get("data"), list) and ("__twarc" in record or "includes" in record):
        raise UserError(
            f"{path} holds pages of Twitter API responses, with many posts on each line. "
            f"Convert it with `twarc2 flatten {path.name} posts.jsonl`."
        )


def _flatten_record(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of each leaf field of `record`."""
    for key, value in record.items():
        if isinstance(value, dict) and value and prefix.count(".") < _MAX_NESTING_DEPTH:
            yield from _flatten_record(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _make_batch(
    records: tuple[_Record, ...], columns: dict[str, list[str | None]], names: list[str]
) -> pl.DataFrame:
    """Build a batch of `Table.cells` from `columns`, each named by its index in `names`."""
    series = [
        pl.Series(str(index), columns[name], pl.String)
        for index, name in enumerate(names)
        if name in columns
    ]
    series.append(pl.Series(RECORD_COLUMN, [text for _, text, _ in records], pl.String))
    series.append(pl.Series(LINE_COLUMN, [line_number for line_number, _, _ in records], pl.Int64))
    return pl.DataFrame(series)


def _get_type_name(value: Any) -> str:
    """Return the name of a value's type, at the detail that decides its column's type.

    An integer beyond 2**53 is "long int", and a list of valid strings is "list of str". Any other
    list, and an integer beyond 64 bits, is "other". The rest have their Python type's name.
    """
    if type(value) is int and abs(value) > _MAX_EXACT_FLOAT:
        return "long int" if abs(value) < _INT64_LIMIT else "other"
    if isinstance(value, list):
        is_text = all(isinstance(item, str) and item == escape_surrogates(item) for item in value)
        return "list of str" if is_text else "other"
    return type(value).__name__


def _restore_type(text: pl.Expr, type_names: set[str]) -> pl.Expr:
    """Convert a column to the one type that holds all its values exactly, or leave it as text.

    `type_names` has the `_get_type_name` results of its values. An empty string becomes null.
    """
    value = text.replace("", None)
    if type_names and type_names <= {"int", "long int"}:
        return value.cast(pl.Int64)
    if type_names and type_names <= {"int", "float"}:
        return value.cast(pl.Float64)
    if type_names == {"bool"}:
        return value == "true"
    if type_names == {"list of str"}:
        return value.str.json_decode(pl.List(pl.String))
    return value
