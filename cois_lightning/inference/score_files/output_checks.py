"""The checks and the lock that keep `cois predict` from overwriting another job's output."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cois_lightning.errors import UserError
from cois_lightning.inference.score_files.metadata import get_sidecar_path
from cois_lightning.storage.table_suffixes import JSON_LINES_SUFFIXES, PARQUET_SUFFIXES


def check_output_suffix(path: Path, option: str) -> None:
    """Check that an output path names a format that can be written.

    Args:
        path: The output file.
        option: The command-line option that gave `path`, for the error message.

    Raises:
        UserError: If the suffix is not that of CSV, JSON Lines or Parquet.
    """
    if path.suffix.lower() not in (".csv", *JSON_LINES_SUFFIXES, *PARQUET_SUFFIXES):
        raise UserError(f"{option} {path} must end in .csv, .jsonl or .parquet.")


@contextmanager
def lock_output_file(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on a scores file for the duration of the context.

    Args:
        path: The scores file. Its directory is created if it is missing.

    Raises:
        UserError: If another job holds the lock, or an `OSError` occurs in the context.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(get_sidecar_path(path, "lock"), timeout=0):
            yield
    except Timeout as error:
        raise UserError(f"Another job is writing {path}. Give each its own output file.") from error
    except OSError as error:
        raise UserError(f"Can't write {path}: {error.strerror}.") from error


def check_same_job(path: Path, stored: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Check that the current job may resume or replace an existing scores file.

    Args:
        path: The scores file.
        stored: Its sidecar metadata.
        current: The metadata of the current job.

    Raises:
        UserError: If the model, the shard or the input table differs.
    """
    if stored["model"] != current["model"]:
        raise UserError(f"{path} holds another model's scores. Name another output file.")
    if stored.get("shard") != current.get("shard"):
        raise UserError(f"{path} holds the scores of another shard. Name another output file.")
    # Compared by file name, since the project may have been copied or moved.
    if Path(stored.get("table", "")).name != Path(current.get("table", "")).name:
        raise UserError(f"{path} holds the scores of another table. Name another output file.")


def make_unmanaged_file_error(path: Path) -> UserError:
    """Create the error for an output file that `cois predict` did not write, or that was edited.

    Args:
        path: The existing file.

    Returns:
        The error to raise.
    """
    return UserError(f"{path} exists, and isn't as cois predict left it. Name another output file.")
