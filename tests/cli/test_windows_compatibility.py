"""The CLI under Windows conventions: code pages, unexpanded wildcards and MAX_PATH."""

import os
import subprocess
import sys

import pytest

from cois_lightning.cli import main
from cois_lightning.launch.sweep import Sweep
from tests.helpers.images import make_photo
from tests.helpers.training import train_run

MAX_PATH_LENGTH = 260
RESERVED_PREFIX_LENGTH = 75


@pytest.mark.slow
def test_pipes_use_utf8_regardless_of_code_page(small_run, tmp_path):
    make_photo(0).save(tmp_path / "写真.jpg")
    output = subprocess.check_output(
        [sys.executable, "-m", "cois_lightning", "predict", "-", "--model", small_run.directory],
        input="写真.jpg\n".encode(),
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert output.decode().splitlines()[1].startswith(("写真.jpg,positive", "写真.jpg,negative"))


@pytest.fixture
def image_directory(tmp_path, monkeypatch):
    """The working directory, with three images, one of which has brackets in its name."""
    monkeypatch.chdir(tmp_path)
    for file_name in ("a[1].jpg", "a1.jpg", "b.png"):
        make_photo(0).save(file_name)
    return tmp_path


@pytest.mark.parametrize(
    ("pattern", "expected"), [("*.jpg", ["a1.jpg", "a[1].jpg"]), ("a[1].*", ["a[1].jpg"])]
)
def test_predict_expands_wildcards(small_run, image_directory, capsys, pattern, expected):
    capsys.readouterr()
    assert main(["predict", pattern, "--model", str(small_run.directory)]) == 0
    rows = capsys.readouterr().out.split()[1:]
    assert [row.split(",")[0] for row in rows] == expected


def test_wildcard_without_matches_is_rejected(small_run, image_directory):
    assert main(["predict", "*.gif", "--model", str(small_run.directory)]) == 2


def test_longest_sweep_path_fits_max_path(tmp_path):
    job_name = Sweep(tmp_path, ["data.root"]).make_job_name([f"data.root={'x' * 300}"])
    train_run(tmp_path / job_name, "logger=offline")
    longest_length = max(len(str(path.relative_to(tmp_path))) for path in tmp_path.rglob("*"))
    assert longest_length <= MAX_PATH_LENGTH - RESERVED_PREFIX_LENGTH
