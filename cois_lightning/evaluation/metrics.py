"""Weighted classification and regression metrics.

One formula serves a point estimate, a bootstrap and a jackknife: `weights` is
`(images, resamples)`, and a metric has one value per resample, or NaN where it is undefined.
"""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

ResampledMetrics = dict[str, np.ndarray]
"""Each metric's values by its name: `(resamples,)`, or `(classes, resamples)` if per class."""

_MIN_SPARSE_SIZE = 50_000  # of the weights; below it, building a sparse matrix dominates the time


def compute_class_metrics(
    labels: np.ndarray,
    predicted: np.ndarray,
    class_count: int,
    weights: np.ndarray,
    prior: Any = (0, 0),
) -> ResampledMetrics:
    """Compute the weighted accuracy, and each class's recall and F1.

    Args:
        labels: The true class indices, `(images,)`.
        predicted: The predicted class indices, `(images,)`.
        class_count: The number of classes.
        weights: `(images, resamples)`.
        prior: The weights of one correct and one incorrect pseudo-observation of each class that
            has images: two scalars, or `(2, classes, resamples)`.

    Returns:
        "accuracy", `(resamples,)`, and the per-class terms of "balanced_accuracy" and "macro_f1",
        `(classes, resamples)`. A term is NaN for a class that has none.
    """
    support = _sum_by_index(labels, class_count, weights)
    predicted_totals = _sum_by_index(predicted, class_count, weights)
    correct_weights = weights * (labels == predicted)[:, None]
    true_positives = _sum_by_index(labels, class_count, correct_weights)
    has_support = support > 0
    prior_correct = prior[0] * has_support
    prior_incorrect = prior[1] * has_support
    recall_denominator = support + prior_correct + prior_incorrect
    f1_denominator = support + predicted_totals + 2 * prior_correct + prior_incorrect
    with np.errstate(invalid="ignore"):
        return {
            "accuracy": true_positives.sum(axis=0) / support.sum(axis=0),
            "balanced_accuracy": (true_positives + prior_correct) / recall_denominator,
            "macro_f1": 2 * (true_positives + prior_correct) / f1_denominator,
        }


def compute_auc(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Compute the weighted area under the ROC curve, as a Mann-Whitney statistic.

    Args:
        scores: The model's scores for the positive class, `(images,)`. A tie counts as a half.
        is_positive: Whether each image belongs to that class, `(images,)`.
        weights: `(images, resamples)`.

    Returns:
        The AUC, `(resamples,)`. It is NaN unless there are positive and negative images.
    """
    if is_positive.all() or not is_positive.any():
        return np.full(weights.shape[1], np.nan)
    distinct_scores, ranks = np.unique(scores, return_inverse=True)
    positives = _sum_by_index(ranks[is_positive], len(distinct_scores), weights[is_positive])
    negatives = _sum_by_index(ranks[~is_positive], len(distinct_scores), weights[~is_positive])
    negatives_below = negatives.cumsum(axis=0) - negatives / 2
    pair_weight = positives.sum(axis=0) * negatives.sum(axis=0)
    return (positives * negatives_below).sum(axis=0) / pair_weight


def compute_correlations(
    labels: np.ndarray, predicted: np.ndarray, weights: np.ndarray
) -> ResampledMetrics:
    """Compute the weighted Pearson and Spearman correlations.

    Args:
        labels: The true ratings, `(images,)`.
        predicted: The predicted ratings or scores, `(images,)`.
        weights: `(images, resamples)`.

    Returns:
        "pearson" and "spearman", each `(resamples,)`. They are NaN if either input is constant.
    """
    predicted = predicted.astype(float)
    labels = labels.astype(float)
    weights = weights / weights.sum(axis=0)
    if not np.ptp(predicted) or not np.ptp(labels):
        return dict.fromkeys(("pearson", "spearman"), np.full(weights.shape[1], np.nan))
    predicted_ranks = _compute_mid_ranks(predicted, weights)
    label_ranks = _compute_mid_ranks(labels, weights)
    return {
        "pearson": _compute_pearson(predicted[:, None], labels[:, None], weights),
        "spearman": _compute_pearson(predicted_ranks, label_ranks, weights),
    }


def compute_regression_errors(
    labels: np.ndarray, predicted: np.ndarray, weights: np.ndarray
) -> ResampledMetrics:
    """Compute the weighted mean absolute error and root mean squared error.

    Args:
        labels: The true ratings, `(images,)`.
        predicted: The predicted ratings, on the same scale, `(images,)`.
        weights: `(images, resamples)`.

    Returns:
        "mean_absolute_error" and "root_mean_squared_error", each `(resamples,)`.
    """
    residuals = predicted.astype(float) - labels
    weights = weights / weights.sum(axis=0)
    return {
        "mean_absolute_error": abs(residuals) @ weights,
        "root_mean_squared_error": np.sqrt(residuals**2 @ weights),
    }


def average_over_folds(fold_metrics: Sequence[ResampledMetrics]) -> ResampledMetrics:
    """Average each metric over the folds in which it is defined, and then over the classes.

    In this order a rare class has its full weight, even if some folds have no image of it.

    Args:
        fold_metrics: Each fold's metrics, `(resamples,)` or `(classes, resamples)`.

    Returns:
        Each metric's mean, `(resamples,)`.
    """
    means = {}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        for name in fold_metrics[0]:
            class_means = np.nanmean([fold[name] for fold in fold_metrics], axis=0)
            means[name] = np.nanmean(np.atleast_2d(class_means), axis=0)
    return means


def to_scalars(metrics: ResampledMetrics) -> dict[str, Any]:
    """Convert the first resample of each metric to a value that JSON can hold.

    Args:
        metrics: Each metric's values, `(resamples,)`.

    Returns:
        Each metric's first value as a float, or None if it is NaN.
    """
    return {
        name: None if np.isnan(values[0]) else float(values[0]) for name, values in metrics.items()
    }


def average_defined_values(values: Iterable[Any]) -> Any:
    """Average numbers, or nested dicts of numbers key by key, ignoring None.

    Args:
        values: Numbers, or dicts. Any of them may be None. A key that some dicts lack is omitted.

    Returns:
        The mean, with the structure of one value, or None if no value is defined.
    """
    defined = [value for value in values if value is not None]
    if not defined:
        return None
    if isinstance(defined[0], Mapping):
        common_keys = [key for key in defined[0] if all(key in value for value in defined)]
        return {key: average_defined_values(value[key] for value in defined) for key in common_keys}
    return fmean(defined)


def _compute_pearson(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the correlation of `x` and `y` under each column of `weights`, which sums to 1."""
    x = x - (x * weights).sum(axis=0)
    y = y - (y * weights).sum(axis=0)
    covariance = (x * y * weights).sum(axis=0)
    x_variance = (x * x * weights).sum(axis=0)
    y_variance = (y * y * weights).sum(axis=0)
    return covariance / np.sqrt(x_variance * y_variance)


def _compute_mid_ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weight below each value plus half the weight at it, `(images, resamples)`."""
    distinct_values, ranks = np.unique(values, return_inverse=True)
    tied_weights = _sum_by_index(ranks, len(distinct_values), weights)
    return (tied_weights.cumsum(axis=0) - tied_weights / 2)[ranks]


def _sum_by_index(indices: np.ndarray, bin_count: int, weights: np.ndarray) -> np.ndarray:
    """Sum the rows of `weights` into the bins that `indices` name: `(bin_count, resamples)`."""
    if weights.size < _MIN_SPARSE_SIZE:
        column_count = weights.shape[1]
        flat_indices = indices[:, None] * column_count + np.arange(column_count)
        sums = np.bincount(flat_indices.ravel(), weights.ravel(), bin_count * column_count)
        return sums.reshape(bin_count, column_count)
    from scipy.sparse import csr_array  # imported lazily, so that prediction starts sooner

    row_count = len(indices)
    coordinates = (indices, np.arange(row_count))
    one_hot = csr_array((np.ones(row_count), coordinates), shape=(bin_count, row_count))
    return one_hot @ weights
