"""The permissions and the durability of the labels file and its sidecar files."""

import os
import stat
import sys
import tempfile

import pytest

from cois_lightning.review import shared_files
from tests.helpers.review import (
    LABEL_FILE_NAMES,
    create_client,
    make_scored_rows,
    put_answer,
    write_scores,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no Unix file modes")


@pytest.mark.parametrize(
    ("directory_mode", "umask", "expected"),
    [(0o755, 0o022, 0o644), (0o775, 0o022, 0o664), (0o775, 0o077, 0o600), (0o777, 0o022, 0o666)],
)
def test_file_mode_takes_write_bits_from_directory_and_read_bits_from_umask(
    tmp_path, directory_mode, umask, expected
):
    client = create_client(write_scores(tmp_path / "scored.csv", make_scored_rows(3)))
    tmp_path.chmod(directory_mode)
    original_umask = os.umask(umask)
    try:
        put_answer(client, 0, "neutral")
    finally:
        os.umask(original_umask)
    for file_name in LABEL_FILE_NAMES:
        assert stat.S_IMODE((tmp_path / file_name).stat().st_mode) == expected, file_name


def test_file_in_system_temp_directory_is_not_world_writable(tmp_path, monkeypatch):
    tmp_path.chmod(0o1777)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    shared_files.write_durably(tmp_path / "labels.csv", b"")
    assert not (tmp_path / "labels.csv").stat().st_mode & stat.S_IWOTH


def test_failed_in_place_write_restores_content(tmp_path, monkeypatch):
    def fail_sync(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "labels.csv"
    path.write_bytes(b"original")
    monkeypatch.setattr(shared_files, "_can_replace", lambda _: False)
    monkeypatch.setattr(os, "fsync", fail_sync)
    with pytest.raises(OSError, match="No space"):
        shared_files.write_durably(path, b"new")
    assert path.read_bytes() == b"original"
