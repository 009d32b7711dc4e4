"""An index of files, for lookup by stem and by the ending of their paths."""

import os
import re
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from cois_lightning.data.file_discovery import ImageWalker
from cois_lightning.data.resolver.references import Reference, parse_path
from cois_lightning.errors import UserError
from cois_lightning.storage.json_files import read_json

NUMBERED_STEM = re.compile(r"(.+)([_-])p?(\d{1,3})")
"""The stem of one of a post's files: its id, a separator and a number."""

LONG_ID = re.compile(r"(?=[a-z]*\d)[a-z0-9]{10,}")
"""An id that is too long to occur in a name by chance."""

_OTHER_IMAGE_WORDS = frozenset({"thumb", "thumbnail", "profile", "avatar"})
_MANIFEST_NAME = ".metadata.json"


class FileIndex:
    """The files that references may mean. Each lookup table is built at its first use.

    Args:
        root: The directory that paths are relative to, or None if they are only names.
        paths: The files, with forward slashes. By default they are the images and videos below
            `root`, which is listed only if some reference is not an exact path.

    Raises:
        UserError: If `root` is not a directory.
    """

    def __init__(self, root: Path | None, paths: Sequence[str] | None = None) -> None:
        if root is not None and not root.is_dir():
            raise UserError(f"The images' root is {root}, which is not a directory.")
        self.root = root
        self._provided_paths = paths
        self._root_prefix = os.path.join(os.path.abspath(root or ""), "")  # noqa: PTH100, PTH118

    @cached_property
    def paths(self) -> Sequence[str]:
        """The paths of all files."""
        if self._provided_paths is not None:
            return self._provided_paths
        assert self.root
        prefix_length = len(str(self.root / "x")) - 1
        files = ImageWalker(self.root, videos=True)
        return [str(path)[prefix_length:].replace(os.sep, "/") for path in files]

    def find_exact(self, text: str) -> str | None:
        """Look up a reference literally, as a path from the root or as an absolute path.

        Args:
            text: The reference.

        Returns:
            The file's path, which is relative to the root unless the file lies outside it, or None
            if there is no such file.
        """
        if text in self._provided_path_set:
            return text
        if self.root is None or "://" in text:
            return None
        full_path = os.path.join(self._root_prefix, text)  # noqa: PTH118
        if not os.path.isfile(full_path):  # noqa: PTH113 - which never raises
            return None
        # A link may come before "..", so that a normalized path would be another file's.
        normalized = os.path.normpath(full_path)
        if ".." in text and os.path.realpath(normalized) != os.path.realpath(full_path):
            return text
        if not normalized.startswith(self._root_prefix):
            return text
        path = normalized[len(self._root_prefix) :].replace(os.sep, "/")
        return path if self._provided_paths is None or path in self._provided_path_set else None

    def is_below_root(self, path: str) -> bool:
        """Check whether a file lies below the root.

        Args:
            path: A result of `find_exact`.

        Returns:
            False if `path` is absolute or starts with `../`.
        """
        return not os.path.isabs(path) and not path.startswith("../")  # noqa: PTH117

    @cached_property
    def directory_names(self) -> set[str]:
        """The normalized name of every directory that has a file below it."""
        directories = {path.replace("\\", "/").rpartition("/")[0] for path in self.paths}
        names: set[str] = set()
        for directory in directories:
            names.update(parse_path(f"{directory}/x").directories)
        return names

    @cached_property
    def by_stem(self) -> PathSuffixLookup:
        """The lookup by a file's stem."""
        return PathSuffixLookup(self.paths, lambda file: [file.stem])

    @cached_property
    def by_post_id(self) -> PathSuffixLookup:
        """The lookup by the id in stems such as `ID_1` and `ID_2`."""
        return PathSuffixLookup(self.paths, _get_post_ids)

    @cached_property
    def by_embedded_id(self) -> PathSuffixLookup:
        """The lookup by each long id in a path such as `tumblr_blog_ID_01` or `ID/1`."""
        return PathSuffixLookup(self.paths, _get_embedded_ids)

    @cached_property
    def by_upload_stem(self) -> PathSuffixLookup:
        """The lookup by the stem that a file gets when it is uploaded to Label Studio."""
        return PathSuffixLookup(self.paths, lambda file: [sanitize_upload_stem(file.stem)])

    @cached_property
    def manifest(self) -> dict[str, list[str | None]]:
        """The files of each URL and post id, as 4CAT's download manifests record them.

        A failed download is None.
        """
        files_by_key: dict[str, list[str | None]] = {}
        if self.root is None:
            return files_by_key
        for path in (self.root / _MANIFEST_NAME, *self.root.glob(f"*/{_MANIFEST_NAME}")):
            with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
                for url, entry in read_json(path).items():
                    downloaded_path = None
                    if entry["success"]:
                        absolute_path = path.parent.absolute() / entry["filename"]
                        downloaded_path = self.find_exact(str(absolute_path))
                    for key in (url, *map(str, entry["post_ids"])):
                        files_by_key.setdefault(key, []).append(downloaded_path)
        return files_by_key

    @cached_property
    def _provided_path_set(self) -> set[str]:
        """The constructor's `paths`, for membership tests."""
        return set(self._provided_paths or ())


class PathSuffixLookup:
    """Finds files by a key and their innermost directories, by binary search.

    Each entry is the key followed by the directory names in reverse, so the files whose paths
    share an ending are adjacent, however many files have the same name.

    Args:
        paths: The files.
        get_keys: Returns the keys of a file, given its normalized path.
    """

    def __init__(
        self, paths: Sequence[str], get_keys: Callable[[Reference], Iterable[str]]
    ) -> None:
        self._paths = paths
        entries: list[str] = []
        path_indices = array("q")
        for path_index, path in enumerate(paths):
            file = parse_path(path)
            for key in get_keys(file):
                entries.append(_make_entry(key, file.directories))
                path_indices.append(path_index)
        order = sorted(range(len(entries)), key=entries.__getitem__)
        self._entries = [entries[index] for index in order]
        self._path_indices = array("q", map(path_indices.__getitem__, order))

    def find(self, key: str, directories: Sequence[str], is_full_path: bool) -> Iterator[str]:
        """Find the files that have a key and lie in certain directories.

        Args:
            key: One of the keys that `get_keys` returns.
            directories: The normalized names of the innermost directories, from the outermost.
            is_full_path: Whether `directories` must be all of a file's directories.

        Yields:
            The path of each matching file.
        """
        prefix = _make_entry(key, directories)
        for index in range(bisect_left(self._entries, prefix), len(self._entries)):
            entry = self._entries[index]
            is_match = entry == prefix if is_full_path else entry.startswith(prefix)
            if not is_match:
                return
            yield self._paths[self._path_indices[index]]


def sanitize_upload_stem(stem: str) -> str:
    """Normalize a stem as Django does to the name of an uploaded file.

    Args:
        stem: A file name without its suffix.

    Returns:
        The stem with underscores for spaces, and no punctuation but hyphens and dots.
    """
    return re.sub(r"[^-\w.]", "", stem.strip().replace(" ", "_"))


def _make_entry(key: str, directories: Sequence[str]) -> str:
    """Return the sort key `key/inner/outer/` for `key` and the directories `outer/inner`.

    A numeric `key` loses its leading zeros.
    """
    if key.isdecimal():  # a spreadsheet strips the leading zeros of 0007
        key = key.lstrip("0") or "0"
    return "/".join([key, *reversed(directories), ""])


def _get_post_ids(file: Reference) -> list[str]:
    """Return `[ID]` for a file with a numbered stem such as `ID_2`, and otherwise an empty list."""
    match = NUMBERED_STEM.fullmatch(file.stem)
    return [match[1]] if match else []


def _get_embedded_ids(file: Reference) -> set[str]:
    """Return the ids of 10 or more characters in a file's stem or else its parent's name.

    The set is empty if the stem has a word such as `avatar` or `thumb`.
    """
    words = re.findall(r"[^\W_]+", file.stem)
    if not _OTHER_IMAGE_WORDS.isdisjoint(words):
        return set()
    ids = set(filter(LONG_ID.fullmatch, words))
    return ids or set(filter(LONG_ID.fullmatch, file.directories[-1:]))
