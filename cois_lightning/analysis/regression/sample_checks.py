"""Check that the labeled rows can support a regression, and explain why a fit failed."""

from collections.abc import Sequence

import numpy as np

from cois_lightning.errors import UserError, format_truncated_list
from cois_lightning.evaluation.ppi import MIN_LABEL_COUNT
from cois_lightning.evaluation.regression.estimator import LeverageError, RegressionSample
from cois_lightning.evaluation.regression.glm import (
    CollinearityError,
    ConvergenceError,
    compute_whitening,
)

_MIN_SAMPLE_SIZE = 30
_MIN_LABELS_PER_TERM = 5
_MIN_LABELS_PER_CATEGORY = 3
_MIN_CLUSTER_COUNT = 5
_MIN_DIVERGENCE_FRACTION = 0.1  # of the largest, for a term to be named as a cause of separation


def check_label_count(label_count: int, term_count: int) -> None:
    """Raise `UserError` if `label_count` labeled images are too few for `term_count` terms."""
    required_count = max(_MIN_SAMPLE_SIZE, _MIN_LABELS_PER_TERM * term_count)
    if label_count < required_count:
        raise UserError(
            f"Too few labels: {label_count:,} labelled images have complete rows, and a regression "
            f"needs {_MIN_SAMPLE_SIZE}, and {_MIN_LABELS_PER_TERM} for each coefficient. Label at "
            f"least {required_count - label_count:,} more, or shorten --formula."
        )


def check_cluster_count(cluster_count: int, column: str) -> None:
    """Raise `UserError` if `cluster_count` clusters with labels, by `column`, are too few."""
    if cluster_count < _MIN_CLUSTER_COUNT:
        raise UserError(
            f"Too few clusters: the labelled images are in {cluster_count} by {column}, and "
            f"cluster-robust intervals need {_MIN_CLUSTER_COUNT}. Omit --cluster and add the "
            "column to --formula, for results that describe these clusters alone."
        )


def check_category_labels(
    name: str, categories: Sequence[str], codes: np.ndarray, images: np.ndarray
) -> list[str]:
    """Check that every category of a variable occurs among enough labeled images.

    Args:
        name: The variable, as the formula spells it.
        categories: The names of its categories.
        codes: Each labeled record's index into `categories`, `(records,)`.
        images: Each labeled record's image index, `(records,)`.

    Returns:
        A notice if a category has enough labels for an estimate, but few.

    Raises:
        UserError: If a category has too few labels for an estimate.
    """
    pairs = np.unique(images * len(categories) + codes.astype(int))
    label_counts = np.bincount(pairs % len(categories), minlength=len(categories))

    def list_rare_categories(min_count: int) -> str:
        return format_truncated_list(
            f"{name} = {categories[index]} ({label_counts[index]})"
            for index in np.flatnonzero(label_counts < min_count).tolist()
        )

    if rare_categories := list_rare_categories(_MIN_LABELS_PER_CATEGORY):
        raise UserError(
            f"Too few labelled images have {rare_categories}: a category needs "
            f"{_MIN_LABELS_PER_CATEGORY}. Label a larger random sample, merge rare categories, or "
            f"remove {name} from --formula."
        )
    if rare_categories := list_rare_categories(MIN_LABEL_COUNT):
        return [
            f"Fewer than {MIN_LABEL_COUNT} labelled images have {rare_categories}, so the "
            "intervals that involve them are less reliable."
        ]
    return []


def explain_fit_error(
    error: CollinearityError | ConvergenceError | LeverageError,
    sample: RegressionSample,
    terms: Sequence[str],
    outcome: str,
) -> UserError:
    """Translate an error of `fit_corrected_regression`.

    Args:
        error: The error.
        sample: The data of the fit.
        terms: The names of the coefficients.
        outcome: The name of the outcome.

    Returns:
        An error that names the terms that caused it, for the caller to raise.
    """
    remedy = "Label a larger random sample, merge rare categories, or remove a term"
    if isinstance(error, ConvergenceError):
        divergence = np.abs(error.direction) * sample.observed.predictors.std(axis=0)
        indices = np.flatnonzero(divergence >= _MIN_DIVERGENCE_FRACTION * divergence.max())
        return UserError(
            f"Separation: {outcome} is perfectly predicted by {_list_terms(terms, indices)} in "
            f"some or all of the labelled rows, so a logistic coefficient is infinite. {remedy}."
        )
    if isinstance(error, LeverageError):
        return UserError(
            f"One labelled image alone determines {_list_terms(terms, error.term_indices)}, so no "
            f"interval can be estimated. {remedy}."
        )
    try:
        compute_whitening(sample.imputed.normalize_weights())
    except CollinearityError as table_error:
        return UserError(
            f"Collinearity: {_describe_collinearity(table_error, terms)} in the whole table. "
            "Remove a term from --formula. One class must be left out, as the reference, and a "
            "number that varies little, such as a year, may need center()."
        )
    return UserError(
        f"The labels miss a rare case: {_describe_collinearity(error, terms)} in the labelled "
        f"rows. {remedy}."
    )


def _describe_collinearity(error: CollinearityError, terms: Sequence[str]) -> str:
    """Return a clause that names the dependent term of `error` and those that determine it."""
    *other_indices, index = error.term_indices
    if not other_indices:
        return f"{terms[index]} is always 0"
    return f"{terms[index]} is a linear combination of {_list_terms(terms, other_indices)}"


def _list_terms(terms: Sequence[str], indices: Sequence[int] | np.ndarray) -> str:
    """Join the names of the first few terms among `indices`."""
    return format_truncated_list((terms[index] for index in indices), max_count=4)
