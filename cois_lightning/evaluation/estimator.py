"""PPI++ estimates for a group of rows, with intervals that allow for clusters and skips."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cois_lightning.evaluation.clustered import (
    ClusterCells,
    ClusteredEstimate,
    estimate_clustered_mean,
    estimate_clustered_prevalence,
    make_unclustered,
)
from cois_lightning.evaluation.ppi import Estimate, PPILambda, PPISample


class SkippedImages(NamedTuple):
    """Images that were sampled and have no label.

    Attributes:
        image_indices: Their indices in the `PPISample`, `(skipped,)`.
        inclusion_probabilities: On the scale of the sample's, `(skipped,)`.
    """

    image_indices: np.ndarray
    inclusion_probabilities: np.ndarray


@dataclass(frozen=True)
class BoundedEstimate:
    """An estimate with worst-case bounds over the unknown labels of skipped images.

    Without skipped images, all three attributes are the same object.

    Attributes:
        observed: The estimate from the labeled images.
        lowest: For each class, the imputation whose interval has the lowest lower bound.
        highest: For each class, the imputation whose interval has the highest upper bound.
    """

    observed: ClusteredEstimate
    lowest: ClusteredEstimate
    highest: ClusteredEstimate

    def get_estimate(self) -> Estimate:
        """Return the observed value, with an interval that contains those of both extremes."""
        return self.observed.robust.widen_to(self.lowest.robust).widen_to(self.highest.robust)

    def subtract(self, other: BoundedEstimate) -> Estimate:
        """Estimate a difference, allowing the two groups' skipped images to have opposite labels.

        Args:
            other: The estimate to subtract.

        Returns:
            The observed `self - other`, with an interval that contains those of both extremes.
        """
        difference = self.observed.subtract(other.observed)
        if self.lowest is self.highest and other.lowest is other.highest:
            return difference
        difference = difference.widen_to(self.lowest.subtract(other.highest))
        return difference.widen_to(self.highest.subtract(other.lowest))


class GroupEstimator:
    """Estimates a group's class prevalences or, given a `value_range`, its mean rating.

    Lambda is tuned once on the full sample, and once for each imputation of the skipped labels.

    Args:
        sample: All images of the table, and the labeled ones among them.
        uses_model: Whether to use PPI++. Otherwise, estimates come from the labels alone.
        skipped: The sampled images without a label.
        value_range: The lowest and highest possible rating.
    """

    def __init__(
        self,
        sample: PPISample,
        uses_model: bool = True,
        skipped: SkippedImages | None = None,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        """Impute each extreme label for the skipped images, and tune lambda for each scenario."""
        self._value_range = value_range
        self._class_count = sample.labels.shape[1]
        if value_range is None and self._class_count == 1:
            # A skipped image may belong to a class that no label has.
            predictions = np.column_stack([sample.predictions, 1 - sample.predictions])
            labels = np.column_stack([sample.labels, 1 - sample.labels])
            sample = replace(sample, predictions=predictions, labels=labels)
        samples = [sample]
        if skipped and len(skipped.image_indices):
            extreme_labels = np.eye(sample.labels.shape[1]) if value_range is None else value_range
            samples += [_fill_skipped_labels(sample, skipped, label) for label in extreme_labels]
        self._scenarios: list[tuple[PPISample, PPILambda]] = [
            (scenario, scenario.estimate_lambda() if uses_model else 0) for scenario in samples
        ]

    def estimate_group(
        self, image_indices: np.ndarray, row_counts: np.ndarray, cells: ClusterCells | None = None
    ) -> BoundedEstimate:
        """Estimate the prevalences or the mean rating of one group of rows.

        Args:
            image_indices: The group's distinct images, sorted, `(group_images,)`.
            row_counts: The number of the group's rows that show each of them, `(group_images,)`.
            cells: The group's clusters, or None if its images are independent.

        Returns:
            The prevalences, `(classes,)`, or the mean, `(1,)`.
        """
        estimates = [
            self._estimate_sample(sample.select_group(image_indices, row_counts), ppi_lambda, cells)
            for sample, ppi_lambda in self._scenarios
        ]
        columns = np.arange(self._class_count)
        observed = _select_columns(estimates, np.zeros_like(columns))
        if len(estimates) == 1:
            return BoundedEstimate(observed, observed, observed)
        lowest = np.argmin([estimate.robust.low[columns] for estimate in estimates], axis=0)
        highest = np.argmax([estimate.robust.high[columns] for estimate in estimates], axis=0)
        return BoundedEstimate(
            observed, _select_columns(estimates, lowest), _select_columns(estimates, highest)
        )

    def _estimate_sample(
        self, sample: PPISample, ppi_lambda: PPILambda, cells: ClusterCells | None
    ) -> ClusteredEstimate:
        """Estimate the class prevalences of `sample` or, with a `value_range`, its mean rating.

        The interval is cluster-robust unless `cells` is None.
        """
        if self._value_range is None:
            if cells is None:
                return make_unclustered(sample.estimate_prevalence(ppi_lambda))
            return estimate_clustered_prevalence(sample, ppi_lambda, cells)
        if cells is None:
            return make_unclustered(sample.estimate_mean(ppi_lambda, *self._value_range))
        return estimate_clustered_mean(sample, ppi_lambda, cells, *self._value_range)


def _fill_skipped_labels(
    sample: PPISample, skipped: SkippedImages, label: np.ndarray | float
) -> PPISample:
    """Return `sample` as it would be if every skipped image had `label`."""
    imputed_labels = np.tile(label, (len(skipped.image_indices), 1))
    return replace(
        sample,
        labeled_indices=np.concatenate([sample.labeled_indices, skipped.image_indices]),
        labels=np.concatenate([sample.labels, imputed_labels]),
        inclusion_probabilities=np.concatenate(
            [sample.inclusion_probabilities, skipped.inclusion_probabilities]
        ),
    )


def _select_columns(
    estimates: Sequence[ClusteredEstimate], indices: np.ndarray
) -> ClusteredEstimate:
    """Return an estimate whose column `k` is that of `estimates[indices[k]]`."""
    columns = np.arange(len(indices))
    robust = np.array([estimate.robust for estimate in estimates])
    independent = np.array([estimate.independent for estimate in estimates])
    loadings = [estimates[index].loadings[:, column] for column, index in enumerate(indices)]
    return ClusteredEstimate(
        Estimate(*robust[indices, :, columns].T),
        Estimate(*independent[indices, :, columns].T),
        estimates[0].cluster_ids,
        np.column_stack(loadings),
    )
