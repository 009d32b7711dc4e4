"""Choose the column that refers to the images, from its name and from what its cells match."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from cois_lightning.data.resolver.column_names import (
    is_account_column_name,
    is_id_column_name,
    is_image_column_name,
    is_preview_column_name,
)
from cois_lightning.data.resolver.references import is_file_name, split_cell
from cois_lightning.data.resolver.resolution import resolve_cells
from cois_lightning.data.resolver.rules import Matcher
from cois_lightning.errors import UserError, format_truncated_list, make_unknown_choice_error
from cois_lightning.storage.cell_text import normalize_column_name, unescape_formula

log = logging.getLogger(__name__)

SAMPLE_SIZE = 500
"""The number of cells of each column that are examined."""

_MAX_LISTED_COLUMNS = 30
_MISSING_VALUE = re.compile(r"(?i)|\[\]|-|n/?a|nan|null|none")
_SHORT_NUMBER = re.compile(r"\d{1,7}([.,]0+)?")
_FLAG = re.compile(r"(?i)[01]([.,]0+)?|true|false|yes|no")


@dataclass(frozen=True)
class ColumnSource:
    """The header of a table or a data frame, and access to samples of its columns.

    Attributes:
        title: The table's name in messages.
        names: The column names.
        read_sample: Maps a column index to about `SAMPLE_SIZE` non-empty cells, spread over
            all rows.
    """

    title: str
    names: Sequence[str]
    read_sample: Callable[[int], list[str]]

    def get_indices(self, requested: str) -> list[int]:
        """Look up the columns that the user names, ignoring letter case and separators.

        Args:
            requested: One column name, or several separated by commas.

        Returns:
            The index of each column.

        Raises:
            UserError: If a name matches no column, or several.
        """
        normalized = [normalize_column_name(unescape_formula(name)) for name in self.names]
        requested_names = [requested]
        if normalize_column_name(requested) not in normalized:
            requested_names = requested.split(",")
        indices = []
        for name in requested_names:
            target = normalize_column_name(name)
            matches = [index for index, candidate in enumerate(normalized) if candidate == target]
            if len(matches) > 1:
                matches = [index for index in matches if self.names[index] == name] or matches
            if not matches:
                error = make_unknown_choice_error("column", name, filter(None, self.names))
                raise UserError(f"{self.title}: {error}")
            if len(matches) > 1:
                raise UserError(f"{self.title} has two columns named '{name}'.")
            indices += matches
        return indices


class _ColumnEvidence:
    """The evidence that one column refers to the images."""

    def __init__(self, source: ColumnSource, index: int, matcher: Matcher | None) -> None:
        self.index = index
        self.name = source.names[index]
        self._matcher = matcher
        cells = (cell.strip() for cell in source.read_sample(index))
        self.cells = [cell for cell in cells if not _MISSING_VALUE.fullmatch(cell)]

    @cached_property
    def has_file_names(self) -> bool:
        """Whether most cells consist of file names, unlike text that mentions one."""
        if 2 * sum(map(is_file_name, self.cells)) <= len(self.cells):
            return False
        references = [reference for cell in self.cells for reference in split_cell(cell)]
        return 2 * sum(map(is_file_name, references)) > len(references)

    @cached_property
    def has_short_numbers(self) -> bool:
        """Whether the cells are numbers so short that files may match them by coincidence."""
        if any(map(is_file_name, self.cells)):
            return False
        last_components = (cell.rpartition("/")[2] for cell in self.cells)
        short_count = sum(1 for component in last_components if _SHORT_NUMBER.fullmatch(component))
        return 2 * short_count > len(self.cells)

    @property
    def is_flag_or_count(self) -> bool:
        """Whether the cells are booleans or image counts, as in `has_image` or `n_photos`."""
        if len(self.cells) > len(set(self.cells)) and all(map(_FLAG.fullmatch, self.cells)):
            return True
        is_plural = self.name.strip().casefold().endswith(("images", "photos", "pictures", "files"))
        return is_plural and all(re.fullmatch(r"\d\d?(\.0)?", cell) for cell in self.cells)

    @cached_property
    def matched_fraction(self) -> float:
        """The fraction of cells that match any file. Without files, all cells count."""
        if self._matcher is None:
            return 1.0
        rows = resolve_cells([pl.Series(self.cells, dtype=pl.String)], self._matcher).rows
        matched = rows.filter(pl.col("rule").is_not_null() | pl.col("is_ambiguous"))
        return matched.height / len(self.cells)


def select_image_column(source: ColumnSource, matcher: Matcher | None, option: str) -> list[int]:
    """Select the columns that have the best evidence of referring to the images.

    Args:
        source: The table.
        matcher: Matches cells to files, or None where there are no files to consult.
        option: The flag or key by which the user can name the column, for messages.

    Returns:
        The indices of the best candidates, of which there may be several.

    Raises:
        UserError: If no column has any evidence, or the table has one column per image.
    """
    columns = [_ColumnEvidence(source, index, matcher) for index in range(len(source.names))]
    _check_not_survey(source, columns)
    usable = [column for column in columns if column.cells and not column.is_flag_or_count]
    if len(source.names) > 1:
        usable = [column for column in usable if not is_account_column_name(column.name)]
    with_image_name = [column for column in usable if is_image_column_name(column.name)]
    with_file_names = [column for column in usable if column.has_file_names]
    with_id_name = [column for column in usable if is_id_column_name(column.name)]

    # The first tier in which any cell matches a file wins.
    strong_tiers = [
        [column for column in with_image_name if not column.has_short_numbers],
        [column for column in with_file_names if not is_preview_column_name(column.name)],
    ]
    tiers = list(strong_tiers)
    if matcher is not None:
        tiers.append([column for column in with_id_name if not column.has_short_numbers])
    tiers.append(with_file_names)
    # Short numbers match by coincidence, so they count only if no column names files.
    if not any(strong_tiers) and not with_file_names:
        tiers += [with_image_name, with_id_name]
    for tier in tiers:
        matched = [column for column in tier if column.matched_fraction > 0]
        if matched:
            _warn_about_unused_columns(source, matched, with_file_names, option)
            return [column.index for column in matched]

    # Without any hint from names, accept a column of which most cells match a file.
    if not (with_image_name or with_file_names) and matcher is not None:
        others = [column for column in usable if column.index == 0 or not column.has_short_numbers]
        matched = [column for column in others if column.matched_fraction > 0.5]
        if matched:
            return [column.index for column in matched]

    # Nothing matches. Resolving the only plausible column will tell the user why.
    empty = [column for column in columns if not column.cells and is_image_column_name(column.name)]
    for tier in (*strong_tiers, with_file_names, with_image_name, with_id_name, empty):
        if len(tier) == 1:
            return [tier[0].index]
    names = format_truncated_list(filter(None, source.names), _MAX_LISTED_COLUMNS)
    raise UserError(
        f"No column of {source.title} clearly refers to images that exist. It has {names}. "
        f"Check the images' root, or choose with {option}."
    )


def _warn_about_unused_columns(
    source: ColumnSource,
    selected: list[_ColumnEvidence],
    with_file_names: list[_ColumnEvidence],
    option: str,
) -> None:
    """Warn if a column that is not among `selected` also names existing files."""
    others = [
        column.name
        for column in with_file_names
        if column not in selected and column.matched_fraction
    ]
    if others:
        log.warning(
            "%s: the columns %s name images too, and are not used. %s can list several.",
            source.title,
            format_truncated_list(others),
            option,
        )


def _check_not_survey(source: ColumnSource, columns: list[_ColumnEvidence]) -> None:
    """Raise `UserError` if the images are named in the header, and not in the rows."""
    if any(column.has_file_names for column in columns):
        return
    headings = [[column.name, *column.cells[:1]] for column in columns]
    if sum(any(map(is_file_name, heading)) for heading in headings) > 1:
        raise UserError(
            f"{source.title} looks like a survey with a column for each image. COIS needs a row "
            "for each image: transpose it, or reshape it to the columns image, rater and label."
        )
