"""`cois evaluate` scores a saved model on a labeled dataset."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps
from scipy.stats import spearmanr
from sklearn.metrics import mean_absolute_error, roc_auc_score

from cois_lightning import load
from cois_lightning.cli import main
from tests.helpers.images import write_rater_table, write_tinted_images
from tests.helpers.pages import ParsedPage
from tests.helpers.training import (
    TINY_ENCODER_OVERRIDES,
    RunFiles,
    read_prediction_column,
    train_run,
)

# The label of an image on each scale, as a function of its orange fraction.
LABEL_FUNCTIONS = {
    "polarity": lambda warmth: "positive" if warmth > 0.5 else "negative",
    "rating": lambda warmth: round(1.5 + 3 * warmth, 2),
    "shade": lambda warmth: ("cold", "mild", "warm")[round(2 * warmth)],
    "emotion": lambda warmth: "awe" if warmth > 0.5 else "fear",
}


class TintedDataset:
    """Generated images that can be labeled on any scale of `LABEL_FUNCTIONS`."""

    def __init__(self, directory, image_count, first_index):
        self.directory = directory
        self.warmths = write_tinted_images(directory, image_count, first_index)

    def write_labels(self, scale):
        """Write the table `<scale>.csv`, and return the overrides that read it."""
        labels = {name: [LABEL_FUNCTIONS[scale](warmth)] for name, warmth in self.warmths.items()}
        return write_rater_table(self.directory / f"{scale}.csv", labels)

    def get_labels(self, scale, evaluation):
        """Return the label of each test image of `evaluation`."""
        rows = evaluation.read_table("predictions.csv")
        return [LABEL_FUNCTIONS[scale](self.warmths[row["image"]]) for row in rows]

    def predict_test_images(self, model_run, evaluation):
        """Return the results of the Python API for the test images of `evaluation`."""
        paths = [self.directory / row["image"] for row in evaluation.read_table("predictions.csv")]
        return load(model_run.directory, "cpu").predict(paths)


@pytest.fixture(scope="module")
def source_dataset(tmp_path_factory):
    """The dataset of the runs in `models`."""
    return TintedDataset(tmp_path_factory.mktemp("source"), 40, 0)


@pytest.fixture(scope="module")
def target_dataset(tmp_path_factory):
    """A dataset that shares no image with `source_dataset`."""
    return TintedDataset(tmp_path_factory.mktemp("target"), 20, 100)


@pytest.fixture(scope="module")
def models(source_dataset, tmp_path_factory):
    """A run of a linear probe, by the scale of its labels."""
    return {
        scale: train_run(
            tmp_path_factory.mktemp("model"),
            "model=probe",
            *source_dataset.write_labels(scale),
            base=TINY_ENCODER_OVERRIDES,
        )
        for scale in ("polarity", "rating", "shade")
    }


@pytest.fixture
def evaluate_model(tmp_path):
    """A function that runs `cois evaluate`, asserts its exit status, and returns its files."""

    def run_command(model_run, *args, expected_status=0, output_name="evaluation"):
        command = ["evaluate", "--model", str(model_run.directory), "--device", "cpu", *args]
        assert main([*command, f"out={tmp_path / output_name}"]) == expected_status
        return RunFiles(tmp_path / output_name)

    return run_command


def test_evaluation_on_source_dataset_reproduces_test_results(
    models, source_dataset, evaluate_model
):
    model = models["polarity"]
    evaluation = evaluate_model(model, *source_dataset.write_labels("polarity"))
    split_rows = model.read_table("split.csv")
    training_images = {row["image"] for row in split_rows if row["part"] != "test"}
    assert {row["image"] for row in evaluation.read_table("left_out.csv")} == training_images
    assert evaluation.metrics["seen_images"] == len(training_images)
    expected = model.positive_probabilities
    assert evaluation.positive_probabilities == pytest.approx(expected, abs=1e-5)
    assert evaluation.metrics["accuracy"] == model.metrics["accuracy"]


def test_region_model_keeps_method_name_and_probabilities(small_run, evaluate_model):
    evaluation = evaluate_model(small_run, "data=demo", "data.images=40")
    expected = small_run.positive_probabilities
    assert evaluation.positive_probabilities == pytest.approx(expected, abs=1e-4)
    training_row = ParsedPage(small_run.read_text("report.html")).tables["results"][2]
    evaluation_row = ParsedPage(evaluation.read_text("report.html")).tables["results"][2]
    assert evaluation_row[0].startswith(f"{training_row[0]}, trained on demo")
    assert evaluation_row[1] == training_row[1]


def test_dataset_of_only_training_duplicates_is_rejected(
    models, source_dataset, evaluate_model, tmp_path, capsys
):
    model = models["polarity"]
    training_paths = [
        source_dataset.directory / row["image"]
        for row in model.read_table("split.csv")
        if row["part"] == "train"
    ]
    shutil.copy(training_paths[0], tmp_path / "exact.png")
    ImageOps.mirror(Image.open(training_paths[1])).resize((128, 96)).save(tmp_path / "near.jpg")
    labels = {"exact.png": ["positive"], "near.jpg": ["negative"]}
    data_overrides = write_rater_table(tmp_path / "labels.csv", labels)
    evaluation = evaluate_model(model, *data_overrides, expected_status=2)
    assert "trained on all 2 of these images" in capsys.readouterr().err
    assert not evaluation.directory.exists()


@pytest.mark.slow
def test_classes_are_matched_by_name(models, target_dataset, evaluate_model):
    overrides = (*target_dataset.write_labels("shade"), "data.classes=[warm,mild,cold]")
    evaluation = evaluate_model(models["shade"], *overrides)
    labels = target_dataset.get_labels("shade", evaluation)
    results = target_dataset.predict_test_images(models["shade"], evaluation)
    predicted = [result.prediction for result in results]
    rows = evaluation.read_table("predictions.csv")
    assert [row["label"] for row in rows] == labels
    assert [row["prediction"] for row in rows] == predicted
    assert evaluation.metrics["accuracy"] == pytest.approx(np.mean(np.array(labels) == predicted))


@pytest.mark.parametrize(
    ("scale", "overrides"), [("rating", []), ("shade", ["data.classes=[cold,mild,warm]"])]
)
def test_polarity_model_on_other_scale_is_scored_by_correlation(
    models, target_dataset, evaluate_model, scale, overrides
):
    evaluation = evaluate_model(models["polarity"], *target_dataset.write_labels(scale), *overrides)
    results = target_dataset.predict_test_images(models["polarity"], evaluation)
    labels = read_prediction_column(evaluation, "label")
    expected = spearmanr(labels, [result.score for result in results]).statistic
    assert expected > 0.7
    assert evaluation.metrics["spearman"] == pytest.approx(expected, abs=1e-4)
    assert "mean_absolute_error" not in evaluation.metrics


def test_rating_model_on_ratings_is_scored_by_absolute_error(
    models, target_dataset, evaluate_model
):
    evaluation = evaluate_model(models["rating"], *target_dataset.write_labels("rating"))
    labels = target_dataset.get_labels("rating", evaluation)
    results = target_dataset.predict_test_images(models["rating"], evaluation)
    expected = mean_absolute_error(labels, [result.prediction for result in results])
    assert evaluation.metrics["mean_absolute_error"] == pytest.approx(expected, abs=1e-4)


def test_rating_model_on_polarity_is_scored_by_auc(models, target_dataset, evaluate_model):
    evaluation = evaluate_model(models["rating"], *target_dataset.write_labels("polarity"))
    is_positive = np.array(target_dataset.get_labels("polarity", evaluation)) == "positive"
    results = target_dataset.predict_test_images(models["rating"], evaluation)
    expected = roc_auc_score(is_positive, [result.prediction for result in results])
    assert evaluation.metrics["auc"] == pytest.approx(expected)


@pytest.mark.slow
def test_emotion_labels_require_polarity_option(models, target_dataset, evaluate_model, capsys):
    data_overrides = target_dataset.write_labels("emotion")
    evaluate_model(models["polarity"], *data_overrides, expected_status=2)
    assert "data.polarity=true" in capsys.readouterr().err
    evaluation = evaluate_model(models["polarity"], *data_overrides, "data.polarity=true")
    assert evaluation.metrics["auc"] > 0.9


def test_training_override_is_rejected(models, target_dataset, evaluate_model, capsys):
    data_overrides = target_dataset.write_labels("polarity")
    evaluate_model(models["polarity"], *data_overrides, "split=kfold", expected_status=2)
    assert "not split=kfold" in capsys.readouterr().err


@pytest.mark.slow
def test_cross_dataset_report_names_training_dataset_of_every_model(
    models, target_dataset, evaluate_model, tmp_path
):
    headline_metrics = {"polarity": "auc", "rating": "pearson"}
    evaluations = {
        (source, target): evaluate_model(
            models[source], *target_dataset.write_labels(target), output_name=f"{source}_{target}"
        )
        for source in headline_metrics
        for target in headline_metrics
    }
    directories = [str(run.directory) for run in (*evaluations.values(), models["polarity"])]
    assert main(["report", *directories, "--out", str(tmp_path / "report")]) == 0
    rows = RunFiles(tmp_path / "report").read_table("table.csv")
    assert len(rows) == 5
    for (source, target), evaluation in evaluations.items():
        method = f"probe with Tiny, trained on {source}.csv"
        (row,) = (row for row in rows if method in row["method"] and f"{target}.csv" in row["data"])
        metric = headline_metrics[target]
        assert float(row[metric]) == pytest.approx(evaluation.metrics[metric], abs=1e-6)
