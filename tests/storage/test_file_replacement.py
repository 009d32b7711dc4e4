"""Replacing files under Windows semantics: locked targets, and unchanged timestamps."""

import time
from pathlib import Path

import pytest

from cois_lightning.storage.atomic import write_atomically, write_cache_entry
from cois_lightning.storage.digests import compute_file_sha256, get_cached_file_sha256


def test_cached_sha256_detects_new_content_with_same_stat(tmp_path, monkeypatch):
    weights_path = tmp_path / "weights"
    weights_path.write_bytes(b"a" * 300_000)
    original_status = weights_path.stat()
    stat = Path.stat

    def get_frozen_status(path, **options):
        return original_status if path == weights_path else stat(path, **options)

    monkeypatch.setattr(Path, "stat", get_frozen_status)
    get_cached_file_sha256(weights_path)
    weights_path.write_bytes(b"b" * 300_000)
    assert get_cached_file_sha256(weights_path) == compute_file_sha256(weights_path)


def mock_locked_target(monkeypatch, failure_count):
    """Make the next `failure_count` renames fail, as Windows does while the target is open."""
    replace = Path.replace

    def replace_or_fail(temp_path, target_path):
        nonlocal failure_count
        if failure_count > 0:
            failure_count -= 1
            raise PermissionError(13, "Access is denied")
        return replace(temp_path, target_path)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    monkeypatch.setattr(time, "sleep", lambda _: None)


def test_atomic_write_retries_while_target_is_locked(tmp_path, monkeypatch):
    mock_locked_target(monkeypatch, failure_count=2)
    with write_atomically(tmp_path / "entry") as temp_path:
        temp_path.write_text("first")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["first"]


def test_locked_cache_entry_is_not_replaced(tmp_path, monkeypatch):
    (tmp_path / "entry").write_text("first")
    mock_locked_target(monkeypatch, failure_count=99)
    with write_cache_entry(tmp_path / "entry") as temp_path:
        temp_path.write_text("second")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["first"]


def test_failed_rename_of_new_cache_entry_raises(tmp_path, monkeypatch):
    mock_locked_target(monkeypatch, failure_count=99)
    with pytest.raises(PermissionError), write_cache_entry(tmp_path / "entry") as temp_path:
        temp_path.write_text("content")
