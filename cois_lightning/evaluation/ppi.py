"""Prediction-powered inference of class prevalences and means (PPI++, Angelopoulos et al. 2023).

The estimate is the mean of a random sample's labels, plus lambda times the difference between the
model's mean prediction for all images and its mean prediction for the labeled ones.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import stdtrit

from cois_lightning.evaluation.design_effect import NORMAL_CRITICAL_VALUE, UPPER_QUANTILE

MIN_LABEL_COUNT = 10
"""The smallest number of labels from which an estimate is reported."""

PPILambda = np.ndarray | int
"""The weight of the predictions, `(classes,)` or a scalar. With 0, only the labels are used."""

_EPSILON = 1e-12


class Estimate(NamedTuple):
    """Point estimates with their 95% confidence intervals.

    Attributes:
        value: Each class's prevalence, `(classes,)`, or a mean, `(1,)`.
        low: The lower bounds, in the same shape.
        high: The upper bounds, in the same shape.
    """

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def subtract(self, other: Estimate, correlation: np.ndarray | float = 0) -> Estimate:
        """Estimate a difference, combining both intervals by Newcombe's (1998) method.

        Args:
            other: The estimate to subtract.
            correlation: The correlation of the two estimates, `(classes,)` or a scalar.

        Returns:
            `self - other`, with its interval.
        """
        difference = self.value - other.value
        below = _combine_margins(self.value - self.low, other.high - other.value, correlation)
        above = _combine_margins(self.high - self.value, other.value - other.low, correlation)
        return Estimate(difference, difference - below, difference + above)

    def widen_to(self, other: Estimate) -> Estimate:
        """Widen the interval to contain another.

        Args:
            other: The estimate whose interval must be contained.

        Returns:
            This value, with the smallest interval that contains both intervals.
        """
        low = np.minimum(self.low, other.low)
        high = np.maximum(self.high, other.high)
        return Estimate(self.value, low, high)


def compute_agresti_coull(proportions: np.ndarray, sample_sizes: np.ndarray) -> Estimate:
    """Compute 95% Agresti-Coull intervals.

    Args:
        proportions: The point estimates, `(classes,)`.
        sample_sizes: The effective sample size of each, `(classes,)`.

    Returns:
        `proportions`, with intervals clipped to the range from 0 to 1.
    """
    pseudo_count = NORMAL_CRITICAL_VALUE**2
    adjusted_sizes = sample_sizes + pseudo_count
    center = (proportions * sample_sizes + pseudo_count / 2) / adjusted_sizes
    half_width = NORMAL_CRITICAL_VALUE * np.sqrt(center * (1 - center) / adjusted_sizes)
    return Estimate(proportions, (center - half_width).clip(0), (center + half_width).clip(max=1))


def _combine_margins(
    first: np.ndarray, second: np.ndarray, correlation: np.ndarray | float
) -> np.ndarray:
    """Return the margin of error of a difference, given those of its two correlated terms."""
    return np.sqrt(np.maximum(first**2 + second**2 - 2 * correlation * first * second, 0))


@dataclass(frozen=True)
class PPISample:
    """Predictions for a table's distinct images, and labels for a random sample of them.

    For ratings, the `classes` dimension has size 1.

    Attributes:
        predictions: The model's class probabilities or ratings, `(images, classes)`.
        row_counts: The number of the table's rows that show each image, `(images,)`.
        labeled_indices: The indices of the labeled images, `(labeled,)`.
        labels: One-hot class labels or ratings, `(labeled, classes)`.
        inclusion_probabilities: Each labeled image's probability of being sampled, up to a common
            factor, `(labeled,)`.
    """

    predictions: np.ndarray
    row_counts: np.ndarray
    labeled_indices: np.ndarray
    labels: np.ndarray
    inclusion_probabilities: np.ndarray

    @classmethod
    def from_simple_random_sample(
        cls, predictions: np.ndarray, labeled_indices: np.ndarray, labels: np.ndarray
    ) -> Self:
        """Describe a simple random sample of a table with one row per image.

        Args:
            predictions: `(images, classes)`.
            labeled_indices: `(labeled,)`.
            labels: `(labeled, classes)`.

        Returns:
            A sample with equal row counts and equal inclusion probabilities.
        """
        row_counts = np.ones(len(predictions))
        inclusion_probabilities = np.ones(len(labeled_indices))
        return cls(predictions, row_counts, labeled_indices, labels, inclusion_probabilities)

    def select_group(self, image_indices: np.ndarray, row_counts: np.ndarray) -> Self:
        """Restrict the sample to one group of rows.

        Args:
            image_indices: The group's distinct images, sorted, `(group_images,)`.
            row_counts: The number of the group's rows that show each of them, `(group_images,)`.

        Returns:
            The group's sample, whose `labeled_indices` refer to positions in `image_indices`.
        """
        positions = np.searchsorted(image_indices, self.labeled_indices).clip(
            max=len(image_indices) - 1
        )
        is_in_group = image_indices[positions] == self.labeled_indices
        return type(self)(
            self.predictions[image_indices],
            row_counts,
            positions[is_in_group],
            self.labels[is_in_group],
            self.inclusion_probabilities[is_in_group],
        )

    def to_ratings(self, class_values: np.ndarray) -> Self:
        """Convert ordered classes to ratings.

        Args:
            class_values: The number that each class represents, `(classes,)`.

        Returns:
            A sample whose predictions and labels are expected values, in one column.
        """
        column = class_values[:, None]
        return replace(self, predictions=self.predictions @ column, labels=self.labels @ column)

    def estimate_lambda(self) -> np.ndarray:
        """Estimate the weight of the predictions that minimizes the variance (power tuning).

        It is the lambda of PPI++ times images / unlabeled images. Groups use the full sample's
        weight, since one tuned on their own labels would overfit.

        Returns:
            The weight for each class, `(classes,)`.
        """
        image_count = len(self.predictions)
        unlabeled_count = image_count - len(self.labeled_indices)
        centered_labels = self.labels - self.labels.mean(axis=0)
        covariance = (centered_labels * self.predictions[self.labeled_indices]).mean(axis=0)
        slope = covariance / (self.predictions.var(axis=0, ddof=1) + _EPSILON)
        max_lambda = image_count / unlabeled_count if unlabeled_count else 0
        return slope.clip(0, max_lambda)

    def estimate_prevalence(self, ppi_lambda: PPILambda) -> Estimate:
        """Estimate class prevalences, with Agresti-Coull intervals at the effective sample size.

        The normal intervals that PPI++ publishes undercover for a rare class or a small group.

        Args:
            ppi_lambda: The weight of the predictions.

        Returns:
            Prevalences that are normalized to a sum of 1, `(classes,)`.
        """
        prevalence = self._compute_point_estimate(ppi_lambda).clip(_EPSILON)
        prevalence /= prevalence.sum()
        return compute_agresti_coull(prevalence, self.compute_effective_size(ppi_lambda))

    def compute_effective_size(self, ppi_lambda: PPILambda) -> np.ndarray:
        """Compute the size of a simple random sample of labels with the same precision.

        Args:
            ppi_lambda: The weight of the predictions.

        Returns:
            The effective sample size of each class's prevalence, `(classes,)`.
        """
        # Add a pseudo-label with a residual of 1, since a small sample may have no errors.
        residual_squares = self._sum_squared_residuals(ppi_lambda) + 1
        label_squares = self._sum_squared_residuals(0) + 1
        return 1 / self._compute_variance(residual_squares / label_squares, 1)

    def estimate_mean(
        self, ppi_lambda: PPILambda, min_rating: float, max_rating: float
    ) -> Estimate:
        """Estimate the mean rating, with a Student's t interval.

        Args:
            ppi_lambda: The weight of the predictions.
            min_rating: The lowest possible rating.
            max_rating: The highest possible rating.

        Returns:
            The mean and its bounds, each `(1,)` and clipped to the possible range.
        """
        value = self._compute_point_estimate(ppi_lambda).clip(min_rating, max_rating)
        variance = self.compute_mean_variance(ppi_lambda, min_rating, max_rating)
        degrees_of_freedom = len(self.labeled_indices) - 1
        half_width = stdtrit(degrees_of_freedom, UPPER_QUANTILE) * np.sqrt(variance)
        low = (value - half_width).clip(min_rating)
        high = (value + half_width).clip(max=max_rating)
        return Estimate(value, low, high)

    def compute_mean_variance(
        self, ppi_lambda: PPILambda, min_rating: float, max_rating: float
    ) -> np.ndarray:
        """Compute the variance of the estimated mean rating.

        Args:
            ppi_lambda: The weight of the predictions.
            min_rating: The lowest possible rating.
            max_rating: The highest possible rating.

        Returns:
            The variance, `(1,)`.
        """
        # Add a pseudo-label whose residual is half the scale, since a small sample may be constant.
        pseudo_square = ((max_rating - min_rating) / 2) ** 2
        residual_squares = self._sum_squared_residuals(ppi_lambda) + pseudo_square
        label_squares = self._sum_squared_residuals(0) + pseudo_square
        degrees_of_freedom = len(self.labeled_indices) - 1
        return self._compute_variance(
            residual_squares / degrees_of_freedom, label_squares / degrees_of_freedom
        )

    def compute_label_weights(self) -> np.ndarray:
        """Compute Hájek weights: each labeled image's row count over its inclusion probability.

        Returns:
            The weights, normalized to a sum of 1, `(labeled,)`.
        """
        weights = self.row_counts[self.labeled_indices] / self.inclusion_probabilities
        return weights / weights.sum()

    def compute_residuals(self, ppi_lambda: PPILambda) -> np.ndarray:
        """Subtract the weighted predictions from the labels.

        Args:
            ppi_lambda: The weight of the predictions.

        Returns:
            The residuals, `(labeled, classes)`. Their weighted mean is the rectifier of PPI++.
        """
        return self.labels - ppi_lambda * self.predictions[self.labeled_indices]

    def _compute_point_estimate(self, ppi_lambda: PPILambda) -> np.ndarray:
        """Return the weighted mean prediction plus the rectifier, `(classes,)`."""
        mean_prediction = np.average(self.predictions, axis=0, weights=self.row_counts)
        rectifier = self.compute_label_weights() @ self.compute_residuals(ppi_lambda)
        return ppi_lambda * mean_prediction + rectifier

    def _sum_squared_residuals(self, ppi_lambda: PPILambda) -> np.ndarray:
        """Return the sum of squares of the centered residuals, `(classes,)`."""
        return len(self.labeled_indices) * self.compute_residuals(ppi_lambda).var(axis=0)

    def _compute_variance(
        self, residual_variance: np.ndarray, label_variance: np.ndarray | float
    ) -> np.ndarray:
        """Return the estimate's variance, given those of one residual and of one label.

        It has a term for sampling the labels from the table, a term for sampling the table from
        its source, and their covariance. With `w` an image's fraction of the rows, the second is
        proportional to the sum of `w**2`. Without reposts that sum is 1 / images, the first term
        is proportional to 1 / labeled - 1 / images, and the covariance is 0.
        """
        row_weights = self.row_counts / self.row_counts.sum()
        weight_errors = -row_weights
        weight_errors[self.labeled_indices] += self.compute_label_weights()
        sampling_variance = residual_variance * (weight_errors @ weight_errors)
        source_variance = label_variance * (row_weights @ row_weights)
        # A negative covariance is ignored, so that the table's own value is covered too.
        covariance = residual_variance * max(0.0, weight_errors @ row_weights)
        return sampling_variance + source_variance + 2 * covariance
