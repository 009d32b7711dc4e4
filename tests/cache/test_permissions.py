"""Only its owner can read the cache. Other files keep the modes that the umask gives them."""

import os
import stat
import sys

import pytest

from cois_lightning.cli import main
from cois_lightning.data.datasets.demo import generate_demo
from cois_lightning.storage.atomic import write_cache_entry
from cois_lightning.storage.digests import get_cached_file_sha256
from cois_lightning.storage.paths import get_cache_root
from tests.helpers.training import train_run

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no mode bits")
KEY = "0" * 24
ENTRIES = (
    f"features/pixels160-{KEY}/abc",
    f"features/copies/{KEY}.json",
    f"detectors/{KEY}/model.json",
    f"tables/{KEY}.csv",
    f"texts/{KEY}",
)


@pytest.fixture
def cache_root(tmp_path, monkeypatch):
    """The path of a cache that does not exist yet, with the umask set to 022."""
    root = tmp_path / "parent" / "cache"
    monkeypatch.setenv("COIS_CACHE", str(root))
    previous_umask = os.umask(0o022)
    yield root
    os.umask(previous_umask)


def get_mode(path):
    """Return the permission bits of `path`."""
    return stat.S_IMODE(path.stat().st_mode)


def list_exposed_files(path):
    """Return the files at or below `path` that another user can reach and read."""
    if not get_mode(path) & 0o077:
        return set()
    if path.is_file():
        return {path}
    return {file for child in path.iterdir() for file in list_exposed_files(child)}


def write_files(root, names):
    """Create the files `names` below `root`, and return their paths."""
    paths = [root / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("content")
    return paths


def write_table_entry(_file):
    """Write one entry to the cache of tables."""
    with write_cache_entry(get_cache_root() / "tables" / f"{KEY}.csv") as temp_path:
        temp_path.write_text("image,label")


@pytest.mark.parametrize(
    "create_cache",
    [get_cached_file_sha256, write_table_entry, lambda _: generate_demo(10)],
    ids=["file digest", "table", "demo"],
)
def test_new_cache_is_private(cache_root, tmp_path, create_cache):
    create_cache(*write_files(tmp_path, ["weights"]))
    assert get_mode(cache_root) == 0o700
    assert get_mode(cache_root.parent) == 0o755


def test_cache_of_earlier_version_becomes_private(cache_root):
    write_files(cache_root, ENTRIES)
    assert main(["cache"]) == 0
    assert get_mode(cache_root) == 0o700


@pytest.mark.slow
def test_unrelated_files_in_cache_root_keep_their_modes(cache_root):
    user_files = write_files(cache_root, ["notes.txt", "tables/results.csv", "features/a/b.npy"])
    write_files(cache_root, ENTRIES)
    run = train_run(cache_root / "run")
    run_files = {path for path in run.directory.rglob("*") if path.is_file()}
    assert list_exposed_files(cache_root) == {*user_files, *run_files}
    assert {get_mode(path) for path in (*user_files, *run_files)} == {0o644}


@pytest.mark.slow
def test_outputs_copied_from_cache_follow_umask(cache_root, tmp_path):
    train_run(tmp_path / "first")
    run = train_run(tmp_path / "second", "seed=1")
    options = ["--model", str(run.directory), "--out", str(run.directory / "scores.csv")]
    assert main(["predict", str(generate_demo(40).root), *options]) == 0
    assert {get_mode(path) for path in run.directory.rglob("*")} == {0o644, 0o755}


def test_cache_of_another_user_is_rejected(cache_root, monkeypatch, train_expecting_error):
    cache_root.mkdir(parents=True)
    monkeypatch.setattr(os, "access", lambda path, _mode, **_: path != cache_root)
    assert "belongs to another user" in train_expecting_error()
