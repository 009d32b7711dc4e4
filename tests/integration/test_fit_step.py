"""Which images the `fit` step of a model's components receives during a run."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from cois_lightning import load
from cois_lightning.models.encoders.descriptors import DenseSift
from cois_lightning.models.encoders.lowlevel import BagOfWords
from cois_lightning.models.fusion import Concatenation
from cois_lightning.models.heads.logistic import LogisticRegression
from cois_lightning.models.pooling import PyramidPooling
from tests.helpers.images import make_photo
from tests.helpers.model_inputs import stack_images
from tests.helpers.training import read_prediction_column, train_run

FIT_INPUT_LENGTHS = {}


class RecordingPooling(PyramidPooling):
    """A pooling that records the row counts of its `fit` inputs."""

    def fit(self, feature_maps, regions, context):
        inputs = (feature_maps, regions.boxes, context.targets.labels)
        FIT_INPUT_LENGTHS["pooling"] = list(map(len, inputs))


class RecordingFusion(Concatenation):
    """A fusion that records the row counts of its `fit` inputs."""

    def fit(self, global_features, region_features, present, context):
        inputs = (global_features, region_features, present, context.targets.labels)
        FIT_INPUT_LENGTHS["fusion"] = list(map(len, inputs))


class MemorizingHead(torch.nn.Module):
    """A head that returns the labels of its training images, and zero logits for any other."""

    def __init__(self, width, classes):
        super().__init__()

    def fit(self, features, context):
        self.training_features = features
        self.soft_labels = context.targets.shares

    def forward(self, features):
        distances = (features[:, None] - self.training_features).norm(dim=2)
        return 9 * (distances < 1e-4).float() @ self.soft_labels


def count_split_images(run):
    """Return the number of images in each split of a run."""
    return Counter(row["part"] for row in run.read_table("split.csv"))


def count_training_hashes(run):
    """Return the number of training images that a run's saved model lists."""
    return len(json.loads(run.read_text("model/model.json"))["training_images"])


def test_solver_receives_no_test_image(tmp_path, monkeypatch):
    row_counts = []
    fit = LogisticRegression.fit

    def record_fit(head, features, context):
        row_counts.append(len(features))
        return fit(head, features, context)

    monkeypatch.setattr(LogisticRegression, "fit", record_fit)
    run = train_run(tmp_path, "model=probe")
    assert row_counts == [40 - run.metrics["test_images"]]
    assert run.metrics["trained_layers"] == []
    assert run.read_table("history.csv") == []


def test_solver_head_with_trainable_layers_is_rejected(train_expecting_error):
    assert "train_from=none" in train_expecting_error("head=logistic")


def test_fitted_head_is_validated_on_held_out_images(tmp_path):
    head_overrides = (f"head._target_={__name__}.MemorizingHead", "~head.votes", "~head.order")
    run = train_run(tmp_path, "model=probe", *head_overrides)
    assert run.metrics["validation"]["auc"] == 0.5


def test_pooling_and_fusion_are_fitted_on_training_images_only(tmp_path):
    run = train_run(
        tmp_path,
        f"pooling._target_={__name__}.RecordingPooling",
        f"fusion._target_={__name__}.RecordingFusion",
        "detector=random",
    )
    train_count = count_split_images(run)["train"]
    assert FIT_INPUT_LENGTHS["pooling"] == [train_count] * 3
    assert FIT_INPUT_LENGTHS["fusion"] == [train_count] * 4


@pytest.mark.slow
def test_saved_lowlevel_model_uses_codebook_of_training_images(tmp_path, monkeypatch):
    fitted_descriptors = []
    fit = BagOfWords.fit

    def record_fit(bag, descriptors, seed):
        fitted_descriptors.extend(map(bytes, descriptors.numpy()))
        fit(bag, descriptors, seed)

    monkeypatch.setattr(BagOfWords, "fit", record_fit)
    root = tmp_path / "dataset"
    for class_name, tint in (("cold", (0, 0, 60)), ("warm", (60, 0, 0))):
        (root / class_name).mkdir(parents=True)
        for index in range(15):
            pixels = np.asarray(make_photo([index, *tint], 48, 48)) // 2 + np.uint8(tint)
            Image.fromarray(pixels).save(root / class_name / f"{index}.png")
    run = train_run(
        tmp_path / "run",
        "model=lowlevel",
        "encoder.size=48",
        "encoder.words=20",
        "data=concepts",
        f"data.root={root}",
        base=("trainer.accelerator=cpu", "logger=none", "loader.workers=0"),
    )
    assert run.metrics["auc"] > 0.85

    test_images = [Image.open(root / row["image"]) for row in run.read_table("predictions.csv")]
    actual = load(run.directory, "cpu").predict_proba(test_images)[:, 1]
    np.testing.assert_allclose(actual, read_prediction_column(run, "p_warm"), atol=1e-4)

    test_descriptors = DenseSift()(stack_images(*test_images)).flatten(0, 2).numpy()
    assert len(fitted_descriptors) == 25 * (30 - len(test_images))  # 25 patches per image
    assert set(fitted_descriptors).isdisjoint(map(bytes, test_descriptors))


def test_label_budget_includes_validation_images(tmp_path):
    run = train_run(tmp_path, "model=probe", "label_budget=10", "calibrate=true")
    assert count_split_images(run) == {"test": 8, "train": 8, "val": 2}
    assert count_training_hashes(run) == 10


@pytest.mark.slow
def test_refit_uses_all_images_and_keeps_cross_validation_predictions(tmp_path):
    plain_run = train_run(tmp_path / "plain", "model=probe", "split=kfold")
    refit_run = train_run(tmp_path / "refit", "model=probe", "split=kfold", "refit=true")
    assert refit_run.read_text("predictions.csv") == plain_run.read_text("predictions.csv")
    assert count_training_hashes(refit_run) == 40
