"""95% confidence intervals of a run's metrics, for the sampling of its test images."""

from collections.abc import Iterator

import numpy as np

from cois_lightning.evaluation.design_effect import (
    compute_critical_value,
    compute_effective_count,
    compute_effective_size,
)
from cois_lightning.evaluation.jackknife import Jackknife, compute_row_weights
from cois_lightning.evaluation.metrics import ResampledMetrics, average_over_folds
from cois_lightning.evaluation.predictions import AnyPredictions, Predictions

RESAMPLE_COUNT = 2000
"""The number of bootstrap resamples."""

_MAX_WEIGHTS_PER_BATCH = 2_000_000
_WILSON_CRITICAL_VALUE = 1.959964
_JEFFREYS_PSEUDO_COUNT = 0.5
_MIN_INTERVAL_WIDTH = 1e-9
# The bootstrap gives a mean of n images (n - 1) / (n + 1) of its variance, and none for one image.
_MIN_BOOTSTRAP_STRATUM_SIZE = 20
_CORRELATIONS = ("pearson", "spearman")


def compute_confidence_intervals(predictions: AnyPredictions) -> dict[str, list[float] | None]:
    """Compute a 95% confidence interval for each metric's mean over folds.

    Accuracy gets a Wilson interval, and other metrics a percentile interval from a Bayesian
    bootstrap. If the images have groups, each is widened to the interval of a jackknife over them.
    So are the bootstrap intervals if a fold has fewer than 20 images of a class.

    Args:
        predictions: The test predictions of all folds.

    Returns:
        `[low, high]` by metric name, or None where the metric or its interval is undefined.
    """
    metrics = predictions.compute_metrics()
    image_intervals = {
        name: _compute_percentile_interval(resamples, metrics[name])
        for name, resamples in _bootstrap_metrics(predictions).items()
    }
    if "accuracy" in image_intervals:
        image_intervals["accuracy"] = compute_wilson_interval(
            metrics["accuracy"], len(predictions.labels)
        )
    has_small_stratum = _count_smallest_stratum(predictions) < _MIN_BOOTSTRAP_STRATUM_SIZE
    if predictions.groups is None and not has_small_stratum:
        return image_intervals
    jackknife = Jackknife([predictions])
    if not (jackknife.has_groups or has_small_stratum):
        return image_intervals
    intervals = _widen_by_jackknife(predictions, jackknife, image_intervals)
    if "accuracy" in intervals and not jackknife.has_groups:
        intervals["accuracy"] = image_intervals["accuracy"]  # Wilson's holds at any sample size
    return intervals


def compute_wilson_interval(proportion: float, sample_size: float) -> list[float]:
    """Compute the 95% Wilson score interval of a proportion.

    Args:
        proportion: The observed proportion, from 0 to 1.
        sample_size: The number of observations, or an effective sample size.

    Returns:
        `[low, high]`, within the range from 0 to 1.
    """
    shrinkage = _WILSON_CRITICAL_VALUE**2 / sample_size
    variance = proportion * (1 - proportion) / sample_size + shrinkage / sample_size / 4
    half_width = _WILSON_CRITICAL_VALUE * variance**0.5
    center = proportion + shrinkage / 2
    low = (center - half_width) / (1 + shrinkage)
    high = (center + half_width) / (1 + shrinkage)
    return [min(1, max(0, bound)) for bound in (low, high)]


def _compute_percentile_interval(
    resamples: np.ndarray, point_estimate: float | None
) -> list[float] | None:
    """Return `[low, high]`: the central 95% of `resamples`, widened to contain `point_estimate`.

    Returns None if `point_estimate` is None, a resample is NaN, or the interval has no width.
    """
    if point_estimate is None or np.isnan(resamples).any():
        return None
    low, high = np.percentile(resamples, [2.5, 97.5]).tolist()
    if high - low > _MIN_INTERVAL_WIDTH:
        return [min(low, point_estimate), max(high, point_estimate)]
    return None  # the bootstrap is degenerate, as for a perfect AUC


def _bootstrap_metrics(predictions: AnyPredictions) -> ResampledMetrics:
    """Return each metric's mean over folds under a Bayesian bootstrap, `(resamples,)`.

    Its weights are positive, so no class drops out of a resample. They are seeded and assigned in
    order of image name, so the same rows always get the same weights.
    """
    weight_rng = np.random.default_rng(0)
    prior_rng = np.random.default_rng(1)
    folds = list(predictions.split_by_fold().values())
    class_count = len(predictions.classes) if isinstance(predictions, Predictions) else 1
    max_row_count = max(len(fold.labels) for fold in folds)
    # Without Jeffreys's prior, a class whose few images were all missed would have no variance.
    prior_shape = _JEFFREYS_PSEUDO_COUNT / len(folds)
    fold_metrics = []
    for fold in folds:
        sorted_fold: AnyPredictions = fold.select_rows(fold.images.argsort())
        batches = []
        for batch_size in _iter_batch_sizes(max_row_count):
            weights = weight_rng.standard_exponential((len(fold.labels), batch_size))
            prior = prior_rng.standard_gamma(prior_shape, (2, class_count, batch_size))
            batches.append(sorted_fold.compute_weighted_metrics(weights, prior))
        fold_metrics.append(
            {name: np.concatenate([batch[name] for batch in batches], -1) for name in batches[0]}
        )
    return average_over_folds(fold_metrics)


def _iter_batch_sizes(row_count: int) -> Iterator[int]:
    """Yield batch sizes that sum to `RESAMPLE_COUNT`, bounding the memory of `row_count` rows."""
    max_batch_size = max(1, _MAX_WEIGHTS_PER_BATCH // row_count)
    for start in range(0, RESAMPLE_COUNT, max_batch_size):
        yield min(max_batch_size, RESAMPLE_COUNT - start)


def _count_smallest_stratum(predictions: AnyPredictions) -> int:
    """Return the fewest rows that a fold has of one of its classes or, for ratings, in all."""
    columns = [predictions.folds]
    if isinstance(predictions, Predictions):
        columns.append(predictions.labels)
    _, row_counts = np.unique(np.column_stack(columns), axis=0, return_counts=True)
    return int(row_counts.min())


def _widen_by_jackknife(
    predictions: AnyPredictions,
    jackknife: Jackknife,
    image_intervals: dict[str, list[float] | None],
) -> dict[str, list[float] | None]:
    """Widen each metric's `[low, high]` to contain its interval from `jackknife`.

    An interval is None if it was None, or if its jackknife variance is undefined and the metric
    isn't accuracy.
    """
    row_weights = compute_row_weights(predictions)
    image_count = compute_effective_count(row_weights)
    group_count = compute_effective_count(jackknife.sum_by_unit(predictions, row_weights))
    metrics = predictions.compute_metrics()
    widened: dict[str, list[float] | None] = dict.fromkeys(image_intervals)
    for metric, replicates in jackknife.compute_replicates(predictions).items():
        image_bounds = image_intervals[metric]
        variance = jackknife.compute_variance(replicates)
        if image_bounds is None or (np.isnan(variance) and metric != "accuracy"):
            continue
        low, high = _compute_bounds(metric, metrics[metric], variance, image_count, group_count)
        widened[metric] = [float(min(low, image_bounds[0])), float(max(high, image_bounds[1]))]
    return widened


def _compute_bounds(
    metric: str, value: float, variance: float, image_count: float, group_count: float
) -> list[float]:
    """Return a t interval around `value`, on a scale that respects the range of `metric`.

    Correlations use Fisher's z, errors the logarithm, and proportions a Wilson interval at the
    effective sample size. The result is `[low, high]`. `variance` is the jackknife variance over
    groups, and both counts are effective sample sizes.
    """
    half_width = compute_critical_value(group_count) * np.sqrt(variance)
    offsets = np.array([-half_width, half_width])
    if metric in _CORRELATIONS:
        value = np.clip(value, -1 + 1e-12, 1 - 1e-12)
        return np.tanh(np.arctanh(value) + offsets / (1 - value**2)).tolist()
    if metric.endswith("error"):
        return (value * np.exp(offsets / value)).tolist()
    size = compute_effective_size(value, variance, image_count, group_count)
    if metric == "accuracy":
        # Accuracy is a mean over the groups, so each group is worth at least one independent image.
        size = np.fmax(size, group_count)
    return compute_wilson_interval(value, size)
