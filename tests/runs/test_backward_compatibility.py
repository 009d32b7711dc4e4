"""Runs and models that were saved by version 0.1.0 still open."""

import json
import re
import shutil

import pytest
import yaml

from cois_lightning import load
from cois_lightning.cli import main
from cois_lightning.config import specs
from cois_lightning.config.config_directory import CONFIG_DIRECTORY
from cois_lightning.config.registry import MODEL_CLASS_PATHS, get_stable_name
from cois_lightning.data.datasets.demo import generate_demo
from cois_lightning.errors import UserError
from cois_lightning.models.encoders.timm_backbone import ClipBackbone, TimmBackbone
from cois_lightning.runs.saved_model import SavedModel
from tests.helpers.paths import FIXTURES_DIRECTORY
from tests.helpers.training import RunFiles

RELEASED_RUN = RunFiles(FIXTURES_DIRECTORY / "released/format1")  # a demo run of 0.1.0

# The classes that a spec of format 1 can name, by module. These stored names must never change.
FORMAT_1 = {
    "anp_bank": "AnpBank",
    "attention": "Attention",
    "backbone": "Normalize",
    "caffenet": "CaffeNet",
    "classic": "Vgg16 AlexNet",
    "concept_scores": "DetectedConcepts GivenConcepts",
    "described": "DescribedLogistic ZeroShot",
    "descriptors": "ColourHistogram Gist BinaryPatterns DenseSift",
    "detectors": "FasterRCNN OffTheShelf Regroup",
    "faster_rcnn": "DetectionHeads Neck",
    "fusion": "Concatenation",
    "glance": "GlancingModel",
    "heads": "LinearHead",
    "logistic": "LogisticRegression",
    "lowlevel": "LowLevel BagOfWords",
    "pooling": "PyramidPooling",
    "proposers": "Detr CocoFasterRCNN",
    "random_boxes": "RandomBoxes",
    "regions": "DetectedRegions Best",
    "roi_align": "RoIAlign",
    "sentiment": "SentimentModel",
    "siglip": "Siglip",
    "timm_networks": "Timm Clip",
    "tiny": "Tiny",
    "transformer": "Dense Patches Block AttentionPool Grid",
    "weak_regions": "WeakRegions",
    "whole": "WholeNetwork",
}


def get_import_path(cls):
    """Return the path at which `cls` is defined."""
    return f"{cls.__module__}.{cls.__name__}"


def run_report(output_directory, *run_directories):
    """Run `cois report`, and return the rows of its main table."""
    assert main(["report", *map(str, run_directories), "--out", str(output_directory)]) == 0
    return RunFiles(output_directory).read_table("table.csv")


def copy_with_encoder_target(run, destination, target):
    """Copy `run` to `destination`, with `target` as the encoder's class in its configuration."""
    shutil.copytree(run.directory, destination)
    config_path = destination / ".hydra/config.yaml"
    config_text = config_path.read_text(encoding="utf-8")
    previous_target = yaml.safe_load(config_text)["encoder"]["_target_"]
    config_path.write_text(config_text.replace(previous_target, target), encoding="utf-8")
    return destination


def test_released_model_reproduces_its_probabilities():
    image_root = generate_demo(40).root
    image_paths = [image_root / row["image"] for row in RELEASED_RUN.read_table("predictions.csv")]

    actual = load(RELEASED_RUN.directory, "cpu").predict_proba(image_paths)

    assert actual[:, 1] == pytest.approx(RELEASED_RUN.positive_probabilities, abs=1e-4)


def test_released_and_new_runs_share_a_report_row_after_classes_moved(small_run, tmp_path):
    rows = run_report(tmp_path, RELEASED_RUN.directory, small_run.directory)
    assert [row["settings_tried"] for row in rows] == ["2"]


@pytest.mark.parametrize(
    ("new_class", "expected_counts"),
    [(TimmBackbone, {"Timm": "2"}), (ClipBackbone, {"Timm": "1", "Clip": "1"})],
    ids=["renamed_class", "different_class"],
)
def test_report_rows_follow_stable_names_after_a_class_was_renamed(
    small_run, tmp_path, new_class, expected_counts
):
    released_target = "cois_lightning.models.timm_networks.Timm"
    old_run = copy_with_encoder_target(RELEASED_RUN, tmp_path / "old", released_target)
    new_run = copy_with_encoder_target(small_run, tmp_path / "new", get_import_path(new_class))

    rows = run_report(tmp_path / "report", old_run, new_run)

    assert {row["encoder"]: row["settings_tried"] for row in rows} == expected_counts


@pytest.mark.parametrize("module", FORMAT_1)
def test_format_1_target_resolves_to_its_class(module, tmp_path):
    for class_name in FORMAT_1[module].split():
        package_spec = {"_target_": f"cois_lightning.models.{module}.{class_name}"}
        spec = {"_target_": "mine.Tiny", "parts": [package_spec]}
        (tmp_path / "model.json").write_text(json.dumps({"format_version": 1, "spec": spec}))

        migrated_spec = SavedModel(tmp_path).spec

        actual_class = specs.resolve_target(migrated_spec["parts"][0])
        expected_name = "cois:SoftNMS" if class_name == "Best" else f"cois:{class_name}"
        assert get_stable_name(get_import_path(actual_class)) == expected_name
        assert migrated_spec["_target_"] == "mine.Tiny"


def test_every_model_class_in_conf_has_a_stable_name():
    targets = {
        target
        for path in CONFIG_DIRECTORY.rglob("*.yaml")
        for target in re.findall(r"_target_: (cois_lightning.models\S+)", path.read_text())
    }
    assert len(targets) > 20
    assert targets <= set(MODEL_CLASS_PATHS.values())


def test_every_registered_model_class_resolves():
    for target in MODEL_CLASS_PATHS.values():
        assert specs.resolve_target({"_target_": target})


def test_newer_format_is_rejected(tmp_path):
    (tmp_path / "model.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="newer COIS"):
        load(tmp_path)
