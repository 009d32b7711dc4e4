"""Read the table in an Excel or OpenDocument workbook."""

from itertools import batched
from pathlib import Path

from cois_lightning.errors import UserError, format_truncated_list
from cois_lightning.storage.table_reader.delimited import fit_row
from cois_lightning.storage.table_reader.layout import (
    SAMPLE_ROW_COUNT,
    Header,
    HeaderHints,
    Row,
    find_header,
)
from cois_lightning.storage.table_reader.table import CellBuffer, Table, get_batch_size

_MAX_EXACT_INTEGER = 2**53


def read_workbook(path: Path, hints: HeaderHints) -> Table:
    """Read the visible sheet that best fits `hints`.

    Args:
        path: The workbook.
        hints: How to recognize the header and the data rows.

    Returns:
        The sheet's table. Its line numbers are the sheet's row numbers.

    Raises:
        UserError: If the workbook is unreadable, or if no sheet fits, or several fit equally.
    """
    sheets = _read_sheets(path)
    headers = {name: find_header(rows[:SAMPLE_ROW_COUNT], hints) for name, rows in sheets.items()}
    rankings = {
        name: _rank_sheet(sheets[name], header, hints) for name, header in headers.items() if header
    }
    if not rankings:
        raise hints.make_error(path)
    best_ranking = max(rankings.values())
    sheet_names = [name for name, ranking in rankings.items() if ranking == best_ranking]
    if len(sheet_names) > 1:
        raise UserError(
            f"{path} has such a table on sheets {format_truncated_list(sheet_names)}. Keep one."
        )
    sheet_name = sheet_names[0]
    header = headers[sheet_name]
    assert header
    column_count = len(header.names)
    first_row = header.first_data_index
    numbered_rows = enumerate(sheets[sheet_name][first_row:], start=first_row + 1)
    buffer = CellBuffer()
    for batch in batched(numbered_rows, get_batch_size(column_count), strict=False):
        rows = [fit_row(path, line_number, row, column_count) for line_number, row in batch]
        buffer.append_columns([line_number for line_number, _ in batch], zip(*rows, strict=True))
    cells = buffer.scan(column_count)
    description = f"workbook, sheet '{sheet_name}'"
    return Table(path, header.names, cells, buffer.row_count, description, buffer=buffer)


def _rank_sheet(rows: list[Row], header: Header, hints: HeaderHints) -> tuple[bool, bool, int]:
    """Return a sort key that is greatest for the sheet most likely to hold the table.

    Its elements are whether the sheet has data rows, whether they refer to files, and the header's
    score in multiples of `HeaderHints.DECISIVE_SCORE`.
    """
    data_rows = rows[header.first_data_index :][:SAMPLE_ROW_COUNT]
    references_files = any(map(hints.has_file_name, data_rows)) or any(
        map(hints.has_file_id, data_rows)
    )
    has_data = any(map(any, data_rows))
    return has_data, references_files, header.score // HeaderHints.DECISIVE_SCORE


def _read_sheets(path: Path) -> dict[str, list[Row]]:
    """Return each visible sheet's rows. A cell that is merged down a column counts in each row."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    sheets = {}
    supports_merged_cells = path.suffix.lower() != ".ods"
    try:
        workbook = CalamineWorkbook.from_path(path)
        for metadata in workbook.sheets_metadata:
            if metadata.visible != SheetVisibleEnum.Visible:
                continue
            sheet = workbook.get_sheet_by_name(
                metadata.name, load_merged_cells=supports_merged_cells
            )
            rows = [list(map(_format_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
            for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
                for row in rows[top + 1 : bottom + 1]:
                    row[left : left + 1] = rows[top][left : left + 1]
            sheets[metadata.name] = rows
    except (OSError, CalamineError) as error:
        raise UserError(f"Can't read {path} as a workbook: {error}.") from error
    return sheets


def _format_cell(value: object) -> str:
    """Convert a cell to text, without a decimal point for an integer.

    A workbook stores integers as floats. One that may have lost digits keeps its float notation.
    """
    if isinstance(value, float) and value.is_integer() and abs(value) <= _MAX_EXACT_INTEGER:
        return str(int(value))
    return str(value)
