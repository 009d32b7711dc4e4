"""Diagnostics on the labeled sample: the model's accuracy, and inter-rater agreement."""

import numpy as np

from cois_lightning.analysis.label_mapping import LabelMapping
from cois_lightning.analysis.labeled_sample import LabeledSample
from cois_lightning.errors import format_count
from cois_lightning.evaluation.agreement import compute_krippendorff_alpha
from cois_lightning.evaluation.confidence_intervals import compute_wilson_interval
from cois_lightning.evaluation.design_effect import compute_rate_effective_size
from cois_lightning.evaluation.metrics import compute_correlations
from cois_lightning.report.table_model import Cell, ReportTable, Row


def build_confusion_table(mapping: LabelMapping, labels: LabeledSample) -> ReportTable:
    """Build the confusion matrix.

    Args:
        mapping: The model's predictions, and how its classes correspond to those of the labels.
        labels: The labels of images that the model didn't train on.

    Returns:
        Counts with a row per label class and a column per model class. Ties give fractions.
    """
    one_hot_predictions = np.eye(len(mapping.model_classes))[
        mapping.predicted[labels.image_indices]
    ]
    confusion = labels.values.T @ one_hot_predictions
    rows = [
        Row([Cell(name)], [Cell(f"{count:g}") for count in counts])
        for name, counts in zip(mapping.classes, confusion, strict=True)
    ]
    return ReportTable("confusion", "Images", ["label \\ model"], _get_display_names(mapping), rows)


def build_precision_recall_table(
    mapping: LabelMapping, labels: LabeledSample, cluster_ids: np.ndarray | None = None
) -> ReportTable:
    """Build the table of each model class's precision and recall, with 95% Wilson intervals.

    Args:
        mapping: The model's predictions, and how its classes correspond to those of the labels.
        labels: The labels of images that the model didn't train on.
        cluster_ids: Each labeled image's cluster, `(labeled,)`, for cluster-robust intervals.

    Returns:
        A row per model class that some label class maps to. If every label class maps to one, a
        note gives the accuracy and the majority baseline.
    """
    predicted = mapping.predicted[labels.image_indices]
    correct = np.zeros(len(labels))
    rows = []
    for model_index, name in enumerate(_get_display_names(mapping)):
        class_indices = _find_label_classes(mapping, model_index)
        if not class_indices:
            continue
        is_predicted = (predicted == model_index).astype(float)
        membership = labels.values[:, class_indices].sum(axis=1)  # a fraction, after a tie
        true_positives = is_predicted * membership
        precision = _format_rate(true_positives, is_predicted, cluster_ids)
        recall = _format_rate(true_positives, membership, cluster_ids)
        rows.append(Row([Cell(name)], [Cell(f"{membership.sum():g}"), precision, recall]))
        correct += true_positives
    notes = []
    if None not in mapping.model_class_indices:
        accuracy = _format_rate(correct, np.ones(len(labels)), cluster_ids)
        baseline = Cell.from_metric(labels.values.mean(axis=0).max(), "share")
        notes.append(
            f"Accuracy in percent: {accuracy}. Always predicting the majority class would score "
            f"{baseline.text}."
        )
    return ReportTable(
        "checks", "", ["class"], ["labelled", "precision (%)", "recall (%)"], rows, notes
    )


def build_correlation_table(
    mapping: LabelMapping, labels: LabeledSample, scores: np.ndarray
) -> ReportTable:
    """Build the table of Pearson and Spearman correlations between the score and the label.

    Args:
        mapping: The classes, which must be ordered unless the labels are ratings.
        labels: The labels of images that the model didn't train on.
        scores: The model's score of every scored image, `(images,)`.

    Returns:
        A row for each correlation that is defined.
    """
    if mapping.class_values is None:
        ratings = labels.values[:, 0]
    else:
        ratings = labels.values @ mapping.class_values
    correlations = compute_correlations(
        ratings, scores[labels.image_indices], np.ones((len(labels), 1))
    )
    rows = [
        Row([Cell(f"{name.title()} r")], [Cell.from_metric(float(value), name)])
        for name, (value,) in correlations.items()
        if np.isfinite(value)
    ]
    return ReportTable("correlation", "", ["the model's score and the label"], [""], rows)


def describe_rater_agreement(labels: LabeledSample) -> str | None:
    """Describe inter-rater agreement: the fraction of unanimous images, and Krippendorff's alpha.

    Args:
        labels: The labeled sample.

    Returns:
        One or two sentences, or None if no image has several raters.
    """
    rater_counts = np.isfinite(labels.annotations).sum(axis=1)
    annotations = labels.annotations[rater_counts > 1]
    if not len(annotations):
        return None
    is_unanimous = np.nanmin(annotations, axis=1) == np.nanmax(annotations, axis=1)
    text = (
        f"{format_count(len(annotations), 'image')} had several raters, who all agreed on "
        f"{is_unanimous.mean():.0%} of them."
    )
    rater_alpha = compute_krippendorff_alpha(annotations, labels.scale.measurement_level)
    if rater_alpha is not None:
        text += f" Krippendorff's alpha ({labels.scale.measurement_level}) was {rater_alpha:.3f}."
    return text


def _find_label_classes(mapping: LabelMapping, model_index: int) -> list[int]:
    """Return the indices of the label classes that map to one model class."""
    return [
        class_index
        for class_index, mapped_index in enumerate(mapping.model_class_indices)
        if mapped_index == model_index
    ]


def _get_display_names(mapping: LabelMapping) -> list[str]:
    """Name each model class by the label classes that map to it, or else by its own name."""
    names = []
    for model_index, model_class in enumerate(mapping.model_classes):
        class_indices = _find_label_classes(mapping, model_index)
        names.append(" or ".join(mapping.classes[index] for index in class_indices) or model_class)
    return names


def _format_rate(successes: np.ndarray, trials: np.ndarray, cluster_ids: np.ndarray | None) -> Cell:
    """Format `successes.sum() / trials.sum()` in percent, with its 95% Wilson interval.

    All arrays are `(images,)`. With `cluster_ids`, the interval is cluster-robust. The cell is
    empty if there are no trials.
    """
    if not trials.sum():
        return Cell()
    rate = successes.sum() / trials.sum()
    sample_size = round(trials.sum()) or 1
    if cluster_ids is not None:
        sample_size = min(sample_size, compute_rate_effective_size(successes, trials, cluster_ids))
    return Cell.from_metric(rate, "share", compute_wilson_interval(rate, sample_size))
