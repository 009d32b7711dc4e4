"""Regression metrics, with their confidence intervals and paired comparison."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import pearsonr

from cois_lightning.evaluation.confidence_intervals import compute_confidence_intervals
from cois_lightning.evaluation.paired import paired
from cois_lightning.evaluation.predictions import RatingPredictions
from tests.helpers.rating_metrics import compute_reference_metrics


def make_ratings(noise_sd, seed=0, image_count=80):
    """Return predictions with normal noise, for labels that have ties."""
    labels = np.random.default_rng(9).normal(size=image_count).round(1)
    predicted = labels + noise_sd * np.random.default_rng(seed).normal(size=image_count)
    images = np.array([f"{index}.jpg" for index in range(image_count)])
    folds = np.ones(image_count, int)
    return RatingPredictions(images, folds, labels.astype("f4"), predicted.astype("f4"))


def test_metrics_match_scipy_and_scikit_learn():
    ratings = make_ratings(1)
    expected = compute_reference_metrics(ratings.labels, ratings.predicted)
    assert ratings.compute_metrics() == pytest.approx(expected, abs=1e-5)


def test_integer_weights_equal_repeated_rows():
    ratings = make_ratings(1)
    counts = np.random.default_rng(1).integers(1, 4, 80)
    expected = compute_reference_metrics(
        np.repeat(ratings.labels, counts), np.repeat(ratings.predicted, counts)
    )
    weighted_metrics = ratings.compute_weighted_metrics(counts[:, None].astype(float))
    actual = {name: resamples[0] for name, resamples in weighted_metrics.items()}
    assert actual == pytest.approx(expected, abs=1e-5)


def test_correlation_interval_is_close_to_fisher_interval():
    ratings = make_ratings(1, image_count=400)
    expected = pearsonr(ratings.labels, ratings.predicted).confidence_interval()
    actual = compute_confidence_intervals(ratings)["pearson"]
    assert actual == pytest.approx(list(expected), abs=0.02)


def test_constant_prediction_has_undefined_correlation():
    constant = replace(make_ratings(1), predicted=np.zeros(80, "f4"))
    assert constant.compute_metrics()["pearson"] is None
    assert compute_confidence_intervals(constant)["spearman"] is None


def test_paired_comparison_detects_higher_correlation():
    better = make_ratings(0.3)
    worse = make_ratings(2, seed=1)
    better_correlation = pearsonr(better.labels, better.predicted).statistic
    worse_correlation = pearsonr(worse.labels, worse.predicted).statistic
    actual = paired(better, worse)["pearson"]
    assert actual["difference"] == pytest.approx(better_correlation - worse_correlation, abs=1e-5)
    assert actual["interval"][0] > 0
