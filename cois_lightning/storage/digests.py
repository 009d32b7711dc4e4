"""SHA-256 digests of files and settings, from which cache keys are made."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from cois_lightning.storage.json_files import read_json, write_json
from cois_lightning.storage.paths import get_cache_root

_SAMPLE_BLOCK_BYTES = 4096
_SAMPLE_BLOCK_COUNT = 64
_ENTRY_NAME_LENGTH = 24


def compute_digest(*values: object) -> str:
    """Hash settings.

    Args:
        *values: JSON-serializable values. The order of a dictionary's keys has no effect.

    Returns:
        The hexadecimal SHA-256 of their JSON text.
    """
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def compute_file_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the content of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_cached_file_sha256(path: Path) -> str:
    """Hash a large file, reusing the cached result if the file has not changed.

    The cache key is the file's path, size and timestamps, and a sample of its content.

    Args:
        path: The file.

    Returns:
        The same value as `compute_file_sha256`.
    """
    file_status = path.stat()
    timestamps = (file_status.st_mtime_ns, file_status.st_ctime_ns)
    # On Windows, a file that is copied over another can keep all its timestamps.
    sample_sha256 = _hash_sampled_blocks(path, file_status.st_size)
    cache_key = compute_digest(str(path.resolve()), file_status.st_size, timestamps, sample_sha256)
    entry_path = get_cache_root() / "digests" / cache_key[:_ENTRY_NAME_LENGTH]
    with suppress(OSError, ValueError):
        return read_json(entry_path)
    file_sha256 = compute_file_sha256(path)
    with suppress(OSError):  # Prediction must work without a writable cache.
        write_json(entry_path, file_sha256)
    return file_sha256


def _hash_sampled_blocks(path: Path, size_bytes: int) -> str:
    """Return the hexadecimal SHA-256 of evenly spaced blocks of a file."""
    hasher = hashlib.sha256()
    stride = max(_SAMPLE_BLOCK_BYTES, size_bytes // _SAMPLE_BLOCK_COUNT)
    with path.open("rb") as file:
        for offset in range(0, size_bytes, stride):
            file.seek(offset)
            hasher.update(file.read(_SAMPLE_BLOCK_BYTES))
    return hasher.hexdigest()
