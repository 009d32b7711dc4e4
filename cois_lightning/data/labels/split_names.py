"""Recognize a split that the user supplies, in a table's column or in directory names."""

import re
from collections.abc import Collection

from cois_lightning.data.labels.column_detection import SPLIT_COLUMN_NAMES
from cois_lightning.errors import UserError, format_truncated_list
from cois_lightning.storage.cell_text import is_column_named
from cois_lightning.storage.records import Records

_SPLITS_BY_SYNONYM = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_NAME_LENGTH_LIMIT = 30
_SPLIT_NAME = re.compile(r"(?:seg[\W_])?([a-z]+?)[\W_]*(?:set|data(?:set)?|images|imgs|split|\d+)?")


def parse_split_name(name: str) -> str:
    """Return "train", "val" or "test" for a `name` such as Training_set, and otherwise ""."""
    match = _SPLIT_NAME.fullmatch(name.casefold()) if len(name) < _NAME_LENGTH_LIMIT else None
    return _SPLITS_BY_SYNONYM.get(match[1], "") if match else ""


def find_split_column(records: Records) -> str | None:
    """Find the column that assigns rows to splits, by its name or else by its cells.

    Args:
        records: The table.

    Returns:
        The column, or None. It may have a name such as `set` and yet hold no split names.

    Raises:
        UserError: If several columns hold split names and none has a conventional name.
    """
    columns_with_splits = []
    for column in records.columns:
        cells = {row[column] for row in records.rows.values()} - {""}
        splits = set(map(parse_split_name, cells))
        if is_column_named(column.rpartition(".")[2], SPLIT_COLUMN_NAMES) and splits - {""}:
            return column
        if {"train"} < splits and "" not in splits:
            columns_with_splits.append(column)
    if len(columns_with_splits) > 1:
        raise UserError(
            f"{records.path} has a split in each of the columns "
            f"{format_truncated_list(columns_with_splits)}. Name the one to use `split`."
        )
    if columns_with_splits:
        return columns_with_splits[0]
    return next(
        (name for name in records.columns if is_column_named(name, SPLIT_COLUMN_NAMES)), None
    )


def find_directory_splits(images: Collection[str]) -> dict[str, str]:
    """Infer splits from directories such as `train` and `test` in the images' paths.

    Args:
        images: Relative POSIX paths.

    Returns:
        The split of each image, by its innermost such directory. Empty if any image has none.
    """
    splits = {}
    for image in images:
        directory_splits = map(parse_split_name, reversed(image.split("/")[:-1]))
        split = next(filter(None, directory_splits), "")
        if not split:
            return {}
        splits[image] = split
    return splits
