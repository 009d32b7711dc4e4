"""Statistical tests of whether the labeled images are a random sample of the table."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import comb
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.optimize import brentq

from cois_lightning.analysis.labeled_sample import LabeledSample
from cois_lightning.analysis.scored_images import ScoredImages
from cois_lightning.inference.score_files.reader import parse_number_column
from cois_lightning.storage.cell_text import normalize_column_name

_SIGNIFICANCE = 0.002  # the family-wise error rate, for all columns together
_SEED = 730_194_651  # an unusual one, since the user may have sampled with the seed 0 or 42
_MIN_ROW_SAMPLING_LIKELIHOOD_RATIO = 20
# A smaller difference from the full table is ignored, as when only the last images have no label.
_MIN_EFFECT_SIZE = 0.02
_MIN_UNSAMPLED_FRACTION_FOR_QUOTAS = 0.1
_CONTROLS_PER_SAMPLED_IMAGE = 10
_MIN_CONTROL_COUNT = 2000
_MAX_CONTROL_COUNT = 20_000
_MAX_CELL_LENGTH = 100
_MAX_CATEGORY_COUNT = 200
_FALSY_CELLS = frozenset({"", "0", "false", "no", "na", "nan"})


class _TestResult(NamedTuple):
    """The result of one test. Results sort by p-value."""

    p_value: float
    effect_size: float  # the difference between the sampled images and the others, from 0 to 1
    description: str


def estimate_inclusion_probabilities(
    row_counts: np.ndarray, sampled_indices: np.ndarray
) -> np.ndarray:
    """Estimate each image's probability of being in the sample.

    Two designs are compared by binomial likelihood: sampling distinct images, and sampling rows,
    which favors reposted images. The second is chosen if it is over 20 times as likely.

    Args:
        row_counts: The number of rows that show each image, `(images,)`.
        sampled_indices: The indices of the sampled images, `(sampled,)`.

    Returns:
        The inclusion probabilities, `(images,)`. They are equal under the first design.
    """
    # A stratum is the set of images with the same number of rows.
    stratum_row_counts, image_strata, stratum_sizes = np.unique(
        row_counts, return_inverse=True, return_counts=True
    )
    sample_size = len(sampled_indices)
    uniform = np.full(len(stratum_sizes), sample_size / len(row_counts))
    if len(stratum_sizes) == 1 or sample_size == len(row_counts):
        return uniform[image_strata]

    def compute_probabilities(row_rate: float) -> np.ndarray:
        """Return each stratum's inclusion probability if rows are sampled at `row_rate`."""
        return 1 - (1 - row_rate) ** stratum_row_counts

    row_rate = brentq(lambda rate: stratum_sizes @ compute_probabilities(rate) - sample_size, 0, 1)
    by_row = compute_probabilities(row_rate)
    sampled_counts = np.bincount(image_strata[sampled_indices], minlength=len(stratum_sizes))
    uniform_log_likelihood = stats.binom.logpmf(sampled_counts, stratum_sizes, uniform).sum()
    by_row_log_likelihood = stats.binom.logpmf(sampled_counts, stratum_sizes, by_row).sum()
    if by_row_log_likelihood - uniform_log_likelihood > np.log(_MIN_ROW_SAMPLING_LIKELIHOOD_RATIO):
        return by_row[image_strata]
    return uniform[image_strata]


def detect_selection_bias(
    images: ScoredImages,
    labels: LabeledSample,
    inclusion_probabilities: np.ndarray,
    has_training_overlap: bool,
) -> str | None:
    """Test whether the sampled images, skipped ones included, differ from the others.

    They are compared in the model's outputs, their position in the table and each of the user's
    columns, with a Bonferroni correction. A further test detects quota sampling by class.

    Args:
        images: The scored images.
        labels: The labeled sample.
        inclusion_probabilities: Each image's probability of being sampled, `(images,)`.
        has_training_overlap: Whether the model trained on the sampled images. It is then more
            confident on them, so only the means of its outputs are compared.

    Returns:
        A clause that describes the most significant difference, or None if there is none.
    """
    sampled_indices = labels.get_sampled_images()
    unsampled_fraction = 1 - len(sampled_indices) / len(images)
    if not unsampled_fraction:
        return None
    compared_indices = _select_comparison_set(inclusion_probabilities, sampled_indices)
    is_sampled = np.isin(compared_indices, sampled_indices)
    if is_sampled.all():
        return None

    probabilities = images.probabilities[compared_indices]
    outputs = np.column_stack([probabilities, images.score[compared_indices]]).T
    mean_results = [_compare_means(values, is_sampled) for values in outputs if np.ptp(values) > 0]
    results = [
        *mean_results,
        *_compare_columns(images, compared_indices, is_sampled, labels.columns),
    ]
    if not has_training_overlap:
        confidence = probabilities.max(axis=1, initial=0)
        for values in (*outputs, confidence):
            results.append(_compare_distributions(values, is_sampled, "the model's scores"))

    large_effects = [
        result for result in results if result.effect_size * unsampled_fraction > _MIN_EFFECT_SIZE
    ]
    if large_effects:
        most_significant = min(large_effects)
        if most_significant.p_value * len(results) < _SIGNIFICANCE:
            return most_significant.description
    if unsampled_fraction <= _MIN_UNSAMPLED_FRACTION_FOR_QUOTAS:
        return None
    min_mean_p_value = min((result.p_value for result in mean_results), default=1)
    return _detect_quota_sampling(images, labels, min_mean_p_value)


def _detect_quota_sampling(
    images: ScoredImages, labels: LabeledSample, min_mean_p_value: float
) -> str | None:
    """Detect a sample with equally many images of each label or of each predicted class.

    Returns a clause that describes it, or None if neither balance is significant. The true classes
    may be balanced, so the p-value of equal label counts is multiplied by `min_mean_p_value`, the
    smallest p-value of the tests that compare the model's mean outputs.
    """
    label_counts = labels.values.sum(axis=0)
    label_counts = label_counts[label_counts != 0]
    uniform_prevalence = np.ones(len(label_counts)) / len(label_counts)
    balance_p_value = _compute_balance_p_value(label_counts, uniform_prevalence)
    if min_mean_p_value * balance_p_value < 2 * _SIGNIFICANCE:
        return "each class has as many of them as the others"
    model_prevalence = np.bincount(images.predicted) / len(images)
    sampled_predictions = images.predicted[labels.get_sampled_images()]
    prediction_counts = np.bincount(sampled_predictions, minlength=len(model_prevalence))
    if _compute_balance_p_value(prediction_counts, model_prevalence) < _SIGNIFICANCE:
        return "each of the model's predictions has as many of them as the others"
    return None


def _select_comparison_set(
    inclusion_probabilities: np.ndarray, sampled_indices: np.ndarray
) -> np.ndarray:
    """Return the sorted indices of sampled images, and of controls matched on inclusion odds.

    Controls are randomly drawn unsampled images. Images that are reposted so often that they were
    almost certain to be sampled have no matching controls, and are excluded.
    """
    odds = inclusion_probabilities / (1 + 1e-9 - inclusion_probabilities)
    control_count = max(_MIN_CONTROL_COUNT, _CONTROLS_PER_SAMPLED_IMAGE * len(sampled_indices))
    control_count = min(_MAX_CONTROL_COUNT, control_count)
    median_odds = np.quantile(odds[sampled_indices], 0.5, method="higher")
    max_odds = max(median_odds, len(sampled_indices) / control_count)
    is_selected = np.random.default_rng(_SEED).random(len(odds)) < odds / max_odds
    is_selected[sampled_indices] = True
    return np.flatnonzero(is_selected & (odds <= max_odds))


def _compare_columns(
    images: ScoredImages,
    compared_indices: np.ndarray,
    is_sampled: np.ndarray,
    label_columns: Sequence[str],
) -> Iterator[_TestResult]:
    """Yield tests of the row position, and of the image column and each of the user's columns.

    Each compares the sampled images with the other `compared_indices`; `is_sampled` is a mask over
    those. `label_columns` aren't tested, nor is a column that is blank or false in all unsampled
    rows.
    """
    yield _compare_distributions(compared_indices, is_sampled, "their position in the table")
    columns = _list_covariate_columns(images, label_columns)
    rows = images.read_first_rows(compared_indices, columns)
    for column, cells in zip(columns, zip(*rows, strict=True), strict=True):
        texts = np.array([cell.strip().casefold()[:_MAX_CELL_LENGTH] for cell in cells])
        if _FALSY_CELLS.issuperset(texts[~is_sampled].tolist()):
            continue  # the column only flags or annotates the sampled rows
        values = parse_number_column(cells)
        is_numeric = (np.isfinite(values) == (texts != "")).all()
        ranks = np.unique(values if is_numeric else texts, return_inverse=True)[1]
        yield _compare_distributions(ranks, is_sampled, f"the column {column}")
        yield _compare_category_counts(texts, is_sampled, column)


def _list_covariate_columns(images: ScoredImages, label_columns: Sequence[str]) -> list[str]:
    """Return the image column and the user's columns, except `label_columns`."""
    score_table = images.score_table
    image_column = score_table.find_output_column("image")
    first_output_index = score_table.columns.index(
        score_table.find_output_column("prediction") or ""
    )
    recorded_columns = score_table.metadata.get("columns", {}).values()
    output_columns = recorded_columns or score_table.columns[first_output_index:]
    return [
        column
        for column in score_table.columns
        if (column == image_column or column not in output_columns)
        and normalize_column_name(column) not in label_columns
    ]


def _compare_means(values: np.ndarray, is_sampled: np.ndarray) -> _TestResult:
    """Compare the means of a model output by a t test with the permutation variance.

    The effect size is the difference between the sampled and the other `values`, divided by their
    range.
    """
    difference = abs(values[is_sampled].mean() - values[~is_sampled].mean())
    standard_error = values.std(ddof=1) * _compute_two_sample_scale(is_sampled)
    # Reduced degrees of freedom allow for skew, as in the probabilities of a rare class.
    degrees_of_freedom = is_sampled.sum() / 3
    p_value = 2 * stats.t.sf(difference / standard_error, degrees_of_freedom)
    description = "they differ from the rest in the model's scores"
    return _TestResult(p_value, difference / np.ptp(values), description)


def _compare_distributions(
    values: np.ndarray, is_sampled: np.ndarray, variable_name: str
) -> _TestResult:
    """Compare the distributions of `values` by an asymptotic two-sample Kolmogorov-Smirnov test.

    The two samples are the sampled and the other images. The effect size is the test statistic, and
    `variable_name` completes the description.
    """
    values = np.nan_to_num(values)
    statistic = stats.ks_2samp(values[is_sampled], values[~is_sampled], method="asymp").statistic
    p_value = stats.kstwobign.sf(statistic / _compute_two_sample_scale(is_sampled))
    return _TestResult(p_value, statistic, f"they differ from the rest in {variable_name}")


def _compute_two_sample_scale(is_sampled: np.ndarray) -> float:
    """Return `sqrt(1 / n + 1 / m)` for the numbers of sampled and other images."""
    return np.sqrt(1 / is_sampled.sum() + 1 / (~is_sampled).sum())


def _compare_category_counts(texts: np.ndarray, is_sampled: np.ndarray, column: str) -> _TestResult:
    """Test whether a frequent value of `column`, such as an account, is over- or undersampled.

    Each of the `_MAX_CATEGORY_COUNT` most frequent `texts` gets a two-sided hypergeometric test,
    with a Bonferroni correction. Returns the result with the smallest p-value.
    """
    overall_counter = Counter(texts.tolist())
    sampled_counter = Counter(texts[is_sampled].tolist())
    categories = [text for text, _ in overall_counter.most_common(_MAX_CATEGORY_COUNT)]
    overall_counts = np.array([overall_counter[text] for text in categories])
    sampled_counts = np.array([sampled_counter[text] for text in categories])
    distribution = stats.hypergeom(len(texts), overall_counts, is_sampled.sum())
    tails = np.minimum(distribution.cdf(sampled_counts), distribution.sf(sampled_counts - 1))
    p_values = 2 * len(categories) * tails
    index = p_values.argmin()
    sampled_fraction = sampled_counts[index] / is_sampled.sum()
    other_fraction = (overall_counts[index] - sampled_counts[index]) / (~is_sampled).sum()
    description = (
        f"{sampled_fraction:.0%} of them have the {column} '{categories[index]}', against "
        f"{other_fraction:.0%} of the rest"
    )
    return _TestResult(p_values[index], abs(sampled_fraction - other_fraction), description)


def _compute_balance_p_value(class_counts: np.ndarray, prevalence: np.ndarray) -> float:
    """Approximate the multinomial probability of class counts that differ by at most 1.

    It is infinite if `class_counts` are not that balanced, are fractional, or have one class.
    `prevalence` has the class probabilities.
    """
    if len(class_counts) < 2 or np.ptp(class_counts) > 1 or (class_counts % 1).any():
        return np.inf
    sample_size = class_counts.sum()
    arrangement_count = comb(len(class_counts), int(sample_size % len(class_counts)))
    return arrangement_count * stats.multinomial.pmf(class_counts, sample_size, prevalence)
