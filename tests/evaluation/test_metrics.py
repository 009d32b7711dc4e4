"""Classification metrics and their confidence intervals."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics as sklearn_metrics

from cois_lightning.evaluation.confidence_intervals import (
    compute_confidence_intervals,
    compute_wilson_interval,
)
from cois_lightning.evaluation.metrics import average_over_folds, to_scalars
from cois_lightning.evaluation.predictions import POLARITIES, Predictions
from cois_lightning.runs.metrics import compute_fold_metrics


def make_imbalanced_predictions(seed, class_count, image_count=120, fold_count=1):
    """Return predictions with tied probabilities, on classes of increasing prevalence."""
    rng = np.random.default_rng(seed)
    class_weights = np.arange(1, class_count + 1)
    labels = rng.choice(class_count, image_count, p=class_weights / class_weights.sum())
    noise = rng.normal(size=(image_count, class_count)).round(1)
    odds = np.exp(noise + np.eye(class_count)[labels])
    probabilities = (odds / odds.sum(axis=1, keepdims=True)).astype(np.float32)
    classes = list("abcdef"[:class_count])
    indices = np.arange(image_count)
    return Predictions(classes, indices.astype(str), indices % fold_count, labels, probabilities)


def compute_sklearn_metrics(fold, weights=None):
    """Return scikit-learn's values of the metrics, over the classes that `fold` has labels of."""
    labels = fold.labels
    predicted = fold.predicted
    aucs = [
        sklearn_metrics.roc_auc_score(
            labels == label, fold.probabilities[:, label], sample_weight=weights
        )
        for label in set(labels)
    ]
    return {
        "accuracy": sklearn_metrics.accuracy_score(labels, predicted, sample_weight=weights),
        "balanced_accuracy": sklearn_metrics.recall_score(
            labels, predicted, labels=np.unique(labels), average="macro", sample_weight=weights
        ),
        "macro_f1": sklearn_metrics.f1_score(
            labels, predicted, average="macro", sample_weight=weights
        ),
        "auc": np.mean(aucs),
    }


@pytest.mark.parametrize("class_count", [2, 3, 6])
@pytest.mark.parametrize("seed", range(3))
def test_metrics_match_scikit_learn(seed, class_count):
    fold = make_imbalanced_predictions(seed, class_count)
    actual = compute_fold_metrics(fold)
    expected = compute_sklearn_metrics(fold)
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    expected_confusion = sklearn_metrics.confusion_matrix(fold.labels, fold.predicted)
    assert fold.compute_class_details()["confusion"] == expected_confusion.tolist()


@pytest.mark.parametrize("class_count", [2, 3, 6])
@pytest.mark.parametrize("seed", range(3))
def test_weighted_metrics_match_scikit_learn(seed, class_count):
    fold = make_imbalanced_predictions(seed, class_count)
    weights = np.random.default_rng(seed).exponential(size=(120, 1))
    actual = to_scalars(average_over_folds([fold.compute_weighted_metrics(weights)]))
    assert actual == pytest.approx(compute_sklearn_metrics(fold, weights[:, 0]))


def test_ordinal_classes_add_absolute_error_and_kappa():
    fold = make_imbalanced_predictions(0, 5)
    actual = compute_fold_metrics(fold, ordered=True)
    expected_error = sklearn_metrics.mean_absolute_error(fold.labels, fold.predicted)
    assert actual["mean_absolute_error"] == pytest.approx(expected_error)
    kappa = sklearn_metrics.cohen_kappa_score(fold.labels, fold.predicted, weights="quadratic")
    assert actual["weighted_kappa"] == pytest.approx(kappa, abs=1e-6)


def test_class_absent_from_fold_has_undefined_auc():
    fold = make_imbalanced_predictions(0, 3)
    fold = fold.select_rows(fold.labels > 0)
    actual = compute_fold_metrics(fold)
    expected = compute_sklearn_metrics(fold)
    assert actual["auc_per_class"]["a"] is None
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-6)


def test_single_class_fold_has_undefined_auc():
    fold = make_imbalanced_predictions(0, 3)
    fold = fold.select_rows(fold.labels == 2)
    assert compute_fold_metrics(fold)["auc"] is None
    assert compute_confidence_intervals(fold)["auc"] is None


@pytest.mark.parametrize(("correct_count", "image_count"), [(200, 254), (20, 20), (0, 5)])
def test_wilson_interval_matches_scipy(correct_count, image_count):
    expected = binomtest(correct_count, image_count).proportion_ci(method="wilson")
    actual = compute_wilson_interval(correct_count / image_count, image_count)
    assert actual == pytest.approx(list(expected), abs=1e-6)


@pytest.mark.slow
def test_intervals_have_nominal_coverage():
    population = make_imbalanced_predictions(999, 2, image_count=50_000)
    samples = [make_imbalanced_predictions(seed, 2, 200, fold_count=2) for seed in range(60)]
    intervals = [compute_confidence_intervals(sample) for sample in samples]
    for name, true_value in compute_sklearn_metrics(population).items():
        bounds = [sample_intervals[name] for sample_intervals in intervals]
        assert sum(low <= true_value <= high for low, high in bounds) >= 51
        assert all(high - low < 0.17 for low, high in bounds)


def test_rare_class_has_full_weight_when_most_folds_lack_it():
    indices = np.arange(60)
    labels = np.array([0, 0] + [1] * 58)
    always_positive = np.tile(np.float32([0.1, 0.9]), (60, 1))
    predictions = Predictions(POLARITIES, indices.astype(str), indices % 5, labels, always_positive)
    assert predictions.compute_metrics()["balanced_accuracy"] == 0.5
    low, high = compute_confidence_intervals(predictions)["balanced_accuracy"]
    assert low <= 0.5
    assert high > 0.6


def test_class_absent_from_test_set_makes_macro_averages_undefined():
    predictions = make_imbalanced_predictions(0, 3).assign_expected_classes(np.arange(3))
    predictions = predictions.select_rows(predictions.labels > 0)
    metrics = predictions.compute_metrics()
    intervals = compute_confidence_intervals(predictions)
    assert predictions.compute_class_details()["absent_classes"] == ["a"]
    assert metrics["accuracy"] > 0
    for name in ("balanced_accuracy", "macro_f1", "auc"):
        assert metrics[name] is None
        assert intervals[name] is None


def test_perfect_predictions_have_no_zero_width_interval():
    predictions = make_imbalanced_predictions(0, 2)
    perfect = replace(predictions, probabilities=np.eye(2, dtype="f4")[predictions.labels])
    intervals = compute_confidence_intervals(perfect)
    assert all(bounds is None or bounds[0] < bounds[1] for bounds in intervals.values())
    assert intervals["balanced_accuracy"][0] < 0.99
