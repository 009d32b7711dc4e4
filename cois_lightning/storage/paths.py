"""The locations of the datasets and of the cache."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from difflib import get_close_matches
from pathlib import Path

import platformdirs

from cois_lightning.errors import UserError
from cois_lightning.storage.cache_access import restrict_existing_cache

_MIN_NAME_SIMILARITY = 0.8
_cache_root_override: ContextVar[str] = ContextVar("cache_root_override", default="")


def expand_user(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~` to a home directory.

    Args:
        path: A path from the user.

    Returns:
        The expanded path. A name such as `~1.jpg`, for which `Path.expanduser` raises, is
        unchanged.
    """
    return Path(os.path.expanduser(path))  # noqa: PTH111


def get_data_root() -> Path:
    """Return the directory of datasets: `COIS_DATA`, or the platform's user data directory."""
    return expand_user(os.environ.get("COIS_DATA") or platformdirs.user_data_dir("cois"))


def get_cache_root() -> Path:
    """Return the cache root, after making private any entries that other users can read."""
    root = resolve_cache_root()
    restrict_existing_cache(root)
    return root


def resolve_cache_root() -> Path:
    """Return the path of the cache root without accessing the file system.

    Returns:
        The first that is set of the argument of `override_cache_root`, `COIS_CACHE` and the
        platform's user cache directory.
    """
    return expand_user(
        _cache_root_override.get()
        or os.environ.get("COIS_CACHE")
        or platformdirs.user_cache_dir("cois")
    )


@contextmanager
def override_cache_root(directory: str | Path) -> Iterator[None]:
    """Use another cache root inside a `with` block, in the current context only.

    Args:
        directory: The cache root, which takes precedence over `COIS_CACHE`.
    """
    token = _cache_root_override.set(str(directory))
    try:
        yield
    finally:
        _cache_root_override.reset(token)


def suggest_similar_path(path: Path) -> str:
    """Suggest a correction for a path that doesn't exist.

    Args:
        path: A path from the user.

    Returns:
        A question that names the most similar entry of its parent directory, with a leading space,
        or "" if there is none.
    """
    with suppress(OSError):
        names = [entry.name for entry in path.parent.iterdir() if entry.name != path.name]
        if close_matches := get_close_matches(path.name, names, n=1, cutoff=_MIN_NAME_SIMILARITY):
            return f" Did you mean '{path.parent / close_matches[0]}'?"
    return ""


def make_missing_directory_error(option: str, root: Path) -> UserError:
    """Create the error for an image root that is not a directory.

    Args:
        option: The name of the option, such as `--root`.
        root: Its value.

    Returns:
        The error, for the caller to raise.
    """
    return UserError(
        f"{option} is {root}, which is not a directory.{suggest_similar_path(root)} "
        "Set it to the directory that contains the images."
    )


def validate_data_root(root: str) -> Path:
    """Check that `data.root` is a directory.

    Args:
        root: The value of `data.root`.

    Returns:
        The directory, with `~` expanded.

    Raises:
        UserError: If `root` is not a directory.
    """
    directory = expand_user(root)
    if not directory.is_dir():
        raise UserError(
            f"data.root is {root}, which is not a directory.{suggest_similar_path(directory)} "
            "Set it to the dataset's directory."
        )
    return directory
