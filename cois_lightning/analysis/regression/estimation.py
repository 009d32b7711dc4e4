"""Fit a formula to a scores file, corrected with a labeled sample."""

import logging

import numpy as np

from cois_lightning.analysis.estimation import EstimationMode, PrevalenceAnalysis
from cois_lightning.analysis.regression.design_builder import DesignBuilder
from cois_lightning.analysis.regression.expressions import Expression
from cois_lightning.analysis.regression.formula import RegressionFormula
from cois_lightning.analysis.regression.label_variables import LabelRecords, LabelVariables
from cois_lightning.analysis.regression.sample_checks import (
    check_category_labels,
    check_cluster_count,
    check_label_count,
    explain_fit_error,
)
from cois_lightning.analysis.sampling_tests import estimate_inclusion_probabilities
from cois_lightning.errors import UserError, format_truncated_list
from cois_lightning.evaluation.regression.estimator import (
    LeverageError,
    RegressionSample,
    fit_corrected_regression,
)
from cois_lightning.evaluation.regression.glm import (
    CollinearityError,
    ConvergenceError,
    Design,
    Family,
    fit_glm,
)

log = logging.getLogger(__name__)


class RegressionAnalysis:
    """The analysis behind `cois regress`, which the constructor runs.

    Args:
        prevalence: The analysis of `cois summarize`, which has validated the labels.
        formula: The regression.
        family: The model. By default it is logistic if the outcome is 0 or 1, and otherwise linear.

    Attributes:
        prevalence: The analysis of `cois summarize`.
        formula: The regression.
        family: The model.
        factors_by_term: Each coefficient's factors, by the coefficient's name.
        label_terms: The coefficients whose predictor depends on the label.
        fit: The estimates.
        uncorrected: The coefficients of the predicted classes, `(terms,)`, or None if undefined.
        row_count: The number of rows that were used.
        dropped_count: The number of scored rows with a missing value.
        label_count: The number of labeled images among the used rows.
        skipped_count: The number of skipped images among them.
        cluster_count: The number of clusters among them, or 0 without clustering.
        notices: Caveats for the reader of the results. Each is also logged as a warning.

    Raises:
        UserError: If the labels or the columns can't support the regression.
    """

    def __init__(
        self,
        prevalence: PrevalenceAnalysis,
        formula: RegressionFormula,
        family: Family | None = None,
    ) -> None:
        """Run the analysis."""
        self.prevalence = prevalence
        self.formula = formula
        self.notices = list(prevalence.notices)
        if prevalence.sample is None:
            raise UserError(f"A regression needs usable labels. {prevalence.notices[-1]}")
        self._labels = LabelVariables(prevalence, prevalence.sample, formula.references)
        self._builder = DesignBuilder(formula, prevalence.images, self._labels)
        self._add_notices(self._builder.notices)
        self._row_images = prevalence.images.row_images[self._builder.is_complete]
        self.row_count = len(self._row_images)
        self.dropped_count = len(self._builder.is_complete) - self.row_count
        self.label_count = 0
        self.skipped_count = 0
        self.cluster_count = 0

        sample = self._build_sample(prevalence.sample.labeled_indices)
        self.factors_by_term = self._builder.factors_by_term
        self.label_terms = [
            term
            for term, factors in self.factors_by_term.items()
            if any(map(self._builder.depends_on_label, factors))
        ]
        self.family = self._select_family(sample, family)
        try:
            self.fit = fit_corrected_regression(sample, self.family, None if self.uses_ppi else 0)
        except (CollinearityError, ConvergenceError, LeverageError) as error:
            raise explain_fit_error(error, sample, self.terms, formula.outcome.text) from error
        del sample  # its matrices are the largest allocations
        self.uncorrected = self._fit_uncorrected()
        self._report_missing_intervals()

    @property
    def terms(self) -> list[str]:
        """The names of the coefficients."""
        return list(self.factors_by_term)

    @property
    def reference_categories(self) -> dict[Expression, str]:
        """The category that the others are compared with, for each factor that has one."""
        return {
            factor: variable.categories[0]
            for factor, variable in self._builder.covariates.items()
            if variable.categories and any(f"{factor.text}[T." in term for term in self.terms)
        }

    @property
    def uses_ppi(self) -> bool:
        """Whether the estimates use the model. Otherwise they come from the labels alone."""
        return self.prevalence.mode is EstimationMode.PPI

    def _build_sample(self, labeled_indices: np.ndarray) -> RegressionSample:
        """Build the designs and set the counts, checking the labeled rows before the full table."""
        images = self.prevalence.images
        records = self._labels.encode_labels(self._row_images)
        self.label_count = len(np.unique(self._row_images[records.rows]))
        check_label_count(self.label_count, term_count=1)
        self._check_categories(records)
        observed = self._builder.build_design(records)
        check_label_count(self.label_count, observed.predictors.shape[1])

        row_clusters = None
        if images.clusters:
            row_clusters = images.clusters.row_clusters[self._builder.is_complete]
            self.cluster_count = int(np.count_nonzero(np.bincount(row_clusters)))
            check_cluster_count(len(np.unique(row_clusters[records.rows])), images.clusters.name)

        skipped_indices = self.prevalence.skips.image_indices
        skipped_rows = np.flatnonzero(np.isin(self._row_images, skipped_indices))
        self.skipped_count = len(np.unique(self._row_images[skipped_rows]))
        skipped: tuple[Design, ...] = ()
        if self.skipped_count:
            possible_labels = self._labels.encode_possible_labels(skipped_rows)
            skipped = tuple(map(self._builder.build_design, possible_labels))
        probabilities = estimate_inclusion_probabilities(
            images.row_counts, np.r_[labeled_indices, skipped_indices]
        )
        return RegressionSample(
            imputed=self._builder.build_design(self._labels.encode_predictions(self._row_images)),
            observed=observed,
            row_images=self._row_images,
            inclusion_probabilities=probabilities[self._row_images],
            row_clusters=row_clusters,
            skipped=skipped,
        )

    def _check_categories(self, records: LabelRecords) -> None:
        """Check the number of labels in each class, category, and value of a 0/1 covariate."""
        variables = {
            factor.text: (variable.values[records.rows], variable.categories)
            for factor, variable in self._builder.covariates.items()
            if variable.categories or _is_binary(variable.values)
        }
        for reference, values in zip(self._labels.references, records.values.T, strict=True):
            if _is_binary(values):
                variables[reference.name] = (values, None)
        images = self._row_images[records.rows]
        for name, (codes, categories) in variables.items():
            self._add_notices(check_category_labels(name, categories or ["0", "1"], codes, images))

    def _select_family(self, sample: RegressionSample, requested: Family | None) -> Family:
        """Return `requested` or the default model, or raise `UserError` for an invalid outcome."""
        outcome = self.formula.outcome.text
        if np.ptp(sample.observed.outcomes) == 0:
            raise UserError(
                f"The outcome {outcome} is {sample.observed.outcomes[0]:g} in every labelled row. "
                "Label a larger random sample."
            )
        is_binary = _is_binary(sample.observed.outcomes) and _is_binary(sample.imputed.outcomes)
        if requested is Family.LOGISTIC and not is_binary:
            raise UserError(
                f"--family logistic needs an outcome of 0 or 1, and {outcome} has other values. "
                f"Use --family linear, or a comparison such as I({outcome} > 0)."
            )
        if not requested and is_binary:
            log.info("%s is 0 or 1, so the model is logistic. --family changes that.", outcome)
        return requested or (Family.LOGISTIC if is_binary else Family.LINEAR)

    def _fit_uncorrected(self) -> np.ndarray | None:
        """Regress on the predicted classes, or add a notice and return None if that fails."""
        records = self._labels.encode_predicted_classes(self._row_images)
        cause = "the model doesn't predict the same classes or scale as the labels"
        if records:
            try:
                return fit_glm(self._builder.build_design(records), self.family)
            except CollinearityError, ConvergenceError, UserError:
                cause = "the formula has no unique, finite solution on the model's predictions"
        self._add_notices([f"There are no uncorrected estimates, since {cause}."])
        return None

    def _report_missing_intervals(self) -> None:
        """Add a notice on the coefficients that one cluster alone identifies."""
        indices = np.flatnonzero(np.isnan(self.fit.corrected.low))
        if len(indices):
            terms = format_truncated_list(self.terms[index] for index in indices)
            self._add_notices(
                [f"There is no interval for {terms}: each depends on the labels of one cluster."]
            )

    def _add_notices(self, texts: list[str]) -> None:
        """Append `texts` to `notices`, and log each as a warning."""
        self.notices += texts
        for text in texts:
            log.warning(text)


def _is_binary(values: np.ndarray) -> bool:
    """Return whether every one of `values` is 0 or 1."""
    return bool(((values == 0) | (values == 1)).all())
