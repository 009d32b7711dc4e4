"""Training, evaluation and reports resample the groups of `data.group_column`."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from cois_lightning.cli import main
from cois_lightning.evaluation.confidence_intervals import (
    compute_confidence_intervals,
    compute_wilson_interval,
)
from cois_lightning.evaluation.predictions import Predictions
from tests.helpers.images import make_photo
from tests.helpers.training import TINY_ENCODER_OVERRIDES, RunFiles, train_run


def write_dataset(directory, image_indices):
    """Write a labeled image for each index, four for each user, and return the data overrides."""
    directory.mkdir()
    lines = ["image,label,user"]
    for index in image_indices:
        make_photo(index, 128, 96).save(directory / f"{index}.jpg")
        lines.append(f"{index}.jpg,{('negative', 'positive')[index % 2]},user{index // 4}")
    (directory / "labels.csv").write_text("\n".join(lines))
    labels = f"data.labels={directory / 'labels.csv'}"
    return "data=table", f"data.root={directory}", labels, "data.group_column=user"


@pytest.fixture(scope="module")
def grouped_run(tmp_path_factory):
    """A two-fold run on 48 images of 12 users."""
    directory = tmp_path_factory.mktemp("grouped")
    data_overrides = write_dataset(directory / "photos", range(48))
    return train_run(
        directory / "run",
        "model=probe",
        *data_overrides,
        "split=kfold",
        "split.folds=2",
        base=TINY_ENCODER_OVERRIDES,
    )


def assert_resamples_groups(run):
    """Assert that `run` stores each image's user, and that its interval depends on them."""
    predictions = Predictions.read(run.directory / "predictions.csv")
    expected = [f"user{int(Path(image).stem) // 4}" for image in predictions.images]
    assert predictions.groups.tolist() == expected
    actual = run.metrics["intervals"]["accuracy"]
    assert actual == pytest.approx(compute_confidence_intervals(predictions)["accuracy"])
    ungrouped = replace(predictions, groups=None)
    assert actual != pytest.approx(compute_confidence_intervals(ungrouped)["accuracy"])


def test_training_stores_and_resamples_the_groups(grouped_run):
    assert_resamples_groups(grouped_run)
    assert "resample groups of images" in grouped_run.read_text("report.html")


@pytest.mark.slow
def test_evaluation_stores_and_resamples_the_groups(grouped_run, tmp_path):
    data_overrides = write_dataset(tmp_path / "photos", range(100, 132))
    options = ["--model", str(grouped_run.directory), "--out", str(tmp_path / "run")]
    assert main(["evaluate", *data_overrides, *options]) == 0
    assert_resamples_groups(RunFiles(tmp_path / "run"))


def test_external_predictions_are_resampled_by_run_groups(grouped_run, tmp_path):
    lines = [f"{row['image']},{row['label']}" for row in grouped_run.read_table("predictions.csv")]
    external = tmp_path / "external.csv"
    external.write_text("\n".join(["image,prediction", *lines]))
    assert main(["report", str(grouped_run.directory), str(external), "--out", str(tmp_path)]) == 0
    row = RunFiles(tmp_path).read_table("table.csv")[1]
    assert float(row["accuracy_low"]) == pytest.approx(compute_wilson_interval(1, 12)[0], abs=0.01)


def test_report_warns_if_run_has_no_stored_groups(grouped_run, tmp_path):
    directory = shutil.copytree(grouped_run.directory, tmp_path / "run")
    predictions = Predictions.read(directory / "predictions.csv")
    replace(predictions, groups=None).write(directory / "predictions.csv")
    assert main(["report", str(directory), "--out", str(tmp_path / "report")]) == 0
    html = RunFiles(tmp_path / "report").read_text("report.html")
    assert "intervals ignore data.group_column" in html
