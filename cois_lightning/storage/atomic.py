"""Write files and directories atomically, so that no reader sees a partial result."""

import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cois_lightning.storage.cache_access import (
    is_cache_path,
    make_private_directory,
    restrict_to_owner,
)
from cois_lightning.storage.paths import resolve_cache_root

_TEMP_NAME_LENGTH = 12  # hexadecimal digits
_RENAME_RETRY_DELAYS_SECONDS = (0.01, 0.1, 0.5)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Write a file or directory at a temporary path, and rename it to `path` on success.

    If the block raises, the temporary path is removed and `path` is unchanged. A cache entry is
    accessible to its owner alone. Any other path follows the umask.

    Args:
        path: The destination. Its missing parent directories are created.

    Yields:
        A path in the directory of `path`, at which the block must create the file or directory.
    """
    cache_root = resolve_cache_root()
    is_private = is_cache_path(cache_root, path)
    if is_private:
        make_private_directory(cache_root, path.parent)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".{uuid.uuid4().hex[:_TEMP_NAME_LENGTH]}.partial")
    try:
        yield temp_path
        if is_private:
            restrict_to_owner(temp_path)
        _rename_with_retries(temp_path, path)
    except BaseException as error:
        if isinstance(error, OSError) and error.errno and not error.filename:
            error.filename = str(path)  # The error of a failed write has no file name.
        remove_path(temp_path)
        raise


@contextmanager
def write_cache_entry(path: Path) -> Iterator[Path]:
    """Write a cache entry atomically, although another process may write the same entry.

    If the final rename fails and `path` exists, the other process's entry is used. That process
    may already be reading it.

    Args:
        path: The cache entry, a file or a directory.

    Yields:
        A temporary path, as `write_atomically` does.
    """
    is_written = False
    try:
        with write_atomically(path) as temp_path:
            yield temp_path
            is_written = True
    except OSError:
        if not (is_written and path.exists()):
            raise


def remove_partial_writes(directory: Path) -> None:
    """Remove the temporary paths of atomic writes that a killed process left behind.

    Args:
        directory: The directory to clean, not recursively. No other process may be writing to it.
    """
    for path in list(directory.glob(f".{'[0-9a-f]' * _TEMP_NAME_LENGTH}.partial")):
        remove_path(path)


def remove_path(path: Path) -> None:
    """Remove a file, a symbolic link or a directory tree.

    Args:
        path: The path to remove. It need not exist.
    """
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _rename_with_retries(source: Path, destination: Path) -> None:
    """Replace `destination` with `source`, retrying after a `PermissionError`."""
    # On Windows a rename fails while a reader, such as a virus scanner, has either file open.
    for delay_seconds in _RENAME_RETRY_DELAYS_SECONDS:
        try:
            source.replace(destination)
            return
        except PermissionError:
            time.sleep(delay_seconds)
    source.replace(destination)
