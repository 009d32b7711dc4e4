"""Rank the labels that are most probably wrong, from predictions that never trained on them.

Classes are ranked by self-confidence: the predicted probability of the given label.
"""

from pathlib import Path

import numpy as np

from cois_lightning.evaluation.predictions import AnyPredictions, Predictions, RatingPredictions
from cois_lightning.storage.csv_writer import write_csv_rows

SUSPECTED_LABELS_FILE = "suspected_labels.csv"
"""The name of the list in a run directory."""

_SIGNIFICANT_DIGITS = 6
_MIN_OUTLIER_DEVIATIONS = 2.5  # robust standard deviations of the residuals
_MEDIAN_TO_DEVIATION = 1.4826  # converts a median absolute residual, for a normal distribution
_COMMON_COLUMNS = ("rank", "image", "label", "prediction")


def write_suspected_labels(directory: Path, predictions: AnyPredictions) -> None:
    """Write `SUSPECTED_LABELS_FILE`, with the most doubtful label first.

    For classes it lists the images whose most probable class is not their label. For ratings it
    lists those whose residual is an outlier. An image that several folds test has one row, with the
    mean of its predictions.

    Args:
        directory: The directory of the run's results.
        predictions: The test predictions of all folds.
    """
    if isinstance(predictions, Predictions):
        probability_columns = [f"p_{name}" for name in predictions.classes]
        header = [*_COMMON_COLUMNS, "label_probability", *probability_columns]
        rows = _rank_class_labels(predictions)
    else:
        header = [*_COMMON_COLUMNS, "absolute_error"]
        rows = _rank_ratings(predictions)
    ranked_rows = [[rank, *row] for rank, row in enumerate(rows, start=1)]
    write_csv_rows(directory / SUSPECTED_LABELS_FILE, [header, *ranked_rows])


def _rank_class_labels(predictions: Predictions) -> list[list[object]]:
    """Return the misclassified images' rows without a rank, by ascending label probability."""
    first_rows, probabilities = _average_by_image(predictions.images, predictions.probabilities)
    labels = predictions.labels[first_rows]
    label_probabilities = probabilities[np.arange(len(labels)), labels]
    is_disputed = label_probabilities < probabilities.max(axis=1)
    order = label_probabilities.argsort(kind="stable")
    return [
        [
            str(predictions.images[first_rows[index]]),
            predictions.classes[labels[index]],
            predictions.classes[probabilities[index].argmax()],
            *_round_values(label_probabilities[index], *probabilities[index]),
        ]
        for index in order[is_disputed[order]]
    ]


def _rank_ratings(predictions: RatingPredictions) -> list[list[object]]:
    """Return the outliers' rows without a rank, by descending absolute error."""
    if not predictions.same_scale:  # the outputs are not estimates of the ratings
        return []
    first_rows, means = _average_by_image(predictions.images, predictions.predicted[:, None])
    estimates = means[:, 0]
    labels = predictions.labels[first_rows]
    errors = abs(estimates - labels)
    is_outlier = errors > _MIN_OUTLIER_DEVIATIONS * _MEDIAN_TO_DEVIATION * np.median(errors)
    order = (-errors).argsort(kind="stable")
    return [
        [
            str(predictions.images[first_rows[index]]),
            *_round_values(labels[index], estimates[index], errors[index]),
        ]
        for index in order[is_outlier[order]]
    ]


def _average_by_image(images: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each distinct image's first row index, and its mean of `(rows, columns)` values."""
    _, first_rows, image_indices, row_counts = np.unique(
        images, return_index=True, return_inverse=True, return_counts=True
    )
    sums = np.zeros((len(first_rows), values.shape[1]))
    np.add.at(sums, image_indices, values)
    return first_rows, sums / row_counts[:, None]


def _round_values(*values: float) -> list[float]:
    """Round `values` to `_SIGNIFICANT_DIGITS`, so that small probabilities stay distinct."""
    return [float(f"{value:.{_SIGNIFICANT_DIGITS}g}") for value in values]
