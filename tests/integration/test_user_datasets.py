"""Checking and training on user-supplied directories and label tables."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from cois_lightning.cli import main
from tests.helpers.dataset_files import touch_files
from tests.helpers.datasets import PROBE_OVERRIDES, write_csv
from tests.helpers.images import make_photo
from tests.helpers.training import train_run


@pytest.fixture
def dataset_root(tmp_path):
    """A directory with 30 valid images, a duplicate in the other class and two unreadable files."""
    root = tmp_path / "photos"
    touch_files(root, "pos/empty.jpg", "neg/Thumbs.db")
    for index in range(30):
        make_photo(index, 96, 96).save(root / ("neg", "pos")[index % 2] / f"{index}.jpg")
    shutil.copy(root / "neg/0.jpg", root / "pos/duplicate.jpg")
    (root / "neg/truncated.jpg").write_bytes((root / "neg/2.jpg").read_bytes()[:1500])
    return root


def test_data_check_reports_counts_unreadable_files_and_conflicts(dataset_root, capsys):
    assert main(["data", "check", "data=folder", f"data.root={dataset_root}"]) == 0
    output = capsys.readouterr().out
    assert "negative: 15\n  positive: 16\nExcluded: 2\n" in output
    assert "neg/truncated.jpg can't be read" in output
    assert "pos/empty.jpg can't be read" in output
    assert "conflicting labels: 1\n  neg/0.jpg (negative), pos/duplicate.jpg (positive)" in output


def test_unreadable_images_are_logged_before_training(dataset_root, tmp_path, capsys):
    overrides = ("data=folder", f"data.root={dataset_root}")
    run = train_run(tmp_path / "run", *overrides, base=PROBE_OVERRIDES)
    startup_log, _, _ = capsys.readouterr().err.partition("Run directory")
    assert "neg/truncated.jpg can't be read" in startup_log
    assert "pos/empty.jpg can't be read" in startup_log
    assert len(run.read_table("split.csv")) == 31
    for row in run.read_table("predictions.csv"):
        assert row["label"].startswith(row["image"][:3])


@pytest.mark.slow
def test_outputs_inside_data_root_are_not_read_as_data(dataset_root, capsys):
    if sys.platform == "linux":
        non_utf8_path = os.fsdecode(bytes(dataset_root / "pos") + b"/caf\xe9.jpg")
        make_photo(99).save(non_utf8_path)
    base = (*PROBE_OVERRIDES, "data=folder", f"data.root={dataset_root}")
    first_run = train_run(dataset_root / "runs/first", "logger=offline", base=base)
    assert list(first_run.directory.rglob("*.png"))
    explain_args = [str(dataset_root / "neg/0.jpg"), "--model", str(first_run.directory)]
    assert main(["explain", *explain_args, "--out", str(dataset_root / "explanations")]) == 0
    split_override = f"split.file={first_run.directory}"
    second_run = train_run(dataset_root / "runs/second", split_override, base=base)
    assert second_run.metrics["data_digest"] == first_run.metrics["data_digest"]
    assert "Skipped" not in capsys.readouterr().err


def test_output_of_data_votes_trains_five_level_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = {f"{index}.jpg": index % 4 - 2 for index in range(40)}
    users = {f"{index}.jpg": f"u{index // 5}" for index in range(40)}
    for seed, name in enumerate(labels):
        make_photo(seed, 48, 48).save(name)
    rows = [(Path(name).stem, label, 0, label, users[name]) for name, label in labels.items()]
    write_csv(Path("scores.csv"), [("image", "r1", "r2", "r3", "user"), *rows])
    assert main(["data", "votes", "scores.csv", "--out", "labels.csv"]) == 0

    overrides = ("data=tumblr", "data.labels=labels.csv", "data.group_column=user")
    run = train_run(tmp_path / "run", *overrides, base=PROBE_OVERRIDES)
    assert run.metrics["classes"] == ["-2", "-1", "0", "1", "2"]
    for row in run.read_table("predictions.csv"):
        assert int(row["label"]) == labels[row["image"]]
    user_split_pairs = {(users[row["image"]], row["part"]) for row in run.read_table("split.csv")}
    assert len(user_split_pairs) == 8  # each of the eight users is in one split
