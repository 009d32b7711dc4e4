"""Compute the scores in `metrics.json` from the predictions of a trained or a loaded model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torchmetrics.functional import classification, regression

from cois_lightning.config.specs import Spec
from cois_lightning.data.image_dataset import ImageDataset
from cois_lightning.evaluation.agreement import compute_rater_and_model_alphas
from cois_lightning.evaluation.confidence_intervals import compute_confidence_intervals
from cois_lightning.evaluation.label_distribution import (
    compute_distribution_metrics,
    compute_log_loss,
)
from cois_lightning.evaluation.metrics import average_defined_values
from cois_lightning.evaluation.predictions import AnyPredictions, Predictions, RatingPredictions
from cois_lightning.runs.custom_metrics import compute_custom_metrics
from cois_lightning.targets import Targets

_CALIBRATION_BIN_COUNT = 10


def compute_fold_metrics(
    predictions: AnyPredictions,
    ordered: bool = False,
    metric_specs: Mapping[str, Spec] | None = None,
) -> dict[str, Any]:
    """Compute the metrics of one fold, including those that get no confidence interval.

    Args:
        predictions: The predictions of one fold.
        ordered: Whether the classes are ordinal levels.
        metric_specs: The specs of the custom metrics, by name.

    Returns:
        The metrics by name. Classes add the log loss and the calibration error, and votes add the
        measures of label-distribution learning. More than two ordinal levels add the mean absolute
        error and the quadratically weighted kappa.
    """
    scores = predictions.compute_metrics() | compute_custom_metrics(metric_specs or {}, predictions)
    if not isinstance(predictions, Predictions):
        return scores
    scores["log_loss"] = compute_log_loss(predictions.labels, predictions.probabilities)
    if predictions.votes is not None:
        scores |= compute_distribution_metrics(predictions.votes, predictions.probabilities)
    class_count = len(predictions.classes)
    probabilities = torch.tensor(predictions.probabilities).float()
    labels = torch.tensor(predictions.labels)
    calibration_error = classification.multiclass_calibration_error(
        probabilities, labels, class_count, _CALIBRATION_BIN_COUNT
    )
    scores["calibration_error"] = float(calibration_error)
    if ordered and class_count > 2:
        predicted = probabilities.argmax(dim=1)
        kappa = classification.multiclass_cohen_kappa(predicted, labels, class_count, "quadratic")
        scores["mean_absolute_error"] = float(regression.mean_absolute_error(predicted, labels))
        scores["weighted_kappa"] = float(kappa) if kappa.isfinite() else None
    return scores


def compute_mean_metrics(
    predictions: AnyPredictions,
    dataset: ImageDataset,
    ordered: bool,
    metric_specs: Mapping[str, Spec] | None = None,
) -> dict[str, Any]:
    """Average the metrics over the folds, for all images and for each subset of the dataset.

    Args:
        predictions: The predictions of all folds.
        dataset: Provides the named subsets.
        ordered: Whether the classes are ordinal levels.
        metric_specs: The specs of the custom metrics, by name.

    Returns:
        The metrics by name. `subsets` has those of each subset, or None if no image of it is in
        `predictions`.
    """
    subset_scores = {}
    for name, images in dataset.subsets.items():
        subset = predictions.select_rows(np.isin(predictions.images, list(images)))
        subset_scores[name] = _average_fold_metrics(subset, ordered, metric_specs)
    return _average_fold_metrics(predictions, ordered, metric_specs) | {"subsets": subset_scores}


def compute_test_metrics(
    predictions: AnyPredictions,
    dataset: ImageDataset,
    targets: Targets,
    baseline_indices: Sequence[np.ndarray],
    metric_specs: Mapping[str, Spec] | None = None,
) -> dict[str, Any]:
    """Compute all that `metrics.json` says about the test predictions.

    Args:
        predictions: The test predictions of all folds.
        dataset: The dataset of the test images.
        targets: The labels of all images of `dataset`.
        baseline_indices: For each fold, the rows of `targets` from which the constant baseline
            takes its majority class or mean rating.
        metric_specs: The specs of the custom metrics, by name.

    Returns:
        The mean metrics, their confidence intervals, the constant baseline's scores, the agreement
        with the raters if their annotations are known, and for classes the confusion matrix.
    """
    metrics = compute_mean_metrics(predictions, dataset, targets.ordered, metric_specs)
    metrics["intervals"] = compute_confidence_intervals(predictions)
    folds: list[AnyPredictions] = list(predictions.split_by_fold().values())
    metrics |= average_defined_values(
        fold.compute_baseline_metrics(targets.values[indices].numpy())
        for fold, indices in zip(folds, baseline_indices, strict=True)
    )
    if targets.annotations is not None:
        index_by_image = {image: index for index, image in enumerate(dataset.images)}
        test_indices = [index_by_image[image] for image in predictions.images]
        annotations = targets.annotations[test_indices].numpy()
        alphas = compute_rater_and_model_alphas(
            annotations, predictions.predicted, targets.measurement_level
        )
        metrics["agreement"] = {"level": targets.measurement_level} | alphas
        if isinstance(predictions, RatingPredictions) and not predictions.same_scale:
            metrics["agreement"]["model"] = None
    return metrics | predictions.compute_class_details()


def _average_fold_metrics(
    predictions: AnyPredictions, ordered: bool, metric_specs: Mapping[str, Spec] | None
) -> Any:
    """Return the mean of each metric over the folds, or None if `predictions` has no rows."""
    folds = predictions.split_by_fold().values()
    if not folds:
        return None
    # The metrics that `predictions` averages itself take precedence: they allow for absent classes.
    return (
        average_defined_values(compute_fold_metrics(fold, ordered, metric_specs) for fold in folds)
        | predictions.compute_metrics()
    )
