"""The names of the output columns in a scores file."""

from collections.abc import Iterable
from typing import Any

from cois_lightning.storage.cell_text import normalize_column_name

type Row = dict[str, Any]
"""Values by column name."""

COLUMN_PREFIX = "cois_"
"""Prepended to an output column whose name the user's table already has."""

VIDEO_COLUMNS = ("frames", "score_low", "low_at", "score_high", "high_at")
"""The additional columns of a job that has a video or an animation."""


def prefix_conflicting_columns(
    user_columns: Iterable[object], output_columns: Iterable[str]
) -> dict[str, str]:
    """Choose names for the output columns that differ from the user's in any letter case.

    Args:
        user_columns: The column names of the user's table.
        output_columns: The names of the columns to append.

    Returns:
        For each output column, its name with as many `COLUMN_PREFIX` as make it distinct.
    """
    reserved_names = {normalize_column_name(str(name)) for name in user_columns}
    new_names = {}
    for name in output_columns:
        new_name = name
        while normalize_column_name(new_name) in reserved_names:
            new_name = COLUMN_PREFIX + new_name
        new_names[name] = new_name
    return new_names
