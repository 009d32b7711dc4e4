"""PPI++ estimates of regression coefficients (Angelopoulos, Duchi and Zrnic, 2023).

The estimate minimizes the mean loss of the labeled rows, plus lambda times a correction: the mean
imputed loss of all rows minus that of the labeled rows. A row's imputed loss is its expected loss
under the model's class probabilities, so the label may be the outcome or part of any predictor.
The correction has an expectation of 0 whatever the model predicts.
"""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from cois_lightning.evaluation.design_effect import UPPER_QUANTILE
from cois_lightning.evaluation.ppi import Estimate
from cois_lightning.evaluation.regression.glm import (
    ConvergenceError,
    Derivatives,
    Design,
    Family,
    compute_whitening,
    minimize_loss,
)
from cois_lightning.evaluation.regression.jackknife import DeletedDerivatives, Jackknife

_LAMBDA_STEP_COUNT = 20  # coefficients with the same rounded lambda share their replicates
# A wider interval than this, relative to the labels' own, indicates an almost singular Hessian.
_MAX_WIDTH_RATIO = 1.5


@dataclass(frozen=True)
class RegressionSample:
    """The rows of a table, with predictions for all and labels for a random sample of images.

    In each design, the weights of a row's records sum to 1.

    Attributes:
        imputed: All rows, weighted by the model's class probabilities.
        observed: The rows of the labeled images, with their labels.
        row_images: Each row's image index, `(rows,)`.
        inclusion_probabilities: The probability that each row's image is sampled, up to a common
            factor, `(rows,)`.
        row_clusters: Each row's cluster index, `(rows,)`, or None if the images are independent.
        skipped: For each possible label, the rows of the skipped images with that label. All these
            designs have one record per row, in the same order.
    """

    imputed: Design
    observed: Design
    row_images: np.ndarray
    inclusion_probabilities: np.ndarray
    row_clusters: np.ndarray | None = None
    skipped: tuple[Design, ...] = ()


@dataclass(frozen=True)
class RegressionFit:
    """The coefficients, `(terms,)`, with 95% intervals.

    A coefficient that one cluster alone identifies has NaN bounds.

    Attributes:
        corrected: The PPI++ estimates.
        labels_only: The estimates from the labeled rows alone, by the same interval method.
        ppi_lambdas: The weight of the predictions in each coefficient, from 0 to 1.
    """

    corrected: Estimate
    labels_only: Estimate
    ppi_lambdas: np.ndarray


class LeverageError(ArithmeticError):
    """One labeled image alone identifies some coefficients, so they have no variance estimate.

    Attributes:
        term_indices: Those coefficients.
    """

    def __init__(self, term_indices: list[int]) -> None:
        super().__init__(f"One image has a leverage of 1 on the columns {term_indices}.")
        self.term_indices = term_indices


def fit_corrected_regression(
    sample: RegressionSample, family: Family, ppi_lambda: float | None = None
) -> RegressionFit:
    """Estimate the coefficients by PPI++, with jackknife intervals.

    Args:
        sample: The rows, the predictions and the labels.
        family: The regression model.
        ppi_lambda: The weight of the predictions. By default it is tuned for each coefficient, to
            minimize its variance. With 0, only the labels are used.

    Returns:
        The estimates. Their intervals allow for any labels of the skipped images.

    Raises:
        CollinearityError: If the labeled rows' predictors don't have full rank.
        ConvergenceError: If they separate a logistic model's outcomes.
        LeverageError: If a coefficient depends on one labeled image alone.
    """
    return _Estimator(sample, family).fit(ppi_lambda)


class _Estimator:
    """The state of one `fit_corrected_regression`. Its designs and coefficients are whitened."""

    def __init__(self, sample: RegressionSample, family: Family) -> None:
        """Whiten the designs, and fit the labeled rows alone."""
        self._family = family
        self._row_images = sample.row_images
        self._row_weights = 1 / sample.inclusion_probabilities
        # Row `j` of this matrix maps whitened coefficients to the original coefficient `j`.
        self._contrasts = compute_whitening(sample.observed.normalize_weights(self._row_weights))
        self._labels = sample.observed.transform_predictors(self._contrasts)
        self._skipped = [design.transform_predictors(self._contrasts) for design in sample.skipped]
        self._population = sample.imputed.transform_predictors(self._contrasts).normalize_weights()
        self._observed, self._sampled = self._weight_sample(self._labels)
        try:
            self._label_coefficients = self._minimize(0, np.zeros(len(self._contrasts)))
        except ConvergenceError as error:
            raise ConvergenceError(self._contrasts @ error.direction) from None
        # The images, then any clusters, then their intersections if an image is in several.
        self._jackknives = [
            Jackknife(row_units, self._labels.rows) for row_units in _list_partitions(sample)
        ]

    def fit(self, ppi_lambda: float | None) -> RegressionFit:
        """Estimate every coefficient, with `ppi_lambda` or else with its own tuned lambda."""
        label_losses = self._delete_units(self._observed, self._label_coefficients)
        critical_values = self._compute_critical_values(label_losses)
        label_values = self._contrasts @ self._label_coefficients
        label_margins = self._compute_margins(label_losses, critical_values)
        lambdas = self._tune_lambdas(label_losses[0].full.hessian)
        if ppi_lambda is not None:
            lambdas[:] = ppi_lambda

        values = label_values.copy()
        margins = label_margins.copy()
        is_corrected = np.zeros(len(values), bool)
        if lambdas.any():
            with suppress(ConvergenceError):
                ppi_values, ppi_margins = self._estimate_by_ppi(lambdas, critical_values)
                is_unstable = ppi_margins > _MAX_WIDTH_RATIO * label_margins
                is_corrected = np.isfinite(ppi_values) & ~(is_unstable & (ppi_lambda is None))
                values[is_corrected] = ppi_values[is_corrected]
                margins[is_corrected] = ppi_margins[is_corrected]
        lambdas[~is_corrected] = 0
        return RegressionFit(
            self._make_estimate(values, margins, lambdas),
            self._make_estimate(label_values, label_margins, np.zeros_like(lambdas)),
            lambdas,
        )

    def _weight_sample(self, labels: Design) -> tuple[Design, Design]:
        """Return `labels` and the imputed records of the same rows, both with Hájek weights."""
        is_labeled = np.zeros(len(self._row_weights), bool)
        is_labeled[labels.rows] = True
        sampled = self._population.select_records(np.flatnonzero(is_labeled[self._population.rows]))
        return (
            labels.normalize_weights(self._row_weights),
            sampled.normalize_weights(self._row_weights),
        )

    def _minimize(
        self, ppi_lambda: float, start: np.ndarray, labels: Design | None = None
    ) -> np.ndarray:
        """Minimize the PPI++ loss from `start`, with `labels` in place of the sample's if given."""
        observed, sampled = (
            self._weight_sample(labels) if labels else (self._observed, self._sampled)
        )

        def compute_derivatives(coefficients: np.ndarray) -> Derivatives:
            derivatives = observed.compute_derivatives(coefficients, self._family)
            if ppi_lambda:
                for design, factor in ((self._population, ppi_lambda), (sampled, -ppi_lambda)):
                    term = design.compute_derivatives(coefficients, self._family)
                    derivatives = derivatives.add(term, factor)
            return derivatives

        return minimize_loss(compute_derivatives, start, self._family)

    def _delete_units(self, design: Design, coefficients: np.ndarray) -> list[DeletedDerivatives]:
        """Differentiate the loss of `design` for each of the jackknives."""
        return [
            jackknife.delete_units(design, coefficients, self._family)
            for jackknife in self._jackknives
        ]

    def _tune_lambdas(self, hessian: np.ndarray) -> np.ndarray:
        """Return the lambda that minimizes each coefficient's variance, `(terms,)`.

        It is the slope of the labeled images' observed influences on their imputed influences.
        `hessian` is that of the labeled rows' loss at its minimum.
        """
        sensitivities = np.linalg.solve(hessian, self._contrasts.T)
        influences = []
        for design in (self._observed, self._sampled):
            slopes, _ = design.compute_record_derivatives(self._label_coefficients, self._family)
            record_influences = design.predictors @ sensitivities * slopes[:, None]
            record_influences -= design.weights[:, None] * record_influences.sum(axis=0)
            influences.append(self._jackknives[0].sum_by_unit(design, record_influences))
        observed, imputed = influences
        variances = (imputed**2).sum(axis=0) + np.finfo(float).tiny
        lambdas = (observed * imputed).sum(axis=0).clip(0, variances) / variances
        return np.round(lambdas * _LAMBDA_STEP_COUNT) / _LAMBDA_STEP_COUNT

    def _estimate_by_ppi(
        self, lambdas: np.ndarray, critical_values: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each coefficient and its margin of error, `(terms,)`, at its own lambda.

        The loss is minimized at the mean lambda, and each coefficient takes one Newton step from
        there. A coefficient is NaN if its lambda is 0, or makes the loss non-convex.
        """
        pilot = self._minimize(lambdas.mean(), self._label_coefficients)
        label_losses = self._delete_units(self._observed, pilot)
        corrections = [
            population.add(sampled, -1)
            for population, sampled in zip(
                self._delete_units(self._population, pilot),
                self._delete_units(self._sampled, pilot),
                strict=True,
            )
        ]
        values, margins = np.full((2, len(lambdas)), np.nan)
        for ppi_lambda in set(lambdas.tolist()) - {0}:
            losses = [
                loss.add(correction, ppi_lambda)
                for loss, correction in zip(label_losses, corrections, strict=True)
            ]
            gradient, hessian = losses[0].full
            if np.linalg.eigvalsh(hessian)[0] > 0:
                mask = lambdas == ppi_lambda
                values[mask] = self._contrasts[mask] @ (pilot - np.linalg.solve(hessian, gradient))
                margins[mask] = self._compute_margins(losses, critical_values)[mask]
        return values, margins

    def _compute_critical_values(self, label_losses: list[DeletedDerivatives]) -> list[np.ndarray]:
        """Return the t quantiles, `(terms,)`, for the images and then for any clusters.

        The degrees of freedom are the effective number of labeled units minus one, where a unit's
        weight is its partial leverage on the coefficient. The quantile is NaN for a coefficient
        that one cluster alone identifies. For one image, that raises `LeverageError`.
        """
        design = self._observed
        _, curvatures = design.compute_record_derivatives(self._label_coefficients, self._family)
        sensitivities = np.linalg.solve(label_losses[0].full.hessian, self._contrasts.T)
        record_leverages = (design.predictors @ sensitivities) ** 2 * curvatures[:, None]
        critical_values: list[np.ndarray] = []
        for jackknife, loss in zip(self._jackknives[:2], label_losses, strict=False):
            is_unidentified = jackknife.find_unidentified(loss, self._contrasts)
            if is_unidentified.any() and not critical_values:
                raise LeverageError(np.flatnonzero(is_unidentified).tolist())
            leverages = jackknife.sum_by_unit(design, record_leverages)
            effective_counts = leverages.sum(axis=0) ** 2 / (leverages**2).sum(axis=0)
            quantiles = stdtrit(np.maximum(effective_counts - 1, 1), UPPER_QUANTILE)
            critical_values.append(np.where(is_unidentified, np.nan, quantiles))
        return critical_values

    def _compute_margins(
        self, losses: list[DeletedDerivatives], critical_values: list[np.ndarray]
    ) -> np.ndarray:
        """Return the half-widths of the intervals, `(terms,)`. Clustering never narrows them."""
        variances = [
            jackknife.compute_variances(loss, self._contrasts)
            for jackknife, loss in zip(self._jackknives, losses, strict=True)
        ]
        margins = critical_values[0] * np.sqrt(variances[0])
        if len(variances) == 1:
            return margins
        cluster_variances = variances[1]
        if len(variances) > 2:  # two-way clustering adds the covariance between reposts
            cluster_variances = cluster_variances + (variances[0] - variances[2]).clip(0)
        return np.maximum(margins, critical_values[1] * np.sqrt(cluster_variances))

    def _make_estimate(
        self, values: np.ndarray, margins: np.ndarray, lambdas: np.ndarray
    ) -> Estimate:
        """Return intervals that extend `margins` beyond the extremes that skipped images allow."""
        extremes = np.tile(values, (3, 1))
        if self._skipped:
            influences = self._compute_skipped_influences()
            for term_index, ppi_lambda in enumerate(lambdas):
                term_influences = influences[..., term_index]
                extremes[1:, term_index] = [
                    self._contrasts[term_index] @ self._fit_with_skipped_labels(choices, ppi_lambda)
                    for choices in (term_influences.argmin(axis=0), term_influences.argmax(axis=0))
                ]
        return Estimate(values, extremes.min(axis=0) - margins, extremes.max(axis=0) + margins)

    def _compute_skipped_influences(self) -> np.ndarray:
        """Return how each possible label of a skipped row's image moves each coefficient.

        The shape is `(labels, skipped_rows, terms)`. The rows of one image have equal values.
        """
        coefficients = self._label_coefficients
        hessian = self._observed.compute_derivatives(coefficients, self._family).hessian
        sensitivities = np.linalg.solve(hessian, self._contrasts.T)
        images = np.unique(self._row_images[self._skipped[0].rows], return_inverse=True)[1]
        influences = np.zeros((len(self._skipped), images.max() + 1, len(hessian)))
        for design, image_influences in zip(self._skipped, influences, strict=True):
            slopes, _ = design.compute_record_derivatives(coefficients, self._family)
            np.add.at(image_influences, images, design.predictors @ sensitivities * slopes[:, None])
        return influences[:, images]

    def _fit_with_skipped_labels(self, choices: np.ndarray, ppi_lambda: float) -> np.ndarray:
        """Refit with the label `choices[i]` for skipped row `i`, and return the coefficients."""
        labels = self._labels
        for label_index, design in enumerate(self._skipped):
            labels = labels.concatenate(design.select_records(choices == label_index))
        try:
            return self._minimize(ppi_lambda, self._label_coefficients, labels)
        except ConvergenceError:
            return self._minimize(0, np.zeros_like(self._label_coefficients), labels)


def _list_partitions(sample: RegressionSample) -> list[np.ndarray]:
    """Return each row's image, its cluster if any, and the pair if an image has several."""
    images = sample.row_images
    clusters = sample.row_clusters
    if clusters is None:
        return [images]
    image_clusters = np.zeros(images.max() + 1, clusters.dtype)
    image_clusters[images] = clusters
    if (image_clusters[images] == clusters).all():
        return [images, clusters]
    pairs = np.unique(images * (clusters.max() + 1) + clusters, return_inverse=True)[1]
    return [images, clusters, pairs]
