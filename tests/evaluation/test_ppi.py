"""Prevalences and means by prediction-powered inference (PPI)."""

import numpy as np
import pytest
from scipy.stats import ttest_1samp

from cois_lightning.evaluation.ppi import Estimate, PPISample
from tests.helpers.summaries import make_population

CLASS_VALUES = np.array([-1.0, 0.0, 1.0])


def draw_samples(probabilities, labels, label_count, sample_count):
    """Yield simple random samples of `label_count` labeled images."""
    rng = np.random.default_rng(label_count)
    for _ in range(sample_count):
        indices = rng.choice(len(labels), label_count, replace=False)
        yield PPISample.from_simple_random_sample(probabilities, indices, labels[indices])


def estimate_with_tuned_lambda(sample):
    """Return the prevalence estimate at the sample's optimal lambda."""
    return sample.estimate_prevalence(sample.estimate_lambda())


def compute_coverage(estimates, true_values):
    """Return the fraction of the intervals that contain the true value, for each class."""
    _, low, high = np.transpose(estimates, (1, 0, 2))
    return ((low <= true_values) & (true_values <= high)).mean(axis=0)


def compute_mean_width(estimates):
    """Return the mean width of the intervals, for each class."""
    return np.mean([estimate.high - estimate.low for estimate in estimates], axis=0)


@pytest.mark.parametrize(("label_count", "margin"), [(60, 1.2), (400, 1.2), (400, 0), (2000, 2)])
def test_estimates_match_ppi_python(label_count, margin):
    from ppi_py import ppi_mean_ci, ppi_mean_pointestimate

    probabilities, labels = make_population(margin=margin)
    (sample,) = draw_samples(probabilities, labels, label_count, 1)
    ratings = sample.to_ratings(CLASS_VALUES)
    mean_estimate = ratings.estimate_mean(ratings.estimate_lambda(), -1, 1)
    actual = np.hstack([estimate_with_tuned_lambda(sample), mean_estimate])

    label_columns = np.c_[sample.labels, ratings.labels].T
    prediction_columns = np.c_[probabilities, ratings.predictions].T
    indices = sample.labeled_indices
    ppi_inputs = [
        (column_labels, predictions[indices], np.delete(predictions, indices))
        for column_labels, predictions in zip(label_columns, prediction_columns, strict=True)
    ]
    *prevalences, mean = np.ravel([ppi_mean_pointestimate(*inputs) for inputs in ppi_inputs])
    assert actual[0] == pytest.approx([*prevalences / np.sum(prevalences), mean], abs=1e-8)
    if label_count >= 400:  # the small-sample corrections are negligible
        bounds = np.hstack([ppi_mean_ci(*inputs, alpha=0.05) for inputs in ppi_inputs])
        assert actual[2] - actual[1] == pytest.approx(bounds[1] - bounds[0], rel=0.05)
        assert actual[1:] == pytest.approx(bounds, abs=0.005)


def test_prevalence_interval_at_zero_lambda_is_agresti_coull():
    from statsmodels.stats.proportion import proportion_confint

    (sample,) = draw_samples(*make_population((0.01, 0.3, 0.69)), 70, 1)
    expected = proportion_confint(sample.labels.sum(axis=0), 70, method="agresti_coull")
    assert np.array(sample.estimate_prevalence(0)[1:]) == pytest.approx(np.array(expected))


def test_mean_interval_at_zero_lambda_is_t_interval():
    (sample,) = draw_samples(*make_population(), 500, 1)
    ratings = sample.to_ratings(CLASS_VALUES)
    expected = ttest_1samp(ratings.labels[:, 0], 0).confidence_interval()
    assert np.ravel(ratings.estimate_mean(0, -1, 1)[1:]) == pytest.approx(expected, abs=2e-4)


def test_difference_interval_is_newcombe_interval():
    from statsmodels.stats.proportion import confint_proportions_2indep, proportion_confint

    first = Estimate(9 / 10, *proportion_confint(9, 10, method="wilson"))
    second = Estimate(3 / 25, *proportion_confint(3, 25, method="wilson"))
    expected = confint_proportions_2indep(9, 10, 3, 25, method="newcomb")
    assert first.subtract(second)[1:] == pytest.approx(expected)


@pytest.mark.parametrize("prevalences", [(0.25, 0.2, 0.55), (0.01, 0.09, 0.9)])
@pytest.mark.parametrize("label_count", [50, pytest.param(200, marks=pytest.mark.slow)])
def test_intervals_keep_coverage_and_are_narrower_than_label_only_intervals(
    prevalences, label_count
):
    probabilities, labels = make_population(prevalences, margin=1.6, image_count=1500)
    samples = list(draw_samples(probabilities, labels, label_count, 700))
    ppi_estimates = [estimate_with_tuned_lambda(sample) for sample in samples]
    assert compute_coverage(ppi_estimates, labels.mean(axis=0)).min() >= 0.93
    label_only_estimates = [sample.estimate_prevalence(0) for sample in samples]
    reductions = 1 - compute_mean_width(ppi_estimates) / compute_mean_width(label_only_estimates)
    min_reduction = 0.15 if prevalences[0] > 0.1 else 0
    assert reductions.min() > min_reduction


@pytest.mark.slow
def test_intervals_cover_small_group_with_inverted_predictions():
    probabilities, labels = make_population(image_count=1500)
    group_indices = np.arange(200)
    probabilities[group_indices] = probabilities[group_indices, ::-1]
    prevalence_estimates = []
    mean_estimates = []
    for sample in draw_samples(probabilities, labels, 120, 700):
        group = sample.select_group(group_indices, np.ones(200))
        if len(group.labeled_indices) >= 10:
            prevalence_estimates.append(group.estimate_prevalence(sample.estimate_lambda()))
            rating_lambda = sample.to_ratings(CLASS_VALUES).estimate_lambda()
            group_ratings = group.to_ratings(CLASS_VALUES)
            mean_estimates.append(group_ratings.estimate_mean(rating_lambda, -1, 1))
    true_prevalences = labels[group_indices].mean(axis=0)
    assert compute_coverage(prevalence_estimates, true_prevalences).min() >= 0.93
    assert compute_coverage(mean_estimates, true_prevalences @ CLASS_VALUES) >= 0.93


@pytest.mark.slow
def test_intervals_cover_prevalence_weighted_by_row_count():
    probabilities, labels = make_population(image_count=1000)
    row_counts = np.random.default_rng(1).zipf(2, 1000).clip(max=400)
    estimates = [
        estimate_with_tuned_lambda(sample.select_group(np.arange(1000), row_counts))
        for sample in draw_samples(probabilities, labels, 100, 500)
    ]
    true_prevalences = np.average(labels, axis=0, weights=row_counts)
    assert compute_coverage(estimates, true_prevalences).min() >= 0.93


def test_repeating_every_row_changes_no_estimate():
    (sample,) = draw_samples(*make_population(image_count=1000), 100, 1)
    expected = sample.select_group(np.arange(1000), np.full(1000, 1)).estimate_prevalence(0.7)
    actual = sample.select_group(np.arange(1000), np.full(1000, 3)).estimate_prevalence(0.7)
    assert np.array(actual) == pytest.approx(np.array(expected))


@pytest.mark.parametrize("seed", range(40))
def test_prevalences_sum_to_one_and_lie_in_their_intervals(seed):
    rng = np.random.default_rng(seed)
    prevalences = rng.dirichlet(np.full(rng.integers(2, 9), 0.3))
    image_count = rng.integers(10, 200)
    margin = rng.choice([-2, 0, 1, 50])
    label_count = rng.choice([10, image_count - 1, image_count]).clip(10)
    probabilities, labels = make_population(prevalences, margin, image_count, seed)
    (sample,) = draw_samples(probabilities, labels, label_count, 1)
    value, low, high = estimate_with_tuned_lambda(sample)
    assert value.sum() == pytest.approx(1)
    assert (low >= 0).all()
    assert (low <= value).all()
    assert (value <= high).all()
    assert (high <= 1).all()
    assert (low < high).all()
    if len(sample.labeled_indices) == image_count:
        assert value == pytest.approx(labels.mean(axis=0))


def test_fully_labeled_reposts_have_kish_effective_size():
    from statsmodels.stats.proportion import proportion_confint

    probabilities, labels = make_population(image_count=300)
    row_counts = np.random.default_rng(0).zipf(2, 300)
    sample = PPISample(probabilities, row_counts, np.arange(300), labels, np.ones(300))
    size = row_counts.sum() ** 2 / np.square(row_counts).sum()
    prevalences = np.average(labels, axis=0, weights=row_counts)
    expected = proportion_confint(prevalences * size, size, method="agresti_coull")
    assert np.array(sample.estimate_prevalence(0)[1:]) == pytest.approx(np.array(expected))
