"""SHA-256 digests of many files, cached while each file's size and timestamps are unchanged."""

import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import batched, chain
from pathlib import Path
from typing import Any, Self

from cois_lightning.runtime.prefetch import prefetch_map
from cois_lightning.storage.digests import compute_digest, compute_file_sha256
from cois_lightning.storage.json_files import read_json, write_json
from cois_lightning.storage.paths import get_cache_root

_BATCH_SIZE = 64


class FileDigests:
    """A context manager that computes file digests through a persistent cache.

    Args:
        name: Identifies the cache entry, which is loaded on entry and saved on exit.
    """

    def __init__(self, name: str) -> None:
        """Derive the path of the cache entry."""
        self._cache_path = get_cache_root() / "digests" / compute_digest("file digests", name)[:24]
        self._stored: dict[str, list[Any]] = {}  # by path: the size and times, and the digest
        self._current: dict[str, list[Any]] = {}

    def __enter__(self) -> Self:
        """Load the cache entry, if it is readable."""
        with suppress(OSError, ValueError):
            self._stored = read_json(self._cache_path)
        return self

    def __exit__(self, *_exception: object) -> None:
        """Replace the cache entry by the digests that were used, if they differ from it."""
        if self._current != self._stored:
            with suppress(OSError):  # the cache is optional
                write_json(self._cache_path, self._current)

    def compute(self, paths: Iterable[Path]) -> Iterator[tuple[Path, str]]:
        """Compute the SHA-256 digests of files, in background threads.

        Args:
            paths: The files. Any path that is not a readable regular file is skipped.

        Returns:
            An iterator over pairs of a path and its digest.
        """
        batches = batched(paths, _BATCH_SIZE, strict=False)
        return chain.from_iterable(prefetch_map(self._compute_batch, batches))

    def _compute_batch(self, paths: Iterable[Path]) -> list[tuple[Path, str]]:
        """Return the digest of each readable regular file, from the cache if it is unchanged."""
        results = []
        for path in paths:
            with suppress(OSError, ValueError):
                file_stat = path.stat()
                if not stat.S_ISREG(file_stat.st_mode):
                    continue
                version = f"{file_stat.st_size} {file_stat.st_mtime_ns} {file_stat.st_ctime_ns}"
                record = self._current.get(str(path)) or self._stored.get(str(path))
                sha256 = record[1] if record and record[0] == version else compute_file_sha256(path)
                self._current[str(path)] = [version, sha256]
                results.append((path, sha256))
        return results
