"""The option `metrics` adds torchmetrics to a run's results, and votes add their own measures."""

import numpy as np
import pytest
from scipy.stats import entropy
from sklearn.metrics import average_precision_score, cohen_kappa_score, r2_score
from torchmetrics.classification import MulticlassCohenKappa

from cois_lightning.cli import main
from cois_lightning.data.datasets.demo import generate_demo
from cois_lightning.errors import UserError
from cois_lightning.evaluation.predictions import Predictions, RatingPredictions
from cois_lightning.report.metric_specs import check_custom_metric_names
from cois_lightning.runs.custom_metrics import compute_custom_metric, compute_custom_metrics
from tests.helpers.reports import make_predictions
from tests.helpers.training import TINY_ENCODER_OVERRIDES, RunFiles, train_run

THREE_CLASS_PREDICTIONS = make_predictions(1, classes=("a", "b", "c"))
BINARY_SPEC = {"_target_": "torchmetrics.classification.BinaryAveragePrecision"}


class UserKappa(MulticlassCohenKappa):
    """A metric from outside the package and its dependencies."""


def test_task_and_class_count_are_filled_in():
    predictions = THREE_CLASS_PREDICTIONS
    actual = compute_custom_metric("kappa", {"_target_": "torchmetrics.CohenKappa"}, predictions)
    assert actual == pytest.approx(cohen_kappa_score(predictions.labels, predictions.predicted))


def test_binary_metric_receives_probability_of_second_class():
    predictions = make_predictions(1)
    expected = average_precision_score(predictions.labels, predictions.probabilities[:, 1])
    assert compute_custom_metric("ap", BINARY_SPEC, predictions) == pytest.approx(expected)


def test_regression_metric_receives_ratings():
    labels = np.array([1, 2, 4], "f4")
    predicted = np.array([2, 2, 3], "f4")
    predictions = RatingPredictions(np.array(list("abc")), np.ones(3), labels, predicted)
    actual = compute_custom_metric("r2", {"_target_": "torchmetrics.R2Score"}, predictions)
    assert actual == pytest.approx(r2_score(labels, predicted))


@pytest.mark.parametrize(
    ("spec", "expected_message"),
    [
        ("kappa", "has no _target_"),
        ({"_target_": "torch.nn.Identity"}, "not a torchmetrics.Metric"),
        ({"_target_": "torchmetrics.ConfusionMatrix"}, "return one number"),
        (BINARY_SPEC, "has 3 classes"),
    ],
)
def test_invalid_metric_is_rejected(spec, expected_message):
    with pytest.raises(UserError, match=expected_message):
        compute_custom_metric("score", spec, THREE_CLASS_PREDICTIONS)


def test_metric_that_fails_after_training_is_undefined():
    assert compute_custom_metrics({"ap": BINARY_SPEC}, THREE_CLASS_PREDICTIONS) == {"ap": None}


@pytest.mark.parametrize("name", ["accuracy", "model", "method", "auc_low", "a b"])
def test_reserved_or_invalid_name_is_rejected(name):
    with pytest.raises(UserError, match="reserved"):
        check_custom_metric_names([name])


@pytest.mark.slow
def test_objective_that_dataset_lacks_is_rejected_before_training(train_expecting_error, tmp_path):
    message = train_expecting_error("model=transfer", "objective=kl_divergence")
    assert "not recorded for this model and dataset" in message
    assert not (tmp_path / "rejected").exists()


@pytest.mark.slow
def test_run_records_custom_metric_and_distribution_measures(tmp_path, capsys):
    dataset = generate_demo(40)
    positive_counts = dict(zip(dataset.images, np.arange(40) % 6, strict=True))
    lines = [f"{image},{5 - count},{count}" for image, count in positive_counts.items()]
    (tmp_path / "votes.csv").write_text("\n".join(["image,negative,positive", *lines]))
    data_overrides = (
        *("data=table", f"data.root={dataset.root}", f"data.labels={tmp_path / 'votes.csv'}"),
        "data.vote_columns=negative,positive",
    )
    run = train_run(
        tmp_path / "run",
        *("model=transfer", "recipe.epochs=1", f"+metrics.kappa._target_={__name__}.UserKappa"),
        base=(*data_overrides, *TINY_ENCODER_OVERRIDES),
    )

    def compute_expected_divergence(directory):
        predictions = Predictions.read(directory / "predictions.csv")
        votes = [[5 - positive_counts[name], positive_counts[name]] for name in predictions.images]
        return pytest.approx(entropy(votes, predictions.probabilities, axis=1).mean(), abs=1e-5)

    predictions = Predictions.read(run.directory / "predictions.csv")
    expected_kappa = cohen_kappa_score(predictions.labels, predictions.predicted)
    assert run.metrics["kappa"] == pytest.approx(expected_kappa, abs=1e-6)
    assert run.metrics["kl_divergence"] == compute_expected_divergence(run.directory)
    assert {"kappa", "clark"} <= run.metrics["validation"].keys()
    assert run.metrics["own_code"] is None
    assert {"kappa", "Canberra"} <= set(capsys.readouterr().out.split())

    evaluation = RunFiles(tmp_path / "evaluation")
    options = ("--model", str(run.directory), "--out", str(evaluation.directory))
    assert main(["evaluate", *data_overrides, *options]) == 0
    assert evaluation.metrics["kl_divergence"] == compute_expected_divergence(evaluation.directory)
