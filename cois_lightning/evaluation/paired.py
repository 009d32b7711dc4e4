"""Paired comparison of two methods on the same test images."""

from collections import defaultdict
from collections.abc import Sequence
from math import lcm
from typing import Any, NamedTuple

import numpy as np

from cois_lightning.errors import UserError
from cois_lightning.evaluation.design_effect import (
    compute_critical_value,
    compute_degrees_of_freedom,
    compute_effective_count,
)
from cois_lightning.evaluation.jackknife import Jackknife, compute_row_weights
from cois_lightning.evaluation.predictions import AnyPredictions, Predictions
from cois_lightning.evaluation.sign_flip import compute_lower_bound, compute_tail_probabilities

_Split = frozenset[tuple[int, str, str]]
"""Each test image's fold, name and label."""

_WEIGHT_RESOLUTION = 16  # the test weights folds equally if their sizes differ by under 1/32
_DIFFERENCE_DECIMALS = 15  # so that equal metrics differ by exactly 0
_NEGLIGIBLE_EFFECT_RATIO = 1e-3


class _Term(NamedTuple):
    """One run's contribution to the difference: its metric divided by the signed `divisor`."""

    run: AnyPredictions
    divisor: int


def paired(first: AnyPredictions, second: AnyPredictions) -> dict[str, Any]:
    """Compare two runs on the same test images.

    Intervals are Student's t with a jackknife variance over groups or images. Accuracies are
    compared by the exact sign-flip test, which is McNemar's test if there are no groups.

    Args:
        first: One run's predictions.
        second: The other run's, with the same images, folds and labels.

    Returns:
        For each metric's name, a dict with the "difference", first minus second, and its 95%
        "interval". Both are None if the metric is undefined, and the interval also if it depends on
        a single image or group. The key "p_value" has the two-sided p-value of the accuracies, or
        None for ratings. The accuracy interval excludes 0 if and only if it is below 0.05.

    Raises:
        UserError: If the test images, folds or labels differ.
    """
    return compare_over_seeds([first], [second])


def compare_over_seeds(
    first_runs: Sequence[AnyPredictions], second_runs: Sequence[AnyPredictions]
) -> dict[str, Any]:
    """Compare two methods' means over seeds. An image counts once, however often it was scored.

    Args:
        first_runs: The predictions of one method's runs.
        second_runs: Those of the other method, on the same splits.

    Returns:
        The differences, intervals and p-value, as `paired` returns them.

    Raises:
        UserError: If a split occurs on only one side.
    """
    comparison = _Comparison(_make_terms(first_runs, second_runs))
    results = {metric: comparison.estimate_difference(metric) for metric in comparison.metrics}
    p_value = None
    if "accuracy" in results:
        results["accuracy"], p_value = comparison.test_accuracy()
    return results | {"p_value": p_value}


class _Comparison:
    """The difference that `terms` sum to, with its jackknife variance over groups or images."""

    def __init__(self, terms: Sequence[_Term]) -> None:
        """Compute each run's metrics and replicates, and the effective sample sizes."""
        self._terms = terms
        jackknife = Jackknife([run for run, _ in terms])
        self._jackknife = jackknife
        self._run_metrics = [run.compute_metrics() for run, _ in terms]
        self._replicates = [jackknife.compute_replicates(run) for run, _ in terms]
        self.metrics = [
            metric
            for metric in self._replicates[0]
            if all(metric in replicates for replicates in self._replicates)
        ]
        weighted_runs = [(run, compute_row_weights(run) / abs(divisor)) for run, divisor in terms]
        self._image_count = compute_effective_count(
            np.sum([jackknife.sum_by_image(*pair) for pair in weighted_runs], axis=0)
        )
        self._unit_count = compute_effective_count(
            np.sum([jackknife.sum_by_unit(*pair) for pair in weighted_runs], axis=0)
        )

    def estimate_difference(self, metric: str) -> dict[str, Any]:
        """Return a dict of the "difference" in `metric` and its 95% t "interval", `[low, high]`.

        Both are None if a run's metric is undefined, and the interval also if its variance is.
        """
        if any(metrics[metric] is None for metrics in self._run_metrics):
            return {"difference": None, "interval": None}
        difference = self._compute_difference(metric)
        half_width = compute_critical_value(self._unit_count) * self._compute_standard_error(metric)
        if np.isnan(half_width):
            return {"difference": difference, "interval": None}
        limit = _get_max_difference(metric)
        bounds = np.clip([difference - half_width, difference + half_width], -limit, limit)
        return {"difference": difference, "interval": bounds.tolist()}

    def test_accuracy(self) -> tuple[dict[str, Any], float]:
        """Compare the accuracies by the sign-flip test.

        Returns a dict of the "difference" and its 95% "interval", and the two-sided p-value. If all
        images are in one group, the interval is [-1, 1] and the p-value is 1.
        """
        difference = self._compute_difference("accuracy")
        standard_error = self._compute_standard_error("accuracy")
        if np.isnan(standard_error):  # all images are in one group
            return {"difference": difference, "interval": [-1.0, 1.0]}, 1.0
        degrees_of_freedom = compute_degrees_of_freedom(self._unit_count)
        tails = compute_tail_probabilities(self._compute_integer_differences())
        bounds = []
        p_value = 1.0
        for sign, tail in zip((1, -1), tails, strict=True):
            if sign * difference <= 0:  # the rounded weights must not reverse the direction
                tail = max(tail, 0.5)
            bound = compute_lower_bound(sign * difference, standard_error, degrees_of_freedom, tail)
            bounds.append(sign * max(bound, -1.0))
            p_value = min(p_value, 2 * tail)
        return {"difference": difference, "interval": bounds}, p_value

    def _compute_difference(self, metric: str) -> float:
        """Return the point estimate of the difference in `metric`."""
        pairs = zip(self._run_metrics, self._terms, strict=True)
        difference = sum(metrics[metric] / term.divisor for metrics, term in pairs)
        return round(difference, _DIFFERENCE_DECIMALS) + 0.0  # the sum turns -0.0 into 0.0

    def _compute_standard_error(self, metric: str) -> float:
        """Return the jackknife standard error of the difference in `metric`, or NaN if undefined.

        Pseudo-observations on which the methods disagree keep it positive. They are always added
        for classes, and for ratings only if the variance is negligible.
        """
        pairs = zip(self._replicates, self._terms, strict=True)
        differences = np.sum([values[metric] / term.divisor for values, term in pairs], axis=0)
        variance = self._jackknife.compute_variance(differences)
        # The sample may have no discordant image, so add one, and two discordant units.
        run = self._terms[0].run
        if isinstance(run, Predictions):
            image_effect = _compute_image_effect(run, metric)
            unit_effect = image_effect * self._estimate_discordant_size()
            return float(np.sqrt(variance + image_effect**2 + 2 * unit_effect**2))
        # Ratings are continuous, so their variance vanishes only if the methods are equivalent.
        scale = (float(run.labels.std()) or 1.0) if "error" in metric else 1.0
        unit_effect = scale / self._unit_count
        if variance < (_NEGLIGIBLE_EFFECT_RATIO * unit_effect) ** 2:
            variance = (scale / self._image_count) ** 2 + 2 * unit_effect**2
        return float(np.sqrt(variance))

    def _estimate_discordant_size(self) -> float:
        """Estimate by how many correct images the methods differ in a unit where they do differ.

        A unit is a group or an ungrouped image. The result is at least 1, and is the effective size
        of a unit if the methods differ in none.
        """
        row_weights = [compute_row_weights(run) / divisor for run, divisor in self._terms]
        magnitudes = abs(self._sum_correct(row_weights)) * self._image_count
        unit_size = self._image_count / self._unit_count
        return max(1.0, (magnitudes @ magnitudes + unit_size) / (magnitudes.sum() + 1))

    def _compute_integer_differences(self) -> np.ndarray:
        """Return each unit's contribution to the accuracy difference, scaled to an integer.

        A unit is a group or an ungrouped image.
        """
        row_weights = [compute_row_weights(run) for run, _ in self._terms]
        smallest_weight = min(weights.min() for weights in row_weights)
        denominator = lcm(*(divisor for _, divisor in self._terms))
        integer_weights = [
            np.rint(_WEIGHT_RESOLUTION * weights / smallest_weight) * (denominator // term.divisor)
            for weights, term in zip(row_weights, self._terms, strict=True)
        ]
        return self._sum_correct(integer_weights).astype(np.int64)

    def _sum_correct(self, row_weights: Sequence[np.ndarray]) -> np.ndarray:
        """Return each unit's sum of `row_weights` over the correct predictions of all runs.

        `row_weights` has one `(rows,)` array per term. A unit is a group or an ungrouped image.
        """
        sums = [
            self._jackknife.sum_by_unit(run, weights * (run.predicted == run.labels))
            for (run, _), weights in zip(self._terms, row_weights, strict=True)
        ]
        return np.sum(sums, axis=0)


def _get_max_difference(metric: str) -> float:
    """Return the largest possible magnitude of a difference in `metric`."""
    if metric in ("pearson", "spearman"):
        return 2
    return np.inf if "error" in metric else 1


def _compute_image_effect(run: Predictions, metric: str) -> float:
    """Return the typical change in `metric` when one image's prediction changes."""
    if metric == "accuracy":
        return float(np.square(compute_row_weights(run)).sum())
    class_sizes = np.unique(run.labels, return_counts=True)[1]
    recall_effect = np.sqrt(np.mean(1 / class_sizes**2)) / len(class_sizes)
    return float(recall_effect / 2 if metric == "auc" else recall_effect)


def _make_terms(
    first_runs: Sequence[AnyPredictions], second_runs: Sequence[AnyPredictions]
) -> list[_Term]:
    """Return a term per run, so that the terms sum to the first mean minus the second.

    Splits are weighted equally, and so are each side's runs within a split. Raises `UserError` if a
    split occurs on only one side.
    """
    first_splits = _group_by_split(first_runs)
    second_splits = _group_by_split(second_runs)
    if first_splits.keys() != second_splits.keys():
        raise UserError(
            "The runs' test images, folds or labels differ, so they can't be paired. "
            "Give both the same data, split and split.seed."
        )
    return [
        _Term(run, sign * len(splits) * len(runs))
        for sign, splits in ((1, first_splits), (-1, second_splits))
        for runs in splits.values()
        for run in runs
    ]


def _group_by_split(runs: Sequence[AnyPredictions]) -> dict[_Split, list[AnyPredictions]]:
    """Group the runs that have the same test images, folds and labels."""
    runs_by_split = defaultdict(list)
    for run in runs:
        columns = (run.folds, run.images, run.label_names)
        split = frozenset(zip(*(column.tolist() for column in columns), strict=True))
        runs_by_split[split].append(run)
    return runs_by_split
