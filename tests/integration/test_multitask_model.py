"""`cois train` and `cois evaluate` with a model that has the built-in model's architecture."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import pearsonr
from sklearn.metrics import roc_auc_score

from cois_lightning import load
from cois_lightning.cli import main
from cois_lightning.data.datasets.common import MIKELS_EMOTIONS, SENTIMENT_CLASSES
from tests.helpers.predict import capture_predict_rows, enter_photo_project
from tests.helpers.training import RunFiles, train_run


@pytest.fixture
def photo_paths(tmp_path, monkeypatch):
    """The paths of 12 distinct images in `photos/`, in a project with an empty cache."""
    return enter_photo_project(tmp_path, monkeypatch)


def write_labels(image_paths, label_column, labels):
    """Write `labels.csv`, and return the overrides that select it as the dataset."""
    lines = [f"{path},{label}\n" for path, label in zip(image_paths, labels, strict=True)]
    Path("labels.csv").write_text(f"image,{label_column}\n" + "".join(lines))
    return "data=table", "data.labels=labels.csv"


def evaluate_on_labels(model_directory, image_paths, label_column, labels, *args):
    """Run `cois evaluate` on a table of `labels`, and return its metrics."""
    shutil.rmtree("run", ignore_errors=True)
    data_overrides = write_labels(image_paths, label_column, labels)
    overrides = [*data_overrides, f"data.label_column={label_column}", "out=run"]
    assert main(["evaluate", "--model", str(model_directory), *overrides, *args]) == 0
    return RunFiles("run").metrics


def predict_column(model_directory, image_paths, output):
    """Return the model's value of `output` for each image."""
    return [prediction.columns[output] for prediction in load(model_directory).predict(image_paths)]


def test_training_and_prediction_share_one_encoder_pass(
    multitask_model, siglip, photo_paths, capsys, encoder_calls
):
    _, weights_path = siglip
    multitask_rows = capture_predict_rows(capsys, "photos", "--model", multitask_model)
    train_run(
        "study",
        *("model=probe", "encoder=siglip2_base", f"encoder.weights={weights_path}"),
        "encoder.size=64",
        *write_labels(photo_paths, "label", "ab" * 6),
        base=("trainer.precision=32", "logger=none", "split.val=0.3"),
    )
    assert len(encoder_calls) == 12

    model_args = ("--model", multitask_model, "--model", "study")
    joint_rows = capture_predict_rows(capsys, "photos", *model_args, "--no-cache")
    assert len(encoder_calls) == 24

    probe_rows = capture_predict_rows(capsys, "photos", "--model", "study")
    for actual, multitask, probe in zip(joint_rows, multitask_rows, probe_rows, strict=True):
        assert float(actual["score"]) == pytest.approx(float(multitask["score"]), abs=1e-5)
        assert float(actual["study_p_b"]) == pytest.approx(float(probe["p_b"]), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("label_column", "output", "args"),
    [
        ("arousal", "arousal", ()),
        ("valence", "score", ()),
        ("mood", "arousal", ("--output", "arousal")),
    ],
)
def test_evaluate_correlates_ratings_with_the_matching_output(
    multitask_model, photo_paths, label_column, output, args
):
    ratings = np.arange(12) * 1.5
    expected = pearsonr(ratings, predict_column(multitask_model, photo_paths, output)).statistic

    metrics = evaluate_on_labels(multitask_model, photo_paths, label_column, ratings, *args)

    assert metrics["pearson"] == pytest.approx(expected, abs=1e-3)


def test_evaluate_ranks_binary_labels_by_score(multitask_model, photo_paths):
    labels = ["negative", "positive"] * 6
    expected = roc_auc_score(labels, predict_column(multitask_model, photo_paths, "score"))

    metrics = evaluate_on_labels(multitask_model, photo_paths, "label", labels)

    assert metrics["auc"] == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("output", "labels"),
    [("emotion", (MIKELS_EMOTIONS * 2)[:12]), ("prediction", SENTIMENT_CLASSES * 4)],
)
def test_evaluate_compares_classes_with_the_matching_output(
    multitask_model, photo_paths, output, labels
):
    predicted_labels = predict_column(multitask_model, photo_paths, output)
    expected = np.mean(np.array(predicted_labels) == np.array(labels))

    metrics = evaluate_on_labels(multitask_model, photo_paths, "label", labels)

    assert metrics["accuracy"] == pytest.approx(expected)
