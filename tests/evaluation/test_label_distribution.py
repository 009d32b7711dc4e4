"""Log loss and the measures of label-distribution learning agree with scikit-learn and SciPy."""

import numpy as np
import pytest
from scipy.spatial import distance
from scipy.stats import entropy
from sklearn.metrics import log_loss

from cois_lightning.evaluation.label_distribution import (
    compute_distribution_metrics,
    compute_log_loss,
)


def test_distribution_metrics_match_scipy():
    rng = np.random.default_rng(0)
    votes = rng.multinomial(5, [0.2] * 5, size=50) / 5
    probabilities = rng.dirichlet([1] * 5, size=50)
    reference_functions = {
        "kl_divergence": entropy,
        "chebyshev": distance.chebyshev,
        "clark": lambda p, q: distance.seuclidean(p, q, (p + q) ** 2),
        "canberra": distance.canberra,
        "cosine": lambda p, q: 1 - distance.cosine(p, q),
        "intersection": lambda p, q: 1 - distance.cityblock(p, q) / 2,
    }
    expected = {
        name: np.mean(list(map(function, votes, probabilities, strict=True)))
        for name, function in reference_functions.items()
    }
    assert compute_distribution_metrics(votes, probabilities) == pytest.approx(expected)


def test_class_without_votes_or_probability_adds_nothing():
    actual = compute_distribution_metrics(np.array([[0.5, 0.5, 0]]), np.array([[0.25, 0.75, 0]]))
    assert actual["canberra"] == pytest.approx(1 / 3 + 1 / 5)
    assert actual["clark"] == pytest.approx(np.hypot(1 / 3, 1 / 5))
    assert actual["kl_divergence"] == pytest.approx(np.log(4 / 3) / 2)


def test_zero_probability_of_voted_class_gives_finite_divergence():
    actual = compute_distribution_metrics(np.array([[1.0, 0]]), np.array([[0, 1.0]]))
    assert actual["kl_divergence"] == pytest.approx(15 * np.log(10))


def test_log_loss_matches_scikit_learn():
    probabilities = np.random.default_rng(0).dirichlet([1] * 3, size=30)
    labels = np.arange(30) % 3
    assert compute_log_loss(labels, probabilities) == pytest.approx(log_loss(labels, probabilities))
