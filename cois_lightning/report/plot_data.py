"""Compute the points of the plots in a report."""

from collections.abc import Sequence

import numpy as np

from cois_lightning.evaluation.predictions import Predictions, RatingPredictions
from cois_lightning.report.run_discovery import Run
from cois_lightning.report.variants import group_by

Points = list[tuple[float, float]]
"""The x and y coordinates of a series."""

_FALSE_POSITIVE_RATES = np.linspace(0, 1, 201)
_CALIBRATION_BIN_COUNT = 10
MIN_IMAGES_PER_BIN = 5
_MAX_SCATTER_POINTS = 2000
LOSS_TITLES = {"train/loss": "training", "val/loss": "validation"}


def compute_roc_curve(seed_predictions: Sequence[Predictions]) -> Points:
    """Average the ROC curves of all folds and seeds, as the AUC averages their areas.

    With more than two classes, the one-vs-rest curves of all classes are averaged too.

    Args:
        seed_predictions: The test predictions of each seed.

    Returns:
        Pairs of a false positive rate and a true positive rate. There are none without
        probabilities, or if no fold has both positive and negative images.
    """
    fold_curves = []
    for predictions in seed_predictions:
        if not predictions.has_probabilities:
            continue
        class_count = len(predictions.classes)
        class_indices = [1] if class_count == 2 else range(class_count)
        for fold in predictions.split_by_fold().values():
            for class_index in class_indices:
                is_positive = fold.labels == class_index
                if is_positive.any() and not is_positive.all():
                    scores = fold.probabilities[:, class_index]
                    fold_curves.append(_interpolate_true_positive_rates(scores, is_positive))
    if not fold_curves:
        return []
    mean_curve = np.mean(fold_curves, axis=0)
    return [(0, 0), *zip(_FALSE_POSITIVE_RATES.tolist(), mean_curve.tolist(), strict=True)]


def compute_calibration_curve(seed_predictions: Sequence[Predictions]) -> Points:
    """Compute a reliability diagram, over ten confidence bins of equal width.

    Args:
        seed_predictions: The test predictions of each seed.

    Returns:
        The mean confidence and the accuracy of each bin that has at least five images per seed.
        There are no points without probabilities.
    """
    if not seed_predictions[0].has_probabilities:
        return []
    confidences = np.concatenate(
        [predictions.probabilities.max(axis=1) for predictions in seed_predictions]
    )
    is_correct = np.concatenate(
        [predictions.predicted == predictions.labels for predictions in seed_predictions]
    )
    bin_indices = (confidences * _CALIBRATION_BIN_COUNT).astype(int)
    bin_indices = np.minimum(bin_indices, _CALIBRATION_BIN_COUNT - 1)
    points = []
    for bin_index in range(_CALIBRATION_BIN_COUNT):
        is_in_bin = bin_indices == bin_index
        if is_in_bin.sum() >= MIN_IMAGES_PER_BIN * len(seed_predictions):
            confidence = float(confidences[is_in_bin].mean())
            accuracy = float(is_correct[is_in_bin].mean())
            points.append((confidence, accuracy))
    return points


def sample_scatter_points(ratings: RatingPredictions) -> Points:
    """Pair the labels with the predictions, for a scatter plot.

    Args:
        ratings: The test predictions of a run.

    Returns:
        A reproducible random sample of at most 2,000 pairs.
    """
    rows = np.random.default_rng(0).permutation(len(ratings.labels))[:_MAX_SCATTER_POINTS]
    return list(zip(ratings.labels[rows].tolist(), ratings.predicted[rows].tolist(), strict=True))


def compute_loss_curves(run: Run, stage: str) -> dict[str, Points]:
    """Average a stage's loss after each epoch over the folds.

    Args:
        run: A finished run.
        stage: `classifier` or `detector`.

    Returns:
        Pairs of an epoch and a loss, under `training` and `validation`. A curve with fewer than
        two finite points is omitted.
    """
    loss_curves = {}
    for column, title in LOSS_TITLES.items():
        rows = [row for row in run.history if row["stage"] == stage and row.get(column)]
        points = []
        for epoch, epoch_rows in group_by(rows, lambda row: row["epoch"]).items():
            loss = float(np.mean([float(row[column]) for row in epoch_rows]))
            if np.isfinite(loss):
                points.append((float(epoch), loss))
        if len(points) > 1:
            loss_curves[title] = points
    return loss_curves


def _interpolate_true_positive_rates(scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Return one ROC curve at `_FALSE_POSITIVE_RATES`, given two `(images,)` arrays."""
    thresholds, threshold_indices = np.unique(-scores, return_inverse=True)

    def compute_rates(mask: np.ndarray) -> np.ndarray:
        """Return 0, and the fraction of the masked images at or above each threshold."""
        counts = np.bincount(threshold_indices[mask], minlength=len(thresholds))
        return np.r_[0, counts.cumsum() / mask.sum()]

    return np.interp(_FALSE_POSITIVE_RATES, compute_rates(~is_positive), compute_rates(is_positive))
