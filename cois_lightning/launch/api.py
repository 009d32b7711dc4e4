"""`cois_lightning.train`, the Python equivalent of `cois train +experiment=best data=table`."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from cois_lightning.launch.hydra_main import run_train_command as run_hydra_main
from cois_lightning.launch.overrides import quote_override_value
from cois_lightning.storage.atomic import write_cache_entry
from cois_lightning.storage.csv_writer import format_csv
from cois_lightning.storage.digests import compute_digest
from cois_lightning.storage.paths import get_cache_root

if TYPE_CHECKING:
    from cois_lightning.inference.predictor import Predictor

_FILE_NAME_DIGEST_LENGTH = 24


class DataFrameLike(Protocol):
    """A pandas or Polars DataFrame, typed without importing either library."""

    @property
    def columns(self) -> Iterable[object]:
        """The column names."""


def train(
    labels: str | os.PathLike[str] | DataFrameLike,
    *overrides: str,
    out: str | Path,
    root: str | Path | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    experiment: str = "best",
) -> "Predictor":  # noqa: UP037 - unquoted, inspect.signature would fail on it
    """Train and test a model on a table of labeled images, and return it.

    A repeated call with the same arguments resumes an interrupted run, or loads a finished one.

    This function is not thread-safe. Hydra keeps global state and reads `sys.argv`, which is
    replaced during the call. Training also seeds torch's global generator, and configures the
    `cois_lightning` logger, warning filters, the garbage collector and the allocator for the rest
    of the process. To train concurrently, use separate processes with different values of `out`.

    Args:
        labels: The path of a CSV, TSV, Excel, JSON Lines or Parquet file, or a pandas or Polars
            DataFrame. It has a column of image paths and a column of labels.
        *overrides: Hydra overrides, as `cois train` takes them, such as `"split=holdout"`.
        out: The run directory, which receives the model, metrics, predictions and report.
        root: The directory that the image paths are relative to. The default is the directory of
            the `labels` file or, for a DataFrame, the working directory.
        image_column: The name of the column of image paths. By default it is inferred.
        label_column: The name of the column of labels, or one name per rater, separated by
            commas. By default it is inferred.
        experiment: The preset configuration: the name of a file in `conf/experiment/`.

    Returns:
        The trained model, as `cois_lightning.load(out)` returns it. If there are `overrides`,
            which may name your own classes, it is loaded with `trust=True`.

    Raises:
        UserError: If an argument or the table is invalid, or `out` holds a different run.

    Examples:
        ```python
        model = train("labels.csv", root="photos", label_column="mood", out="study")
        predictions = model.predict(["new.jpg"])
        ```
    """
    from cois_lightning.inference.loading import load

    if hasattr(labels, "columns"):
        labels = _save_dataframe(labels)
        root = root or Path.cwd()
    data_options = {
        "labels": labels,
        "root": root,
        "image_column": image_column,
        "label_column": label_column,
    }
    arguments = [f"+experiment={experiment}", "data=table"]
    for name, value in data_options.items():
        if value is not None:
            text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
            arguments.append(f"data.{name}={quote_override_value(text)}")
    arguments += [*overrides, f"out={quote_override_value(str(out))}"]

    original_argv = sys.argv[:]
    try:
        run_hydra_main(arguments)
    finally:
        sys.argv[:] = original_argv
    return load(out, trust=bool(overrides))


def _save_dataframe(native_frame: object) -> Path:
    """Write a DataFrame to the cache as CSV, and return the path.

    The file is named by a digest of its content, so that a repeated call has the same settings.
    """
    from cois_lightning.storage.dataframe_cells import format_cell, wrap_dataframe

    frame = wrap_dataframe(native_frame)
    rows = ([format_cell(value) for value in row] for row in frame.iter_rows())
    text = format_csv([frame.columns, *rows])
    path = get_cache_root() / "tables" / f"{compute_digest(text)[:_FILE_NAME_DIGEST_LENGTH]}.csv"
    with write_cache_entry(path) as temp_path:
        temp_path.write_bytes(text.encode())
    return path
