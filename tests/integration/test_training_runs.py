"""The outputs of a training run, and the options that must not change them."""

import json

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, roc_auc_score

from cois_lightning.data.datasets.demo import generate_demo
from cois_lightning.data.image_io import inspect_image
from cois_lightning.tasks.detector import DetectorTask
from cois_lightning.training import time_estimate
from tests.helpers.training import train_run


@pytest.mark.parametrize(
    ("file_name", "expected_header"),
    [
        ("split.csv", "image,fold,part"),
        ("predictions.csv", "image,fold,label,prediction,p_negative,p_positive"),
        ("regions.csv", "image,fold,rank,class,score,x1,y1,x2,y2,contribution"),
    ],
)
def test_output_table_has_expected_header(small_run, file_name, expected_header):
    assert small_run.read_text(file_name).splitlines()[0] == expected_header


def test_run_records_its_overrides(small_run):
    assert "data.images=40" in small_run.read_text(".hydra/overrides.yaml")


def test_model_is_saved_as_json_and_safetensors(small_run):
    suffixes = {path.suffix for path in (small_run.directory / "model").iterdir()}
    assert suffixes == {".json", ".safetensors"}


def test_finished_run_has_no_checkpoints(small_run):
    assert not (small_run.directory / "checkpoints").exists()


def test_model_lists_training_and_validation_images(small_run):
    root = generate_demo(40).root
    images = [row["image"] for row in small_run.read_table("split.csv") if row["part"] != "test"]
    expected = {inspect_image(root / image).sha256 for image in images}
    metadata = json.loads(small_run.read_text("model/model.json"))
    assert set(metadata["training_images"]) == expected


@pytest.mark.slow
def test_kfold_metrics_average_folds_that_test_every_image_once(tmp_path):
    run = train_run(tmp_path, "split=kfold", "split.folds=2")
    rows = run.read_table("predictions.csv")
    assert sorted(row["image"] for row in rows) == generate_demo(40).images

    accuracies = []
    aucs = []
    for fold_number in ("1", "2"):
        fold_rows = [row for row in rows if row["fold"] == fold_number]
        labels = [row["label"] for row in fold_rows]
        accuracies.append(accuracy_score(labels, [row["prediction"] for row in fold_rows]))
        aucs.append(roc_auc_score(labels, [float(row["p_positive"]) for row in fold_rows]))
    assert run.metrics["accuracy"] == pytest.approx(np.mean(accuracies))
    assert run.metrics["auc"] == pytest.approx(np.mean(aucs))
    assert run.metrics["majority_accuracy"] == 0.5


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(["loader.resident_gb=0"], id="streamed"),
        pytest.param(["loader.workers=2", "cache=false"], id="workers", marks=pytest.mark.slow),
    ],
)
def test_data_loading_options_do_not_change_outputs(small_run, tmp_path, overrides):
    run = train_run(tmp_path, *overrides)
    assert run.read_text("predictions.csv") == small_run.read_text("predictions.csv")
    assert run.read_text("regions.csv") == small_run.read_text("regions.csv")


@pytest.fixture(scope="module")
def detector_batch_indices():
    """The dataset indices in the detector's training batches, which `uncached_run` collects."""
    return set()


@pytest.fixture(scope="module")
def uncached_run(tmp_path_factory, detector_batch_indices):
    """The run of `small_run`, with cache=false."""
    training_step = DetectorTask.training_step

    def record_indices(self, batch, batch_index):
        detector_batch_indices.update(batch["index"].tolist())
        return training_step(self, batch, batch_index)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DetectorTask, "training_step", record_indices)
        return train_run(tmp_path_factory.mktemp("uncached_run"), "cache=false")


def test_cache_does_not_change_outputs(small_run, uncached_run):
    assert uncached_run.read_text("predictions.csv") == small_run.read_text("predictions.csv")
    assert uncached_run.read_text("regions.csv") == small_run.read_text("regions.csv")


def test_detector_trains_on_training_split_only(uncached_run, detector_batch_indices):
    images = generate_demo(40).images
    rows = uncached_run.read_table("split.csv")
    expected = {row["image"] for row in rows if row["part"] == "train"}
    assert {images[index] for index in detector_batch_indices} == expected


@pytest.mark.slow
def test_training_from_cached_features_matches_training_from_pixels(tmp_path):
    overrides = ("recipe.train_from=conv3", "regions.count=0")
    cached_run = train_run(tmp_path / "cached", *overrides, "augment=none")
    pixel_run = train_run(tmp_path / "pixels", *overrides, "augment.transforms.0.p=0")
    np.testing.assert_allclose(
        cached_run.positive_probabilities, pixel_run.positive_probabilities, atol=1e-5
    )


@pytest.mark.slow
def test_validation_loss_selects_epoch_and_stops_training(tmp_path):
    overrides = ("regions.count=0", "recipe.schedule=constant", "recipe.head_lr=0.3")
    full_run = train_run(tmp_path / "full", *overrides, "recipe.epochs=8")
    losses = [float(row["val/loss"]) for row in full_run.read_table("history.csv")]
    best_epoch = int(np.argmin(losses)) + 1
    assert best_epoch < 8
    assert full_run.metrics["folds"][0]["epoch"] == best_epoch

    truncated_run = train_run(
        tmp_path / "truncated", *overrides, f"trainer.max_epochs={best_epoch}"
    )
    assert truncated_run.read_text("predictions.csv") == full_run.read_text("predictions.csv")

    stopped_run = train_run(
        tmp_path / "stopped", *overrides, "recipe.epochs=8", "recipe.patience=2"
    )
    # Training stops at the first epoch that is two after the best one so far.
    last_epoch = next(epoch for epoch in range(1, 9) if epoch == np.argmin(losses[:epoch]) + 1 + 2)
    assert last_epoch < 8
    assert len(stopped_run.read_table("history.csv")) == last_epoch
    assert stopped_run.metrics["folds"][0]["epoch"] == last_epoch - 2


def test_long_cpu_run_suggests_quick_recipe_without_switching(
    small_run, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(time_estimate, "_measure_seconds", lambda context, function: 5000)
    run = train_run(tmp_path)
    messages = capsys.readouterr().err
    assert " h on cpu" in messages
    assert "recipe=quick" in messages
    assert run.read_text("predictions.csv") == small_run.read_text("predictions.csv")
