"""Cluster-robust confidence intervals for the prevalences and means of `evaluation.ppi`.

Rows are correlated in two ways: through a cluster, and through an image that several rows repost.
`PPISample` accounts for the second. The covariance between different images of one cluster is added
here, as the jackknife variance over clusters minus that over (cluster, image) cells.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cois_lightning.evaluation.design_effect import (
    NORMAL_CRITICAL_VALUE,
    compute_critical_value,
    compute_effective_count,
)
from cois_lightning.evaluation.ppi import Estimate, PPILambda, PPISample, compute_agresti_coull

_WEIGHT_TOLERANCE = 1e-9


class ClusterCells(NamedTuple):
    """The distinct (cluster, image) pairs among a group's rows.

    Attributes:
        cluster_ids: Each cell's cluster, `(cells,)`.
        image_indices: Each cell's image, as an index into the group's `PPISample`, `(cells,)`.
        row_counts: The number of rows in each cell, `(cells,)`.
    """

    cluster_ids: np.ndarray
    image_indices: np.ndarray
    row_counts: np.ndarray


def make_cells(row_clusters: np.ndarray, row_images: np.ndarray) -> ClusterCells:
    """Count a group's rows by cluster and image.

    Args:
        row_clusters: Each row's integer cluster id, `(rows,)`.
        row_images: Each row's integer image id, `(rows,)`.

    Returns:
        The cells, sorted by cluster and then by image.
    """
    images, image_indices = np.unique(row_images, return_inverse=True)
    keys, row_counts = np.unique(row_clusters * len(images) + image_indices, return_counts=True)
    return ClusterCells(keys // len(images), keys % len(images), row_counts)


@dataclass(frozen=True)
class ClusteredEstimate:
    """An estimate with and without clustering, and the terms of its covariance with another.

    Attributes:
        robust: The estimate with its cluster-robust interval.
        independent: The estimate with the interval that assumes independent images.
        cluster_ids: The group's clusters, sorted, `(clusters,)`.
        loadings: Each cluster's influence divided by the standard error, `(clusters, classes)`.
    """

    robust: Estimate
    independent: Estimate
    cluster_ids: np.ndarray
    loadings: np.ndarray

    def subtract(self, other: ClusteredEstimate) -> Estimate:
        """Estimate a difference, allowing for the clusters that both groups contain.

        Args:
            other: The estimate to subtract.

        Returns:
            `self - other`, with an interval that contains the one without clustering.
        """
        independent = self.independent.subtract(other.independent)
        if not len(self.cluster_ids) and not len(other.cluster_ids):
            return independent
        _, indices, other_indices = np.intersect1d(
            self.cluster_ids, other.cluster_ids, assume_unique=True, return_indices=True
        )
        correlation = (self.loadings[indices] * other.loadings[other_indices]).sum(axis=0)
        return self.robust.subtract(other.robust, correlation.clip(-1, 1)).widen_to(independent)


def make_unclustered(estimate: Estimate) -> ClusteredEstimate:
    """Wrap an estimate from independent images.

    Args:
        estimate: The estimate and its interval.

    Returns:
        The same estimate, as one that has no cluster in common with any other.
    """
    loadings = np.zeros((0, len(estimate.value)))
    return ClusteredEstimate(estimate, estimate, np.zeros(0, int), loadings)


def estimate_clustered_prevalence(
    sample: PPISample, ppi_lambda: PPILambda, cells: ClusterCells
) -> ClusteredEstimate:
    """Estimate class prevalences, with Agresti-Coull intervals that include the design effect.

    Args:
        sample: The group's predictions and labels.
        ppi_lambda: The weight of the predictions.
        cells: The group's rows by cluster and image.

    Returns:
        The prevalences, `(classes,)`.
    """
    independent = sample.estimate_prevalence(ppi_lambda)
    size = sample.compute_effective_size(ppi_lambda)
    pseudo_count = NORMAL_CRITICAL_VALUE**2
    center = (independent.value * size + pseudo_count / 2) / (size + pseudo_count)
    image_variance = center * (1 - center)
    effect = _ClusterEffect(sample, ppi_lambda, cells)
    variance = effect.add_to_variance(image_variance / size, value_range=1)
    inflation = (effect.critical_value / NORMAL_CRITICAL_VALUE) ** 2
    # A cluster is worth at least one independent label.
    robust_size = np.fmax(image_variance / (variance * inflation), effect.cluster_count)
    robust = compute_agresti_coull(independent.value, np.minimum(robust_size, size))
    return effect.make_estimate(robust, independent, variance)


def estimate_clustered_mean(
    sample: PPISample,
    ppi_lambda: PPILambda,
    cells: ClusterCells,
    min_rating: float,
    max_rating: float,
) -> ClusteredEstimate:
    """Estimate the mean rating, with a cluster-robust Student's t interval.

    Args:
        sample: The group's predicted and labeled ratings.
        ppi_lambda: The weight of the predictions.
        cells: The group's rows by cluster and image.
        min_rating: The lowest possible rating.
        max_rating: The highest possible rating.

    Returns:
        The mean, `(1,)`.
    """
    independent = sample.estimate_mean(ppi_lambda, min_rating, max_rating)
    effect = _ClusterEffect(sample, ppi_lambda, cells)
    base_variance = sample.compute_mean_variance(ppi_lambda, min_rating, max_rating)
    variance = effect.add_to_variance(base_variance, max_rating - min_rating)
    half_width = effect.critical_value * np.sqrt(variance)
    low = np.fmax(independent.value - half_width, min_rating)
    high = np.fmin(independent.value + half_width, max_rating)
    return effect.make_estimate(Estimate(independent.value, low, high), independent, variance)


class _ClusterEffect:
    """What clustering adds to an estimate's variance. It is NaN if one cluster has every label."""

    def __init__(self, sample: PPISample, ppi_lambda: PPILambda, cells: ClusterCells) -> None:
        """Compute the jackknife influences and the effective number of clusters."""
        self._cluster_ids, cell_clusters = np.unique(cells.cluster_ids, return_inverse=True)
        label_weights = np.zeros(len(sample.row_counts))
        label_weights[sample.labeled_indices] = sample.compute_label_weights()
        residuals = np.zeros(sample.predictions.shape)
        residuals[sample.labeled_indices] = sample.compute_residuals(ppi_lambda)

        images = cells.image_indices
        cell_row_weights = cells.row_counts / cells.row_counts.sum()
        cell_label_weights = label_weights[images] * cells.row_counts / sample.row_counts[images]
        # The estimate is the sum of two weighted means: of the predictions, and of the residuals.
        class_count = residuals.shape[1]
        self._influences = np.empty((len(self._cluster_ids), class_count))
        self._covariance = np.empty(class_count)
        for column, class_lambda in enumerate(np.broadcast_to(ppi_lambda, class_count)):
            terms = [
                (cell_row_weights, class_lambda * sample.predictions[images, column]),
                (cell_label_weights, residuals[images, column]),
            ]
            influences = _compute_influences(terms, cell_clusters)
            cell_influences = _compute_influences(terms, np.arange(len(images)))
            self._influences[:, column] = influences
            self._covariance[column] = influences @ influences - cell_influences @ cell_influences

        self.cluster_count = min(
            compute_effective_count(np.bincount(cell_clusters, weights))
            for weights in (cell_row_weights, cell_label_weights)
        )
        self.critical_value = compute_critical_value(self.cluster_count)
        cell_count = compute_effective_count(cell_label_weights)
        self._pseudo_covariance = max(0, 1 / self.cluster_count - 1 / cell_count) / cell_count

    def add_to_variance(self, variance: np.ndarray, value_range: float) -> np.ndarray:
        """Return the cluster-robust counterpart of an image-level `variance`.

        It includes half a pseudo-label, off by `value_range`, with the largest possible design
        effect. Otherwise a class with few labels would appear to be unclustered.
        """
        # A difference of two variance estimates can make the sum negative.
        robust_variance = np.maximum(variance + self._covariance, variance / 2)
        return robust_variance + value_range**2 * self._pseudo_covariance / 2

    def make_estimate(
        self, robust: Estimate, independent: Estimate, variance: np.ndarray
    ) -> ClusteredEstimate:
        """Build the `ClusteredEstimate`, with `robust` widened to contain `independent`.

        Its loadings are the clusters' influences divided by the square root of the cluster-robust
        `variance`, or 0 where that is undefined.
        """
        with np.errstate(invalid="ignore", divide="ignore"):
            loadings = np.nan_to_num(self._influences / np.sqrt(variance), posinf=0, neginf=0)
        widest = robust.widen_to(independent)
        return ClusteredEstimate(widest, independent, self._cluster_ids, loadings)


def _compute_influences(
    terms: list[tuple[np.ndarray, np.ndarray]], cell_units: np.ndarray
) -> np.ndarray:
    """Return the change in the estimate when each unit is deleted, `(units,)`.

    A unit is a cluster or a single cell. The changes are scaled so that their squares sum to the
    jackknife variance. That of a unit with all the weight of a term is NaN.

    Args:
        terms: The weights and the values of each weighted mean, both `(cells,)`.
        cell_units: Each cell's unit index.
    """
    influences = np.zeros(cell_units.max() + 1)
    for weights, values in terms:
        deviations = np.bincount(cell_units, weights * (values - weights @ values))
        unit_weights = np.bincount(cell_units, weights)
        has_remainder = unit_weights < 1 - _WEIGHT_TOLERANCE
        remaining_weights = np.where(has_remainder, 1 - unit_weights, np.nan)
        influences += deviations / remaining_weights
    return influences * np.sqrt(1 - 1 / len(influences))
