"""Resolve each row of a table or a data frame to its image files."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from cois_lightning.data.labels.column_detection import is_common_column_name
from cois_lightning.data.resolver.column_names import is_id_column_name, is_image_column_name
from cois_lightning.data.resolver.file_index import NUMBERED_STEM, FileIndex
from cois_lightning.data.resolver.image_column import (
    SAMPLE_SIZE,
    ColumnSource,
    select_image_column,
)
from cois_lightning.data.resolver.references import is_file_name, parse_path
from cois_lightning.data.resolver.resolution import Resolution, resolve_cells
from cois_lightning.data.resolver.rules import Matcher, Rule
from cois_lightning.errors import UserError
from cois_lightning.storage.cell_text import normalize_column_name
from cois_lightning.storage.table_reader import read_table
from cois_lightning.storage.table_reader.layout import HeaderHints
from cois_lightning.storage.table_reader.table import Table

log = logging.getLogger(__name__)

_MAX_ID_LENGTH = 1000


@dataclass(frozen=True)
class ResolvedColumn:
    """The image column of a table, and the files of each row.

    Attributes:
        indices: The column's index, or several if the user listed several columns.
        name: The names of those columns, separated by commas.
        resolution: The files of each row.
    """

    indices: list[int]
    name: str
    resolution: Resolution


def read_image_table(
    path: Path,
    matcher: Matcher | None,
    image_column: str | None,
    encoding: str | None,
    has_labels: bool,
) -> Table:
    """Read a table whose rows refer to images, and log how it was read.

    Args:
        path: The table's file.
        matcher: Tells data rows from a title or a header, by the files that they name.
        image_column: The column that the user named, if any.
        encoding: The encoding of a text file that is not Unicode.
        has_labels: Whether it must have labels beside its images, and so several columns.

    Returns:
        The table, with at least one row.

    Raises:
        UserError: If the file is unreadable or has no rows.
    """
    requested = normalize_column_name(image_column or "").split(",")

    def score_header(names: list[str]) -> int:
        """Score how much a row of normalized `names` resembles the header."""
        score = sum(
            is_image_column_name(name) or is_id_column_name(name) or is_common_column_name(name)
            for name in names
        )
        if any(name in requested for name in names if name and not name.isdecimal()):
            score += HeaderHints.DECISIVE_SCORE
        return score

    def is_file_id(cell: str) -> bool:
        """Return whether `cell` matches any file, even ambiguously."""
        text = cell.strip()
        if matcher is None or not 0 < len(text) < _MAX_ID_LENGTH:
            return False
        match = matcher.match(text)
        return bool(match.paths) or match.is_ambiguous

    expected = f"a column of images, such as {image_column or 'image'}"
    min_column_count = 2 if has_labels else 1
    hints = HeaderHints(expected, score_header, is_file_name, is_file_id, min_column_count)
    table = read_table(path, hints, encoding, prefer_unicode=has_labels)
    if not table.row_count:
        raise UserError(f"{path} has no rows.")
    log.info("%s: %s.", path.name, table.description)
    return table


def make_column_source(table: Table) -> ColumnSource:
    """Adapt a table for `select_image_column`.

    Args:
        table: The table.

    Returns:
        Its header, and a function that samples its columns.
    """

    def read_sample(index: int) -> list[str]:
        """Return a deterministic sample of the non-empty cells of the column at `index`."""
        cell = pl.col(str(index))
        non_empty = table.cells.select(cell).filter(cell != "")
        # By hash, since a fixed stride may coincide with a periodic pattern in the rows.
        stride = max(1, table.row_count // SAMPLE_SIZE)
        is_sampled = pl.col("index").hash() % stride == 0
        sampled = non_empty.with_row_index().filter(is_sampled).select(cell)
        cells = sampled.collect(engine="streaming").to_series()
        if stride > 1 and len(cells) < SAMPLE_SIZE // 10:
            cells = non_empty.head(SAMPLE_SIZE).collect(engine="streaming").to_series()
        return cells.to_list()

    return ColumnSource(str(table.path), table.columns, read_sample)


def resolve_table(
    table: Table, matcher: Matcher, image_column: str | None, option: str
) -> ResolvedColumn:
    """Select a table's image column and resolve its cells to files.

    Args:
        table: The table.
        matcher: Matches references to files.
        image_column: The name of the image column, or several separated by commas. None detects it.
        option: The flag or key by which the user sets `image_column`, for messages.

    Returns:
        The column, and the files of each row.

    Raises:
        UserError: If `image_column` does not exist, or detection finds no single best column.
    """

    def read_column(index: int) -> pl.Series:
        """Return the cells of the column at `index`."""
        return table.read_columns([index]).to_series()

    return resolve_source(make_column_source(table), read_column, matcher, image_column, option)


def resolve_source(
    source: ColumnSource,
    read_column: Callable[[int], pl.Series],
    matcher: Matcher,
    image_column: str | None,
    option: str,
) -> ResolvedColumn:
    """Select the image column of any tabular source and resolve its cells to files.

    Args:
        source: The header and the samples of the columns.
        read_column: Maps a column index to all of its cells, as text.
        matcher: Matches references to files.
        image_column: The name of the image column, or several separated by commas. None detects it.
        option: The flag or key by which the user sets `image_column`, for messages.

    Returns:
        The column, and the files of each row.

    Raises:
        UserError: If `image_column` does not exist, or detection finds no single best column.
    """
    if image_column:
        indices = source.get_indices(image_column)
        resolution = resolve_cells([read_column(index) for index in indices], matcher)
    else:
        candidates = select_image_column(source, matcher, option)
        resolutions = {index: resolve_cells([read_column(index)], matcher) for index in candidates}
        indices = [_find_superset_column(source, resolutions, option)]
        resolution = resolutions[indices[0]]
    if {"num", "extension"} <= set(source.names):
        resolution = _select_numbered_files(resolution, read_column(source.names.index("num")))
    name = ", ".join(source.names[index] for index in indices)
    return ResolvedColumn(indices, name, resolution)


def make_matcher(root: Path, table_path: Path | None = None) -> Matcher:
    """Create a matcher for the images and videos below a directory.

    Args:
        root: The image root.
        table_path: The table's file, whose directory its paths may be relative to.

    Returns:
        A matcher that lists `root` only when a reference is not an exact path.
    """
    return Matcher(FileIndex(root), table_path.parent if table_path else None)


def _find_superset_column(
    source: ColumnSource, resolutions: dict[int, Resolution], option: str
) -> int:
    """Return the index of the column that has, in every row, all the files of the other columns.

    Raises:
        UserError: If no column of `resolutions` does. The message names `option`.
    """
    paths = {index: resolution.rows["paths"] for index, resolution in resolutions.items()}
    best = max(paths, key=lambda index: paths[index].list.len().sum())
    for index, other_paths in paths.items():
        if index != best and other_paths.list.set_difference(paths[best]).list.len().sum():
            raise make_choice_error(source, list(paths), option)
    return best


def make_choice_error(source: ColumnSource, indices: list[int], option: str) -> UserError:
    """Create the error for several columns that could each be the image column.

    Args:
        source: The table.
        indices: The indices of those columns.
        option: The flag or key by which the user can choose one.

    Returns:
        The error, for the caller to raise.
    """
    names = [source.names[index] for index in indices]
    return UserError(
        f"{source.title} has the columns {' and '.join(names)}, which name different images. "
        f"Choose one with {option} or, if each holds some of a post's images, list them with "
        "commas."
    )


def _select_numbered_files(resolution: Resolution, numbers: pl.Series) -> Resolution:
    """Retain, of the files that a row matches by post id, the one with the row's number.

    gallery-dl writes a row for each file, with the post's id and the file's number in `num`.
    """

    def has_number(path: str, number: str) -> bool:
        """Return whether the stem of `path` ends in `number`, or either has no number."""
        match = NUMBERED_STEM.fullmatch(parse_path(path).stem)
        return match is None or not number.isdecimal() or int(match[3]) == int(number)

    rows = resolution.rows
    selected_paths = [
        [path for path in paths if rule != Rule.POST_ID or has_number(path, number)]
        for paths, rule, number in zip(rows["paths"].to_list(), rows["rule"], numbers, strict=True)
    ]
    rows = rows.with_columns(paths=pl.Series(selected_paths, dtype=pl.List(pl.String)))
    has_no_file = pl.col("rule").is_not_null() & (pl.col("paths").list.len() == 0)
    message = pl.lit("The post's file with the number in the column num is missing.")
    return Resolution(
        rows.with_columns(
            rule=pl.when(~has_no_file).then("rule"),
            error=pl.when(has_no_file).then(message).otherwise("error"),
        )
    )
