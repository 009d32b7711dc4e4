"""Convert the cells of a pandas or Polars DataFrame to the text that a table file would hold."""

import os
from datetime import date, time, timedelta
from numbers import Number
from typing import Any

import narwhals as nw
import numpy as np

from cois_lightning.errors import UserError
from cois_lightning.storage.table_reader.json_records import format_value


def wrap_dataframe(native_frame: Any) -> nw.DataFrame[Any]:
    """Wrap a DataFrame in Narwhals, the interface that pandas and Polars share.

    Args:
        native_frame: A pandas or Polars DataFrame.

    Returns:
        The wrapped frame.

    Raises:
        UserError: If `native_frame` is another type, or has duplicate column names.
    """
    try:
        return nw.from_native(native_frame, eager_only=True)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"Expected a pandas or Polars DataFrame with distinct columns: {error}"
        ) from error


def format_cell(value: Any) -> str | None:
    """Convert a cell of a DataFrame to text.

    Args:
        value: The cell.

    Returns:
        The text, which is "" for a missing value and JSON for a list or dictionary. None if
        `value` has no text form and so may be an image.
    """
    if isinstance(value, str | os.PathLike):
        return format_value(os.fspath(value))
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return ""
    if isinstance(value, Number | np.bool_ | date | time | timedelta):
        is_nan = value != value
        return "" if is_nan else str(value)
    if isinstance(value, np.ndarray) and value.ndim == 1:
        value = value.tolist()
    return format_value(value) if isinstance(value, list | tuple | dict) else None
