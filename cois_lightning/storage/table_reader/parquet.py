"""Read a Parquet file."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from cois_lightning.errors import UserError
from cois_lightning.storage.table_reader.table import LINE_COLUMN, Table


def read_parquet(path: Path) -> Table:
    """Open a Parquet file lazily. Struct fields become columns with dotted names.

    Args:
        path: The file.

    Returns:
        The table, with typed columns. Its line numbers are 1-based row numbers.

    Raises:
        UserError: If the file is not valid Parquet, or has nested binary data.
    """
    try:
        typed = pl.scan_parquet(path.absolute(), glob=False, hive_partitioning=False)
        fields = [
            field
            for index, (name, dtype) in enumerate(typed.collect_schema().items())
            for field in _flatten_struct(name, pl.nth(index), dtype)
        ]
        row_count = typed.select(pl.len()).collect().item()
    except pl.exceptions.PolarsError as error:
        raise UserError(f"Can't read {path} as Parquet: {error}.") from error
    for name, dtype in typed.collect_schema().items():
        if dtype.is_nested() and "Binary" in str(dtype):
            raise UserError(
                f"{path} is a Parquet file with binary data, such as images embedded in its column "
                f"{name}. Drop that column, and list the paths of image files in another."
            )
    cells = typed.select(
        _format_column(column, dtype).fill_null("").alias(str(index))
        for index, (_, column, dtype) in enumerate(fields)
    )
    cells = cells.with_row_index(LINE_COLUMN, offset=1)
    return Table(path, [name for name, _, _ in fields], cells, row_count, "Parquet", typed=typed)


def _flatten_struct(
    name: str, column: pl.Expr, dtype: pl.DataType
) -> Iterator[tuple[str, pl.Expr, pl.DataType]]:
    """Yield the dotted name, expression and type of each leaf field of a column."""
    if not isinstance(dtype, pl.Struct):
        yield name, column, dtype
        return
    for index, field in enumerate(dtype.fields):
        field_name = f"{name}.{field.name}"
        yield from _flatten_struct(field_name, column.struct[index], field.dtype)  # type: ignore[arg-type]


def _format_column(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Convert a column to text: nested values to JSON, and binary values to hexadecimal."""
    if dtype.is_nested():
        wrapped = pl.struct(value=column).struct.json_encode()
        text = wrapped.str.strip_prefix('{"value":').str.strip_suffix("}")
        return pl.when(column.is_not_null()).then(text)
    if dtype == pl.Binary:
        return column.bin.encode("hex")
    if dtype == pl.Duration:
        return column.dt.to_string()
    return column.cast(pl.String)
