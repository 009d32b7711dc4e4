"""`cois cache` lists and deletes cache entries."""

import os
import re

import pytest

from cois_lightning.cli import main
from tests.helpers.training import train_run


@pytest.fixture
def cache_root(tmp_path, monkeypatch):
    """A cache that one run of the small demo has populated."""
    monkeypatch.setenv("COIS_CACHE", str(tmp_path / "cache"))
    train_run(tmp_path / "first")
    return tmp_path / "cache"


def list_cache_sizes(capsys):
    """Run `cois cache`, and return the megabytes of each kind of entry, and the "total"."""
    capsys.readouterr()
    assert main(["cache"]) == 0
    rows = re.findall(r"([\d.]+) MB  (\w+)", capsys.readouterr().out)
    sizes = {kind: float(size) for size, kind in rows}
    sizes["total"] = sizes.pop("in")  # the last row is "SIZE MB  in DIRECTORY"
    return sizes


def list_files(directory):
    """Return the set of files below `directory`."""
    return {path for path in directory.rglob("*") if path.is_file()}


def test_clear_deletes_listed_entries_and_keeps_user_files(cache_root, capsys):
    sizes = list_cache_sizes(capsys)
    byte_count = sum(path.stat().st_size for path in list_files(cache_root))
    assert 1 <= sizes["total"] * 1e6 / byte_count < 1.5
    assert sizes["pixels160"] == pytest.approx(40 * 3 * 160**2 / 1e6, rel=0.1)

    user_paths = {cache_root / name for name in ("notes.txt", "features/user.npy", "texts/poem")}
    for path in user_paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("user data")
    assert main(["cache", "clear", "detector"]) == 2
    assert main(["cache", "clear", "detectors", "conv3"]) == 0
    assert list_cache_sizes(capsys).keys() == sizes.keys() - {"detectors", "conv3"}

    assert main(["cache", "clear"]) == 0
    assert list_files(cache_root) == user_paths
    assert list_cache_sizes(capsys) == {"total": 0}


@pytest.mark.slow
def test_clear_unused_keeps_recently_used_entries(cache_root, capsys, tmp_path):
    for path in cache_root.rglob("*"):
        os.utime(path, (0, 0))
    train_run(tmp_path / "second", "pooling=1x1")
    assert main(["cache", "clear", "--unused", "30"]) == 0
    assert len(list(cache_root.glob("features/pooled-*"))) == 1
    assert {"detectors", "conv3", "pixels160", "demo"} <= list_cache_sizes(capsys).keys()
