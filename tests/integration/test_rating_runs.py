"""Training on continuous ratings: the metrics, the saved model and the report."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import pearsonr

from cois_lightning import load
from cois_lightning.cli import main
from cois_lightning.evaluation.agreement import compute_krippendorff_alpha
from tests.helpers.images import write_rater_table, write_tinted_images
from tests.helpers.pages import ParsedPage
from tests.helpers.rating_metrics import compute_reference_metrics
from tests.helpers.training import (
    TINY_ENCODER_OVERRIDES,
    RunFiles,
    read_prediction_column,
    train_run,
)
from tests.helpers.wandb_runs import OfflineRun

TWO_FOLDS = ("split=kfold", "split.folds=2")


@dataclass
class RatedDataset:
    """An image directory, its ratings by file name, and the overrides of a run on it."""

    directory: Path
    ratings: dict
    overrides: tuple


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """40 images that two raters rated by warmth, in a table that also lists a missing image."""
    directory = tmp_path_factory.mktemp("rated")
    ratings = {
        name: (round(11 + 8 * warmth - 0.4, 2), round(11 + 8 * warmth + 0.4, 2))
        for name, warmth in write_tinted_images(directory).items()
    }
    table_ratings = ratings | {"missing.png": (12.5, 13.5)}
    data_overrides = write_rater_table(directory / "labels.csv", table_ratings)
    return RatedDataset(directory, ratings, (*TINY_ENCODER_OVERRIDES, *data_overrides))


@pytest.fixture(scope="module")
def probe(dataset, tmp_path_factory):
    """A two-fold run of a linear probe."""
    directory = tmp_path_factory.mktemp("probe")
    return train_run(directory, "model=probe", *TWO_FOLDS, base=dataset.overrides)


def read_split_ratings(run, dataset, fold, *splits):
    """Return the mean rating of each image that is in one of `splits` in `fold`."""
    rows = [row for row in run.read_table("split.csv") if int(row["fold"]) == fold]
    return np.array(
        [np.mean(dataset.ratings[row["image"]]) for row in rows if row["part"] in splits]
    )


def test_label_is_mean_rating(probe, dataset):
    rows = probe.read_table("predictions.csv")
    assert list(rows[0]) == ["image", "fold", "label", "prediction"]
    expected = [np.mean(dataset.ratings[row["image"]]) for row in rows]
    assert read_prediction_column(probe, "label") == pytest.approx(expected)


def test_metrics_match_predictions_file(probe):
    labels = read_prediction_column(probe, "label")
    predicted = read_prediction_column(probe, "prediction")
    folds = read_prediction_column(probe, "fold")
    fold_metrics = [
        compute_reference_metrics(labels[folds == fold], predicted[folds == fold])
        for fold in (1, 2)
    ]
    assert "accuracy" not in probe.metrics
    for name in fold_metrics[0]:
        expected = np.mean([metrics[name] for metrics in fold_metrics])
        assert probe.metrics[name] == pytest.approx(expected, abs=1e-4)


def test_probe_outperforms_constant_prediction(probe):
    assert probe.metrics["mean_absolute_error"] < probe.metrics["constant_mean_absolute_error"] / 2


def test_rating_range_comes_from_training_images(probe, dataset):
    ratings = read_split_ratings(probe, dataset, 1, "train", "val")
    margin = np.ptp(ratings) / 20
    actual = json.loads(probe.read_text("model/model.json"))["rating_range"]
    assert actual == pytest.approx([ratings.min() - margin, ratings.max() + margin])


def test_constant_prediction_is_mean_of_training_images(probe, dataset):
    errors = []
    for fold in (1, 2):
        constant = read_split_ratings(probe, dataset, fold, "train").mean()
        errors.append(abs(read_split_ratings(probe, dataset, fold, "test") - constant).mean())
    assert probe.metrics["constant_mean_absolute_error"] == pytest.approx(np.mean(errors), abs=1e-4)


def test_saved_model_reproduces_test_predictions(probe, dataset):
    rows = [row for row in probe.read_table("predictions.csv") if row["fold"] == "1"]
    results = load(probe.directory, "cpu").predict(
        [dataset.directory / row["image"] for row in rows]
    )
    expected = [float(row["prediction"]) for row in rows]
    assert [result.prediction for result in results] == pytest.approx(expected, abs=1e-3)
    assert pearsonr([result.score for result in results], expected).statistic == pytest.approx(1)


def test_agreement_pairs_prediction_with_every_rating(probe, dataset):
    pairs = [
        (float(row["prediction"]), rating)
        for row in probe.read_table("predictions.csv")
        for rating in dataset.ratings[row["image"]]
    ]
    rater_alpha = compute_krippendorff_alpha(list(dataset.ratings.values()), "interval")
    assert probe.metrics["agreement"] == {
        "level": "interval",
        "raters": pytest.approx(rater_alpha, abs=1e-4),
        "model": pytest.approx(compute_krippendorff_alpha(pairs, "interval"), abs=1e-4),
    }


def test_excluded_images_are_listed(probe):
    assert probe.read_table("left_out.csv") == [{"image": "missing.png", "reason": "is missing"}]


def test_report_shows_largest_error_first(probe):
    errors = read_prediction_column(probe, "label") - read_prediction_column(probe, "prediction")
    expected = probe.read_table("predictions.csv")[abs(errors).argmax()]["image"]
    assert ParsedPage(probe.read_text("report.html")).find_images()[0]["alt"] == expected


def test_report_plots_every_prediction(probe):
    page = ParsedPage(probe.read_text("report.html"))
    assert sum(tag == "circle" for tag, _ in page.tags) == 40


def test_report_shows_rater_agreement(probe):
    page = ParsedPage(probe.read_text("report.html"))
    assert page.tables["agreement"][1][-1] == f"{probe.metrics['agreement']['raters']:.3f}"


@pytest.mark.slow
def test_gradient_descent_learns_ratings_and_is_compared_with_probe(probe, dataset, tmp_path):
    recipe = ("recipe.epochs=30", "recipe.head_lr=0.03", "recipe.dropout=0")
    run = train_run(tmp_path / "run", "model=transfer", *TWO_FOLDS, *recipe, base=dataset.overrides)
    assert run.metrics["mean_absolute_error"] < run.metrics["constant_mean_absolute_error"] / 2
    # The targets are soft labels, so their entropy is a lower bound of the loss.
    assert min(float(row["train/loss"]) for row in run.read_table("history.csv")) > 0.4

    assert main(["report", str(probe.directory), str(run.directory), "--out", str(tmp_path)]) == 0
    tables = ParsedPage(RunFiles(tmp_path).read_text("report.html")).tables
    assert tables["results"][1][2:] == ["Pearson r", "mean absolute error"]
    assert tables["results"][-1][0] == "mean rating"
    expected_difference = run.metrics["pearson"] - probe.metrics["pearson"]
    assert float(tables["paired"][1][2].split()[0]) == pytest.approx(expected_difference, abs=1e-3)


@pytest.mark.slow
def test_rating_metrics_are_logged_to_wandb(dataset, tmp_path):
    run = train_run(tmp_path, "model=probe", "logger=offline", base=dataset.overrides)
    summary = OfflineRun(run).summary
    assert summary["test/pearson"] == run.metrics["pearson"]
    assert summary["test/agreement/model"] == run.metrics["agreement"]["model"]


def test_classification_only_loss_is_rejected(dataset, train_expecting_error):
    overrides = ("model=transfer", "loss=one_against_rest")
    assert "loss=cross_entropy" in train_expecting_error(*overrides, base=dataset.overrides)
