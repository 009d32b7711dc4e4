"""The study `perceptsent`, and with it `detector=annotations`, on a tiny encoder."""

import csv
import shutil

import pytest

from cois_lightning import load
from cois_lightning.errors import UserError
from experiments import studies
from tests.helpers.perceptsent import BOXES, BOXES_DIRECTORY, write_perceptsent
from tests.helpers.training import TINY_ENCODER_OVERRIDES, RunFiles, train_run

pytestmark = pytest.mark.slow

OWN_BOXES = "The dataset's own boxes"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A dataset of eight images per level, each with four votes for it and one for neutral."""
    directory = tmp_path_factory.mktemp("perceptsent")
    votes = {f"id{index:02}": [index % 5] * 4 + [2] for index in range(40)}
    write_perceptsent(directory, votes)
    return directory


@pytest.fixture(scope="module")
def study_directory(root, tmp_path_factory):
    """The results and runs of two rows with regions, and of their baselines."""
    directory = tmp_path_factory.mktemp("study")
    overrides = [
        *TINY_ENCODER_OVERRIDES,
        f"data.root={root}",
        "recipe.epochs=1",
        "recipe.detector.epochs=1",
        "recipe.detector.hidden=16",
        "recipe.detector.sampled_boxes=8",
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(studies, "RESULTS_DIRECTORY", directory)
        titles = [OWN_BOXES, "Detected boxes"]
        assert studies.run_study("perceptsent", overrides, directory, titles) == 0
    return directory


def get_run(study_directory, slug):
    """Return the files of the study's run in the directory `slug`."""
    return RunFiles(study_directory / "perceptsent" / "perceptsent" / slug)


def read_rows(study_directory):
    """Return the study's CSV rows by section and method."""
    with (study_directory / "perceptsent.csv").open(encoding="utf-8") as file:
        return {(row["section"], row["method"]): row for row in csv.DictReader(file)}


def test_selected_rows_and_baselines_are_recorded_in_section_order(study_directory):
    methods = ["No regions", "Random boxes", "Detected boxes", OWN_BOXES]
    expected = [("regions", method) for method in methods]
    expected += [("against_random", method) for method in methods[1:]]
    assert list(read_rows(study_directory)) == expected


@pytest.mark.parametrize(
    ("section", "baseline"), [("regions", "No regions"), ("against_random", "Random boxes")]
)
def test_gain_is_over_baseline_of_section(study_directory, section, baseline):
    rows = read_rows(study_directory)
    row = rows[section, OWN_BOXES]
    expected = float(row["auc"]) - float(rows[section, baseline]["auc"])
    assert float(row["auc_gain"]) == pytest.approx(expected, abs=2e-4)


def test_row_has_detection_metrics_and_auc_per_level(study_directory):
    metrics = get_run(study_directory, "Detected-boxes").metrics
    row = read_rows(study_directory)["regions", "Detected boxes"]
    assert float(row["detector_recall"]) == round(metrics["detector"]["test"]["recall"], 4)
    expected_auc = round(metrics["auc_per_class"]["slightly negative"], 4)
    assert float(row["auc_slightly_negative"]) == expected_auc


def test_faster_rcnn_trains_on_dataset_boxes(study_directory):
    assert get_run(study_directory, "Detected-boxes").metrics["detector"]["boxes"] == "annotated"


def test_annotations_become_regions_by_descending_area(study_directory):
    run = get_run(study_directory, "The-dataset-s-own-boxes")
    actual = [
        (row["image"], row["class"], tuple(float(row[name]) for name in ("x1", "y1", "x2", "y2")))
        for row in run.read_table("regions.csv")
    ]
    expected = [
        (row["image"], class_name, box)
        for row in run.read_table("predictions.csv")
        for class_name, box in (("sky", BOXES["sky"]), ("vehicle", BOXES["bicicle"]))
        if row["image"] != "images/id00.jpg"
    ]
    assert actual == expected


def test_model_with_annotations_rejects_prediction(study_directory):
    with pytest.raises(UserError, match=r"detector=annotations.*can't score new images"):
        load(get_run(study_directory, "The-dataset-s-own-boxes").directory)


def test_annotations_need_detector_boxes_if_dataset_has_none(root, tmp_path, train_expecting_error):
    for class_name, pattern in (("negative", "id0*"), ("positive", "id1*")):
        (tmp_path / "images" / class_name).mkdir(parents=True)
        for path in (root / "images").glob(pattern):
            shutil.copy(path, tmp_path / "images" / class_name)
    overrides = ("data=folder", f"data.root={tmp_path / 'images'}", "detector=annotations")
    assert "Set detector.boxes" in train_expecting_error(*overrides, base=TINY_ENCODER_OVERRIDES)
    boxes_overrides = (f"detector.boxes={root / BOXES_DIRECTORY}", "head=logistic")
    run = train_run(tmp_path / "run", *overrides, *boxes_overrides, base=TINY_ENCODER_OVERRIDES)
    assert {row["class"] for row in run.read_table("regions.csv")} == set(BOXES)
